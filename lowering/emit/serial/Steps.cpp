// The loops over a group's steps.
//
// In a backward pass, the gradients run from the last token to the first, but need the forward
// states at each token. Those are *replayed*: recomputed from the state that was saved at the
// span's start.
#include "lowering/emit/serial/SerialEmitter.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {
namespace {

/// Steps are unrolled, so that the loads and sums of neighbouring tokens overlap. Together they may
/// take this many registers of their largest tile, and there are at most this many of them.
constexpr int64_t kUnrolledRegisters = 32, kMostUnrolled = 8;
/// The most ops in an unrolled loop. A step of hundreds of ops gains nothing from being repeated,
/// and takes long to compile.
constexpr int64_t kUnrolledOps = 2048;

} // namespace

/// How many steps are unrolled. It is a power of two.
int SerialEmitter::unrolling() const {
  int64_t held = std::max<int64_t>(1, schedule.registers) * std::max(work.replayed, 1);
  if (!schedule.isGrouped && work.replayed == 0)
    return 1;
  auto ops = static_cast<int64_t>(ScanOp(scan).getBody()->getOperations().size());
  int64_t tokens = std::min(
      {kUnrolledRegisters / held, kUnrolledOps / ops, kMostUnrolled, int64_t{schedule.group}});
  return static_cast<int>(llvm::bit_floor<uint64_t>(std::max<int64_t>(tokens, 1)));
}

/// Runs the first `count` steps of the group that starts at token `first`: an unrolled loop, and
/// then one for the remainder. With `isReplay`, only the replayed states are updated, and `count`
/// is a multiple of the unrolling.
Code::Values SerialEmitter::advance(Value first, Value count, Code::Values carried, bool isReplay) {
  int tokens = unrolling();
  Value rounded = b.bitAnd(count, -tokens);
  auto run = [&](Value from, Value to, int step) {
    carried = scopedLoop(from, to, step, carried, [&](Value row, ValueRange current) {
      Code::Values moved(current);
      for (int i = 0; i < step; ++i) {
        if (isReplay) {
          moved = replayStep(first, b.add(row, i), moved);
        } else {
          Value at = work.reverse ? b.sub(b.sub(count, row), i + 1) : b.add(row, i);
          moved = fullStep(first, at, /*replayed=*/{}, moved, step);
        }
      }
      flushStores();
      return moved;
    });
  };
  run(b.i32(0), rounded, tokens);
  if (tokens > 1 && !isReplay)
    run(rounded, count, 1);
  return carried;
}

/// Takes a span from its end, n = unrolling() tokens at a time. For each n tokens, it replays the
/// forward states from `saved` up to them, keeps the states of those n in registers, and runs
/// their steps in reverse. A span of L tokens thus costs about L² / 2n replayed steps, and no
/// memory. Tokens past the last multiple of n come first, one at a time.
Code::Values SerialEmitter::replay(Value first, Value count, const Code::Values &saved,
                                   Code::Values carried) {
  int tokens = unrolling();
  auto run = [&](Value from, Value to, int step) {
    carried = scopedLoop(from, to, step, carried, [&](Value index, ValueRange current) {
      Value row = b.sub(b.sub(b.add(from, to), index), step), aligned = b.bitAnd(row, -tokens);
      SmallVector<Code::Values> history{advance(first, aligned, saved, /*isReplay=*/true)};
      if (step < tokens)
        history[0] = scopedLoop(aligned, row, 1, history[0], [&](Value at, ValueRange states) {
          return replayStep(first, at, states);
        });
      for (int i = 1; i < step; ++i)
        history.push_back(replayStep(first, b.add(row, i - 1), history.back()));
      Code::Values moved(current);
      for (int i = step - 1; i >= 0; --i) {
        moved = fullStep(first, b.add(row, i), history[i], moved, step);
        flushStores();
      }
      return moved;
    });
  };
  Value rounded = b.bitAnd(count, -tokens);
  if (tokens > 1)
    run(rounded, count, 1);
  run(b.i32(0), rounded, tokens);
  return carried;
}

void SerialEmitter::atToken(Value first, Value row, ValueRange states, function_ref<void()> body) {
  scoped([&] {
    origins()[kTime] = b.add(first, row);
    tokenRow = row;
    for (auto [state, tile] : llvm::zip(scan.getStates(), states))
      remember(state, tile);
    body();
  });
}

Code::Values SerialEmitter::replayStep(Value first, Value row, ValueRange states) {
  Code::Values next;
  atToken(first, row, states, [&] {
    for (auto [value, tile] : llvm::zip(scan.getNextStates(), states))
      next.push_back(emit(value, tile::layoutOf(tile)));
  });
  return next;
}

/// The step at token `first + row`, with its outputs. It is one of `tokens` steps that are
/// unrolled.
Code::Values SerialEmitter::fullStep(Value first, Value row, ValueRange replayed,
                                     ValueRange carried, int tokens) {
  Code::Values states(replayed), next;
  llvm::append_range(states, carried);
  atToken(first, row, states, [&] {
    // Load every input first. The compiler cannot move a load above the barrier of a sum across
    // warps, so their latencies would otherwise add up.
    for (auto input : kernel.frame.func.getOps<InputOp>())
      if (schedule.peelsFirstToken(kernel.target) && axes.of(input).has(kTime))
        emit(input, layoutFor(axes.of(input)));
    for (size_t i = replayed.size(); i < stateCount; ++i)
      next.push_back(emit(scan.getNextStates()[i], tile::layoutOf(states[i])));
    for (Yielded &yield : yields) {
      if (!yield.isStepwise)
        continue;
      Value tile = emit(yield.value, layoutFor(axes.of(yield.output.getDims())));
      if (yield.isSummed)
        next.push_back(b.addf(carried[next.size()], tile));
      else
        write(yield.output, tile);
    }
    for (Value value : schedule.passedOut)
      passOut(value, tokens);
  });
  return next;
}

} // namespace recurc::emit
