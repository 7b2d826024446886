// `wgmma` runs in the background. Its registers must be fenced before it starts, and neither they
// nor its buffers may be touched until a wait. Products are committed in groups, which finish in
// order, and a wait names how many of the latest groups may still run:
//
//   %a = mma ...            fence;  %a = mma ...;  commit
//   %b = mma ...      →             %b = mma ...;  commit
//   use %a                  wait %a {pending = 1};  use %a
//   use %b                  wait %b;  use %b
#include "lowering/tile/Accesses.h"
#include "lowering/tile/Kernels.h"
#include "lowering/tile/Passes.h"

#include "llvm/ADT/MapVector.h"

using namespace mlir;

namespace recurc::tile {
namespace {

/// One role's products in one block.
class Queue {
public:
  explicit Queue(StringAttr role) : role(role) {}

  /// Issues `first` and the products that can start with it, as one group. Returns its commit.
  Operation *issue(MmaOp first) {
    SmallVector<MmaOp> batch = batchFrom(first);
    fence(batch);
    for (MmaOp product : batch) {
      llvm::erase(running, product.getAddend());
      running.push_back(product);
    }
    return commitAfter(batch.back());
  }

  /// Waits for the products that must have finished before `op`.
  void waitBefore(Operation *op) {
    if (auto wait = dyn_cast<WaitOp>(op)) { // The kernel's own, which ends every group.
      wait.removePendingAttr();
      llvm::erase_if(running, [&](Value x) { return llvm::is_contained(wait.getTiles(), x); });
      return;
    }
    size_t count = running.size();
    while (count > 0 && !mustWait(op, running[count - 1]))
      --count;
    if (count == 0)
      return;
    SmallVector<Value> results(ArrayRef(running).take_front(count));
    running.erase(running.begin(), running.begin() + count);
    int pending = endGroupWith(results.back().getDefiningOp(), op);

    OpBuilder b(op);
    auto wait = WaitOp::create(b, op->getLoc(), ValueRange(results).getTypes(), results);
    if (pending > 0)
      wait.setPending(pending);
    inRole(role, wait);
    for (auto [result, ready] : llvm::zip(results, wait.getReady()))
      result.replaceAllUsesExcept(ready, wait);
  }

private:
  Operation *commitAfter(Operation *product) {
    OpBuilder b(product->getContext());
    b.setInsertionPointAfter(product);
    return inRole(role, CommitOp::create(b, product->getLoc()));
  }

  /// Splits a group after this product, so that the rest of it can go on past a wait before `op`.
  /// Returns how many later groups there are by then.
  int endGroupWith(Operation *product, Operation *op) {
    bool isSplit = !isa<CommitOp>(product->getNextNode());
    Operation *commit = isSplit ? commitAfter(product) : product->getNextNode();
    int groups = 0;
    for (Operation *later = commit->getNextNode(); later != op; later = later->getNextNode()) {
      if (roleOf(later) != role)
        continue;
      if (isa<CommitOp>(later))
        ++groups;
      // A wait in between is for earlier products, and now has one more group behind those.
      if (auto wait = dyn_cast<WaitOp>(later); wait && isSplit)
        wait.setPending(wait.getPending().value_or(0) + 1);
    }
    return groups;
  }

  /// A product may add to an accumulator that is still running, if nothing else needs its value.
  static bool continues(Operation *op, Value accumulator) {
    MmaOp product = asAsynchronousProduct(op);
    return product && product.getAddend() == accumulator && accumulator.hasOneUse();
  }

  bool mustWait(Operation *op, Value accumulator) const {
    if (op->hasTrait<OpTrait::IsTerminator>())
      return true;
    for (Operation *user : accumulator.getUsers())
      if (op->isAncestor(user) && !continues(op, accumulator))
        return true;
    for (Operation *inner : opsWithin(op)) {
      // After a signal, other warps may write any buffer. Groups in a loop cannot be counted.
      bool signals = isa<ArriveOp, BarrierOp, gpu::BarrierOp>(inner);
      bool startsGroups = inner != op && asAsynchronousProduct(inner);
      if (roleOf(inner) == role && (signals || startsGroups))
        return true;
    }
    // Views have no alloc, so each may overlap any other.
    for (const Access &access : accessesWithin(op))
      for (MmaOp product : productsInto(accumulator))
        for (const Access &read : accessesOf(product))
          if (access.isWrite && access.alloc == read.alloc)
            return true;
    return false;
  }

