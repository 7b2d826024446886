#include "lowering/plan/Feeders.h"

#include "lowering/analysis/StateAnalysis.h"
#include "lowering/chunk/Rewrites.h"
#include "lowering/plan/Selects.h"
#include "lowering/support/Rotations.h"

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

/// The step's sums along an axis other than the key axis, as in a norm of the values or of the
/// output, and its gathers. A chunked kernel's warps divide that axis, so these need a stage of
/// their own. Returns none if such a sum depends on the matrix and is then used in an op on a
/// matrix, since it can then run neither before the matrix's stage nor after it.
SmallVector<Operation *> findCrossSums(ScanOp scan, const StateGroup &matrices,
                                       AxisAnalysis &axes) {
  Value matrix = scan.getStates()[matrices.front()];
  AxisSet matrixAxes = axes.of(matrix).features(), keys = findKeys(scan, matrix, axes);
  SmallVector<Operation *> sums;
  for (Operation &op : *scan.getBody())
    if (keys.size() == 1 && (!axes.summedBy(&op).within(keys) || isa<GatherOp>(op)))
      sums.push_back(&op);
  StateAnalysis ofMatrix(scan, matrices);
  DenseSet<Value> afterCrossSum;
  for (Operation &op : scan.getBody()->without_terminator()) {
    AxisSet touched;
    for (Value operand : op.getOperands())
      touched = touched | axes.of(operand);
    bool followsCrossSum =
        llvm::any_of(op.getOperands(), [&](Value x) { return afterCrossSum.contains(x); });
    if (followsCrossSum && matrixAxes.within(touched))
      return {};
    if (followsCrossSum || (llvm::is_contained(sums, &op) && ofMatrix.reaches(op.getResult(0))))
      afterCrossSum.insert(op.getResult(0));
  }
  return sums;
}

StateGroup findMatrices(ScanOp scan, AxisAnalysis &axes) {
  return llvm::filter_to_vector(
      allStates(scan), [&](unsigned index) { return axes.isMatrix(scan.getStates()[index]); });
}

/// The sums before the loop that a chunked kernel cannot take, as the softmax of a parameter has.
SmallVector<Value> findParameterSums(ScanOp scan, AxisAnalysis &axes) {
  StateGroup matrices = findMatrices(scan, axes);
  AxisSet keys =
      matrices.empty() ? AxisSet() : findKeys(scan, scan.getStates()[matrices.front()], axes);
  SmallVector<Value> sums;
  for (Operation &op : llvm::make_range(scan->getBlock()->begin(), scan->getIterator()))
    if (keys.size() == 1 && !axes.summedBy(&op).within(keys))
      sums.push_back(op.getResult(0));
  return sums;
}

/// The step's matrix state and any momentum, if the work around them can and should be separated:
/// there are feeders, rotations or cross sums, no other state reads a matrix, and some output does.
/// Otherwise empty.
StateGroup findFedStates(FuncOp func) {
  auto scan = dyn_cast<ScanOp>(findRecurrence(func));
  if (!scan)
    return {};
  AxisAnalysis axes(func);
  StateGroup matrices = findMatrices(scan, axes);
  if (matrices.empty() || matrices.size() > 2 ||
      (scan.getInits().size() == matrices.size() && scan.getOps<RotateOp>().empty() &&
       findCrossSums(scan, matrices, axes).empty()))
    return {};
  StateAnalysis ofMatrix(scan, matrices);
  auto isRead = [&](Value value) { return ofMatrix.reaches(value); };
  for (auto [index, next] : llvm::enumerate(scan.getNextStates()))
    if (!llvm::is_contained(matrices, index) && isRead(next))
      return {};
  bool isUsed = llvm::any_of(scan.getYieldedOutputs(), isRead) ||
                llvm::any_of(matrices, [&](unsigned x) { return !scan.getResult(x).use_empty(); });
  return isUsed ? matrices : StateGroup();
}

/// Moves all that does not depend on the matrix out of the scan, and into the graph.
class Hoister {
public:
  Hoister(Graph &graph, StateGroup matrices)
      : graph(graph), b(graph.b), scan(cast<ScanOp>(findRecurrence(graph.func))),
        matrices(std::move(matrices)),
        keys(findKeys(scan, scan.getStates()[this->matrices.front()], graph.axes)) {}

