#include "lowering/plan/Feeders.h"

#include "lowering/analysis/StateAnalysis.h"
#include "lowering/chunk/Rewrites.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {
namespace {

/// The axes along which the step sums a matrix.
AxisSet findKeys(ScanOp scan, Value matrix, AxisAnalysis &axes) {
  AxisSet keys;
  for (Operation &op : scan.getBody()->without_terminator())
    if (axes.of(matrix).features().within(axes.of(op.getResult(0)) | axes.summedBy(&op)))
      keys = keys | axes.summedBy(&op);
  return keys;
}

/// The sums that a chunked kernel cannot take beside the matrix's own: those along another axis, as
/// in a norm of the values or of the output. Empty where such a sum of the state goes back into a
/// matrix.
SmallVector<Operation *> findCrossSums(ScanOp scan, Value matrix, AxisAnalysis &axes) {
  AxisSet sides = axes.of(matrix).features(), keys = findKeys(scan, matrix, axes);
  SmallVector<Operation *> sums;
  for (Operation &op : *scan.getBody())
    if (keys.size() == 1 && !axes.summedBy(&op).within(keys))
      sums.push_back(&op);
  StateAnalysis ofMatrix(matrix);
  DenseSet<Value> late;
  for (Operation &op : scan.getBody()->without_terminator()) {
    AxisSet touched;
    for (Value operand : op.getOperands())
      touched = touched | axes.of(operand);
    bool isLate = llvm::any_of(op.getOperands(), [&](Value x) { return late.contains(x); });
    if (isLate && sides.within(touched))
      return {};
    if (isLate || (llvm::is_contained(sums, &op) && ofMatrix.reaches(op.getResult(0))))
      late.insert(op.getResult(0));
  }
  return sums;
}

/// The one matrix state, if the step has work that its kernel cannot take, the other states never
/// read it, and an output does.
BlockArgument findFedState(FuncOp func) {
  auto scan = dyn_cast<ScanOp>(findRecurrence(func));
  if (!scan)
    return {};
  AxisAnalysis axes(func);
  auto matrices = llvm::filter_to_vector(
      scan.getStates(), [&](Value state) { return axes.of(state).features().size() > 1; });
  if (matrices.size() != 1 || (scan.getInits().size() == 1 && scan.getOps<RotateOp>().empty() &&
                               findCrossSums(scan, matrices[0], axes).empty()))
    return {};
  auto matrix = cast<BlockArgument>(matrices[0]);
  StateAnalysis ofMatrix(matrix);
  auto isRead = [&](Value value) { return ofMatrix.reaches(value); };
  for (auto [state, next] : llvm::zip(scan.getStates(), scan.getNextStates()))
    if (state != matrix && isRead(next))
      return {};
  bool isUsed = llvm::any_of(scan.getYieldedOutputs(), isRead) ||
                !scan.getResult(matrix.getArgNumber()).use_empty();
  return isUsed ? matrix : nullptr;
}

class Hoister {
public:
  Hoister(Graph &graph, BlockArgument matrix)
      : graph(graph), b(graph.b), scan(cast<ScanOp>(matrix.getOwner()->getParentOp())),
        matrix(matrix), keys(findKeys(scan, matrix, graph.axes)) {}

