// The kernel cache, which has two levels: programs that are loaded in this process, and files on
// disk.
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

/// Finds the kernel in memory or on disk, or else compiles it, and loads it on the device. Threads
/// that want the same kernel wait for one compilation.
Obtained obtain(const Spec &spec, const Signature &signature, const CompileOptions &options,
                Device &device);

/// Empties both levels. Programs that are in use stay loaded.
void clearCaches();

} // namespace recurc::runtime
