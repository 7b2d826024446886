// A convolution as a stream. Each thread owns a few channels for a run of tokens, reads and writes
// vectors along whichever axis is contiguous, and carries the last W − 1 inputs in registers.
#include "lowering/emit/Kernels.h"
#include "lowering/emit/TileEmitter.h"
#include "lowering/schedule/StreamSchedule.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {
namespace {

using schedule::kStreamThreads;
using schedule::kTokensAtEdge;
using schedule::StreamSchedule;

class StreamEmitter : public TileEmitter {
public:
  StreamEmitter(KernelBuilder &kernel, ConvOp conv, StreamSchedule schedule)
      : TileEmitter(kernel), conv(conv), schedule(schedule), time(kernel.nameOf(kTime)),
        taps(axes.axis(conv.getTapAxis())), history(axes.axis(conv.getHistoryAxis())),
        past(kernel.sizeOf(taps) - 1), columns(kernel.sizeOf(history)) {}

  void run() {
    Frame &frame = kernel.frame;
    Value thread = kernel.threadIndex();
    Value across = b.rem(thread, kWarpSize), along = b.div(thread, kWarpSize);
    if (schedule.isTimeMajor)
      std::swap(across, along);
    Value strip = kernel.takeBlockIndex(b.ceilDiv(frame.headCount(), schedule.blockChannels()));
    origins()[kHead] =
        b.add(b.mul(strip, schedule.blockChannels()), b.mul(across, schedule.channels));
    Value span = locateSequence();
    Value first = b.add(b.mul(span, schedule.blockTokens()), b.mul(along, schedule.run));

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

protected:
  /// Returns which span of `blockTokens` in its sequence the block has.
  Value locateSequence() {
    Frame &frame = kernel.frame;
    int tokens = schedule.blockTokens();
    frame.kernel.grid = {{frame.func.getHeadAxis().str(), schedule.blockChannels()},
                         {kSpanCount, tokens}};
    kernel.sequence = frame.sequenceOfSpan(kernel.lastBlockIndex(), tokens);
    return b.sub(kernel.lastBlockIndex(), frame.firstSpan(kernel.sequence.index, tokens));
  }

  /// The `count` inputs before token `end`. Those before the sequence's start are the state's.
  Value inputsBefore(Value end, int count) {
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

  Value slice(ValueRange parts, int start, LayoutAttr layout) {
    return b.make<tile::SpliceOp>(layout.tileOf(b.getF32Type()), parts, time.getValue(), start);
  }

  /// Σ_j weight[j] · (the parts, joined, from token j on). With `isFlipped`, the last tap comes
  /// first.
  Value weighted(ValueRange parts, LayoutAttr layout, bool isFlipped) {
    Value weights = emit(conv.getWeight(), layoutFor({taps, kHead})), sum;
    for (int tap = 0; tap <= past; ++tap) {
      Value weight = b.make<tile::SpliceOp>(layout.without(time).tileOf(b.getF32Type()), weights,
                                            axes.name(taps), isFlipped ? past - tap : tap);
      Value inputs = slice(parts, tap, layout), term = b.mulf(broadcast(weight, layout), inputs);
      sum = sum ? b.addf(sum, term) : term;
    }
    return sum;
  }

  /// Computes the convolution at `count` tokens, and returns the inputs that it took.
  Code::Values convolve(Value token, int count, ValueRange earlier) {
    origins()[kTime] = token;
    tokens = count;
    Code::Values parts(earlier);
    parts.push_back(emit(conv.getInput(), layoutFor({kTime, kHead})));
    remember(conv.getOutput(), weighted(parts, layoutFor({kTime, kHead}), false));
    return parts;
  }

  Code::Values step(Value token, ValueRange earlier) {
    Code::Values parts = convolve(token, schedule.tokens, earlier);
    writeOutputs(true);
    if (earlier.empty())
      return {};
    return {slice(parts, schedule.tokens, tile::layoutOf(earlier[0]))};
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
      if (AxisSet has = axes.of(output.getDims());
          has.has(kTime) == ofTokens && (ofTokens || !axes.of(output.getValue()).has(kTime)))
        write(output, emit(output.getValue(), layoutFor(has)));
  }

  Value produce(Value value, LayoutAttr layout) override {
    // What lacks T is computed before the loop, for the edges too.
    llvm::SaveAndRestore inside(kernel.inside,
                                axes.of(value).has(kTime) ? kernel.inside : AxisSet());
    auto input = value.getDefiningOp<InputOp>();
    if (!input || !isShifted || !(axes.of(value).has(kTime) || axes.of(value).has(history)))
      return TileEmitter::produce(value, layout);
    Value window = kernel.window(BoundTensor(input), origins(), /*isAligned=*/false);
    return b.make<tile::ReadOp>(layout.tileOf(b.getF32Type()), window);
  }

  LayoutAttr layoutFor(AxisSet has) override {
    SmallVector<tile::Digit> registers{{kernel.nameOf(kHead), schedule.channels, 1},
                                       {time, tokens, 1}};
    for (Axis axis : axes.allFeatures().list())
      registers.push_back(
          {kernel.nameOf(axis), isShifted && axis == history ? tokens : kernel.sizeOf(axis), 1});
    return project(LayoutAttr::of(b.getContext(), registers, {}), has);
  }
  size_t scopeFor(Value value) override {
    return axes.of(value).has(kTime) || (isShifted && axes.of(value).has(history))
               ? scopes.size() - 1
               : 0;
  }
  bool isPadded(Axis axis) override {
    return axis == kTime ? !kernel.inside.has(kTime) : kernel.sizeOf(axis) == 0;
  }

  ConvOp conv;
  StreamSchedule schedule;
  StringAttr time;
  Axis taps, history;
  int past, columns;
  /// The extent of the tiles now being made.
  int tokens = 1;
  /// Whether they lie before some token, and so are not aligned.
  bool isShifted = false;
};

/// The gradients, with a span of tokens for each thread, taken from its end. The input's gradient
/// is the output's, convolved with the flipped weights, so the thread carries its next W − 1
/// values.
class AdjointEmitter : public StreamEmitter {
public:
  using StreamEmitter::StreamEmitter;

  void run() {
    Frame &frame = kernel.frame;
    int span = frame.work.span, channels = schedule.channels * kStreamThreads;
    frame.kernel.grid = {{frame.func.getHeadAxis().str(), channels}, frame.workItems()};
    Value strip = kernel.takeBlockIndex(b.ceilDiv(frame.headCount(), channels));
    origins()[kHead] =
        b.add(b.mul(strip, channels), b.mul(kernel.threadIndex(), schedule.channels));
    kernel.sequence = frame.sequenceOfSpan(kernel.lastBlockIndex(), span);
    kernel.sequence.span = kernel.lastBlockIndex();
    Value first =
        b.mul(b.sub(kernel.sequence.span, frame.firstSpan(kernel.sequence.index, span)), span);
    Value left = b.select(b.inRange(first, kernel.sequence.length),
                          b.sub(kernel.sequence.length, first), b.i32(0));
    Value steps = b.ceilDiv(b.min(left, span), schedule.tokens),
          end = b.add(first, b.mul(steps, schedule.tokens));
    for (auto op : frame.func.getOps<ConvAdjointOp>())
      adjoint = op;
    for (auto output : frame.func.getOps<OutputOp>())
      if (axes.of(output.getValue()).has(kTime) && !axes.of(output.getDims()).has(kTime))
        summed.push_back(output);

    b.when(b.less(origins()[kHead], frame.headCount()), [&] {
      Code::Values carried{gradientAfter(end)};
      for (OutputOp output : summed)
        carried.push_back(splat(0, layoutFor(axes.of(output.getDims()))));
      carried = scopedLoop(b.i32(0), steps, 1, carried, [&](Value index, ValueRange current) {
        return stepBack(b.sub(end, b.mul(b.add(index, 1), schedule.tokens)), current);
      });
      for (auto [output, sum] : llvm::zip(summed, llvm::drop_begin(carried)))
        write(output, sum);
      b.when(b.equal(first, 0), [&] { writeStateGradient(carried[0]); });
    });
  }

private:
  Value outputGradient() {
    LayoutAttr layout = layoutFor({kTime, kHead});
    return adjoint ? fillPadding(emit(adjoint.getOfOutput(), layout), kTime, 0) : splat(0, layout);
  }

  LayoutAttr layoutOfTokens(int count) {
    tokens = count;
    return layoutFor({kTime, kHead});
  }

  /// The output's gradient at the W − 1 tokens from `end` on, a few at a time and the last first.
  Value gradientAfter(Value end) {
    int count = std::min(past, kTokensAtEdge), total = static_cast<int>(llvm::alignTo(past, count));
    LayoutAttr layout = layoutOfTokens(past);
    return scopedLoop(b.i32(0), total, count, splat(0, layout), [&](Value done, ValueRange later) {
      Value token = b.sub(b.add(end, total - count), done);
      convolve(token, count, inputsBefore(token, past));
      return Code::Values{slice({outputGradient(), later[0]}, 0, layout)};
    })[0];
  }

  /// The gradient of the inputs from `token` on, the last S of which are also the final state.
  Value inputGradient(Value token, ValueRange ofOutputs) {
    LayoutAttr layout = layoutFor({kTime, kHead});
    Value sum = weighted(ofOutputs, layout, true);
    if (auto constant = adjoint.getOfFinalState().getDefiningOp<ConstantOp>();
        kernel.inside.has(kTime) || (constant && constant.getValue().isZero()))
      return sum;
    scoped([&] {
      Value first = origins()[history] = b.add(b.sub(token, kernel.sequence.length), columns);
      isShifted = true;
      Value kept = b.make<tile::RenameOp>(
          sum.getType(), emit(adjoint.getOfFinalState(), layoutFor({history, kHead})));
      isShifted = false;
      Value index = indexAlong(kTime, layout), column = b.add(index, splat(first, layout));
      sum = b.select(b.inRange(column, splat(b.i32(columns), layout)), b.addf(sum, kept), sum);
    });
    return sum;
  }

  /// A tile that is clear of every edge and of both states needs no masks. The few others go in
  /// small pieces, so that their masks take no registers from it.
  Code::Values stepBack(Value token, ValueRange carried) {
    if (schedule.tokens == kTokensAtEdge)
      return takeTokens(token, kTokensAtEdge, carried);
    Value end = b.add(token, schedule.tokens);
    Value isClear = b.bitAnd(
        b.bitAnd(b.atLeast(token, past), b.atLeast(b.sub(kernel.sequence.length, columns), end)),
        b.atLeast(kernel.frame.headCount(), b.add(origins()[kHead], schedule.channels)));
    auto take = [&](Value total, int count, ValueRange start) {
      return scopedLoop(b.i32(0), total, count, start, [&](Value done, ValueRange current) {
        return takeTokens(b.sub(b.sub(end, done), count), count, current);
      });
    };
    Value clear = b.select(isClear, b.i32(schedule.tokens), b.i32(0));
    Code::Values next = take(b.sub(b.i32(schedule.tokens), clear), kTokensAtEdge, carried);
    llvm::SaveAndRestore inside(kernel.inside, AxisSet{kTime, kHead});
    return take(clear, schedule.tokens, next);
  }

  Code::Values takeTokens(Value token, int count, ValueRange carried) {
    Code::Values inputs = convolve(token, count, inputsBefore(token, past));
    LayoutAttr layout = layoutFor({kTime, kHead});
    Code::Values gradients{outputGradient(), carried[0]}, terms;
    if (adjoint) {
      remember(adjoint.getOfInput(), inputGradient(token, gradients));
      inputs[1] = summand(conv.getInput(), layout, kTime);
      for (int tap = 0; tap <= past; ++tap)
        terms.push_back(b.mulf(gradients[0], slice(inputs, tap, layout)));
      remember(adjoint.getOfWeight(),
               b.make<tile::SpliceOp>(layoutFor({kTime, kHead, taps}).tileOf(b.getF32Type()), terms,
                                      axes.name(taps), 0));
    }
    writeOutputs(true);
    Code::Values next{slice(gradients, 0, tile::layoutOf(carried[0]))};
    for (auto [output, sum] : llvm::zip(summed, carried.drop_front())) {
      Value value = output.getValue(),
            tile = emit(value, layoutFor(axes.of(output.getDims()) | AxisSet{kTime}));
      bool isMasked = adjoint && value == adjoint.getOfWeight();
      next.push_back(b.addf(
          sum, reduce(tile::Combiner::Sum, isMasked ? tile : fillPadding(tile, kTime, 0), kTime)));
    }
    return next;
  }

  /// The state is the inputs before token 0, where there are no outputs.
  void writeStateGradient(Value ofFirstOutputs) {
    if (adjoint && !adjoint.getOfState().use_empty()) {
      int count = std::min(columns, kTokensAtEdge);
      auto total = static_cast<int>(llvm::alignTo(columns, count));
      LayoutAttr ofOutputs = tile::layoutOf(ofFirstOutputs), ofInputs = layoutOfTokens(total);
      auto goBack = [&](Value done, ValueRange later) {
        Code::Values parts{splat(0, layoutOfTokens(count)), later[0]};
        Value found = inputGradient(b.sub(b.i32(-count), done), parts);
        return Code::Values{slice(parts, 0, ofOutputs), slice({found, later[1]}, 0, ofInputs)};
      };
      Value all =
          scopedLoop(b.i32(0), total, count, {ofFirstOutputs, splat(0, ofInputs)}, goBack)[1];
      Value gradient = slice(all, total - columns, layoutOfTokens(columns));
      remember(
          adjoint.getOfState(),
          b.make<tile::RenameOp>(layoutFor({history, kHead}).tileOf(b.getF32Type()), gradient));
    }
    writeOutputs(false);
  }

  ConvAdjointOp adjoint;
  /// The outputs that are summed over the span.
  SmallVector<OutputOp> summed;
};

} // namespace

LogicalResult emitStreaming(plan::VariantOp variant, plan::StreamingAttr attribute,
                            const Target &target) {
  auto conv = cast<ConvOp>(findRecurrence(variant.getFunction()));
  KernelBuilder kernel(variant, kernelName(variant, "streaming"), kStreamThreads, target);
  if (kernel.frame.work.parallel)
    AdjointEmitter(kernel, conv, StreamSchedule::of(attribute)).run();
  else
    StreamEmitter(kernel, conv, StreamSchedule::of(attribute)).run();
  return kernel.finish();
}

} // namespace recurc::emit
