#include "lowering/emit/cpu/Evaluator.h"

#include "lowering/rec/Rewrites.h"

#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::cpu {

bool Evaluator::isFused(Operation *op) {
  Value result = op->getResult(0);
  if (isa<ConstantOp>(op) || result.getType().isInteger(1))
    return true;
  if (!isElementwise(op) || !result.hasOneUse())
    return false;
  Operation *user = *result.user_begin();
  return isElementwise(user) && user->getBlock() == op->getBlock() &&
         axes.of(user->getResult(0)) == axes.of(result);
}

Value Evaluator::apply(Operation *op, const Point &point) {
  if (auto constant = dyn_cast<ConstantOp>(op))
    return arrays.splat(constant.getValueAttr().getValueAsDouble(), point);
  if (isa<arith::ConstantOp>(op))
    return arrays.broadcast(b.clone(*op)->getResult(0), point);
  auto operands = llvm::map_to_vector(op->getOperands(), [&](Value x) { return at(x, point); });
  if (auto wrap = dyn_cast<WrapOp>(op))
    return wrapped(b, operands[0], arrays.splat(wrap.getPeriodAttr().getValueAsDouble(), point));
  Type element = op->getResult(0).getType();
  return b.remake(op, operands, VectorType::get(point.lanes, element.isF32() ? real : element));
}

Value Evaluator::at(Value value, const Point &point) {
  auto found = stored.find(value);
  return found != stored.end() ? arrays.load(found->second, point)
                               : apply(value.getDefiningOp(), point);
}

void Evaluator::copy(Value value, const Array &to) {
  arrays.forEach(to.axes, arrays.last(to.axes),
                 [&](const Point &point) { arrays.store(at(value, point), to, point); });
}

void Evaluator::copy(const Array &from, const Array &to, const Point &outer) {
  AxisSet common = from.axes & to.axes;
  arrays.forEach(
      common, arrays.last(common),
      [&](const Point &point) { arrays.store(arrays.load(from, point), to, point); }, outer);
}

Value Evaluator::fold(Value count, int64_t stride, Value start,
                      function_ref<Value(Value, Value)> step) {
  return b.loop(b.i64(0), count, stride, start, [&](Value index, ValueRange carried) {
    return Code::Values{step(index, carried[0])};
  })[0];
}

Value Evaluator::multiplyAdd(Value x, Value y, Value sum) {
  return b.make<vector::FMAOp>(x, y, sum);
}

Value Evaluator::acrossLanes(Reduction kind, Value vector) {
  using Kind = vector::CombiningKind;
  Kind how = std::array{Kind::ADD, Kind::MAXIMUMF, Kind::MINIMUMF}[static_cast<size_t>(kind)];
  return arrays.broadcast(b.make<vector::ReductionOp>(how, vector, arith::FastMathFlags::reassoc),
                          {});
}

void Evaluator::reduce(Operation *op, Reduction kind, Axis axis) {
  Array result = define(op->getResult(0));
  Axis vectorAxis = arrays.last(result.axes | AxisSet{axis});
  double neutral = 0;
  if (kind != Reduction::Sum)
    neutral = kind == Reduction::Max ? -INFINITY : INFINITY;
  auto reduceAt = [&](const Point &outer) {
    Point start = outer;
    if (axis == vectorAxis) {
      start.vectorAxis = axis;
      start.lanes = arrays.lanesAlong(axis);
    }
    Value total = fold(arrays.count(axis), axis == vectorAxis ? start.lanes : 1,
                       arrays.splat(neutral, start), [&](Value index, Value carried) {
                         Point point = start.with(axis, index);
                         auto operand = [&](int i) {
                           Value x = at(op->getOperand(i), point);
                           return axis == vectorAxis ? arrays.maskTail(x, neutral, point) : x;
                         };
                         Value x = operand(0);
                         if (kind == Reduction::Max)
                           return b.make<arith::MaximumFOp>(carried, x);
                         if (kind == Reduction::Min)
                           return b.make<arith::MinimumFOp>(carried, x);
                         return isa<ContractOp>(op) ? multiplyAdd(x, operand(1), carried)
                                                    : b.addf(carried, x);
                       });
    arrays.store(axis == vectorAxis ? acrossLanes(kind, total) : total, result, outer);
  };
  // The loop along the vector axis is outermost, so that the inner loops reuse one vector-wide
  // column of the larger operand while it is in the cache.
  AxisSet outermost = result.axes & AxisSet{vectorAxis};
  arrays.forEach(outermost, vectorAxis, [&](const Point &point) {
    arrays.forEach(result.axes - outermost, kNoAxis, reduceAt, point);
  });
}

