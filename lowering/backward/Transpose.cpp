// The backward pass of a linear step, without saving a state for each token or chunk. The step is
//
//     S̄ = f ⊙ S,   S ← S̄ + Σ k uᵀ,   with reads y = Sᵀr.
//
// Write ρ for the adjoint of y, and Λ for that of the state after the token's writes. Going
// backwards, Λ gains r ρᵀ at each read and is multiplied by f at each decay. So Λ is itself the
// state of a linear step, with r as its key and ρ as its update. The gradients are reads of S and
// Λ:
//
//     du = Λᵀk, a sum along the keys;   dr = S ρ and dk = Λ u, sums along the rows.
//
// A chunked kernel carries one state and sums along one of its axes, so there are four scans, each
// of which is then chunked like any other:
//
//     scan   carry           direction   sums along   gives
//     1      state           forwards    keys         u and y, where the others need them
//     2      adjoint         backwards   keys         du, and the initial state's gradient
//     3      byRows.state    forwards    rows         dr, from the known u and ρ
//     4      byRows.adjoint  backwards   rows         dk, from the known u and ρ
//
// The adjoint of log f is G = Σ_rows Λ ⊙ S̄, which needs both states at once, and no scan has both.
// But from one token to the next, G changes by k ⊙ dk − r ⊙ dr, so it is a running sum of vectors
// that the scans give anyway.
//
// For example, take two tokens, a 1 × 1 state S = 4, f = (1/2, 1/2), k = (1, 2), u = (4, 2), r =
// (1, 1), ρ = (2, 1), and no gradient of the final state:
//
//     scans 1 and 3   S̄ = (2, 3),   S = (6, 7),          dr = (12, 7)
//     scans 2 and 4   Λ = (1/2 + 2, 1) = (5/2, 1),       du = (5/2, 2),   dk = (10, 2)
//     the decay       G₀ = 5/2 · 2 = 5,   G₁ = G₀ + 10 − 12 = 3, which is indeed 1 · 3.
//
// The terms of that running sum nearly cancel, so three things limit its error. A token's read of
// its own write adds the same amount to k ⊙ dk and to r ⊙ dr (8, at the first token above), and is
// left out of both. With 16-bit operands, scans 3 and 4 split each computed one into two bf16
// parts. And each span restarts the sum from S and Λ at its edge, which are kept in f32.
//
// Restart.h keeps that sum from taking a NaN to later tokens.
//
// A decay along the rows has the same gradient with the axes swapped: Σ_keys Λ ⊙ S̄ changes by u ⊙
// du − y ⊙ ρ. Two more scans give y and du to the precision that this needs, from the known u and
// ρ. A call in which those meet a NaN is repeated serially, as plan/Selects.h describes.
//
// No map over chunks takes such a decay with feedback, or beside one along the keys. So there a
// gate f that is no exponential has the gradient G / f. That magnifies the error of G, and a call
// with gates near zero is repeated serially too.
#include "lowering/backward/Backward.h"
#include "lowering/backward/Restart.h"
#include "lowering/plan/Selects.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {

/// The tokens after which the running sum for the decay's gradient restarts. Longer spans let more
/// rounding error build up, and shorter ones store more states.
constexpr int kTransposeSpan = 512;
/// The largest root mean square of 1 / f over a token's gates f, by which G may be divided. With 3%
/// of the tokens at half of that and the rest near 1, the error is 3e-3 in bf16 and 1e-5 in f32.
constexpr double kMostMagnification = 128;

class Transposition : public LinearStep {
public:
  Transposition(Backward &backward, Sides sides)
      : LinearStep(backward.graph.func, sides), backward(backward), graph(backward.graph),
        adjoints(backward.adjoints) {
    b.setInsertionPointToEnd(graph.func.getBody());
    movesScalarsToKeys = true;
  }

