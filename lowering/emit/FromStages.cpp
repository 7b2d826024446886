#include "dialect/contract/Plan.h"
#include "lowering/emit/Kernels.h"
#include "lowering/emit/Passes.h"
#include "lowering/support/Forms.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {

#define GEN_PASS_DEF_TILEFROMSTAGES
#include "lowering/emit/Passes.h.inc"

namespace {

LogicalResult emitKernel(FuncOp func) {
  auto variant = dyn_cast<plan::VariantOp>(func->getParentOp());
  if (!variant)
    return emitError(func.getLoc(), "this function has no schedule; start again from the spec");
  FailureOr<Target> target = Target::of(func);
  if (failed(target))
    return failure();
  Attribute schedule = variant.getScheduleAttr();
  if (auto chunked = dyn_cast_if_present<plan::ChunkedAttr>(schedule))
    return emit::emitChunked(variant, chunked, *target);
  if (auto map = dyn_cast_if_present<plan::MapAttr>(schedule))
    return emit::emitMap(variant, map, *target);
  if (auto serial = dyn_cast_if_present<plan::SerialAttr>(schedule))
    return emit::emitSerial(variant, serial, *target);
  if (auto diagonal = dyn_cast_if_present<plan::DiagonalAttr>(schedule))
    return emit::emitDiagonal(variant, diagonal, *target);
  if (auto panels = dyn_cast_if_present<plan::PanelsAttr>(schedule))
    return emit::emitPanels(variant, panels, *target);
  if (auto chain = dyn_cast_if_present<plan::ChainAttr>(schedule))
    return emit::emitChain(variant, chain, *target);
  if (auto streaming = dyn_cast_if_present<plan::StreamingAttr>(schedule))
    return emit::emitStreaming(variant, streaming, *target);
  if (!isa<TotalOp>(findRecurrence(func)))
    return variant.emitOpError("needs a schedule");
  plan::ProgramKind kind = variant->getParentOfType<plan::ProgramOp>().getKind();
  if (kind == plan::ProgramKind::WorkList)
    return emit::emitWorkList(variant, *target);
  if (kind == plan::ProgramKind::IndexCheck)
    return emit::emitIndexCheck(variant, *target);
  if (!plan::findBuffers(func, kMagnitudesPrefix).empty())
    return plan::findBuffers(func, kRepeatsPrefix).empty() ? emit::emitClear(variant, *target)
                                                           : emit::emitJudge(variant, *target);
  return emit::emitTotal(variant, *target);
}

struct TileFromStages : impl::TileFromStagesBase<TileFromStages> {
  void runOnOperation() override {
    if (failed(forEachFunction(getOperation(), emitKernel)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
