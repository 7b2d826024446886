// The backward pass of a linear step,  S̄ = f ⊙ S,  S ← S̄ + Σ k uᵀ,  with reads y = Sᵀr. Write ρ for
// a read's adjoint and Λ for the state's. Each of these is a linear scan, and is chunked like any
// other:
//   1. forwards,  by keys:  S, for the updates and reads that the rest needs;
//   2. backwards, by keys:  Λ ← f ⊙ (Λ + Σ r ρᵀ),  du = Λᵀk;
//   3. forwards,  by rows:  S from the known u,    dr = S ρ;
//   4. backwards, by rows:  Λ from the known ρ,    dk = Λ u.
// No state is saved for each token or chunk. The adjoint of log f is G = Σ_rows Λ ⊙ S̄, which
// changes from one token to the next by k ⊙ dk − r ⊙ dr. That sum cancels, so it leaves out each
// token's own write, takes its terms to twice the bits, and starts afresh in each span from saved
// states.
#include "lowering/backward/Backward.h"
#include "lowering/chunk/LinearStep.h"
#include "lowering/chunk/Rewrites.h"
#include "lowering/plan/Feeders.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {

class Transposition : public LinearStep {
public:
  Transposition(Backward &backward, Sides sides)
      : LinearStep(backward.graph.func, sides), backward(backward), graph(backward.graph),
        adjoints(backward.adjoints) {
    b.setInsertionPointToEnd(graph.func.getBody());
  }

  LogicalResult run() {
    if (!analyze())
      return failure();
    if (decay && axes.of(decay).has(row)) {
      obstacle = Obstacle{decay.getLoc(),
                          "gradients are chunked only where the decay does not vary along " +
                              axes.name(row).str()};
      return failure();
    }
    addStages();
    SmallVector<Value> outputs = writeStep();
    if (obstacle)
      return failure();
    pinSums();
    FailureOr<SmallVector<Value>> seed = backward.seedFinalStates(state->final);
    if (failed(seed))
      return failure();
    state->init = stateByRows->init = scan.getInits()[0];
    adjoint->init = adjointByRows->init = seed->front();
    requireEarly(seed->front());

    decayedByRows = graph.pin(b.mul(b.orOne(decay), stateByRows->current), stateByRows->stage);
    stateByRows->next = decayedByRows;
    for (const Write &write : writes)
      stateByRows->next =
          addProduct(stateByRows->next, write.key, write.update, stateByRows->stage);

    adjoints.activate(state->current);
    backward.seedLoop(outputs, adjoint->final);
    // Until the sweep reaches the writes, any adjoint may be on its way to a read.
    graph.interlude = readsStage;
    LogicalResult swept = adjoints.sweep([&](Operation *op) {
      b.setLoc(op->getLoc());
      Value value = op->getResult(0);
      if (auto *found = std::ranges::find(reads, value, &Read::result); found != reads.end())
        passRead(*found);
      else if (value == state->next)
        passWrites();
      else if (value == decayed)
        passDecay();
      else
        return false;
      return true;
    });
    if (obstacle || failed(swept))
      return failure();
    backward.handIn();
    return success();
  }

private:
  struct Read {
    Value reader, result;
    Moment moment;
    /// ρ, and the part of dr that does not come from the token's own writes.
    Value adjoint, fromPast;
  };

  void addStages() {
    auto scanOver = [&](Axis rows, bool isReverse, const char *purpose) {
      // The scans by rows give the terms of the decay's gradient.
      plan::Work work{.reverse = isReverse,
                      .span = graph.span,
                      .rows = b.getStringAttr(axes.name(rows)),
                      .cancels = rows == key && decay};
      return &graph.addCarry(graph.addStage(work, purpose), {key, row});
    };
    graph.addParallelStage("what each token computes by itself", Access::Feeder);
    state = scanOver(row, false, "the updates and reads");
    readsStage = graph.addParallelStage("what each token makes of its reads");
    adjoint = scanOver(row, true, "the gradients of the updates");
    stateByRows = scanOver(key, false, "the gradients of the readers");
    adjointByRows = scanOver(key, true, "the gradients of the keys");
    anchorStage = graph.addParallelStage("the decay's gradient at each span's start");
    graph.tail = graph.addParallelStage("the remaining gradients");
  }

