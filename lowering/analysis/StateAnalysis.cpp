#include "lowering/analysis/StateAnalysis.h"

using namespace mlir;

namespace recurc {

StateAnalysis::StateAnalysis(Value state)
    : step(state.getParentBlock()),
      next(step->back().getOperand(cast<BlockArgument>(state).getArgNumber())), dependent{state} {
  for (Operation &op : *step)
    if (llvm::any_of(op.getOperands(), [&](Value x) { return reaches(x); }))
      dependent.insert_range(op.getResults());
}

bool StateAnalysis::isAffine(Operation *op) const {
  if (llvm::none_of(op->getOperands(), [&](Value x) { return reaches(x); }))
    return true;
  return TypeSwitch<Operation *, bool>(op)
      .Case<arith::AddFOp, arith::SubFOp, arith::NegFOp, rec::PartnerOp>([](auto) { return true; })
      .Case<arith::MulFOp, rec::ContractOp>(
          [&](auto) { return !(reachesOperand(op, 0) && reachesOperand(op, 1)); })
      .Case([&](arith::DivFOp division) { return !reaches(division.getRhs()); })
      .Case([&](rec::RotateOp rotation) { return !reaches(rotation.getAngle()); })
      .Case([&](arith::SelectOp select) { return !reaches(select.getCondition()); })
      .Default(false);
}

bool StateAnalysis::onlyAdds(Operation *op) const {
  if (isa<arith::AddFOp>(op))
    return reachesOperand(op, 0) != reachesOperand(op, 1);
  return isa<arith::SubFOp>(op) && !reachesOperand(op, 1);
}

SmallVector<Operation *> StateAnalysis::pathToNext() const {
  DenseSet<Value> needed = neededBy(next, *step);
  SmallVector<Operation *> path;
  for (Operation &op : step->without_terminator())
    if (reaches(op.getResult(0)) && needed.contains(op.getResult(0)))
      path.push_back(&op);
  return path;
}

Operation *StateAnalysis::findNonAffineOp() const {
  bool isRunningSum = true;
  for (Operation *op : pathToNext()) {
    bool wrapsRunningSum = isRunningSum && isa<rec::WrapOp>(op) && op->getResult(0) == next;
    if (!wrapsRunningSum && !isAffine(op))
      return op;
    isRunningSum &= onlyAdds(op);
  }
  return nullptr;
}

FloatAttr StateAnalysis::period() const {
  auto wrap = next.getDefiningOp<rec::WrapOp>();
  return wrap && reaches(next) ? wrap.getPeriodAttr() : FloatAttr();
}

DenseSet<Value> neededBy(ValueRange roots, Block &step) {
  DenseSet<Value> needed(roots.begin(), roots.end());
  for (Operation &op : llvm::reverse(step.without_terminator()))
    if (needed.contains(op.getResult(0)))
      needed.insert_range(op.getOperands());
  return needed;
}

SmallVector<unsigned> orderStates(rec::ScanOp scan) {
  auto waiting = llvm::to_vector(llvm::seq<unsigned>(scan.getInits().size()));
  auto readsNoWaitingState = [&](unsigned index) {
    DenseSet<Value> needed = neededBy(scan.getNextStates()[index], *scan.getBody());
    return llvm::none_of(waiting, [&](unsigned other) {
      return other != index && needed.contains(scan.getStates()[other]);
    });
  };
  SmallVector<unsigned> order;
  while (true) {
    auto *ready = llvm::find_if(waiting, readsNoWaitingState);
    if (ready == waiting.end())
      return order;
    order.push_back(*ready);
    waiting.erase(ready);
  }
}

} // namespace recurc