  LogicalResult run() {
    if (!analyze())
      return failure();
    if (momentum) {
      obstacle = Obstacle{scan.getLoc(), "four scans take no momentum"};
      return failure();
    }
    for (const Write &write : writes) {
      if (write.eraser && write.eraserMoment == Moment::RowsDecayed) {
        obstacle = Obstacle{write.feedbackTerms[0].origin->getLoc(),
                            "this read is fed back from between two decays; read the state after "
                            "both"};
        return failure();
      }
    }
    addStages();
    SmallVector<Value> outputs = writeStep();
    if (obstacle)
      return failure();
    // Each feature axis is divided among the warps of some scan, which cannot sum along it.
    backward.pinSums(readsStage, [](Operation *) { return true; });
    FailureOr<SmallVector<Value>> seed = backward.seedFinalStates(state->final);
    if (failed(seed))
      return failure();
    state->init = scan.getInits()[0];
    adjoint->init = seed->front();
    requireEarly(seed->front());
    repeatStep(byRows);
    if (rowDecay)
      repeatStep(byKeys);

    adjoints.activate(state->current);
    backward.seedLoop(outputs, adjoint->final);
    // Until the sweep reaches the writes, any adjoint may become part of a ρ. The reverse scans
    // need those, so they cannot be left to the tail.
    graph.preScanStage = readsStage;
    LogicalResult swept = adjoints.sweep([&](Operation *op) {
      b.setLoc(op->getLoc());
      Value value = op->getResult(0);
      auto *found = std::ranges::find(reads, value, &Read::result);
      if (found != reads.end())
        propagateRead(*found);
      else if (value == state->next)
        propagateWrites();
      else if (value == decayed)
        propagateDecay();
      else
        return false;
      return true;
    });
    if (obstacle || failed(swept))
      return failure();
    backward.contributeGradients();
    if (rowDecay || hasSelectOnMatrix(scan, axes))
      addFlag(graph, {state, adjoint}, /*isBackward=*/true, findSmallDivisors());
    return success();
  }

private:
  struct Read {
    Value reader, result;
    Moment moment;
    /// ρ, and the part of dr that does not come from the token's own writes.
    Value adjoint, fromPast;
  };

  /// A forward and a reverse scan without feedback, which sum along one axis.
  struct KnownScans {
    Axis summed = 0, kept = 0;
    Carry *state = nullptr, *adjoint = nullptr;
    /// S̄, in the forward scan.
    Value decayed;
  };

  /// How the gradient of a decay's logarithm changes from token to token. Null stands for zero.
  struct Changes {
    /// The writes' terms, without the part that comes from the token's own reads.
    Value writes;
    /// The terms of the reads before the decay, which this token's gradient already lacks, and of
    /// those after it, which only the next token's does.
    Value early, late;
  };

  void addStages() {
    auto scanOver = [&](Axis rows, bool isReverse, const char *purpose, Value summedDecay = {}) {
      // Scans 3 and 4 sum along the state's rows, so for their kernels the key axis is the `rows`.
      // Their results go into the gradient of a decay, whose terms cancel.
      plan::Work work{.reverse = isReverse,
                      .span = graph.span,
                      .rows = b.getStringAttr(axes.name(rows)),
                      .twoParts = static_cast<bool>(summedDecay)};
      return &graph.addCarry(graph.addStage(work, purpose), {key, row});
    };
    graph.addParallelStage("what each token computes by itself", Access::Feeder);
    state = scanOver(row, false, "the updates and reads");
    readsStage = graph.addParallelStage("what each token makes of its reads");
    adjoint = scanOver(row, true, "the gradients of the updates");
    byRows = {row, key, scanOver(key, false, "the gradients of the readers", keyDecay),
              scanOver(key, true, "the gradients of the keys", keyDecay)};
    if (rowDecay)
      byKeys = {key, row, scanOver(row, false, "the reads, for the decay's gradient", rowDecay),
                scanOver(row, true, "the updates' gradients, for the decay's", rowDecay)};
    edgeStage = graph.addParallelStage("the decay's gradient at each span's start");
    if (!rowDecay)
      restart.emplace(graph, Sides{key, row});
    graph.tail = graph.addParallelStage("the remaining gradients");
  }

