// Walks a tile kernel, and gives each op to the code that knows one thread's share of it.
#include "lowering/target/gpu/Passes.h"
#include "lowering/target/nvidia/PtxThread.h"
#include "lowering/target/spirv/SpirvThread.h"

#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace recurc::distribute {
namespace {

bool hasTile(TypeRange types) { return llvm::any_of(types, tile::isTile); }

bool isBuffer(Type type) { return isa<BufferType>(type); }

class Distributor {
public:
  Distributor(gpu::GPUFuncOp kernel, Thread &thread)
      : kernel(kernel), thread(thread), b(thread.b) {}

  LogicalResult run() {
    if (kernel->hasAttr(tile::kRolesAttribute))
      return kernel.emitOpError("is still in program order; run tile-split-roles first");
    lowerBlock(kernel.getBody().front());
    if (thread.isBroken)
      return failure();
    for (Operation *op : replaced)
      op->dropAllReferences();
    for (Operation *op : replaced)
      op->erase();
    return success();
  }

private:
  void lowerBlock(Block &block) {
    for (Operation &op : llvm::make_early_inc_range(block)) {
      if (thread.isBroken)
        return;
      b.setInsertionPoint(&op);
      b.setLoc(op.getLoc());
      lowerOp(&op);
    }
  }

  void lowerRegions(Operation *op) {
    for (Region &region : op->getRegions())
      for (Block &block : region)
        lowerBlock(block);
  }

  void refuse(Operation *op, StringRef reason) {
    op->emitOpError(reason);
    thread.isBroken = true;
  }

  Registers flatten(ValueRange values) {
    Registers all;
    for (Value value : values)
      all.append(tile::layoutOf(value) ? thread.registers[value] : Registers{value});
    return all;
  }

  /// The inverse of `flatten`, for values shaped like `like`.
  void deal(ValueRange flat, ValueRange to, ValueRange like) {
    for (auto [value, model] : llvm::zip(to, like)) {
      size_t count = flatten(model).size();
      if (tile::layoutOf(value))
        thread.registers[value] = flat.take_front(count);
      else
        value.replaceAllUsesWith(flat.front());
      flat = flat.drop_front(count);
    }
  }

  void lowerLoop(scf::ForOp old) {
    auto loop = scf::ForOp::create(b, old.getLowerBound(), old.getUpperBound(), old.getStep(),
                                   flatten(old.getInitArgs()), [](auto &&...) {});
    loop.getBody()->getOperations().splice(loop.getBody()->end(), old.getBody()->getOperations());
    old.getInductionVar().replaceAllUsesWith(loop.getInductionVar());
    deal(loop.getRegionIterArgs(), old.getRegionIterArgs(), old.getInitArgs());
    deal(loop.getResults(), old.getResults(), old.getInitArgs());
    lowerRegions(loop);
  }

  void lowerBranch(scf::IfOp old) {
    auto branch = scf::IfOp::create(b, TypeRange(), old.getCondition(), /*addThenBlock=*/false,
                                    /*addElseBlock=*/false);
    branch.getThenRegion().takeBody(old.getThenRegion());
    branch.getElseRegion().takeBody(old.getElseRegion());
    SmallVector<Value> models(branch.thenYield().getOperands());
    if (old.getCondition().getDefiningOp<LLVM::ExpectOp>())
      thread.withoutHoisting(branch.thenBlock(), [&] { lowerBlock(*branch.thenBlock()); });
    else
      lowerBlock(*branch.thenBlock());
    for (Block &block : branch.getElseRegion())
      lowerBlock(block);
    // Only now is it known how many registers the results have.
    b.setInsertionPoint(old);
    auto typed = scf::IfOp::create(b, branch.thenYield().getOperandTypes(), old.getCondition(),
                                   /*addThenBlock=*/false, /*addElseBlock=*/false);
    typed.getThenRegion().takeBody(branch.getThenRegion());
    typed.getElseRegion().takeBody(branch.getElseRegion());
    branch.erase();
    deal(typed.getResults(), old.getResults(), models);
  }

  void lowerElementwise(Operation *op) {
    if (!op->hasTrait<OpTrait::Elementwise>() || op->getNumResults() != 1 ||
        llvm::any_of(
            llvm::concat<Type>(op->getOperandTypes(), op->getResultTypes()),
            [](Type type) { return getElementTypeOrSelf(type).getIntOrFloatBitWidth() == 16; }))
      return refuse(op, "cannot take these tiles");
    Value result = op->getResult(0);
    Registers scalars;
    for (int i = 0; i < tile::layoutOf(result).registerCount(); ++i) {
      auto operands = llvm::map_to_vector(op->getOperands(), [&](Value x) {
        return tile::layoutOf(x) ? thread.registers[x][i] : x;
      });
      scalars.push_back(b.remake(op, operands, getElementTypeOrSelf(result)));
    }
    thread.registers[result] = scalars;
  }

