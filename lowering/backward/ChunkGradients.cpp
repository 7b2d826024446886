// The backward pass of a linear step, as the adjoint of its chunk form. ChunkForm.h writes a chunk
// as
//
//     U  = (I + L)⁻¹ R,   where R = X − prefix f ⊙ (A S) and L = strict pair(a, k)
//     Y  = prefix f ⊙ (Q S) + P U,   where P = lower pair(q, k)
//     S′ = total f · S + Kᵀ (suffix f ⊙ U).
//
// Those ops are differentiated one by one, like any others. Only the solve has a rule of its own:
// its adjoint is the transposed solve, and dL = −strict(dR Uᵀ), so no inverse is differentiated. Of
// the result, this much passes from chunk to chunk:
//
//     dR = (I + L)⁻ᵀ (Pᵀ dY + suffix f ⊙ (K dS′))
//     dS = total f · dS′ + Qᵀ (prefix f ⊙ dY) − Aᵀ (prefix f ⊙ dR).
//
// So the graph is cut into three stages, each of which repeats the ops that it needs:
//
//     stage          takes its chunks   writes
//     a scan         forwards           S for each span of 64 tokens, and U
//     a scan         backwards          dS′ for each span, and dR
//     a map          all at once        every other gradient
//
// A chunk form holds for chunks of any length, and S, U and their adjoints do not depend on that
// length. So the scans take short chunks, whose inverses are cheap, while the map takes a span as
// one chunk and needs no inverse at all.
//
// A decay along the keys stays inside P and L, which then cost far more. The map needs neither of
// them if the reverse scan gives the gradients of all updates, and DecayAdjoints.h the rest.
//
// A decay along the rows swaps the axes. The scans then sum along the rows, and give the gradients
// of the readers and of the keys. The map sums along the keys, and gives those of the updates and
// of the decay. Where the reads themselves are needed, one more scan computes them first.
#include "lowering/backward/Backward.h"
#include "lowering/backward/DecayAdjoints.h"
#include "lowering/backward/Phase.h"
#include "lowering/chunk/ChunkForm.h"
#include "lowering/chunk/HoistScales.h"
#include "lowering/plan/Selects.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {

class ChunkGradients : public ChunkForm {
public:
  ChunkGradients(Backward &backward, Sides sides)
      : ChunkForm(backward.graph.func, sides), backward(backward), graph(backward.graph),
        adjoints(backward.adjoints) {
    b.setInsertionPointToEnd(graph.func.getBody());
    // With u = β (v − Sᵀk), the right side is then v less a read, so dR is v's gradient itself. The
    // map reads it from the caller's tensor, and needs neither v nor a buffer. And the adjoint of a
    // reader's scale then does not need the read.
    movesScalarsToKeys = true;
  }

