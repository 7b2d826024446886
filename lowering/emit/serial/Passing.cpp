// The buffers through which values pass into a group's steps and out of them. Each has a row for
// each token. `tile-allocate` places them, and `tile-insert-barriers` separates the phases.
#include "lowering/emit/serial/SerialEmitter.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {

using tile::kLaneBits;

void SerialEmitter::allocateBuffers() {
  for (Value value : llvm::concat<const Value>(schedule.passedIn, schedule.passedOut)) {
    auto alloc = kernel.allocate(rowsType(value, schedule.partsOf(value) * schedule.group));
    // Each step stores only its own token's row, in a layout that depends on its loop's unrolling.
    alloc.setDisjointStores(schedule.passedOut.contains(value));
    buffers[value] = alloc;
  }
}

BufferType SerialEmitter::rowsType(Value value, int rows) {
  AxisSet has = axes.of(value);
  SmallVector<Axis> inner = (has & axes.tiled()).list();
  StringAttr none = b.getStringAttr("");
  return BufferType::get(b.getContext(), b.getF32Type(), rows == 1 ? none : kernel.nameOf(kTime),
                         rows, inner.empty() ? none : kernel.nameOf(inner[0]),
                         schedule.columns(has), schedule.pitch(has));
}

/// A view of `rows` rows of the value's buffer. A row is a token, and part p of a sum starts at
/// row p · group.
Value SerialEmitter::rowsOf(Value value, Value first, int rows) {
  BufferType type = rowsType(value, rows);
  return b.make<tile::ViewOp>(type, buffers[value], b.mul(first, kF32Bytes * type.getPitch()));
}

Value SerialEmitter::bufferOf(Value value, int part) {
  return rowsOf(value, b.i32(int64_t{part} * schedule.group), schedule.group);
}

/// Queues the store of a value that the step passes out.
///
/// A sum that the step itself does not need is made more cheaply than by a full reduction. Each
/// thread adds its own terms, and the lanes then do a reduce-scatter, which leaves different
/// totals in different lanes and takes fewer shuffles. If one token has fewer totals than there
/// are lanes, the partial sums of a few unrolled tokens are collected and scattered together.
/// Warps do not combine their sums at all; see SerialSchedule::partsOf.
void SerialEmitter::passOut(Value value, int tokens) {
  auto sum = value.getDefiningOp<ContractOp>();
  Value tile = recall(value, layoutFor(axes.of(value))), part = b.i32(0);
  if (tile || !sum) {
    pendingStores.emplace_back(emit(value, layoutFor(axes.of(value))), rowsOf(value, tokenRow, 1));
    return;
  }
  Axis axis = axes.axis(sum.getAxis());
  StringAttr name = kernel.nameOf(axis);
  LayoutAttr layout = layoutFor(axes.of(value) | AxisSet{axis});
  ArrayRef<tile::Digit> threads = layout.getThreads();
  if (schedule.partsOf(value) > 1) {
    threads = threads.take_front(kLaneBits);
    part = b.shiftRight(kernel.threadIndex(), kLaneBits);
  }
  SmallVector<tile::Digit> registers(layout.without(name).getRegisters());
  Code::Values &held = unsummed[value];
  held.insert(work.reverse ? held.begin() : held.end(),
              renamed(sumOwn(termsOf(sum, layout), axis), registers, threads));
  int lanes = 1 << llvm::count_if(threads.take_front(kLaneBits),
                                  [&](tile::Digit x) { return x.axis == name; });
  auto count = static_cast<int>(held.size());
  if (count < std::min(tokens, lanes / std::gcd(lanes, layout.without(name).registerCount())))
    return;
  registers.push_back({kernel.nameOf(kTime), count, 1});
  tile = b.make<tile::SpliceOp>(
      LayoutAttr::of(b.getContext(), registers, threads).tileOf(b.getF32Type()),
      std::exchange(held, {}), axes.name(kTime), 0);
  Value row = work.reverse ? tokenRow : b.sub(tokenRow, count - 1);
  pendingStores.emplace_back(scatteredSum(tile, axis),
                             rowsOf(value, b.add(b.mul(part, schedule.group), row), count));
}

/// ptxas moves no load from shared memory above a store to it. Stores are therefore held back
/// until the last of the unrolled steps, so that those steps can overlap.
void SerialEmitter::flushStores() {
  for (auto [tile, buffer] : std::exchange(pendingStores, {}))
    tile::StoreOp::create(b, tile, buffer, b.i32(0));
}

} // namespace recurc::emit
