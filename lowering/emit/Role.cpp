#include "lowering/emit/Role.h"
#include "lowering/support/Types.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::schedule {

void locateScanBlock(Pipeline &pipeline) {
  KernelBuilder &kernel = pipeline.kernel;
  Frame &frame = kernel.frame;
  Code &b = kernel.b;
  int rows = pipeline.schedule.rows;
  if (pipeline.schedule.isStaggered)
    kernel.stagger(pipeline.schedule.scanWarps() * kWarpSize);
  frame.kernel.gridMultiplier = llvm::divideCeil(pipeline.problem.rows, rows);
  frame.kernel.grid = {{frame.func.getHeadAxis().str()}, {kSequenceCount}};
  pipeline.origins[pipeline.problem.row] =
      b.mul(kernel.takeBlockIndex(b.i32(frame.kernel.gridMultiplier)), rows);
  pipeline.origins[kHead] = kernel.takeBlockIndex(frame.headCount());
  kernel.sequence = frame.piece(kernel.lastBlockIndex());
  pipeline.chunks = pipeline.allChunks = b.ceilDiv(kernel.sequence.length, pipeline.schedule.chunk);
  if (!kernel.slab)
    return;
  auto startOf = [&](Value slab) {
    return b.div(b.mul(slab, pipeline.allChunks), frame.size(kSlabCount));
  };
  pipeline.skipped = startOf(kernel.slab);
  pipeline.chunks = b.sub(startOf(b.add(kernel.slab, 1)), pipeline.skipped);
}

Role::Role(Pipeline &pipeline)
    : TileEmitter(pipeline.kernel), pipeline(pipeline), problem(pipeline.problem),
      schedule(pipeline.schedule), key(problem.key), row(problem.row),
      isStaged(schedule.supply != Supply::Direct) {
  origins() = pipeline.origins;
}

void Role::enterChunk(Value step) {
  Value chunk = pipeline.skipped ? b.add(step, pipeline.skipped) : step;
  if (problem.stage.reverse)
    chunk = b.sub(b.sub(pipeline.allChunks, 1), chunk);
  origins()[kTime] = b.mul(chunk, schedule.chunk);
  stageOffset = b.mul(b.rem(step, schedule.stages), pipeline.stageBytes);
  if (pipeline.images)
    image = b.element(
        pipeline.images, b.getI8Type(),
        b.mul(b.mul(b.widen(chunk), b.widen(kernel.frame.headCount())), pipeline.stageBytes));
}

Value Role::view(Slot slot) {
  if (slot.isCommon)
    return b.make<tile::ViewOp>(
        slot.type, b.add(pipeline.commonOffset ? pipeline.commonOffset : b.i32(0), slot.offset));
  if (!isStaged)
    return b.make<tile::ViewOp>(slot.type, b.i32(slot.offset), image);
  return b.make<tile::ViewOp>(slot.type, b.add(stageOffset, pipeline.stageStart + slot.offset));
}

Slot Role::commonSlot(BufferType type) {
  return {type, pipeline.common.allocate(type).offset, true};
}

Slot Role::ownSlot(BufferType type) {
  return schedule.supply == Supply::Ring ? pipeline.stage.allocate(type) : commonSlot(type);
}

BufferType Role::matrixType(Type element, Axis columnAxis, int columns) {
  // Without a swizzle, rows start in different banks.
  int pitch = schedule.supply == Supply::Ring ? 0 : columns + 16 / bytesOf(element);
  return BufferType::get(b.getContext(), element, kernel.nameOf(kTime), schedule.chunk,
                         kernel.nameOf(columnAxis), columns, pitch);
}

Slot Role::inputSlot(Value input) {
  if (!pipeline.inputs.contains(input)) {
    Type element = BoundTensor(input.getDefiningOp()).binding.getDtype();
    BufferType type = axes.of(input).has(key) ? matrixType(element, key, problem.paddedKeys())
                                              : matrixType(element, row, schedule.rows);
    auto *idle = std::ranges::find(pipeline.idle, type, &Slot::type);
    pipeline.inputs[input] = idle != pipeline.idle.end() ? *idle : ownSlot(type);
    if (idle != pipeline.idle.end())
      pipeline.idle.erase(idle);
  }
  return pipeline.inputs[input];
}

Value Role::inputTile(Value input, Value column, LayoutAttr layout) {
  return isStaged ? load(inputSlot(input), column, layout) : TileEmitter::produce(input, layout);
}

BufferType Role::vectorType(AxisSet has) {
  StringAttr none = b.getStringAttr("");
  StringAttr axis = has.has(key)     ? kernel.nameOf(key)
                    : has.has(kTime) ? kernel.nameOf(kTime)
                                     : none;
  int length = has.has(key) ? problem.paddedKeys() : has.has(kTime) ? schedule.chunk : 1;
  return BufferType::get(b.getContext(), b.getF32Type(), none, 1, axis, length, 0);
}

Slot Role::vectorSlot(Value value) {
  if (!pipeline.vectors.contains(value))
    pipeline.vectors[value] = pipeline.stage.allocate(vectorType(axes.of(value)));
  return pipeline.vectors[value];
}

bool Role::isStoredOperand(Value value, Axis axis) {
  auto input = value.getDefiningOp<InputOp>();
  return isStaged && input && AxisSet{kTime, axis}.within(axes.of(value)) &&
         BoundTensor(input).binding.getDtype() == problem.operand;
}

Value Role::load(Slot slot, Value column, LayoutAttr layout) {
  Value buffer = view(slot);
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
  if (!problem.stage.split)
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

} // namespace recurc::schedule
