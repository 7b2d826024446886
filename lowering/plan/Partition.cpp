#include "lowering/analysis/Diagonal.h"
#include "lowering/plan/Feeders.h"
#include "lowering/plan/Passes.h"
#include "lowering/plan/Stateless.h"
#include "lowering/support/Forms.h"
#include "lowering/target/Target.h"

using namespace mlir;

namespace recurc {

#define GEN_PASS_DEF_PLANPARTITION
#include "lowering/plan/Passes.h.inc"

namespace {

/// For a diagonal step on a GPU: the axis that its blocks can divide only by leaving its sums to a
/// second stage, if there is one.
std::optional<rec::Axis> findSummedChannels(rec::FuncOp func) {
  if (!isa<rec::ScanOp>(rec::findRecurrence(func)) || isForCpu(func))
    return std::nullopt;
  std::variant<DiagonalStep, Obstacle> found = DiagonalStep::analyze(func);
  const auto *step = std::get_if<DiagonalStep>(&found);
  return step != nullptr && !step->divided ? step->dividedBySums : std::nullopt;
}

SmallVector<StageFunction> separateSums(rec::FuncOp func, rec::Axis divided) {
  Graph graph(func);
  auto scan = cast<rec::ScanOp>(rec::findRecurrence(func));
  StageId stage = graph.addDividedStage({}, divided, "the outputs, with each sum in parts");
  graph.tail = graph.addParallelStage("the totals of those parts");
  SmallVector<Carry *> carries;
  SmallVector<Value> outputs = graph.copyStep(scan, stage, carries);
  for (auto [carry, init, final] : llvm::zip(carries, scan.getInits(), scan.getResults())) {
    carry->init = init;
    final.replaceAllUsesWith(carry->final);
  }
  for (auto [result, value] : llvm::zip(scan.getOutputs(), outputs))
    result.replaceAllUsesWith(value);
  graph.contributeOutputs();
  return graph.cut();
}

LogicalResult partition(rec::FuncOp func) {
  auto form = dyn_cast<plan::FormOp>(func->getParentOp());
  if (!form || awaitsGradients(func))
    return success();
  if (form.getKind() == plan::FormKind::Streaming && isStateless(func))
    return createStages(form, cutStateless(func));
  if (form.getKind() == plan::FormKind::Streaming)
    if (std::optional<rec::Axis> divided = findSummedChannels(func))
      return createStages(form, separateSums(func, *divided));
  bool isChunked = form.getKind() == plan::FormKind::Chunked;
  if (isChunked && hasWorkBesideMatrix(func))
    return createStages(form, separateFeeders(func));
  createStage({func, "the outputs", isChunked});
  return success();
}

struct PlanPartition : impl::PlanPartitionBase<PlanPartition> {
  void runOnOperation() override {
    if (failed(forEachFunction(getOperation(), partition)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
