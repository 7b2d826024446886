// A convolution's forward kernel, and what the backward kernel shares with it.
#include "lowering/emit/streaming/Stream.h"

#include "lowering/emit/Kernels.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {

StreamEmitter::StreamEmitter(KernelBuilder &kernel, ConvOp conv, StreamSchedule schedule)
    : TileEmitter(kernel), conv(conv), schedule(schedule), time(kernel.nameOf(kTime)),
      taps(axes.axis(conv.getTapAxis())), history(axes.axis(conv.getHistoryAxis())),
      past(kernel.sizeOf(taps) - 1), columns(kernel.sizeOf(history)) {}

void StreamEmitter::run() {
  Frame &frame = kernel.frame;
  Value thread = kernel.threadIndex();
  // The thread's position in its block: `across` the channels, and `along` the tokens.
  Value across = b.rem(thread, kWarpSize), along = b.div(thread, kWarpSize);
  if (schedule.isTimeMajor)
    std::swap(across, along);
  Value strip = kernel.takeBlockIndex(b.ceilDiv(frame.headCount(), schedule.blockChannels()));
  origins()[kHead] =
      b.add(b.mul(strip, schedule.blockChannels()), b.mul(across, schedule.channels));
  Value span = locateSequence();
  Value first = b.add(b.mul(span, schedule.blockTokens()), b.mul(along, schedule.run));

  // The thread that has a sequence's first tokens also writes its final state, even if it is empty.
  // That thread alone reads the initial state, which may lie in the same memory.
  Value isFirst = b.equal(first, 0);
  Value hasWork = b.bitOr(isFirst, b.inRange(first, kernel.sequence.length));
  b.when(b.bitAnd(hasWork, b.less(origins()[kHead], frame.headCount())), [&] {
    Code::Values earlier;
    if (past > 0)
      earlier.push_back(inputsBefore(first, past));
    Value end = b.min(b.add(first, schedule.run), kernel.sequence.length);
    scopedLoop(first, end, schedule.tokens, earlier,
               [&](Value token, ValueRange carried) { return step(token, carried); });
    b.when(isFirst, [&] { writeFinalOutputs(); });
  });
}

Value StreamEmitter::locateSequence() {
  Frame &frame = kernel.frame;
  int tokens = schedule.blockTokens();
  frame.kernel.grid = {{frame.func.getHeadAxis().str(), schedule.blockChannels()},
                       {kSpanCount, tokens}};
  kernel.sequence = frame.sequenceOfSpan(kernel.lastBlockIndex(), tokens);
  return b.sub(kernel.lastBlockIndex(), frame.firstSpan(kernel.sequence.index, tokens));
}

Value StreamEmitter::inputsBefore(Value end, int count) {
  tokens = count;
  LayoutAttr layout = layoutFor({kTime, kHead});
  Value first = b.sub(end, count), inputs;
  scoped([&] {
    origins()[kTime] = first;
    origins()[history] = b.add(first, columns);
    llvm::SaveAndRestore shifted(isShifted, true);
    inputs = emit(conv.getInput(), layout);
    if (kernel.inside.has(kTime))
      return;
    Value state = b.make<tile::RenameOp>(layout.tileOf(b.getF32Type()),
                                         emit(conv.getState(), layoutFor({history, kHead})));
    Value index = indexAlong(kTime, layout);
    Value isInput = b.atLeast(index, splat(b.sub(b.i32(0), first), layout));
    inputs = b.select(isInput, inputs, state);
  });
  return inputs;
}

Value StreamEmitter::slice(ValueRange parts, int start, LayoutAttr layout) {
  return b.make<tile::SpliceOp>(layout.tileOf(b.getF32Type()), parts, time.getValue(), start);
}

Value StreamEmitter::weighted(ValueRange parts, LayoutAttr layout, bool isFlipped) {
  Value weights = emit(conv.getWeight(), layoutFor({taps, kHead})), sum;
  for (int tap = 0; tap <= past; ++tap) {
    Value weight = b.make<tile::SpliceOp>(layout.without(time).tileOf(b.getF32Type()), weights,
                                          axes.name(taps), isFlipped ? past - tap : tap);
    Value inputs = slice(parts, tap, layout), term = b.mulf(broadcast(weight, layout), inputs);
    sum = sum ? b.addf(sum, term) : term;
  }
  return sum;
}

