// Decays without division.
//
// A chunk needs products of the factors f over ranges of its tokens, above all
//
//     D[i, j] = Π f[m] over j < m ≤ i.
//
// The usual way is prefix[i] / prefix[j], or a difference of logarithms. That fails where a factor
// is zero or negative, or where a prefix underflows. So the products here are built by multiplying
// alone.
//
// THE BUTTERFLY. Cut the chunk into aligned blocks of h tokens. Within its block, token i has
//
//     prefix[i]  the product from the block's start through i,
//     before[i]  the same without f[i],
//     suffix[i]  the product from i + 1 to the block's end,
//     total[i]   the product over the whole block.
//
// To double h, each token fetches other[i] = total[i xor h], by a warp shuffle or from another of
// its thread's registers. The later half of the new block multiplies `prefix` and `before` by it,
// the earlier half multiplies `suffix` by it, and both multiply `total`. With f = a, b, c, d:
//
//     h | other       | prefix        | before     | suffix     | total
//     1 |             | a b  c   d    | 1 1 1  1   | 1   1  1 1 | a  b  c  d
//     2 | b  a  d  c  | a ab c   cd   | 1 a 1  c   | b   1  d 1 | ab ab cd cd
//     4 | cd cd ab ab | a ab abc abcd | 1 a ab abc | bcd cd d 1 | abcd in all four
//
// The last row holds the results of `chunk.decay`.
//
// ONE MASKED PRODUCT FOR EACH BIT. With a decay for each key, a pair is
//
//     P[i, j] = Σ_k reader[i, k] writer[j, k] D[i, j, k].
//
// Tensor cores can compute that only if D is a factor for i times a factor for j. Let h be the
// highest bit in which i > j differ. Then j and i lie in neighbouring blocks of h tokens, and the
// range j < m ≤ i is the end of j's block followed by the start of i's. So, from row h of the
// table,
//
//     D[i, j] = prefix[i] · suffix[j].
//
//     D     | j = 0           j = 1           j = 2
//     i = 1 | b · 1  (h = 1)
//     i = 2 | c · b  (h = 2)  c · 1  (h = 2)
//     i = 3 | cd · b (h = 2)  cd · 1 (h = 2)  d · 1  (h = 1)
//
// For each h, Pairs.cpp therefore computes (reader ⊙ prefix) (writer ⊙ suffix)ᵀ, and keeps the
// entries whose highest differing bit is h. The diagonal has no decay, and comes from reader ·
// writerᵀ. An `early` pair leaves out f[i], so it takes `before` in place of `prefix`.
//
// A decay that all keys share needs no such split; see PrepareRole::decayBetweenTokens.
#include "lowering/emit/chunked/Role.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {

Value Role::orderAlong(Axis axis, LayoutAttr layout) {
  Value index = indexAlong(axis, layout);
  return problem.work.reverse ? b.bitXor(index, splat(b.i32(problem.chunk - 1), layout)) : index;
}

Value Role::isLaterHalf(int distance, LayoutAttr layout) {
  LayoutAttr tokens = project(layout, {kTime});
  Value bit = splat(b.i32(distance), tokens);
  return broadcast(b.equal(b.bitAnd(orderAlong(kTime, tokens), bit), bit), layout);
}

Value Role::paddedFactor(Value factor, LayoutAttr layout) {
  Value tile = emit(factor, layout);
  // Along T, exp(x) needs no mask if x is zero on padding.
  auto power = factor.getDefiningOp<math::ExpOp>();
  if (!power || axes.of(factor).features().empty() ||
      problem.paddingOf(power.getOperand(), axes) != Padding::Zero)
    tile = fillPadding(tile, kTime, 1);
  return llvm::is_contained(layout.axes(), kernel.nameOf(key)) ? fillPadding(tile, key, 1) : tile;
}

Role::BlockProducts Role::blockProducts(Value factor, LayoutAttr layout, int length) {
  constexpr std::array kFields{&BlockProducts::prefix, &BlockProducts::before,
                               &BlockProducts::suffix, &BlockProducts::total,
                               &BlockProducts::other};
  // Each field at each length is cached under a tag of its own.
  auto tagOf = [&](size_t field) {
    return static_cast<int>(kFirstBlockProduct + kFields.size() * length + field);
  };
  BlockProducts blocks;
  for (auto [index, field] : llvm::enumerate(kFields))
    blocks.*field = recall(factor, layout, tagOf(index));
  if (blocks.prefix)
    return blocks;
  if (length == 1) {
    Value tile = paddedFactor(factor, layout), one = splat(1, layout);
    blocks = {tile, one, one, tile, one};
  } else {
    BlockProducts half = blockProducts(factor, layout, length / 2);
    Value other = b.make<tile::ExchangeOp>(half.total, axes.name(kTime), length / 2);
    Value isLater = isLaterHalf(length / 2, layout);
    blocks = {b.select(isLater, b.mulf(half.prefix, other), half.prefix),
              b.select(isLater, b.mulf(half.before, other), half.before),
              b.select(isLater, half.suffix, b.mulf(half.suffix, other)), b.mulf(half.total, other),
              other};
  }
  for (auto [index, field] : llvm::enumerate(kFields))
    remember(factor, blocks.*field, tagOf(index));
  return blocks;
}

Value Role::produceDecay(chunk::DecayOp decay, LayoutAttr layout) {
  BlockProducts blocks = blockProducts(decay.getFactor(), layout,
                                       static_cast<int>(decay.getWithin().value_or(problem.chunk)));
  switch (decay.getSpan()) {
  case chunk::Span::Prefix:
    return blocks.prefix;
  case chunk::Span::Before:
    return blocks.before;
  case chunk::Span::Suffix:
    return blocks.suffix;
  case chunk::Span::Total:
    break;
  }
  // Every token holds the same total, so this only drops the axis T.
  return reduce(tile::Combiner::Any, blocks.total, kTime);
}

} // namespace recurc::emit
