#include "lowering/analysis/Diagonal.h"
#include "lowering/schedule/Passes.h"
#include "lowering/support/BoundTensor.h"
#include "lowering/support/Forms.h"
#include "lowering/target/Target.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {

#define GEN_PASS_DEF_PLANCHOOSESTRIPS
#include "lowering/schedule/Passes.h.inc"

namespace {

/// The elements of one value, over all the heads of a strip, that a block still holds in registers.
constexpr double kMostElements = 2048;

LogicalResult chooseStrip(FuncOp func) {
  // A function with its own work list, such as a chain over segments, takes one head at a time.
  auto scan = dyn_cast<ScanOp>(findRecurrence(func));
  if (!scan || func->hasAttr(plan::kWorkAttribute))
    return success();
  bool isDiagonal = isInForm(func, plan::FormKind::Streaming) && !scan.getInits().empty();
  if (!isDiagonal && !isInForm(func, plan::FormKind::Serial))
    return success();
  AxisAnalysis axes(func);
  double largest = 1;
  func.getBody()->walk([&](Operation *op) {
    for (Value value : op->getOperands()) {
      double elements = 1;
      for (Axis axis : axes.of(value).features().list())
        elements *= static_cast<double>(axes.size(axis));
      largest = std::max(largest, elements);
    }
  });
  int strip = plan::optionsOf(func).getStrip();
  // A diagonal kernel takes the heads as its channels only if the step has no other axis.
  if (isDiagonal)
    strip = largest > 1 ? 1 : std::min(strip, kDividedExtent);
  // A warp that has a head's features along its lanes shares nothing with the next head's.
  if (largest >= kWarpSize && !sharesVectors(func, axes))
    strip = 1;
  while (strip > 1 && strip * largest > kMostElements)
    strip /= 2;
  func.setStrip(strip);
  return success();
}

struct PlanChooseStrips : impl::PlanChooseStripsBase<PlanChooseStrips> {
  void runOnOperation() override {
    if (failed(forEachFunction(getOperation(), chooseStrip)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
