// Decays, and the matrices between tokens. Nothing here takes a logarithm or divides by a decay, so
// factors may be zero, negative or as small as they like.
#include "lowering/schedule/PrepareRole.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::schedule {

/// Padding neither decays nor grows.
Value PrepareRole::paddedFactor(Value factor, LayoutAttr layout) {
  Value tile = fillPadding(emit(factor, layout), kTime, 1);
  return layout == byPanel ? fillPadding(tile, key, 1) : tile;
}

Value PrepareRole::isUpperHalf(int distance, LayoutAttr layout) {
  LayoutAttr tokens = project(layout, {kTime});
  Value bit = splat(b.i32(distance), tokens);
  return broadcast(b.equal(b.bitAnd(indexAlong(kTime, tokens), bit), bit), layout);
}

/// A butterfly: each step joins two blocks, and each half takes the other's total.
PrepareRole::Blocks PrepareRole::blocksOf(Value factor, LayoutAttr layout, int length) {
  int part = kBlocks + 3 * length;
  if (Value head = recall(factor, layout, part))
    return {head, recall(factor, layout, part + 1), recall(factor, layout, part + 2)};
  Blocks blocks;
  if (length == 1) {
    Value tile = paddedFactor(factor, layout);
    blocks = {tile, splat(1, layout), tile};
  } else {
    Blocks half = blocksOf(factor, layout, length / 2);
    Value other = b.make<tile::ExchangeOp>(half.total, axes.name(kTime), length / 2);
    Value isUpper = isUpperHalf(length / 2, layout);
    blocks = {b.select(isUpper, b.mulf(half.head, other), half.head),
              b.select(isUpper, half.tail, b.mulf(half.tail, other)), b.mulf(half.total, other)};
  }
  return {remember(factor, blocks.head, part), remember(factor, blocks.tail, part + 1),
          remember(factor, blocks.total, part + 2)};
}

Value PrepareRole::multiply(Value left, Value right, Value addend, LayoutAttr result) {
  tile::Atom atom = schedule.atom == tile::Atom::Warpgroup ? tile::Atom::Warp : schedule.atom;
  return b.make<tile::MmaOp>(result.tileOf(b.getF32Type()), atom, left, right, addend,
                             isa<BufferType>(right.getType()));
}

/// Adds one panel of keys to each pair. With a decay for each key, tokens i > j first differ in
/// some bit h, and their decay is head[i] · tail[j] in blocks of h. That is one product for each h.
Code::Values PrepareRole::pairsOfPanel(ArrayRef<chunk::PairOp> pairs, ValueRange sums) {
  auto plain = [&](Value value) {
    if (!isStoredOperand(value))
      return asOperand(summand(value, byPanel, key));
    Value buffer = view(inputSlot(value));
    return b.make<tile::LoadOp>(byPanel.tileOf(problem.operand), buffer, origins()[key]);
  };
  auto isSplit = [&](chunk::PairOp pair) {
    return pair.getFactor() && axes.of(pair.getFactor()).has(key);
  };
  Code::Values parts(pairs.size());
  for (auto [index, entry] : llvm::enumerate(pairs)) {
    chunk::PairOp pair = entry;
    if (isSplit(pair) && pair.getTriangle() == chunk::Triangle::Strict)
      continue;
    Value reader = plain(pair.getReader());
    parts[index] =
        multiply(reader, plain(pair.getWriter()), isSplit(pair) ? Value() : sums[index], bySource);
  }
  for (int bit = 1; bit < schedule.chunk; bit *= 2) {
    for (auto [index, entry] : llvm::enumerate(pairs)) {
      chunk::PairOp pair = entry;
      if (!isSplit(pair))
        continue;
      Blocks blocks = blocksOf(pair.getFactor(), byPanel, bit);
      Value reader = asOperand(b.mulf(summand(pair.getReader(), byPanel, key), blocks.head));
      Value writer = asOperand(b.mulf(summand(pair.getWriter(), byPanel, key), blocks.tail));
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
Value PrepareRole::decayBetweenTokens(Value factor) {
  if (Value known = recall(factor, bySource, kDecayMatrix))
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

  Value exponentTotal = exponent, mantissaTotal = mantissa;
  for (int bit = 1; bit < schedule.chunk; bit *= 2) {
    Value isUpper = isUpperHalf(bit, byLane);
    Value added = b.make<tile::ExchangeOp>(exponentTotal, axes.name(kTime), bit);
    Value multiplied = b.make<tile::ExchangeOp>(mantissaTotal, axes.name(kTime), bit);
    exponent = b.select(isUpper, b.addf(exponent, added), exponent);
    mantissa = b.select(isUpper, b.mulf(mantissa, multiplied), mantissa);
    exponentTotal = b.addf(exponentTotal, added);
    mantissaTotal = b.mulf(mantissaTotal, multiplied);
  }
  Slot exponents = stash(exponent), mantissas = stash(mantissa);
  Slot reciprocals = stash(b.make<arith::DivFOp>(splat(1, byLane), mantissa));
  Value later = loadAlong(kTime, exponents, bySource);
  Value power = b.make<math::Exp2Op>(b.subf(later, loadAlong(kSource, exponents, bySource)));
  Value numerator = loadAlong(kTime, mantissas, bySource);
  Value ratio = b.mulf(numerator, loadAlong(kSource, reciprocals, bySource));
  return remember(factor, b.mulf(power, ratio), kDecayMatrix);
}

Value PrepareRole::finishPair(chunk::PairOp pair, Value sum) {
  if (pair.getFactor() && !axes.of(pair.getFactor()).has(key))
    sum = b.mulf(sum, decayBetweenTokens(pair.getFactor()));
  return keepTriangle(sum, pair.getTriangle());
}

Value PrepareRole::keepTriangle(Value matrix, chunk::Triangle triangle) {
  Value i = indexAlong(kTime, bySource), j = indexAlong(kSource, bySource);
  Value isKept = triangle == chunk::Triangle::Strict ? b.less(j, i) : b.atLeast(i, j);
  return b.select(isKept, matrix, splat(0, bySource));
}

} // namespace recurc::schedule
