// The schedule of a scan whose step applies a matrix to a matrix state, as the chain of segments
// does: s ← M s + N. Blocks divide the state's columns, and each reads every M. So its few steps
// are limited by the bandwidth of L2, unless a block takes more columns than it could multiply
// without the tensor cores.
#pragma once

#include "dialect/plan/PlanOps.h"
#include "dialect/rec/Axes.h"
#include "lowering/target/Target.h"

namespace recurc::schedule {

struct ChainProblem {
  /// Empty unless the target has tensor cores for f32, and the function is a scan over segments
  /// whose one state has two axes, and whose one `rec.apply` takes that state. A piece of the
  /// matrix must fit in shared memory too.
  static std::optional<ChainProblem> of(rec::FuncOp func, const Target &target);

  /// Two warps for each scheduler hide most of each other's latencies.
  static constexpr int kMostWarps = 8;
  /// The narrowest accumulator gives the most blocks, and the shortest step.
  static constexpr int kColumns = 16;

  /// The pieces that fit beside a block's `columns` of the state.
  [[nodiscard]] int slots(int columns, const Target &target) const;

  mutable rec::ScanOp scan;
  mutable rec::ApplyOp applied;
  /// The state's axis that the matrix mixes, the matrix's own axis, and the state's other axis.
  rec::Axis row = 0, summed = 0, column = 0;
  /// The state's rows, padded to a power of two.
  int rows = 0;
  /// The columns of the matrix in one piece.
  int depth = 0;
};

/// Gives such a stage its variant. The stage's function is left for the caller to erase.
void addChainVariant(plan::StageOp stage);

} // namespace recurc::schedule
