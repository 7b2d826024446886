#include "lowering/chunk/Passes.h"
#include "lowering/rec/Rewrites.h"
#include "lowering/support/Algebra.h"
#include "lowering/support/Forms.h"

using namespace mlir;

namespace recurc {
namespace {

/// value = scale · rest, where the scale has no feature axis. Either may be null.
struct Scaled {
  Value scale, rest;
};

/// Products that are nested deeper stay whole, since each level may double the work.
constexpr int kDeepestProduct = 12;

Scaled split(Value value, Algebra &b, int depth = 0) {
  if (b.axes.of(value).features().empty())
    return {value, {}};
  Operation *op = depth < kDeepestProduct ? value.getDefiningOp() : nullptr;
  if (isa_and_present<arith::MulFOp>(op)) {
    Scaled x = split(op->getOperand(0), b, depth + 1), y = split(op->getOperand(1), b, depth + 1);
    if (x.scale || y.scale)
      return {b.mul(x.scale, y.scale), b.mul(x.rest, y.rest)};
  }
  if (isa_and_present<arith::NegFOp>(op)) {
    Scaled x = split(op->getOperand(0), b, depth + 1);
    return {b.sub({}, b.orOne(x.scale)), x.rest};
  }
  if (isa_and_present<arith::DivFOp>(op) && b.axes.of(op->getOperand(1)).features().empty()) {
    Scaled x = split(op->getOperand(0), b, depth + 1);
    return {b.make<arith::DivFOp>(b.orOne(x.scale), op->getOperand(1)), x.rest};
  }
  return {{}, value};
}

Value hoistFromPair(chunk::PairOp pair, Algebra &b) {
  Scaled reader = split(pair.getReader(), b), writer = split(pair.getWriter(), b);
  if (!reader.rest || !writer.rest || (!reader.scale && !writer.scale))
    return {};
  Value bare = b.make<chunk::PairOp>(pair.getTriangle(), reader.rest, writer.rest, pair.getAxis(),
                                     pair.getFactor());
  if (writer.scale)
    bare = b.mul(b.make<chunk::SourceOp>(writer.scale), bare);
  return b.mul(reader.scale, bare);
}

/// A stored operand is neither rounded nor split, so the matrix takes its scale.
Value hoistFromMatmul(chunk::MatmulOp matmul, Algebra &b) {
  Scaled tokens = split(matmul.getTokens(), b);
  if (matmul.getFactor() || !tokens.scale || !tokens.rest ||
      !tokens.rest.getDefiningOp<rec::InputOp>())
    return {};
  Value matrix = b.mul(b.make<chunk::SourceOp>(tokens.scale), matmul.getMatrix());
  return b.make<chunk::MatmulOp>(matrix, tokens.rest, Value(), false);
}

/// Likewise in a sum over tokens, where the tile with the keys is computed anyway. Null otherwise.
Value scaleKeysInstead(rec::ContractOp sum, rec::AxisSet keys, Algebra &b) {
  Value tile = sum.getLhs(), other = sum.getRhs();
  if (b.axes.of(tile).features() != keys)
    std::swap(tile, other);
  if (sum.getAxis() != kTimeAxis || b.axes.of(tile).features() != keys)
    return {};
  Scaled tokens = split(other, b);
  if (!tokens.scale || !tokens.rest || !tokens.rest.getDefiningOp<rec::InputOp>() ||
      split(tile, b).rest.getDefiningOp<rec::InputOp>())
    return {};
  return b.contract(b.mul(tokens.scale, tile), tokens.rest, rec::kTime);
}

/// The operand that has the key axis alone is the tile. Its scale moves to the result of a read, or
/// to the other operand of a sum over tokens.
Value hoistFromContraction(rec::ContractOp sum, rec::AxisSet keys, Algebra &b) {
  Value tile = sum.getLhs(), other = sum.getRhs();
  if (b.axes.of(tile).features() != keys)
    std::swap(tile, other);
  if (b.axes.of(tile).features() != keys)
    return {};
  Scaled scaled = split(tile, b);
  if (b.axes.of(other).features().within(keys)) { // a sum within one token
    Scaled second = split(other, b);
    if (sum.getAxis() == kTimeAxis || !second.rest || (!scaled.scale && !second.scale))
      return {};
    return b.mul(b.mul(scaled.scale, second.scale),
                 b.contract(scaled.rest, second.rest, b.axes.axis(sum.getAxis())));
  }
  if (!scaled.scale)
    return {};
  rec::Axis axis = b.axes.axis(sum.getAxis());
  if (axis == rec::kTime)
    return b.contract(scaled.rest, b.mul(scaled.scale, other), axis);
  return b.mul(scaled.scale, b.contract(scaled.rest, other, axis));
}

void hoistScales(rec::FuncOp func) {
  Block &body = *cast<chunk::LoopOp>(rec::findRecurrence(func)).getBody();
  rec::AxisAnalysis axes(func);
  rec::AxisSet keys;
  for (Operation &op : body)
    if (auto axis = op.getAttrOfType<StringAttr>("axis"))
      keys = (keys | rec::AxisSet{axes.axis(axis)}).features();
  StringAttr rows = plan::Work::of(func).rows;
  if (rows)
    keys = keys - rec::AxisSet{axes.axis(rows)};
  plan::PrecisionAttr precision = plan::precisionOf(func);
  bool hasTwoParts = precision && precision.getTwoParts();
  bool isNarrow = precision && !precision.getOperand().isF32();
  // A scan of the backward pass, which names its rows, rounds one operand fewer if the keys take
  // the scale. With feedback the updates are rounded anyway, and the prepare warps have enough to
  // do.
  bool mayScaleKeys = rows && isNarrow && !hasTwoParts && body.getOps<chunk::InverseOp>().empty();
  bool keepsTokens = hasTwoParts;
  for (Operation &op : body) {
    Algebra b(&op, axes);
    Value hoisted;
    if (auto pair = dyn_cast<chunk::PairOp>(op)) {
      hoisted = hoistFromPair(pair, b);
    } else if (auto matmul = dyn_cast<chunk::MatmulOp>(op); matmul && keepsTokens) {
      hoisted = hoistFromMatmul(matmul, b);
    } else if (auto sum = dyn_cast<rec::ContractOp>(op); sum && keys.size() == 1) {
      hoisted = mayScaleKeys ? scaleKeysInstead(sum, keys, b) : Value();
      keepsTokens |= static_cast<bool>(hoisted);
      hoisted = hoisted ? hoisted : hoistFromContraction(sum, keys, b);
    }
    if (hoisted)
      op.getResult(0).replaceAllUsesWith(hoisted);
  }
}

LogicalResult visit(rec::FuncOp func) {
  if (!isa<chunk::LoopOp>(rec::findRecurrence(func)))
    return success();
  hoistScales(func);
  return normalize(func);
}

} // namespace

#define GEN_PASS_DEF_CHUNKHOISTSCALES
#include "lowering/chunk/Passes.h.inc"

namespace {

struct ChunkHoistScales : impl::ChunkHoistScalesBase<ChunkHoistScales> {
  void runOnOperation() override {
    if (failed(forEachFunction(getOperation(), visit)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
