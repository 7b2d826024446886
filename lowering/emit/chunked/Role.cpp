#include "lowering/emit/chunked/Role.h"

#include "lowering/support/Types.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {
namespace {

/// bf16 is the upper half of an f32. Adding half of its last place first rounds to nearest.
constexpr int32_t kBf16Mask = -0x10000, kHalfOfLastBf16Place = 0x8000;

} // namespace

Role::Role(ChunkedKernel &chunked)
    : DecayEmitter(chunked.kernel, chunked.problem.chunk), chunked(chunked),
      problem(chunked.problem), schedule(chunked.schedule), buffers(chunked.buffers),
      key(problem.key), row(problem.row), hasSlot(schedule.supply != Supply::Direct) {
  origins() = chunked.origins;
  currentHead = b.i32(0);
}

void Role::enterHead(Value number) {
  currentHead = number;
  origins()[kHead] = b.add(chunked.origins[kHead], number);
}

void Role::arrive(tile::RingAttr ring, Value step) {
  tile::ArriveOp::create(b, ring, step).setCluster(schedule.isClustered && ring == chunked.freed);
}

void Role::enterChunk(Value step) {
  Value chunk = chunked.skipped ? b.add(step, chunked.skipped) : step;
  if (problem.work.reverse)
    chunk = b.sub(b.sub(chunked.allChunks, 1), chunk);
  origins()[kTime] = b.mul(chunk, problem.chunk);
  currentStep = step;
  if (chunked.images)
    image = b.element(
        chunked.images, b.getI8Type(),
        b.mul(b.mul(b.widen(chunk), b.widen(kernel.frame.headCount())), chunked.imageBytes));
}

/// TMA stops only at the end of a tensor. In a sequence's short last chunk, it would load the next
/// sequence's tokens as padding, or overwrite them. That chunk has a loop of its own, of one step
/// or none: in a branch of the main loop, its addresses would be updated at every step.
void Role::forEachChunk(function_ref<void(Value, bool)> copy) {
  auto run = [&](Value first, Value end, bool mayUseMaps) {
    scopedLoop(first, end, 1, {}, [&](Value step, ValueRange) {
      enterChunk(step);
      copy(step, mayUseMaps);
      return Code::Values();
    });
  };
  if (!schedule.usesTma || !kernel.frame.isRagged())
    return run(b.i32(0), chunked.chunks, schedule.usesTma);
  Value whole = b.div(kernel.sequence.length, problem.chunk);
  Value change = problem.work.reverse ? b.sub(chunked.chunks, whole) : whole;
  run(b.i32(0), change, !problem.work.reverse);
  run(change, chunked.chunks, problem.work.reverse);
}

Value Role::allocate(ChunkBuffer buffer) {
  Value &alloc = chunked.allocs[buffer.number];
  if (alloc)
    return alloc;
  BufferType type = buffer.storage ? buffer.storage : buffer.type;
  if (buffer.area == Area::Slot)
    alloc = kernel.allocate(type, "chunk", schedule.slots * schedule.heads);
  else if (buffer.area == Area::Group)
    alloc = kernel.allocate(type, "group", schedule.slots);
  else if (buffer.area == Area::Vectors)
    alloc = kernel.allocate(type, "vectors", schedule.slots * schedule.heads);
  else if (buffer.area == Area::Scan)
    alloc = kernel.allocate(type, "scan", schedule.scanWarps());
  else if (buffer.area == Area::Warp)
    alloc = kernel.allocate(type, "warp", schedule.prepareWarps);
  else if (schedule.heads > 1)
    alloc = kernel.allocate(type, "head", schedule.heads);
  else
    alloc = kernel.allocate(type);
  return alloc;
}

Value Role::copyOf(Area area) {
  switch (area) {
  case Area::Slot:
  case Area::Vectors:
    return b.add(b.mul(currentStep, schedule.heads), currentHead);
  case Area::Group:
    return currentStep;
  case Area::Scan:
  case Area::Warp:
    return ownWarp;
  case Area::Block:
    break;
  }
  return schedule.heads > 1 ? currentHead : Value();
}

