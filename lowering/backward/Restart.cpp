#include "lowering/backward/Restart.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {

Restart::Restart(Graph &graph, Sides sides)
    : graph(graph), b(graph.b), sides(sides),
      readersStage(graph.addParallelStage("the readers that have a NaN", Access::Closed)),
      scanStage(graph.addStage({.reverse = true, .span = graph.span},
                               "the decay's gradient after a NaN", Access::Closed)),
      sumStage(graph.addParallelStage("that gradient's sum over the keys", Access::Closed)) {}

Value Restart::exceeds(Value x, double bound) {
  return b.compare(arith::CmpFPredicate::OGT, x, b.number(bound));
}

Value Restart::countInReaders(ArrayRef<Outer> reads) {
  Value count;
  for (const Outer &read : reads)
    count = b.add(count, b.make<arith::UIToFPOp>(b.isNotFinite(read.alongKeys)));
  return !count || hasDecayForEachKey ? count : b.contract(count, {}, sides.key);
}

Value Restart::countInAdjoints(ArrayRef<Outer> reads) {
  Value count;
  for (const Outer &read : reads)
    count = b.add(count, b.make<arith::UIToFPOp>(b.isNotFinite(read.alongRows)));
  return count ? b.contract(count, {}, sides.row) : count;
}

Value Restart::addUnspoiled(Value adjoint, ArrayRef<Outer> reads, Value count) {
  for (const Outer &read : reads) {
    Value term = b.mul(read.alongKeys, read.alongRows);
    adjoint = b.add(adjoint, b.make<arith::SelectOp>(exceeds(count, 0), b.number(0), term));
  }
  return adjoint;
}

void Restart::pinAfter(Operation *last, StageId stage) {
  for (Operation *op = last->getNextNode(); op != nullptr; op = op->getNextNode())
    if (!isa<ConstantOp>(op))
      graph.pin(op->getResult(0), stage);
}

void Restart::find(const Step &step, Value atSpanStart) {
  AxisSet decayAxes = graph.axes.of(step.decay).features();
  hasDecayForEachKey = decayAxes.has(sides.key);
  Block *ops = graph.func.getBody();

  Operation *last = &ops->back();
  Value inLateReaders = countInReaders(step.lateReads);
  Value inEarlyReaders = countInReaders(step.earlyReads);
  pinAfter(last, hasDecayForEachKey ? scanStage : readersStage);

  // The scan carries Λ′, the sum over the spoiled tokens' writes, and how many entries that are not
  // finite it has met in reads. A token is spoiled once that count is positive.
  last = &ops->back();
  Carry &adjoint = graph.addCarry(scanStage, {sides.key, sides.row});
  Carry &written = graph.addCarry(scanStage, {sides.key});
  Carry &count = graph.addCarry(scanStage, decayAxes);
  adjoint.init = step.ofFinalState;
  written.init = count.init = b.number(0);
  Value atDecay = b.add(count.current, b.add(inLateReaders, countInAdjoints(step.lateReads)));
  count.next = b.add(atDecay, b.add(inEarlyReaders, countInAdjoints(step.earlyReads)));

  Value decayed = b.mul(step.decay, addUnspoiled(adjoint.current, step.lateReads, atDecay));
  adjoint.next = addUnspoiled(decayed, step.earlyReads, count.next);
  written.next = written.current;
  for (const Outer &write : step.writes) {
    Value term = b.mul(write.alongKeys, b.contract(write.alongRows, adjoint.current, sides.row));
    written.next =
        b.add(written.next, b.make<arith::SelectOp>(exceeds(atDecay, 0), term, b.number(0)));
  }
  restart = b.add(written.final, b.contract(step.initialState, adjoint.final, sides.row));
  // At a span's edge, this is the count of spoiled halves from that span's first token on.
  Carry &halves = graph.addCarry(scanStage, decayAxes);
  halves.init = b.number(0);
  auto oneIfPositive = [&](Value x) { return b.make<arith::MinimumFOp>(x, b.number(1)); };
  halves.next = b.add(halves.current, b.add(oneIfPositive(atDecay), oneIfPositive(count.next)));
  pinAfter(last, scanStage);
  if (!hasDecayForEachKey)
    restart = graph.pin(b.contract(restart, {}, sides.key), sumStage);

  // A sequence without a NaN skips the three stages, which leaves their buffers unwritten. None of
  // its halves is spoiled. Each token then takes its two halves off the count.
  Value hasRun = graph.runOnlyIfNotFinite(atSpanStart, {readersStage, scanStage, sumStage});
  Carry &left = graph.addCarry(graph.tail, decayAxes);
  left.init = b.make<arith::SelectOp>(hasRun, halves.edge, b.number(0));
  left.next = b.sub(left.current, b.number(2));
  halvesLeft = left.current;
}

Value Restart::gradient(Value sum) {
  sum = b.make<arith::SelectOp>(exceeds(halvesLeft, 0), restart, sum);
  // `rec` has no literal for a NaN.
  Value zero = b.number(0), nan = b.div(zero, zero);
  return b.make<arith::SelectOp>(exceeds(halvesLeft, 1), nan, sum);
}

Value Restart::next(Value sum) {
  return b.make<arith::SelectOp>(exceeds(halvesLeft, 1), restart, sum);
}

} // namespace recurc
