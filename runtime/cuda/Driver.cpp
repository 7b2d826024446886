#include "runtime/cuda/Driver.h"

#include "dialect/contract/Error.h"

#include <dlfcn.h>

namespace recurc::runtime::cuda {

void *findFunction(const char *symbol) {
  static void *const driver = [] {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr)
      throw Error(Error::Kind::Device, std::string("there is no CUDA driver (") + dlerror() +
                                           "); install NVIDIA's driver, or use the CPU");
    return library;
  }();
  void *function = dlsym(driver, symbol);
  if (function == nullptr)
    throw Error(Error::Kind::Device,
                std::string("the CUDA driver lacks ") + symbol + "; update it to CUDA 12 or later");
  return function;
}

void check(CUresult result, const char *function) {
  if (result == CUDA_SUCCESS)
    return;
  if (result == CUDA_ERROR_OUT_OF_MEMORY)
    throw std::bad_alloc();
  const char *text = "unknown error";
  RECURC_CUDA_FUNCTION(cuGetErrorString)(result, &text);
  const char *remedy = "";
  if (result == CUDA_ERROR_NOT_INITIALIZED)
    remedy = "; CUDA does not survive a fork, so start this process by spawning";
  else if (result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION)
    remedy = "; update the driver";
  throw Error(Error::Kind::Device, std::string(function) + " failed with CUDA error " +
                                       std::to_string(result) + ": " + (text ? text : "unknown") +
                                       remedy);
}

} // namespace recurc::runtime::cuda