  bool run() {
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPoint(scan);
    StateAnalysis ofMatrix(scan, matrices);
    for (Value state : scan.getStates())
      if (!ofMatrix.reaches(state))
        hoist(state);
    for (Operation &op : scan.getBody()->without_terminator())
      if (!ofMatrix.reaches(op.getResult(0)))
        hoist(op.getResult(0));
    if (hasFailed)
      return false;

    auto ofMatrices = [&](auto all) {
      return llvm::map_to_vector(matrices, [&](unsigned index) { return all[index]; });
    };
    SmallVector<Type> types(matrices.size() + scan.getOutputs().size(), b.getF32Type());
    auto loop = ScanOp::create(b, scan.getLoc(), types, ofMatrices(scan.getInits()),
                               b.getArrayAttr(ofMatrices(scan.getStateAxes())));
    Block *body = b.createBlock(&loop.getRegion());
    for (Value state : ofMatrices(scan.getStates()))
      copies.map(state, body->addArgument(state.getType(), state.getLoc()));
    for (Operation &op : scan.getBody()->without_terminator())
      if (ofMatrix.reaches(op.getResult(0)))
        b.clone(op, copies);
    SmallVector<Value> yielded = ofMatrices(scan.getNextStates());
    llvm::append_range(yielded, scan.getYieldedOutputs());
    for (Value &value : yielded)
      value = copies.lookupOrDefault(value);
    YieldOp::create(b, scan.getBody()->back().getLoc(), yielded);
    for (auto [index, final] : llvm::zip(matrices, loop.getResults()))
      finals[index] = final;
    llvm::append_range(finals, loop.getOutputs());
    scan.replaceAllUsesWith(finals);
    // The old loop is not erased, since the graph keys its maps by the addresses of values, which
    // could then be reused. The new loop stands before it, so `findRecurrence` finds the new one.
    return true;
  }

private:
  /// factor ⊙ state + term. A null factor is 1, and a null term is 0.
  struct Affine {
    Value factor, term;
  };

  /// The copy, outside the scan, of a value of the step that does not depend on the matrix.
  Value hoist(Value value) {
    if (value.getParentBlock() != scan.getBody() || copies.contains(value))
      return copies.lookupOrDefault(value);
    if (auto state = dyn_cast<BlockArgument>(value)) {
      // Meeting a state again while it is being hoisted means that two feeders need each other.
      if (started.contains(state))
        hasFailed = true;
      started.insert(state);
      copies.map(state, hasFailed ? b.number(0) : hoistState(state));
      return copies.lookup(state);
    }
    Operation *op = value.getDefiningOp();
    for (Value operand : op->getOperands())
      hoist(operand);
    // Hoisting a state among the operands may have hoisted this very op, for the state's next
    // value.
    if (copies.contains(value))
      return copies.lookup(value);
    Value copy = b.clone(*op, copies)->getResult(0);
    bool isTokenVector =
        graph.axes.of(copy).has(kTime) && graph.axes.of(copy).features().size() <= 1;
    // The chunked kernel can itself sum its inputs along the key axis, as for the norm of a key.
    bool staysWithMatrix =
        keys.size() == 1 && graph.axes.summedBy(op) == keys && needsOnlyInputs(copy);
    auto rotation = dyn_cast<RotateOp>(copy.getDefiningOp());
    if (rotation && graph.turnsKeysInChunks && keys.size() == 1 &&
        isRotationOfKeys(rotation, keys.list().front(), graph.axes)) {
      if (Value angle = storedAngleOf(rotation);
          !angle.getDefiningOp<InputOp>() && !graph.hasStage(angle))
        graph.pinToFeeder(angle);
      graph.storedAngles.insert(graph.keepPrecise(storedAngleOf(rotation)));
    } else if (isTokenVector && !staysWithMatrix && isa<RotateOp, ContractOp, ReduceOp>(op)) {
      graph.pinToFeeder(copy);
    } else if (isTokenVector && (isa<GatherOp>(op) || joinsGathered(copy))) {
      gathered.insert(graph.pinToFeeder(copy));
    }
    return copy;
  }

