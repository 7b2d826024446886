#include "lowering/backward/Adjoints.h"

#include "llvm/ADT/TypeSwitch.h"

#include <numbers>

using namespace mlir;
using namespace recurc::rec;
using Compare = arith::CmpFPredicate;

namespace recurc {
namespace {

/// For 1 + exp(y), returns y. Its derivative by the chain rule would be 0 · ∞ where the power
/// overflows.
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

Value timesSigmoid(Algebra &b, Value term, Value y) {
  Value power = b.make<math::ExpOp>(b.sub({}, y)), one = b.number(1);
  return b.mul(term, b.div(one, b.add(one, power)));
}

} // namespace

void Adjoints::activate(ValueRange sources) {
  for (Value source : sources)
    activity[source] = true;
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
  // Without their scalars, two such sums may be one, and a later stage needs neither vector.
  Value scale;
  std::array<Value, 2> sides{product.getLhs(), product.getRhs()};
  for (Value &side : sides) {
    while (axis != kHead && graph.stageOf(side) < 0 && b.axes.of(side).has(axis)) {
      Operation *op = side.getDefiningOp();
      auto scalar = llvm::find_if(op->getOperands(),
                                  [&](Value x) { return b.axes.of(x).features().empty(); });
      if (isa<arith::NegFOp>(op))
        scale = b.sub({}, b.orOne(scale)), side = op->getOperand(0);
      else if (isa<arith::MulFOp>(op) && scalar != op->getOperands().end())
        scale = b.mul(scale, *scalar), side = op->getOperand(*scalar == op->getOperand(0) ? 1 : 0);
      else
        break;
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
  for (Axis axis : ((from - b.axes.of(value)) & b.axes.tiled()).list())
    term = sumAlong(term, axis);
  Value &sum = (b.axes.of(term).has(kTime) ? perToken : once)[value];
  sum = b.add(sum, term);
}

Operation *Adjoints::addLogarithmic(Value value, Value term, AxisSet from) {
  if (!isActive(value))
    return nullptr;
  Operation *op = value.getDefiningOp();
  if (isa<math::ExpOp, math::Exp2Op>(op)) {
    add(op->getOperand(0), isa<math::ExpOp>(op) ? term : b.mul(term, b.number(std::numbers::ln2)),
        from);
    return nullptr;
  }
  if (Value exponent = logisticExponent(value)) {
    add(exponent, timesSigmoid(b, term, exponent), from);
    return nullptr;
  }
  if (!isa<arith::MulFOp, arith::DivFOp, arith::NegFOp>(op))
    return op;
  if (Operation *other = addLogarithmic(op->getOperand(0), term, from);
      other != nullptr || isa<arith::NegFOp>(op))
    return other;
  return addLogarithmic(op->getOperand(1), isa<arith::DivFOp>(op) ? b.sub({}, term) : term, from);
}

Value Adjoints::elementwise(Operation *op, unsigned operand, Value adjoint) {
  Value result = op->getResult(0), x = op->getOperand(operand);
  Value other = op->getNumOperands() >= 2 && operand < 2 ? op->getOperand(1 - operand) : Value();
  auto times = [&](Value factor) { return b.mul(adjoint, factor); };
  auto sign = [&](Value v) {
    Value zero = b.number(0), positive = b.indicator(Compare::OGT, v, zero);
    return b.sub(positive, b.indicator(Compare::OLT, v, zero));
  };
  // Operands that tie share the adjoint.
  auto winning = [&](Compare beats) {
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
      .Case<arith::MaximumFOp, arith::MaxNumFOp>([&](auto) { return winning(Compare::OGT); })
      .Case<arith::MinimumFOp, arith::MinNumFOp>([&](auto) { return winning(Compare::OLT); })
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
      .Case([&](math::PowFOp) {
        if (operand == 1)
          return times(b.mul(result, b.make<math::LogOp>(other)));
        return times(b.mul(other, b.make<math::PowFOp>(x, b.sub(other, b.number(1)))));
      })
      .Case(
          [&](math::CopySignOp) { return operand == 0 ? times(sign(b.mul(x, result))) : Value(); })
      .Default(Value());
}

/// The adjoint goes to the token that was read, or to the fallback where there was none.
void Adjoints::propagate(AtOp op, Value adjoint) {
  Pick token = op.getPick();
  AxisSet from = b.axes.of(op);
  if (!token.isFixed()) {
    add(op.getInput(), b.at(token == kPrevious ? kNext : kPrevious, adjoint, {}), from);
    add(op.getFallback(), b.at(token == kPrevious ? kFirst : kLast, adjoint, {}), from);
    return;
  }
  add(op.getInput(),
      b.axes.of(op.getInput()).has(kTime) ? b.at(token == kFirst ? kPrevious : kNext, {}, adjoint)
                                          : b.at(kFirst, adjoint, {}),
      from);
  add(op.getFallback(), b.at(kFirst, {}, adjoint), from);
}

/// The adjoint of the next state runs the same recurrence backwards.
void Adjoints::propagate(RunningOp op) {
  Value ofCurrent = perToken.lookup(op.getCurrent()), ofFinal = once.lookup(op.getFinal());
  if (!ofCurrent && !ofFinal)
    return;
  AxisSet from = b.axes.of(op.getFinal());
  ofCurrent = b.orZero(ofCurrent);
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

  if (auto sum = dyn_cast<ContractOp>(op)) {
    add(sum.getLhs(), b.mul(adjoint, sum.getRhs()), from);
    add(sum.getRhs(), b.mul(adjoint, sum.getLhs()), from);
  } else if (auto extreme = dyn_cast<ReduceOp>(op)) {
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
    // From the result as the matrix took it, so that the terms of keys and queries cancel exactly.
    Value twist = graph.keepPrecise(b.make<TwistOp>(result, adjoint, entries, angles));
    add(turn.getAngle(), turn.getBack() ? b.sub({}, twist) : twist, b.axes.of(twist));
  } else if (auto partner = dyn_cast<PartnerOp>(op)) {
    add(partner.getInput(), b.make<PartnerOp>(adjoint, partner.getAlong()), from);
  } else if (isa<arith::MulFOp>(op)) {
    // The result is its own derivative by a factor's exponent.
    for (unsigned side : {0, 1}) {
      Value factor = op->getOperand(side);
      if (auto power = factor.getDefiningOp<math::ExpOp>())
        add(power.getOperand(), b.mul(adjoint, result), from);
      else
        add(factor, b.mul(adjoint, op->getOperand(1 - side)), from);
    }
  } else if (Value exponent =
                 isa<arith::DivFOp>(op) ? logisticExponent(op->getOperand(1)) : Value()) {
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
    for (auto *terms : {&perToken, &once})
      if (Value adjoint = std::exchange((*terms)[op->getResult(0)], Value());
          adjoint && failed(propagate(op, adjoint)))
        return failure();
  }
  return success();
}

} // namespace recurc
