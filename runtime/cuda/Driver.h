// The CUDA driver, opened on first use, so that the library loads on machines without one.
#pragma once

#include <cuda.h>

namespace recurc::runtime::cuda {

/// Throws if the driver or the function is missing.
void *findFunction(const char *symbol);
/// Throws unless the call succeeded.
void check(CUresult result, const char *function);

// RECURC_CUDA(cuMemAlloc, ...) calls a driver function and throws if it fails, and
// RECURC_CUDA_FUNCTION(cuMemAlloc) is a pointer to it. cuda.h defines many names as macros for
// versioned symbols, such as cuMemAlloc_v2. Passing through RECURC_CUDA_SYMBOL expands the name
// before it becomes a string, so that the symbol matches the declared signature.
#define RECURC_CUDA_SYMBOL(function) #function
#define RECURC_CUDA_FUNCTION(function)                                                             \
  [] {                                                                                             \
    static auto *const found = reinterpret_cast<decltype(&(function))>(                            \
        ::recurc::runtime::cuda::findFunction(RECURC_CUDA_SYMBOL(function)));                      \
    return found;                                                                                  \
  }()
#define RECURC_CUDA(function, ...)                                                                 \
  ::recurc::runtime::cuda::check(RECURC_CUDA_FUNCTION(function)(__VA_ARGS__), #function)

/// 1000 times the major version of CUDA that the driver is for, plus 10 times the minor.
inline int driverVersion() {
  static const int version = [] {
    int found = 0;
    RECURC_CUDA(cuDriverGetVersion, &found);
    return found;
  }();
  return version;
}

/// Makes a context current, and then puts the caller's back.
class ContextGuard {
public:
  explicit ContextGuard(CUcontext context) { RECURC_CUDA(cuCtxPushCurrent, context); }
  ContextGuard(const ContextGuard &) = delete;
  ~ContextGuard() { RECURC_CUDA_FUNCTION(cuCtxPopCurrent)(nullptr); }
};

} // namespace recurc::runtime::cuda