  /// Whether all that the value takes of its token are gathered vectors, as where a key is joined
  /// from pieces. Only the whole of it then has to pass through memory.
  bool joinsGathered(Value value) {
    auto ofToken = llvm::filter_to_vector(value.getDefiningOp()->getOperands(),
                                          [&](Value x) { return graph.axes.of(x).has(kTime); });
    return value.getType().isF32() && !ofToken.empty() &&
           llvm::all_of(ofToken, [&](Value x) { return gathered.contains(x); });
  }

  /// Whether the value is computed without any feeder or rotation.
  static bool needsOnlyInputs(Value value) {
    llvm::SetVector<Value> reached;
    reached.insert(value);
    for (size_t i = 0; i < reached.size(); ++i) {
      if (isa<RunningOp, AtOp, RotateOp, GatherOp>(reached[i].getDefiningOp()))
        return false;
      reached.insert_range(reached[i].getDefiningOp()->getOperands());
    }
    return true;
  }

  /// Returns the feeder's value before each token, and records its final value in `finals`.
  Value hoistState(BlockArgument state) {
    unsigned index = state.getArgNumber();
    Value init = scan.getInits()[index], next = scan.getNextStates()[index];
    StateAnalysis analysis(state);
    if (!analysis.reaches(next)) { // a delay
      finals[index] = b.at(kLast, hoist(next), init);
      return b.at(kPrevious, hoist(next), init);
    }
    if (analysis.findNonAffineOp() != nullptr) {
      hasFailed = true;
      return b.number(0);
    }
    FloatAttr period = analysis.period();
    Affine step = affine(period ? next.getDefiningOp()->getOperand(0) : next, analysis);
    RunningOp running =
        graph.addRunning(init, step.factor, b.orZero(step.term), graph.axes.of(state).features(),
                         /*isReverse=*/false, period);
    // The loop over spans wraps the state, but an empty sequence must return it as it was given.
    finals[index] = period ? b.at(kLast, running.getFinal(), init) : running.getFinal();
    return running.getCurrent();
  }

  /// Writes a value that is affine in the state as factor ⊙ state + term. Fails unless each entry
  /// of the value depends only on the same entry of the state.
  Affine affine(Value value, const StateAnalysis &analysis) {
    Operation *op = value.getDefiningOp();
    if (op == nullptr)
      return {};
    auto varies = [&](int i) { return analysis.reaches(op->getOperand(i)); };
    auto part = [&](int i) { return affine(op->getOperand(i), analysis); };
    auto scaled = [&](Affine x, Value by) {
      return Affine{b.mul(x.factor, by), x.term ? b.mul(x.term, by) : x.term};
    };
    // x + sign · operand i, where a null sign is +1.
    auto plus = [&](Affine x, int i, Value sign) {
      if (!varies(i))
        return Affine{x.factor, b.add(x.term, b.mul(hoist(op->getOperand(i)), sign))};
      Affine y = scaled(part(i), sign);
      Value own = b.orOne(x.factor);
      return Affine{b.add(own, b.orOne(y.factor)), b.add(x.term, y.term)};
    };
    ++visits;
    if (visits > kMaxVisits)
      hasFailed = true;
    if (hasFailed)
      return {};
    if (isa<arith::NegFOp>(op))
      return scaled(part(0), b.number(-1));
    // An operand that depends on the state.
    int dependent = op->getNumOperands() < 2 || varies(0) ? 0 : 1;
    if (isa<arith::AddFOp>(op))
      return plus(part(dependent), 1 - dependent, {});
    if (isa<arith::SubFOp>(op) && dependent == 0)
      return plus(part(0), 1, b.number(-1));
    if (isa<arith::SubFOp>(op))
      return plus(scaled(part(1), b.number(-1)), 0, {});
    if (isa<arith::DivFOp>(op))
      return scaled(part(0), b.div(b.number(1), hoist(op->getOperand(1))));
    if (isa<arith::MulFOp>(op))
      return scaled(part(dependent), hoist(op->getOperand(1 - dependent)));
    hasFailed = true;
    return {};
  }

