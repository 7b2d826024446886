// The normal form, which Passes.td describes. Arithmetic on float constants is folded only where
// it is exact: anything else would round to f32 what the f64 reference computes exactly.
#include "lowering/rec/Passes.h"
#include "lowering/rec/Rewrites.h"
#include "lowering/support/Algebra.h"
#include "lowering/support/Forms.h"

#include "mlir/IR/Dominance.h"
#include "mlir/IR/Matchers.h"
#include "mlir/Transforms/CSE.h"

using namespace mlir;

namespace recurc {
namespace {

std::optional<bool> knownTruth(Value value) {
  APInt truth;
  if (value.getType().isInteger(1) && matchPattern(value, m_ConstantInt(&truth)))
    return truth.getBoolValue();
  return std::nullopt;
}

/// x + 1 where x is, or selects, an expm1, as in the feature map elu(y) + 1. Null for any other x.
/// expm1(y) + 1 is exp(y), which is both cheaper and more accurate.
Value plusOne(Value x, Algebra &b) {
  if (auto power = x.getDefiningOp<math::ExpM1Op>())
    return b.make<math::ExpOp>(power.getOperand());
  auto select = x.getDefiningOp<arith::SelectOp>();
  auto isPower = [](Value side) { return side.getDefiningOp<math::ExpM1Op>() != nullptr; };
  if (!select || llvm::none_of(select->getOperands(), isPower))
    return {};
  auto raise = [&](Value side) {
    return isPower(side) ? plusOne(side, b) : b.add(side, b.number(1));
  };
  Value first = raise(select.getTrueValue());
  return b.make<arith::SelectOp>(select.getCondition(), first, raise(select.getFalseValue()));
}

/// Whether x is built from exponentials and positive numbers, as a sigmoid is. It may be a NaN.
bool isNeverNegative(Value x, int depth = 0) {
  constexpr int kDeepest = 6; // A step that reuses its values has exponentially many paths.
  Operation *op = x.getDefiningOp();
  if (auto constant = dyn_cast_or_null<rec::ConstantOp>(op))
    return !constant.getValue().isNegative();
  if (isa_and_nonnull<math::ExpOp, math::Exp2Op>(op))
    return true;
  return depth < kDeepest && isa_and_nonnull<arith::AddFOp, arith::MulFOp, arith::DivFOp>(op) &&
         llvm::all_of(op->getOperands(), [&](Value y) { return isNeverNegative(y, depth + 1); });
}

/// Sums and products that are exact in any type: those of small whole numbers, as in the masks of
/// an unrolled axis, and those with 0 or 1. Null for any other op.
Value foldExactly(Operation *op, Algebra &b) {
  constexpr double kLargestFactor = 4096; // whose square f32 still holds exactly
  auto wholeNumber = [&](Value x) -> std::optional<double> {
    auto constant = x.getDefiningOp<rec::ConstantOp>();
    double number = constant ? constant.getValueAttr().getValueAsDouble() : NAN;
    bool isWhole = number == std::floor(number) && std::abs(number) <= kLargestFactor;
    return isWhole ? std::optional(number) : std::nullopt;
  };
  if (!isa<arith::AddFOp, arith::SubFOp, arith::MulFOp>(op))
    return {};
  std::optional<double> x = wholeNumber(op->getOperand(0)), y = wholeNumber(op->getOperand(1));
  bool isProduct = isa<arith::MulFOp>(op), isDifference = isa<arith::SubFOp>(op);
  if (x && y && isProduct)
    return b.number(*x * *y);
  if (x && y)
    return b.number(isDifference ? *x - *y : *x + *y);
  double identity = isProduct ? 1 : 0;
  if (y == identity)
    return op->getOperand(0);
  return x == identity && !isDifference ? op->getOperand(1) : Value();
}

/// What stands for `op` in the normal form, or null if it stays.
Value simplify(Operation *op, Algebra &b) {
  auto logisticDivisor = [&](Value x) {
    Value power = b.make<math::ExpOp>(b.make<arith::NegFOp>(x));
    return b.add(b.number(1), power);
  };
  auto lacks = [&](Value value, StringRef axis) {
    return axis != kTimeAxis && !b.axes.of(value).has(b.axes.axis(axis));
  };

  if (Value folded = foldExactly(op, b))
    return folded;
  return TypeSwitch<Operation *, Value>(op)
      .Case([&](rec::GatherOp gather) -> Value {
        if (!lacks(gather.getInput(), gather.getAlong()))
          return {};
        // All entries are equal, so it only matters whether the position is one of them.
        Value position = gather.getPosition();
        Value exists = b.compare(arith::CmpFPredicate::OGE, position, b.number(0));
        return b.make<arith::SelectOp>(exists, gather.getInput(), b.number(0));
      })
      .Case([&](arith::ConstantOp constant) {
        auto number = dyn_cast<FloatAttr>(constant.getValue());
        return number ? b.number(number.getValueAsDouble()) : Value();
      })
      .Case([&](math::FmaOp fma) { return b.add(b.mul(fma.getA(), fma.getB()), fma.getC()); })
      .Case([&](rec::OuterOp outer) { return b.mul(outer.getLhs(), outer.getRhs()); })
      .Case([&](arith::AddFOp sum) {
        if (Algebra::isOne(sum.getRhs()))
          return plusOne(sum.getLhs(), b);
        return Algebra::isOne(sum.getLhs()) ? plusOne(sum.getRhs(), b) : Value();
      })
      .Case([&](rec::PartnerOp partner) {
        return lacks(partner.getInput(), partner.getAlong()) ? partner.getInput() : Value();
      })
      .Case([&](rec::SigmoidOp sigmoid) {
        Value divisor = logisticDivisor(sigmoid.getInput());
        return b.make<arith::DivFOp>(b.number(1), divisor);
      })
      .Case([&](rec::SiluOp silu) {
        return b.make<arith::DivFOp>(silu.getInput(), logisticDivisor(silu.getInput()));
      })
      .Case([&](rec::SoftplusOp softplus) { // max(x, 0) + log1p(exp(−|x|))
        Value x = softplus.getInput();
        Value small = b.make<math::ExpOp>(b.make<arith::NegFOp>(b.make<math::AbsFOp>(x)));
        Value large = b.make<arith::MaximumFOp>(x, b.number(0));
        return b.add(large, b.make<math::Log1pOp>(small));
      })
      .Case([&](rec::TangentOp tangent) {
        // This is a zero with the axes of x, whatever its value. Taking the sign twice has no other
        // use, so `Adjoints` can tell it from a spec's own copysign.
        Value x = tangent.getInput();
        return b.make<math::CopySignOp>(b.make<math::CopySignOp>(b.number(0), x), x);
      })
      .Case([&](rec::ContractOp sum) {
        // Σ (x y) · 1 becomes Σ x · y.
        auto product = sum.getLhs().getDefiningOp<arith::MulFOp>();
        auto one = sum.getRhs().getDefiningOp<rec::ConstantOp>();
        if (product && one && one.getValue().isExactlyValue(1))
          return b.contract(product.getLhs(), product.getRhs(), b.axes.axis(sum.getAxis()));
        // Along an axis that neither operand has, `contract` multiplies by the axis's size.
        if (!lacks(sum.getLhs(), sum.getAxis()) || !lacks(sum.getRhs(), sum.getAxis()))
          return Value();
        return b.contract(sum.getLhs(), sum.getRhs(), b.axes.axis(sum.getAxis()));
      })
      .Case([&](rec::ReduceOp reduce) -> Value {
        Value x = reduce.getInput();
        if (reduce.getKind() != rec::Reduction::Sum)
          return lacks(x, reduce.getAxis()) ? x : Value();
        auto product = x.getDefiningOp<arith::MulFOp>();
        return b.contract(product ? product.getLhs() : x, product ? product.getRhs() : Value(),
                          b.axes.axis(reduce.getAxis()));
      })
      .Case([&](arith::CmpFOp compare) -> Value {
        if (compare.getPredicate() == arith::CmpFPredicate::OLT &&
            Algebra::isZero(compare.getRhs()) && isNeverNegative(compare.getLhs()))
          return arith::ConstantOp::create(b, b.getBoolAttr(false));
        auto x = compare.getLhs().getDefiningOp<rec::ConstantOp>(),
             y = compare.getRhs().getDefiningOp<rec::ConstantOp>();
        if (!x || !y)
          return {};
        return arith::ConstantOp::create(
            b, b.getBoolAttr(
                   arith::applyCmpPredicate(compare.getPredicate(), x.getValue(), y.getValue())));
      })
      .Case([&](arith::SelectOp select) -> Value {
        std::optional<bool> truth = knownTruth(select.getCondition());
        if (!truth)
          return {};
        return *truth ? select.getTrueValue() : select.getFalseValue();
      })
      .Case<arith::AndIOp, arith::OrIOp, arith::XOrIOp>([&](auto logic) -> Value {
        std::optional<bool> x = knownTruth(logic.getLhs()), y = knownTruth(logic.getRhs());
        if (!x || !y)
          return Value();
        bool truth = *x != *y;
        if (isa<arith::AndIOp>(op))
          truth = *x && *y;
        else if (isa<arith::OrIOp>(op))
          truth = *x || *y;
        return arith::ConstantOp::create(b, b.getBoolAttr(truth));
      })
      .Default(Value());
}

void simplifyAll(rec::FuncOp func) {
  rec::AxisAnalysis axes(func);
  // Replaced ops are not erased here. `axes` caches its results by address, and a new value could
  // reuse the address of an erased one.
  func.getBody()->walk([&](Operation *op) {
    Algebra b(op, axes);
    if (Value replacement = simplify(op, b))
      op->getResult(0).replaceAllUsesWith(replacement);
  });
}

void removeUnusedAndRepeated(rec::FuncOp func) {
  IRRewriter rewriter(func.getContext());
  DominanceInfo dominance(func);
  Operation *recurrence = rec::findRecurrence(func);
  SmallVector<Operation *> ops;
  func.getBody()->walk([&](Operation *op) { ops.push_back(op); });
  for (Operation *op : llvm::reverse(ops))
    if (op != recurrence && isOpTriviallyDead(op))
      op->erase();
  // The recurrence must stay even if no output reads it, since it sets the shape of the kernel. CSE
  // erases unused ops, so give its results a use meanwhile. If it has none, take it out of the
  // block.
  OpBuilder b = OpBuilder::atBlockEnd(func.getBody());
  Operation *keepAlive = rec::YieldOp::create(b, func.getLoc(), recurrence->getResults());
  if (recurrence->getNumResults() == 0)
    recurrence->remove();
  eliminateCommonSubExpressions(rewriter, dominance, func);
  if (recurrence->getNumResults() == 0)
    b.insert(recurrence);
  keepAlive->erase();
}

/// Rebuilds a loop so that it holds exactly the ops that change from token to token, whether the
/// user wrote them before, in or after it. Ops that are the same for all tokens go before it. Each
/// output with the axis T then takes a result of the loop directly.
template <class LoopOp>
class Placement {
public:
  Placement(rec::FuncOp func, LoopOp old) : func(func), old(old), axes(func), b(old, axes) {}

