// Builds index-notation ops. A null value stands for 1 in a product and for 0 in a sum.
#pragma once

#include "dialect/chunk/ChunkOps.h"
#include "dialect/contract/Interface.h"
#include "dialect/rec/Axes.h"

namespace recurc {

class Algebra : public mlir::ImplicitLocOpBuilder {
public:
  using Value = mlir::Value;

  /// Inserts before `op`.
  Algebra(mlir::Operation *op, rec::AxisAnalysis &axes)
      : ImplicitLocOpBuilder(op->getLoc(), op), axes(axes) {}

  template <class Op>
  Value make(auto... arguments) {
    return Op::create(*this, getF32Type(), arguments...);
  }
  Value number(double value) { return make<rec::ConstantOp>(getF64FloatAttr(value)); }
  Value orOne(Value x) { return x ? x : number(1); }
  Value orZero(Value x) { return x ? x : number(0); }
  Value mul(Value x, Value y) { return combine<mlir::arith::MulFOp>(x, y); }
  Value add(Value x, Value y) { return combine<mlir::arith::AddFOp>(x, y); }
  /// Only x may be null, so `sub({}, y)` is −y.
  Value sub(Value x, Value y) {
    return x ? make<mlir::arith::SubFOp>(x, y) : make<mlir::arith::NegFOp>(y);
  }
  /// A condition, as a select takes it.
  Value compare(mlir::arith::CmpFPredicate how, Value x, Value y) {
    return mlir::arith::CmpFOp::create(*this, how, x, y);
  }
  Value isNotFinite(Value x) {
    Value size = make<mlir::math::AbsFOp>(x);
    return compare(mlir::arith::CmpFPredicate::UGE, size, number(INFINITY));
  }
  /// 1 where the comparison holds, and 0 elsewhere.
  Value indicator(mlir::arith::CmpFPredicate how, Value x, Value y) {
    return make<mlir::arith::UIToFPOp>(compare(how, x, y));
  }
  Value isEqual(Value x, Value y) { return indicator(mlir::arith::CmpFPredicate::OEQ, x, y); }
  Value div(Value x, Value y) { return make<mlir::arith::DivFOp>(x, y); }
  Value product(llvm::ArrayRef<Value> factors) {
    Value result;
    for (Value factor : factors)
      result = mul(result, factor);
    return result;
  }

  /// x at another token, or `fallback` where the sequence has no such token. Null stands for 0.
  Value at(rec::Pick token, Value x, Value fallback) {
    x = orZero(x);
    fallback = orZero(fallback);
    return make<rec::AtOp>(token.anchor, token.distance, x, fallback);
  }
  static bool isZero(Value x) {
    auto constant = x ? x.getDefiningOp<rec::ConstantOp>() : nullptr;
    return !x || (constant && constant.getValue().isZero());
  }
  static bool isOne(Value x) {
    auto constant = x.getDefiningOp<rec::ConstantOp>();
    return constant && constant.getValue().isExactlyValue(1);
  }

  /// Σ x·y along an axis. Along a feature axis that neither has, the terms are all equal, so the
  /// sum is x·y times the axis's size.
  Value contract(Value x, Value y, rec::Axis axis) {
    x = orOne(x);
    y = orOne(y);
    if (axis != rec::kTime && !(axes.of(x) | axes.of(y)).has(axis))
      return mul(mul(x, y), number(static_cast<double>(axes.size(axis))));
    return make<rec::ContractOp>(x, y, axes.name(axis));
  }

  /// Σ matrix[i, j] tokens[j] over j ≤ i. Null tokens are ones, which sums each row.
  Value matmul(Value matrix, Value tokens) {
    return make<chunk::MatmulOp>(matrix, orOne(tokens), Value(), /*early=*/false,
                                 /*transposed=*/false);
  }
  /// Σ matrix[i, j] tokens[i] over i ≥ j. Null tokens are ones, which sums each column.
  Value transposedMatmul(Value matrix, Value tokens) {
    return make<chunk::MatmulOp>(matrix, orOne(tokens), Value(), /*early=*/false,
                                 /*transposed=*/true);
  }

  /// Creates a loop with the states of `old` and an empty body, and moves the insertion point
  /// there.
  template <class LoopOp>
  LoopOp startLoop(mlir::Operation *old, size_t results) {
    auto loop =
        LoopOp::create(*this, llvm::SmallVector<mlir::Type>(results, getF32Type()),
                       old->getOperands(), old->getAttrOfType<mlir::ArrayAttr>("stateAxes"));
    mlir::Block *body = createBlock(&loop.getRegion());
    for (Value state : old->getRegion(0).getArguments())
      body->addArgument(state.getType(), state.getLoc());
    return loop;
  }

  rec::AxisAnalysis &axes;

private:
  /// x Op y, where a null operand is the op's identity.
  template <class Op>
  Value combine(Value x, Value y) {
    if (!x)
      return y;
    if (!y)
      return x;
    return make<Op>(x, y);
  }
};

} // namespace recurc
