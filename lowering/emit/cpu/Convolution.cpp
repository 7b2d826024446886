// A convolution and its gradients, as loops over the taps. With p = W − 1, and g the gradient of y:
//     y[t]  = Σ_j w[j] x[t − p + j]
//     dx[t] = Σ_j w[j] g[t + p − j]
//     dw[j] = Σ_t g[t] x[t − p + j]
// The state is the inputs before token 0, and the final state is the last inputs of the sequence.
#include "lowering/emit/cpu/Evaluator.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::cpu {

/// Computes one token. The final state's array serves as a sliding window on the latest inputs, and
/// is shifted by one column.
void Evaluator::convolve(ConvOp op) {
  Array result = define(op.getOutput()), window = stored.at(op.getFinalState());
  Axis taps = axes.axis(op.getTapAxis()), history = axes.axis(op.getHistoryAxis());
  int64_t past = axes.size(taps) - 1, columns = axes.size(history);
  bool isBackward = llvm::any_of(op.getOutput().getUsers(), llvm::IsaPred<ConvAdjointOp>);
  if (isBackward)
    tapInputs = arrays.allocate({taps, kHead});
  arrays.forEach({kHead}, kHead, [&](const Point &point) {
    auto column = [&](Value index) { return arrays.load(window, point.with(history, index)); };
    auto addTap = [&](Value tap, Value input, Value sum) {
      if (isBackward)
        arrays.store(input, tapInputs, point.with(taps, tap));
      return multiplyAdd(at(op.getWeight(), point.with(taps, tap)), input, sum);
    };
    Value x = at(op.getInput(), point);
    Value sum = fold(b.i64(past), 1, arrays.splat(0, point), [&](Value tap, Value carried) {
      return addTap(tap, column(b.add(tap, columns - past)), carried);
    });
    arrays.store(addTap(b.i64(past), x, sum), result, point);
    if (columns == 0)
      return;
    b.loop(b.i64(0), columns - 1, 1, [&](Value index) {
      arrays.store(column(b.add(index, 1)), window, point.with(history, index));
    });
    arrays.store(x, window, point.with(history, b.i64(columns - 1)));
  });
}

/// dx at one token, plus the final state's gradient if that state holds the token. A negative token
/// is an entry of the initial state, which only the taps j ≤ t + p carry to an output.
Value Evaluator::inputGradient(ConvAdjointOp op, const Surroundings &around, Value token,
                               const Point &point) {
  auto conv = op.getOutput().getDefiningOp<ConvOp>();
  Axis taps = axes.axis(conv.getTapAxis()), history = axes.axis(conv.getHistoryAxis());
  Value farthest = b.add(token, axes.size(taps) - 1);
  Value count = b.min(b.add(farthest, 1), axes.size(taps));
  Value sum = fold(count, 1, arrays.splat(0, point), [&](Value tap, Value carried) {
    Value gradient = arrays.load(around.ofOutputs, point.with(kSource, b.sub(farthest, tap)));
    return multiplyAdd(at(conv.getWeight(), point.with(taps, tap)), gradient, carried);
  });
  Value column = b.add(b.sub(token, around.remaining), axes.size(history));
  Value kept = at(op.getOfFinalState(), point.with(history, b.max(column, 0)));
  return b.select(b.atLeast(column, 0), b.addf(sum, kept), sum);
}

void Evaluator::convolveBack(ConvAdjointOp op, const Surroundings &around, Value token) {
  Array ofInput = define(op.getOfInput()), ofWeight = define(op.getOfWeight());
  arrays.forEach({kHead}, kHead, [&](const Point &point) {
    arrays.store(inputGradient(op, around, token, point), ofInput, point);
  });
  arrays.forEach(ofWeight.axes, kHead, [&](const Point &point) {
    Value gradient = arrays.load(around.ofOutputs, point.with(kSource, token));
    arrays.store(b.mulf(gradient, arrays.load(tapInputs, point)), ofWeight, point);
  });
}

void Evaluator::defineStateGradient(ConvAdjointOp op, const Surroundings &around) {
  Array ofState = define(op.getOfState());
  Axis history = axes.axis(op.getOutput().getDefiningOp<ConvOp>().getHistoryAxis());
  arrays.forEach(ofState.axes, kHead, [&](const Point &point) {
    Value token = b.sub(point.index[history], axes.size(history));
    arrays.store(inputGradient(op, around, token, point), ofState, point);
  });
}

} // namespace recurc::cpu
