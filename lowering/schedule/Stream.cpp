// A convolution as a stream. Each thread owns a few channels for a run of tokens, reads and writes
// vectors along whichever axis is contiguous, and carries the last W − 1 inputs in registers.
#include "lowering/Backends.h"
#include "lowering/Types.h"
#include "lowering/schedule/TileEmitter.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::schedule {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / kWarpSize;
constexpr int kVectorBytes = 16, kMostChannels = 4, kWeightRegisters = 32, kMostTaps = 512;

struct StreamShape {
  /// Whether a warp's lanes lie along time. Its block's warps lie along the other axis.
  bool isTimeMajor = false;
  /// A thread's channels, the tokens that it reads at once, and all its tokens.
  int channels = 1, tokens = 8, run = 16;

  [[nodiscard]] int blockChannels() const { return channels * (isTimeMajor ? kWarps : kWarpSize); }
  [[nodiscard]] int blockTokens() const { return run * (isTimeMajor ? kWarpSize : kWarps); }
};

StreamShape chooseShape(FuncOp func, int taps) {
  AxisAnalysis axes(func);
  StreamShape shape;
  int narrowest = kVectorBytes;
  bool isGrouped = false;
  for (auto input : func.getOps<InputOp>()) {
    BoundTensor tensor(input);
    isGrouped |= !tensor.group.empty();
    if (axes.of(tensor.dims).has(kTime)) {
      shape.isTimeMajor |= tensor.binding.getUnitAxis() == axes.name(kTime);
      narrowest = std::min(narrowest, bytesOf(tensor.binding.getDtype()));
    }
  }
  if (shape.isTimeMajor) {
    shape.tokens = shape.run = 2 * kVectorBytes / narrowest;
  } else if (!isGrouped) {
    shape.channels = kMostChannels;
    while (shape.channels > 1 && shape.channels * taps > kWeightRegisters)
      shape.channels /= 2;
  }
  // Only a sequence's first thread may read the state, since it may overwrite it too.
  shape.run = static_cast<int>(llvm::alignTo(std::max(shape.run, taps), shape.tokens));
  return shape;
}

class StreamEmitter : public TileEmitter {
public:
  StreamEmitter(KernelBuilder &kernel, ConvOp conv, StreamShape shape)
      : TileEmitter(kernel), conv(conv), shape(shape), time(kernel.nameOf(kTime)),
        taps(axes.axis(conv.getTapAxis())), history(axes.axis(conv.getHistoryAxis())),
        past(kernel.sizeOf(taps) - 1), columns(kernel.sizeOf(history)) {}

  void run() {
    Frame &frame = kernel.frame;
    Value thread = kernel.threadIndex();
    Value across = b.rem(thread, kWarpSize), along = b.div(thread, kWarpSize);
    if (shape.isTimeMajor)
      std::swap(across, along);
    Value strip = kernel.takeBlockIndex(b.ceilDiv(frame.headCount(), shape.blockChannels()));
    origins()[kHead] = b.add(b.mul(strip, shape.blockChannels()), b.mul(across, shape.channels));
    Value span = locateSequence();
    Value first = b.add(b.mul(span, shape.blockTokens()), b.mul(along, shape.run));

    Value isFirst = b.equal(first, 0);
    Value hasWork = b.bitOr(isFirst, b.inRange(first, kernel.sequence.length));
    b.when(b.bitAnd(hasWork, b.less(origins()[kHead], frame.headCount())), [&] {
      Code::Values earlier;
      if (past > 0)
        earlier.push_back(inputsBefore(first, past));
      Value end = b.min(b.add(first, shape.run), kernel.sequence.length);
      scopedLoop(first, end, shape.tokens, earlier,
                 [&](Value token, ValueRange carried) { return step(token, carried); });
      b.when(isFirst, [&] { writeFinalOutputs(); });
    });
  }

private:
  /// Returns which span of `blockTokens` in its sequence the block has.
  Value locateSequence() {
    Frame &frame = kernel.frame;
    int tokens = shape.blockTokens();
    frame.kernel.grid = {{frame.func.getHeadAxis().str(), shape.blockChannels()}, {"T", tokens}};
    if (!frame.func.getPacked()) {
      frame.kernel.grid.push_back({kSequenceCount});
      Value span = kernel.takeBlockIndex(b.ceilDiv(b.max(frame.size("T"), 1), tokens));
      kernel.sequence = frame.sequence(kernel.lastBlockIndex());
      return span;
    }
    // Sequence s owns the blocks from s + ⌊start / tokens⌋, which is enough of them and at least
    // one.
    frame.kernel.grid.back().plus = kSequenceCount;
    Value block = kernel.lastBlockIndex(), count = frame.size(kSequenceCount);
    auto firstBlock = [&](Value s) { return b.add(s, b.div(frame.sequenceStart(s), tokens)); };
    Value skipped = b.make<LLVM::CountLeadingZerosOp>(b.getI32Type(), count, false);
    Value index = b.loop(skipped, 32, 1, b.i32(0), [&](Value bit, ValueRange found) {
      Value tried =
          b.min(b.add(found[0], b.shiftLeft(b.i32(1), b.sub(b.i32(31), bit))), b.sub(count, 1));
      return Code::Values{b.select(b.atLeast(block, firstBlock(tried)), tried, found[0])};
    })[0];
    kernel.sequence = frame.sequence(index);
    return b.sub(block, firstBlock(index));
  }

