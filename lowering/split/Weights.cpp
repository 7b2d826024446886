#include "lowering/split/Weights.h"

#include "lowering/analysis/StateAnalysis.h"
#include "lowering/split/StateParts.h"
#include "lowering/support/BoundTensor.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {
namespace {

/// Smaller weights would leave most of a tensor core's tile empty, and cost little where they are.
constexpr int64_t kShortestSide = 16;

/// A matrix that needs no input is a mask, whose products are exact as they are.
bool isWeight(Value value, AxisAnalysis &axes) {
  SmallVector<Axis> sides = axes.of(value).features().list();
  return sides.size() == 2 && !axes.of(value).has(kTime) &&
         llvm::all_of(sides, [&](Axis axis) { return axes.size(axis) >= kShortestSide; }) &&
         !inputsOf(value).empty();
}

} // namespace

void carryWeights(FuncOp func) {
  auto scan = cast<ScanOp>(findRecurrence(func));
  AxisAnalysis axes(func);
  DenseSet<Operation *> fedBack;
  for (const StateGroup &group : groupStates(scan))
    fedBack.insert_range(StateAnalysis(scan, group).pathToNext());

  llvm::MapVector<Value, SmallVector<OpOperand *>> uses;
  for (auto product : scan.getOps<ContractOp>())
    for (OpOperand &operand : product->getOpOperands()) {
      Value vector = product.getOperand(1 - operand.getOperandNumber());
      if (!fedBack.contains(product) && isWeight(operand.get(), axes) && !axes.isMatrix(product) &&
          axes.of(vector).features() == axes.summedBy(product))
        uses[operand.get()].push_back(&operand);
    }

  Builder b(func.getContext());
  for (auto &[weight, operands] : uses) {
    auto names = llvm::map_to_vector(axes.of(weight).features().list(),
                                     [&](Axis axis) { return axes.name(axis); });
    scan = appendState(scan, weight, b.getStrArrayAttr(names));
    for (OpOperand *operand : operands)
      operand->set(scan.getStates().back());
  }
}

} // namespace recurc
