#include "lowering/emit/Role.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {

Role::Role(ChunkedKernel &chunked)
    : TileEmitter(chunked.kernel), chunked(chunked), problem(chunked.problem),
      schedule(chunked.schedule), buffers(chunked.buffers), key(problem.key), row(problem.row),
      hasSlot(schedule.supply != Supply::Direct) {
  origins() = chunked.origins;
}

void Role::enterChunk(Value step) {
  Value chunk = chunked.skipped ? b.add(step, chunked.skipped) : step;
  if (problem.work.reverse)
    chunk = b.sub(b.sub(chunked.allChunks, 1), chunk);
  origins()[kTime] = b.mul(chunk, problem.chunk);
  slotOffset = b.mul(b.rem(step, schedule.slots), chunked.slotBytes);
  if (chunked.images)
    image = b.element(
        chunked.images, b.getI8Type(),
        b.mul(b.mul(b.widen(chunk), b.widen(kernel.frame.headCount())), chunked.slotBytes));
}

Value Role::view(Placement place) {
  // After missBuffer the kernel is thrown away, and any buffer lets its emission end.
  if (!place.type)
    place.type = BufferType::get(b.getContext(), b.getF32Type(), kernel.nameOf(kTime), 1,
                                 kernel.nameOf(kTime), 1, 0);
  if (place.area == Area::Block)
    return b.make<tile::ViewOp>(place.type, b.i32(place.offset));
  if (place.area == Area::Warp)
    return b.make<tile::ViewOp>(place.type, b.add(chunked.warpAreaOffset, place.offset));
  if (!hasSlot)
    return b.make<tile::ViewOp>(place.type, b.i32(place.offset), image);
  // The slots follow the block's own area.
  return b.make<tile::ViewOp>(place.type,
                              b.add(slotOffset, buffers.bytesOf(Area::Block) + place.offset));
}

Value Role::inputTile(Value input, Value column, LayoutAttr layout) {
  return hasSlot ? load(find(buffers.inputs, input), column, layout)
                 : TileEmitter::produce(input, layout);
}

bool Role::isStoredOperand(Value value, Axis axis) {
  return hasSlot && problem.isStoredOperand(value, axis, axes);
}

Value Role::load(Placement place, Value column, LayoutAttr layout) {
  Value buffer = view(place);
  return b.make<tile::LoadOp>(layout.tileOf(b.getF32Type()), buffer, column ? column : b.i32(0));
}

Value Role::asOperand(Value tile) {
  if (getElementTypeOrSelf(tile) == problem.operand)
    return tile;
  return b.make<tile::PackOp>(tile::layoutOf(tile).tileOf(problem.operand), tile);
}

/// Each row's largest entry goes to between 2^14 and 2^15, just below f16's limit, so that entries
/// down to 2^-28 of it keep all their bits.
Role::RangeScales Role::rangeScales(Value tile, Axis along) {
  constexpr int32_t kExponentUnit = 1 << 23, kOne = 127 * kExponentUnit;
  constexpr int32_t kTargetExponent = 14;
  // An addend grows with both operands of its product, and must stay finite in f32. The product of
  // two of the smallest f16 numbers, 2^-48, still becomes a normal one.
  constexpr int32_t kMostGrowth = 40;
  Value largest = reduce(tile::Combiner::Max, b.make<math::AbsFOp>(tile), along);
  LayoutAttr rows = tile::layoutOf(largest);
  auto word = [&](int32_t bits) { return splat(b.i32(bits), rows); };
  Value bits = b.bitcast(largest, rows.tileOf(b.getI32Type()));
  Value exponent = b.bitAnd(bits, word(255 * kExponentUnit));
  Value excess = b.sub(exponent, word(kOne + kTargetExponent * kExponentUnit));
  excess = b.max(excess, word(-kMostGrowth * kExponentUnit));
  Value one = word(kOne);
  return {b.bitcast(b.sub(one, excess), largest.getType()),
          b.bitcast(b.add(one, excess), largest.getType())};
}

Value Role::scaleRows(Value tile, Value scales) {
  return scales ? b.mulf(tile, broadcast(scales, tile::layoutOf(tile))) : tile;
}

Code::Values Role::partsOf(Value tile, bool isRounded) {
  if (!problem.hasTwoParts)
    return {tile};
  LayoutAttr layout = tile::layoutOf(tile);
  Value bits = b.bitcast(tile, layout.tileOf(b.getI32Type()));
  if (isRounded)
    bits = b.add(bits, splat(b.i32(0x8000), layout));
  Value high = b.bitcast(b.bitAnd(bits, splat(b.i32(-0x10000), layout)), tile.getType());
  return {high, b.subf(tile, high)};
}

LayoutAttr Role::fragment(Axis rowAxis, int rows, Axis columnAxis, int columns) {
  return LayoutAttr::fragment(kernel.nameOf(rowAxis), rows, kernel.nameOf(columnAxis), columns);
}

bool Role::isPadded(Axis axis) {
  return axis == key ? problem.keys != problem.paddedKeys()
                     : axis != row || problem.rows % schedule.rows != 0;
}

bool Role::isFiniteOnPadding(Value value, Axis axis) {
  return TileEmitter::isFiniteOnPadding(value, axis) || value.getDefiningOp<chunk::DecayOp>() ||
         (axis == kTime && axes.of(value).features().empty());
}

} // namespace recurc::emit