Value Role::view(ChunkBuffer buffer) {
  // A buffer has no type after missBuffer has reported an error. The kernel will be discarded, so
  // any buffer will do to let the emitter run to its end.
  if (!buffer.type)
    return kernel.allocate(BufferType::get(b.getContext(), b.getF32Type(), kernel.nameOf(kTime), 1,
                                           kernel.nameOf(kTime), 1, 0));
  // An image lies in device memory, or has been copied to shared memory.
  if (buffer.area == Area::Slot && schedule.supply != Supply::Ring)
    return b.make<tile::ViewOp>(buffer.type, hasSlot ? chunked.copiedImage : image,
                                b.i32(buffer.start));
  Value memory = allocate(buffer);
  if (Value copy = copyOf(buffer.area))
    memory = b.make<tile::SlotOp>(memory.getType(), memory, copy);
  if (buffer.storage)
    return b.make<tile::ViewOp>(buffer.type, memory, b.i32(buffer.offset));
  return memory.getType() == buffer.type ? memory : b.make<tile::AliasOp>(buffer.type, memory);
}

Value Role::inputTile(Value input, Value column, LayoutAttr layout) {
  return hasSlot ? load(find(buffers.inputs, input), column, layout)
                 : TileEmitter::produce(input, layout);
}

bool Role::isStoredOperand(Value value, Axis axis) {
  return hasSlot && problem.isStoredOperand(value, axis, axes);
}

Value Role::load(ChunkBuffer buffer, Value column, LayoutAttr layout) {
  Value memory = view(buffer);
  return b.make<tile::LoadOp>(layout.tileOf(b.getF32Type()), memory, column ? column : b.i32(0));
}

/// Each lane stores 16 contiguous bytes.
void Role::copyToOutput(OutputOp output, Value buffer, Value column) {
  Type element = BoundTensor(output).binding.getDtype();
  StringAttr rows = kernel.nameOf(row), time = kernel.nameOf(kTime);
  int width = kWidestAccessBytes / bytesOf(element), tokens = kWarpSize * width / kRowsPerWarp;
  SmallVector<tile::Digit> lanes;
  for (int stride = width; stride < kRowsPerWarp; stride *= 2)
    lanes.push_back({rows, 2, stride});
  for (int stride = 1; stride < tokens; stride *= 2)
    lanes.push_back({time, 2, stride});
  auto layout = LayoutAttr::of(b.getContext(),
                               {{rows, width, 1}, {time, problem.chunk / tokens, tokens}}, lanes);
  write(output, b.make<tile::LoadOp>(layout.tileOf(b.getF32Type()), buffer, column));
}

Value Role::asOperand(Value tile) {
  if (getElementTypeOrSelf(tile) == problem.operand)
    return tile;
  return b.make<tile::PackOp>(tile::layoutOf(tile).tileOf(problem.operand), tile);
}

Value Role::rounded(Value tile) { return b.make<tile::UnpackOp>(tile.getType(), asOperand(tile)); }

/// With e = ⌊log2 of a row's largest magnitude⌋, narrow = 2^(14 − e). The largest entry then lies
/// between 2^14 and 2^15, just below f16's limit, and entries down to 2^-28 of it are still normal
/// numbers. Both scales are built directly in the exponent field of an f32.
Role::RangeScales Role::rangeScales(Value tile, Axis along) {
  constexpr int32_t kExponentUnit = 1 << 23, kOne = 127 * kExponentUnit;
  constexpr int32_t kTargetExponent = 14;
  // A row is scaled up by at most 2^40, because a product's addend is multiplied by the scales of
  // both operands and must stay finite in f32. That is still enough to make a normal f16 of 2^-48,
  // the product of two of the smallest f16 numbers.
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
  return problem.hasTwoParts ? splitInTwo(tile, isRounded) : Code::Values{tile};
}

Code::Values Role::splitInTwo(Value tile, bool isRounded) {
  LayoutAttr layout = tile::layoutOf(tile);
  Value bits = b.bitcast(tile, layout.tileOf(b.getI32Type()));
  if (isRounded)
    bits = b.add(bits, splat(b.i32(kHalfOfLastBf16Place), layout));
  Value high = b.bitcast(b.bitAnd(bits, splat(b.i32(kBf16Mask), layout)), tile.getType());
  return {high, b.subf(tile, high)};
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

LayoutAttr Role::fragment(Axis rowAxis, int rows, Axis columnAxis, int columns) {
  return LayoutAttr::fragment(kernel.nameOf(rowAxis), rows, kernel.nameOf(columnAxis), columns);
}

bool Role::isPadded(Axis axis) {
  if (axis == key)
    return problem.keys != problem.paddedKeys();
  if (axis == row)
    return problem.rows % schedule.rows != 0;
  return true;
}

bool Role::isFiniteOnPadding(Value value, Axis axis) {
  return TileEmitter::isFiniteOnPadding(value, axis) || value.getDefiningOp<chunk::DecayOp>() ||
         (axis == kTime && axes.of(value).features().empty());
}

} // namespace recurc::emit
