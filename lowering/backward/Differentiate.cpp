#include "lowering/backward/Backward.h"
#include "lowering/backward/Passes.h"
#include "lowering/plan/Stateless.h"
#include "lowering/support/Forms.h"
#include "lowering/target/Target.h"

using namespace mlir;

namespace recurc {

#define GEN_PASS_DEF_PLANDIFFERENTIATE
#include "lowering/backward/Passes.h.inc"

namespace {

LogicalResult buildGraph(Backward &backward, plan::FormOp form) {
  if (isa<rec::ConvOp>(rec::findRecurrence(backward.graph.func)))
    return backward.convolve();
  switch (form.getKind()) {
  case plan::FormKind::Chunked:
    return form.getByScans() ? backward.transpose() : backward.differentiateChunks();
  case plan::FormKind::Streaming:
    return isStateless(backward.graph.func) ? backward.differentiateStateless() : backward.stream();
  case plan::FormKind::Serial:
    break;
  }
  return backward.replay();
}

LogicalResult differentiate(rec::FuncOp func) {
  auto form = dyn_cast<plan::FormOp>(func->getParentOp());
  if (!form || !awaitsGradients(func))
    return success();
  if (!isa<rec::ScanOp, rec::ConvOp>(rec::findRecurrence(func)))
    return emitError(func.getLoc(), "only a rec.scan or a rec.conv is differentiated");
  Backward backward(func, cast<plan::RecurrenceOp>(form->getParentOp()).getGradientsAttr());
  // On a GPU, each warp holds only some rows of the state, so a sum along the rows is stored as one
  // partial sum for each warp.
  backward.graph.rowsInPart = isForCpu(form) ? 0 : kRowsPerWarp;
  if (succeeded(buildGraph(backward, form)))
    return createStages(form, backward.graph.cut());
  std::optional<Obstacle> obstacle = backward.obstacle();
  return obstacle ? blockForm(form, *obstacle) : failure();
}

struct PlanDifferentiate : impl::PlanDifferentiateBase<PlanDifferentiate> {
  void runOnOperation() override {
    if (failed(forEachFunction(getOperation(), differentiate)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
