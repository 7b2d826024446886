// A chunk form needs a decay along both axes to be an outer product. This pass writes
//
//     exp(a[K] + b[V])   as   exp(a + m) exp(b − m),   with m = max b.
//
// Without m, a = 100 and b = −101 would give ∞ · 0. With it the second factor is at most 1, and the
// first overflows only if an entry of the matrix does.
#include "lowering/rec/Passes.h"
#include "lowering/rec/Rewrites.h"
#include "lowering/support/Algebra.h"
#include "lowering/support/Forms.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {
namespace {

/// A matrix as the sum of a term that lacks its second axis and one that has only that axis. Null
/// stands for zero.
using Halves = std::array<Value, 2>;

/// Empty unless the value is a sum of vectors, times scalars. A step that reuses its values can
/// have exponentially many paths, so only so many ops in a row are followed.
std::optional<Halves> separate(Value value, Axis second, Algebra &b, int depth = 6) {
  if (!b.axes.isMatrix(value))
    return b.axes.of(value).has(second) ? Halves{Value(), value} : Halves{value, Value()};
  Operation *op = value.getDefiningOp();
  if (depth == 0 ||
      !isa_and_present<arith::AddFOp, arith::SubFOp, arith::NegFOp, arith::MulFOp>(op))
    return std::nullopt;
  Value left = op->getOperand(0), right = op->getOperands().back();
  if (isa<arith::MulFOp>(op) && !b.axes.of(right).features().empty())
    std::swap(left, right);
  std::optional<Halves> x = separate(left, second, b, depth - 1);
  std::optional<Halves> y = separate(right, second, b, depth - 1);
  if (!x || !y || (isa<arith::MulFOp>(op) && !b.axes.of(right).features().empty()))
    return std::nullopt;
  for (auto [own, other] : llvm::zip(*x, *y)) {
    if (isa<arith::AddFOp>(op))
      own = b.add(own, other);
    else if (isa<arith::SubFOp>(op) && other)
      own = b.sub(own, other);
    else if (isa<arith::NegFOp>(op) && own)
      own = b.sub({}, own);
    else if (isa<arith::MulFOp>(op) && own)
      own = b.mul(own, right);
  }
  return x;
}

LogicalResult splitExponents(FuncOp func) {
  if (!isa<ScanOp>(findRecurrence(func)) || !isInForm(func, plan::FormKind::Chunked))
    return success();
  AxisAnalysis axes(func);
  bool hasChanged = false;
  func.walk([&](math::ExpOp power) {
    SmallVector<Axis> sides = axes.of(power).features().list();
    Algebra b(power, axes);
    std::optional<Halves> halves =
        sides.size() == 2 ? separate(power.getOperand(), sides[1], b) : std::nullopt;
    hasChanged |= sides.size() == 2;
    if (!halves)
      return;
    auto [first, second] = *halves;
    Value largest = b.make<ReduceOp>(Reduction::Max, second, axes.name(sides[1]));
    // An infinity or a NaN in b has to stay in its own column.
    Value shift = b.make<arith::SelectOp>(b.isNotFinite(largest), b.number(0), largest);
    if (awaitsGradients(func))
      shift = b.make<DetachOp>(shift);
    Value ofFirst = b.make<math::ExpOp>(b.add(first, shift));
    power.replaceAllUsesWith(b.mul(ofFirst, b.make<math::ExpOp>(b.sub(second, shift))));
  });
  return hasChanged ? normalize(func) : success();
}

} // namespace

#define GEN_PASS_DEF_RECSPLITEXPONENTS
#include "lowering/rec/Passes.h.inc"

namespace {

struct RecSplitExponents : impl::RecSplitExponentsBase<RecSplitExponents> {
  void runOnOperation() override {
    if (failed(forEachFunction(getOperation(), splitExponents)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
