#include "runtime/cuda/LoadedKernel.h"

#include "dialect/contract/Error.h"

namespace recurc::runtime::cuda {
namespace {

/// A PTX module with only the named kernel: the header and declarations that precede the first
/// kernel, and then that kernel's text.
std::string ptxOfKernel(const std::string &ptx, const std::string &name) {
  const std::string entry = "\n.visible .entry ";
  size_t start = ptx.find(entry + name + "(");
  if (start == std::string::npos)
    throw Error(Error::Kind::InvalidSpec,
                "the PTX lacks the kernel '" + name + "' of its plan; compile the spec again");
  return ptx.substr(0, ptx.find(entry)) + ptx.substr(start, ptx.find(entry, start + 1) - start);
}

} // namespace

LoadedKernel::LoadedKernel(const std::string &ptx, const Kernel &kernel, CUcontext context)
    : library(nullptr, RECURC_CUDA_FUNCTION(cuLibraryUnload)) {
  ContextGuard guard(context);
  std::string code = ptxOfKernel(ptx, kernel.name);
  auto *logBytes = reinterpret_cast<void *>(kLogBytes - 1);
  std::array options{CU_JIT_INFO_LOG_BUFFER, CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES,
                     CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
  std::array<void *, options.size()> values{notices.data(), logBytes, errors.data(), logBytes};
  CUmodule module = nullptr;
  try {
    CUlibrary loaded = nullptr;
    RECURC_CUDA(cuLibraryLoadData, &loaded, code.c_str(), options.data(), values.data(),
                options.size(), nullptr, nullptr, 0);
    library.reset(loaded);
    RECURC_CUDA(cuLibraryGetModule, &module, loaded);
  } catch (const Error &error) {
    std::string remedy = errors[0] != 0 ? "; check that the target suits the device\n" : "";
    throw Error(error.kind, error.what() + remedy + errors.data());
  }
  RECURC_CUDA(cuModuleGetFunction, &entry, module, kernel.name.c_str());
  RECURC_CUDA(cuFuncSetAttribute, entry, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
              static_cast<int>(kernel.sharedBytes));
}

} // namespace recurc::runtime::cuda
