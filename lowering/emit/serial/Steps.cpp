// The loop over a group's steps, and one step.
#include "lowering/emit/serial/SerialEmitter.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {

/// Runs the steps of the group's first `count` tokens. Whole runs are unrolled, and the tokens past
/// the last of them are taken one at a time.
Code::Values SerialEmitter::advance(Value count, Code::Values carried) {
  auto run = [&](Value from, Value to, int tokens) {
    carried = scopedLoop(from, to, tokens, carried, [&](Value index, ValueRange current) {
      Value row = work.reverse ? b.sub(b.sub(b.add(from, to), index), tokens) : index;
      return advanceRun(row, tokens, current);
    });
  };
  int tokens = schedule.unrolling();
  Value rounded = b.bitAnd(count, -tokens);
  if (tokens > 1 && work.reverse)
    run(rounded, count, 1);
  run(b.i32(0), rounded, tokens);
  if (tokens > 1 && !work.reverse)
    run(rounded, count, 1);
  return carried;
}

/// Runs all the steps of a whole group without a loop, so that each address is a constant offset.
Code::Values SerialEmitter::advanceWholeGroup(Code::Values carried) {
  int tokens = schedule.unrolling();
  for (int done = 0; done < schedule.group; done += tokens)
    carried =
        advanceRun(b.i32(work.reverse ? schedule.group - tokens - done : done), tokens, carried);
  return carried;
}

Code::Values SerialEmitter::advanceRun(Value row, int tokens, Code::Values carried) {
  for (int i = 0; i < tokens; ++i)
    carried = fullStep({row, work.reverse ? tokens - 1 - i : i, tokens}, /*replayed=*/{}, carried);
  flushStores();
  vectors.clear();
  return carried;
}

/// Runs `body` at a token. The origin along T must be the group's first token, or null for zero.
void SerialEmitter::atToken(Token at, ValueRange states, function_ref<void()> body) {
  scoped([&] {
    Value row = b.add(at.firstRow, at.offset);
    origins()[kTime] = origins()[kTime] ? b.add(origins()[kTime], row) : row;
    token = at;
    for (auto [state, tile] : llvm::zip(scan.getStates(), states))
      remember(state, tile);
    for (auto [value, tile] : swappedInvariants)
      remember(value, tile);
    body();
  });
}

/// One step, with its outputs.
Code::Values SerialEmitter::fullStep(Token at, ValueRange replayed, ValueRange carried) {
  Code::Values states(replayed), next;
  llvm::append_range(states, carried);
  atToken(at, states, [&] {
    // Load every input first. The compiler cannot move a load above the barrier of a sum across
    // warps, so their latencies would otherwise add up.
    for (auto input : kernel.frame.func.getOps<InputOp>())
      if ((schedule.peelsFirstToken(kernel.target) || schedule.applied) &&
          axes.of(input).has(kTime) && llvm::none_of(input->getUsers(), llvm::IsaPred<ApplyOp>))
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
      passOut(value);
  });
  return next;
}

} // namespace recurc::emit
