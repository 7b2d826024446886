// f16 holds magnitudes from 6e-5 to 65,504 at full precision, and an operand that the step computes
// may lie far outside that: exp(k) passes it at k = 12. So each token's operand is divided by a
// scale s that brings its largest entry to a fixed size, and s is applied in f32 instead:
//     pair(r, w)[i, j] = s_r[i] · pair(r / s_r, w / s_w)[i, j] · s_w[j]
//     Σ_k x[i, k] S[k, v] = s[i] · Σ_k (x[i, k] / s[i]) S[k, v]
//     Σ_j x[j, k] u[j, v] = Σ_j (x[j, k] / s[j]) · (s[j] u[j, v])
// This pass scales the operands that have the key axis. The scan's left operands and the matrices
// between tokens are scaled as the kernel is emitted, by Role::rangeScales.
#include "lowering/rec/Rewrites.h"
#include "lowering/schedule/ChunkProblem.h"
#include "lowering/schedule/Passes.h"
#include "lowering/support/Algebra.h"
#include "lowering/support/BoundTensor.h"
#include "lowering/support/Forms.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::schedule {
namespace {

/// What each token's largest entry is scaled to. Decays are applied afterwards, so this leaves them
/// room to grow by a factor of 1,000 within a chunk, and to shrink by far more.
constexpr double kLargestEntry = 64;
/// A floor on the largest entry, so that an operand of zeros gets a scale with a finite reciprocal.
constexpr double kLeastMagnitude = 0x1p-100;

/// operand = scale · narrow. A null scale means that the operand stays as it is.
struct Scaled {
  Value narrow, scale;
};

Scaled scaled(Value operand, Axis key, Algebra &b) {
  // For x · decay, scale x and keep the decay as the last factor. The prepare role looks for that
  // form, to reuse what it has computed for the pairs.
  if (auto product = operand.getDefiningOp<arith::MulFOp>()) {
    for (unsigned side : {0, 1}) {
      Value decay = product->getOperand(side);
      if (!decay.getDefiningOp<chunk::DecayOp>())
        continue;
      Scaled rest = scaled(product->getOperand(1 - side), key, b);
      return rest.scale ? Scaled{b.mul(rest.narrow, decay), rest.scale} : Scaled{operand};
    }
  }
  auto input = operand.getDefiningOp<InputOp>();
  if (!b.axes.of(operand).has(key) || (input && BoundTensor(input).binding.getDtype().isF16()))
    return {operand};
  Value magnitude = b.make<math::AbsFOp>(operand);
  Value largest = b.make<ReduceOp>(Reduction::Max, magnitude, b.axes.name(key));
  Value floored = b.make<arith::MaximumFOp>(largest, b.number(kLeastMagnitude));
  Value scale = b.mul(floored, b.number(1 / kLargestEntry));
  Value reciprocal = b.div(b.number(1), scale);
  return {b.mul(operand, reciprocal), scale};
}

/// Each returns what replaces the op, or null.
Value rescale(chunk::PairOp pair, Axis key, Algebra &b) {
  Scaled reader = scaled(pair.getReader(), key, b), writer = scaled(pair.getWriter(), key, b);
  if (!reader.scale && !writer.scale)
    return {};
  Value matrix = b.make<chunk::PairOp>(pair.getTriangle(), reader.narrow, writer.narrow,
                                       pair.getAxis(), pair.getFactor());
  if (writer.scale)
    matrix = b.mul(b.make<chunk::SourceOp>(writer.scale), matrix);
  return b.mul(reader.scale, matrix);
}

Value rescale(chunk::MatmulOp matmul, Axis key, Algebra &b) {
  Scaled tokens = scaled(matmul.getTokens(), key, b);
  if (!tokens.scale)
    return {};
  Value matrix = b.mul(b.make<chunk::SourceOp>(tokens.scale), matmul.getMatrix());
  return b.matmul(matrix, tokens.narrow);
}

Value rescale(const Product &product, Axis key, Algebra &b) {
  Scaled right = scaled(product.right, key, b);
  if (!right.scale)
    return {};
  if (product.axis == kTime)
    return b.contract(right.narrow, b.mul(right.scale, product.left), kTime);
  return b.mul(right.scale, b.contract(right.narrow, product.left, key));
}

void scaleOperandsForF16(const ChunkProblem &problem) {
  AxisAnalysis axes(problem.func);
  for (Operation &op : problem.loop.getBody()->without_terminator()) {
    Algebra b(&op, axes);
    Value replacement;
    if (auto pair = dyn_cast<chunk::PairOp>(op))
      replacement = rescale(pair, problem.key, b);
    else if (auto matmul = dyn_cast<chunk::MatmulOp>(op))
      replacement = rescale(matmul, problem.key, b);
    else if (std::optional<Product> product = problem.productOf(&op, axes))
      replacement = rescale(*product, problem.key, b);
    if (replacement)
      op.getResult(0).replaceAllUsesWith(replacement);
  }
}

LogicalResult scaleForF16(FuncOp func) {
  if (!plan::scalesOperands(func) || !isa<chunk::LoopOp>(findRecurrence(func)))
    return success();
  FailureOr<Target> target = Target::of(func);
  if (failed(target))
    return failure();
  if (std::optional<Obstacle> obstacle = ChunkProblem::checkDecisions(func, *target))
    return blockForm(func, *obstacle);
  scaleOperandsForF16(ChunkProblem::of(func, plan::Supply::Ring));
  return normalize(func);
}

} // namespace
} // namespace recurc::schedule

namespace recurc {

#define GEN_PASS_DEF_CHUNKSCALEF16
#include "lowering/schedule/Passes.h.inc"

namespace {

struct ChunkScaleF16 : impl::ChunkScaleF16Base<ChunkScaleF16> {
  void runOnOperation() override {
    if (failed(forEachFunction(getOperation(), schedule::scaleForF16)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
