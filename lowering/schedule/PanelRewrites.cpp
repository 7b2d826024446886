// Rewrites that fit a step to the panel kernel. They leave it outside the normal form.
#include "lowering/rec/Rewrites.h"
#include "lowering/schedule/PanelSchedule.h"
#include "lowering/support/Algebra.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::schedule {
namespace {

/// The same number as a value of its own, which can be stored apart from the first.
Value copyOf(Value value, Algebra &b) { return b.mul(value, b.number(1)); }

/// A state that takes another's value does so through a stored copy, as if it were computed.
void copyTakenStates(ScanOp scan, AxisAnalysis &axes) {
  Algebra b(&scan.getBody()->back(), axes);
  for (auto [state, next] : llvm::zip(scan.getStates(), scan.getBody()->back().getOpOperands()))
    if (isa<BlockArgument>(next.get()) && next.get() != state)
      next.set(copyOf(next.get(), b));
}

/// Every warp loads the whole of a product's right operand. So each computed operand gets a copy
/// that only products use, and that is stored in their type.
void copyOperands(ScanOp scan, Type operand, AxisAnalysis &axes) {
  DenseMap<Value, Value> copies;
  for (auto product : scan.getOps<ContractOp>()) {
    if (!multipliesMatrices(product, axes))
      continue;
    Algebra b(product, axes);
    for (OpOperand &use : product->getOpOperands()) {
      auto input = use.get().getDefiningOp<InputOp>();
      if (!axes.of(use.get()).has(kTime) || (input && input.getBindingAttr().getDtype() == operand))
        continue;
      Value &copy = copies[use.get()];
      if (!copy)
        copy = copyOf(use.get(), b);
      use.set(copy);
    }
  }
}

} // namespace

void rewriteForPanels(FuncOp func, const Target &target) {
  // This cannot fail, since no output changes.
  std::ignore = expandToSums(func, /*keepsGathers=*/true);
  auto scan = cast<ScanOp>(findRecurrence(func));
  AxisAnalysis axes(func);
  copyTakenStates(scan, axes);
  if (plan::PrecisionAttr precision = plan::precisionOf(func);
      precision && !target.vulkan && !precision.getOperand().isF32())
    copyOperands(scan, precision.getOperand(), axes);
  mergeSums(func, kMostSmallElements);
}

} // namespace recurc::schedule
