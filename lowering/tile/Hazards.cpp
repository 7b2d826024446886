#include "lowering/tile/Hazards.h"

#include "lowering/target/Target.h"

using namespace mlir;

namespace recurc::tile {
namespace {

bool movesNowhere(const Digit &bit) { return !bit.axis; }

/// From the first byte of the first slot to the end of the last.
std::pair<uint64_t, uint64_t> byteRange(AllocOp alloc) {
  uint64_t start = *alloc.getOffset();
  uint64_t lastSlot = (alloc.getSlots() - 1) * alloc.getSlotBytes().value_or(0);
  return {start, start + lastSlot + alloc.getType().bytes()};
}

} // namespace

Site::Site(const Access &access, int role) : Access(access), role(role) {
  auto type = cast<BufferType>(buffer.getType());
  Builder b(op);
  StringAttr row = b.getStringAttr("row"), column = b.getStringAttr("column");
  if (isa<LoadOp, StoreOp>(op)) {
    auto isOfBuffer = [&](StringAttr x) {
      return x == type.getRowAxis() || x == type.getColumnAxis();
    };
    layout = layoutOf(isWrite ? op->getOperand(0) : op->getResult(0))
                 .project(isOfBuffer)
                 .renamed({type.getRowAxis(), type.getColumnAxis()}, {row, column});
    warps = layout.warps();
    if (llvm::none_of(layout.warpBits(), movesNowhere))
      warpBits.assign(layout.warpBits());
  } else if (auto send = dyn_cast<SendMappedOp>(op)) {
    isAsynchronous = true;
    warps = send.warps();
    for (auto stride = static_cast<int>(send.getRows()); stride < type.getRows(); stride *= 2)
      warpBits.push_back({row, 2, stride});
  } else if (isa<ShareOp>(op)) {
    isAsynchronous = true;
  } else if (auto product = dyn_cast<MmaOp>(op)) {
    isAsynchronous = static_cast<bool>(asAsynchronousProduct(op));
    warps = isAsynchronous ? kWarpsInWarpgroup : layoutOf(product.getType()).warps();
  }
  if (isView(buffer)) {
    layout = {};
    warpBits.clear();
  }
}

bool Site::overlaps(const Site &other) const {
  AllocOp own = alloc, others = other.alloc;
  // The buffers of one ring lie between one another, slot by slot.
  if (own.getRing() && own.getRing() == others.getRing())
    return own == others;
  auto [start, end] = byteRange(own);
  auto [otherStart, otherEnd] = byteRange(others);
  return start < otherEnd && otherStart < end;
}

bool Site::conflictsWith(const Site &other) const {
  bool areDisjointStores = isa<StoreOp>(op) && isa<StoreOp>(other.op) && alloc == other.alloc &&
                           AllocOp(alloc).getDisjointStores();
  return (isWrite || other.isWrite) && !areDisjointStores && overlaps(other);
}

bool Site::staysInWarp(const Site &other) const {
  if (role != other.role || warps != other.warps)
    return false;
  return warps == 1 || (alloc == other.alloc && !warpBits.empty() && warpBits == other.warpBits);
}

bool Site::staysInThread(const Site &other) const {
  if (role != other.role || alloc != other.alloc || !layout || layout != other.layout)
    return false;
  // `ldmatrix` and `stmatrix` move a fragment's elements on behalf of the whole warp.
  if (layout.isFragment() && cast<BufferType>(buffer.getType()).elementBytes() == 2)
    return false;
  // Of the threads that hold the same elements, all load them, and the first stores them.
  return (isWrite && other.isWrite) || llvm::none_of(layout.getThreads(), movesNowhere);
}

History join(History history, const History &other) {
  for (const auto &[site, progress] : other) {
    Progress &joined = history.try_emplace(site, progress).first->second;
    joined.orderedFor &= progress.orderedFor;
    joined.isSynced &= progress.isSynced;
    joined.isRunning |= progress.isRunning;
    joined.lacksFence |= progress.lacksFence;
    joined.isHandedOver &= progress.isHandedOver;
  }
  return history;
}

} // namespace recurc::tile
