// The groups of tokens: the phases before and after their steps, and the copies that read ahead.
#include "dialect/contract/Interface.h"
#include "lowering/emit/serial/SerialEmitter.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {
namespace {

/// With more inputs than this, only those that the steps need are prefetched.
constexpr size_t kMostPrefetched = 6;

} // namespace

/// The loop over a sequence's groups.
///
/// Where states are small, a group's masks and the bounds of its loops are a large part of its
/// instructions. The whole groups then get a loop without them, and a shorter last group gets code
/// of its own.
Code::Values SerialEmitter::runGroups(Code::Values carried) {
  Value zero = b.i32(0), groups = b.ceilDiv(kernel.sequence.length, schedule.group);
  bool isSplit = schedule.hasTransposedBuffers;
  Value looped = isSplit ? b.div(kernel.sequence.length, schedule.group) : groups;
  auto iterate = [&](Value iteration, ValueRange current) {
    return runIteration(iteration, looped, isSplit, current);
  };
  if (work.parallel)
    return scopedLoop(zero, looped, 1, carried, iterate);
  // A loop of one iteration or none, since a branch cannot yield tiles.
  auto runShortGroup = [&] {
    carried = scopedLoop(looped, groups, 1, carried, [&](Value index, ValueRange current) {
      // An address that the main loop shared with this code would be live across its divergent
      // branches, and so could not stay in uniform registers.
      llvm::SaveAndRestore batch(kernel.sequence.batch);
      Value first = b.mul(index, schedule.group);
      kernel.sequence.batch = plusHiddenZero(kernel.sequence.batch, first);
      origins()[kHead] = plusHiddenZero(origins()[kHead], first);
      Code::Values next;
      atGroup(index, /*isWhole=*/false, [&] { next = runGroup(current); });
      return next;
    });
  };
  if (isSplit && work.reverse)
    runShortGroup();
  carried = loopOverTokens(looped, schedule.group, carried, iterate);
  if (isSplit && !work.reverse)
    runShortGroup();
  return carried;
}

/// One iteration of a loop over `groups` groups, which may all be known to be whole.
Code::Values SerialEmitter::runIteration(Value iteration, Value groups, bool areWhole,
                                         ValueRange current) {
  auto groupOf = [&](Value number) {
    return work.reverse ? b.sub(b.sub(groups, 1), number) : number;
  };
  Code::Values next;
  if (schedule.isGrouped && kernel.target.has(kAsyncCopy) &&
      (!work.parallel || work.span > schedule.group))
    readAheadIteration = iteration;
  atGroup(groupOf(iteration), areWhole, [&] { next = runGroup(current); });
  readAheadIteration = {};
  OpBuilder::InsertionGuard guard(b);
  auto windowsFor = [&](Value later) {
    Code::Values windows;
    atGroup(groupOf(later), areWhole, [&] { windows = ahead.windowsAt(origins()); });
    return windows;
  };
  auto request = [&](Value later) {
    // LLVM does not move a division, such as that of a head's number by its group's size, out of a
    // branch. Where a group has few other instructions, the windows therefore stand before it.
    Code::Values windows = areWhole ? windowsFor(later) : Code::Values();
    b.when(b.less(later, groups),
           [&] { ahead.request(areWhole ? windows : windowsFor(later), later); });
  };
  ahead.insertRequests(iteration, request);
  if (schedule.isGrouped && (work.parallel || schedule.isTimeMajor)) {
    b.setInsertionPointToStart(iteration.getParentBlock());
    atGroup(groupOf(b.add(iteration, 1)), /*isWhole=*/false, [&] { prefetch(); });
  }
  return next;
}

/// Runs `body` at the group of tokens with this index. If it `isWhole`, tokens need no masks.
void SerialEmitter::atGroup(Value index, bool isWhole, function_ref<void()> body) {
  Value first = b.mul(index, schedule.group);
  Value outer = std::exchange(origins()[kTime], first);
  llvm::SaveAndRestore inside(kernel.inside,
                              isWhole ? kernel.inside | AxisSet{kTime} : kernel.inside);
  llvm::SaveAndRestore span(kernel.sequence.span);
  if (work.span != 0 && !work.parallel)
    kernel.sequence.span = b.add(kernel.sequence.span, b.div(index, work.span / schedule.group));
  body();
  origins()[kTime] = outer;
}