  LogicalResult run() {
    Operation *beforeChunk = &graph.func.getBody()->back();
    if (!analyze())
      return failure();
    if (rowDecay && (keyDecay || llvm::any_of(writes, [](const Write &x) { return x.eraser; }))) {
      obstacle =
          Obstacle{rowDecay.getLoc(),
                   "a map over chunks takes a decay along " + axes.name(row).str() +
                       " only without feedback, and without one along " + axes.name(key).str()};
      return failure();
    }
    if (decay && !axes.of(decay).features().empty())
      decayAdjoints.emplace(adjoints, graph.b, decay, decaysRows());
    if (!momentum)
      phase = Phase::find(scan, {key, row}, axes);
    if (failed(checkRunningAngle()))
      return failure();
    addStages();
    if (decayAdjoints)
      leaveWritesToScan();
    for (Write &write : writes)
      separateRate(write);
    SmallVector<Value> nexts = advance(each(states, &Carry::current));
    for (auto [carry, init, next] : llvm::zip(states, scan.getInits(), nexts)) {
      carry->init = init;
      carry->next = next;
    }
    isReadingOutputs = true;
    SmallVector<Value> outputs = lowerOutputs();
    if (obstacle)
      return failure();
    pinSums();

    FailureOr<SmallVector<Value>> seeds = backward.seedFinalStates(each(states, &Carry::final));
    if (failed(seeds))
      return failure();
    for (auto [carry, seed] : llvm::zip(ofStates, *seeds)) {
      carry->init = seed;
      requireEarly(seed);
    }
    if (phase)
      adjoints.knownSums[phase->running] = phase->sums(graph, *states[0], *ofStates[0]);
    for (const Carry *carry : llvm::concat<Carry *>(states, ofStates))
      adjoints.activateChunkState(carry->current);
    for (auto [state, adjoint] : llvm::zip(states, ofStates))
      adjoints.add(state->next, adjoint->current, axes.of(state->current));
    backward.seedLoop(outputs, each(ofStates, &Carry::final));
    // Until the sweep reaches the next state, any adjoint may become part of a dY. The reverse scan
    // needs those, so they cannot be left to the tail.
    graph.preScanStage = readsStage;
    if (failed(sweep(beforeChunk)))
      return failure();
    if (decayAdjoints)
      decayAdjoints->finish();
    if (failed(sweep(nullptr)) || (!phase && failed(checkTwists())))
      return failure();
    for (auto [state, adjoint] : llvm::zip(states, ofStates))
      adjoint->next = graph.b.orZero(adjoints.onceOf(state->current));
    backward.contributeGradients();
    if (hasSelectOnMatrix(scan, axes))
      addFlag(graph, llvm::to_vector_of<const Carry *>(llvm::concat<Carry *>(states, ofStates)),
              /*isBackward=*/true);
    return success();
  }

private:
  void addStages() {
    auto addScan = [&](Axis rows, bool isReverse, const char *purpose) {
      return graph.addChunkStage(
          {.reverse = isReverse, .span = kMapTokens, .rows = b.getStringAttr(axes.name(rows))},
          purpose);
    };
    constexpr const char *kSavesStates = "the state at each chunk's start";
    Sides sides = decaysRows() ? Sides{row, key} : Sides{key, row};
    graph.addParallelStage("what each token computes by itself", Access::Feeder);
    readingScan = addScan(row, /*isReverse=*/false, decaysRows() ? "the reads" : kSavesStates);
    readsStage = graph.addParallelStage("what each token makes of its reads");
    forwards = decaysRows() ? addScan(key, /*isReverse=*/false, kSavesStates) : readingScan;
    backwards = addScan(sides.row, /*isReverse=*/true, "the state's gradient at each chunk's end");
    if (phase)
      phase->addStages(graph);
    graph.addMapStage(sides.key, sides.row, "the gradients within each chunk");
    graph.mapDividesKeys = decayAdjoints.has_value();
    graph.matrixTail = graph.addStage({}, "what follows from the initial state's gradient");
    // A tail that runs in reverse can take the phase's running sum too.
    graph.tail = graph.addParallelStage("the remaining gradients", Access::Open,
                                        /*isReverse=*/phase.has_value());
    for ([[maybe_unused]] Value init : scan.getInits()) {
      states.push_back(&graph.addChunkCarry(forwards));
      ofStates.push_back(&graph.addChunkCarry(backwards));
    }
  }

  /// The scans' warps divide the rows, so they cannot sum along them. Every stage can compute a sum
  /// along the keys alone, such as the norm of a key, so that stays where it is. The exception is a
  /// sum that the decay depends on, since the map computes its decays a head ahead of its sums.
  ///
  /// A map whose warps divide the keys can neither sum along those nor rotate them.
  void pinSums() {
    llvm::SetVector<Value> ofDecay;
    if (decay)
      ofDecay.insert(decay);
    for (size_t i = 0; i < ofDecay.size(); ++i)
      if (!graph.hasStage(ofDecay[i]))
        ofDecay.insert_range(ofDecay[i].getDefiningOp()->getOperands());
    backward.pinSums(readsStage, [&](Operation *sum) {
      auto isAlongKeys = [&](Value x) { return axes.of(x).features().within({key}); };
      return graph.mapDividesKeys || !llvm::all_of(sum->getOperands(), isAlongKeys) ||
             ofDecay.contains(sum->getResult(0));
    });
    if (!graph.mapDividesKeys)
      return;
    llvm::SaveAndRestore<std::optional<StageId>> early(graph.preScanStage, readsStage);
    for (auto rotation : graph.func.getOps<RotateOp>())
      if (axes.of(rotation).has(kTime) && !graph.hasStage(rotation))
        graph.pinToFeeder(rotation);
  }