  bool run() {
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPoint(scan);
    StateAnalysis ofMatrix(matrix);
    for (Value state : scan.getStates())
      if (state != matrix)
        hoist(state);
    for (Operation &op : scan.getBody()->without_terminator())
      if (!ofMatrix.reaches(op.getResult(0)))
        hoist(op.getResult(0));
    if (isTangled)
      return false;

    unsigned index = matrix.getArgNumber();
    auto loop = ScanOp::create(b, scan.getLoc(),
                               SmallVector<Type>(1 + scan.getOutputs().size(), b.getF32Type()),
                               scan.getInits()[index], b.getArrayAttr(scan.getStateAxes()[index]));
    copies.map(
        matrix,
        b.createBlock(&loop.getRegion(), {}, matrix.getType(), matrix.getLoc())->getArgument(0));
    for (Operation &op : scan.getBody()->without_terminator())
      if (ofMatrix.reaches(op.getResult(0)))
        b.clone(op, copies);
    SmallVector<Value> yielded{copies.lookupOrDefault(scan.getNextStates()[index])};
    for (Value output : scan.getYieldedOutputs())
      yielded.push_back(copies.lookupOrDefault(output));
    YieldOp::create(b, scan.getBody()->back().getLoc(), yielded);
    finals[index] = loop.getResult(0);
    llvm::append_range(finals, loop.getOutputs());
    scan.replaceAllUsesWith(finals);
    // The old loop stays, since the graph knows values by their addresses. The new one comes first.
    return true;
  }

private:
  /// factor ⊙ state + term. A null factor is 1, and a null term is 0.
  struct Affine {
    Value factor, term;
  };

  Value hoist(Value value) {
    if (value.getParentBlock() != scan.getBody() || copies.contains(value))
      return copies.lookupOrDefault(value);
    if (auto state = dyn_cast<BlockArgument>(value)) {
      isTangled |= !started.insert(state).second;
      copies.map(state, isTangled ? b.number(0) : hoistState(state));
      return copies.lookup(state);
    }
    Operation *op = value.getDefiningOp();
    for (Value operand : op->getOperands())
      hoist(operand);
    if (copies.contains(value)) // a state that it reads may have needed it
      return copies.lookup(value);
    Value copy = b.clone(*op, copies)->getResult(0);
    bool isToken = graph.axes.of(copy).has(kTime) && graph.axes.of(copy).features().size() <= 1;
    // The matrix's own kernel takes sums along the keys, such as their norms, of its inputs.
    bool isOwn = keys.size() == 1 && graph.axes.summedBy(op) == keys && isOfInputs(copy);
    return isToken && !isOwn && isa<RotateOp, ContractOp, ReduceOp>(op) ? graph.pinToFeeder(copy)
                                                                        : copy;
  }

  static bool isOfInputs(Value value) {
    llvm::SetVector<Value> reached;
    reached.insert(value);
    for (size_t i = 0; i < reached.size(); ++i) {
      if (isa<RunningOp, AtOp, RotateOp>(reached[i].getDefiningOp()))
        return false;
      reached.insert_range(reached[i].getDefiningOp()->getOperands());
    }
    return true;
  }

  Value hoistState(BlockArgument state) {
    unsigned index = state.getArgNumber();
    Value init = scan.getInits()[index], next = scan.getNextStates()[index];
    StateAnalysis analysis(state);
    if (!analysis.reaches(next)) { // a delay
      finals[index] = b.at(kLast, hoist(next), init);
      return b.at(kPrevious, hoist(next), init);
    }
    if (analysis.findNonAffineOp() != nullptr) {
      isTangled = true;
      return b.number(0);
    }
    FloatAttr period = analysis.period();
    Affine step = affine(period ? next.getDefiningOp()->getOperand(0) : next, analysis);
    RunningOp running =
        graph.addRunning(init, step.factor, b.orZero(step.term), graph.axes.of(state).features(),
                         /*isReverse=*/false, period);
    // A sequence without tokens wraps nothing.
    finals[index] = period ? b.at(kLast, running.getFinal(), init) : running.getFinal();
    return running.getCurrent();
  }

