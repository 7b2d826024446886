// Warp roles, and the mbarriers between them.
#include "lowering/target/nvidia/PtxThread.h"

using namespace mlir;

namespace recurc::distribute {
namespace {

constexpr int kAllLanes = -1;

} // namespace

void PtxThread::syncWarp() { NVVM::SyncWarpOp::create(b, b.i32(kAllLanes)); }

void PtxThread::fenceAsyncProxy() {
  NVVM::FenceProxyOp::create(b, NVVM::ProxyKind::async_shared,
                             b.getAttr<NVVM::SharedSpaceAttr>(NVVM::SharedSpace::shared_cta));
}

Value PtxThread::elect() {
  if (!target.has(kElect))
    return b.equal(lane(), 0);
  return b.make<NVVM::ElectSyncOp>(b.getI1Type(), /*membermask=*/Value());
}

Value PtxThread::inOtherBlock(Value address) {
  Value rank = b.make<NVVM::ClusterId>(b.getI32Type());
  return ptx("mapa.shared::cluster.u32 $0, $1, $2;", b.getI32Type(), {address, b.bitXor(rank, 1)},
             Effect::None)[0];
}

Value PtxThread::barrierAddress(tile::RingAttr ring, Value step) {
  if (ring.getOffset() == tile::kNoOffset && !std::exchange(isBroken, true))
    b.emitError("the ring '") << ring.getName() << "' has no offset; run tile-allocate first";
  Value slot = b.rem(step, ring.getSlots());
  return sharedAddress(b.add(b.mul(slot, tile::kMbarrierBytes), ring.getOffset()));
}

void PtxThread::lower(tile::InitOp op) {
  std::optional<ArrayRef<int32_t>> threads = kernel.getKnownBlockSize();
  for (auto ring : op.getRings().getAsRange<tile::RingAttr>())
    if (threads && std::cmp_greater(ring.getSlots(), (*threads)[0]) &&
        !std::exchange(isBroken, true))
      op.emitOpError("sets up one slot of a ring in each thread, and the block has too few");
  for (auto ring : op.getRings().getAsRange<tile::RingAttr>())
    b.when(b.less(thread, ring.getSlots()), [&] {
      NVVM::MBarrierInitOp::create(b, sharedPointer(barrierAddress(ring, thread)),
                                   b.i32(int64_t{ring.getArrivals()} * kWarpSize),
                                   /*predicate=*/Value());
    });
  if (target.hasAsyncProxy())
    fenceAsyncProxy();
  if (!op.getCluster()) {
    gpu::BarrierOp::create(b);
  } else if (require(target.has(kClusters), op, "clusters")) {
    kernel->setAttr(NVVM::NVVMDialect::getClusterDimAttrName(), b.getDenseI32ArrayAttr({2, 1, 1}));
    NVVM::ClusterArriveOp::create(b, /*aligned=*/nullptr);
    NVVM::ClusterWaitOp::create(b, /*aligned=*/nullptr);
  }
}

void PtxThread::lower(tile::ArriveOp op) {
  Value barrier = barrierAddress(op.getRing(), op.getStep());
  if (op.getFetches())
    NVVM::CpAsyncMBarrierArriveOp::create(b, sharedPointer(barrier));
  if (op.getPublishes())
    fenceAsyncProxy();
  if (op.getExpects())
    b.when(elect(), [&] {
      NVVM::MBarrierExpectTxOp::create(b, sharedPointer(barrier),
                                       b.i32(op.getExpectsAttr().getInt()));
    });
  syncWarp();
  // Each arrival at the other block's mbarrier is a message between SMs, so one lane arrives there
  // with the count of its whole warp.
  if (op.getCluster() && require(target.has(kClusters), op, "clusters"))
    ptx("@$1 mbarrier.arrive.shared::cluster.b64 _, [$0], " + Twine(kWarpSize) + ";", {},
        {inOtherBlock(barrier), b.equal(lane(), 0)}, Effect::Memory);
  // One lane could arrive for its warp, but it is no faster, and racecheck would report the others.
  NVVM::MBarrierArriveOp::create(b, TypeRange(), sharedPointer(barrier), /*count=*/Value());
}

void PtxThread::lower(tile::AwaitOp op) {
  Value barrier = barrierAddress(op.getRing(), op.getStep());
  Value parity = b.bitAnd(b.div(op.getStep(), op.getRing().getSlots()), 1);
  // A new mbarrier is in its first even phase, and so behaves as if an odd one had just ended.
  if (op.getPrevious())
    parity = b.bitXor(parity, 1);
  ptx(Twine("{ .reg .pred done; again: mbarrier.") +
          (target.has(kSuspendingWait) ? "try_wait" : "test_wait") +
          ".parity.shared.b64 done, [$0], $1; @!done bra again; }",
      {}, {barrier, parity}, Effect::Memory);
  // Lanes may leave the loop at different times, and what follows needs them together.
  if (!target.has(kSuspendingWait))
    syncWarp();
  if (op.getReclaims())
    fenceAsyncProxy();
}

void PtxThread::lower(tile::BarrierOp op) {
  NVVM::BarrierOp::create(b, TypeRange(), b.i32(op.getId()),
                          b.i32(int64_t{op.getWarps()} * kWarpSize), /*reductionOp=*/nullptr,
                          /*reductionPredicate=*/Value());
}

void PtxThread::lower(tile::ProxyFenceOp op) {
  if (require(target.hasAsyncProxy(), op, "an async proxy"))
    fenceAsyncProxy();
}

void PtxThread::lower(tile::FollowOp) {
  NVVM::GriddepcontrolOp::create(b, NVVM::GridDepActionKind::launch_dependents);
  NVVM::GriddepcontrolOp::create(b, NVVM::GridDepActionKind::wait);
}

Operation *PtxThread::branchToRoles(tile::RolesOp op) {
  // The shuffle shows ptxas that the number is the same in every lane, so that what depends on it
  // can stay in uniform registers.
  Value warp = op.getWarp() ? op.getWarp()
                            : b.make<gpu::ShuffleOp>(b.div(thread, kWarpSize), 0, kWarpSize,
                                                     gpu::ShuffleMode::IDX);
  OpBuilder::InsertionGuard guard(b);
  Operation *outermost = nullptr;
  int first = 0;
  for (auto [index, role] : llvm::enumerate(op.getRoles())) {
    int end = first + op.getWarps()[index];
    auto branch = scf::IfOp::create(b, b.less(warp, end), /*withElseRegion=*/true);
    outermost = outermost != nullptr ? outermost : branch;
    b.setInsertionPointToStart(branch.thenBlock());
    if (std::optional<ArrayRef<int32_t>> budgets = op.getRegisters()) {
      int budget = (*budgets)[index];
      using enum NVVM::SetMaxRegisterAction;
      NVVM::SetMaxRegisterOp::create(b, budget,
                                     budget > *llvm::min_element(*budgets) ? increase : decrease);
    }
    role.getArgument(0).replaceAllUsesWith(b.sub(warp, first));
    branch.thenBlock()->getOperations().splice(b.getInsertionPoint(), role.front().getOperations());
    b.setInsertionPointToStart(branch.elseBlock());
    first = end;
  }
  return outermost;
}

} // namespace recurc::distribute