  /// Returns a stand-in for the value, whose adjoint this scan computes. The ops that use that
  /// adjoint follow it there, and not into the map.
  Value leaveAdjointTo(StageId scanStage, Value value) {
    if (!value || !adjoints.isActive(value))
      return value;
    Value standIn = b.make<DetachOp>(value);
    adjoints.activate(standIn);
    scansOfAdjoints[standIn] = scanStage;
    return standIn;
  }

  /// Of the two sides of each write, the reverse scan takes the one that lacks the decay's axis.
  void leaveWritesToScan() {
    for (Write &write : writes) {
      Value &side = decaysRows() ? write.key : write.update;
      // The adjoint of such an input is dR itself, which the scan writes anyway.
      bool isRightSide = write.eraser && side && side.getDefiningOp<InputOp>();
      if (!isRightSide)
        side = leaveAdjointTo(backwards, side);
    }
  }

  /// A delta rule writes (β k) Uᵀ, where the scalar β is its *rate*. This rebuilds the key β k on a
  /// stand-in for β. The sweep stops at that, and `adjointOfRate` then replaces what it has found.
  void separateRate(Write &write) {
    Value rate = product(write.movedFactors);
    if (!rate || !axes.of(rate).has(kTime) || !adjoints.isActive(rate))
      return;
    Factors scalars, vectors;
    for (const Factor *factor : write.unmovedKeyFactors())
      (factor->axes.features().empty() ? scalars : vectors).push_back(factor);
    Value standIn = b.make<DetachOp>(rate);
    adjoints.activate(standIn);
    writesOfRates[standIn] = &write;
    write.key = b.mul(b.mul(standIn, product(scalars)), product(vectors));
  }

  /// The chain rule gives dβ = k · (dS U), as `byKeys`. Where keys are nearly parallel, the writes
  /// erase dS along them and leave it large elsewhere, so that sum is mostly the rounding of dS.
  /// But only the product of β and U matters, so dβ = (U · dU) / β too, and dU is the dR that the
  /// reverse scan has found with its feedback. A small β erases little, and takes the first form.
  Value adjointOfRate(Value rate, const Write &write, Value byKeys) {
    constexpr double kLeastRate = 1.0 / 32;
    Value ofUpdate = adjointsOfUpdates.lookup(&write);
    if (!ofUpdate)
      return byKeys;
    Algebra &g = graph.b;
    Value isLarge =
        g.compare(arith::CmpFPredicate::OGE, g.make<math::AbsFOp>(rate), g.number(kLeastRate));
    Value byUpdates = g.div(g.contract(ofUpdate, write.update, row), rate);
    return g.make<arith::SelectOp>(isLarge, byUpdates, byKeys);
  }

  LogicalResult sweep(Operation *end) {
    auto isTakenOver = [&](Operation *op) {
      return intercept(op->getResult(0)) || (decayAdjoints && decayAdjoints->gather(op));
    };
    return failure(failed(adjoints.sweep(isTakenOver, end)) || obstacle);
  }

  /// Sets `obstacle` if a value that the reverse scan needs is computed only by a stage after it.
  void requireEarly(Value value) {
    if (std::optional<Obstacle> late = backward.checkReadyBy(backwards, value))
      obstacle = late;
  }

  /// A phase restarts the sum that RunningAngles.h describes, so its terms may be rounded after
  /// all. That holds only for a whole spec. Other recurrences would have angles that this cannot
  /// see.
  LogicalResult checkRunningAngle() {
    if (!graph.cancels() || !graph.hasBf16Buffers())
      return success();
    if (phase && phase->isOnlyAngle && isWholeSpec(graph.func)) {
      graph.func->removeAttr(plan::kCancelsAttribute);
      return success();
    }
    obstacle = Obstacle{scan.getLoc(), "in 16 bits, a map over chunks would round the terms of a "
                                       "running angle's gradient, which cancel"};
    return failure();
  }