  /// The `count` inputs before token `end`. Those before the sequence's start are the state's.
  Value inputsBefore(Value end, int count) {
    tokens = count;
    LayoutAttr layout = layoutFor({kTime, kHead});
    Value first = b.sub(end, count), inputs;
    scoped([&] {
      origins()[kTime] = first;
      origins()[history] = b.add(first, columns);
      isShifted = true;
      Value state = b.make<tile::RenameOp>(layout.tileOf(b.getF32Type()),
                                           emit(conv.getState(), layoutFor({history, kHead})));
      Value index = indexAlong(kTime, layout);
      Value isInput = b.atLeast(index, splat(b.sub(b.i32(0), first), layout));
      inputs = b.select(isInput, emit(conv.getInput(), layout), state);
      isShifted = false;
    });
    return inputs;
  }

  Code::Values step(Value token, ValueRange earlier) {
    origins()[kTime] = token;
    tokens = shape.tokens;
    LayoutAttr layout = layoutFor({kTime, kHead}), channels = layout.without(time);
    Code::Values parts(earlier);
    parts.push_back(emit(conv.getInput(), layout));
    Value weights = emit(conv.getWeight(), layoutFor({taps, kHead})), sum;
    for (int tap = 0; tap <= past; ++tap) {
      Value weight =
          b.make<tile::SpliceOp>(channels.tileOf(b.getF32Type()), weights, axes.name(taps), tap);
      Value inputs = b.make<tile::SpliceOp>(parts.back().getType(), parts, time.getValue(), tap);
      Value term = b.mulf(broadcast(weight, layout), inputs);
      sum = sum ? b.addf(sum, term) : term;
    }
    remember(conv.getOutput(), sum);
    writeOutputs(true);
    if (earlier.empty())
      return {};
    return {b.make<tile::SpliceOp>(earlier[0].getType(), parts, time.getValue(), shape.tokens)};
  }

  void writeFinalOutputs() {
    if (columns > 0) {
      Value last = inputsBefore(kernel.sequence.length, columns);
      remember(conv.getFinalState(),
               b.make<tile::RenameOp>(layoutFor({history, kHead}).tileOf(b.getF32Type()), last));
    } else {
      remember(conv.getFinalState(), splat(0, layoutFor({history, kHead})));
    }
    writeOutputs(false);
  }

  void writeOutputs(bool ofTokens) {
    for (auto output : kernel.frame.func.getOps<OutputOp>())
      if (AxisSet has = axes.of(output.getDims()); has.has(kTime) == ofTokens)
        write(output, emit(output.getValue(), layoutFor(has)));
  }

  Value produce(Value value, LayoutAttr layout) override {
    auto input = value.getDefiningOp<InputOp>();
    if (!input || !isShifted)
      return TileEmitter::produce(value, layout);
    Value window = kernel.window(BoundTensor(input), origins(), /*isAligned=*/false);
    return b.make<tile::ReadOp>(layout.tileOf(b.getF32Type()), window);
  }

  LayoutAttr layoutFor(AxisSet has) override {
    SmallVector<tile::Digit> registers{{kernel.nameOf(kHead), shape.channels, 1},
                                       {time, tokens, 1}};
    for (Axis axis : axes.allFeatures().list())
      registers.push_back(
          {kernel.nameOf(axis), isShifted && axis == history ? tokens : kernel.sizeOf(axis), 1});
    return project(LayoutAttr::of(b.getContext(), registers, {}), has);
  }
  size_t scopeFor(Value value) override { return isShifted || axes.of(value).has(kTime) ? 1 : 0; }
  bool isPadded(Axis axis) override { return kernel.sizeOf(axis) == 0; }

  ConvOp conv;
  StreamShape shape;
  StringAttr time;
  Axis taps, history;
  int past, columns;
  /// The extent of the tiles now being made.
  int tokens = 1;
  /// Whether they lie before some token, and so are not aligned.
  bool isShifted = false;
};

} // namespace
} // namespace recurc::schedule

LogicalResult recurc::scheduleStream(FuncOp func, const Target &target, Plan &plan) {
  using namespace schedule;
  auto conv = cast<ConvOp>(findRecurrence(func));
  AxisAnalysis axes(func);
  auto taps = static_cast<int>(axes.size(axes.axis(conv.getTapAxis())));
  if (taps > kMostTaps)
    return emitError(conv.getLoc(), "on a GPU, a convolution has at most ")
           << kMostTaps << " taps, since they stay in registers; use the CPU";
  StreamShape shape = chooseShape(func, taps);
  KernelBuilder kernel(func, createKernelModule(func), "recurc_streaming", kThreads);
  StreamEmitter(kernel, conv, shape).run();
  plan.variants = {{.kernels = {kernel.finish()},
                    .blocksPerProcessor = taps <= 4 ? 4 : 1,
                    .notes = {"each thread streams " + std::to_string(shape.run) + " tokens of " +
                              std::to_string(shape.channels) + " channels, with vectors along " +
                              axes.name(shape.isTimeMajor ? kTime : kHead).str()}}};
  func.erase();
  return success();
}