  LogicalResult run() {
    auto inputs = llvm::to_vector(func.getOps<rec::InputOp>());
    for (auto input : llvm::reverse(inputs))
      if (input != &func.getBody()->front())
        input->moveBefore(&func.getBody()->front());
    SmallVector<rec::OutputOp> outputs;
    for (auto output : func.getOps<rec::OutputOp>())
      if ((axes.of(output.getDims()) | axes.of(output.getValue())).has(rec::kTime))
        outputs.push_back(output);

    for (auto output : llvm::to_vector(func.getOps<rec::OutputOp>()))
      output->moveBefore(func.getBody(), func.getBody()->end());

    size_t states = old.getInits().size();
    loop = b.startLoop<LoopOp>(old, states + outputs.size());
    placed.map(old.getStates(), loop.getStates());
    SmallVector<Value> yielded;
    for (Value next : old.getNextStates())
      yielded.push_back(place(next));
    for (auto [output, result] : llvm::zip(outputs, loop.getResults().drop_front(states))) {
      yielded.push_back(place(output.getValue()));
      if (readsFinalState)
        return emitError(output.getLoc(), "an output with the axis T cannot depend on a final "
                                          "state; read the state inside the loop");
      output.getValueMutable().assign(result);
    }
    rec::YieldOp::create(b, old.getBody()->back().getLoc(), yielded);
    for (size_t i = 0; i < states; ++i)
      old.getResult(i).replaceAllUsesWith(loop.getResult(i));
    // The old loop is now unused, as are the ops after it that have been copied into the new one.
    for (Operation &op : llvm::make_early_inc_range(llvm::reverse(*func.getBody())))
      if (&op != loop && isOpTriviallyDead(&op))
        op.erase();
    return success();
  }

private:
  /// Copies the ops that compute a value into the new loop or before it, and returns the copy.
  Value place(Value value) {
    if (Value known = placed.lookupOrNull(value))
      return known;
    Operation *op = value.getDefiningOp();
    if (op == old) {
      unsigned index = cast<OpResult>(value).getResultNumber();
      readsFinalState |= index < old.getInits().size();
      return place(old.getBody()->back().getOperand(index));
    }
    if (isa<rec::InputOp, rec::FlagOp, rec::OptionOp>(op))
      return value;
    auto contraction = dyn_cast<rec::ContractOp>(op);
    bool varies = isa<chunk::ChunkDialect>(op->getDialect()) ||
                  (isa<rec::HasTokenOp>(op) && axes.of(value).has(rec::kTime)) ||
                  (contraction && contraction.getAxis() == kTimeAxis);
    for (Value operand : op->getOperands()) {
      Value moved = place(operand);
      placed.map(operand, moved);
      varies |= moved.getParentBlock() == loop.getBody() || axes.of(moved).has(rec::kTime);
    }
    OpBuilder before(loop);
    OpBuilder &builder = varies ? b : before;
    return builder.clone(*op, placed)->getResult(cast<OpResult>(value).getResultNumber());
  }