void Evaluator::swapPartners(PartnerOp op) {
  Array result = define(op);
  Axis axis = axes.axis(op.getAlong()), vectorAxis = arrays.last(result.axes);
  arrays.forEach(result.axes, vectorAxis, [&](const Point &point) {
    Value x = at(op.getInput(),
                 axis == vectorAxis ? point : point.with(axis, b.bitXor(point.index[axis], 1)));
    if (axis == vectorAxis)
      x = b.make<vector::ShuffleOp>(
          x, x, llvm::map_to_vector(llvm::seq(point.lanes), [](int64_t i) { return i ^ 1; }));
    arrays.store(x, result, point);
  });
}

void Evaluator::evaluate(Operation *op) {
  b.setLoc(op->getLoc());
  TypeSwitch<Operation *>(op)
      .Case([&](ContractOp sum) { reduce(op, Reduction::Sum, axes.axis(sum.getAxis())); })
      .Case([&](ReduceOp sum) { reduce(op, sum.getKind(), axes.axis(sum.getAxis())); })
      .Case([&](chunk::DecayOp product) { decay(product); })
      .Case([&](chunk::AccumulateOp sum) { accumulate(sum); })
      .Case([&](chunk::DecayAdjointOp adjoint) { decayAdjoint(adjoint); })
      .Case([&](chunk::BetweenOp matrix) { between(matrix); })
      .Case([&](chunk::BelowOp matrix) { below(matrix); })
      .Case([&](chunk::PairOp matrix) { pair(matrix); })
      .Case([&](chunk::InverseOp matrix) { inverse(matrix); })
      .Case([&](chunk::ComposeOp product) { compose(product); })
      .Case([&](chunk::MatmulOp product) { matmul(product); })
      .Case([&](ConvOp conv) { convolve(conv); })
      .Case([&](PartnerOp partner) { swapPartners(partner); })
      .Case([&](IndexOp index) {
        Array result = define(index);
        arrays.forEach(result.axes, kNoAxis, [&](const Point &point) {
          Value position = b.make<arith::SIToFPOp>(real, point.index[axes.axis(index.getAlong())]);
          arrays.store(arrays.broadcast(position, point), result, point);
        });
      })
      .Case([&](chunk::SourceOp source) {
        Array result = define(source);
        arrays.forEach({kSource}, kNoAxis, [&](const Point &point) {
          Value x = at(source.getInput(), point.with(kTime, point.index[kSource]));
          arrays.store(x, result, point);
        });
      })
      .Default([&](Operation *) {
        if (!isFused(op))
          storeTogether(op);
      });
}

void Evaluator::storeTogether(ArrayRef<Operation *> ops) {
  AxisSet has = axes.of(ops.front()->getResult(0));
  arrays.forEach(has, arrays.last(has), [&](const Point &point) {
    for (Operation *op : ops) {
      b.setLoc(op->getLoc());
      Value value = apply(op, point);
      arrays.store(value, define(op->getResult(0)), point);
    }
  });
}

size_t Evaluator::evaluateTogether(ArrayRef<Operation *> ops) {
  // LLVM's time to schedule a basic block grows faster than its length, so loop bodies stay short.
  constexpr size_t kMostInLoop = 16;
  SmallVector<Operation *> kept;
  size_t count = 0;
  for (; count < ops.size() && kept.size() < kMostInLoop && isElementwise(ops[count]); ++count) {
    Operation *op = ops[count];
    if (isFused(op))
      continue;
    if (!kept.empty() && axes.of(op->getResult(0)) != axes.of(kept.front()->getResult(0)))
      break;
    kept.push_back(op);
  }
  if (!kept.empty())
    storeTogether(kept);
  return count;
}

} // namespace recurc::cpu
