#include "lowering/emit/DecayEmitter.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {
namespace {

/// The fields of an f32.
constexpr uint32_t kMantissaBits = 23, kExponentMask = 255, kExponentBias = 127;
constexpr uint32_t kSignAndMantissa = 0x807fffff, kBitsOfOne = 0x3f800000;
/// The exponent that stands for a factor of zero, or a subnormal one. It is so low that the other
/// factors of a chunk cannot bring the product back from underflow.
constexpr double kExponentOfZero = -16384;
/// The exponent that stands for a NaN or an infinity. It makes every product with that factor
/// infinite, and no other. A chunk's sum of 64 of them is still exact in f32.
constexpr double kExponentOfInfinity = 1 << 17;

} // namespace

LayoutAttr DecayEmitter::tokensInLanes() {
  StringAttr time = kernel.nameOf(kTime);
  SmallVector<tile::Digit> lanes;
  for (int stride = 1; stride < kWarpSize; stride *= 2)
    lanes.push_back(stride < chunkTokens ? tile::Digit{time, 2, stride} : tile::Digit());
  return LayoutAttr::of(b.getContext(), {{time, chunkTokens / kWarpSize, kWarpSize}}, lanes);
}

Value DecayEmitter::orderAlong(Axis axis, LayoutAttr layout) {
  Value index = indexAlong(axis, layout);
  return isMirrored ? b.bitXor(index, splat(b.i32(chunkTokens - 1), layout)) : index;
}

Value DecayEmitter::isLaterHalf(int distance, LayoutAttr layout) {
  LayoutAttr tokens = project(layout, {kTime});
  Value bit = splat(b.i32(distance), tokens);
  return broadcast(b.equal(b.bitAnd(orderAlong(kTime, tokens), bit), bit), layout);
}

DecayEmitter::BlockProducts DecayEmitter::blockProducts(Value factor, LayoutAttr layout,
                                                        int length) {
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

Value DecayEmitter::produceDecay(chunk::DecayOp decay, LayoutAttr layout) {
  BlockProducts blocks = blockProducts(decay.getFactor(), layout,
                                       static_cast<int>(decay.getWithin().value_or(chunkTokens)));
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

DecayEmitter::SplitDecay DecayEmitter::splitDecay(Value factor, LayoutAttr layout) {
  Value f = paddedFactor(factor, layout);
  auto word = [&](uint32_t bits) { return splat(b.i32(static_cast<int32_t>(bits)), layout); };
  Value bits = b.bitcast(f, layout.tileOf(b.getI32Type()));
  Value field = b.bitAnd(b.shiftRight(bits, word(kMantissaBits)), word(kExponentMask));
  Value isZero = b.equal(field, word(0));
  Value exponent = b.make<arith::SIToFPOp>(f.getType(), b.sub(field, word(kExponentBias)));
  exponent = b.select(isZero, splat(kExponentOfZero, layout), exponent);
  exponent =
      b.select(b.equal(field, word(kExponentMask)), splat(kExponentOfInfinity, layout), exponent);
  Value mantissa =
      b.bitcast(b.bitOr(b.bitAnd(bits, word(kSignAndMantissa)), word(kBitsOfOne)), f.getType());

  // The butterfly. `sum` and `product` are its `before`: E and M without token i.
  Value exponentTotal = exponent, mantissaTotal = mantissa, sum = splat(0, layout),
        product = splat(1, layout);
  for (int bit = 1; bit < chunkTokens; bit *= 2) {
    Value isLater = isLaterHalf(bit, layout);
    Value added = b.make<tile::ExchangeOp>(exponentTotal, axes.name(kTime), bit);
    Value multiplied = b.make<tile::ExchangeOp>(mantissaTotal, axes.name(kTime), bit);
    sum = b.select(isLater, b.addf(sum, added), sum);
    product = b.select(isLater, b.mulf(product, multiplied), product);
    exponentTotal = b.addf(exponentTotal, added);
    mantissaTotal = b.mulf(mantissaTotal, multiplied);
  }
  exponent = b.addf(sum, exponent);
  return {exponent, b.mulf(product, mantissa), sum, product};
}

/// Each block of tokens has a sum that *leaves* it: what its terms add up to at the first token
/// after it, but for that token's factor. When two blocks join, the later one's tokens receive what
/// leaves the earlier, times the factors on the way. In reverse, the two swap places.
Value DecayEmitter::produceAccumulation(chunk::AccumulateOp op, LayoutAttr layout) {
  Value leaving = fillPadding(emit(op.getTerms(), layout), kTime, 0), received = splat(0, layout);
  for (int length = 1; length < chunkTokens; length *= 2) {
    BlockProducts half = blockProducts(op.getFactor(), layout, length);
    Value otherTotal = blockProducts(op.getFactor(), layout, 2 * length).other;
    Value other = b.make<tile::ExchangeOp>(leaving, axes.name(kTime), length);
    Value isLater = isLaterHalf(length, layout);
    auto choose = [&](Value ifReceiving, Value ifSending) {
      return op.getReverse() ? b.select(isLater, ifSending, ifReceiving)
                             : b.select(isLater, ifReceiving, ifSending);
    };
    Value onTheWay = op.getReverse() ? half.suffix : half.before;
    received = choose(b.addf(received, b.mulf(onTheWay, other)), received);
    Value throughOwn = b.addf(leaving, b.mulf(other, half.total));
    leaving = choose(throughOwn, b.addf(other, b.mulf(leaving, otherTotal)));
  }
  return received;
}

} // namespace recurc::emit