  rec::FuncOp func;
  LoopOp old, loop;
  rec::AxisAnalysis axes;
  Algebra b;
  IRMapping placed;
  bool readsFinalState = false;
};

/// Refuses an output with the axis T that depends on the final state, which a convolution's kernel
/// does not have yet when it writes a token.
LogicalResult checkConvOutputs(rec::FuncOp func, rec::ConvOp conv) {
  rec::AxisAnalysis axes(func);
  DenseSet<Value> fromFinalState{conv.getFinalState()};
  for (Operation &op : *func.getBody()) {
    if (llvm::none_of(op.getOperands(),
                      [&](Value operand) { return fromFinalState.contains(operand); }))
      continue;
    fromFinalState.insert_range(op.getResults());
    auto output = dyn_cast<rec::OutputOp>(op);
    if (output && axes.of(output.getDims()).has(rec::kTime))
      return emitError(op.getLoc(), "an output with the axis T cannot depend on a final state");
  }
  return success();
}

} // namespace

LogicalResult normalize(rec::FuncOp func) {
  simplifyAll(func);
  LogicalResult placed =
      TypeSwitch<Operation *, LogicalResult>(rec::findRecurrence(func))
          .Case<rec::ScanOp, chunk::LoopOp>([&](auto loop) { return Placement(func, loop).run(); })
          .Case([&](rec::ConvOp conv) { return checkConvOutputs(func, conv); })
          .Default(success());
  if (failed(placed))
    return failure();
  // A loop's result may have more axes than the value that it yields. Now that users take that
  // value directly, a sum may be along an axis that its operands lack, so simplify again.
  simplifyAll(func);
  removeUnusedAndRepeated(func);
  return success();
}

#define GEN_PASS_DEF_RECNORMALIZE
#include "lowering/rec/Passes.h.inc"

namespace {

struct RecNormalize : impl::RecNormalizeBase<RecNormalize> {
  void runOnOperation() override {
    if (failed(forEachFunction(getOperation(), normalize)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
