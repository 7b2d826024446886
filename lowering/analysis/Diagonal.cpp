#include "lowering/analysis/Diagonal.h"

#include "dialect/plan/PlanOps.h"
#include "lowering/support/BoundTensor.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {
namespace {

/// Composing two maps of n states takes n³ operations for each entry.
constexpr size_t kMostCoupledStates = 4;

/// A block that needs a whole axis has at most 256 threads along it, with 8 channels each.
constexpr int kMostExtent = 2048;

/// The elements in a tile. That is 16 for each of 256 threads, which leaves their registers room
/// for the handful of values that a step has at once. A replay has their adjoints too, and takes
/// half.
constexpr int kTileElements = 4096;
constexpr int kLongestTile = 1024;

/// Whether the op's result is (w ⊗ s) ⊕ c in the states, given that its operands are.
bool composes(Operation *op, Semiring semiring, const StateAnalysis &states) {
  if (isa<DetachOp>(op))
    return true;
  if (auto select = dyn_cast<arith::SelectOp>(op))
    return !states.reaches(select.getCondition());
  if (semiring == Semiring::Sum)
    return isElementwise(op) && states.isAffine(op);
  if (isa<arith::AddFOp, arith::SubFOp>(op))
    return states.onlyAdds(op);
  return semiring == Semiring::Max ? isa<arith::MaximumFOp>(op) : isa<arith::MinimumFOp>(op);
}

} // namespace

std::variant<DiagonalGroup, Obstacle> analyzeDiagonal(ScanOp scan, const StateGroup &states,
                                                      AxisAnalysis &axes) {
  StateAnalysis analysis(scan, states);
  SmallVector<Operation *> path = analysis.pathToNext();
  DiagonalGroup group{states};
  if (llvm::any_of(path, llvm::IsaPred<arith::MaximumFOp>))
    group.semiring = Semiring::Max;
  else if (llvm::any_of(path, llvm::IsaPred<arith::MinimumFOp>))
    group.semiring = Semiring::Min;
  auto doesCompose = [&](Operation *op) { return composes(op, group.semiring, analysis); };
  if (!llvm::all_of(path, doesCompose)) {
    Operation *op =
        *llvm::find_if(path, [&](Operation *x) { return !composes(x, Semiring::Sum, analysis); });
    // What is not linear is the first thing to change, even if entries are mixed before it.
    if (Operation *nonlinear = analysis.findNonAffineOp())
      return Obstacle{nonlinear->getLoc(), whyNotAffine(nonlinear)};
    return Obstacle{op->getLoc(), isa<WrapOp>(op) ? "this wraps the state after each token"
                                                  : "this mixes different entries of the state"};
  }
  AxisSet has = axes.of(scan.getStates()[states.front()]);
  if (states.size() > kMostCoupledStates ||
      llvm::any_of(states, [&](unsigned i) { return axes.of(scan.getStates()[i]) != has; }))
    return Obstacle{scan.getLoc(), "more than four states, or states of different shapes, read "
                                   "one another"};
  group.mayDrop = llvm::any_of(path, llvm::IsaPred<arith::SelectOp>) ||
                  !analysis.reaches(scan.getNextStates()[states.front()]);
  return group;
}

std::variant<DiagonalStep, Obstacle> DiagonalStep::analyze(FuncOp func) {
  auto scan = cast<ScanOp>(findRecurrence(func));
  AxisAnalysis axes(func);
  DiagonalStep step;
  // The axes along which no op moves data, so that blocks can divide them.
  AxisSet independent = axes.allFeatures();
  for (const StateGroup &states : groupStates(scan)) {
    std::variant<DiagonalGroup, Obstacle> group = analyzeDiagonal(scan, states, axes);
    if (auto *obstacle = std::get_if<Obstacle>(&group))
      return *obstacle;
    step.groups.push_back(std::get<DiagonalGroup>(group));
  }
  std::optional<Obstacle> obstacle;
  auto addChannels = [&](AxisSet has, Location location) {
    has = has & axes.tiled();
    step.channels = step.channels | has;
    if (has.size() > 1 && !obstacle)
      obstacle = Obstacle{location, "this has a matrix for each token, " + axes.describe(has)};
  };
  for (Value state : scan.getStates()) {
    addChannels(axes.of(state), scan.getLoc());
    independent = independent & axes.of(state);
  }
  // The same, if the sums that go straight to an output are not counted.
  AxisSet apartFromSums = independent;
  StateAnalysis ofStates(scan, allStates(scan));
  auto isSummedOutput = [&](Value x) {
    return x.getDefiningOp<ContractOp>() && ofStates.reaches(x) &&
           llvm::all_of(x.getUsers(), llvm::IsaPred<YieldOp>) &&
           !llvm::is_contained(scan.getNextStates(), x);
  };
  func.getBody()->walk([&](Operation *op) {
    if (op == scan || isa<YieldOp>(op))
      return;
    addChannels(isa<GatherOp>(op) ? axes.of(op->getResult(0)) : axes.touchedBy(op), op->getLoc());
    if (isa<IndexOp>(op)) // Each block can count along its own part of an axis.
      return;
    auto output = dyn_cast<OutputOp>(op);
    AxisSet allowed = output ? axes.of(output.getDims()) : axes.allFeatures() - axes.namedBy(op);
    independent = independent & allowed;
    // The stage that adds up the parts can also write what needs no state.
    bool isLeftToTotals =
        output && axes.of(output.getValue()).has(kTime) && !ofStates.reaches(yieldedFor(output));
    if (!isLeftToTotals && !isSummedOutput(output ? yieldedFor(output) : op->getResult(0)))
      apartFromSums = apartFromSums & allowed;
  });
  if (obstacle)
    return *obstacle;
  independent = independent & step.channels;
  apartFromSums = apartFromSums & step.channels;
  if (StringAttr rows = plan::Work::of(func).rows)
    step.divided = axes.axis(rows);
  else if (!independent.empty())
    step.divided = independent.list().back();
  if (!apartFromSums.empty() && axes.size(apartFromSums.list().back()) > kDividedExtent)
    step.dividedBySums = apartFromSums.list().back();
  if (!step.dividedBySums && step.width(axes) > kMostExtent)
    return Obstacle{scan.getLoc(), "it sums along an axis of more than 2,048 entries"};
  return step;
}

int DiagonalStep::extent(Axis axis, const AxisAnalysis &axes) const {
  auto whole = static_cast<int>(llvm::PowerOf2Ceil(axes.size(axis)));
  return axis == divided ? std::min(whole, kDividedExtent) : whole;
}

int DiagonalStep::width(const AxisAnalysis &axes) const {
  int widest = 1;
  for (Axis axis : channels.list())
    widest = std::max(widest, extent(axis, axes));
  return widest;
}

int DiagonalStep::tileTokens(const AxisAnalysis &axes, bool isReplay) const {
  int elements = isReplay ? kTileElements / 2 : kTileElements;
  // Wider blocks are fewer, so each gets twice the threads.
  if (width(axes) > kDividedExtent)
    elements *= 2;
  return std::min(elements / width(axes), kLongestTile);
}

} // namespace recurc
