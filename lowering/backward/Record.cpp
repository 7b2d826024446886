// The backward pass of a serial step that needs no replay.
//
// Most of such a step's work is in its *reads*: the products of a matrix, a weight or a state, with
// a token's vectors. Their results are only vectors. So one stage *records* them for every token,
// with the states that are no larger, and the reverse stage finds all else from those. In an LSTM,
// it then multiplies by each weight once, where a replay would do so three times.
//
// A *large* state cannot be recorded. But if the step only adds to it and reads it, the states'
// adjoints do not depend on it. Take S ← S − k gᵀ, where g = f(z) and z = Sᵀk:
//
//     stage   runs        carries   computes
//     0       forwards    S         z
//     1       backwards   dS        g = f(z),  dg = −dSᵀk,  dz = f′(z) dg,  dS ← dS + k dzᵀ
//     2       forwards    S         dk = S dz − dS g, whose last term comes from stage 1
//
// No stage holds both S and dS, and none stores a matrix. A decay of S would need both for its
// gradient, so such a step is replayed instead.
#include "lowering/analysis/StateAnalysis.h"
#include "lowering/backward/Backward.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {

class Recording {
public:
  explicit Recording(Backward &backward)
      : backward(backward), graph(backward.graph), adjoints(backward.adjoints), scan(backward.scan),
        axes(graph.axes), ofStates(scan, allStates(scan)) {
    for (Operation &op : *graph.func.getBody())
      if (auto dims = op.getAttrOfType<ArrayAttr>("dims"); dims && axes.of(dims).has(kTime))
        largestToken = std::max(largestToken, elementsOf(axes.of(dims)));
  }

  /// Fills `reads`. False if the step has none, or uses a large state in any other way.
  bool findReads() {
    DenseSet<Value> linear;
    for (Value state : scan.getStates())
      if (isLarge(state))
        linear.insert(state);
    auto isLinear = [&](Value x) { return linear.contains(x); };
    for (Operation &op : scan.getBody()->without_terminator()) {
      if (isRead(&op, isLinear))
        reads.insert(op.getResult(0));
      else if (llvm::none_of(op.getOperands(), isLinear))
        continue;
      else if (needsNoOperands(&op))
        linear.insert(op.getResult(0));
      else
        return false;
    }
    return !reads.empty();
  }

  LogicalResult run() {
    StageId recording = graph.addStage({}, "each token's reads and small states");
    reversing = graph.tail = graph.addStage({.reverse = true}, "the gradients");
    repeating = graph.addStage({}, "the gradients that need a large state");
    choosePrecision();

    SmallVector<Carry *> forward;
    for (auto [state, init] : llvm::zip(scan.getStates(), scan.getInits())) {
      forward.push_back(&graph.addCarry(recording, axes.of(state).features()));
      forward.back()->init = init;
      first.map(state, forward.back()->current);
    }
    graph.copyStep(scan, first);
    for (auto [carry, next] : llvm::zip(forward, scan.getNextStates()))
      carry->next = first.lookupOrDefault(next);
    copyStepAgain();
    FailureOr<SmallVector<Value>> seeds = backward.seedFinalStates(each(forward, &Carry::final));
    if (failed(seeds) || failed(differentiate(*seeds)))
      return failure();
    separateWrites();
    for (Value input : backward.wanted)
      backward.deferOuterProducts(input, reversing);
    backward.contributeGradients();
    return success();
  }

private:
  double elementsOf(AxisSet has) const {
    double product = 1;
    for (Axis axis : has.features().list())
      product *= static_cast<double>(axes.size(axis));
    return product;
  }

  /// Whether it is a matrix that would take more memory, over all tokens, than any tensor does.
  bool isLarge(Value value) {
    return axes.of(value).features().size() > 1 && elementsOf(axes.of(value)) > largestToken;
  }

  /// The adjoint of what a large state is read with needs that state. So it must not lead to any
  /// state's adjoint.
  bool isRead(Operation *op, function_ref<bool(Value)> isLinear) {
    if (!isa<ContractOp>(op) || isLarge(op->getResult(0)))
      return false;
    return llvm::any_of(std::array{0, 1}, [&](int side) {
      Value matrix = op->getOperand(side), other = op->getOperand(1 - side);
      if (isLinear(matrix))
        return !ofStates.reaches(other) && !isLarge(other);
      bool isWeight = !axes.of(matrix).has(kTime) && axes.of(matrix).features().size() > 1;
      return isWeight && ofStates.reaches(other) && !isLinear(other);
    });
  }

  /// Whether the op's derivative needs none of its operands that depend on a state.
  bool needsNoOperands(Operation *op) {
    if (auto select = dyn_cast<arith::SelectOp>(op))
      return !ofStates.reaches(select.getCondition());
    if (isa<arith::MulFOp>(op))
      return llvm::any_of(op->getOperands(),
                          [&](Value x) { return !ofStates.reaches(x) && !adjoints.isActive(x); });
    return isa<arith::AddFOp, arith::SubFOp, arith::NegFOp>(op);
  }

