// Elementary functions from the special-function unit. Its results have a small absolute error,
// so a series takes over near each zero, which keeps the relative error to about 1e-6.
#include "lowering/target/Target.h"
#include "lowering/target/gpu/Passes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SPIRV/IR/SPIRVOps.h"
#include "mlir/IR/Matchers.h"
#include "llvm/ADT/TypeSwitch.h"

#include <array>
#include <cmath>
#include <numbers>

using namespace mlir;
using Compare = arith::CmpFPredicate;

namespace {

/// The first 256 bits after the point of 2^-24 / 2π.
constexpr std::array<uint32_t, 8> kTurnsPerRadian = {
    0x00000028, 0xbe60db93, 0x91054a7f, 0x09d5f47d, 0x4d377036, 0xd8a5664f, 0x10e4107f, 0x9458eaf7};

/// Whether `value` is c + exp(x), the divisor of a sigmoid. Only a divisor that is subnormal or
/// about to overflow needs more than a reciprocal.
bool isLogisticDivisor(Value value) {
  auto sum = value.getDefiningOp<arith::AddFOp>();
  auto matches = [](Value constant, Value power) {
    return matchPattern(constant, m_OneFloat()) && power.getDefiningOp<math::ExpOp>();
  };
  return sum && (matches(sum.getLhs(), sum.getRhs()) || matches(sum.getRhs(), sum.getLhs()));
}

/// Whether `value` is exp(−|x|), as in a softplus, and so lies between 0 and 1.
bool isAtMostOne(Value value) {
  auto power = value.getDefiningOp<math::ExpOp>();
  auto negated = power ? power.getOperand().getDefiningOp<arith::NegFOp>() : nullptr;
  return negated && negated.getOperand().getDefiningOp<math::AbsFOp>();
}

class Expander {
public:
  Expander(Operation *op, bool isVulkan) : b(op->getLoc(), op), isVulkan(isVulkan) {}

