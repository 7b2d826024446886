// What a GPU offers to a kernel, as data. Passes ask a target what it has, never which chip it is.
#pragma once

#include "dialect/contract/VulkanTraits.h"
#include "dialect/tile/TileOps.h"

namespace recurc {

inline constexpr int kWarpSize = 32;
/// The warps that issue one `wgmma` together, and that `setmaxnreg` applies to.
inline constexpr int kWarpsInWarpgroup = 4;
/// The rows of a tensor core's accumulator that one warp holds.
inline constexpr int kRowsPerWarp = 16;
/// What CUDA's driver keeps of an SM's shared memory for each block.
inline constexpr int kDriverBytes = 1024;
/// `cp.async` copies 4, 8 or 16 bytes for each thread.
inline constexpr int kLeastAsyncCopyBytes = 4;

/// The module's attribute that names its target: "cpu", a chip such as "sm_90a", or a Vulkan name.
inline constexpr llvm::StringLiteral kTargetAttribute = "recurc.target";
/// The module's attribute that caps the bytes of shared memory of a block. It is optional.
inline constexpr llvm::StringLiteral kSharedMemoryLimitAttribute = "recurc.shared_memory_limit";

/// A kernel's attribute, if it needs a later PTX version than its target's.
inline constexpr llvm::StringLiteral kLeastPtxAttribute = "recurc.least_ptx";

/// One way to multiply matrices. To add one, give it an atom, a row in the table of each target
/// that has it, and a case in that back end's lowering of `tile.mma`.
struct MatrixInstruction {
  /// Bits of `operands`.
  enum Operand : unsigned { kBf16 = 1, kF16 = 2, kF32 = 4 };

  tile::Atom atom;
  /// As `explain` shows it.
  llvm::StringRef name;
  /// The element types that it multiplies.
  unsigned operands;
  /// The warps that issue it together, each for kRowsPerWarp rows of the result.
  int warps = 1;
  /// Whether it runs in the background, between a `tile.fence` and a `tile.wait`.
  bool isAsynchronous = false;
  /// Whether it rounds f32 operands to tf32, which the user has to allow.
  bool roundsToTf32 = false;

  [[nodiscard]] bool takes(mlir::Type element) const;
  [[nodiscard]] int rows() const { return warps * kRowsPerWarp; }
};

/// What a target may have beside its matrix instructions.
enum Feature : unsigned {
  /// mbarriers, through which some warps of a block wait for others while the rest go on.
  kWarpRoles = 1 << 0,
  /// The copy engine `cp.async`: each thread copies a few bytes to shared memory in the background.
  kAsyncCopy = 1 << 1,
  /// The copy engine TMA: one thread copies a whole tile, which a tensor map describes.
  kTma = 1 << 2,
  /// `stmatrix`, which stores a fragment in one instruction.
  kMatrixStore = 1 << 3,
  /// `elect.sync`, which picks one lane of a warp.
  kElect = 1 << 4,
  /// `mbarrier.try_wait`, which suspends a warp instead of letting it spin.
  kSuspendingWait = 1 << 5,
  /// `setmaxnreg`, with which warpgroups trade registers.
  kRegisterTrading = 1 << 6,
  /// Programmatic dependent launch: a kernel may start before the one ahead of it has ended.
  kEarlyStart = 1 << 7,
  /// Clusters, whose blocks run at the same time and reach one another's shared memory.
  kClusters = 1 << 8,
  /// `red.global` of several neighbouring f32 at once.
  kVectorAdds = 1 << 9,
};

struct Target {
  std::string chip;
  /// For NVIDIA's chips: 86 for compute capability 8.6, and 80 for PTX 8.0.
  int computeCapability = 0, ptxVersion = 0;
  /// Whether its code runs on this chip alone. Other PTX runs on all later chips too.
  bool isExclusive = false;

  /// The lanes that are known to run together. A warp is always kWarpSize threads, so with fewer
  /// lanes it is several of a Vulkan device's subgroups.
  int lanes = kWarpSize;
  /// The limits of a block's size. On Vulkan it is whole subgroups, of up to 64 lanes each.
  int leastThreads = kWarpSize, mostThreads = 1024;

  /// The most shared memory that one block may use.
  int sharedBytes = 0;
  /// Shared memory that the back end keeps for itself, beside `sharedBytes`.
  int reservedBytes = 0;
  int registersPerSm = 65536;

  /// Fastest first.
  llvm::SmallVector<MatrixInstruction, 4> matrixInstructions;
  /// Bits of Feature.
  unsigned features = 0;
  /// Empty for NVIDIA's chips.
  std::optional<VulkanTraits> vulkan;

  [[nodiscard]] bool has(Feature feature) const { return (features & feature) != 0; }
  /// Null if the target lacks it.
  [[nodiscard]] const MatrixInstruction *instruction(tile::Atom atom) const;
  /// The fastest instruction for operands of this type, or null if there is none.
  [[nodiscard]] const MatrixInstruction *instructionFor(mlir::Type element,
                                                        bool allowsTf32 = false) const;
  [[nodiscard]] bool multiplies(mlir::Type element) const {
    return instructionFor(element) != nullptr;
  }
  /// Whether TMA or asynchronous products access shared memory. They go through the async proxy,
  /// and need a fence between their accesses and those of ordinary loads and stores.
  [[nodiscard]] bool hasAsyncProxy() const;

  /// Otherwise a warp's lanes meet only at barriers of the whole block, so all warps must take the
  /// same branches.
  [[nodiscard]] bool hasWholeWarps() const { return lanes >= kWarpSize; }

  /// The shared memory that each of so many blocks on an SM may use.
  [[nodiscard]] int sharedBytesFor(int blocks) const {
    return (sharedBytes + kDriverBytes) / blocks - kDriverBytes;
  }
  /// How many blocks with this much shared memory an SM has room for.
  [[nodiscard]] int blocksThatFit(int64_t bytes) const {
    return static_cast<int>((sharedBytes + kDriverBytes) / (bytes + kDriverBytes));
  }

  /// NVIDIA's chips, oldest first.
  static llvm::ArrayRef<Target> all();
  /// Empty for an unknown name. Throws Error on a Vulkan name that is misspelled.
  static std::optional<Target> find(const std::string &name);
  /// The target of the module that is or contains `op`, with its cap on shared memory applied.
  /// Fails with a diagnostic unless that is a GPU.
  static mlir::FailureOr<Target> of(mlir::Operation *op);
};

/// Whether the module that is or contains `op` is compiled for the CPU.
bool isForCpu(mlir::Operation *op);

} // namespace recurc
