// Decays, and the matrices between tokens. Nothing here takes a logarithm or divides by a decay, so
// factors may be zero, negative or as small as they like.
#include "lowering/emit/PrepareRole.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {

Value PrepareRole::multiply(Value left, Value right, Value addend, LayoutAttr result) {
  // One warp prepares a chunk, so it cannot use an instruction that several issue together.
  tile::Atom atom = chunked.instruction.warps > 1 ? tile::Atom::Warp : chunked.instruction.atom;
  bool isBuffer = isa<BufferType>(right.getType());
  if (!isBuffer && schedule.supply == Supply::Direct) {
    Value buffer = view(buffers.passage);
    tile::SyncOp::create(b);
    tile::StoreOp::create(b, std::exchange(right, buffer), buffer, b.i32(0));
    tile::SyncOp::create(b);
  }
  return b.make<tile::MmaOp>(result.tileOf(b.getF32Type()), atom, left, right, addend, isBuffer);
}

/// The value rides the butterfly of blocksOf, which saves a product with the decays at each level.
Value PrepareRole::scaledPanel(Value value, Value factor, chunk::Span span, int length) {
  if (Value known = scaledPanels.lookup({value, factor, span, length}))
    return known;
  Value tile;
  if (length == 1) {
    tile = summand(value, byPanel, key);
    if (span == chunk::Span::Prefix)
      tile = b.mulf(tile, blocksOf(factor, byPanel, 1).total);
  } else {
    Value half = scaledPanel(value, factor, span, length / 2);
    Value joined = b.mulf(half, blocksOf(factor, byPanel, length).other),
          isLater = isLaterHalf(length / 2, byPanel);
    tile = span == chunk::Span::Suffix ? b.select(isLater, half, joined)
                                       : b.select(isLater, joined, half);
  }
  return scaledPanels[{value, factor, span, length}] = tile;
}

Value PrepareRole::continueScaling(Operation *product) {
  for (unsigned side : {0, 1}) {
    auto decay = product->getOperand(side).getDefiningOp<chunk::DecayOp>();
    Value value = product->getOperand(1 - side);
    if (decay && scaledPanels.contains({value, decay.getFactor(), decay.getSpan(), 1}))
      return scaledPanel(value, decay.getFactor(), decay.getSpan(),
                         static_cast<int>(decay.getWithin().value_or(problem.chunk)));
  }
  return {};
}

/// Adds one panel of keys to each pair. With a decay for each key, tokens i > j first differ in
/// some bit h, and their decay is head[i] · tail[j] in blocks of h. That is one product for each h.
Code::Values PrepareRole::pairsOfPanel(ArrayRef<chunk::PairOp> pairs, ValueRange sums) {
  auto plain = [&](Value value, bool isWriter) -> Code::Values {
    if (!isStoredOperand(value, key))
      return llvm::map_to_vector(partsOf(summand(value, byPanel, key), isWriter),
                                 [&](Value x) { return asOperand(x); });
    Value buffer = view(find(buffers.inputs, value));
    return {b.make<tile::LoadOp>(byPanel.tileOf(problem.operand), buffer, origins()[key])};
  };
  auto isSplit = [&](chunk::PairOp pair) {
    return pair.getFactor() && axes.of(pair.getFactor()).has(key);
  };
  Code::Values parts(pairs.size());
  for (auto [index, entry] : llvm::enumerate(pairs)) {
    chunk::PairOp pair = entry;
    if (isSplit(pair) && pair.getTriangle() != chunk::Triangle::Lower)
      continue;
    Code::Values readers = plain(pair.getReader(), false), writers = plain(pair.getWriter(), true);
    parts[index] = isSplit(pair) ? Value() : sums[index];
    for (size_t r = 0; r < readers.size(); ++r)
      for (size_t w = 0; w < writers.size() && r + w < 2; ++w)
        parts[index] = multiply(readers[r], writers[w], parts[index], bySource);
  }
  for (int bit = 1; bit < problem.chunk; bit *= 2) {
    for (auto [index, entry] : llvm::enumerate(pairs)) {
      chunk::PairOp pair = entry;
      if (!isSplit(pair))
        continue;
      chunk::Span span =
          pair.getTriangle() == chunk::Triangle::Early ? chunk::Span::Before : chunk::Span::Prefix;
      Value reader = asOperand(scaledPanel(pair.getReader(), pair.getFactor(), span, bit));
      Value writer =
          asOperand(scaledPanel(pair.getWriter(), pair.getFactor(), chunk::Span::Suffix, bit));
      Value level = multiply(reader, writer, {}, bySource);
      // Higher bits overwrite lower ones, and the triangle is cut out at the end.
      Value i = indexAlong(kTime, bySource), mask = splat(b.i32(bit), bySource);
      Value differs = b.equal(b.bitAnd(b.bitXor(i, indexAlong(kSource, bySource)), mask), mask);
      parts[index] = parts[index] ? b.select(differs, level, parts[index]) : level;
    }
  }
  for (auto [index, pair] : llvm::enumerate(pairs))
    if (isSplit(pair))
      parts[index] = b.addf(sums[index], parts[index]);
  return parts;
}