  /// An angle is usually a running sum. Unless it is a phase, its gradient would have the error
  /// that Phase.h describes.
  LogicalResult checkTwists() {
    auto twists = graph.func.getOps<TwistOp>();
    if (twists.empty() || !graph.hasBf16Buffers())
      return success();
    obstacle = Obstacle{(*twists.begin()).getLoc(),
                        "in 16 bits, a map over chunks gives an angle's gradient only if it is a "
                        "running sum that turns all keys and readers, and nothing else"};
    return failure();
  }

  Value finishProduct(Value product) override {
    return decayAdjoints ? product : scales.hoist(product);
  }

  Value read(Value reader, Moment moment) override { return readState(reader, moment, stateIndex); }
  Value readMomentum(Value reader, Moment moment) override {
    return readState(reader, moment, 1 - stateIndex);
  }

  /// The outputs' reads are in the first scan, in case their adjoints depend on them.
  Value readState(Value reader, Moment moment, unsigned index) {
    auto derive = [&](Value x) {
      return index == stateIndex ? ChunkForm::read(x, moment) : ChunkForm::readMomentum(x, moment);
    };
    if (!isReadingOutputs)
      return derive(reader);
    Value &result = reads[{reader, moment, index}];
    if (!result)
      result =
          graph.pin(derive(decaysRows() ? leaveAdjointTo(forwards, reader) : reader), readingScan);
    return result;
  }

  /// The carried weights G of Momentum.cpp are a sum over paths, each of which stays in the
  /// momentum from token j to some token, and in the state from there to token i. The derivative by
  /// a factor of token m is the product of the path before m and the path after it:
  ///
  ///     factor   before m   after m
  ///     f        G[m, j]    E_f[i, m]
  ///     e        E_e[m, j]  G[i, m]
  ///     μ        E_e[m, j]  E_f[i, m]
  ///     λ        D_e[m, j]  E_f[i, m],   where D_e[m, j] = e_m E_e[m, j] but for its diagonal of
  ///     ones.
  void propagateCarried(Value ofWeights) {
    if (!ofWeights)
      return;
    Algebra &g = graph.b;
    Value afterInState = carriedWeights.getDefiningOp<chunk::ComposeOp>().getLhs();
    auto sumOverSources = [&](Value before) {
      return g.make<chunk::ComposeOp>(ofWeights, before, /*transposed=*/true);
    };
    auto sumOverReaders = [&](Value x, Value after) {
      return g.transposedMatmul(g.mul(x, after), {});
    };
    auto add = [&](Value factor, function_ref<Value()> term) {
      if (factor && adjoints.isActive(factor))
        adjoints.add(factor, term(), {kTime});
    };
    Value e = momentum->decay;
    Value fromMomentum = sumOverSources(g.make<chunk::BetweenOp>(e, /*early=*/true));
    Value ofPrevious = sumOverReaders(fromMomentum, afterInState);
    add(decay, [&] { return sumOverReaders(sumOverSources(carriedWeights), afterInState); });
    add(e, [&] { return sumOverReaders(fromMomentum, carriedWeights); });
    add(momentum->weightOfPrevious, [&] { return ofPrevious; });
    add(momentum->weightOfNext,
        [&] { return g.add(sumOverReaders(ofWeights, afterInState), g.mul(e, ofPrevious)); });
  }

  /// Solves with the blocks detached, so that the sweep takes dU back to dR and no further. Each
  /// right side is detached too, which gives `intercept` an op at which its adjoint is complete.
  void solve(SmallVector<Unknown> given) override {
    unknowns = given;
    for (Unknown &unknown : given) {
      for (Value &block : unknown.blocks)
        block = b.make<DetachOp>(block);
      unknown.rightSide = b.make<DetachOp>(unknown.rightSide);
      adjoints.activate(unknown.rightSide);
      rightSides.push_back(unknown.rightSide);
    }
    ChunkForm::solve(given);
    for (Unknown &unknown : unknowns)
      graph.pinForMap(unknown.write->update, forwards);
  }

