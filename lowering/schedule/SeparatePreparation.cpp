#include "lowering/plan/Stages.h"
#include "lowering/schedule/ChunkBuffers.h"
#include "lowering/schedule/Passes.h"
#include "lowering/schedule/Variants.h"
#include "lowering/support/Forms.h"
#include "lowering/support/Types.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {

#define GEN_PASS_DEF_PLANSEPARATEPREPARATION
#include "lowering/schedule/Passes.h.inc"

namespace {

LogicalResult separatePreparation(FuncOp func) {
  using namespace schedule;
  auto variant = dyn_cast<plan::VariantOp>(func->getParentOp());
  auto attribute =
      variant ? dyn_cast_if_present<plan::ChunkedAttr>(variant.getScheduleAttr()) : nullptr;
  if (!attribute || attribute.getSupply() == Supply::Ring)
    return success();
  ChunkSchedule schedule = ChunkSchedule::of(attribute);
  ChunkProblem problem = ChunkProblem::of(func, schedule.supply);
  int imageBytes = ChunkBuffers(problem, schedule).bytesOf(Area::Slot);

  auto scan = cast<plan::StageOp>(variant->getParentOp());
  SmallVector<plan::StageOp> stages = numberedStages(func->getParentOfType<ModuleOp>());
  std::string name = (kImagesPrefix + Twine(llvm::find(stages, scan) - stages.begin() + 1)).str();
  OpBuilder b(scan);
  Value images = createBuffer(
      b, scan.getLoc(), name, b.getF32Type(), {"span", "head", "word"},
      {{kSpanCount, problem.chunk}, {func.getHeadAxis().str()}, {"", imageBytes / kF32Bytes}});
  auto prepare = plan::StageOp::create(b, scan.getLoc(), "the chunks of the next kernel",
                                       /*chunked=*/true, scan.getReads(), images);
  for (plan::BufferOp magnitudes : plan::findBuffers(func, kMagnitudesPrefix))
    prepare.getWritesMutable().append(magnitudes.getResult());
  prepare.getRegion().emplaceBlock();
  schedule.prepares = true;
  addVariant(prepare, func,
             {.schedule = schedule.toAttribute(b.getContext()),
              .notes = {"each warp prepares one chunk, and writes " +
                        std::to_string(imageBytes / 1024) + " KiB"}});
  scan.getReadsMutable().append(images);
  return success();
}

struct PlanSeparatePreparation : impl::PlanSeparatePreparationBase<PlanSeparatePreparation> {
  void runOnOperation() override {
    if (failed(forEachFunction(getOperation(), separatePreparation)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
