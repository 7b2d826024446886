// What follows a sum along a state's rows, such as a norm of the output. It has a stage of its own,
// since warps split the rows. But a block that has them all can pass them through shared memory.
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
  /// What those need of the scan. The rest follows from inputs, element by element.
  llvm::SetVector<mlir::Value> passed;
};

/// A copy of a chunked stage's function that also does the next stage's work. Null unless that has
/// no states, and reads the chunked stage's results at the same token.
mlir::OwningOpRef<rec::FuncOp> joinNextStage(plan::StageOp stage, rec::FuncOp chunked);

} // namespace recurc::schedule
