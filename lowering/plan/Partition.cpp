#include "lowering/plan/Feeders.h"
#include "lowering/plan/Passes.h"
#include "lowering/plan/Stateless.h"
#include "lowering/support/Forms.h"

using namespace mlir;

namespace recurc {

#define GEN_PASS_DEF_PLANPARTITION
#include "lowering/plan/Passes.h.inc"

namespace {

LogicalResult partition(rec::FuncOp func) {
  auto form = dyn_cast<plan::FormOp>(func->getParentOp());
  if (!form || awaitsGradients(func))
    return success();
  if (form.getKind() == plan::FormKind::Streaming && isStateless(func))
    return createStages(form, cutStateless(func));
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
