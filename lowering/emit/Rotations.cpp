// Rotations of pairs of neighbouring entries: x cos θ ± partner(x) sin θ.
#include "lowering/support/Rotations.h"

#include "lowering/emit/TileEmitter.h"
#include "lowering/rec/Rewrites.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;

namespace recurc::emit {
namespace {

/// The axis of the two entries of a pair.
constexpr llvm::StringLiteral kEntryAxis = "entry of pair";
/// Tags for `remember`, under which an angle's cosine and sine are cached.
constexpr int kCosineTag = -1, kSineTag = -2;

/// The fast sine and cosine have a small absolute error only for small angles. An angle that is
/// wrapped to about 2π is small, and has only an absolute accuracy in any case.
arith::FastMathFlags flagsFor(rec::RotateOp op) {
  constexpr double kLargestFastAngle = 7; // just above 2π
  auto wrap = op.getAngle().getDefiningOp<rec::WrapOp>();
  bool isSmall = wrap && wrap.getPeriodAttr().getValueAsDouble() < kLargestFastAngle;
  return isSmall ? arith::FastMathFlags::afn : arith::FastMathFlags::none;
}

/// The layout of a fragment's registers along the tokens, the pairs and kEntryAxis.
LayoutAttr withEntries(LayoutAttr pairs) {
  SmallVector<tile::Digit> registers{{StringAttr::get(pairs.getContext(), kEntryAxis), 2, 1}};
  llvm::append_range(registers, pairs.getRegisters());
  return LayoutAttr::get(pairs.getContext(), registers, pairs.getThreads());
}

/// Entry 0 or 1 of each of a fragment's pairs.
Value entryOf(Code &b, Value fragment, LayoutAttr pairs, int entry) {
  Value apart = b.make<tile::RenameOp>(withEntries(pairs).tileOf(b.getF32Type()), fragment);
  return b.make<tile::SpliceOp>(pairs.tileOf(b.getF32Type()), ValueRange(apart), kEntryAxis, entry);
}

} // namespace

Value TileEmitter::negateEvenEntries(Value tile, Axis axis) {
  LayoutAttr layout = tile::layoutOf(tile), line = project(layout, {axis});
  Value one = splat(b.i32(1), line);
  Value isOdd = b.equal(b.bitAnd(indexAlong(axis, line), one), one);
  return b.select(broadcast(isOdd, layout), tile, b.make<arith::NegFOp>(tile));
}

Value TileEmitter::rotate(rec::RotateOp op, LayoutAttr layout) {
  Axis entries = axes.axis(op.getAlong()), angles = axes.axis(op.getAngleAxis());
  Value angle = emit(op.getAngle(), layoutFor(axes.of(op.getAngle()) | AxisSet{angles}));
  LayoutAttr spread = project(layout, axes.of(op.getAngle()) | AxisSet{entries}),
             line = project(layout, {entries});
  Value isTurned = broadcast(
      b.less(indexAlong(entries, line), splat(b.i32(int64_t{2} * kernel.sizeOf(angles)), line)),
      spread);
  auto forEntries = [&](Value tile, double rest) {
    tile = b.make<tile::SpreadOp>(spread.tileOf(b.getF32Type()), tile, op.getAngleAxis(),
                                  op.getAlong());
    return broadcast(b.select(isTurned, tile, splat(rest, spread)), layout);
  };
  arith::FastMathFlags flags = flagsFor(op);
  Value cosine = forEntries(b.make<math::CosOp>(angle, flags), 1);
  Value sine = negateEvenEntries(forEntries(b.make<math::SinOp>(angle, flags), 0), entries);
  Value x = emit(op.getInput(), layout), straight = b.mulf(x, cosine);
  Value crossed = b.mulf(b.make<tile::ExchangeOp>(x, op.getAlong(), 1), sine);
  return op.getBack() ? b.subf(straight, crossed) : b.addf(straight, crossed);
}

LayoutAttr TileEmitter::layoutOfPairs(LayoutAttr fragment, StringAttr angles) {
  auto halved = [&](ArrayRef<tile::Digit> digits) {
    return llvm::map_to_vector(digits, [&](tile::Digit x) {
      return x.axis == fragment.columnAxis() ? tile::Digit{angles, x.count, x.stride / 2} : x;
    });
  };
  return LayoutAttr::get(b.getContext(), halved(fragment.getRegisters().drop_front()),
                         halved(fragment.getThreads()));
}

Value TileEmitter::loadAngles(Value buffer, LayoutAttr layout) {
  auto type = cast<BufferType>(buffer.getType());
  int last = type.getColumns() - layout.extent(type.getColumnAxis());
  Value column = b.min(origins()[axes.axis(type.getColumnAxis())], last);
  return b.make<tile::LoadOp>(layout.tileOf(b.getF32Type()), buffer, column);
}

Value TileEmitter::rotateFragment(rec::RotateOp op, LayoutAttr fragment,
                                  function_ref<Value(LayoutAttr)> readAngles) {
  Axis angles = axes.axis(op.getAngleAxis());
  Value x = emit(op.getInput(), fragment), origin = b.div(origins()[axes.axis(op.getAlong())], 2);
  if (getConstantIntValue(origin).value_or(0) >= kernel.sizeOf(angles))
    return x;
  LayoutAttr pairs = layoutOfPairs(fragment, op.getAngleAxisAttr());
  Value cosine = recall(op.getAngle(), pairs, kCosineTag),
        sine = recall(op.getAngle(), pairs, kSineTag);
  if (!cosine) {
    origins()[angles] = origin;
    Value angle = readAngles(pairs);
    if (auto wrap = op.getAngle().getDefiningOp<rec::WrapOp>())
      angle = wrapped(b, angle, splat(wrap.getPeriodAttr().getValueAsDouble(), pairs));
    // The pairs past the last angle turn by zero.
    angle = fillPadding(angle, angles, 0);
    cosine = remember(op.getAngle(), b.make<math::CosOp>(angle, flagsFor(op)), kCosineTag);
    sine = remember(op.getAngle(), b.make<math::SinOp>(angle, flagsFor(op)), kSineTag);
  }
  if (op.getBack())
    sine = b.make<arith::NegFOp>(sine);
  Value even = entryOf(b, x, pairs, 0), odd = entryOf(b, x, pairs, 1);
  auto combine = [&](Value own, Value other, bool subtracts) {
    Value straight = b.mulf(own, cosine), crossed = b.mulf(other, sine);
    return subtracts ? b.subf(straight, crossed) : b.addf(straight, crossed);
  };
  Code::Values entries{combine(even, odd, /*subtracts=*/true),
                       combine(odd, even, /*subtracts=*/false)};
  Value joined =
      b.make<tile::SpliceOp>(withEntries(pairs).tileOf(b.getF32Type()), entries, kEntryAxis, 0);
  return b.make<tile::RenameOp>(x.getType(), joined);
}

Value TileEmitter::twistFragments(Value x, Value y, StringAttr angles) {
  LayoutAttr pairs = layoutOfPairs(tile::layoutOf(x), angles);
  auto term = [&](int ofX) {
    Value left = entryOf(b, x, pairs, ofX);
    return b.mulf(left, entryOf(b, y, pairs, 1 - ofX));
  };
  Value first = term(0);
  return b.subf(first, term(1));
}

} // namespace recurc::emit