  /// The value of `op` for scalar operands `x`, or null for an op that has no expansion.
  Value expand(Operation *op, ArrayRef<Value> x) {
    return TypeSwitch<Operation *, Value>(op)
        .Case([&](math::ExpOp) { return exp(x[0]); })
        .Case([&](math::Exp2Op) { return exp2(x[0]); })
        .Case([&](math::ExpM1Op) { return expm1(x[0]); })
        .Case([&](math::LogOp) { return log(x[0], add(x[0], number(-1)), 1); })
        .Case([&](math::Log2Op) { return log2(x[0]); })
        .Case([&](math::Log1pOp) { return log1p(x[0]); })
        .Case([&](math::TanhOp) { return tanh(x[0]); })
        .Case([&](math::ErfOp) { return erf(x[0]); })
        .Case([&](math::SinOp sin) {
          return isRough(sin.getFastmath()) ? call("llvm.nvvm.sin.approx.ftz.f", x)
                                            : sine(x[0], /*isCosine=*/false);
        })
        .Case([&](math::CosOp cos) {
          return isRough(cos.getFastmath()) ? call("llvm.nvvm.cos.approx.ftz.f", x)
                                            : sine(x[0], /*isCosine=*/true);
        })
        .Case([&](math::PowFOp) { return pow(x[0], x[1]); })
        .Case(
            [&](math::SqrtOp) { return primitive<math::SqrtOp>("llvm.nvvm.sqrt.approx.f", x[0]); })
        .Case([&](math::RsqrtOp) {
          return primitive<math::RsqrtOp>("llvm.nvvm.rsqrt.approx.f", x[0]);
        })
        .Case([&](math::AbsFOp) { return abs(x[0]); })
        .Case([&](math::FloorOp) { return floor(x[0]); })
        .Case([&](math::CeilOp) { return primitive<math::CeilOp>("llvm.ceil.f32", x[0]); })
        .Case([&](math::CopySignOp) { return copySign(x[0], x[1]); })
        .Case([&](math::FmaOp) { return fma(x[0], x[1], x[2]); })
        .Case([&](arith::MaxNumFOp) {
          return isVulkan ? unlessNaN(x[0], x[1], make<arith::MaximumFOp>(x[0], x[1]))
                          : make<LLVM::MaxNumOp>(x[0], x[1]);
        })
        .Case([&](arith::MinNumFOp) {
          return isVulkan ? unlessNaN(x[0], x[1], make<arith::MinimumFOp>(x[0], x[1]))
                          : make<LLVM::MinNumOp>(x[0], x[1]);
        })
        .Case([&](arith::DivFOp) { return divide(x[0], x[1]); })
        .Default(Value());
  }

private:
  Value number(double value) {
    return arith::ConstantOp::create(b, b.getF32FloatAttr(static_cast<float>(value)));
  }
  Value word(uint32_t value) {
    return arith::ConstantIntOp::create(b, static_cast<int32_t>(value), 32);
  }
  Value wide(int64_t value) { return arith::ConstantIntOp::create(b, value, 64); }
  Value call(StringRef name, ValueRange operands) {
    return LLVM::CallIntrinsicOp::create(b, operands[0].getType(), b.getStringAttr(name), operands)
        .getResult(0);
  }
  template <class Op>
  Value make(auto... operands) {
    return Op::create(b, operands...);
  }
  template <class Op>
  Value primitive(StringRef intrinsic, auto... operands) {
    return isVulkan ? make<Op>(operands...) : call(intrinsic, {operands...});
  }
  Value unlessNaN(Value x, Value y, Value result) {
    return select(is(x, Compare::UNO, 0), y, select(is(y, Compare::UNO, 0), x, result));
  }
  /// Vulkan promises its sine only 11 bits.
  bool isRough(arith::FastMathFlags flags) const {
    return !isVulkan && arith::bitEnumContainsAll(flags, arith::FastMathFlags::afn);
  }
  Value add(Value x, Value y) { return make<arith::AddFOp>(x, y); }
  Value mul(Value x, Value y) { return make<arith::MulFOp>(x, y); }
  Value fma(Value x, Value y, Value z) {
    return isVulkan ? make<math::FmaOp>(x, y, z) : make<LLVM::FMAOp>(x, y, z);
  }
  Value negate(Value x) { return make<arith::NegFOp>(x); }
  Value abs(Value x) { return primitive<math::AbsFOp>("llvm.fabs.f32", x); }
  Value floor(Value x) { return primitive<math::FloorOp>("llvm.floor.f32", x); }
  Value copySign(Value x, Value sign) {
    return primitive<math::CopySignOp>("llvm.copysign.f32", x, sign);
  }
  Value reciprocal(Value x) {
    return isVulkan ? make<arith::DivFOp>(number(1), x) : call("llvm.nvvm.rcp.approx.ftz.f", x);
  }
  Value exp2(Value x) {
    return isVulkan ? make<spirv::GLExp2Op>(x) : call("llvm.nvvm.ex2.approx.ftz.f32", x);
  }
  Value exp(Value x) { return exp2(mul(x, number(std::numbers::log2e))); }
  Value is(Value x, Compare how, double y) { return make<arith::CmpFOp>(how, x, number(y)); }
  Value both(Value x, Value y) { return make<arith::AndIOp>(x, y); }
  Value select(Value condition, Value x, Value y) { return make<arith::SelectOp>(condition, x, y); }
  Value hasSignBit(Value x) {
    return make<arith::CmpIOp>(arith::CmpIPredicate::slt, make<arith::BitcastOp>(b.getI32Type(), x),
                               word(0));
  }

  /// Σ coefficient(n) xⁿ for n below `terms`.
  Value series(Value x, int terms, function_ref<double(int)> coefficient) {
    Value sum = number(coefficient(terms - 1));
    for (int n = terms - 2; n >= 0; --n)
      sum = fma(sum, x, number(coefficient(n)));
    return sum;
  }
  static double factorial(int n) { return std::tgamma(n + 1); }
  static double alternate(int n) { return n % 2 == 0 ? 1 : -1; }

  Value divide(Value x, Value y) {
    APFloat constant(0.0F);
    if (matchPattern(y, m_ConstantFloat(&constant)) && std::isnormal(1 / constant.convertToFloat()))
      return mul(x, number(1.0 / constant.convertToFloat()));
    if (matchPattern(x, m_OneFloat()) || isLogisticDivisor(y))
      return mul(x, reciprocal(y));
    return primitive<arith::DivFOp>("llvm.nvvm.div.full", x, y);
  }

