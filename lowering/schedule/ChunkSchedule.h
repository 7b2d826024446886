// The numbers of a chunked kernel. Three roles work one behind another, over a ring of slots in
// shared memory:
//   load     one warp fills a slot with a chunk's input tiles;
//   prepare  warps take chunks in turn, and compute all that lacks the row axis;
//   scan     each warp carries 16 rows of the state through every chunk.
// A fourth, one store warp, may then send the outputs from the slot.
// Where warps cannot wait for one another, prepare and scan are two kernels instead. The first then
// leaves an *image* of each chunk's slot in the workspace.
#pragma once

#include "lowering/schedule/ChunkProblem.h"
#include "lowering/target/Target.h"

namespace recurc::schedule {

using plan::Supply;

/// The fields of a `#plan.chunked`, and what follows from them.
struct ChunkSchedule {
  static ChunkSchedule of(plan::ChunkedAttr attribute);
  [[nodiscard]] plan::ChunkedAttr toAttribute(mlir::MLIRContext *context) const;

  int rows = 64, heads = 1;
  Supply supply = Supply::Ring;
  bool prepares = false;
  int slots = 1, prepareWarps = 1, borrowedRegisters = 0;
  bool usesTma = false, hasStoreWarp = false, isStacked = false, isStaggered = false,
       isClustered = false;

  /// ChunkProblem::keyParts. It is no choice, and so is not in the attribute.
  int keyParts = 1;

  [[nodiscard]] int blocksInCluster() const { return isClustered ? 2 : 1; }
  [[nodiscard]] int scanWarpsOfHead() const { return rows / kRowsPerWarp * keyParts; }
  [[nodiscard]] int scanWarps() const { return heads * scanWarpsOfHead(); }
  /// The prepare, load and store warps. `setmaxnreg` applies to whole warpgroups, so idle warps
  /// fill the last of them if they lend registers.
  [[nodiscard]] int supplyWarps() const {
    return static_cast<int>(llvm::alignTo(prepareWarps + (hasStoreWarp ? 2 : 1),
                                          borrowedRegisters != 0 ? kWarpsInWarpgroup : 1));
  }
  /// Of a kernel with a ring.
  [[nodiscard]] int threads() const { return (scanWarps() + supplyWarps()) * kWarpSize; }
  /// What the scan's threads copy of an image at once, 16 bytes each.
  [[nodiscard]] int copyBytes() const { return scanWarps() * kWarpSize * 16; }
  /// The mbarriers that say a chunk is loaded. A prepare warp skips the other warps' chunks, and
  /// may wait for a phase only if it has seen the one before end. With this many, each mbarrier
  /// always serves the same warp of each head.
  [[nodiscard]] int loadedBarriers() const {
    return std::lcm(slots, prepareWarps / heads * blocksInCluster());
  }
};

/// The name of a buffer of images starts like this.
inline constexpr llvm::StringLiteral kImagesPrefix = "~images";

/// Gives a stage with a chunk loop its variants, or says why no schedule fits the target. The
/// stage's function is left for the caller to erase.
std::optional<Obstacle> addChunkedVariants(plan::StageOp stage, const Target &target);

} // namespace recurc::schedule