  /// Returns whether the sweep is to skip the value's op.
  bool intercept(Value value) {
    if (llvm::is_contained(each(states, &Carry::next), value))
      graph.preScanStage = std::nullopt;
    if (value == carriedWeights && value.getDefiningOp<chunk::ComposeOp>()) {
      propagateCarried(adjoints.take(value));
      return true;
    }
    if (auto found = scansOfAdjoints.find(value); found != scansOfAdjoints.end()) {
      // The adjoint may be one that the map needs too, so it is a copy that is pinned.
      if (Value ofValue = adjoints.take(value))
        adjoints.add(value.getDefiningOp()->getOperand(0),
                     graph.pin(b.make<DetachOp>(ofValue), found->second), axes.of(ofValue));
      return true;
    }
    if (phase && phase->addTwist(graph, adjoints, value))
      return true;
    Value ofValue = adjoints.of(value);
    if (!ofValue)
      return false;
    if (const Write *write = writesOfRates.lookup(value)) {
      Value rate = value.getDefiningOp()->getOperand(0);
      Value ofRate = adjointOfRate(rate, *write, adjoints.take(value));
      adjoints.add(rate, ofRate, axes.of(ofRate));
      return true;
    }
    if (llvm::is_contained(llvm::make_second_range(reads), value))
      placeReadAdjoint(ofValue);
    const auto *found = llvm::find(rightSides, value);
    if (found == rightSides.end())
      return false;
    propagateSolve(unknowns[found - rightSides.begin()], adjoints.take(value));
    return true;
  }

  void placeReadAdjoint(Value ofRead) {
    requireEarly(ofRead);
    if (graph.hasStage(ofRead)) {
      graph.pinAlone(ofRead, graph.stageOf(ofRead));
      return;
    }
    // Take dY = silu(z) ⊙ dO. If z's gradient is wanted, the first scan reads z and dO anyway. It
    // then stores dY, which saves each later stage from reading both.
    if (graph.hasBf16Buffers() && adjoints.isActive(ofRead) && !isScaledTensor(ofRead, axes) &&
        axes.of(ofRead).features() == AxisSet{row} && isElementwise(ofRead.getDefiningOp()))
      graph.pinAlone(ofRead, readingScan);
  }

  void propagateSolve(const Unknown &unknown, Value ofRightSide) {
    graph.pinForMap(ofRightSide, backwards);
    adjointsOfUpdates[unknown.write] = ofRightSide;
    adjoints.add(unknown.rightSide, ofRightSide, axes.of(unknown.rightSide));
    // A decay's adjoint never reads the diagonal, so for that it need not be cleared.
    chunk::Triangle triangle = decayAdjoints ? chunk::Triangle::Lower : chunk::Triangle::Strict;
    for (auto [block, source] : llvm::zip(unknown.blocks, unknowns)) {
      Value pair = b.make<chunk::PairOp>(triangle, ofRightSide, source.write->update,
                                         axes.name(row), Value());
      adjoints.add(block, b.sub({}, pair), {kTime, kSource});
    }
  }

  Backward &backward;
  Graph &graph;
  Adjoints &adjoints;
  ScaleHoister scales{b, key};
  /// The carries of the states and of their adjoints, and the two scans that hold them.
  SmallVector<Carry *> states, ofStates;
  StageId forwards = 0, backwards = 0;
  /// Only for a decay that has a feature axis.
  std::optional<DecayAdjoints> decayAdjoints;
  /// The scan that computes the outputs' reads, and the parallel stage after it.
  StageId readingScan = 0, readsStage = 0;
  std::optional<Phase> phase;
  /// The stand-ins of `leaveAdjointTo`, and their scans.
  DenseMap<Value, StageId> scansOfAdjoints;
  /// The stand-ins of `separateRate`, and each solved write's dR.
  DenseMap<Value, const Write *> writesOfRates;
  DenseMap<const Write *, Value> adjointsOfUpdates;
  bool isReadingOutputs = false;
  llvm::MapVector<std::tuple<Value, Moment, unsigned>, Value> reads;
  /// As they were before `solve` detached them, and the detached right sides.
  SmallVector<Unknown> unknowns;
  SmallVector<Value> rightSides;
};

LogicalResult Backward::differentiateChunks() {
  std::optional<Sides> sides = isolateMatrix();
  if (!sides)
    return failure();
  ChunkGradients gradients(*this, *sides);
  LogicalResult result = gradients.run();
  ownObstacle = gradients.obstacle;
  return result;
}

} // namespace recurc