  /// A scan's warps split one axis, so a token's own sums, such as norms, are taken beforehand.
  void pinSums() {
    llvm::SaveAndRestore early(graph.interlude, readsStage);
    for (Operation &op : *graph.func.getBody())
      if (isa<ContractOp, ReduceOp>(op) && axes.of(op.getResult(0)).has(kTime) &&
          graph.stageOf(op.getResult(0)) < 0)
        graph.pinToFeeder(op.getResult(0));
  }

  /// The scans cannot wait for what only the last stage computes.
  void requireEarly(Value value) {
    if (graph.stageOf(value) > adjoint->stage)
      obstacle = Obstacle{value.getLoc(),
                          "gradients are chunked only where the step mixes no entries of what it "
                          "reads back into the state, and outputs take the final state as it is"};
  }

  /// sum + x·y, with both ops in one scan.
  Value addProduct(Value sum, Value x, Value y, int stage) {
    return graph.pin(b.add(sum, graph.pin(b.mul(x, y), stage)), stage);
  }

  Value inFirstScan(Value value) { return graph.pin(value, state->stage); }

  Value read(Value reader, Moment moment) override {
    for (const Read &known : reads)
      if (known.reader == reader && known.moment == moment)
        return known.result;
    Value seen = moment == Moment::Previous  ? state->current
                 : moment == Moment::Decayed ? decayed
                                             : state->next;
    return reads.emplace_back(Read{reader, inFirstScan(b.contract(reader, seen, key)), moment})
        .result;
  }

  /// The step again, with one op for the decay, one for all the writes and one for each read.
  SmallVector<Value> writeStep() {
    decayed = inFirstScan(b.mul(b.orOne(decay), state->current));
    for (Write &write : writes)
      if (write.eraser)
        write.update = b.sub(write.update, read(write.eraser, write.erased));
    Value written;
    for (const Write &write : writes)
      written = addProduct(written, write.key, write.update, state->stage);
    state->next = inFirstScan(b.add(decayed, b.orZero(written)));
    return lowerOutputs();
  }

  /// Λ with the reads of one moment added.
  Value withReads(Value carried, Moment moment, int stage) {
    for (const Read &entry : reads)
      if (entry.adjoint && entry.moment == moment)
        carried = addProduct(carried, entry.reader, entry.adjoint, stage);
    return carried;
  }

  /// Σ_rows x·y, in a scan by rows, where that axis is the one that products sum over.
  Value dot(Value x, Value y, const Carry *carry) {
    return graph.pin(b.make<ContractOp>(x, y, axes.name(row)), carry->stage);
  }

  bool isScaledTensor(Value value) {
    Operation *op = value.getDefiningOp();
    auto wide = llvm::filter_to_vector(op->getOperands(),
                                       [&](Value x) { return !axes.of(x).features().empty(); });
    return wide.empty() || (isa<arith::MulFOp, arith::DivFOp, arith::NegFOp>(op) &&
                            wide.size() == 1 && isScaledTensor(wide[0]));
  }

  void passRead(Read &entry) {
    entry.adjoint = adjoints.of(entry.result);
    if (!entry.adjoint)
      return;
    {
      llvm::SaveAndRestore early(graph.interlude, readsStage);
      requireEarly(entry.adjoint);
    }
    // Three scans would each compute it, and two of them would have to split it.
    if (graph.isNarrow() && graph.stageOf(entry.adjoint) < 0 && !isScaledTensor(entry.adjoint)) {
      // The gradient of a gate needs the read, so the first scan runs anyway, and reads the gate.
      bool isInFirstScan = adjoints.isActive(entry.adjoint) &&
                           axes.of(entry.adjoint).features() == AxisSet{row} &&
                           isElementwise(entry.adjoint.getDefiningOp());
      isInFirstScan ? graph.pinAlone(entry.adjoint, state->stage)
                    : graph.pinToFeeder(entry.adjoint);
    }
    entry.fromPast =
        dot(entry.adjoint, entry.moment == Moment::Previous ? stateByRows->current : decayedByRows,
            stateByRows);
    Value gradient = entry.fromPast;
    for (const Write &write : writes)
      if (entry.moment == Moment::Next)
        gradient = addProduct(gradient, dot(entry.adjoint, write.update, stateByRows), write.key,
                              stateByRows->stage);
    adjoints.add(entry.reader, gradient, {key});
  }

