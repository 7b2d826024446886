// Chooses a spec's form, cuts it into stages, and gives each to a back end.
#pragma once

#include "dialect/contract/Plan.h"
#include "dialect/contract/Signature.h"
#include "lowering/plan/Graph.h"
#include "lowering/support/Obstacle.h"
#include "lowering/target/Target.h"

namespace recurc {

/// One try at one form, for a specialized and normalized function of a module. After a failure,
/// which leaves either a diagnostic or `obstacle`, the module and the plan are of no further use.
class Planner {
public:
  Planner(rec::FuncOp func, const Signature &signature, const CompileOptions &options, Plan &plan);

  /// Leaves a function for each stage.
  mlir::LogicalResult makeStages(bool isChunked);
  /// Replaces them by kernels. A null target is the CPU.
  mlir::LogicalResult lower(const Target *target);

  std::optional<Obstacle> obstacle;

private:
  mlir::LogicalResult chunk(rec::FuncOp stage);
  mlir::LogicalResult chunkStages();
  mlir::LogicalResult differentiate(bool isChunked);

  rec::FuncOp func;
  const Signature &signature;
  const CompileOptions &options;
  Plan &plan;
  /// The plan may already hold those of other functions.
  size_t firstTemporary;
  llvm::SmallVector<StageFunction> stages;
};

} // namespace recurc
