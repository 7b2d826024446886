// Which values of a panel kernel's step stay in registers. PanelSchedule.h introduces their homes.
#include "lowering/schedule/PanelSchedule.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::schedule {
namespace {

/// A home's longest axis. A warp then holds a row in at most eight registers a lane.
constexpr int kWidestHome = 256;
/// The registers of a thread that a carried state may take. Its update needs as many again.
constexpr int kCarriedRegisters = 64;

} // namespace

/// A state is carried if it is the only large one and the step has products. Its columns are along
/// the axis that most of its products sum over, since only those can take it from the registers.
void PanelSchedule::chooseCarried(FuncOp func) {
  auto large = llvm::filter_to_vector(
      scan.getStates(), [&](Value x) { return elementsOf(axes.of(x)) > kMostSmallElements; });
  // States that are saved or replayed are in memory anyway.
  if (!operand || plan::Work::of(func).span != 0 || large.size() != 1)
    return;
  AxisSet has = axes.of(large.front()).features();
  SmallVector<Axis> order = byLength(has);
  if (order.size() != 2)
    return;
  auto productsOver = [&](Axis axis) {
    return llvm::count_if(scan.getOps<ContractOp>(), [&](ContractOp x) {
      return isProduct(x) && axes.summedBy(x).has(axis) && has.within(axes.touchedBy(x));
    });
  };
  if (productsOver(order[0]) > productsOver(order[1]))
    std::swap(order[0], order[1]);
  int warps = std::min(padded(order[0]) / kRowsPerWarp, threads / kWarpSize);
  if (padded(order[1]) < kRowsPerWarp ||
      elementsOf(has) > int64_t{kCarriedRegisters} * kWarpSize * warps)
    return;
  carried = {large.front(), order[0], order[1], warps};
  homes[carried.state] = has;
}

Value PanelSchedule::heldOperandOf(Value value) const {
  if (!carried.state || !isProduct(value) ||
      !axes.summedBy(value.getDefiningOp()).has(carried.columns))
    return {};
  for (Value x : value.getDefiningOp()->getOperands())
    if (homeOf(x) == homeOf(carried.state))
      return x;
  return {};
}

Home PanelSchedule::findHome(Operation *op) const {
  Value value = op->getResult(0);
  AxisSet own = axes.of(value).features(), summed = axes.summedBy(op);
  if (own == homeOf(carried.state) && (isElementwise(op) || isProduct(value)))
    return own;
  AxisSet all = own | summed;
  bool fits = all.size() <= 2 && elementsOf(all) <= kMostSmallElements &&
              llvm::all_of(all.list(), [&](Axis x) { return padded(x) <= kWidestHome; });
  if (!fits || isa<PartnerOp>(op))
    return std::nullopt;
  // A vector lies across all warps, and is summed in a layout of its own.
  if (!summed.empty() && all.size() < 2)
    return std::nullopt;
  // A sum along the rows takes shuffles. For one down the columns, each thread loads a column.
  if (!summed.empty())
    return summed.has(byLength(all).back()) ? all : own;
  // What is the same along a row, such as the root of its variance, stays with that row.
  for (Value x : op->getOperands())
    if (isElementwise(op) && bound.contains(x) && own.within(*homeOf(x)))
      return homeOf(x);
  return own;
}

void PanelSchedule::findHomes() {
  for (Operation &op : scan.getBody()->without_terminator()) {
    Value value = op.getResult(0);
    Home home = findHome(&op);
    if (!home)
      continue;
    homes[value] = home;
    auto isBoundHere = [&](Value x) { return bound.contains(x) && homeOf(x) == home; };
    if (!axes.summedBy(&op).empty() || home == homeOf(carried.state) ||
        llvm::any_of(op.getOperands(), isBoundHere))
      bound.insert(value);
  }
}

bool PanelSchedule::hasForeignUse(Value value) const {
  return llvm::any_of(value.getUses(), [&](OpOperand &use) {
    Operation *user = use.getOwner();
    unsigned index = use.getOperandNumber();
    if (isa<YieldOp>(user) && index < scan.getInits().size())
      return scan.getStates()[index] != carried.state || homeOf(value) != homeOf(carried.state);
    if (isa<YieldOp>(user)) {
      auto output = cast<OutputOp>(*scan.getResult(index).user_begin());
      return !axes.of(output.getDims()).features().within(*homeOf(value));
    }
    Value result = user->getResult(0);
    if (isProduct(result))
      return heldOperandOf(result) != value;
    return homeOf(result) != homeOf(value) || isa<GatherOp>(user) || repeated.contains(result) ||
           readsColumns(result);
  });
}

bool PanelSchedule::readsColumns(Value value) const {
  Home home = homeOf(value);
  Operation *op = value.getDefiningOp();
  return home && op != nullptr && !axes.summedBy(op).within(*home);
}

} // namespace recurc::schedule