  /// For a value that is affine in the state. Gives up unless each entry of it needs only the same
  /// entry of the state.
  Affine affine(Value value, const StateAnalysis &analysis) {
    Operation *op = value.getDefiningOp();
    if (op == nullptr)
      return {};
    auto varies = [&](int i) { return analysis.reaches(op->getOperand(i)); };
    auto part = [&](int i) { return affine(op->getOperand(i), analysis); };
    auto scaled = [&](Affine x, Value by) {
      return Affine{b.mul(x.factor, by), x.term ? b.mul(x.term, by) : x.term};
    };
    auto plus = [&](Affine x, int i, Value sign) {
      if (!varies(i))
        return Affine{x.factor, b.add(x.term, b.mul(hoist(op->getOperand(i)), sign))};
      Affine y = scaled(part(i), sign);
      Value own = b.orOne(x.factor);
      return Affine{b.add(own, b.orOne(y.factor)), b.add(x.term, y.term)};
    };
    // Each visit adds ops, so a step that reuses its values without end is given up.
    isTangled |= ++visits > kMostVisits;
    if (isTangled)
      return {};
    if (isa<arith::NegFOp>(op))
      return scaled(part(0), b.number(-1));
    int own = op->getNumOperands() < 2 || varies(0) ? 0 : 1;
    if (isa<arith::AddFOp>(op))
      return plus(part(own), 1 - own, {});
    if (isa<arith::SubFOp>(op))
      return own == 0 ? plus(part(0), 1, b.number(-1)) : plus(scaled(part(1), b.number(-1)), 0, {});
    if (isa<arith::DivFOp>(op))
      return scaled(part(0), b.div(b.number(1), hoist(op->getOperand(1))));
    if (isa<arith::MulFOp>(op))
      return scaled(part(own), hoist(op->getOperand(1 - own)));
    isTangled = true;
    return {};
  }

  static constexpr int kMostVisits = 256;

  Graph &graph;
  Algebra &b;
  ScanOp scan;
  BlockArgument matrix;
  AxisSet keys;
  IRMapping copies;
  SmallVector<Value> finals{scan.getInits().size(), Value()};
  DenseSet<Value> started;
  int visits = 0;
  /// A feeder is not affine in itself, or two need each other.
  bool isTangled = false;
};

} // namespace

bool hoistFeeders(Graph &graph) {
  BlockArgument matrix = findFedState(graph.func);
  return matrix && Hoister(graph, matrix).run();
}

bool hasWorkBesideMatrix(FuncOp func) { return static_cast<bool>(findFedState(func)); }

SmallVector<StageFunction> separateFeeders(FuncOp func) {
  Graph graph(func);
  if (hoistFeeders(graph))
    retimeWrites(func);
  auto scan = cast<ScanOp>(findRecurrence(func));
  int feeding = graph.addStage({}, "the states that feed the matrix");
  graph.matrixStage = graph.addStage({}, "the outputs");
  int epilogue = graph.addParallelStage("what each token makes of its reads");
  graph.tail = graph.addStage({}, "the remaining outputs");
  AxisSet sides;
  SmallVector<Operation *> crossSums;
  IRMapping copies;
  SmallVector<Carry *> carries;
  for (auto [state, init, final] :
       llvm::zip(scan.getStates(), scan.getInits(), scan.getResults())) {
    AxisSet has = graph.axes.of(state).features();
    if (has.size() > 1)
      sides = has, crossSums = findCrossSums(scan, state, graph.axes);
    carries.push_back(&graph.addCarry(has.size() > 1 ? graph.matrixStage : feeding, has));
    carries.back()->init = init;
    copies.map(state, carries.back()->current);
    final.replaceAllUsesWith(carries.back()->final);
  }
  for (Operation &op : scan.getBody()->without_terminator()) {
    Value copy = graph.b.clone(op, copies)->getResult(0);
    if (sides.within(graph.axes.of(copy)))
      graph.pin(copy, graph.matrixStage);
    else if (llvm::is_contained(crossSums, &op) && graph.stageOf(copy) == graph.matrixStage)
      graph.pin(copy, epilogue);
  }
  for (auto [carry, next] : llvm::zip(carries, scan.getNextStates()))
    carry->next = copies.lookupOrDefault(next);
  for (auto [result, value] : llvm::zip(scan.getOutputs(), scan.getYieldedOutputs()))
    result.replaceAllUsesWith(copies.lookupOrDefault(value));
  graph.contributeOutputs();
  return graph.cut();
}

} // namespace recurc
