// Sums across lanes that need no selects.
//
// A replay of small states gives each thread two heads by two features, and sums along both axes.
// Take r[d] = Σₙ x[d, n], and two lanes that hold the same two heads d and different n. In a
// reduce-scatter the first lane keeps head 0 and sends head 1, and the second does the opposite.
// Both run the same instructions, so each has to select what it sends and what it keeps:
//
//     r = (isFirst ? x₀ : x₁) + shuffle(isFirst ? x₁ : x₀)
//
// If the second lane instead holds its pair of heads *swapped*, with head 1 in register 0, that is
//
//     r = x₀ + shuffle(x₁)
//
// in both. Elementwise ops do not care which register holds which head, as long as all their tiles
// agree. So every tile in the steps is swapped, along each of the two axes, by one lane bit of the
// other. Layouts do not know of this. Values that are passed in are swapped by their addresses, and
// the few others by `swapPairs`, outside the loops over steps.
#include "lowering/emit/serial/SerialEmitter.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {

/// Fills `swapBits` and `swappedInvariants`, if the steps can run on swapped pairs. That needs them
/// to have only elementwise ops and sums that are passed out, and no mask for padding, since all
/// else depends on which element a register holds.
void SerialEmitter::chooseSwaps() {
  auto isPlainPair = [&](Axis axis) { return schedule.perThread(axis) == 2 && !isPadded(axis); };
  auto isDeferredSum = [&](Value value) { return schedule.isDeferredSum(value); };
  auto isWrittenInStep = [](const Yielded &yield) { return yield.isStepwise && !yield.isSummed; };
  if (work.replayed == 0 || !schedule.hasTransposedBuffers || schedule.order.size() != 2 ||
      !llvm::all_of(schedule.order, isPlainPair) ||
      !llvm::all_of(schedule.passedOut, isDeferredSum) || llvm::any_of(yields, isWrittenInStep))
    return;

  // Walk from what the steps yield back to the states, the buffers and the values without T.
  llvm::SetVector<Value> used(llvm::from_range, scan.getNextStates());
  for (const Yielded &yield : yields)
    if (yield.isStepwise)
      used.insert(yield.value);
  used.insert_range(schedule.passedOut);
  SmallVector<Value> invariants;
  for (size_t i = 0; i < used.size(); ++i) {
    Value value = used[i];
    Operation *op = value.getDefiningOp();
    if (op == nullptr || schedule.passedIn.contains(value))
      continue;
    if (!axes.of(value).has(kTime) && value.getType().isF32() &&
        !schedule.passedOut.contains(value))
      invariants.push_back(value);
    else if (axes.of(value).has(kTime) && (isElementwise(op) || isDeferredSum(value)))
      used.insert_range(op->getOperands());
    else
      return;
  }

  // An axis is swapped by the other's highest lane bit. The two lowest bits are better left alone:
  // SerialSchedule::stepLayout explains why lanes that differ in them should load the same address.
  std::map<Axis, int> chosen;
  for (auto [bit, digit] : llvm::enumerate(stepLayout.getThreads().take_front(tile::kLaneBits)))
    for (Axis axis : schedule.order)
      if (digit.axis && digit.axis != kernel.nameOf(axis))
        chosen[axis] = static_cast<int>(bit);
  swapBits = chosen;
  for (Value value : invariants)
    swappedInvariants[value] = swapPairs(emit(value, layoutFor(axes.of(value))));
}

/// 1 in the lanes whose pairs along the axis are swapped, and 0 in the others.
Value SerialEmitter::swapOf(Axis axis) {
  return b.bitAnd(b.shiftRight(kernel.threadIndex(), swapBits.at(axis)), 1);
}

/// Takes a tile in a step's layout to the order in which the steps hold it, or back again.
Value SerialEmitter::swapPairs(Value tile) {
  LayoutAttr layout = tile::layoutOf(tile);
  for (Axis axis : llvm::make_first_range(swapBits)) {
    if (layout.extent(kernel.nameOf(axis)) == 1)
      continue;
    Value isSwapped = splat(b.equal(swapOf(axis), 1), layout);
    tile = b.select(isSwapped, b.make<tile::ExchangeOp>(tile, axes.name(axis), 1), tile);
  }
  return tile;
}

/// Sums `terms` along `axis`, within each thread and across the lane bit that swaps the other axis,
/// `kept`. In the result's layout that bit lies along `kept`, and nothing is swapped any more.
Value SerialEmitter::sumSwapped(Value terms, Axis axis, Axis kept) {
  StringAttr name = kernel.nameOf(axis);
  LayoutAttr layout = tile::layoutOf(terms);
  Value own = renamed(terms, layout.getRegisters(), {});
  int count = schedule.perThread(axis);
  auto line = [&](int length) {
    return LayoutAttr::of(b.getContext(), {{name, length, 1}}, {}).tileOf(b.getF32Type());
  };
  auto inRegister = [&](int r) {
    return b.make<tile::SpliceOp>(line(count), own, axes.name(kept), r);
  };

  SmallVector<tile::Digit> threads(layout.getThreads());
  tile::Digit &bit = threads[swapBits.at(kept)];
  Value sent = renamed(sumOwn(inRegister(1), axis), {}, threads);
  Value received = renamed(b.make<tile::ExchangeOp>(sent, axes.name(axis), bit.stride), {}, {});
  // The received sum goes first, so that each of the thread's own products joins it by one FMA.
  Value all = b.make<tile::SpliceOp>(line(count + 1), ValueRange{received, inRegister(0)},
                                     axes.name(axis), 0);
  bit = {kernel.nameOf(kept), 2, 1};
  return renamed(sumOwn(all, axis), {}, threads);
}

} // namespace recurc::emit
