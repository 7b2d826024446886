// Without mbarriers, no warp can run ahead of another. So the warps of one role take all the ops of
// a kernel in program order, one after another. Other blocks on the SM hide the latency that rings
// would have hidden.
#include "lowering/support/Code.h"
#include "lowering/support/Types.h"
#include "lowering/tile/Accesses.h"
#include "lowering/tile/Kernels.h"
#include "lowering/tile/Passes.h"

using namespace mlir;

namespace recurc::tile {
namespace {

/// A copy takes at most this many columns at a time. With 64 rows and four warps, that is 64
/// registers of each thread. A careful kernel seldom runs, so it takes the shortest code instead.
constexpr int kMostCopiedColumns = 128, kCarefulColumns = 16;

/// Gives each further warp a copy of a tile that fewer warps hold.
void repeatInWarps(Value tile, int warps) {
  LayoutAttr layout = layoutOf(tile);
  if (!layout || layout.warps() >= warps)
    return;
  SmallVector<Digit> threads(layout.getThreads());
  threads.resize(kLaneBits + llvm::Log2_32(warps));
  tile.setType(LayoutAttr::get(tile.getContext(), layout.getRegisters(), threads)
                   .tileOf(getElementTypeOrSelf(tile)));
}

void copyThroughRegisters(FetchOp fetch, RoleAttr role, int mostColumns) {
  Code b(fetch.getLoc(), fetch);
  auto window = fetch.getWindow().getDefiningOp<WindowOp>();
  BufferType type = fetch.getBuffer().getType();
  int columns = std::gcd(type.getColumns(), mostColumns);
  int width = std::gcd(kWidestAccessBytes / bytesOf(window.getType().getElementType()), columns);
  LayoutAttr layout = LayoutAttr::coalesced(
      {type.getRowAxis(), type.getRows()}, {type.getColumnAxis(), columns}, width, role.getWarps());
  auto copyFrom = [&](Value column) {
    SmallVector<Value> origins(window.getOrigins());
    for (auto [axis, origin] : llvm::zip(window.getAxes(), origins))
      if (axis == type.getColumnAxis())
        origin = b.add(origin, column);
    auto moved = cast<WindowOp>(b.clone(*window));
    moved.getOriginsMutable().assign(origins);
    Value tile = inRole(role.getName(), ReadOp::create(b, layout.tileOf(b.getF32Type()), moved));
    inRole(role.getName(), StoreOp::create(b, tile, fetch.getBuffer(), column));
  };
  if (columns == type.getColumns())
    copyFrom(b.i32(0));
  else
    b.loop(b.i32(0), type.getColumns(), columns, copyFrom);
  fetch.erase();
}

LogicalResult mergeRoles(gpu::GPUFuncOp kernel, const Target &target) {
  SmallVector<RoleAttr> roles = rolesOf(kernel);
  if (roles.empty() || keepsRoles(kernel, target))
    return success();
  RoleAttr largest = *std::ranges::max_element(roles, {}, &RoleAttr::getWarps);
  kernel->setAttr(kRolesAttribute, ArrayAttr::get(kernel.getContext(), largest));
  for (Operation *op : opsWithin(kernel)) {
    if (isa<FetchMappedOp, SendMappedOp>(op))
      return op->emitOpError(
          "needs TMA, which merged roles cannot use; use tile.fetch and tile.write");
    if (roleOf(op))
      inRole(largest.getName(), op);
    if (auto alloc = dyn_cast<AllocOp>(op)) {
      alloc.removeRingAttr();
      alloc.removeSlotsAttr();
    }
    if (auto loop = dyn_cast<scf::ForOp>(op))
      for (Value carried : loop.getRegionIterArgs())
        repeatInWarps(carried, largest.getWarps());
    if (!loadsForEachWarp(op))
      for (Value result : op->getResults())
        repeatInWarps(result, largest.getWarps());
  }
  for (auto fetch : opsWithin<FetchOp>(kernel))
    copyThroughRegisters(fetch, largest,
                         kernel->hasAttr(kCarefulAttribute) ? kCarefulColumns : kMostCopiedColumns);
  return success();
}

} // namespace
} // namespace recurc::tile

namespace recurc {

#define GEN_PASS_DEF_TILEMERGEROLES
#include "lowering/tile/Passes.h.inc"

namespace {

struct TileMergeRoles : impl::TileMergeRolesBase<TileMergeRoles> {
  void runOnOperation() override {
    if (failed(tile::forEachKernel(getOperation(), tile::mergeRoles)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