  /// Starts both scans, and writes the step of the forward one.
  void repeatStep(KnownScans &scans) {
    Carry &carry = *scans.state;
    carry.init = state->init;
    scans.adjoint->init = adjoint->init;
    carry.next = scans.decayed = graph.pin(b.mul(b.orOne(decay), carry.current), carry.stage);
    for (const Write &write : writes)
      carry.next = addProduct(carry.next, write.key, write.update, carry.stage);
  }

  /// The state that a read sees in the forward scan, without the token's own writes.
  static Value pastOf(const Read &entry, const KnownScans &scans) {
    return entry.moment == Moment::Previous ? scans.state->current : scans.decayed;
  }

  /// Sets `obstacle` if a value that scan 2 needs is computed only by a stage after it.
  void requireEarly(Value value) {
    if (std::optional<Obstacle> late = backward.checkReadyBy(adjoint->stage, value))
      obstacle = late;
  }

  /// sum + x·y, with both ops in one scan.
  Value addProduct(Value sum, Value x, Value y, StageId stage) {
    return graph.pin(b.add(sum, graph.pin(b.mul(x, y), stage)), stage);
  }

  Value inFirstScan(Value value) { return graph.pin(value, state->stage); }

  Value read(Value reader, Moment moment) override {
    for (const Read &known : reads)
      if (known.reader == reader && known.moment == moment)
        return known.result;
    Value seen = state->next;
    if (moment == Moment::Previous)
      seen = state->current;
    else if (moment == Moment::Decayed)
      seen = decayed;
    return reads.emplace_back(Read{reader, inFirstScan(b.contract(reader, seen, key)), moment})
        .result;
  }

  /// Scan 1 takes a delta rule's write as (β k) wᵀ, and stores w = x − Sᵀa. The other scans take it
  /// as k uᵀ with u = β w, so the chain rule gives dβ = du · w. Summing du · x and du · Sᵀa apart
  /// would cancel where keys are nearly parallel.
  void moveRateToUpdate(Write &write) {
    if (write.movedFactors.empty())
      return;
    write.key = b.orOne(product(write.unmovedKeyFactors()));
    write.update = b.mul(product(write.movedFactors), write.update);
  }

  /// Writes the step into scan 1, with one op for the decay, one for all the writes and one for
  /// each read. The sweep recognizes those ops, and applies the equations above instead of the
  /// chain rule.
  SmallVector<Value> writeStep() {
    decayed = inFirstScan(b.mul(b.orOne(decay), state->current));
    // The update x − Sᵀa is written as x + Sᵀ(−a). That read's adjoint ρ then equals the gradient
    // of x, so the later scans can read it from the caller's tensor, and it needs no buffer.
    for (Write &write : writes)
      if (write.eraser)
        write.update = graph.pinAlone(
            b.add(write.update, read(b.sub({}, write.eraser), write.eraserMoment)), state->stage);
    Value written;
    for (Write &write : writes) {
      written = addProduct(written, write.key, write.update, state->stage);
      moveRateToUpdate(write);
    }
    state->next = inFirstScan(b.add(decayed, b.orZero(written)));
    return lowerOutputs();
  }

  /// Λ + Σ r ρᵀ, over the reads at one moment.
  Value withReads(Value carried, Moment moment, StageId stage) {
    for (const Read &entry : reads)
      if (entry.adjoint && entry.moment == moment)
        carried = addProduct(carried, entry.reader, entry.adjoint, stage);
    return carried;
  }

  /// Σ_rows x·y, in scan 3 or 4.
  Value dot(Value x, Value y, const Carry *carry) {
    return graph.pin(b.make<ContractOp>(x, y, axes.name(row)), carry->stage);
  }

