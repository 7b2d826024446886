#include "lowering/plan/Stages.h"
#include "lowering/schedule/MapSchedule.h"
#include "lowering/schedule/Marks.h"
#include "lowering/schedule/Passes.h"
#include "lowering/support/Forms.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {

#define GEN_PASS_DEF_PLANADDCAREFULMAPS
#include "lowering/schedule/Passes.h.inc"

namespace {

using namespace schedule;

/// Gives marks to each scan that writes something for the map, and returns those buffers.
SmallVector<Value> addMarks(plan::StageOp map) {
  SmallVector<Value> marks;
  for (auto [number, stage] : llvm::enumerate(numberedStages(map->getParentOfType<ModuleOp>()))) {
    auto isForMap = [&](Value buffer) { return llvm::is_contained(map.getReads(), buffer); };
    auto variants = stage.getOps<plan::VariantOp>();
    if (llvm::none_of(stage.getWrites(), isForMap) || variants.empty())
      continue;
    auto schedule = dyn_cast_if_present<plan::ChunkedAttr>((*variants.begin()).getScheduleAttr());
    if (!schedule)
      continue;
    FuncOp scan = (*variants.begin()).getFunction();
    // The scans of an earlier part of the step only give this one its inputs.
    if (plan::Work::of(scan).span == 0 || !plan::findBuffers(scan, kMarksPrefix).empty())
      continue;
    int warps = marksOfHead(ChunkProblem::of(scan, schedule.getSupply()));
    OpBuilder b(stage);
    marks.push_back(createBuffer(b, stage.getLoc(), (kMarksPrefix + Twine(number + 1)).str(),
                                 b.getF32Type(), {"sequence", "head", "warp"},
                                 {{kSequenceCount}, {scan.getHeadAxis().str()}, {"", warps}}));
    stage.getWritesMutable().append(marks.back());
  }
  return marks;
}

LogicalResult addCarefulMap(FuncOp func) {
  auto variant = dyn_cast<plan::VariantOp>(func->getParentOp());
  if (!variant || !isa_and_present<plan::MapAttr>(variant.getScheduleAttr()) ||
      !plan::precisionOf(func) || plan::precisionOf(func).getCareful())
    return success();
  // An attempt that meets a NaN is repeated anyway.
  if (func->hasAttr(plan::kWatchedAttribute))
    return success();
  FailureOr<Target> target = Target::of(func);
  if (failed(target))
    return failure();
  auto map = cast<plan::StageOp>(variant->getParentOp());
  SmallVector<Value> reads(map.getReads()), marks = addMarks(map);
  // A map that needs no scan takes no value from one token to another.
  if (marks.empty())
    return success();
  reads.append(marks);

  OpBuilder b(func.getContext());
  b.setInsertionPointAfter(map);
  auto stage = plan::StageOp::create(b, map.getLoc(), "those again, for heads that have a NaN",
                                     /*chunked=*/true, reads, map.getWrites());
  FuncOp copy = func.clone();
  stage.getRegion().emplaceBlock().push_back(copy);
  makeCareful(copy);
  if (std::optional<Obstacle> obstacle = addMapVariant(stage, *target))
    return emitError(obstacle->location, obstacle->reason);
  copy.erase();
  return success();
}

struct PlanAddCarefulMaps : impl::PlanAddCarefulMapsBase<PlanAddCarefulMaps> {
  void runOnOperation() override {
    if (failed(forEachFunction(getOperation(), addCarefulMap)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
