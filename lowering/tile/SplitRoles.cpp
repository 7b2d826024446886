// Turns a kernel in program order into one with explicit roles. By now barriers and rings keep that
// order, so each role can run its own ops as fast as they allow.
#include "lowering/support/Code.h"
#include "lowering/tile/Accesses.h"
#include "lowering/tile/Kernels.h"
#include "lowering/tile/Passes.h"

using namespace mlir;

namespace recurc::tile {
namespace {

/// `setmaxnreg` takes multiples of 8, from 24 up. A thread can name 255 registers, so 248 is the
/// most that it can use in full.
constexpr int kRegisterStep = 8, kFewestRegisters = 24, kMostRegisters = 248;
/// What a role needs that computes only on vectors, with a few entries in each lane.
constexpr int kRegistersForVectors = 56;
/// What a warpgroup with tiles keeps when it gives registers to one with accumulators.
constexpr int kRegistersBesideAccumulators = 200;

/// One role's ops, with the scalars, loops and branches that they depend on.
class Slice {
public:
  Slice(ArrayRef<Operation *> program, StringAttr role) : program(program) {
    for (Operation *top : program) {
      for (Operation *op : opsWithin(top)) {
        auto barrier = dyn_cast<BarrierOp>(op);
        if (barrier ? llvm::is_contained(barrier.getRoles(), role) : roleOf(op) == role)
          keep(op);
      }
    }
    while (!unfollowed.empty())
      follow(unfollowed.pop_back_val());
  }

  /// Whether it holds any tile with at least so many axes.
  [[nodiscard]] bool holdsTiles(size_t axes) const {
    return llvm::any_of(values, [&](Value value) {
      return isTile(value.getType()) && shapeOf(value.getType()).size() >= axes;
    });
  }

  [[nodiscard]] bool hasAsynchronousProducts() const {
    return llvm::any_of(ops, [](Operation *op) { return asAsynchronousProduct(op) != nullptr; });
  }

  void copyTo(Code &b) {
    for (Operation *op : program)
      copy(op, b);
  }

private:
  void keep(Value value) {
    if (values.insert(value).second)
      unfollowed.push_back(value);
  }

  void keep(Operation *op) {
    if (isa<gpu::GPUFuncOp, AllocOp>(op) || !ops.insert(op).second)
      return;
    // What a loop carries is kept only where a role uses it.
    auto loop = dyn_cast<scf::ForOp>(op);
    for (Value operand : op->getOperands().drop_back(loop ? loop.getNumResults() : 0))
      keep(operand);
    keep(op->getParentOp());
  }

  void follow(Value value) {
    if (Operation *op = value.getDefiningOp())
      keep(op);
    if (auto argument = dyn_cast<BlockArgument>(value))
      if (auto loop = dyn_cast<scf::ForOp>(argument.getOwner()->getParentOp());
          loop && argument != loop.getInductionVar())
        keep(loop.getTiedLoopResult(argument));
    for (Value source : sourcesOf(value))
      keep(source);
  }

  /// The entries of `range` whose counterparts among the results of `op` are kept.
  SmallVector<Value> kept(Operation *op, ValueRange range) {
    SmallVector<Value> entries;
    for (auto [result, entry] : llvm::zip(op->getResults(), range))
      if (values.contains(result))
        entries.push_back(entry);
    return entries;
  }

  SmallVector<Value> copiesOf(ValueRange range) {
    return llvm::map_to_vector(range, [&](Value x) { return copies.lookupOrDefault(x); });
  }

  /// Returns what the copy yields.
  Code::Values copyBlock(Block *block, Code &b) {
    if (block == nullptr)
      return {};
    for (Operation &op : block->without_terminator())
      copy(&op, b);
    return copiesOf(kept(block->getParentOp(), block->getTerminator()->getOperands()));
  }

  void copy(Operation *op, Code &b) {
    if (!ops.contains(op))
      return;
    b.setLoc(op->getLoc());
    SmallVector<Value> results = kept(op, op->getResults());
    if (auto loop = dyn_cast<scf::ForOp>(op)) {
      auto copyBody = [&](Value index, ValueRange carried) {
        copies.map(loop.getInductionVar(), index);
        copies.map(kept(op, loop.getRegionIterArgs()), carried);
        Code::Values next = copyBlock(loop.getBody(), b);
        cast<scf::ForOp>(b.getBlock()->getParentOp()).setUnsignedCmp(loop.getUnsignedCmp());
        return next;
      };
      SmallVector<Value> bounds = copiesOf(op->getOperands());
      copies.map(results, b.loop(bounds[0], bounds[1], bounds[2],
                                 copiesOf(kept(op, loop.getInitArgs())), copyBody));
    } else if (auto branch = dyn_cast<scf::IfOp>(op)) {
      copies.map(results,
                 b.choose(
                     copies.lookupOrDefault(branch.getCondition()), ValueRange(results).getTypes(),
                     [&] { return copyBlock(branch.thenBlock(), b); },
                     [&] { return copyBlock(branch.elseBlock(), b); }));
    } else {
      b.clone(*op, copies)->removeAttr(kRoleAttribute);
    }
  }

