// Lays out shared memory: first the buffers, from the largest alignment down so that it wastes
// nothing, then the scratch memory of reductions across warps, and then the mbarriers.
#include "lowering/tile/Accesses.h"
#include "lowering/tile/Kernels.h"
#include "lowering/tile/Passes.h"

#include "llvm/ADT/MapVector.h"

using namespace mlir;

namespace recurc::tile {
namespace {

/// What TMA needs of an address in shared memory.
constexpr int64_t kTmaAlignment = 128;

/// The first and the last op during which memory is in use, numbered in program order.
struct Lifetime {
  int first = 0, last = INT_MAX;

  [[nodiscard]] bool overlaps(Lifetime other) const {
    return first <= other.last && other.first <= last;
  }
};

/// Memory that is placed as a whole: one buffer, or all the slots of a ring.
struct Allocation {
  /// Each buffer, with its offset within a slot.
  SmallVector<std::pair<AllocOp, int64_t>> buffers;
  int64_t slots = 1, slotBytes = 0, alignment = 1;
  Lifetime lifetime;
  int64_t offset = 0;

  [[nodiscard]] int64_t bytes() const { return slots * slotBytes; }
  [[nodiscard]] int64_t end() const { return offset + bytes(); }

  /// Takes the first gap that is large enough. `taken` is in order of offset.
  void placeFrom(int64_t first, ArrayRef<const Allocation *> taken) {
    offset = llvm::alignTo(first, alignment);
    for (const Allocation *other : taken)
      if (other->offset < end() && offset < other->end())
        offset = llvm::alignTo(other->end(), alignment);
  }
};

/// The rings of mbarriers that an op names.
SmallVector<RingAttr> ringsOf(Operation *op) {
  if (auto init = dyn_cast<InitOp>(op))
    return llvm::to_vector(init.getRings().getAsRange<RingAttr>());
  auto ring = op->getAttrOfType<RingAttr>("ring");
  return ring ? SmallVector<RingAttr>{ring} : SmallVector<RingAttr>();
}

bool hasOwnOffset(Operation *op) {
  if (auto alloc = dyn_cast<AllocOp>(op))
    return alloc.getOffset().has_value();
  if (auto sum = dyn_cast<ReduceOp>(op))
    return sum.getScratch().has_value();
  return llvm::any_of(ringsOf(op), [](RingAttr x) { return x.getOffset() != kNoOffset; });
}

/// The later passes find accesses by following a buffer to its alloc.
LogicalResult checkUses(Value buffer) {
  auto alloc = buffer.getDefiningOp<AllocOp>();
  for (Operation *user : buffer.getUsers()) {
    if (!isa<TileDialect>(user->getDialect()))
      return user->emitOpError("cannot take a buffer");
    if (alloc && alloc.getRing() && !isa<SlotOp>(user))
      return user->emitOpError("takes a ring's buffer; pick a slot of it with tile.slot");
    if (isa<AliasOp, ColumnsOp, SlotOp, ViewOp>(user) && failed(checkUses(user->getResult(0))))
      return failure();
  }
  return success();
}

class Allocator {
public:
  Allocator(gpu::GPUFuncOp kernel, const Target &target)
      : kernel(kernel), target(target), ops(opsWithin(kernel)) {}