  Value expm1(Value x) {
    Value near = mul(x, series(x, 7, [](int n) { return 1 / factorial(n + 1); }));
    return select(is(abs(x), Compare::OLT, 0.5), near, add(exp(x), number(-1)));
  }

  /// scale · ln x, where f = x − 1. Between 1/2 and 2, ln x = 2 atanh(f / (2 + f)).
  Value log(Value x, Value f, double scale) {
    Value inverse = reciprocal(add(f, number(2)));
    Value s = mul(f, inverse);
    Value terms = series(mul(s, s), 6, [&](int n) { return 2 * scale / (2 * n + 1); });
    Value far = mul(isVulkan ? make<spirv::GLLog2Op>(x) : call("llvm.nvvm.lg2.approx.f", x),
                    number(scale * std::numbers::ln2));
    Value isNear = is(abs(add(f, number(-0.25))), Compare::OLE, 0.75);
    return select(isNear, mul(f, mul(inverse, terms)), far);
  }
  Value log2(Value x) { return log(x, add(x, number(-1)), std::numbers::log2e); }

  /// Between 0 and 1, a polynomial needs half the instructions of `log`, and none of them on the
  /// special-function unit. It is the minimax fit of ln(1 + x) / x whose first coefficient is 1,
  /// with a relative error of 2e-07.
  Value log1p(Value x) {
    static constexpr std::array kFit = {1.0,         -0.499981804, 0.332840638, -0.245368663,
                                        0.178472085, -0.109022913, 0.044986644, -0.008778956};
    if (!isAtMostOne(x))
      return log(add(x, number(1)), x, 1);
    return mul(x, series(x, kFit.size(), [](int n) { return kFit[n]; }));
  }

  /// tanh |x| = −e / (e + 2), where e = expm1(−2|x|).
  Value tanh(Value x) {
    Value e = expm1(mul(abs(x), number(-2)));
    return copySign(mul(e, reciprocal(add(e, number(2)))), x);
  }

  /// The Taylor series below 1, and formula 7.1.26 of Abramowitz and Stegun above.
  Value erf(Value x) {
    static constexpr std::array kTail = {0.254829592, -0.284496736, 1.421413741, -1.453152027,
                                         1.061405429};
    Value square = mul(x, x);
    Value near = series(square, 9, [](int n) {
      return 2 * std::numbers::inv_sqrtpi * alternate(n) / (factorial(n) * (2 * n + 1));
    });
    Value t = reciprocal(fma(abs(x), number(0.3275911), number(1)));
    Value tail = mul(t, series(t, kTail.size(), [](int n) { return -kTail[n]; }));
    Value far = copySign(fma(tail, exp(negate(square)), number(1)), x);
    return select(is(square, Compare::OLT, 1), mul(x, near), far);
  }

  Value pow(Value x, Value y) {
    auto isWhole = [&](Value v) { return make<arith::CmpFOp>(Compare::OEQ, floor(v), v); };
    auto isNotWhole = [&](Value v) { return make<arith::CmpFOp>(Compare::UNE, floor(v), v); };
    Value isOne = make<arith::OrIOp>(is(y, Compare::OEQ, 0), is(abs(x), Compare::OEQ, 1));
    Value power = select(isOne, number(1), exp2(mul(y, log2(abs(x)))));
    Value isOdd = both(isWhole(y), isNotWhole(mul(y, number(0.5))));
    power = select(both(hasSignBit(x), isOdd), negate(power), power);
    Value isNegative = both(is(x, Compare::OLT, 0), is(x, Compare::OGT, -INFINITY));
    return select(both(isNegative, isNotWhole(y)), number(NAN), power);
  }