Code::Values SerialEmitter::runGroup(ValueRange current) {
  Value first = origins()[kTime];
  Value count = b.min(b.sub(kernel.sequence.length, first), schedule.group);
  // A span's edge lies before its first token, which a reverse loop takes last.
  auto saveAtEdge = [&](ValueRange states) {
    for (auto output : kernel.frame.func.getOps<OutputOp>())
      if (isSavedAtEdges(output))
        b.when(b.equal(b.rem(first, work.span), 0),
               [&] { write(output, states[cast<OpResult>(output.getValue()).getResultNumber()]); });
  };
  if (!work.reverse)
    saveAtEdge(current);
  Code::Values saved;
  for (int i = 0; i < work.replayed; ++i)
    saved.push_back(broadcast(readAhead(scan.getInits()[i], layoutFor(axes.of(scan.getInits()[i]))),
                              layoutFor(axes.of(scan.getStates()[i]))));

  inGroupLayout(first, [&] {
    Code::Values tiles;
    for (Value value : schedule.passedIn)
      tiles.push_back(emit(value, groupLayout(axes.of(value))));
    for (auto [value, tile] : llvm::zip(schedule.passedIn, tiles))
      store(tile, placeOfGroup(value, 0));
  });
  auto groupSums = static_cast<size_t>(
      llvm::count_if(yields, [](Yielded &x) { return x.isSummed && !x.isStepwise; }));
  Code::Values next(current.drop_back(groupSums));
  for (Value &state : saved)
    state = swapPairs(state);
  if (kernel.inside.has(kTime)) {
    next = work.replayed != 0 ? replayWholeSpan(saved, next) : advanceWholeGroup(next);
  } else if (!schedule.stepwise.empty() || !schedule.passedIn.empty() || !schedule.isGrouped ||
             !next.empty()) {
    // If a step's layout fits in one warp, the other warps would only repeat its work. They run
    // no steps, and help only with the group's phases.
    if (schedule.isGrouped && kernel.target.hasWholeWarps() &&
        llvm::none_of(stepLayout.getThreads().drop_front(tile::kLaneBits),
                      [](tile::Digit x) { return x.axis; }))
      count = b.select(b.less(kernel.threadIndex(), kWarpSize), count, b.i32(0));
    next = work.replayed != 0 ? replay(count, saved, next) : advance(count, next);
  }
  if (work.reverse)
    saveAtEdge(next);
  inGroupLayout(count, [&] { finishGroup(current.take_back(groupSums), next); });
  return next;
}

/// A tile that is read once for each group. It comes from ReadAhead if it can.
Value SerialEmitter::readAhead(Value value, LayoutAttr layout) {
  Value tile = readAheadIteration && value.getDefiningOp<InputOp>()
                   ? ahead.receive(value, layout, origins(), readAheadIteration)
                   : Value();
  return tile ? tile : TileEmitter::produce(value, layout);
}

/// Prefetches into the cache those of the group's inputs that ReadAhead does not copy.
void SerialEmitter::prefetch() {
  llvm::SetVector<Value> needed = schedule.passedIn;
  auto inputs = llvm::filter_to_vector(kernel.frame.func.getOps<InputOp>(), [&](InputOp x) {
    return axes.of(x).has(kTime) && (axes.of(x) & axes.tiled()).size() <= 1 && !ahead.covers(x);
  });
  if (inputs.size() <= kMostPrefetched)
    needed.insert_range(inputs);
  for (size_t i = 0; i < needed.size(); ++i) {
    Operation *op = needed[i].getDefiningOp();
    needed.insert_range(op->getOperands());
    if (AxisSet has = axes.of(needed[i]);
        isa<InputOp>(op) && has.has(kTime) && !ahead.covers(needed[i]))
      tile::PrefetchOp::create(b, kernel.window(BoundTensor(op), origins()), groupLayout(has));
  }
}

/// Runs `body` in a group's layout, in a scope of its own so that its tiles are not kept in
/// registers during the steps.
///
/// A replay has no registers to spare even for the addresses that `body` computes, which LLVM
/// would hoist out of the loop and ptxas would spill. To prevent that, the head's index is made
/// to vary with `nonNegative`.
void SerialEmitter::inGroupLayout(Value nonNegative, function_ref<void()> body) {
  llvm::SaveAndRestore phase(isInGroup, true);
  scoped([&] {
    if (work.replayed != 0)
      origins()[kHead] = plusHiddenZero(origins()[kHead], nonNegative);
    body();
  });
}

/// Computes and writes the outputs that follow the steps, and appends the updated `sums` to
/// `next`.
void SerialEmitter::finishGroup(ValueRange sums, Code::Values &next) {
  llvm::SaveAndRestore phase(isAfterSteps, true);
  SmallVector<std::pair<OutputOp, Value>> written;
  for (Yielded &yield : yields) {
    if (yield.isStepwise)
      continue;
    AxisSet has = axes.of(yield.output.getDims()) | AxisSet{kTime};
    // An output that comes straight from a buffer can be loaded in any layout, so it takes the
    // one that coalesces its own stores.
    bool isByRows = !yield.isSummed && schedule.passedOut.contains(yield.value) &&
                    BoundTensor(yield.output).binding.getUnitAxis() != kTimeAxis &&
                    (schedule.isTimeMajor || !schedule.isTransposed(yield.value));
    Value tile =
        emit(yield.value, isByRows ? project(schedule.rowLayout(has), has) : groupLayout(has));
    if (!yield.isSummed) {
      written.emplace_back(yield.output, tile);
      continue;
    }
    next.push_back(addOwnTokens(sums.front(), fillPadding(tile, kTime, 0)));
    sums = sums.drop_front();
  }
  for (auto [output, tile] : written)
    write(output, tile);
}

LayoutAttr SerialEmitter::groupLayout(AxisSet has) {
  return project(schedule.groupLayout(has), has);
}

} // namespace recurc::emit
