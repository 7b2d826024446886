// The buffers through which values pass into a group's steps and out of them. `tile-allocate`
// places them, and `tile-insert-barriers` separates the phases.
#include "lowering/emit/serial/SerialEmitter.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {

using tile::kLaneBits;

void SerialEmitter::allocateBuffers() {
  for (Value value : llvm::concat<const Value>(schedule.passedIn, schedule.passedOut)) {
    auto alloc = kernel.allocate(tokensType(value, schedule.partsOf(value) * schedule.group));
    // Each step stores only its own token, in a layout that depends on its loop's unrolling.
    alloc.setDisjointStores(schedule.passedOut.contains(value));
    buffers[value] = alloc;
  }
}

/// The type of a buffer for so many tokens. A transposed one always has whole rows.
BufferType SerialEmitter::tokensType(Value value, int tokens) {
  AxisSet has = axes.of(value);
  SmallVector<Axis> list = (has & axes.tiled()).list();
  StringAttr none = b.getStringAttr(""), time = kernel.nameOf(kTime),
             inner = list.empty() ? none : kernel.nameOf(list[0]);
  if (schedule.isTransposed(value))
    return BufferType::get(b.getContext(), b.getF32Type(), inner, schedule.columns(has), time,
                           schedule.group, schedule.pitch(value));
  return BufferType::get(b.getContext(), b.getF32Type(), tokens == 1 ? none : time, tokens, inner,
                         schedule.columns(has), schedule.pitch(value));
}

/// Where some tokens lie in the part of the value's buffer that starts `skipped` elements into it.
SerialEmitter::Place SerialEmitter::placeOf(Value value, Value skipped, Value first, int tokens) {
  auto viewAt = [&](Value start) {
    return b.make<tile::ViewOp>(tokensType(value, tokens), buffers[value], b.mul(start, kF32Bytes));
  };
  if (schedule.isTransposed(value))
    return {viewAt(skipped), first};
  return {viewAt(b.add(skipped, b.mul(first, schedule.pitch(value)))), b.i32(0)};
}

/// Where a whole group's tokens lie, for one part of a value.
SerialEmitter::Place SerialEmitter::placeOfGroup(Value value, int part) {
  // Without a view, `tile-insert-barriers` can tell that a thread loads only what it has stored.
  if (schedule.partsOf(value) == 1)
    return {buffers[value], b.i32(0)};
  return placeOf(value, b.i32(int64_t{part} * schedule.partElements(value)), b.i32(0),
                 schedule.group);
}

Value SerialEmitter::load(Place place, LayoutAttr layout) {
  return b.make<tile::LoadOp>(layout.tileOf(b.getF32Type()), place.buffer, place.column);
}

void SerialEmitter::store(Value tile, Place place) {
  tile::StoreOp::create(b, tile, place.buffer, place.column);
}

/// The current token of a value that is passed in. A transposed buffer is read for several steps at
/// once, by whichever of them comes first. A replayed step and its derivative then have the very
/// same operands, so what both compute from them is computed only once.
Value SerialEmitter::passIn(Value value, LayoutAttr layout) {
  if (!schedule.isTransposed(value))
    return load(placeOf(value, b.i32(0), b.add(token.firstRow, token.offset), 1), layout);
  // A replay asks for pairs. LLVM joins the two pairs of a replayed run, but the stores between its
  // derivatives keep theirs apart, which halves the registers for what only those need.
  int tokens = std::min(token.count, work.replayed != 0 ? 2 : schedule::kVectorWords);
  int start = token.offset / tokens * tokens;
  Value loaded = vectors.lookup({value, start});
  if (!loaded)
    loaded = loadVectors(value, layout, b.add(token.firstRow, start), tokens);
  if (token.count > 1)
    vectors[{value, start}] = loaded;
  Value own = b.make<tile::SpliceOp>(
      LayoutAttr::get(b.getContext(), layout.getRegisters(), {}).tileOf(b.getF32Type()), loaded,
      axes.name(kTime), token.offset - start);
  return renamed(own, layout.getRegisters(), layout.getThreads());
}