/// D[i, j] = Π f[m] over j < m ≤ i. With f = mantissa · 2^exponent, the exponents add up exactly
/// and the mantissas' product stays within 1 and 2^64, so D = 2^(E[i] − E[j]) · M[i] / M[j].
Value PrepareRole::decayBetweenTokens(Value factor, bool isEarly) {
  Part part = isEarly ? kEarlyDecayMatrix : kDecayMatrix;
  if (Value known = recall(factor, bySource, part))
    return known;
  Value f = paddedFactor(factor, byLane);
  auto word = [&](uint32_t bits) { return splat(b.i32(static_cast<int32_t>(bits)), byLane); };
  Value bits = b.bitcast(f, byLane.tileOf(b.getI32Type()));
  Value field = b.bitAnd(b.shiftRight(bits, word(23)), word(255));
  // Zero gets an exponent so low that no product comes back from it. f − f passes on a NaN.
  Value isZero = b.equal(field, word(0));
  Value exponent = b.make<arith::SIToFPOp>(f.getType(), b.sub(field, word(127)));
  exponent = b.select(isZero, splat(-16384, byLane), exponent);
  Value mantissa =
      b.bitcast(b.bitOr(b.bitAnd(bits, word(0x807fffff)), word(0x3f800000)), f.getType());
  mantissa = b.addf(mantissa, b.subf(f, f));

  // Both sums first leave out the token's own factor.
  Value exponentTotal = exponent, mantissaTotal = mantissa, sum = splat(0, byLane),
        product = splat(1, byLane);
  for (int bit = 1; bit < problem.chunk; bit *= 2) {
    Value isLater = isLaterHalf(bit, byLane);
    Value added = b.make<tile::ExchangeOp>(exponentTotal, axes.name(kTime), bit);
    Value multiplied = b.make<tile::ExchangeOp>(mantissaTotal, axes.name(kTime), bit);
    sum = b.select(isLater, b.addf(sum, added), sum);
    product = b.select(isLater, b.mulf(product, multiplied), product);
    exponentTotal = b.addf(exponentTotal, added);
    mantissaTotal = b.mulf(mantissaTotal, multiplied);
  }
  exponent = b.addf(sum, exponent), mantissa = b.mulf(product, mantissa);
  Placement exponents = stash(exponent), mantissas = stash(isEarly ? product : mantissa);
  Placement reciprocals = stash(b.make<arith::DivFOp>(splat(1, byLane), mantissa));
  Value later = loadAlong(kTime, isEarly ? stash(sum) : exponents, bySource);
  Value power = b.make<math::Exp2Op>(b.subf(later, loadAlong(kSource, exponents, bySource)));
  Value numerator = loadAlong(kTime, mantissas, bySource);
  Value ratio = b.mulf(numerator, loadAlong(kSource, reciprocals, bySource));
  return remember(factor, b.mulf(power, ratio), part);
}

Value PrepareRole::produceLevel(chunk::LevelOp op) {
  Value i = indexAlong(kTime, bySource), differing = b.bitXor(i, indexAlong(kSource, bySource));
  auto bit = static_cast<int>(op.getBit());
  Value highest = b.bitAnd(differing, splat(b.i32(-std::max(bit, 1)), bySource));
  Value isOnLevel = b.equal(highest, splat(b.i32(bit), bySource)),
        matrix = emit(op.getMatrix(), bySource);
  return b.select(isOnLevel, matrix, splat(0, bySource));
}

Value PrepareRole::finishPair(chunk::PairOp pair, Value sum) {
  if (pair.getFactor() && !axes.of(pair.getFactor()).has(key))
    sum = b.mulf(
        sum, decayBetweenTokens(pair.getFactor(), pair.getTriangle() == chunk::Triangle::Early));
  return keepTriangle(sum, pair.getTriangle());
}

Value PrepareRole::keepTriangle(Value matrix, chunk::Triangle triangle) {
  Value i = orderAlong(kTime, bySource), j = orderAlong(kSource, bySource);
  Value isKept = triangle == chunk::Triangle::Lower ? b.atLeast(i, j) : b.less(j, i);
  matrix = b.select(isKept, matrix, splat(0, bySource));
  // In reverse the padding comes first, so the triangle does not cut it off.
  return problem.work.reverse ? fillPadding(fillPadding(matrix, kSource, 0), kTime, 0) : matrix;
}

} // namespace recurc::emit