  /// The fraction of x / 2π, times 2^64, for a finite x ≥ 1/2. With x = m 2^(s − 24), the first s
  /// bits of the table add only whole turns, and the next 96 are enough (Payne and Hanek).
  Value turnsOf(Value x) {
    Value bits = make<arith::BitcastOp>(b.getI32Type(), x);
    Value skipped = make<arith::SubIOp>(make<arith::ShRUIOp>(bits, word(23)), word(126));
    Value mantissa = make<arith::OrIOp>(make<arith::AndIOp>(bits, word(0x7fffff)), word(0x800000));
    std::array<Value, 4> words;
    for (uint32_t i = 0; i < words.size(); ++i) {
      words[i] = word(kTurnsPerRadian[i]);
      for (uint32_t first = 1; first <= 4; ++first)
        words[i] = select(make<arith::CmpIOp>(arith::CmpIPredicate::sge, skipped, word(32 * first)),
                          word(kTurnsPerRadian[first + i]), words[i]);
    }
    auto product = [&](int i) {
      Value shift = make<arith::AndIOp>(skipped, word(31));
      Value below = make<arith::ShRUIOp>(make<arith::ShRUIOp>(words[i + 1], word(1)),
                                         make<arith::SubIOp>(word(31), shift));
      Value window = make<arith::OrIOp>(make<arith::ShLIOp>(words[i], shift), below);
      return make<arith::MulIOp>(make<arith::ExtUIOp>(b.getI64Type(), mantissa),
                                 make<arith::ExtUIOp>(b.getI64Type(), window));
    };
    Value turns = make<arith::AddIOp>(make<arith::ShLIOp>(product(0), wide(32)), product(1));
    return make<arith::AddIOp>(turns, make<arith::ShRUIOp>(product(2), wide(32)));
  }

  /// sin(r + kπ) = (−1)ᵏ sin r with |r| ≤ π/2, and cos x = sin(|x| + π/2).
  Value sine(Value x, bool isCosine) {
    Value magnitude = abs(x), quarterTurn = wide(int64_t{1} << 62);
    Value turns = turnsOf(magnitude);
    if (isCosine)
      turns = make<arith::AddIOp>(turns, quarterTurn);
    Value r = mul(make<arith::SIToFPOp>(b.getF32Type(), make<arith::ShLIOp>(turns, wide(1))),
                  number(std::ldexp(std::numbers::pi, -64)));
    Value isOdd = make<arith::CmpIOp>(arith::CmpIPredicate::slt,
                                      make<arith::AddIOp>(turns, quarterTurn), wide(0));
    if (!isCosine)
      isOdd = make<arith::XOrIOp>(isOdd, hasSignBit(x));
    Value small = isCosine ? add(negate(magnitude), number(std::numbers::pi / 2)) : x;
    r = select(is(magnitude, Compare::OLT, 0.5), small, select(isOdd, negate(r), r));
    Value terms = series(mul(r, r), 7, [](int n) { return alternate(n) / factorial(2 * n + 1); });
    return select(is(magnitude, Compare::OLT, INFINITY), mul(r, terms), number(NAN));
  }

  ImplicitLocOpBuilder b;
  bool isVulkan;
};

bool needsExpansion(Operation *op) {
  if (op->getNumResults() != 1)
    return false;
  Type element = getElementTypeOrSelf(op->getResult(0));
  if (isa<arith::DivFOp>(op))
    return element.isF32();
  return isa<FloatType>(element) && (isa_and_present<math::MathDialect>(op->getDialect()) ||
                                     isa<arith::MaxNumFOp, arith::MinNumFOp>(op));
}

LogicalResult expand(Operation *op, bool isVulkan) {
  Type type = op->getResult(0).getType();
  Value result;
  if (type.isF32())
    result = Expander(op, isVulkan).expand(op, llvm::to_vector(op->getOperands()));
  if (!result)
    return op->emitOpError() << "on " << type << " has no GPU implementation; "
                             << "write it in f32, with the ops that a spec may use";
  op->getResult(0).replaceAllUsesWith(result);
  op->erase();
  return success();
}

} // namespace

namespace recurc {

#define GEN_PASS_DEF_GPUEXPANDMATH
#include "lowering/target/gpu/Passes.h.inc"

namespace {

struct GpuExpandMath : impl::GpuExpandMathBase<GpuExpandMath> {
  void runOnOperation() override {
    FailureOr<Target> target = Target::of(getOperation());
    if (failed(target))
      return signalPassFailure();
    SmallVector<Operation *> ops;
    getOperation().walk([&](Operation *op) {
      if (needsExpansion(op))
        ops.push_back(op);
    });
    // Users go first, so that a division still sees the ops that make its divisor.
    for (Operation *op : llvm::reverse(ops))
      if (failed(expand(op, target->vulkan.has_value())))
        return signalPassFailure();
  }
};

} // namespace
} // namespace recurc
