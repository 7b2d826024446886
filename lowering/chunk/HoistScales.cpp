// Moves each token's scalars out of the operands of matrix products. An operand that is an input
// goes from shared memory to the tensor cores as it is stored. One that is computed, even as β k,
// has to be loaded into registers, multiplied and rounded to 16 bits first.
#include "lowering/chunk/HoistScales.h"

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

/// Products that are nested deeper are not searched for scales. The search does not remember its
/// results, so each level may double its time.
constexpr int kMaxProductDepth = 12;

Scaled factorOutScale(Value value, Algebra &b, int depth = 0) {
  if (b.axes.of(value).features().empty())
    return {value, {}};
  Operation *op = depth < kMaxProductDepth ? value.getDefiningOp() : nullptr;
  if (isa_and_present<arith::MulFOp>(op)) {
    Scaled x = factorOutScale(op->getOperand(0), b, depth + 1),
           y = factorOutScale(op->getOperand(1), b, depth + 1);
    if (x.scale || y.scale)
      return {b.mul(x.scale, y.scale), b.mul(x.rest, y.rest)};
  }
  if (isa_and_present<arith::NegFOp>(op)) {
    Scaled x = factorOutScale(op->getOperand(0), b, depth + 1);
    return {b.sub({}, b.orOne(x.scale)), x.rest};
  }
  if (isa_and_present<arith::DivFOp>(op) && b.axes.of(op->getOperand(1)).features().empty()) {
    Scaled x = factorOutScale(op->getOperand(0), b, depth + 1);
    return {b.make<arith::DivFOp>(b.orOne(x.scale), op->getOperand(1)), x.rest};
  }
  return {{}, value};
}

/// pair(α r, β k)[i, j] = α[i] β[j] pair(r, k)[i, j]. This and the rewrites below return the op's
/// replacement, or null if they do not apply.
Value hoistFromPair(chunk::PairOp pair, Algebra &b) {
  Scaled reader = factorOutScale(pair.getReader(), b), writer = factorOutScale(pair.getWriter(), b);
  if (!reader.rest || !writer.rest || (!reader.scale && !writer.scale))
    return {};
  Value bare = b.make<chunk::PairOp>(pair.getTriangle(), reader.rest, writer.rest, pair.getAxis(),
                                     pair.getFactor());
  if (writer.scale)
    bare = b.mul(b.make<chunk::SourceOp>(writer.scale), bare);
  return b.mul(reader.scale, bare);
}

/// M (β v) = (M[i, j] β[j]) v, where v is an input. M is computed anyway, and v then needs neither
/// rounding nor splitting into two bf16 parts.
Value hoistFromMatmul(chunk::MatmulOp matmul, Algebra &b) {
  Scaled tokens = factorOutScale(matmul.getTokens(), b);
  if (matmul.getFactor() || matmul.getTransposed() || !tokens.scale || !tokens.rest ||
      !tokens.rest.getDefiningOp<rec::InputOp>())
    return {};
  Value matrix = b.mul(b.make<chunk::SourceOp>(tokens.scale), matmul.getMatrix());
  return b.matmul(matrix, tokens.rest);
}

/// Σ_T k (β v)ᵀ = Σ_T (β k) vᵀ, where v is an input and k is computed anyway, as a decayed key is.
Value scaleKeysInstead(rec::ContractOp sum, rec::AxisSet keys, Algebra &b) {
  Value keyOperand = sum.getLhs(), other = sum.getRhs();
  if (b.axes.of(keyOperand).features() != keys)
    std::swap(keyOperand, other);
  if (sum.getAxis() != kTimeAxis || b.axes.of(keyOperand).features() != keys)
    return {};
  Scaled tokens = factorOutScale(other, b);
  if (!tokens.scale || !tokens.rest || !tokens.rest.getDefiningOp<rec::InputOp>() ||
      factorOutScale(keyOperand, b).rest.getDefiningOp<rec::InputOp>())
    return {};
  return b.contract(b.mul(tokens.scale, keyOperand), tokens.rest, rec::kTime);
}

