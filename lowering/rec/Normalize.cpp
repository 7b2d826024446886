// No float is folded here: that would round to f32 what the f64 reference computes exactly.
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

/// What stands for `op` in the normal form, or null if it stays.
Value simplify(Operation *op, Algebra &b) {
  auto logisticDivisor = [&](Value x) {
    Value power = b.make<math::ExpOp>(b.make<arith::NegFOp>(x));
    return b.add(b.number(1), power);
  };
  auto lacks = [&](Value value, StringRef axis) {
    return axis != kTimeAxis && !b.axes.of(value).has(b.axes.axis(axis));
  };

  return TypeSwitch<Operation *, Value>(op)
      .Case([&](arith::ConstantOp constant) {
        auto number = dyn_cast<FloatAttr>(constant.getValue());
        return number ? b.number(number.getValueAsDouble()) : Value();
      })
      .Case([&](math::FmaOp fma) { return b.add(b.mul(fma.getA(), fma.getB()), fma.getC()); })
      .Case([&](rec::OuterOp outer) { return b.mul(outer.getLhs(), outer.getRhs()); })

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
      .Case([&](rec::ContractOp sum) {
        auto product = sum.getLhs().getDefiningOp<arith::MulFOp>();
        if (auto one = sum.getRhs().getDefiningOp<rec::ConstantOp>();
            product && one && one.getValue().isExactlyValue(1))
          return b.contract(product.getLhs(), product.getRhs(), b.axes.axis(sum.getAxis()));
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
        return !truth ? Value() : *truth ? select.getTrueValue() : select.getFalseValue();
      })
      .Case<arith::AndIOp, arith::OrIOp, arith::XOrIOp>([&](auto logic) -> Value {
        std::optional<bool> x = knownTruth(logic.getLhs()), y = knownTruth(logic.getRhs());
        if (!x || !y)
          return Value();
        bool truth = isa<arith::AndIOp>(op)  ? *x && *y
                     : isa<arith::OrIOp>(op) ? *x || *y
                                             : *x != *y;
        return arith::ConstantOp::create(b, b.getBoolAttr(truth));
      })
      .Default(Value());
}

void simplifyAll(rec::FuncOp func) {
  rec::AxisAnalysis axes(func);
  // Replaced ops stay until the end, so that no new value reuses an address that `axes` knows.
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
  // The recurrence stays even when no output reads it: it sets the shape of the kernel.
  OpBuilder b = OpBuilder::atBlockEnd(func.getBody());
  Operation *anchor = rec::YieldOp::create(b, func.getLoc(), recurrence->getResults());
  if (recurrence->getNumResults() == 0)
    recurrence->remove();
  eliminateCommonSubExpressions(rewriter, dominance, func);
  if (recurrence->getNumResults() == 0)
    b.insert(recurrence);
  anchor->erase();
}

/// Rebuilds a loop from what its states and the function's outputs need.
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
    // What is left of the epilogue is unused.
    for (Operation &op : llvm::make_early_inc_range(llvm::reverse(*func.getBody())))
      if (&op != loop && isOpTriviallyDead(&op))
        op.erase();
    return success();
  }

private:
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
    return (varies ? b : before).clone(*op, placed)->getResult(0);
  }

  rec::FuncOp func;
  LoopOp old, loop;
  rec::AxisAnalysis axes;
  Algebra b;
  IRMapping placed;
  bool readsFinalState = false;
};

/// A convolution's kernels compute a token without the final state.
LogicalResult checkConvOutputs(rec::FuncOp func, rec::ConvOp conv) {
  rec::AxisAnalysis axes(func);
  DenseSet<Value> late{conv.getFinalState()};
  for (Operation &op : *func.getBody()) {
    if (llvm::none_of(op.getOperands(), [&](Value operand) { return late.contains(operand); }))
      continue;
    late.insert_range(op.getResults());
    if (auto output = dyn_cast<rec::OutputOp>(op);
        output && axes.of(output.getDims()).has(rec::kTime))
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
  // Placement may take axes from a value that was read through the loop's results.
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
