// The steps of a backward pass.
//
// The gradients run from the last token to the first, but need the forward states at each token.
// Those are *replayed*: recomputed from the state that was saved at the span's start. A span of L
// tokens is taken from its end, in runs of n. Each run replays its own n steps, keeps their states
// in registers, and then takes their derivatives in reverse. It gets its first state in one of
// three ways:
//
//   - It replays the span up to there. That costs about L² / 2n more steps, and no memory. Tokens
//     past the last whole run come first, one at a time.
//   - Where states are small, one pass over the span keeps a *waypoint* in registers: the state at
//     the start of each run. That costs L − n more steps. It is done for whole spans, without a
//     loop.
//   - Where they are large, runs are too short for the first way. That pass then stores the
//     waypoints in the block's scratch memory, and each thread reads back what it has stored.
#include "lowering/emit/serial/SerialEmitter.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {

Code::Values SerialEmitter::replay(Value count, const Code::Values &saved, Code::Values carried) {
  // If whole spans have code of their own, this runs at most once for a sequence, and is kept
  // short.
  int tokens = schedule.hasTransposedBuffers ? 1 : schedule.unrolling();
  if (schedule.storesWaypoints())
    storeWaypoints(count, tokens, saved);
  auto run = [&](Value from, Value to, int step) {
    carried = scopedLoop(from, to, step, carried, [&](Value index, ValueRange current) {
      Value row = b.sub(b.sub(b.add(from, to), index), step), aligned = b.bitAnd(row, -tokens);
      Code::Values states = schedule.storesWaypoints()
                                ? loadWaypoint(b.div(aligned, tokens), saved)
                                : replaySteps(b.i32(0), aligned, tokens, saved);
      if (step < tokens)
        states = replaySteps(aligned, row, 1, states);
      return reverseRun(row, step, states, current);
    });
  };
  Value rounded = b.bitAnd(count, -tokens);
  if (tokens > 1)
    run(rounded, count, 1);
  run(b.i32(0), rounded, tokens);
  return carried;
}

/// Calls `access` with each state's part of a waypoint, as a window and a layout of a thread's
/// words.
void SerialEmitter::forEachWaypointPart(Value number, const Code::Values &states,
                                        function_ref<void(size_t, Value, LayoutAttr)> access) {
  int64_t words = 0;
  for (Value state : states)
    words += llvm::alignTo(tile::layoutOf(state).registerCount(), schedule::kVectorWords);
  words *= schedule.threads();
  Value memory = kernel.scratch(words * kF32Bytes * (schedule.group / schedule.unrolling()));
  Value offset = b.mul(b.widen(number), words);
  for (auto [i, state] : llvm::enumerate(states)) {
    auto [layout, run] = wordLayout(state, schedule.threads());
    Value own = b.add(offset, b.widen(b.mul(kernel.threadIndex(), run)));
    access(i, kernel.wordWindow(memory, own, b.i32(tile::kUnbounded)), layout);
    int held = static_cast<int>(llvm::alignTo(layout.registerCount(), schedule::kVectorWords));
    offset = b.add(offset, held * schedule.threads());
  }
}

void SerialEmitter::storeWaypoints(Value count, int tokens, const Code::Values &saved) {
  auto store = [&](Value row, const Code::Values &states) {
    forEachWaypointPart(b.div(row, tokens), states, [&](size_t i, Value window, LayoutAttr layout) {
      tile::WriteOp::create(b, renamed(states[i], layout.getRegisters(), {}), window);
    });
  };
  Value lastRow = b.bitAnd(b.max(b.sub(count, 1), 0), -tokens);
  store(lastRow, scopedLoop(b.i32(0), lastRow, tokens, saved, [&](Value row, ValueRange states) {
          store(row, states);
          return replayRun(row, tokens, states);
        }));
}

/// `saved` only gives the layouts.
Code::Values SerialEmitter::loadWaypoint(Value number, const Code::Values &saved) {
  Code::Values states;
  forEachWaypointPart(number, saved, [&](size_t i, Value window, LayoutAttr layout) {
    Value words = b.make<tile::ReadOp>(layout.tileOf(b.getF32Type()), window);
    states.push_back(b.make<tile::RenameOp>(saved[i].getType(), words));
  });
  // The span's first waypoints may have left L2 since they were stored.
  forEachWaypointPart(b.max(b.sub(number, 1), 0), saved,
                      [&](size_t, Value window, LayoutAttr layout) {
                        tile::PrefetchOp::create(b, window, layout);
                      });
  return states;
}

Code::Values SerialEmitter::replayWholeSpan(const Code::Values &saved, Code::Values carried) {
  int tokens = schedule.unrolling();
  SmallVector<Code::Values> waypoints{saved};
  for (int row = 0; row + tokens < schedule.group; row += tokens)
    waypoints.push_back(replayRun(b.i32(row), tokens, waypoints.back()));
  for (int row = schedule.group - tokens; row >= 0; row -= tokens)
    carried = reverseRun(b.i32(row), tokens, waypoints[row / tokens], carried);
  return carried;
}

/// Replays the run that starts at `row` from `states`, and takes its derivatives in reverse.
Code::Values SerialEmitter::reverseRun(Value row, int tokens, const Code::Values &states,
                                       ValueRange carried) {
  SmallVector<Code::Values> history{states};
  for (int i = 0; i + 1 < tokens; ++i)
    history.push_back(replayStep({row, i, tokens}, history.back()));
  Code::Values moved(carried);
  for (int i = tokens - 1; i >= 0; --i) {
    moved = fullStep({row, i, tokens}, history[i], moved);
    flushStores();
  }
  vectors.clear();
  return moved;
}

/// A loop that takes the replayed states from one row to another, in runs of `tokens`.
Code::Values SerialEmitter::replaySteps(Value from, Value to, int tokens,
                                        const Code::Values &states) {
  return scopedLoop(from, to, tokens, states,
                    [&](Value row, ValueRange current) { return replayRun(row, tokens, current); });
}

Code::Values SerialEmitter::replayRun(Value row, int tokens, Code::Values states) {
  for (int i = 0; i < tokens; ++i)
    states = replayStep({row, i, tokens}, states);
  vectors.clear();
  return states;
}

Code::Values SerialEmitter::replayStep(Token at, ValueRange states) {
  Code::Values next;
  atToken(at, states, [&] {
    for (auto [value, tile] : llvm::zip(scan.getNextStates(), states))
      next.push_back(emit(value, tile::layoutOf(tile)));
  });
  return next;
}

} // namespace recurc::emit
