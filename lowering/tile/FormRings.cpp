// The buffers of a ring are filled by one role and then used by any. With `step` counting the
// executions of their block, the pass adds:
//
//   filler   await empty[step − slots];  fill the slot;  arrive full[step]
//   user     await full[step];  use the slot;  arrive empty[step]
//
// Each wait is for an op that comes earlier in program order, so the roles cannot deadlock. Each
// role awaits every step, so none can miss a phase of an mbarrier.
#include "lowering/support/Code.h"
#include "lowering/tile/Accesses.h"
#include "lowering/tile/Kernels.h"
#include "lowering/tile/Passes.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "llvm/ADT/MapVector.h"

using namespace mlir;

namespace recurc::tile {
namespace {

bool isFetch(Operation *op) { return isa<FetchOp, FetchMappedOp>(op); }

/// Whether two buffers are columns of one matrix, and are known to have none in common.
bool areOtherColumns(Value x, Value y) {
  auto left = x.getDefiningOp<ColumnsOp>(), right = y.getDefiningOp<ColumnsOp>();
  if (!left || !right || left.getBuffer() != right.getBuffer())
    return false;
  std::optional<int64_t> first = getConstantIntValue(left.getColumn()),
                         second = getConstantIntValue(right.getColumn());
  return first && second &&
         (*first + left.getType().getColumns() <= *second ||
          *second + right.getType().getColumns() <= *first);
}

/// How often the block of `op` has run before. Each loop around it gets the count to carry.
Value countExecutions(Operation *op) {
  // The rings of one block share their count, which saves registers.
  if (auto slots = op->getBlock()->getOps<SlotOp>();
      !slots.empty() && op->getParentOfType<scf::ForOp>())
    return (*slots.begin()).getStep();
  SmallVector<scf::ForOp> loops;
  for (auto loop = op->getParentOfType<scf::ForOp>(); loop;
       loop = loop->getParentOfType<scf::ForOp>())
    loops.push_back(loop);
  Code b(op->getLoc(), &op->getParentOfType<gpu::GPUFuncOp>().getBody());
  IRRewriter rewriter(b);
  Value count = b.i32(0);
  OpOperand *next = nullptr;
  for (scf::ForOp loop : llvm::reverse(loops)) {
    auto counting = cast<scf::ForOp>(*loop.replaceWithAdditionalIterOperands(
        rewriter, count, /*replaceInitOperandUsesInLoop=*/false));
    if (next != nullptr)
      next->set(counting.getResults().back());
    count = counting.getRegionIterArgs().back();
    next = &counting.getBody()->getTerminator()->getOpOperands().back();
  }
  if (next != nullptr) {
    b.setInsertionPoint(next->getOwner());
    next->set(b.add(count, 1));
  }
  return count;
}

class Ring {
public:
  Ring(gpu::GPUFuncOp kernel, ArrayRef<AllocOp> allocs) : kernel(kernel), allocs(allocs) {}

  /// Finds the ops of the ring's block that fill a slot, and those that use it.
  LogicalResult analyze() {
    AllocOp first = allocs.front();
    for (AllocOp alloc : allocs)
      if (alloc->getBlock() != first->getBlock() || alloc.getSlots() != first.getSlots())
        return alloc.emitOpError("must have the block and the slots of its ring's other buffers");
    if (first->getParentOfType<scf::IfOp>())
      return first.emitOpError("is in a ring, so it cannot be inside a branch");
    for (Operation &op : *first->getBlock()) {
      SmallVector<Access> accesses = accessesWithin(&op);
      llvm::erase_if(accesses, [&](Access &x) { return !llvm::is_contained(allocs, x.alloc); });
      if (!accesses.empty() && failed(classify(&op, accesses)))
        return failure();
    }
    if (users.empty())
      return first.emitOpError("is in a ring that nothing uses");
    return success();
  }

  /// Appends the two rings of mbarriers to `rings`.
  void rewrite(SmallVector<Attribute> &rings) {
    AllocOp first = allocs.front();
    Value step = countExecutions(first);
    Code b(first.getLoc(), first);
    SmallVector<Value> slots;
    for (AllocOp alloc : allocs) {
      // The first await names every slot, so all of them move up to the first.
      if (!slots.empty())
        alloc->moveAfter(slots.back().getDefiningOp());
      b.setInsertionPointAfter(alloc);
      auto slot = SlotOp::create(b, alloc, step);
      alloc.getResult().replaceAllUsesExcept(slot, slot);
      slots.push_back(slot);
    }

    auto makeRing = [&](StringRef suffix, int warps) {
      auto ring = RingAttr::get(b.getContext(), (*first.getRing() + suffix).str(), kNoOffset,
                                first.getSlots(), warps);
      rings.push_back(ring);
      return ring;
    };
    int userWarps = 0;
    for (auto &[role, span] : users)
      userWarps += findRole(kernel, role).getWarps();
    RingAttr full = makeRing("_full", findRole(kernel, filler).getWarps());
    RingAttr empty = makeRing("_empty", userWarps);

    b.setInsertionPoint(fill.front());
    inRole(filler, AwaitOp::create(b, empty, step, /*reclaims=*/false, /*previous=*/true, slots));
    bool fetches = false;
    for (Operation *op : copies) {
      fetches |= isa<FetchOp>(op);
      if (auto fetch = dyn_cast<FetchMappedOp>(op)) {
        fetch.setRingAttr(full);
        fetch.getStepMutable().assign(step);
      }
    }
    b.setInsertionPointAfter(fill.back());
    inRole(filler, ArriveOp::create(b, full, step, fetches, /*publishes=*/false, /*cluster=*/false,
                                    /*expects=*/nullptr, slots));
    for (auto &[role, span] : users) {
      b.setInsertionPoint(startOfIssue(span.first));
      inRole(role, AwaitOp::create(b, full, step));
      b.setInsertionPointAfter(span.last);
      inRole(role, ArriveOp::create(b, empty, step));
    }
  }

private:
  /// The first and the last op of the block in which a role uses the slot.
  struct Span {
    Operation *first = nullptr, *last = nullptr;
  };