  void passWrites() {
    graph.interlude = -1;
    afterWrites = withReads(adjoint->current, Moment::Next, adjoint->stage);
    int stage = adjointByRows->stage;
    for (const Write &write : writes) {
      adjoints.add(write.update, graph.pin(b.contract(write.key, afterWrites, key), adjoint->stage),
                   {row});
      Value gradient = dot(write.update, adjointByRows->current, adjointByRows);
      gained = b.add(gained, b.mul(write.key, gradient));
      for (const Read &entry : reads)
        if (entry.adjoint && entry.moment == Moment::Next)
          gradient = addProduct(gradient, dot(entry.adjoint, write.update, adjointByRows),
                                entry.reader, stage);
      adjoints.add(write.key, gradient, {key});
    }
  }

  void passDecay() {
    for (Carry *carry : {adjoint, adjointByRows}) {
      Value later =
          carry == adjoint ? afterWrites : withReads(carry->current, Moment::Next, carry->stage);
      later =
          graph.pin(b.mul(decay, withReads(later, Moment::Decayed, carry->stage)), carry->stage);
      carry->next = withReads(later, Moment::Previous, carry->stage);
    }
    if (!decay)
      return;

    AxisSet has = axes.of(decay).features();
    auto term = [&](Value value) {
      return !value ? value : graph.keepPrecise(has.has(key) ? value : b.contract(value, {}, key));
    };
    Value early, late;
    for (const Read &entry : reads) {
      Value &sum = entry.moment == Moment::Previous ? early : late;
      if (entry.adjoint)
        sum = b.add(sum, b.mul(entry.reader, entry.fromPast));
    }
    Carry &running = graph.addCarry(graph.tail, has);
    // On a GPU, the last scan has Λ in its registers, so only S passes through memory.
    running.init = graph.pinAtEdges(b.contract(stateByRows->edge, adjointByRows->edge, row),
                                    graph.rowsInPart != 0 ? adjointByRows->stage : anchorStage);
    if (!has.has(key))
      running.init = graph.pin(b.contract(running.init, {}, key), anchorStage);
    Value ofLogarithm = early ? b.sub(running.current, term(early)) : running.current;
    Value change = b.orZero(late ? b.sub(term(gained), term(late)) : term(gained));
    running.next = b.add(ofLogarithm, graph.keepPrecise(change));
    if (Operation *op = adjoints.addLogarithmic(decay, ofLogarithm, has))
      obstacle = Obstacle{
          op->getLoc(),
          "a decay's gradient is chunked only where it is a product of exponentials and sigmoids"};
  }

  Backward &backward;
  Graph &graph;
  Adjoints &adjoints;
  Carry *state = nullptr, *adjoint = nullptr, *stateByRows = nullptr, *adjointByRows = nullptr;
  int readsStage = 0, anchorStage = 0;
  Value decayed, decayedByRows, afterWrites;
  /// Σ k ⊙ dk, without the token's own reads.
  Value gained;
  SmallVector<Read> reads;
};

LogicalResult Backward::transpose() {
  graph.span = 512;
  if (hoistFeeders(graph))
    retimeWrites(graph.func);
  scan = cast<ScanOp>(findRecurrence(graph.func));
  auto found = findSides(graph.func);
  if (auto *reason = std::get_if<Obstacle>(&found)) {
    ownObstacle = *reason;
    return failure();
  }
  Transposition transposition(*this, std::get<0>(found).front());
  LogicalResult result = transposition.run();
  ownObstacle = transposition.obstacle;
  return result;
}

} // namespace recurc