  /// `affine` visits a value, and adds ops, once for each path from the state to it. A step that
  /// reuses its values can have exponentially many paths.
  static constexpr int kMaxVisits = 256;

  Graph &graph;
  Algebra &b;
  ScanOp scan;
  StateGroup matrices;
  AxisSet keys;
  IRMapping copies;
  SmallVector<Value> finals{scan.getInits().size(), Value()};
  DenseSet<Value> started, gathered;
  int visits = 0;
  /// Set once a feeder turns out not to be elementwise affine in itself, or two need each other.
  /// The values that are built from then on are meaningless, and the scan is left as it was.
  bool hasFailed = false;
};

} // namespace

bool hoistFeeders(Graph &graph) {
  SmallVector<Value> sums = findParameterSums(cast<ScanOp>(findRecurrence(graph.func)), graph.axes);
  if (!sums.empty()) {
    StageId stage = graph.addStage({}, "the sums of parameters");
    for (Value sum : sums)
      graph.pinAlone(sum, stage);
  }
  StateGroup matrices = findFedStates(graph.func);
  return !matrices.empty() && Hoister(graph, matrices).run();
}

bool hasWorkBesideMatrix(FuncOp func) {
  auto scan = dyn_cast<ScanOp>(findRecurrence(func));
  AxisAnalysis axes(func);
  return scan && (!findFedStates(func).empty() || hasSelectOnMatrix(scan, axes) ||
                  !findParameterSums(scan, axes).empty());
}

SmallVector<StageFunction> separateFeeders(FuncOp func) {
  Graph graph(func);
  if (hoistFeeders(graph))
    retimeWrites(func);
  auto scan = cast<ScanOp>(findRecurrence(func));
  // Feeders that could not be hoisted run serially in the first of these stages.
  StageId feeding = graph.addStage({}, "the states that feed the matrix");
  StageId matrixStage = graph.addStage({}, "the outputs");
  graph.matrixStage = matrixStage;
  StageId epilogue = graph.addParallelStage("what each token makes of its reads");
  graph.tail = graph.addStage({}, "the remaining outputs");
  AxisSet matrixAxes;
  // A step may come here only for a select on a matrix that is no state.
  SmallVector<Operation *> crossSums;
  if (StateGroup matrices = findMatrices(scan, graph.axes); !matrices.empty())
    crossSums = findCrossSums(scan, matrices, graph.axes);
  IRMapping copies;
  SmallVector<Carry *> carries;
  for (auto [state, init, final] :
       llvm::zip(scan.getStates(), scan.getInits(), scan.getResults())) {
    AxisSet has = graph.axes.of(state).features();
    bool isMatrix = has.size() > 1;
    if (isMatrix)
      matrixAxes = has;
    carries.push_back(&graph.addCarry(isMatrix ? matrixStage : feeding, has));
    carries.back()->init = init;
    copies.map(state, carries.back()->current);
    final.replaceAllUsesWith(carries.back()->final);
  }
  for (Operation &op : scan.getBody()->without_terminator()) {
    Value copy = graph.b.clone(op, copies)->getResult(0);
    // A read that is reshaped, as for a norm of groups, has axes that the matrix lacks.
    bool leavesMatrix = llvm::is_contained(crossSums, &op) ||
                        (!crossSums.empty() && !graph.axes.of(copy).features().within(matrixAxes));
    if (matrixAxes.within(graph.axes.of(copy)))
      graph.pin(copy, matrixStage);
    else if (leavesMatrix && graph.stageOf(copy) == matrixStage)
      graph.pin(copy, epilogue);
  }
  for (auto [carry, next] : llvm::zip(carries, scan.getNextStates()))
    carry->next = copies.lookupOrDefault(next);
  for (auto [result, value] : llvm::zip(scan.getOutputs(), scan.getYieldedOutputs()))
    result.replaceAllUsesWith(copies.lookupOrDefault(value));
  graph.contributeOutputs();
  if (hasSelectOnMatrix(scan, graph.axes))
    addFlag(graph,
            llvm::filter_to_vector(ArrayRef<const Carry *>(carries),
                                   [&](const Carry *x) { return x->stage == matrixStage; }),
            /*isBackward=*/false);
  return graph.cut();
}

} // namespace recurc