  void lowerOp(Operation *op) {
    using namespace tile;
    if (llvm::any_of(op->getResultTypes(), lacksLayout) || isa<ProductOp>(op))
      return refuse(op, "has no layout; run tile-assign-layouts first");
    if (isa<ConvertLayoutOp>(op))
      return refuse(op, "has no instructions of its own; run tile-lower-conversions first");
    if (!isa<TileDialect>(op->getDialect()) && llvm::any_of(op->getOperandTypes(), isBuffer))
      return refuse(op, "cannot take a buffer");
    if (isa<scf::YieldOp>(op))
      return op->setOperands(flatten(op->getOperands()));
    if (!isa<TileDialect>(op->getDialect()) && !hasTile(op->getOperandTypes()) &&
        !hasTile(op->getResultTypes()))
      return lowerRegions(op);
    for (Value operand : op->getOperands())
      if (isa<BufferType, TensorType>(operand.getType()) && !thread.registers.contains(operand))
        return refuse(op, "has an operand that no tile op made");
    replaced.push_back(op);
    TypeSwitch<Operation *>(op)
        .Case<SplatOp, IndexOp, BroadcastOp, RenameOp, PackOp, UnpackOp, SpliceOp, ExchangeOp,
              SpreadOp, ReduceOp, AllocOp, SlotOp, AliasOp, ColumnsOp, ViewOp, LoadOp, GatherOp,
              ReadOp>([&](auto tileOp) {
          Registers result = thread.lower(tileOp);
          thread.registers[op->getResult(0)] = result;
        })
        .Case([&](MmaOp product) {
          Registers result =
              thread.isCareful() ? thread.multiplyInLoops(product) : thread.lower(product);
          thread.registers[product] = result;
        })
        .Case<StoreOp, InvertOp, WriteOp, WatchOp, PrefetchOp, SyncOp>(
            [&](auto tileOp) { thread.lower(tileOp); })
        .Case([](WindowOp) {})
        .Case([&](ScalarOp x) { x.replaceAllUsesWith(thread.registers[x.getTile()].front()); })
        .Case([&](scf::ForOp loop) { lowerLoop(loop); })
        .Case([&](scf::IfOp branch) { lowerBranch(branch); })
        .Default([&](Operation *) {
          if (!isa<TileDialect>(op->getDialect()))
            return lowerElementwise(op);
          FailureOr<Operation *> branches = thread.lowerOwn(op);
          if (failed(branches))
            refuse(op, "does not exist on this target");
          else if (*branches != nullptr)
            lowerRegions(*branches);
        });
  }

  gpu::GPUFuncOp kernel;
  Thread &thread;
  Code &b;
  SmallVector<Operation *> replaced;
};

bool isTileKernel(gpu::GPUFuncOp kernel) {
  return kernel
      .walk([](Operation *op) {
        return isa<tile::TileDialect>(op->getDialect()) ? WalkResult::interrupt()
                                                        : WalkResult::advance();
      })
      .wasInterrupted();
}

} // namespace
} // namespace recurc::distribute

namespace recurc {

#define GEN_PASS_DEF_TILEDISTRIBUTE
#include "lowering/target/gpu/Passes.h.inc"

namespace {

LogicalResult distributeKernel(gpu::GPUFuncOp kernel, const Target &target) {
  std::unique_ptr<distribute::Thread> thread;
  if (target.vulkan)
    thread = std::make_unique<distribute::SpirvThread>(kernel, target);
  else
    thread = std::make_unique<distribute::PtxThread>(kernel, target);
  return distribute::Distributor(kernel, *thread).run();
}

struct TileDistribute : impl::TileDistributeBase<TileDistribute> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    FailureOr<Target> target = Target::of(module);
    if (failed(target))
      return signalPassFailure();
    for (auto kernels : module.getOps<gpu::GPUModuleOp>())
      for (auto kernel : kernels.getOps<gpu::GPUFuncOp>())
        if (distribute::isTileKernel(kernel) && failed(distributeKernel(kernel, *target)))
          return signalPassFailure();
    // Each op has computed its addresses and predicates for itself.
    IRRewriter rewriter(module.getContext());
    DominanceInfo dominance(module);
    eliminateCommonSubExpressions(rewriter, dominance, module);
  }
};

} // namespace
} // namespace recurc