  /// The last stage has no feedback to correct its state. So if it rounded the operands of a write
  /// otherwise than the first stage, their states would drift apart. Both take bf16 where all the
  /// tokens' tensors have that type, and otherwise both take f32.
  void choosePrecision() {
    bool isAllBf16 = llvm::all_of(*graph.func.getBody(), [&](Operation &op) {
      auto dims = op.getAttrOfType<ArrayAttr>("dims");
      return !dims || !axes.of(dims).has(kTime) || axes.of(dims).features().empty() ||
             BoundTensor(&op).binding.getDtype().isBF16();
    });
    if (isAllBf16 && graph.hasBf16Buffers())
      graph.func->setAttr(plan::kNarrowAttribute, graph.b.getUnitAttr());
    else if (llvm::any_of(scan.getStates(), [&](Value x) { return isLarge(x); }))
      graph.func->setAttr(plan::kCancelsAttribute, graph.b.getUnitAttr());
  }

  /// What the first stage has recorded of a value of the step, as a value of the reverse stage.
  /// Rounding it could change the outcome of a comparison, so it stays in f32.
  Value recordOf(Value value) {
    Value record = graph.b.make<DetachOp>(graph.keepPrecise(first.lookup(value)));
    adjoints.activate(record);
    return graph.pin(record, reversing);
  }

  /// The copy of the step that is differentiated. Its large states belong to the last stage. Its
  /// reads are only there to be differentiated, since their users take the records instead.
  void copyStepAgain() {
    for (auto [state, init] : llvm::zip(scan.getStates(), scan.getInits())) {
      if (!isLarge(state)) {
        second.map(state, recordOf(state));
        continue;
      }
      Carry &carry = graph.addCarry(repeating, axes.of(state).features());
      carry.init = init;
      adjoints.activate(carry.current);
      second.map(state, carry.current);
      repeated.emplace_back(&carry,
                            scan.getNextStates()[cast<BlockArgument>(state).getArgNumber()]);
    }
    for (Operation &op : scan.getBody()->without_terminator()) {
      Operation *copy = graph.b.clone(op, second);
      if (Value result = op.getResult(0); reads.contains(result)) {
        records[copy] = recordOf(result);
        second.map(result, records[copy]);
      }
    }
  }

  LogicalResult differentiate(ArrayRef<Value> seeds) {
    auto copyOf = [&](Value x) { return second.lookupOrDefault(x); };
    SmallVector<Carry *> ofCarries;
    for (auto [state, next, seed] : llvm::zip(scan.getStates(), scan.getNextStates(), seeds)) {
      ofCarries.push_back(&graph.addCarry(reversing, axes.of(state).features()));
      ofCarries.back()->init = seed;
      adjoints.add(copyOf(next), ofCarries.back()->current, axes.of(ofCarries.back()->final));
    }
    backward.seedLoop(llvm::map_to_vector(scan.getYieldedOutputs(), copyOf),
                      each(ofCarries, &Carry::final));
    // A record keeps its adjoint, until its read takes it or it becomes that of a state.
    auto intercept = [&](Operation *op) {
      if (Value record = records.lookup(op))
        adjoints.add(op->getResult(0), adjoints.take(record), axes.of(record));
      return isa<DetachOp>(op);
    };
    if (failed(adjoints.sweep(intercept)))
      return failure();
    for (auto [carry, state] : llvm::zip(ofCarries, scan.getStates()))
      carry->next = graph.b.orZero(adjoints.of(copyOf(state)));
    return success();
  }

  /// What a step adds to a large state is a matrix too. The last stage computes that again, from
  /// the vectors of the reverse stage.
  void separateWrites() {
    for (auto [carry, next] : repeated)
      carry->next = inLastStage(second.lookupOrDefault(next));
    for (auto [read, record] : records)
      if (graph.stageOf(read->getResult(0)) == repeating)
        llvm::for_each(read->getOperands(), [&](Value x) { inLastStage(x); });
  }

  /// The same value, such that the last stage can use it without a buffer of matrices.
  Value inLastStage(Value value) {
    if (Value known = last.lookupOrNull(value))
      return known;
    if (!graph.hasStage(value))
      return value;
    // A buffer cannot hold a condition.
    if (!isLarge(value) && value.getType().isF32())
      return graph.keepPrecise(value);
    Operation *op = value.getDefiningOp();
    auto operands = llvm::map_to_vector(op->getOperands(), [&](Value x) { return inLastStage(x); });
    if (graph.stageOf(value) != repeating)
      op = graph.b.clone(*op);
    op->setOperands(operands);
    last.map(value, graph.pin(op->getResult(0), repeating));
    return op->getResult(0);
  }

  Backward &backward;
  Graph &graph;
  Adjoints &adjoints;
  ScanOp scan;
  AxisAnalysis &axes;
  StateAnalysis ofStates;
  /// The elements of one token and head, in the tensor that has most.
  double largestToken = 1;
  DenseSet<Value> reads;
  StageId reversing = 0, repeating = 0;
  /// From the step's values to their two copies, and from the second copy to the last stage's.
  IRMapping first, second, last;
  /// For each read of the second copy, the record that its users take.
  llvm::MapVector<Operation *, Value> records;
  /// The last stage's carries, each with the step's next value of that state.
  SmallVector<std::pair<Carry *, Value>> repeated;
};

std::optional<LogicalResult> Backward::record() {
  Recording recording(*this);
  if (!recording.findReads())
    return std::nullopt;
  return recording.run();
}

} // namespace recurc
