#include "lowering/schedule/ChainSchedule.h"
#include "lowering/schedule/ChunkSchedule.h"
#include "lowering/schedule/DiagonalSchedule.h"
#include "lowering/schedule/MapSchedule.h"
#include "lowering/schedule/PanelSchedule.h"
#include "lowering/schedule/Passes.h"
#include "lowering/schedule/SerialSchedule.h"
#include "lowering/schedule/StreamSchedule.h"
#include "lowering/support/Forms.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {

#define GEN_PASS_DEF_PLANCHOOSESCHEDULE
#include "lowering/schedule/Passes.h.inc"

namespace {

std::optional<Obstacle> addScanVariant(plan::StageOp stage, const Target &target) {
  FuncOp func = stage.getFunction();
  auto scan = cast<ScanOp>(findRecurrence(func));
  if (isInForm(func, plan::FormKind::Streaming) && !plan::Work::of(func).parallel) {
    if (schedule::addDiagonalVariant(stage, target))
      return std::nullopt;
    return Obstacle{scan.getLoc(), "a tile of its tokens does not fit in a block"};
  }
  // A serial kernel cannot gather what its steps compute.
  if (plan::Work::of(func).parallel && !scan.getOps<GatherOp>().empty() &&
      schedule::addDiagonalVariant(stage, target))
    return std::nullopt;
  if (!schedule::suitsPanels(func, target) && schedule::addSerialVariant(stage, target))
    return std::nullopt;
  return schedule::addPanelVariant(stage, target);
}

std::optional<Obstacle> addGpuVariants(plan::StageOp stage, const Target &target) {
  FuncOp func = stage.getFunction();
  Operation *recurrence = findRecurrence(func);
  if (plan::isChunkMap(func))
    return schedule::addMapVariant(stage, target);
  if (isa<chunk::LoopOp>(recurrence))
    return schedule::addChunkedVariants(stage, target);
  if (schedule::ChainProblem::of(func, target)) {
    schedule::addChainVariant(stage);
    return std::nullopt;
  }
  if (isa<ScanOp>(recurrence))
    return addScanVariant(stage, target);
  if (isa<ConvOp>(recurrence))
    return schedule::addStreamingVariant(stage);
  // A total has nothing to choose, nor has a stage that computes nothing of the spec's.
  schedule::VariantFields fields;
  if (recurrence->getNumOperands() != 0)
    fields.notes = {"each thread adds its parts in order"};
  schedule::addVariant(stage, func, fields);
  return std::nullopt;
}

LogicalResult chooseSchedule(FuncOp func) {
  auto stage = dyn_cast<plan::StageOp>(func->getParentOp());
  if (!stage)
    return success();
  if (isForCpu(stage)) {
    bool isDouble = plan::optionsOf(stage).getF64();
    schedule::addVariant(stage, func,
                         {.notes = {isDouble ? "vector loops in f64" : "vector loops in f32"}});
  } else {
    FailureOr<Target> target = Target::of(stage);
    if (failed(target))
      return failure();
    if (std::optional<Obstacle> obstacle = addGpuVariants(stage, *target))
      return blockForm(stage, *obstacle);
  }
  func.erase();
  return success();
}

struct PlanChooseSchedule : impl::PlanChooseScheduleBase<PlanChooseSchedule> {
  void runOnOperation() override {
    if (failed(forEachFunction(getOperation(), chooseSchedule)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