  /// dr = S ρ. For a read after the writes, that is S̄ ρ + Σ (ρ·u) k.
  void propagateRead(Read &entry) {
    entry.adjoint = adjoints.of(entry.result);
    if (!entry.adjoint)
      return;
    {
      llvm::SaveAndRestore<std::optional<StageId>> early(graph.preScanStage, readsStage);
      requireEarly(entry.adjoint);
    }
    // A computed ρ, such as the output's gradient times a gate, would be recomputed by scans 2 to
    // 4, and split into two bf16 parts by scans 3 and 4. Compute it once, and store it as bf16.
    if (graph.hasBf16Buffers() && !graph.hasStage(entry.adjoint) &&
        !isScaledTensor(entry.adjoint, axes)) {
      // If the gate's gradient is wanted, scan 1 runs anyway to give y, and can compute ρ as well.
      bool isInFirstScan = adjoints.isActive(entry.adjoint) &&
                           axes.of(entry.adjoint).features() == AxisSet{row} &&
                           isElementwise(entry.adjoint.getDefiningOp());
      if (isInFirstScan)
        graph.pinAlone(entry.adjoint, state->stage);
      else
        graph.pinToFeeder(entry.adjoint);
    }
    entry.fromPast = dot(entry.adjoint, pastOf(entry, byRows), byRows.state);
    Value gradient = entry.fromPast;
    for (const Write &write : writes)
      if (entry.moment == Moment::Next)
        gradient = addProduct(gradient, dot(entry.adjoint, write.update, byRows.state), write.key,
                              byRows.state->stage);
    adjoints.add(entry.reader, gradient, {key});
  }

  /// du = Λᵀk and dk = Λ u. In dk, the token's own reads are added apart, as Σ (ρ·u) r, so that
  /// `keyTerms` can leave them out.
  void propagateWrites() {
    graph.preScanStage = std::nullopt;
    afterWrites = withReads(adjoint->current, Moment::Next, adjoint->stage);
    StageId stage = byRows.adjoint->stage;
    for (const Write &write : writes) {
      adjoints.add(write.update, graph.pin(b.contract(write.key, afterWrites, key), adjoint->stage),
                   {row});
      Value gradient = dot(write.update, byRows.adjoint->current, byRows.adjoint);
      keyTerms = b.add(keyTerms, b.mul(write.key, gradient));
      for (const Read &entry : reads)
        if (entry.adjoint && entry.moment == Moment::Next)
          gradient = addProduct(gradient, dot(entry.adjoint, write.update, byRows.adjoint),
                                entry.reader, stage);
      adjoints.add(write.key, gradient, {key});
    }
  }

  Restart::Step describeStep() {
    Restart::Step step{.decay = decay, .initialState = state->init, .ofFinalState = adjoint->init};
    for (const Read &entry : reads)
      if (entry.adjoint)
        (entry.moment == Moment::Previous ? step.earlyReads : step.lateReads)
            .push_back({entry.reader, entry.adjoint});
    for (const Write &write : writes)
      step.writes.push_back({write.key, write.update});
    return step;
  }

  /// Finishes the step of Λ in the reverse scans, and builds the running sums.
  void propagateDecay() {
    for (Carry *carry : {adjoint, byRows.adjoint, byKeys.adjoint}) {
      if (carry == nullptr)
        continue;
      Value later =
          carry == adjoint ? afterWrites : withReads(carry->current, Moment::Next, carry->stage);
      later =
          graph.pin(b.mul(decay, withReads(later, Moment::Decayed, carry->stage)), carry->stage);
      carry->next = withReads(later, Moment::Previous, carry->stage);
    }
    if (keyDecay)
      sumChanges(keyDecay, byRows,
                 changesOf(keyTerms, [&](const Read &x) { return b.mul(x.reader, x.fromPast); }));
    if (!rowDecay)
      return;
    auto readOf = [&](Value reader, Value matrix, const Carry *carry) {
      return graph.keepPrecise(graph.pin(b.contract(reader, matrix, key), carry->stage));
    };
    Value updateTerms;
    for (const Write &write : writes)
      updateTerms =
          b.add(updateTerms,
                b.mul(write.update, readOf(write.key, byKeys.adjoint->current, byKeys.adjoint)));
    sumChanges(rowDecay, byKeys, changesOf(updateTerms, [&](const Read &x) {
                 return b.mul(x.adjoint, readOf(x.reader, pastOf(x, byKeys), byKeys.state));
               }));
  }

