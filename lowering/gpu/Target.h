// What a chip offers.
#pragma once

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/StringRef.h"

namespace recurc {

inline constexpr int kWarpSize = 32;
/// The rows of a tensor core's accumulator that one warp holds.
inline constexpr int kRowsPerWarp = 16;

struct Target {
  llvm::StringRef chip;
  /// 86 for compute capability 8.6.
  int capability;
  /// 80 for PTX 8.0.
  int ptxVersion;
  /// The most shared memory that one block may use.
  int sharedBytes;
  /// `wgmma`, TMA, `stmatrix` and `setmaxnreg`. Other chips use `mma.sync` and `cp.async`.
  bool hasWarpgroups = false;

  static llvm::ArrayRef<Target> all();
  /// Null for an unknown name.
  static const Target *find(llvm::StringRef chip);
};

} // namespace recurc
