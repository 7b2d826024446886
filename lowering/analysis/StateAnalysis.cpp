#include "lowering/analysis/StateAnalysis.h"

#include "llvm/ADT/BitVector.h"

using namespace mlir;

namespace recurc {

StateAnalysis::StateAnalysis(Value state)
    : StateAnalysis(cast<rec::ScanOp>(state.getParentBlock()->getParentOp()),
                    {cast<BlockArgument>(state).getArgNumber()}) {}

StateAnalysis::StateAnalysis(rec::ScanOp scan, const StateGroup &group) : step(scan.getBody()) {
  for (unsigned index : group) {
    dependent.insert(scan.getStates()[index]);
    nexts.push_back(scan.getNextStates()[index]);
  }
  for (Operation &op : *step)
    if (llvm::any_of(op.getOperands(), [&](Value x) { return reaches(x); }))
      dependent.insert_range(op.getResults());
}

bool StateAnalysis::isAffine(Operation *op) const {
  if (llvm::none_of(op->getOperands(), [&](Value x) { return reaches(x); }))
    return true;
  return TypeSwitch<Operation *, bool>(op)
      .Case<arith::AddFOp, arith::SubFOp, arith::NegFOp, rec::PartnerOp, rec::GatherOp>(
          [](auto) { return true; })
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
  DenseSet<Value> needed = neededBy(nexts, *step);
  SmallVector<Operation *> path;
  for (Operation &op : step->without_terminator())
    if (reaches(op.getResult(0)) && needed.contains(op.getResult(0)))
      path.push_back(&op);
  return path;
}

Operation *StateAnalysis::findNonAffineOp() const {
  bool isRunningSum = true;
  for (Operation *op : pathToNext()) {
    bool wrapsRunningSum = isRunningSum && period() && op->getResult(0) == nexts.front();
    if (!wrapsRunningSum && !isAffine(op))
      return op;
    isRunningSum &= onlyAdds(op);
  }
  return nullptr;
}

FloatAttr StateAnalysis::period() const {
  auto wrap = nexts.front().getDefiningOp<rec::WrapOp>();
  return nexts.size() == 1 && wrap && reaches(wrap) ? wrap.getPeriodAttr() : FloatAttr();
}

std::string whyNotAffine(Operation *op) {
  // The tracer names each op's location after the function that the user called. The op itself may
  // be a mere part of that function, as the exponential in a sigmoid is.
  auto call = op->getLoc()->findInstanceOf<NameLoc>();
  std::string subject = call ? "'" + call.getName().str() + "'" : "this";
  if (isa<arith::MulFOp, rec::ContractOp>(op))
    return subject + " multiplies the state by itself";
  if (isa<arith::DivFOp>(op))
    return subject + " divides by the state";
  if (call)
    return subject + " is not linear in the state";
  if (isa<arith::CmpFOp, arith::SelectOp>(op))
    return "this condition depends on the state";
  return ("'" + op->getName().getStringRef() + "' is not linear in the state").str();
}

DenseSet<Value> neededBy(ValueRange roots, Block &step) {
  DenseSet<Value> needed(roots.begin(), roots.end());
  for (Operation &op : llvm::reverse(step.without_terminator()))
    if (needed.contains(op.getResult(0)))
      needed.insert_range(op.getOperands());
  return needed;
}

SmallVector<StateGroup> groupStates(rec::ScanOp scan, ArrayRef<SmallVector<Value>> alsoNeeded) {
  auto count = static_cast<unsigned>(scan.getInits().size());
  // reads[i][j] says whether state i depends on state j, through any number of tokens.
  SmallVector<llvm::BitVector> reads(count, llvm::BitVector(count));
  for (unsigned i = 0; i < count; ++i) {
    SmallVector<Value> roots{scan.getNextStates()[i]};
    if (!alsoNeeded.empty())
      llvm::append_range(roots, alsoNeeded[i]);
    DenseSet<Value> needed = neededBy(roots, *scan.getBody());
    for (unsigned j = 0; j < count; ++j)
      reads[i][j] = i == j || needed.contains(scan.getStates()[j]);
  }
  for (unsigned through = 0; through < count; ++through)
    for (llvm::BitVector &row : reads)
      if (row[through])
        row |= reads[through];

  auto waiting = llvm::to_vector(llvm::seq(count));
  std::ranges::sort(waiting, {}, [&](unsigned index) {
    return std::pair(cast<ArrayAttr>(scan.getStateAxes()[index]).size(), index);
  });
  auto isReady = [&](unsigned i) {
    return llvm::all_of(waiting, [&](unsigned j) { return !reads[i][j] || reads[j][i]; });
  };
  SmallVector<StateGroup> groups;
  while (!waiting.empty()) {
    unsigned first = *llvm::find_if(waiting, isReady);
    auto isMember = [&](unsigned other) { return reads[first][other]; };
    llvm::sort(groups.emplace_back(llvm::filter_to_vector(waiting, isMember)));
    llvm::erase_if(waiting, isMember);
  }
  return groups;
}

} // namespace recurc
