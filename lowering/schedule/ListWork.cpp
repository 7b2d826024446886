#include "lowering/plan/Stages.h"
#include "lowering/schedule/Passes.h"
#include "lowering/schedule/Variants.h"
#include "lowering/support/Forms.h"
#include "lowering/target/Target.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {

#define GEN_PASS_DEF_PLANLISTWORK
#include "lowering/schedule/Passes.h.inc"

namespace {

/// Whether each block of the function's kernel takes a whole packed sequence token by token, or
/// chunk by chunk, so that its time is that of the sequence's length.
bool walksSequences(FuncOp func) {
  auto variant = dyn_cast<plan::VariantOp>(func->getParentOp());
  plan::Work work = plan::Work::of(func);
  return variant &&
         isa_and_present<plan::ChunkedAttr, plan::SerialAttr, plan::DiagonalAttr>(
             variant.getScheduleAttr()) &&
         func.getPacked() && !work.parallel && work.overSpans == 0 &&
         !func->hasAttr(plan::kDecodeAttribute) &&
         func->getParentOfType<plan::ProgramOp>().getKind() == plan::ProgramKind::Whole;
}

void addWorkListProgram(ModuleOp module, FuncOp like) {
  OpBuilder b = OpBuilder::atBlockEnd(module.getBody());
  auto program = plan::ProgramOp::create(b, like.getLoc(), plan::ProgramKind::WorkList, nullptr);
  b.createBlock(&program.getRegion());
  plan::StageOp stage = createBareStage(b, like, "lists the sequences, longest first", {}, {});
  FuncOp func = stage.getFunction();
  schedule::addVariant(stage, func, {});
  func.erase();
}

struct PlanListWork : impl::PlanListWorkBase<PlanListWork> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    if (isForCpu(module))
      return;
    FailureOr<Target> target = Target::of(module);
    if (failed(target))
      return signalPassFailure();
    // The runtime cannot tell how many blocks a Vulkan device runs at once, nor in which order.
    if (target->vulkan)
      return;
    SmallVector<FuncOp> walkers;
    module.walk([&](FuncOp func) {
      if (walksSequences(func) && !func->hasAttr(plan::kListedAttribute))
        walkers.push_back(func);
    });
    if (!walkers.empty())
      addWorkListProgram(module, walkers.front());
    for (FuncOp func : walkers)
      func->setAttr(plan::kListedAttribute, UnitAttr::get(&getContext()));
  }
};

} // namespace
} // namespace recurc
