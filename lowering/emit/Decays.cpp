// Running products of a decay, in whichever role has its axes.
#include "lowering/emit/Role.h"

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

/// Padding neither decays nor grows.
Value Role::paddedFactor(Value factor, LayoutAttr layout) {
  Value tile = emit(factor, layout);
  auto power = factor.getDefiningOp<math::ExpOp>();
  if (!power || axes.of(factor).features().empty() ||
      problem.paddingOf(power.getOperand(), axes) != Padding::Zero)
    tile = fillPadding(tile, kTime, 1);
  return llvm::is_contained(layout.axes(), kernel.nameOf(key)) ? fillPadding(tile, key, 1) : tile;
}

/// A butterfly: each step joins two blocks, and each half takes the other's total.
Role::Blocks Role::blocksOf(Value factor, LayoutAttr layout, int length) {
  constexpr std::array kFields{&Blocks::head, &Blocks::before, &Blocks::tail, &Blocks::total,
                               &Blocks::other};
  auto partOf = [&](size_t field) {
    return static_cast<int>(kBlocks + kFields.size() * length + field);
  };
  Blocks blocks;
  for (auto [index, field] : llvm::enumerate(kFields))
    blocks.*field = recall(factor, layout, partOf(index));
  if (blocks.head)
    return blocks;
  if (length == 1) {
    Value tile = paddedFactor(factor, layout), one = splat(1, layout);
    blocks = {tile, one, one, tile, one};
  } else {
    Blocks half = blocksOf(factor, layout, length / 2);
    Value other = b.make<tile::ExchangeOp>(half.total, axes.name(kTime), length / 2);
    Value isLater = isLaterHalf(length / 2, layout);
    blocks = {b.select(isLater, b.mulf(half.head, other), half.head),
              b.select(isLater, b.mulf(half.before, other), half.before),
              b.select(isLater, half.tail, b.mulf(half.tail, other)), b.mulf(half.total, other),
              other};
  }
  for (auto [index, field] : llvm::enumerate(kFields))
    remember(factor, blocks.*field, partOf(index));
  return blocks;
}

Value Role::produceDecay(chunk::DecayOp decay, LayoutAttr layout) {
  Blocks blocks = blocksOf(decay.getFactor(), layout,
                           static_cast<int>(decay.getWithin().value_or(problem.chunk)));
  switch (decay.getSpan()) {
  case chunk::Span::Prefix:
    return blocks.head;
  case chunk::Span::Before:
    return blocks.before;
  case chunk::Span::Suffix:
    return blocks.tail;
  case chunk::Span::Total:
    break;
  }
  return reduce(tile::Combiner::Any, blocks.total, kTime);
}

} // namespace recurc::emit