  LogicalResult classify(Operation *op, ArrayRef<Access> accesses) {
    for (const Access &access : accesses)
      if (!findRole(kernel, roleOf(access.op)))
        return access.op->emitOpError("has no role; run tile-assign-roles first");
    if (!filler)
      filler = roleOf(accesses.front().op);
    bool isFilling = users.empty() && llvm::all_of(accesses, [&](const Access &x) {
                       return x.isWrite && roleOf(x.op) == filler;
                     });
    if (!isFilling && fill.empty())
      return op->emitOpError("uses a ring's buffer before one role has filled it");
    for (const Access &access : accesses) {
      bool isInBranch = isa<scf::IfOp>(op) && access.op->getParentOp() == op;
      if (isFetch(access.op) && (!isFilling || (access.op != op && !isInBranch)))
        return access.op->emitOpError("must stand in the block of its ring, or in a branch there, "
                                      "before the ring's buffers are used");
      if (!isFilling) {
        users.try_emplace(roleOf(access.op), Span{op, op}).first->second.last = op;
        continue;
      }
      // Nothing could order a second write against a copy that is still under way.
      for (const Access &earlier : writes)
        if (earlier.alloc == access.alloc && (isFetch(access.op) || isFetch(earlier.op)) &&
            !areOtherColumns(earlier.buffer, access.buffer) &&
            !scf::insideMutuallyExclusiveBranches(access.op, earlier.op))
          return access.op->emitOpError("fills a buffer twice, once by a copy");
      writes.push_back(access);
      if (isFetch(access.op))
        copies.push_back(access.op);
    }
    if (isFilling)
      fill.push_back(op);
    return success();
  }

  gpu::GPUFuncOp kernel;
  SmallVector<AllocOp> allocs;
  StringAttr filler;
  /// The ops of the ring's block that fill a slot, and the fetches among and within them.
  SmallVector<Operation *> fill, copies;
  SmallVector<Access> writes;
  llvm::MapVector<StringAttr, Span> users;
};

LogicalResult checkFetches(gpu::GPUFuncOp kernel) {
  for (Access &access : accessesWithin(kernel)) {
    if (!isFetch(access.op))
      continue;
    if (!access.alloc || !access.alloc.getRing())
      return access.op->emitOpError("completes on an mbarrier, so its buffer needs a ring");
    if (RoleAttr role = findRole(kernel, roleOf(access.op)); role && role.getWarps() != 1)
      return access.op->emitOpError("needs a role of one warp");
  }
  return success();
}

LogicalResult formRings(gpu::GPUFuncOp kernel, const Target &) {
  if (!isInProgramOrder(kernel) || !opsWithin<InitOp>(kernel).empty())
    return success();
  if (SmallVector<SlotOp> slots = opsWithin<SlotOp>(kernel); !slots.empty())
    return slots[0].emitOpError("is for explicit roles; in program order an alloc picks its slot");
  if (failed(checkFetches(kernel)))
    return failure();
  llvm::MapVector<StringAttr, SmallVector<AllocOp>> allocs;
  for (auto alloc : opsWithin<AllocOp>(kernel))
    if (alloc.getRing())
      allocs[alloc.getRingAttr()].push_back(alloc);

  SmallVector<Attribute> rings;
  for (auto &[name, buffers] : allocs) {
    // Counting replaces loops, so each ring is analyzed only after the last has been rewritten.
    Ring ring(kernel, buffers);
    if (failed(ring.analyze()))
      return failure();
    ring.rewrite(rings);
  }
  if (!rings.empty()) {
    Code b(kernel.getLoc(), &kernel.getBody());
    InitOp::create(b, b.getArrayAttr(rings));
  }
  return success();
}

} // namespace
} // namespace recurc::tile

namespace recurc {

#define GEN_PASS_DEF_TILEFORMRINGS
#include "lowering/tile/Passes.h.inc"

namespace {

struct TileFormRings : impl::TileFormRingsBase<TileFormRings> {
  void runOnOperation() override {
    if (failed(tile::forEachKernel(getOperation(), tile::formRings)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
