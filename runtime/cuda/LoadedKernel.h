// One kernel of a plan's PTX, which the driver has assembled and loaded into a context.
//
// Each kernel is a CUlibrary of its own, because several threads can load libraries at once. The
// driver's other ways to assemble PTX each have a flaw:
//   - Modules load one at a time, whatever the number of threads.
//   - With CU_JIT_SPLIT_COMPILE, the assembler's notices go to the user's terminal.
//   - The driver's linker ignores `setmaxnreg`.
#pragma once

#include "dialect/contract/Plan.h"
#include "runtime/cuda/Driver.h"

#include <array>
#include <memory>

namespace recurc::runtime::cuda {

class LoadedKernel {
public:
  /// `ptx` has all the kernels of the plan.
  LoadedKernel(const std::string &ptx, const Kernel &kernel, CUcontext context);
  LoadedKernel(const LoadedKernel &) = delete;

  [[nodiscard]] CUfunction function() const { return entry; }

private:
  static constexpr size_t kLogBytes = 4096;
  /// The assembler's logs. The driver keeps these pointers, and may assemble the library again for
  /// a later context, so they must live as long as the library.
  std::array<char, kLogBytes> notices{}, errors{};
  std::unique_ptr<CUlib_st, decltype(&cuLibraryUnload)> library;
  CUfunction entry = nullptr;
};

} // namespace recurc::runtime::cuda
