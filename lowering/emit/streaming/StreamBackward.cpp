// A convolution's backward kernel. With p = W − 1, and g the gradient of the output:
//
//     dx[t] = Σ_j weight[j] g[t + p − j]
//     dw[j] = Σ_t g[t] x[t − p + j]
//
// Each thread takes a few channels over one span, from its last token to its first. dx needs g at
// the p tokens that follow, so the thread carries those in registers. It writes its span's part of
// dw, and a later stage adds the spans up.
#include "lowering/emit/streaming/Stream.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {
namespace {

using schedule::kTokensAtEdge;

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

  /// g at the W − 1 tokens from `end` on, which belong to the next span. g may depend on the
  /// output, as it does through an activation, so the convolution is recomputed there, a few tokens
  /// at a time.
  Value gradientAfter(Value end) {
    int count = std::min(past, kTokensAtEdge), total = static_cast<int>(llvm::alignTo(past, count));
    LayoutAttr layout = layoutOfTokens(past);
    return scopedLoop(b.i32(0), total, count, splat(0, layout), [&](Value done, ValueRange later) {
      Value token = b.sub(b.add(end, total - count), done);
      convolve(token, count, inputsBefore(token, past));
      return Code::Values{slice({outputGradient(), later[0]}, 0, layout)};
    })[0];
  }

  /// dx from `token` on. A sequence's last inputs are also its final state, so they get that
  /// state's gradient too.
  Value inputGradient(Value token, ValueRange ofOutputs) {
    LayoutAttr layout = layoutFor({kTime, kHead});
    Value sum = weighted(ofOutputs, layout, /*isFlipped=*/true);
    if (auto constant = adjoint.getOfFinalState().getDefiningOp<ConstantOp>();
        kernel.inside.has(kTime) || (constant && constant.getValue().isZero()))
      return sum;
    scoped([&] {
      Value first = b.add(b.sub(token, kernel.sequence.length), columns);
      origins()[history] = first;
      isShifted = true;
      Value kept = b.make<tile::RenameOp>(
          sum.getType(), emit(adjoint.getOfFinalState(), layoutFor({history, kHead})));
      isShifted = false;
      Value index = indexAlong(kTime, layout), column = b.add(index, splat(first, layout));
      sum = b.select(b.inRange(column, splat(b.i32(columns), layout)), b.addf(sum, kept), sum);
    });
    return sum;
  }

  /// Takes `schedule.tokens` tokens. A tile that is in bounds and touches neither the initial nor
  /// the final state needs no masks, and is taken whole. Any other is taken kTokensAtEdge at a
  /// time, so that the masked code does not raise the kernel's register count. The choice is made
  /// by two loops, one of which has no iterations.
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
    writeOutputs(/*ofTokens=*/true);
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

  /// The initial state is the inputs before token 0. So its gradient is dx at negative tokens,
  /// where g is zero.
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
    writeOutputs(/*ofTokens=*/false);
  }

  /// Null if no gradient passes through the convolution itself.
  ConvAdjointOp adjoint;
  /// The outputs that are summed over the span.
  SmallVector<OutputOp> summed;
};

} // namespace

void emitStreamBackward(KernelBuilder &kernel, ConvOp conv, StreamSchedule schedule) {
  AdjointEmitter(kernel, conv, schedule).run();
}

} // namespace recurc::emit
