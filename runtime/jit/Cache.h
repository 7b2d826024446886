#pragma once

#include "runtime/device/Device.h"
#include "runtime/jit/Jit.h"

namespace recurc::runtime {

struct Obtained {
  std::shared_ptr<Program> program;
  /// "memory", "disk" or "compiler".
  std::string origin;
  /// Why a new kernel could not be kept on disk, if it could not.
  std::string diskProblem;
};

/// Threads that want the same kernel wait for one compilation.
Obtained obtain(const Spec &spec, const Signature &signature, const CompileOptions &options,
                Device &device);

void clearCaches();

} // namespace recurc::runtime
