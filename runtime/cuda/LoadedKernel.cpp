#include "runtime/cuda/LoadedKernel.h"

#include "dialect/contract/Error.h"
#include "dialect/contract/Frequencies.h"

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

/// Turns the comments of Frequencies.h into pragmas, in a module of an older version than theirs.
void enableFrequencies(std::string &ptx) {
  constexpr int kCuda13 = 13000;
  size_t at = ptx.find(kFrequencyComment);
  if (at == std::string::npos || driverVersion() < kCuda13)
    return;
  for (; at != std::string::npos; at = ptx.find(kFrequencyComment, at))
    ptx.replace(at, kFrequencyComment.size(), kFrequencyPragma);
  constexpr std::string_view kNeeded = "\n.version 9.0";
  for (const char *older : {"\n.version 7.", "\n.version 8."})
    if (size_t line = ptx.find(older); line != std::string::npos)
      ptx.replace(line, kNeeded.size(), kNeeded);
}

} // namespace

LoadedKernel::LoadedKernel(const std::string &ptx, const Kernel &kernel, CUcontext context)
    : library(nullptr, RECURC_CUDA_FUNCTION(cuLibraryUnload)) {
  ContextGuard guard(context);
  std::string code = ptxOfKernel(ptx, kernel.name);
  enableFrequencies(code);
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
