#include "lowering/backward/Adjoints.h"

#include "lowering/rec/Positions.h"

#include "mlir/IR/Matchers.h"
#include "llvm/ADT/TypeSwitch.h"

#include <numbers>

using namespace mlir;
using namespace recurc::rec;
using Compare = arith::CmpFPredicate;

namespace recurc {
namespace {

/// If the value is 1 + exp(y), as in the divisor of a sigmoid, returns y. Such a divisor is
/// differentiated as a whole, by d log(1 + exp(y)) = sigmoid(y) dy. Op by op, the chain rule would
/// give 0 · ∞ where exp(y) overflows.
Value logisticExponent(Value divisor) {
  auto sum = divisor.getDefiningOp<arith::AddFOp>();
  if (!sum)
    return {};
  for (int side : {0, 1}) {
    auto one = sum->getOperand(side).getDefiningOp<ConstantOp>();
    auto power = sum->getOperand(1 - side).getDefiningOp<math::ExpOp>();
    if (one && one.getValue().isExactlyValue(1) && power)
      return power.getOperand();
  }
  return {};
}

/// If the op is max(x, 0) + log1p(exp(−|x|)), as `rec.softplus` expands, returns x. Its derivative
/// is sigmoid(x), which takes a third of the instructions that the chain rule would.
Value softplusOperand(Operation *op) {
  Value x, again;
  auto large = m_Op<arith::MaximumFOp>(matchers::m_Any(&x), matchers::m_Any());
  auto small = m_Op<math::Log1pOp>(
      m_Op<math::ExpOp>(m_Op<arith::NegFOp>(m_Op<math::AbsFOp>(matchers::m_Any(&again)))));
  bool isSoftplus = matchPattern(op, m_Op<arith::AddFOp>(large, small)) && x == again &&
                    Algebra::isZero(op->getOperand(0).getDefiningOp()->getOperand(1));
  return isSoftplus ? x : Value();
}

/// If the op is copysign(copysign(0, x), x), as `rec.tangent` expands, returns x.
Value tangentOperand(Operation *op) {
  auto outer = dyn_cast<math::CopySignOp>(op);
  auto inner = outer ? outer.getLhs().getDefiningOp<math::CopySignOp>() : nullptr;
  return inner && Algebra::isZero(inner.getLhs()) ? outer.getRhs() : Value();
}

Value timesSigmoid(Algebra &b, Value term, Value y) {
  Value power = b.make<math::ExpOp>(b.sub({}, y)), one = b.number(1);
  return b.mul(term, b.div(one, b.add(one, power)));
}

} // namespace

void Adjoints::activate(ValueRange sources) {
  for (Value source : sources)
    activity[source] = true;
}

Value Adjoints::take(Value value) {
  Value forTokens = std::exchange(perToken[value], Value());
  return b.add(forTokens, std::exchange(once[value], Value()));
}

bool Adjoints::isActive(Value value) {
  if (auto found = activity.find(value); found != activity.end())
    return found->second;
  Operation *op = value.getDefiningOp();
  bool active = value.getType().isF32() && !isa<DetachOp>(op) &&
                llvm::any_of(op->getOperands(), [&](Value operand) { return isActive(operand); });
  return activity[value] = active;
}

Value Adjoints::sumAlong(Value term, Axis axis) {
  auto product = term.getDefiningOp<arith::MulFOp>();
  if (!product)
    return b.contract(term, {}, axis);
  // Σ (α x)(β y) = α β Σ x y. Sums that differ only in such scalars are then computed once, and a
  // later stage can read that one number instead of both vectors.
  Value scale;
  std::array<Value, 2> sides{product.getLhs(), product.getRhs()};
  // A product with a chunk's state keeps its scalars, so that it can add to another's accumulator.
  if (axis == kTime || isPerChunk(sides[0]) || isPerChunk(sides[1]))
    return b.contract(sides[0], sides[1], axis);
  for (Value &side : sides) {
    while (axis != kHead && !graph.hasStage(side) && b.axes.of(side).has(axis)) {
      Operation *op = side.getDefiningOp();
      auto scalar = llvm::find_if(op->getOperands(),
                                  [&](Value x) { return b.axes.of(x).features().empty(); });
      if (isa<arith::NegFOp>(op)) {
        scale = b.sub({}, b.orOne(scale));
        side = op->getOperand(0);
      } else if (isa<arith::MulFOp>(op) && scalar != op->getOperands().end()) {
        scale = b.mul(scale, *scalar);
        side = op->getOperand(*scalar == op->getOperand(0) ? 1 : 0);
      } else {
        break;
      }
    }
  }
  Value &sum = sums[{sides[0], sides[1], axis}];
  if (!sum)
    sum = b.contract(sides[0], sides[1], axis);
  return b.mul(scale, sum);
}

void Adjoints::add(Value value, Value term, AxisSet from) {
  if (!term || !isActive(value))
    return;
  AxisSet lacking = from - b.axes.of(value);
  for (Axis axis : (lacking & b.axes.tiled()).list())
    term = sumAlong(term, axis);
  if (lacking.has(kSource))
    term = b.matmul(term, {});
  if (lacking.has(kTime) && isPerChunk(value))
    term = sumAlong(term, kTime);
  Value &sum = b.axes.of(term).has(kTime) ? perToken[value] : once[value];
  sum = b.add(sum, term);
}

void Adjoints::addLogarithmic(Value value, Value term, AxisSet from,
                              llvm::SetVector<Value> &divisors) {
  if (!isActive(value))
    return;
  Operation *op = value.getDefiningOp();
  if (isa<math::ExpOp, math::Exp2Op>(op)) {
    add(op->getOperand(0), isa<math::ExpOp>(op) ? term : b.mul(term, b.number(std::numbers::ln2)),
        from);
  } else if (Value exponent = logisticExponent(value)) {
    add(exponent, timesSigmoid(b, term, exponent), from);
  } else if (auto select = dyn_cast<arith::SelectOp>(op)) {
    auto choose = [&](Value x, Value y) {
      return b.make<arith::SelectOp>(select.getCondition(), b.orZero(x), b.orZero(y));
    };
    addLogarithmic(select.getTrueValue(), choose(term, {}), from, divisors);
    addLogarithmic(select.getFalseValue(), choose({}, term), from, divisors);
  } else if (isa<arith::MulFOp, arith::DivFOp, arith::NegFOp>(op)) {
    // log |x y| = log |x| + log |y|,  log |x / y| = log |x| − log |y|,  log |−x| = log |x|
    addLogarithmic(op->getOperand(0), term, from, divisors);
    if (!isa<arith::NegFOp>(op))
      addLogarithmic(op->getOperand(1), isa<arith::DivFOp>(op) ? b.sub({}, term) : term, from,
                     divisors);
  } else {
    add(value, b.div(term, value), from);
    divisors.insert(value);
  }
}

/// The derivative of xʸ by x (operand 0) is y xʸ⁻¹, and by y it is xʸ log x. At x = 0 both formulas
/// can give 0 · ∞, although x⁰ is 1 for every x, and 0ʸ is 0 for every y > 0. Those slopes are
/// zero, and as in PyTorch so is that of 0ʸ at y = 0.
static Value slopeOfPower(Algebra &b, math::PowFOp power, unsigned operand) {
  Value x = power.getLhs(), y = power.getRhs(), zero = b.number(0);
  auto compare = [&](Compare how, Value value) -> Value { return b.compare(how, value, zero); };
  Value slope, isFlat;
  if (operand == 0) {
    slope = b.mul(y, b.make<math::PowFOp>(x, b.sub(y, b.number(1))));
    isFlat = compare(Compare::OEQ, y);
  } else {
    slope = b.mul(power.getResult(), b.make<math::LogOp>(x));
    Value isZeroBase = compare(Compare::OEQ, x);
    isFlat = arith::AndIOp::create(b, isZeroBase, compare(Compare::OGE, y));
  }
  return arith::SelectOp::create(b, isFlat, zero, slope);
}

Value Adjoints::elementwise(Operation *op, unsigned operand, Value adjoint) {
  Value result = op->getResult(0), x = op->getOperand(operand);
  Value other = op->getNumOperands() >= 2 && operand < 2 ? op->getOperand(1 - operand) : Value();
  auto times = [&](Value factor) { return b.mul(adjoint, factor); };
  auto sign = [&](Value v) {
    Value zero = b.number(0), positive = b.indicator(Compare::OGT, v, zero);
    return b.sub(positive, b.indicator(Compare::OLT, v, zero));
  };
  // In a maximum or minimum, the winner takes the adjoint, and operands that tie take half each.
  auto ofExtremum = [&](Compare beats) {
    Value outright = b.indicator(beats, x, other);
    return times(b.add(outright, b.mul(b.isEqual(x, other), b.number(0.5))));
  };
  return TypeSwitch<Operation *, Value>(op)
      .Case<arith::AddFOp, WrapOp>([&](auto) { return adjoint; })
      .Case([&](arith::SubFOp) { return operand == 0 ? adjoint : b.sub({}, adjoint); })
      .Case([&](arith::NegFOp) { return b.sub({}, adjoint); })

      .Case([&](arith::DivFOp) {
        return operand == 0 ? b.div(adjoint, other) : times(b.div(b.sub({}, result), x));
      })
      .Case<arith::MaximumFOp, arith::MaxNumFOp>([&](auto) { return ofExtremum(Compare::OGT); })
      .Case<arith::MinimumFOp, arith::MinNumFOp>([&](auto) { return ofExtremum(Compare::OLT); })
      .Case([&](arith::SelectOp select) {
        Value zero = b.number(0);
        return b.make<arith::SelectOp>(select.getCondition(), operand == 1 ? adjoint : zero,
                                       operand == 1 ? zero : adjoint);
      })
      .Case([&](math::ExpOp) { return times(result); })
      .Case([&](math::Exp2Op) { return times(b.mul(result, b.number(std::numbers::ln2))); })
      .Case([&](math::ExpM1Op) { return times(b.make<math::ExpOp>(x)); })
      .Case([&](math::LogOp) { return b.div(adjoint, x); })
      .Case([&](math::Log2Op) { return b.div(times(b.number(std::numbers::log2e)), x); })
      .Case([&](math::Log1pOp) { return b.div(adjoint, b.add(x, b.number(1))); })
      .Case([&](math::TanhOp) {
        Value square = b.mul(result, result);
        return times(b.sub(b.number(1), square));
      })
      .Case([&](math::SqrtOp) { return times(b.div(b.number(0.5), result)); })
      .Case([&](math::RsqrtOp) { return times(b.div(b.mul(result, b.number(-0.5)), x)); })
      .Case([&](math::AbsFOp) { return times(sign(x)); })
      .Case([&](math::SinOp) { return times(b.make<math::CosOp>(x)); })
      .Case([&](math::CosOp) { return times(b.sub({}, b.make<math::SinOp>(x))); })
      .Case([&](math::ErfOp) {
        Value bell = b.make<math::ExpOp>(b.sub({}, b.mul(x, x)));
        return times(b.mul(bell, b.number(2 * std::numbers::inv_sqrtpi)));
      })
      .Case([&](math::PowFOp power) { return times(slopeOfPower(b, power, operand)); })
      .Case(
          [&](math::CopySignOp) { return operand == 0 ? times(sign(b.mul(x, result))) : Value(); })
      .Default(Value());
}

/// The adjoint goes to the token that was read, or to the fallback where there was none. For y[t] =
/// x[t − 1], that is dx[t] = dy[t + 1], and the fallback gets dy at the first token.
void Adjoints::propagate(AtOp op, Value adjoint) {
  Pick token = op.getPick();
  AxisSet from = b.axes.of(op);
  if (!token.isFixed()) {
    add(op.getInput(), b.at(token == kPrevious ? kNext : kPrevious, adjoint, {}), from);
    add(op.getFallback(), b.at(token == kPrevious ? kFirst : kLast, adjoint, {}), from);
    return;
  }
  // The op read the first or the last token. The first is the one without a previous token, so
  // `at(kPrevious, 0, adjoint)` is the adjoint there and 0 elsewhere, and likewise for the last.
  // The fallback was used only if the sequence is empty, which is when it has no first token.
  add(op.getInput(),
      b.axes.of(op.getInput()).has(kTime) ? b.at(token == kFirst ? kPrevious : kNext, {}, adjoint)
                                          : b.at(kFirst, adjoint, {}),
      from);
  add(op.getFallback(), b.at(kFirst, {}, adjoint), from);
}

/// For s ← factor ⊙ s + term, the adjoint λ of the next state follows λ ← factor ⊙ λ + ds in the
/// opposite direction, where ds is the adjoint from the token's own uses of s. Then the term's
/// adjoint is λ, and the factor's is λ ⊙ s.
void Adjoints::propagate(RunningOp op) {
  Value ofCurrent = perToken.lookup(op.getCurrent()), ofFinal = once.lookup(op.getFinal());
  if (!ofCurrent && !ofFinal)
    return;
  AxisSet from = b.axes.of(op.getFinal());
  ofCurrent = b.orZero(ofCurrent);
  if (knownSums.contains(op)) {
    auto [afterSpan, total] = knownSums[op];
    add(op.getTerm(), graph.addRestartedSum(b.add(ofFinal, afterSpan), ofCurrent, from.features()),
        from);
    add(op.getInit(), b.orZero(b.add(ofFinal, total)), from);
    return;
  }
  RunningOp back = graph.addRunning(b.orZero(ofFinal), op.getFactor(), ofCurrent, from.features(),
                                    !op.getReverse());
  add(op.getTerm(), back.getCurrent(), from);
  if (op.getFactor())
    add(op.getFactor(), b.mul(back.getCurrent(), op.getCurrent()), from);
  add(op.getInit(), back.getFinal(), from);
}

LogicalResult Adjoints::propagate(Operation *op, Value adjoint) {
  Value result = op->getResult(0);
  AxisSet from;
  for (Value operand : op->getOperands())
    from = from | b.axes.of(operand);
  if (isa<math::FloorOp, math::CeilOp>(op)) {
    obstacle =
        Obstacle{op->getLoc(), "'" + op->getName().getStringRef().str() +
                                   "' has no derivative; to let no gradient through it, pass "
                                   "its operand through rec.detach"};
    return failure();
  }

  if (isa<chunk::ChunkDialect>(op->getDialect()))
    return propagateInChunk(op, adjoint);

  if (auto sum = dyn_cast<ContractOp>(op)) {
    add(sum.getLhs(), b.mul(adjoint, sum.getRhs()), from);
    add(sum.getRhs(), b.mul(adjoint, sum.getLhs()), from);
  } else if (auto extreme = dyn_cast<ReduceOp>(op)) {
    // A maximum or minimum, since normalization has made sums contractions. Ties share equally.
    Value wins = b.isEqual(extreme.getInput(), result);
    add(extreme.getInput(),
        b.mul(wins, b.div(adjoint, b.contract(wins, {}, b.axes.axis(extreme.getAxis())))), from);
  } else if (auto at = dyn_cast<AtOp>(op)) {
    propagate(at, adjoint);
  } else if (auto turn = dyn_cast<RotateOp>(op)) {
    StringRef entries = turn.getAlong(), angles = turn.getAngleAxis();
    add(turn.getInput(),
        b.make<RotateOp>(adjoint, entries, turn.getAngle(), angles, !turn.getBack()),
        b.axes.of(result));
    // The angle's adjoint is taken from the rotated vector, not from the input. That is the value,
    // with the same rounding, that the matrix products used, so the terms from keys and from
    // queries cancel where they should.
    if (isActive(turn.getAngle())) {
      Value twist = graph.keepPrecise(b.make<TwistOp>(result, adjoint, entries, angles));
      add(turn.getAngle(), turn.getBack() ? b.sub({}, twist) : twist, b.axes.of(twist));
    }
  } else if (auto gather = dyn_cast<GatherOp>(op)) {
    add(gather.getInput(), transposeGather(gather, adjoint, b), b.axes.of(gather.getInput()));
  } else if (auto partner = dyn_cast<PartnerOp>(op)) {
    add(partner.getInput(), b.make<PartnerOp>(adjoint, partner.getAlong()), from);
  } else if (isa<arith::MulFOp>(op)) {
    // For y = x exp(g), dg = dy · y. That uses the result, and needs neither x nor exp(g).
    for (unsigned side : {0, 1}) {
      Value factor = op->getOperand(side);
      if (auto power = factor.getDefiningOp<math::ExpOp>())
        add(power.getOperand(), b.mul(adjoint, result), from);
      else
        add(factor, b.mul(adjoint, op->getOperand(1 - side)), from);
    }
  } else if (Value carrier = tangentOperand(op)) {
    add(carrier, adjoint, from);
  } else if (Value x = softplusOperand(op)) {
    add(x, timesSigmoid(b, adjoint, x), from);
  } else if (isa<arith::DivFOp>(op) && logisticExponent(op->getOperand(1))) {
    // For y = x / (1 + exp(g)), dg = −dy · y · sigmoid(g).
    Value exponent = logisticExponent(op->getOperand(1));
    add(op->getOperand(0), elementwise(op, 0, adjoint), from);
    add(exponent, timesSigmoid(b, b.mul(adjoint, b.sub({}, result)), exponent), from);
  } else {
    for (OpOperand &operand : op->getOpOperands())
      if (isActive(operand.get()))
        add(operand.get(), elementwise(op, operand.getOperandNumber(), adjoint), from);
  }
  return success();
}

LogicalResult Adjoints::sweep(function_ref<bool(Operation *)> intercept, Operation *end) {
  auto ops = llvm::to_vector(llvm::make_pointer_range(*graph.func.getBody()));
  for (Operation *op : llvm::reverse(ops)) {
    if (op == end)
      break;
    b.setLoc(op->getLoc());
    if (auto running = dyn_cast<RunningOp>(op))
      propagate(running);
    if (op->getNumResults() != 1 || op->getNumRegions() != 0 || isa<InputOp>(op) ||
        (intercept && intercept(op)))
      continue;
    for (auto *terms : {&perToken, &once}) {
      // Clear the adjoint, so that a later sweep does not propagate it again.
      Value adjoint = std::exchange((*terms)[op->getResult(0)], Value());
      if (adjoint && failed(propagate(op, adjoint)))
        return failure();
    }
  }
  return success();
}

} // namespace recurc