  /// The products that follow one another, with only addresses computed between them.
  SmallVector<MmaOp> batchFrom(MmaOp first) {
    SmallVector<MmaOp> batch{first};
    for (Operation *op = first->getNextNode(); op != nullptr; op = op->getNextNode()) {
      MmaOp product = asAsynchronousProduct(op);
      if (!product) {
        if (!isMemoryEffectFree(op) || op->getNumRegions() != 0 ||
            llvm::any_of(llvm::concat<Type>(op->getOperandTypes(), op->getResultTypes()), isTile))
          break;
        continue;
      }
      Value addend = product.getAddend();
      if (roleOf(op) != role || (addend && isUnfinished(addend, batch) && !continues(op, addend)))
        break;
      batch.push_back(product);
    }
    return batch;
  }

  [[nodiscard]] bool isUnfinished(Value tile, ArrayRef<MmaOp> batch) const {
    return llvm::is_contained(running, tile) ||
           llvm::is_contained(batch, tile.getDefiningOp<MmaOp>());
  }

  void fence(ArrayRef<MmaOp> batch) {
    SmallVector<Value> tiles;
    SmallVector<std::pair<OpOperand *, size_t>> uses;
    for (MmaOp product : batch) {
      for (OpOperand &use : product->getOpOperands()) {
        if (!isTile(use.get().getType()) || isUnfinished(use.get(), batch))
          continue;
        // Products share a left operand, but each overwrites its own copy of an addend.
        size_t index = llvm::find(tiles, use.get()) - tiles.begin();
        if (index == tiles.size() || use.get() == product.getAddend()) {
          index = tiles.size();
          tiles.push_back(use.get());
        }
        uses.emplace_back(&use, index);
      }
    }
    OpBuilder b(batch.front());
    auto op = inRole(
        role, FenceOp::create(b, batch.front()->getLoc(), ValueRange(tiles).getTypes(), tiles));
    for (auto [use, index] : uses)
      use->set(op.getResult(index));
  }

  StringAttr role;
  /// The accumulators that have not been waited for, in the order of their last products.
  SmallVector<Value> running;
};

void orderBlock(Block &block) {
  if (!block.getOps<CommitOp>().empty() ||
      llvm::none_of(block.getOps<MmaOp>(), asAsynchronousProduct))
    return;
  // A role's region has no terminator. This one stands in until the last waits are placed.
  Operation *end = nullptr;
  if (!block.back().hasTrait<OpTrait::IsTerminator>()) {
    OpBuilder b = OpBuilder::atBlockEnd(&block);
    end = scf::YieldOp::create(b, block.back().getLoc());
  }
  llvm::MapVector<StringAttr, std::unique_ptr<Queue>> queues;
  for (Operation *op = &block.front(); op != nullptr; op = op->getNextNode()) {
    for (auto &[role, queue] : queues)
      queue->waitBefore(op);
    MmaOp product = asAsynchronousProduct(op);
    if (!product)
      continue;
    std::unique_ptr<Queue> &queue = queues[roleOf(op)];
    if (!queue)
      queue = std::make_unique<Queue>(roleOf(op));
    op = queue->issue(product);
  }
  if (end != nullptr)
    end->erase();
}

LogicalResult orderProducts(gpu::GPUFuncOp kernel, const Target &) {
  SmallVector<Block *> blocks;
  kernel.walk([&](Block *block) { blocks.push_back(block); });
  for (Block *block : blocks)
    orderBlock(*block);
  return success();
}

} // namespace
} // namespace recurc::tile

namespace recurc {

#define GEN_PASS_DEF_TILEORDERPRODUCTS
#include "lowering/tile/Passes.h.inc"

namespace {

struct TileOrderProducts : impl::TileOrderProductsBase<TileOrderProducts> {
  void runOnOperation() override {
    if (failed(tile::forEachKernel(getOperation(), tile::orderProducts)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