Code::Values StreamEmitter::convolve(Value token, int count, ValueRange earlier) {
  origins()[kTime] = token;
  tokens = count;
  Code::Values parts(earlier);
  parts.push_back(emit(conv.getInput(), layoutFor({kTime, kHead})));
  remember(conv.getOutput(), weighted(parts, layoutFor({kTime, kHead}), /*isFlipped=*/false));
  return parts;
}

Code::Values StreamEmitter::step(Value token, ValueRange earlier) {
  Code::Values parts = convolve(token, schedule.tokens, earlier);
  writeOutputs(/*ofTokens=*/true);
  if (earlier.empty())
    return {};
  return {slice(parts, schedule.tokens, tile::layoutOf(earlier[0]))};
}

void StreamEmitter::writeFinalOutputs() {
  if (columns > 0) {
    Value last = inputsBefore(kernel.sequence.length, columns);
    remember(conv.getFinalState(),
             b.make<tile::RenameOp>(layoutFor({history, kHead}).tileOf(b.getF32Type()), last));
  } else {
    remember(conv.getFinalState(), splat(0, layoutFor({history, kHead})));
  }
  writeOutputs(/*ofTokens=*/false);
}

void StreamEmitter::writeOutputs(bool ofTokens) {
  for (auto output : kernel.frame.func.getOps<OutputOp>())
    if (AxisSet has = axes.of(output.getDims());
        has.has(kTime) == ofTokens && (ofTokens || !axes.of(output.getValue()).has(kTime)))
      write(output, emit(output.getValue(), layoutFor(has)));
}

Value StreamEmitter::produce(Value value, LayoutAttr layout) {
  // A value without T is hoisted out of the loop, and tiles at the edges use it too. So it must be
  // masked even if the tile that first needs it is in bounds.
  llvm::SaveAndRestore inside(kernel.inside, axes.of(value).has(kTime) ? kernel.inside : AxisSet());
  auto input = value.getDefiningOp<InputOp>();
  if (!input || !isShifted || !(axes.of(value).has(kTime) || axes.of(value).has(history)))
    return TileEmitter::produce(value, layout);
  Value window = kernel.window(BoundTensor(input), origins(), /*isAligned=*/false);
  return b.make<tile::ReadOp>(layout.tileOf(b.getF32Type()), window);
}

LayoutAttr StreamEmitter::layoutFor(AxisSet has) {
  SmallVector<tile::Digit> registers{{kernel.nameOf(kHead), schedule.channels, 1},
                                     {time, tokens, 1}};
  for (Axis axis : axes.allFeatures().list())
    registers.push_back(
        {kernel.nameOf(axis), isShifted && axis == history ? tokens : kernel.sizeOf(axis), 1});
  return project(LayoutAttr::of(b.getContext(), registers, {}), has);
}
size_t StreamEmitter::scopeFor(Value value) {
  return axes.of(value).has(kTime) || (isShifted && axes.of(value).has(history)) ? scopes.size() - 1
                                                                                 : 0;
}
bool StreamEmitter::isPadded(Axis axis) {
  return axis == kTime ? !kernel.inside.has(kTime) : kernel.sizeOf(axis) == 0;
}

LogicalResult emitStreaming(plan::VariantOp variant, plan::StreamingAttr attribute,
                            const Target &target) {
  auto conv = cast<ConvOp>(findRecurrence(variant.getFunction()));
  KernelBuilder kernel(variant, kernelName(variant, "streaming"), kStreamThreads, target);
  if (kernel.frame.work.parallel)
    emitStreamBackward(kernel, conv, StreamSchedule::of(attribute));
  else
    StreamEmitter(kernel, conv, StreamSchedule::of(attribute)).run();
  return kernel.finish();
}

} // namespace recurc::emit
