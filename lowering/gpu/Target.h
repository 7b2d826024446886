// What a chip offers.
#pragma once

#include "dialect/contract/VulkanTraits.h"

#include "mlir/IR/Types.h"
#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/StringRef.h"

namespace recurc {

inline constexpr int kWarpSize = 32;
/// The rows of a tensor core's accumulator that one warp holds.
inline constexpr int kRowsPerWarp = 16;
/// What CUDA's driver keeps of a multiprocessor's shared memory for each block.
inline constexpr int kDriverBytes = 1024;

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

  /// Empty for an NVIDIA chip, to which the fields above apply.
  std::optional<VulkanTraits> vulkan;
  /// Shared memory that the back end keeps for itself, beside `sharedBytes`.
  int reservedBytes = 0;

  /// A block is whole subgroups, of any size that the device may have.
  [[nodiscard]] int leastThreads() const { return vulkan ? 2 * kWarpSize : kWarpSize; }
  [[nodiscard]] int mostThreads() const { return vulkan ? vulkan->threads : 1024; }
  /// Otherwise a warp's lanes meet only at barriers of the whole block, so all warps must take the
  /// same branches.
  [[nodiscard]] bool hasWholeWarps() const { return !vulkan || vulkan->lanes >= kWarpSize; }

  /// The shared memory that each of so many blocks on a multiprocessor may use, and the reverse.
  [[nodiscard]] int sharedBytesFor(int blocks) const {
    return (sharedBytes + kDriverBytes) / blocks - kDriverBytes;
  }
  [[nodiscard]] int blocksThatFit(int64_t bytes) const {
    return static_cast<int>((sharedBytes + kDriverBytes) / (bytes + kDriverBytes));
  }

  /// Whether tensor cores take this 16-bit type.
  [[nodiscard]] bool multiplies(mlir::Type type) const {
    return !vulkan || (type.isBF16() ? vulkan->bf16 : vulkan->f16) != 0;
  }

  /// The NVIDIA chips.
  static llvm::ArrayRef<Target> all();
  /// Empty for an unknown name. The target refers to the name's text.
  static std::optional<Target> find(const std::string &name);
};

} // namespace recurc
