#include "lowering/analysis/RunningAngles.h"

#include "dialect/plan/PlanOps.h"
#include "lowering/analysis/StateAnalysis.h"
#include "lowering/support/BoundTensor.h"

#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {
namespace {

/// The value and all that it is computed from, at this token or an earlier one.
llvm::SetVector<Value> historyOf(Value value, ScanOp scan) {
  llvm::SetVector<Value> found;
  found.insert(value);
  for (size_t i = 0; i < found.size(); ++i) {
    if (auto state = dyn_cast<BlockArgument>(found[i])) {
      found.insert(scan.getInits()[state.getArgNumber()]);
      found.insert(scan.getNextStates()[state.getArgNumber()]);
    } else {
      found.insert_range(found[i].getDefiningOp()->getOperands());
    }
  }
  return found;
}

bool hasRunningAngle(FuncOp func, DictionaryAttr gradients) {
  auto scan = dyn_cast<ScanOp>(findRecurrence(func));
  AxisAnalysis axes(func);
  auto isMatrix = [&](Value x) { return axes.isMatrix(x); };
  if (!scan || llvm::none_of(scan.getStates(), isMatrix))
    return false;

  // Whether a gradient sums the value's adjoints over many tokens.
  auto isSummedOverTime = [&](Value value) {
    llvm::SetVector<Value> history = historyOf(value, scan);
    bool hasState = llvm::any_of(history, llvm::IsaPred<BlockArgument>);
    return llvm::any_of(history, [&](Value x) {
      auto input = x.getDefiningOp<InputOp>();
      return input && gradients.contains(nameOfGradient(input)) &&
             (hasState || !axes.of(x).has(kTime));
    });
  };
  for (Operation &op : *scan.getBody())
    if (isa<math::SinOp, math::CosOp>(op) && isSummedOverTime(op.getOperand(0)))
      return true;
  return llvm::any_of(groupStates(scan), [&](const StateGroup &group) {
    Value first = scan.getStates()[group.front()];
    return group.size() > 1 && !isMatrix(first) && isSummedOverTime(first);
  });
}

} // namespace

void markRunningAngle(FuncOp func, DictionaryAttr gradients) {
  if (hasRunningAngle(func, gradients))
    func->setAttr(plan::kCancelsAttribute, UnitAttr::get(func.getContext()));
}

} // namespace recurc