  Changes changesOf(Value ofWrites, function_ref<Value(const Read &)> termOf) {
    Changes changes{ofWrites};
    for (const Read &entry : reads) {
      Value &sum = entry.moment == Moment::Previous ? changes.early : changes.late;
      if (entry.adjoint)
        sum = b.add(sum, termOf(entry));
    }
    return changes;
  }

  /// Builds the running sum G, the gradient of the factor's logarithm.
  void sumChanges(Value factor, const KnownScans &scans, const Changes &changes) {
    AxisSet has = axes.of(factor).features();
    auto term = [&](Value value) {
      return !value ? value
                    : graph.keepPrecise(has.empty() ? b.contract(value, {}, scans.kept) : value);
    };
    Carry &running = graph.addCarry(graph.tail, has);
    // Each span starts from the sum of S ⊙ Λ at its edge. On a GPU, the reverse scan computes that
    // while it has Λ in its registers, so only S passes through a buffer.
    running.init =
        graph.pinAtEdges(b.contract(scans.state->edge, scans.adjoint->edge, scans.summed),
                         graph.rowsInPart != 0 ? scans.adjoint->stage : edgeStage);
    Value ofAll = graph.pin(b.contract(running.init, {}, scans.kept), edgeStage);
    if (has.empty())
      running.init = ofAll;
    if (restart)
      restart->find(describeStep(), ofAll);
    Value ofLogarithm =
        changes.early ? b.sub(running.current, term(changes.early)) : running.current;
    if (restart)
      ofLogarithm = restart->gradient(ofLogarithm);
    Value change = term(changes.writes);
    if (changes.late)
      change = b.sub(change, term(changes.late));
    running.next = b.add(ofLogarithm, graph.keepPrecise(b.orZero(change)));
    if (restart)
      running.next = restart->next(running.next);
    adjoints.addLogarithmic(factor, ofLogarithm, has, divisors);
    // A map over chunks divides by nothing, so it is left every step that it can take.
    bool hasFeedback = llvm::any_of(writes, [](const Write &x) { return x.eraser; });
    if (!divisors.empty() && !(rowDecay && (keyDecay || hasFeedback)))
      obstacle =
          Obstacle{divisors.front().getLoc(),
                   "four scans take only a decay that is a product of exponentials and sigmoids"};
  }

  /// For each token, infinity if its divisors would magnify the error of G too much, and else 0.
  Value findSmallDivisors() {
    Value found;
    for (Value divisor : divisors) {
      Value inverse = b.div(b.number(1), divisor), squares = b.mul(inverse, inverse);
      double limit = kMostMagnification * kMostMagnification;
      for (Axis axis : axes.of(divisor).features().list()) {
        squares = graph.pin(b.contract(squares, {}, axis), graph.tail);
        limit *= static_cast<double>(axes.size(axis));
      }
      Value isSmall = b.compare(arith::CmpFPredicate::UGT, squares, b.number(limit));
      found = b.add(found, b.make<arith::SelectOp>(isSmall, b.number(INFINITY), b.number(0)));
    }
    return found;
  }

  Backward &backward;
  Graph &graph;
  Adjoints &adjoints;
  Carry *state = nullptr, *adjoint = nullptr;
  /// Scans 3 and 4, and the two more of a decay along the rows.
  KnownScans byRows, byKeys;
  StageId readsStage = 0, edgeStage = 0;
  std::optional<Restart> restart;
  Value decayed, afterWrites;
  /// Σ k ⊙ dk over the writes, without the part of dk that comes from the token's own reads.
  Value keyTerms;
  SmallVector<Read> reads;
  /// The factors of the decay whose gradients are G divided by them.
  llvm::SetVector<Value> divisors;
};

LogicalResult Backward::transpose() {
  graph.span = kTransposeSpan;
  graph.turnsKeysInChunks = false;
  std::optional<Sides> sides = isolateMatrix();
  if (!sides)
    return failure();
  Transposition transposition(*this, *sides);
  LogicalResult result = transposition.run();
  ownObstacle = transposition.obstacle;
  return result;
}

} // namespace recurc
