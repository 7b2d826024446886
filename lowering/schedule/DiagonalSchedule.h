// The schedule of a diagonal kernel, for the steps of analysis/Diagonal.h. A block takes some
// channels of one sequence, and goes through its tokens a *tile* at a time. All of a tile's values
// have one layout: each thread holds a few neighbouring channels for a *run* of consecutive tokens.
//
// For example, with 256 threads, 16 lanes and runs of 8, a tile has 32 channels and 128 tokens.
// Thread 0 has channels 0 and 1 of tokens 0 to 7, thread 1 has channels 2 and 3 of those, and
// thread 16 has channels 0 and 1 of tokens 8 to 15.
#pragma once

#include "dialect/contract/Interface.h"
#include "dialect/plan/PlanOps.h"
#include "dialect/tile/TileOps.h"
#include "lowering/analysis/Diagonal.h"
#include "lowering/target/Target.h"

namespace recurc::schedule {

struct DiagonalSchedule {
  /// Empty if the attribute does not suit the function and the target, as in an edited plan.
  static std::optional<DiagonalSchedule> of(rec::FuncOp func, plan::DiagonalAttr attribute,
                                            const Target &target);

  [[nodiscard]] int extent(rec::Axis axis) const { return step.extent(axis, axes); }
  /// The runs that lie side by side in a tile, and all their tokens.
  [[nodiscard]] int runs() const { return threads / lanes; }
  [[nodiscard]] int tokens() const { return runs() * run; }
  /// Whether a thread takes all channels of one token, in a step without states.
  [[nodiscard]] bool takesWholeTokens() const {
    return lanes == 1 && run == 1 && step.groups.empty() && !work.rows;
  }
  /// The runs in one warp are combined by shuffles. That leaves so many *parts* of the tile, whose
  /// maps pass through shared memory.
  [[nodiscard]] int parts() const { return threads / std::max(lanes, kWarpSize); }
  [[nodiscard]] int partTokens() const { return tokens() / parts(); }
  /// The shared memory for those maps and for sums, without any for reading ahead.
  [[nodiscard]] int sharedBytes() const;
  /// The layout of a value with these axes.
  [[nodiscard]] tile::LayoutAttr layout(rec::AxisSet has) const;

  /// Threads that take whole tokens would each access a row of their own, in halves of sectors. So
  /// an input or output with long rows is *staged*: it passes through a buffer in shared memory,
  /// and device memory is accessed in a layout whose lanes lie along the rows.
  [[nodiscard]] bool isStaged(mlir::Operation *tensor) const;
  [[nodiscard]] tile::BufferType stagingType(mlir::Operation *tensor) const;
  [[nodiscard]] tile::LayoutAttr rowLayout(mlir::Operation *tensor) const;

  mutable rec::AxisAnalysis axes;
  mutable rec::ScanOp scan;
  plan::Work work;
  DiagonalStep step;
  int threads = 0, lanes = 1, run = 1;
};

/// Gives a stage with a scan a diagonal kernel. Returns false, and changes nothing, if its step is
/// not diagonal or no such kernel fits the target.
bool addDiagonalVariant(plan::StageOp stage, const Target &target);

} // namespace recurc::schedule
