#include "lowering/plan/Passes.h"

using namespace mlir;

namespace recurc {

#define GEN_PASS_DEF_PLANFINDRESIDUALS
#include "lowering/plan/Passes.h.inc"

namespace {

/// Stages are taken from the last, so those that read a buffer are judged before its writer.
void markStages(plan::ProgramOp program) {
  auto stages = llvm::to_vector(program.getOps<plan::StageOp>());
  for (plan::StageOp stage : llvm::reverse(stages)) {
    auto isSpared = [&](Value buffer) {
      return buffer.getDefiningOp<plan::BufferOp>().getResidual() ||
             llvm::all_of(buffer.getUsers(), [&](Operation *user) {
               return user == stage || cast<plan::StageOp>(user).getRecomputes();
             });
    };
    stage.setRecomputes(!stage.getWrites().empty() && !plan::writesCallersTensor(stage) &&
                        llvm::all_of(stage.getWrites(), isSpared));
  }
}

struct PlanFindResiduals : impl::PlanFindResidualsBase<PlanFindResiduals> {
  void runOnOperation() override {
    if (plan::optionsOf(getOperation()).getBackward())
      for (auto program : getOperation().getOps<plan::ProgramOp>())
        markStages(program);
  }
};

} // namespace
} // namespace recurc
