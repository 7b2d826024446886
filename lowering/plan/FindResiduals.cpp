#include "lowering/plan/Passes.h"

using namespace mlir;

namespace recurc {

#define GEN_PASS_DEF_PLANFINDRESIDUALS
#include "lowering/plan/Passes.h.inc"

namespace {

void markResiduals(plan::ProgramOp program) {
  for (auto buffer : program.getOps<plan::BufferOp>())
    buffer.setResidual(true);
  // Stages come in order, so the buffers that one reads have already been judged.
  for (auto stage : program.getOps<plan::StageOp>())
    if (stage.needsGradients())
      for (Value buffer : stage.getWrites())
        buffer.getDefiningOp<plan::BufferOp>().setResidual(false);
}

struct PlanFindResiduals : impl::PlanFindResidualsBase<PlanFindResiduals> {
  void runOnOperation() override {
    if (plan::optionsOf(getOperation()).getBackward())
      for (auto program : getOperation().getOps<plan::ProgramOp>())
        markResiduals(program);
  }
};

} // namespace
} // namespace recurc
