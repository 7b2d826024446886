// A builder with short names for scalar code. Integers are signed, and integer ops on constants are
// folded as they are built.
#pragma once

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/Iterators.h"
#include "mlir/IR/TypeUtilities.h"

namespace recurc {

/// Erases the ops of a function that nothing needs.
inline void eraseUnused(mlir::Operation *function) {
  function->walk<mlir::WalkOrder::PostOrder, mlir::ReverseIterator>([&](mlir::Operation *op) {
    if (op != function && mlir::isOpTriviallyDead(op))
      op->erase();
  });
}

class Code : public mlir::ImplicitLocOpBuilder {
public:
  using Value = mlir::Value;
  using Values = llvm::SmallVector<Value>;
  using ImplicitLocOpBuilder::ImplicitLocOpBuilder;

  /// A value, or a number that takes the type of the other operand.
  struct Operand {
    Operand(Value value) : value(value) {}
    Operand(std::integral auto number) : number(number) {}
    Value value;
    int64_t number = 0;
  };

  Value integer(Operand x, mlir::Type type) {
    if (x.value)
      return x.value;
    mlir::TypedAttr number = getIntegerAttr(mlir::getElementTypeOrSelf(type), x.number);
    if (auto vector = dyn_cast<mlir::VectorType>(type))
      number = mlir::DenseElementsAttr::get(vector, mlir::Attribute(number));
    return mlir::arith::ConstantOp::create(*this, number);
  }
  Value i32(int64_t x) { return integer(x, getI32Type()); }
  Value i64(int64_t x) { return integer(x, getI64Type()); }
  Value real(double x, mlir::Type type) {
    return mlir::arith::ConstantOp::create(*this, getFloatAttr(type, x));
  }
  Value f32(double x) { return real(x, getF32Type()); }
  /// Integer conversions: sign extension to i64, and truncation to i32.
  Value widen(Value x) { return resize(x, getI64Type()); }
  Value narrow(Value x) { return resize(x, getI32Type()); }
  Value bitcast(Value x, mlir::Type type) { return make<mlir::arith::BitcastOp>(type, x); }

  template <class Op>
  Value make(auto... arguments) {
    return Op::create(*this, arguments...)->getResult(0);
  }
  Value add(Value x, Operand y) { return binary<mlir::arith::AddIOp>(x, y); }
  Value sub(Value x, Operand y) { return binary<mlir::arith::SubIOp>(x, y); }
  Value mul(Value x, Operand y) { return binary<mlir::arith::MulIOp>(x, y); }
  /// Division and remainder are for operands that are not negative.
  Value div(Value x, Operand y) { return binary<mlir::arith::DivUIOp>(x, y); }
  Value rem(Value x, Operand y) { return binary<mlir::arith::RemUIOp>(x, y); }
  Value ceilDiv(Value x, int64_t y) { return div(add(x, y - 1), y); }
  Value min(Value x, Operand y) { return binary<mlir::arith::MinSIOp>(x, y); }
  Value max(Value x, Operand y) { return binary<mlir::arith::MaxSIOp>(x, y); }
  Value bitAnd(Value x, Operand y) { return binary<mlir::arith::AndIOp>(x, y); }
  Value bitOr(Value x, Operand y) { return binary<mlir::arith::OrIOp>(x, y); }
  Value bitXor(Value x, Operand y) { return binary<mlir::arith::XOrIOp>(x, y); }
  Value shiftLeft(Value x, Operand y) { return binary<mlir::arith::ShLIOp>(x, y); }
  Value shiftRight(Value x, Operand y) { return binary<mlir::arith::ShRUIOp>(x, y); }
  Value less(Value x, Operand y) { return compare(mlir::arith::CmpIPredicate::slt, x, y); }
  Value atLeast(Value x, Operand y) { return compare(mlir::arith::CmpIPredicate::sge, x, y); }
  Value equal(Value x, Operand y) { return compare(mlir::arith::CmpIPredicate::eq, x, y); }
  /// 0 ≤ x < size
  Value inRange(Value x, Operand size) { return compare(mlir::arith::CmpIPredicate::ult, x, size); }
  Value select(Value condition, Value x, Value y) {
    return make<mlir::arith::SelectOp>(condition, x, y);
  }
  Value addf(Value x, Value y) { return make<mlir::arith::AddFOp>(x, y); }
  Value subf(Value x, Value y) { return make<mlir::arith::SubFOp>(x, y); }
  Value mulf(Value x, Value y) { return make<mlir::arith::MulFOp>(x, y); }

  /// The address of `pointer[index]`.
  Value element(Value pointer, mlir::Type type, Value index) {
    return make<mlir::LLVM::GEPOp>(pointer.getType(), type, pointer, mlir::ValueRange(index));
  }

  /// `body` takes the index and the carried values, and returns their next values.
  Values loop(Value from, Operand to, Operand step, mlir::ValueRange carried,
              llvm::function_ref<Values(Value, mlir::ValueRange)> body) {
    Value end = integer(to, from.getType()), stride = integer(step, from.getType());
    auto op = mlir::scf::ForOp::create(*this, from, end, stride, carried, [](auto &&...) {});
    InsertionGuard guard(*this);
    setInsertionPointToStart(op.getBody());
    Values next = body(op.getInductionVar(), op.getRegionIterArgs());
    mlir::scf::YieldOp::create(*this, next);
    return op.getResults();
  }
  void loop(Value from, Operand to, Operand step, llvm::function_ref<void(Value)> body) {
    loop(from, to, step, {}, [&](Value index, mlir::ValueRange) {
      body(index);
      return Values();
    });
  }

  /// An `scf.if` without results.
  void when(Value condition, llvm::function_ref<void()> then,
            llvm::function_ref<void()> otherwise = nullptr) {
    auto op = mlir::scf::IfOp::create(*this, condition, static_cast<bool>(otherwise));
    InsertionGuard guard(*this);
    setInsertionPointToStart(op.thenBlock());
    then();
    if (otherwise) {
      setInsertionPointToStart(op.elseBlock());
      otherwise();
    }
  }
  /// An `scf.if` whose results are what the branch that is taken returns.
  Values choose(Value condition, mlir::TypeRange types, llvm::function_ref<Values()> then,
                llvm::function_ref<Values()> otherwise) {
    auto op = mlir::scf::IfOp::create(*this, types, condition, true, true);
    InsertionGuard guard(*this);
    for (auto [block, body] : {std::pair(op.thenBlock(), then), {op.elseBlock(), otherwise}}) {
      setInsertionPointToStart(block);
      Values results = body();
      mlir::scf::YieldOp::create(*this, results);
    }
    return op.getResults();
  }

  /// An op like `op`, on other operands and with another type.
  Value remake(mlir::Operation *op, mlir::ValueRange operands, mlir::Type type) {
    mlir::Operation *copy = clone(*op);
    copy->setOperands(operands);
    copy->getResult(0).setType(type);
    return copy->getResult(0);
  }

private:
  template <class Op>
  Value binary(Value x, Operand y) {
    return createOrFold<Op>(x, integer(y, x.getType()));
  }
  Value compare(mlir::arith::CmpIPredicate how, Value x, Operand y) {
    return createOrFold<mlir::arith::CmpIOp>(how, x, integer(y, x.getType()));
  }
  Value resize(Value x, mlir::Type type) {
    if (x.getType() == type)
      return x;
    return type.isInteger(64) ? createOrFold<mlir::arith::ExtSIOp>(type, x)
                              : createOrFold<mlir::arith::TruncIOp>(type, x);
  }
};

} // namespace recurc
