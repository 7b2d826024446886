// An *epilogue* is a sum along a state's rows and what follows from it, such as a norm of the
// output over V. It normally needs a stage of its own, since the rows are divided among warps and
// blocks. But a block that has all the rows can exchange them through shared memory, and save that
// launch.
#pragma once

#include "dialect/chunk/ChunkOps.h"
#include "dialect/plan/PlanOps.h"
#include "dialect/rec/Axes.h"

#include "llvm/ADT/SetVector.h"

namespace recurc::schedule {

struct Epilogue {
  /// Empty if the loop has none, or one that does more than combine a token's rows.
  static std::optional<Epilogue> find(rec::FuncOp func, rec::Axis row);

  /// The sums, and all that depends on them.
  llvm::DenseSet<mlir::Value> values;
  /// The operands of those that the scan must leave in shared memory. The epilogue computes its
  /// other operands itself, element by element from inputs.
  llvm::SetVector<mlir::Value> passed;
};

/// A copy of a chunked stage's function that also does the next stage's work. Null unless that has
/// no states, and reads the chunked stage's results at the same token.
mlir::OwningOpRef<rec::FuncOp> joinNextStage(plan::StageOp stage, rec::FuncOp chunked);

} // namespace recurc::schedule