  ArrayRef<Operation *> program;
  DenseSet<Operation *> ops;
  DenseSet<Value> values;
  /// Kept values whose origins are not yet kept.
  SmallVector<Value> unfollowed;
  IRMapping copies;
};

struct Role {
  RoleAttr declared;
  std::unique_ptr<Slice> slice;

  /// Whether it needs many registers. A single warp that holds no matrix does not.
  [[nodiscard]] bool isHeavy() const { return slice->holdsTiles(declared.getWarps() == 1 ? 2 : 0); }
};

int warpsOf(ArrayRef<Role> roles) {
  int warps = 0;
  for (const Role &role : roles)
    warps += role.declared.getWarps();
  return warps;
}

/// Returns the bodies of the roles.
SmallVector<Block *> createRoles(Code &b, Value warp, ArrayRef<StringRef> names,
                                 ArrayRef<int32_t> warps, DenseI32ArrayAttr registers = {}) {
  OpBuilder::InsertionGuard guard(b);
  auto op = RolesOp::create(b, warp, b.getStrArrayAttr(names), b.getDenseI32ArrayAttr(warps),
                            registers, names.size());
  return llvm::map_to_vector(op.getRoles(), [&](Region &region) {
    return b.createBlock(&region, {}, b.getI32Type(), b.getLoc());
  });
}

void emitRoles(Code &b, Value warp, ArrayRef<Role> roles) {
  SmallVector<StringRef> names;
  SmallVector<int32_t> warps;
  for (const Role &role : roles) {
    names.push_back(role.declared.getName());
    warps.push_back(role.declared.getWarps());
  }
  for (auto [role, body] : llvm::zip(roles, createRoles(b, warp, names, warps))) {
    b.setInsertionPointToStart(body);
    role.slice->copyTo(b);
  }
}

/// What each thread keeps of the registers of a block that is alone on its SM: first in the warps
/// of heavy roles, then in the others, which need `least`. Null if there is nothing to gain.
DenseI32ArrayAttr tradeRegisters(Code &b, const Target &target, int tileWarps, int copyWarps,
                                 int least) {
  auto roundDown = [](int registers) { return registers / kRegisterStep * kRegisterStep; };
  int warps = tileWarps + copyWarps;
  if (!target.has(kRegisterTrading) || tileWarps == 0 || copyWarps == 0 ||
      tileWarps % kWarpsInWarpgroup != 0)
    return {};
  int atLaunch = roundDown(target.registersPerSm / (warps * kWarpSize));
  int forTiles = roundDown((atLaunch * warps - least * copyWarps) / tileWarps);
  forTiles = std::min(forTiles, kMostRegisters);
  if (forTiles <= atLaunch)
    return {};
  int forCopies = roundDown((atLaunch * warps - forTiles * tileWarps) / copyWarps);
  return b.getDenseI32ArrayAttr({forTiles, forCopies});
}

/// Roles whose threads all keep the same number of registers.
struct Group {
  StringRef name;
  ArrayRef<Role> roles;
  int warps = 0, registers = 0;
};

/// Of two warpgroups with tiles, only one may run `wgmma`. Its accumulators stay in the registers
/// for a long time, so it takes what it can use from the other.
void favourAccumulators(SmallVector<Group> &groups) {
  Group tiles = groups.front();
  int rest = 2 * tiles.registers - kMostRegisters;
  auto hasAccumulators = [](const Role &x) { return x.slice->hasAsynchronousProducts(); };
  if (tiles.roles.size() != 2 || tiles.warps != 2 * kWarpsInWarpgroup ||
      llvm::count_if(tiles.roles, hasAccumulators) != 1 || rest < kRegistersBesideAccumulators)
    return;
  groups.erase(groups.begin());
  for (const Role &role : llvm::reverse(tiles.roles))
    groups.insert(groups.begin(),
                  {hasAccumulators(role) ? "accumulators" : "tiles", role, kWarpsInWarpgroup,
                   hasAccumulators(role) ? kMostRegisters : rest});
}

/// The one role that `tile-merge-roles` has left is the whole block.
LogicalResult removeOnlyRole(gpu::GPUFuncOp kernel) {
  SmallVector<RoleAttr> roles = rolesOf(kernel);
  if (roles.size() > 1)
    return kernel.emitOpError("cannot keep several roles; run tile-merge-roles first");
  OpBuilder b(kernel.getContext());
  for (Operation *op : opsWithin(kernel))
    op->removeAttr(kRoleAttribute);
  for (auto barrier : opsWithin<BarrierOp>(kernel)) {
    b.setInsertionPoint(barrier);
    gpu::BarrierOp::create(b, barrier.getLoc());
    barrier.erase();
  }
  kernel->removeAttr(kRolesAttribute);
  kernel.setKnownBlockSizeAttr(b.getDenseI32ArrayAttr({roles[0].getWarps() * kWarpSize, 1, 1}));
  return success();
}

LogicalResult splitRoles(gpu::GPUFuncOp kernel, const Target &target) {
  if (!isInProgramOrder(kernel))
    return success();
  for (Operation *op : opsWithin(kernel)) {
    bool isShared = isa<gpu::GPUFuncOp, gpu::ReturnOp, scf::ForOp, scf::IfOp, scf::YieldOp, InitOp,
                        AllocOp, BarrierOp>(op) ||
                    (op->getNumRegions() == 0 && wouldOpBeTriviallyDead(op));
    if (!isShared && (!findRole(kernel, roleOf(op)) || op->getNumRegions() != 0))
      return op->emitOpError("has no role; run tile-assign-roles first");
    if (auto alloc = dyn_cast<AllocOp>(op); alloc && !alloc.getOffset())
      return op->emitOpError("has no offset; run tile-allocate first");
  }
  if (!keepsRoles(kernel, target))
    return removeOnlyRole(kernel);
  Block &body = kernel.getBody().front();
  Operation *end = body.getTerminator();
  if (end->getNumOperands() != 0)
    return end->emitOpError("cannot return values from roles");
  // These are for all roles, and stay outside them.
  for (Operation *op : opsWithin(kernel))
    if (isa<AllocOp, InitOp>(op))
      op->moveBefore(end);
  SmallVector<Operation *> program;
  for (Operation &op : body.without_terminator())
    if (!isa<AllocOp, InitOp>(op))
      program.push_back(&op);

  // A layout reads a warp's number in its role from the low bits of its number in the block. With
  // the larger roles first, each starts at a multiple of its size.
  SmallVector<Role> roles;
  for (RoleAttr role : rolesOf(kernel))
    roles.push_back({role, std::make_unique<Slice>(program, role.getName())});
  sortDescending(roles,
                 [](const Role &x) { return std::pair(x.isHeavy(), x.declared.getWarps()); });
  ArrayRef<Role> withTiles = ArrayRef(roles).take_while([](const Role &x) { return x.isHeavy(); });
  ArrayRef<Role> copying = ArrayRef(roles).drop_front(withTiles.size());

  Code b(kernel.getLoc(), end);
  int warps = warpsOf(roles);
  // Whole warpgroups trade registers, so idle warps fill up the last one.
  auto copyWarps = static_cast<int>(llvm::alignTo(warpsOf(copying), kWarpsInWarpgroup));
  bool holdVectors = llvm::any_of(copying, [](const Role &x) { return x.slice->holdsTiles(0); });
  if (DenseI32ArrayAttr registers =
          tradeRegisters(b, target, warpsOf(withTiles), copyWarps,
                         holdVectors ? kRegistersForVectors : kFewestRegisters)) {
    SmallVector<Group> groups{{"tiles", withTiles, warpsOf(withTiles), registers[0]},
                              {"copies", copying, copyWarps, registers[1]}};
    favourAccumulators(groups);
    SmallVector<Block *> bodies =
        createRoles(b, {}, llvm::map_to_vector(groups, [](const Group &x) { return x.name; }),
                    llvm::map_to_vector(groups, [](const Group &x) { return x.warps; }),
                    b.getDenseI32ArrayAttr(
                        llvm::map_to_vector(groups, [](const Group &x) { return x.registers; })));
    for (auto [body, group] : llvm::zip(bodies, groups)) {
      b.setInsertionPointToStart(body);
      emitRoles(b, body->getArgument(0), group.roles);
    }
    warps = warpsOf(withTiles) + copyWarps;
    kernel->setAttr(kSaveRegistersAttribute, b.getUnitAttr());
  } else {
    emitRoles(b, {}, roles);
  }
  for (Operation *op : llvm::reverse(program))
    op->erase();
  kernel->removeAttr(kRolesAttribute);
  kernel.setKnownBlockSizeAttr(b.getDenseI32ArrayAttr({warps * kWarpSize, 1, 1}));
  return success();
}

} // namespace
} // namespace recurc::tile

namespace recurc {

#define GEN_PASS_DEF_TILESPLITROLES
#include "lowering/tile/Passes.h.inc"

namespace {

struct TileSplitRoles : impl::TileSplitRolesBase<TileSplitRoles> {
  void runOnOperation() override {
    if (failed(tile::forEachKernel(getOperation(), tile::splitRoles)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