  LogicalResult run() {
    if (failed(findAllocations()) || failed(findReductions()) || failed(findRings()))
      return failure();
    if (allocations.empty() && reductions.empty() && rings.empty())
      return success();
    auto reserved = kernel->getAttrOfType<IntegerAttr>(kSharedBytesAttribute);
    if (auto *own = llvm::find_if(ops, hasOwnOffset); own != ops.end() && !reserved)
      return (*own)->emitOpError("has an offset of its own, so the kernel must say in ")
             << kSharedBytesAttribute << " where such offsets end";
    int64_t start = reserved ? reserved.getInt() : 0;

    // Buffers that share memory need more barriers, so only as many do as must, largest first.
    int64_t total = place(start);
    for (Allocation &allocation : allocations) {
      if (total <= target.sharedBytes || !isInProgramOrder(kernel))
        break;
      allocation.lifetime = lifetimeOf(allocation.buffers[0].first);
      total = place(start);
    }
    if (total > target.sharedBytes && kernel->hasAttr(kOverflowArgumentAttribute) &&
        rings.empty() && reductions.empty())
      total = placeWithOverflow(start);
    if (total > target.sharedBytes)
      return refuse(total);
    writeOffsets();
    kernel->setAttr(kSharedBytesAttribute, Builder(kernel).getI64IntegerAttr(total));
    return success();
  }

private:
  LogicalResult findAllocations() {
    for (Operation *op : ops) {
      if (auto view = dyn_cast<ViewOp>(op))
        requireAlignment(view, view.getType().alignment());
      if (isa<FetchMappedOp, SendMappedOp>(op))
        for (const Access &access : accessesOf(op))
          requireAlignment(access.buffer, kTmaAlignment);
    }
    llvm::MapVector<StringAttr, SmallVector<AllocOp>> ringBuffers;
    for (auto alloc : opsWithin<AllocOp>(kernel)) {
      if (alloc->getParentOfType<RolesOp>())
        return alloc.emitOpError("must stand before the roles");
      if (failed(checkUses(alloc)))
        return failure();
      if (alloc.getOffset())
        continue;
      if (!alloc.getRing()) {
        allocations.push_back(layOutSlot({alloc}));
        continue;
      }
      SmallVector<AllocOp> &others = ringBuffers[alloc.getRingAttr()];
      if (!others.empty() && others[0].getSlots() != alloc.getSlots())
        return alloc.emitOpError("must have as many slots as its ring's other buffers");
      others.push_back(alloc);
    }
    for (auto &[name, buffers] : ringBuffers)
      allocations.push_back(layOutSlot(buffers));
    sortDescending(allocations,
                   [](const Allocation &x) { return std::pair(x.alignment, x.bytes()); });
    return success();
  }

  void requireAlignment(Value buffer, int64_t bytes) {
    int64_t &least = leastAlignments[allocOf(buffer)];
    least = std::max(least, bytes);
  }

  /// A reduction ends with a barrier of the whole block, so they can all use the same memory.
  LogicalResult findReductions() {
    for (auto sum : opsWithin<ReduceOp>(kernel)) {
      if (sum.scratchBytes() == 0 || sum.getScratch())
        continue;
      if (isInProgramOrder(kernel) || sum->getParentOfType<RolesOp>())
        return sum.emitOpError(
            "reduces across warps, which takes the whole block and not one role");
      reductions.push_back(sum);
      scratchBytes = std::max(scratchBytes, sum.scratchBytes());
    }
    return success();
  }

  LogicalResult findRings() {
    for (Operation *op : ops) {
      for (RingAttr ring : ringsOf(op)) {
        if (ring.getOffset() != kNoOffset)
          continue;
        if (isa<InitOp>(op))
          rings.insert({ring, 0});
        else if (!rings.contains(ring))
          return op->emitOpError("uses a ring that no tile.init has set up");
      }
    }
    return success();
  }

  int64_t alignmentOf(AllocOp alloc) {
    return std::max<int64_t>(alloc.getType().alignment(), leastAlignments.lookup(alloc));
  }

  Allocation layOutSlot(SmallVector<AllocOp> buffers) {
    sortDescending(buffers, [&](AllocOp x) { return alignmentOf(x); });
    Allocation allocation{.slots = static_cast<int64_t>(buffers[0].getSlots()),
                          .alignment = alignmentOf(buffers[0])};
    int64_t used = 0;
    for (AllocOp buffer : buffers) {
      used = llvm::alignTo(used, alignmentOf(buffer));
      allocation.buffers.emplace_back(buffer, used);
      used += buffer.getType().bytes();
    }
    allocation.slotBytes = llvm::alignTo(used, allocation.alignment);
    return allocation;
  }

  /// A buffer lives from its first access to its last. If either is in a loop within the buffer's
  /// block, it lives through all of that loop. A ring's filler runs ahead of program order, so its
  /// buffers always live.
  Lifetime lifetimeOf(AllocOp alloc) {
    if (alloc.getRing())
      return {};
    auto numberOf = [&](Operation *op) {
      return static_cast<int>(llvm::find(ops, op) - ops.begin());
    };
    Lifetime lifetime{INT_MAX, 0};
    for (Operation &op : *alloc->getBlock()) {
      if (llvm::none_of(accessesWithin(&op), [&](const Access &x) { return x.alloc == alloc; }))
        continue;
      lifetime.first = std::min(lifetime.first, numberOf(&op));
      lifetime.last = numberOf(opsWithin(&op).back());
    }
    return lifetime;
  }