/// Takes the scale out of the operand whose only feature axis is the key axis:
///
///     a read of the state    Σ_K (β k) S       = β Σ_K k S
///     a write to the state   Σ_T (β k) uᵀ      = Σ_T k (β u)ᵀ
///     a dot product          Σ_K (α q) (β k)   = α β Σ_K q k
Value hoistFromContraction(rec::ContractOp sum, rec::AxisSet keys, Algebra &b) {
  Value keyOperand = sum.getLhs(), other = sum.getRhs();
  if (b.axes.of(keyOperand).features() != keys)
    std::swap(keyOperand, other);
  if (b.axes.of(keyOperand).features() != keys)
    return {};
  Scaled scaled = factorOutScale(keyOperand, b);
  if (b.axes.of(other).features().within(keys)) { // a dot product
    Scaled second = factorOutScale(other, b);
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
  // The key axis is the feature axis that the loop sums over, other than the state's rows.
  rec::AxisSet keys;
  for (Operation &op : body)
    if (auto axis = op.getAttrOfType<StringAttr>("axis"))
      keys = (keys | rec::AxisSet{axes.axis(axis)}).features();
  StringAttr rows = plan::Work::of(func).rows;
  if (rows)
    keys = keys - rec::AxisSet{axes.axis(rows)};
  plan::PrecisionAttr precision = plan::precisionOf(func);
  bool hasTwoParts = precision && precision.getTwoParts();
  bool has16BitOperands = precision && !precision.getOperand().isF32();
  // Only the scans of a backward pass name their rows. There, moving a scale from the update to the
  // key leaves one operand fewer to round to 16 bits. That gains nothing if the step has an
  // inverse: the updates are then computed and rounded anyway, and the warps that prepare keys are
  // busy.
  bool mayScaleKeys =
      rows && has16BitOperands && !hasTwoParts && body.getOps<chunk::InverseOp>().empty();
  // Once a write takes its update as it is stored, the matmuls after it should do the same, or the
  // scaled update would still have to be computed for them.
  bool hoistsFromMatmuls = hasTwoParts;
  for (Operation &op : body) {
    Algebra b(&op, axes);
    Value hoisted;
    if (auto pair = dyn_cast<chunk::PairOp>(op)) {
      hoisted = hoistFromPair(pair, b);
    } else if (auto matmul = dyn_cast<chunk::MatmulOp>(op)) {
      if (hoistsFromMatmuls)
        hoisted = hoistFromMatmul(matmul, b);
    } else if (isa<rec::ContractOp>(op) && keys.size() == 1) {
      auto sum = cast<rec::ContractOp>(op);
      if (mayScaleKeys)
        hoisted = scaleKeysInstead(sum, keys, b);
      if (hoisted)
        hoistsFromMatmuls = true;
      else
        hoisted = hoistFromContraction(sum, keys, b);
    }
    if (hoisted)
      op.getResult(0).replaceAllUsesWith(hoisted);
  }
}

/// In a map, a pair reads both operands from shared memory, so it has its scales moved out. A
/// product with a state takes its tokens from registers, where a scale costs little, unless the
/// decay has a feature axis. Those products are transposed, with the tokens on the right.
void hoistInMap(rec::FuncOp func) {
  Block &body = *cast<chunk::LoopOp>(rec::findRecurrence(func)).getBody();
  rec::AxisAnalysis axes(func);
  bool isTransposed = !body.getOps<chunk::DecayAdjointOp>().empty();
  rec::Axis rows = axes.axis(plan::Work::of(func).rows);
  for (Operation &op : body) {
    Algebra b(&op, axes);
    Value hoisted;
    if (auto pair = dyn_cast<chunk::PairOp>(op))
      hoisted = hoistFromPair(pair, b);
    else if (isTransposed && axes.summedBy(&op).has(rows) && isa<rec::ContractOp>(op))
      hoisted = hoistFromContraction(cast<rec::ContractOp>(op), {rows}, b);
    if (hoisted)
      op.getResult(0).replaceAllUsesWith(hoisted);
  }
}

LogicalResult visit(rec::FuncOp func) {
  if (!isa<chunk::LoopOp>(rec::findRecurrence(func)))
    return success();
  if (plan::isChunkMap(func))
    hoistInMap(func);
  else
    hoistScales(func);
  return normalize(func);
}

} // namespace

Value ScaleHoister::hoist(Value product) {
  if (auto pair = product.getDefiningOp<chunk::PairOp>())
    return hoist(pair);
  auto sum = product.getDefiningOp<rec::ContractOp>();
  Value hoisted = sum ? hoistFromContraction(sum, {key}, b) : Value();
  return hoisted ? hoisted : product;
}

Value ScaleHoister::hoist(chunk::PairOp pair) {
  auto split = [&](Value operand) {
    auto [found, isNew] = operands.try_emplace(operand);
    if (isNew) {
      Scaled scaled = factorOutScale(operand, b);
      found->second =
          scaled.rest ? std::pair(scaled.scale, scaled.rest) : std::pair(Value(), operand);
    }
    return found->second;
  };
  auto [readerScale, reader] = split(pair.getReader());
  auto [writerScale, writer] = split(pair.getWriter());
  // The early decay is zero on the diagonal, and otherwise the pair is.
  bool isEarly = pair.getTriangle() == chunk::Triangle::Early;
  Value bare = b.make<chunk::PairOp>(isEarly ? chunk::Triangle::Strict : pair.getTriangle(), reader,
                                     writer, pair.getAxis(), Value());
  Value &decay = decays[{pair.getFactor(), isEarly ? 1 : 0}];
  if (!decay && pair.getFactor())
    decay = b.make<chunk::BetweenOp>(pair.getFactor(), isEarly);
  Value &weight = weights[{writerScale, decay}];
  if (!weight)
    weight = b.mul(writerScale ? b.make<chunk::SourceOp>(writerScale) : Value(), decay);
  return b.mul(b.mul(readerScale, bare), weight);
}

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