/// A thread's elements of `layout` for several tokens, as a tile without threads.
Value SerialEmitter::loadVectors(Value value, LayoutAttr layout, Value first, int tokens) {
  tile::Digit time{kernel.nameOf(kTime), tokens, 1};
  SmallVector<tile::Digit> registers(layout.getRegisters());
  registers.push_back(time);
  auto withoutThreads = [&](ArrayRef<tile::Digit> digits) {
    return LayoutAttr::of(b.getContext(), digits, {}).tileOf(b.getF32Type());
  };
  auto loadAt = [&](Value skipped, ArrayRef<tile::Digit> digits) {
    Value tile = load(placeOf(value, skipped, first, tokens),
                      LayoutAttr::of(b.getContext(), digits, layout.getThreads()));
    return b.make<tile::RenameOp>(withoutThreads(digits), tile);
  };
  SmallVector<Axis> inner = (axes.of(value) & axes.tiled()).list();
  if (inner.empty() || !swapBits.contains(inner[0]))
    return loadAt(b.i32(0), registers);
  // Register r holds element r xor swap. Its row is chosen by the address, which costs nothing.
  Code::Values pair;
  for (int r : {0, 1})
    pair.push_back(loadAt(b.mul(b.bitXor(swapOf(inner[0]), r), schedule.pitch(value)), time));
  return b.make<tile::SpliceOp>(withoutThreads(registers), pair, axes.name(inner[0]), 0);
}

/// Queues the store of a value that the step passes out.
///
/// A sum that the step itself does not need is made more cheaply than by a full reduction. Each
/// thread adds its own terms, and the lanes then do a reduce-scatter, which leaves different
/// totals in different lanes and takes fewer shuffles. If one token has fewer totals than there
/// are lanes, the partial sums of a few unrolled tokens are collected and scattered together.
/// Warps do not combine their sums at all; see SerialSchedule::partsOf.
void SerialEmitter::passOut(Value value) {
  auto sum = value.getDefiningOp<ContractOp>();
  Value tile = recall(value, layoutFor(axes.of(value))), skipped = b.i32(0);
  Value row = b.add(token.firstRow, token.offset);
  if (tile || !sum) {
    pendingStores.emplace_back(emit(value, layoutFor(axes.of(value))),
                               placeOf(value, skipped, row, 1));
    return;
  }
  Axis axis = axes.axis(sum.getAxis());
  StringAttr name = kernel.nameOf(axis);
  LayoutAttr layout = layoutFor(axes.of(value) | AxisSet{axis});
  Value terms = termsOf(sum, layout), partial;
  SmallVector<Axis> kept = (axes.of(value) & axes.tiled()).list();
  if (!kept.empty() && swapBits.contains(kept[0]))
    partial = sumSwapped(terms, axis, kept[0]);
  else
    partial =
        renamed(sumOwn(terms, axis), layout.without(name).getRegisters(), layout.getThreads());

  LayoutAttr ofPartial = tile::layoutOf(partial);
  SmallVector<tile::Digit> registers(ofPartial.getRegisters());
  ArrayRef<tile::Digit> threads = ofPartial.getThreads();
  if (schedule.partsOf(value) > 1) {
    threads = threads.take_front(kLaneBits);
    skipped = b.mul(b.shiftRight(kernel.threadIndex(), kLaneBits), schedule.partElements(value));
  }
  Code::Values &held = unsummed[value];
  held.insert(work.reverse ? held.begin() : held.end(), renamed(partial, registers, threads));
  int lanes = 1 << llvm::count_if(threads.take_front(kLaneBits),
                                  [&](tile::Digit x) { return x.axis == name; });
  auto count = static_cast<int>(held.size());
  if (count < std::min(token.count, lanes / std::gcd(lanes, ofPartial.registerCount())))
    return;
  registers.push_back({kernel.nameOf(kTime), count, 1});
  tile = b.make<tile::SpliceOp>(
      LayoutAttr::of(b.getContext(), registers, threads).tileOf(b.getF32Type()),
      std::exchange(held, {}), axes.name(kTime), 0);
  Value first = work.reverse ? row : b.sub(row, count - 1);
  pendingStores.emplace_back(scatteredSum(tile, axis), placeOf(value, skipped, first, count));
}

/// ptxas moves no load from shared memory above a store to it. Stores are therefore held back
/// until the last of the unrolled steps, so that those steps can overlap.
void SerialEmitter::flushStores() {
  for (auto [tile, place] : std::exchange(pendingStores, {}))
    store(tile, place);
}

} // namespace recurc::emit