  /// Offsets run on past the shared memory, so that later passes see one range of bytes. Small
  /// buffers get the shared memory, since a thread waits for each of their few loads. Returns its
  /// end.
  int64_t placeWithOverflow(int64_t start) {
    int64_t boundary = llvm::alignDown(target.sharedBytes, allocations.front().alignment);
    sortDescending(allocations, [](const Allocation &x) { return -x.bytes(); });
    int64_t overflow = llvm::alignTo(place(start, boundary) - boundary, kTmaAlignment);
    kernel->setAttr(kOverflowBytesAttribute, Builder(kernel).getI64IntegerAttr(overflow));
    return boundary;
  }

  /// Gives each allocation the lowest offset that is free throughout its lifetime, and at which it
  /// does not cross the boundary. Returns the end.
  int64_t place(int64_t start, int64_t boundary = 0) {
    int64_t end = std::max(start, boundary);
    for (auto [index, allocation] : llvm::enumerate(allocations)) {
      SmallVector<const Allocation *> taken;
      for (const Allocation &other : ArrayRef(allocations).take_front(index))
        if (other.lifetime.overlaps(allocation.lifetime))
          taken.push_back(&other);
      std::ranges::sort(taken, {}, &Allocation::offset);
      allocation.placeFrom(start, taken);
      if (allocation.offset < boundary && boundary < allocation.end())
        allocation.placeFrom(boundary, taken);
      end = std::max(end, allocation.end());
    }
    if (scratchBytes != 0) {
      scratchOffset = llvm::alignTo(end, sizeof(float));
      end = scratchOffset + scratchBytes;
    }
    for (auto &[ring, offset] : rings) {
      offset = llvm::alignTo(end, kMbarrierBytes);
      end = offset + int64_t{ring.getSlots()} * kMbarrierBytes;
    }
    return end;
  }

  LogicalResult refuse(int64_t total) {
    InFlightDiagnostic error = kernel.emitOpError("needs ")
                               << total << " bytes of shared memory, and " << target.chip
                               << " allows " << target.sharedBytes
                               << "; take smaller tiles or fewer slots";
    if (!allocations.empty()) {
      auto *largest = std::ranges::max_element(allocations, {}, &Allocation::bytes);
      error.attachNote(largest->buffers[0].first.getLoc())
          << "the largest buffer or ring takes " << largest->bytes() << " bytes";
    }
    return error;
  }

  void writeOffsets() {
    for (Allocation &allocation : allocations) {
      for (auto [alloc, offset] : allocation.buffers) {
        alloc.setOffset(allocation.offset + offset);
        if (alloc.getRing())
          alloc.setSlotBytes(allocation.slotBytes);
      }
    }
    for (ReduceOp sum : reductions)
      sum.setScratch(scratchOffset);
    auto placed = [&](RingAttr ring) -> Attribute {
      if (!rings.contains(ring))
        return ring;
      return RingAttr::get(ring.getContext(), ring.getName(), static_cast<int>(rings[ring]),
                           ring.getSlots(), ring.getArrivals());
    };
    for (Operation *op : ops) {
      SmallVector<Attribute> named = llvm::map_to_vector(ringsOf(op), placed);
      if (auto init = dyn_cast<InitOp>(op))
        init.setRingsAttr(ArrayAttr::get(op->getContext(), named));
      else if (!named.empty())
        op->setAttr("ring", named[0]);
    }
  }

  gpu::GPUFuncOp kernel;
  const Target &target;
  SmallVector<Operation *> ops;
  /// What TMA and views need of a buffer's offset, beside its own type.
  DenseMap<AllocOp, int64_t> leastAlignments;
  SmallVector<Allocation, 0> allocations;
  /// The reductions across warps that lack scratch memory, and the memory that they get.
  SmallVector<ReduceOp> reductions;
  int64_t scratchOffset = 0, scratchBytes = 0;
  /// The rings of mbarriers that lack an offset, and the one that each gets.
  llvm::MapVector<RingAttr, int64_t> rings;
};

LogicalResult allocate(gpu::GPUFuncOp kernel, const Target &target) {
  return Allocator(kernel, target).run();
}

} // namespace
} // namespace recurc::tile

namespace recurc {

#define GEN_PASS_DEF_TILEALLOCATE
#include "lowering/tile/Passes.h.inc"

namespace {

struct TileAllocate : impl::TileAllocateBase<TileAllocate> {
  void runOnOperation() override {
    if (failed(tile::forEachKernel(getOperation(), tile::allocate)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
