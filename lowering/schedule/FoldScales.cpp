// Every scan warp loads each vector along T that it multiplies by, and shared memory's bandwidth is
// what limits a chunked kernel. One warp prepares a chunk's matrices and vectors, so scales cost
// less there. Two rules move them:
//
//     M (s x + s y) = (M[i, j] s[j]) (x + y)
//     r (s x)       = (r s) x
//
// The delta rule's update W (β v − β prefix ⊙ read) becomes (W β) (v − prefix ⊙ read). Its output
// needs `prefix` anyway, so the scan then loads two vectors where it loaded four.
#include "lowering/rec/Rewrites.h"
#include "lowering/schedule/Passes.h"
#include "lowering/support/Algebra.h"
#include "lowering/support/Forms.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {

#define GEN_PASS_DEF_CHUNKFOLDSCALES
#include "lowering/schedule/Passes.h.inc"

namespace {

/// Deeper expressions are not searched. The search does not remember its results, so each level may
/// double its time.
constexpr int kMostDepth = 6;

bool isScale(Value value, Algebra &b) {
  return b.axes.of(value).has(kTime) && b.axes.of(value).features().empty();
}

/// The scales that are a factor of every term of the value. A product of scales counts as one too,
/// and so does a number that is the same for all tokens.
SmallVector<Value> findCommonScales(Value value, Algebra &b, int depth = 0) {
  SmallVector<Value> scales;
  if (b.axes.of(value).features().empty())
    scales.push_back(value);
  Operation *op = depth < kMostDepth ? value.getDefiningOp() : nullptr;
  auto ofOperand = [&](unsigned i) { return findCommonScales(op->getOperand(i), b, depth + 1); };
  if (isa_and_present<arith::NegFOp>(op)) {
    scales.append(ofOperand(0));
  } else if (isa_and_present<arith::MulFOp>(op)) {
    scales.append(ofOperand(0));
    scales.append(ofOperand(1));
  } else if (isa_and_present<arith::AddFOp, arith::SubFOp>(op)) {
    SmallVector<Value> ofSecond = ofOperand(1);
    llvm::copy_if(ofOperand(0), std::back_inserter(scales),
                  [&](Value x) { return llvm::is_contained(ofSecond, x); });
  }
  return scales;
}

/// The value without one of its common scales. Null stands for 1.
Value without(Value value, Value scale, Algebra &b, int depth = 0) {
  if (value == scale)
    return {};
  Operation *op = value.getDefiningOp();
  auto rest = [&](unsigned i) { return without(op->getOperand(i), scale, b, depth + 1); };
  if (isa<arith::NegFOp>(op))
    return b.sub({}, b.orOne(rest(0)));
  if (isa<arith::MulFOp>(op)) {
    bool isInFirst = llvm::is_contained(findCommonScales(op->getOperand(0), b, depth + 1), scale);
    return isInFirst ? b.mul(rest(0), op->getOperand(1)) : b.mul(op->getOperand(0), rest(1));
  }
  Value first = b.orOne(rest(0)), second = b.orOne(rest(1));
  return isa<arith::AddFOp>(op) ? b.add(first, second) : b.sub(first, second);
}

/// Each returns what replaces the op, or null.
Value foldIntoMatrix(chunk::MatmulOp op, Axis row, Algebra &b) {
  SmallVector<Value> scales = findCommonScales(op.getTokens(), b);
  if (op.getFactor() || !b.axes.of(op.getTokens()).has(row) || scales.empty())
    return {};
  const Value *varying = llvm::find_if(scales, [&](Value x) { return isScale(x, b); });
  Value scale = varying != scales.end() ? *varying : scales.front();
  Value tokens = without(op.getTokens(), scale, b);
  // A constant costs the scan no load. It is worth moving only if an input is left, which then goes
  // to the tensor cores as it is stored, without a rounding.
  if (varying == scales.end() && !(tokens && tokens.getDefiningOp<InputOp>()))
    return {};
  if (op.getTransposed())
    return b.transposedMatmul(b.mul(scale, op.getMatrix()), tokens);
  return b.matmul(b.mul(b.make<chunk::SourceOp>(scale), op.getMatrix()), tokens);
}

Value joinScales(arith::MulFOp op, Axis row, Algebra &b) {
  auto scaleFirst = [&](arith::MulFOp product) {
    return isScale(product.getLhs(), b)
               ? std::pair<Value, Value>(product.getLhs(), product.getRhs())
               : std::pair<Value, Value>(product.getRhs(), product.getLhs());
  };
  auto [outer, scaled] = scaleFirst(op);
  auto product = scaled.getDefiningOp<arith::MulFOp>();
  if (!isScale(outer, b) || !product || !product->hasOneUse() || !b.axes.of(scaled).has(row))
    return {};
  auto [inner, rest] = scaleFirst(product);
  return isScale(inner, b) ? b.mul(b.mul(outer, inner), rest) : Value();
}

template <class Op>
LogicalResult rewriteEach(FuncOp func, Value (*rewrite)(Op, Axis, Algebra &)) {
  AxisAnalysis axes(func);
  Axis row = axes.axis(plan::chunkingOf(func).getRows());
  for (auto op : cast<chunk::LoopOp>(findRecurrence(func)).getOps<Op>()) {
    Algebra b(op, axes);
    if (Value replacement = rewrite(op, row, b))
      op.replaceAllUsesWith(replacement);
  }
  return normalize(func);
}

LogicalResult foldScales(FuncOp func) {
  // In f16, a scale might take a matrix's entries out of range, unless that is watched. Kernels of
  // f32 are limited by their products instead.
  plan::PrecisionAttr precision = plan::precisionOf(func);
  plan::ChunkingAttr chunking = plan::chunkingOf(func);
  if (!chunking || !chunking.getRows() || !precision || precision.getOperand().isF32() ||
      plan::scalesOperands(func) || !isa<chunk::LoopOp>(findRecurrence(func)))
    return success();
  if (failed(rewriteEach(func, foldIntoMatrix)))
    return failure();
  return rewriteEach(func, joinScales);
}

struct ChunkFoldScales : impl::ChunkFoldScalesBase<ChunkFoldScales> {
  void runOnOperation() override {
    if (failed(forEachFunction(getOperation(), foldScales)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
