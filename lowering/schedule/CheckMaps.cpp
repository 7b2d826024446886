#include "lowering/schedule/MapSchedule.h"
#include "lowering/schedule/Passes.h"
#include "lowering/support/Forms.h"

using namespace mlir;

namespace recurc {

#define GEN_PASS_DEF_PLANCHECKMAPS
#include "lowering/schedule/Passes.h.inc"

namespace {

LogicalResult checkMap(rec::FuncOp func) {
  auto form = func->getParentOfType<plan::FormOp>();
  if (!form || !plan::isChunkMap(func) || isForCpu(func))
    return success();
  FailureOr<Target> target = Target::of(func);
  if (failed(target))
    return failure();
  std::variant<schedule::MapChoice, Obstacle> choice = schedule::chooseMapSchedule(func, *target);
  const auto *obstacle = std::get_if<Obstacle>(&choice);
  if (obstacle == nullptr) {
    form.setSpills(std::get<schedule::MapChoice>(choice).spills);
    return success();
  }
  // A careful map keeps in device memory what does not fit in shared memory. It is slow, but the
  // serial form of so large a state is far slower.
  schedule::makeCareful(func);
  if (std::holds_alternative<Obstacle>(schedule::chooseMapSchedule(func, *target)))
    return blockForm(form, *obstacle);
  form.setSpills(true);
  addRemark(form, obstacle->location, "takes gradients without tensor cores: " + obstacle->reason);
  return success();
}

struct PlanCheckMaps : impl::PlanCheckMapsBase<PlanCheckMaps> {
  void runOnOperation() override {
    if (failed(forEachFunction(getOperation(), checkMap)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
