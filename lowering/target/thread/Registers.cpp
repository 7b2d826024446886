// Ops that rearrange or combine registers.
#include "lowering/target/thread/Thread.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;

namespace recurc::distribute {
namespace {

using tile::kLaneBits;

Registers eachRegister(LayoutAttr layout, function_ref<Value(int)> make) {
  return llvm::map_to_vector(llvm::seq(layout.registerCount()), make);
}

} // namespace

Registers Thread::lower(tile::SplatOp op) {
  return Registers(tile::layoutOf(op.getType()).registerCount(), op.getScalar());
}

Registers Thread::lower(tile::IndexOp op) {
  LayoutAttr layout = tile::layoutOf(op.getType());
  // If it is the thread's number that is pinned, LLVM knows which bits of a coordinate come from
  // the register's number, and folds the masks that depend on those alone. That pays where each
  // warp of a role has one block of a fragment. Elsewhere it keeps more partial results, which
  // spill.
  constexpr int kRegistersInBlock = 8;
  bool pinsThread = layout.warps() > 1 && layout.registerCount() <= kRegistersInBlock;
  llvm::SaveAndRestore own(thread, pinsThread ? pinned(thread) : thread);
  Value first = threadCoordinate(layout, op.getAxisAttr());
  if (!pinsThread)
    first = pinned(first);
  return eachRegister(layout,
                      [&](int i) { return b.add(first, layout.coordinate(i, op.getAxisAttr())); });
}

Registers Thread::lower(tile::BroadcastOp op) {
  LayoutAttr from = tile::layoutOf(op.getInput()), to = tile::layoutOf(op.getType());
  return eachRegister(to, [&](int i) {
    return registers[op.getInput()][from.find([&](StringAttr x) { return to.coordinate(i, x); })];
  });
}

Registers Thread::lower(tile::PackOp op) {
  return asOperand(registers[op.getInput()], op.getType().getElementType());
}

Registers Thread::lower(tile::SpliceOp op) {
  LayoutAttr to = tile::layoutOf(op.getType());
  StringAttr axis = op.getAxisAttr();
  return eachRegister(to, [&](int i) {
    int position = static_cast<int>(op.getStart()) + to.coordinate(i, axis);
    for (Value part : op.getParts()) {
      LayoutAttr from = tile::layoutOf(part);
      int found =
          from.find([&](StringAttr x) { return x == axis ? position : to.coordinate(i, x); });
      if (position >= 0 && position < from.extent(axis) && found >= 0)
        return registers[part][found];
      position -= from.extent(axis);
    }
    if (!std::exchange(isBroken, true))
      op.emitOpError("reaches past its parts");
    return b.f32(0);
  });
}

Registers Thread::shuffle(ArrayRef<Value> values, Value source, int) {
  return llvm::map_to_vector(values, [&](Value x) {
    return b.make<gpu::ShuffleOp>(x, source, b.i32(kWarpSize), gpu::ShuffleMode::IDX);
  });
}

Registers Thread::shuffleXor(ArrayRef<Value> values, int lanes) {
  return llvm::map_to_vector(values, [&](Value x) {
    return b.make<gpu::ShuffleOp>(x, lanes, kWarpSize, gpu::ShuffleMode::XOR);
  });
}

Registers Thread::lower(tile::ExchangeOp op) {
  LayoutAttr layout = tile::layoutOf(op.getType());
  StringAttr axis = op.getAxisAttr();
  auto distance = static_cast<int>(op.getDistance());
  const Registers &input = registers[op.getInput()];
  ArrayRef<tile::Digit> lanes = layout.getThreads().take_front(kLaneBits);
  const auto *bit = llvm::find(lanes, tile::Digit{axis, 2, distance});
  if (bit != lanes.end())
    return shuffleXor(input, 1 << (bit - lanes.begin()));
  return eachRegister(layout, [&](int i) {
    int partner = layout.find(
        [&](StringAttr x) { return layout.coordinate(i, x) ^ (x == axis ? distance : 0); });
    if (partner < 0 && !std::exchange(isBroken, true))
      op.emitOpError("reaches past its warp");
    return input[std::max(partner, 0)];
  });
}

Registers Thread::lower(tile::SpreadOp op) {
  LayoutAttr from = tile::layoutOf(op.getInput()), to = tile::layoutOf(op.getType());
  StringAttr source = op.getFromAttr(), destination = op.getToAttr();
  int lanes =
      1 << llvm::count_if(from.getThreads(), [&](tile::Digit x) { return x.axis == source; });
  int held = from.extent(source) / lanes;
  Value first = threadCoordinate(to, destination);
  Registers result;
  for (int i = 0; i < to.registerCount(); ++i) {
    int position = to.coordinate(i, destination);
    if (position % 2 == 1) {
      result.push_back(result[to.find(
          [&](StringAttr x) { return to.coordinate(i, x) - (x == destination ? 1 : 0); })]);
      continue;
    }
    Value wanted = b.div(b.add(first, position), 2), value;
    Value owner = b.bitOr(b.bitAnd(lane(), -lanes), b.rem(b.div(wanted, held), lanes));
    Registers offered;
    for (int slot = 0; slot < held; ++slot)
      offered.push_back(registers[op.getInput()][from.find(
          [&](StringAttr x) { return x == source ? slot : to.coordinate(i, x); })]);
    for (auto [slot, taken] : llvm::enumerate(shuffle(offered, owner, lanes - 1)))
      value = value ? b.select(b.equal(b.rem(wanted, held), slot), taken, value) : taken;
    result.push_back(value);
  }
  return result;
}

Value Thread::combine(tile::Combiner kind, Value x, Value y) {
  if (!x)
    return y;
  switch (kind) {
  case tile::Combiner::Sum:
    return b.addf(x, y);
  case tile::Combiner::Max:
    return b.make<arith::MaximumFOp>(x, y);
  case tile::Combiner::Min:
    return b.make<arith::MinimumFOp>(x, y);
  case tile::Combiner::Any:
    break;
  }
  return x;
}

/// Every thread combines the warps' values in the same order, so all get the same bits.
void Thread::combineWarps(tile::ReduceOp op, MutableArrayRef<Value> values) {
  int warpBits = 0;
  for (auto [index, bit] : llvm::enumerate(tile::layoutOf(op.getInput()).getThreads()))
    if (index >= kLaneBits && bit.axis == op.getAxisAttr())
      warpBits |= 1 << index;
  if (warpBits == 0)
    return;
  if (!op.getScratch() && !std::exchange(isBroken, true))
    op.emitOpError("has no scratch memory; run tile-allocate first");
  auto slot = [&](Value owner) {
    return sharedAddress(b.add(b.mul(owner, 4), op.getScratch().value_or(0)));
  };
  int plane = 4 << tile::layoutOf(op.getInput()).getThreads().size();
  for (auto [word, value] : llvm::enumerate(values))
    storeRun(sharedPointer(slot(thread), plane * static_cast<int>(word)), value, b.getF32Type());
  gpu::BarrierOp::create(b);
  Value first = slot(b.bitAnd(thread, ~warpBits));
  for (auto [word, total] : llvm::enumerate(values)) {
    total = {};
    for (int other = 0; other <= warpBits; ++other)
      if (int offset = plane * static_cast<int>(word) + 4 * other; (other & ~warpBits) == 0)
        total = combine(op.getKind(), total,
                        loadRun(sharedPointer(first, offset), 1, b.getF32Type())[0]);
  }
  gpu::BarrierOp::create(b);
}

Registers Thread::lower(tile::ReduceOp op) {
  LayoutAttr from = tile::layoutOf(op.getInput()), to = tile::layoutOf(op.getType());
  LayoutAttr held = from.without(op.getAxisAttr());
  Registers totals(held.registerCount());
  for (auto [i, value] : llvm::enumerate(registers[op.getInput()])) {
    auto source = static_cast<int>(i);
    Value &total = totals[held.find([&](StringAttr x) { return from.coordinate(source, x); })];
    total = combine(op.getKind(), total, value);
  }
  if (op.getKind() == tile::Combiner::Any)
    return totals;
  for (auto [index, bit] : llvm::enumerate(from.getThreads().take_front(kLaneBits))) {
    tile::Digit taken = to.getThreads()[index];
    SmallVector<int> live;
    Registers sent;
    for (int i = 0; bit.axis == op.getAxisAttr() && i < held.registerCount(); ++i) {
      if (!totals[i])
        continue;
      live.push_back(i);
      sent.push_back(totals[i]);
      if (taken.axis) { // Of two totals, each lane keeps one and sends the other.
        int upper = held.find([&](StringAttr x) {
          return held.coordinate(i, x) + (x == taken.axis ? taken.stride : 0);
        });
        Value other = std::exchange(totals[upper], Value()),
              isLower = b.equal(b.bitAnd(thread, 1 << index), 0);
        sent.back() = b.select(isLower, other, totals[i]);
        totals[i] = b.select(isLower, totals[i], other);
      }
    }
    for (auto [i, received] : llvm::zip(live, shuffleXor(sent, 1 << index)))
      totals[i] = combine(op.getKind(), totals[i], received);
  }
  llvm::erase(totals, Value());
  for (size_t first = 0; first < totals.size(); first += op.getWords())
    combineWarps(op, MutableArrayRef(totals).drop_front(first).take_front(op.getWords()));
  return totals;
}

} // namespace recurc::distribute
