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

  /// Issues `first` and the products that can start with it. Returns the last op that it added.
  Operation *issue(MmaOp first) {
    SmallVector<MmaOp> batch = batchFrom(first);
    fence(batch);
    Operation *last = nullptr;
    for (auto [index, product] : llvm::enumerate(batch)) {
      llvm::erase_if(running, [&](const Running &x) { return x.result == product.getAddend(); });
      running.push_back({product, committed});
      if (index + 1 < batch.size() && batch[index + 1].getAddend() == product.getResult())
        continue;
      OpBuilder b(product.getContext());
      b.setInsertionPointAfter(product);
      last = inRole(role, CommitOp::create(b, product.getLoc()));
      ++committed;
    }
    return last;
  }

  /// Waits for the products that must have finished before `op`.
  void waitBefore(Operation *op) {
    auto last = std::ranges::find_if(running.rbegin(), running.rend(),
                                     [&](const Running &x) { return mustWait(op, x.result); });
    if (last == running.rend())
      return;
    int group = last->group;
    SmallVector<Value> results;
    for (const Running &x : running)
      if (x.group <= group)
        results.push_back(x.result);
    running.erase(running.begin(), running.begin() + results.size());

    OpBuilder b(op);
    auto wait = WaitOp::create(b, op->getLoc(), ValueRange(results).getTypes(), results);
    if (int pending = committed - 1 - group; pending > 0)
      wait.setPending(pending);
    inRole(role, wait);
    for (auto [result, ready] : llvm::zip(results, wait.getReady()))
      result.replaceAllUsesExcept(ready, wait);
  }

private:
  struct Running {
    Value result;
    int group = 0;
  };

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

  [[nodiscard]] bool isRunning(Value tile) const {
    return llvm::any_of(running, [&](const Running &x) { return x.result == tile; });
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
    return isRunning(tile) || llvm::is_contained(batch, tile.getDefiningOp<MmaOp>());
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
  /// In the order of their groups.
  SmallVector<Running> running;
  int committed = 0;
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
