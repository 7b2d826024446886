// Walks a kernel in program order with the history of its accesses to shared memory. Where an
// access conflicts with an earlier one that nothing has ordered yet, it inserts what is missing:
//
//   keys:     store dX                 keys:           store dX;  proxy_fence
//   queries:  load dX           →      keys, queries:  barrier
//   keys:     mma on dX                queries:        load dX
//                                      keys:           mma on dX
//
// The product needs nothing more, because a role always fences its stores before a barrier. A loop
// is walked until the history at its start stops changing, which finds conflicts between
// iterations. A loop whose accesses conflict only with earlier ones gets its barrier before it
// starts. Every role passes its barriers in program order, so they cannot deadlock.
#include "lowering/tile/Hazards.h"
#include "lowering/tile/Kernels.h"
#include "lowering/tile/Passes.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace recurc::tile {
namespace {

struct Role {
  /// Null for the whole block of a kernel without roles.
  StringAttr name;
  int warps = 0;
  /// Null unless the kernel has explicit roles.
  Region *region = nullptr;
};

RoleSet only(int role) { return RoleSet{1} << role; }

/// Whether a branch or a loop around the block depends on the thread's number. Some threads might
/// then never reach a barrier in it.
bool isDivergent(Block *block) {
  llvm::SetVector<Value> deciding;
  for (Operation *op = block->getParentOp(); op != nullptr; op = op->getParentOp()) {
    if (auto branch = dyn_cast<scf::IfOp>(op))
      deciding.insert(branch.getCondition());
    if (auto loop = dyn_cast<scf::ForOp>(op))
      deciding.insert_range(loop->getOperands().take_front(loop.getNumControlOperands()));
  }
  for (size_t next = 0; next < deciding.size(); ++next) {
    Value value = deciding[next];
    if (value.getDefiningOp<gpu::ThreadIdOp>())
      return true;
    // A scalar that is taken from a tile is the same in all of the tile's threads.
    if (Operation *op = value.getDefiningOp(); op != nullptr && !isa<ScalarOp>(op))
      deciding.insert_range(op->getOperands());
    deciding.insert_range(sourcesOf(value));
  }
  return false;
}

class BarrierInsertion {
public:
  explicit BarrierInsertion(gpu::GPUFuncOp kernel) : kernel(kernel), b(kernel.getContext()) {}

  LogicalResult run() {
    if (failed(findRoles()) || failed(findSites()))
      return failure();
    for (auto barrier : opsWithin<BarrierOp>(kernel)) {
      barrierIds[barrier.getRoles()] = static_cast<int>(barrier.getId());
      lastId = std::max(lastId, static_cast<int>(barrier.getId()));
    }
    findDeliveries();
    markReclaims();
    walkToEnd(kernel.getBody().front());
    return failure(isBroken);
  }

private:
  //===--- Roles and sites ---===//

  LogicalResult findRoles() {
    for (RoleAttr role : rolesOf(kernel))
      roles.push_back({role.getName(), role.getWarps()});
    for (auto op : opsWithin<RolesOp>(kernel))
      for (auto [name, warps, region] : llvm::zip(op.getNames(), op.getWarps(), op.getRoles()))
        if (region.getOps<RolesOp>().empty())
          roles.push_back({cast<StringAttr>(name), warps, &region});
    if (roles.empty()) {
      std::optional<ArrayRef<int32_t>> threads = kernel.getKnownBlockSize();
      roles.push_back({nullptr, threads ? (*threads)[0] / kWarpSize : 1});
    }
    if (roles.size() > std::numeric_limits<RoleSet>::digits)
      return kernel.emitOpError("has more roles than a block has warps");
    return success();
  }

  /// Empty for an op that several roles run.
  std::optional<int> roleNumber(Operation *op) {
    for (auto [number, role] : llvm::enumerate(roles)) {
      bool isOwn = role.region != nullptr ? role.region->isAncestor(op->getParentRegion())
                                          : role.name == roleOf(op);
      if (isOwn)
        return static_cast<int>(number);
    }
    return std::nullopt;
  }

  LogicalResult findSites() {
    for (Operation *op : opsWithin(kernel)) {
      for (Access &access : accessesOf(op)) {
        // A fetch completes on a ring, which orders it.
        if (!access.alloc || isa<FetchOp, FetchMappedOp>(op))
          continue;
        if (!access.alloc.getOffset())
          return access.alloc.emitOpError("has no offset; run tile-allocate first");
        if (isa<ProductOp>(op) ||
            llvm::any_of(llvm::concat<Type>(op->getOperandTypes(), op->getResultTypes()),
                         lacksLayout))
          return op->emitOpError("has no layout; run tile-assign-layouts first");
        std::optional<int> role = roleNumber(op);
        if (!role)
          return op->emitOpError("accesses a buffer outside the kernel's roles");
        Site &site = sites.emplace_back(access, *role);
        if (isInProgramOrder(kernel) && loadsForEachWarp(op)) {
          site.warps = roles[*role].warps;
          site.layout = {};
        }
        if (isInProgramOrder(kernel) && site.warps != roles[*role].warps)
          return op->emitOpError("takes ")
                 << site.warps << " warps, and its role has " << roles[*role].warps;
        sitesOf[op].push_back(static_cast<int>(sites.size()) - 1);
      }
    }
    return success();
  }

  /// `cp.async` writes through the ordinary proxy, and finishes after its warp has gone on. So
  /// where TMA or `wgmma` reads its buffer, the proxy fence is owed by each role that awaits the
  /// data, as if that role had stored it.
  void findDeliveries() {
    DenseSet<Attribute> ringsWithFetches;
    for (auto arrive : opsWithin<ArriveOp>(kernel))
      if (arrive.getFetches())
        ringsWithFetches.insert(arrive.getRing());
    for (auto await : opsWithin<AwaitOp>(kernel)) {
      std::optional<int> role = roleNumber(await);
      if (!role || !ringsWithFetches.contains(await.getRing()))
        continue;
      for (auto fetch : opsWithin<FetchOp>(kernel)) {
        Access access = accessesOf(fetch).front();
        if (!access.alloc || !isReadByProxy(Site(access, *role)))
          continue;
        sitesOf[await].push_back(static_cast<int>(sites.size()));
        sites.emplace_back(access, *role);
      }
    }
  }

  bool isReadByProxy(const Site &site) {
    return llvm::any_of(sites, [&](const Site &other) {
      return other.isAsynchronous && other.overlaps(site) && !fencesForItself(other, site);
    });
  }

  /// A proxy fence may stand anywhere between a store and the asynchronous access. An explicit role
  /// that sends what another has stored fences after its await, so that the other need not.
  bool fencesForItself(const Site &reader, const Site &store) {
    return isa<SendMappedOp>(reader.op) && !isInProgramOrder(kernel) && reader.role != store.role;
  }

  /// TMA overwrites a slot through the async proxy. So a role that fetches needs a proxy fence
  /// after it learns that the slot is free, and likewise one that `fencesForItself`.
  void markReclaims() {
    for (auto fetch : opsWithin<FetchMappedOp>(kernel))
      for (auto await : opsWithin<AwaitOp>(kernel))
        if (allocOf(fetch.getBuffer()) && roleNumber(await) == roleNumber(fetch) &&
            await.getRing() != fetch.getRingAttr() && mayFreeSlotOf(await, fetch))
          await.setReclaims(true);
    for (const Site &send : sites) {
      auto needsFence = [&](const Site &x) {
        return x.isWrite && x.overlaps(send) && fencesForItself(send, x);
      };
      if (llvm::any_of(sites, needsFence))
        for (auto await : opsWithin<AwaitOp>(kernel))
          if (roleNumber(await) == send.role)
            await.setReclaims(true);
    }
  }

  /// In program order, only the await that tile-form-rings made for the fetch's slot counts. With
  /// explicit roles, any of them may be the one.
  bool mayFreeSlotOf(AwaitOp await, FetchMappedOp fetch) {
    return !isInProgramOrder(kernel) || llvm::any_of(await.getOrders(), [&](Value slot) {
      return allocOf(slot) == allocOf(fetch.getBuffer());
    });
  }

  //===--- The walk ---===//

  /// Of the kernel or of an explicit role. A block must not end while TMA reads its shared memory.
  void walkToEnd(Block &block) {
    history.clear();
    walk(block);
    if (!block.empty() && block.back().hasTrait<OpTrait::IsTerminator>())
      b.setInsertionPoint(&block.back());
    else
      b.setInsertionPointToEnd(&block);
    drainIf(kernel.getLoc(), [](const Site &) { return true; });
    history.clear();
  }

  void walk(Block &block) {
    for (Operation &op : block)
      if (!isBroken)
        visit(&op);
  }

  void visit(Operation *op) {
    std::optional<int> role = roleNumber(op);
    TypeSwitch<Operation *>(op)
        .Case([&](scf::ForOp loop) { visitLoop(loop); })
        .Case([&](scf::IfOp branch) { visitBranch(branch); })
        .Case([&](RolesOp split) {
          for (Region &region : split.getRoles())
            walkToEnd(region.front());
        })
        .Case<BarrierOp, gpu::BarrierOp>([&](auto) { visitBarrier(op); })
        .Case([&](ArriveOp arrive) { visitArrive(arrive, role); })
        .Case([&](AwaitOp await) { visitAwait(await); })
        .Case([&](WaitOp wait) { visitWait(wait, role); })
        .Case([&](SyncOp) { update(role, [](const Site &, Progress &x) { x.isSynced = true; }); })
        .Case([&](ProxyFenceOp) {
          // The fence is each thread's own, so the lanes have to meet after it.
          update(role, [](const Site &, Progress &x) {
            if (x.lacksFence)
              x = {};
          });
        })
        .Case([&](DrainOp) {
          update(role, [](const Site &site, Progress &x) {
            if (isa<SendMappedOp>(site.op) && x.isRunning)
              x = {};
          });
        })
        .Default([&](Operation *) { visitAccesses(op); });
  }

  /// The sites of a loop whose accesses can all be ordered before it starts: they do not conflict
  /// with one another, and the loop waits for nothing. For any other loop it is empty.
  SmallVector<int> sitesToHoist(scf::ForOp loop) {
    SmallVector<int> own;
    for (Operation *op : opsWithin(loop)) {
      if (isa<AwaitOp, BarrierOp, gpu::BarrierOp, SyncOp>(op))
        return {};
      own.append(sitesOf.lookup(op));
    }
    for (int number : own) {
      const Site &site = sites[number];
      auto needsOrder = [&](int other) {
        return site.conflictsWith(sites[other]) && !site.staysInThread(sites[other]);
      };
      if (site.isAsynchronous || (site.isWrite && llvm::any_of(own, needsOrder)))
        return {};
    }
    return own;
  }

  void visitLoop(scf::ForOp loop) {
    for (int site : sitesToHoist(loop))
      orderBefore(sites[site], loop);
    // The history after the loop includes that before it, since it may run no times.
    History atStart;
    do {
      atStart = history;
      walk(*loop.getBody());
      history = join(atStart, history);
    } while (history != atStart && !isBroken);
  }

  void visitBranch(scf::IfOp branch) {
    History before = history;
    walk(*branch.thenBlock());
    History afterThen = std::exchange(history, before);
    if (branch.elseBlock() != nullptr)
      walk(*branch.elseBlock());
    history = join(afterThen, history);
  }

  void visitBarrier(Operation *op) {
    RoleSet members = 0;
    auto named = dyn_cast<BarrierOp>(op);
    for (auto [number, role] : llvm::enumerate(roles))
      if (!named || llvm::is_contained(named.getRoles(), role.name))
        members |= only(static_cast<int>(number));
    b.setInsertionPoint(op);
    for (int role = 0; role < std::ssize(roles); ++role)
      if ((members & only(role)) != 0 && lacksFence(role))
        insert<ProxyFenceOp>(role, op->getLoc());
    for (auto &[site, progress] : history) {
      bool isKnown = ((only(sites[site].role) | progress.orderedFor) & members) != 0;
      if (isKnown && !progress.isRunning) {
        progress.orderedFor |= members;
        progress.isSynced |= (only(sites[site].role) & members) != 0;
      }
    }
  }

  bool isUsedByOthers(const Site &site) {
    return llvm::any_of(accessesWithin(kernel), [&](const Access &other) {
      return other.alloc && roleNumber(other.op) != site.role &&
             site.overlaps(Site(other, site.role));
    });
  }

  void visitArrive(ArriveOp op, std::optional<int> role) {
    // The arrival may free a buffer that TMA is still sending. In program order, only a ring's, and
    // with explicit roles, one that another role uses.
    b.setInsertionPoint(op);
    drainIf(op.getLoc(), [&](Site site) {
      return site.role == role &&
             (isInProgramOrder(kernel) ? site.alloc.getRing().has_value() : isUsedByOthers(site));
    });
    if (role && lacksFence(*role))
      op.setPublishes(true);
    update(role, [](const Site &, Progress &x) {
      if (!x.isRunning)
        x = {.orderedFor = x.orderedFor, .isSynced = true, .isHandedOver = true};
    });
    forget(op.getOrders());
  }

  void visitAwait(AwaitOp op) {
    forget(op.getOrders());
    // Explicit rings are trusted to order a slot's accesses that an arrival and an await separate.
    if (!isInProgramOrder(kernel))
      std::erase_if(history, [&](const auto &entry) {
        return entry.second.isHandedOver && sites[entry.first].alloc.getRing();
      });
    for (int site : sitesOf.lookup(op))
      history[site] = {.orderedFor = only(sites[site].role), .isSynced = true, .lacksFence = true};
  }

  void visitWait(WaitOp op, std::optional<int> role) {
    SmallVector<Access> finished = accessesWithin(op);
    update(role, [&](const Site &site, Progress &x) {
      bool isNamed = llvm::any_of(finished, [&](const Access &y) { return y.op == site.op; });
      if (isa<MmaOp>(site.op) && x.isRunning && (isNamed || !op.getPending()))
        x = {};
    });
  }

  void visitAccesses(Operation *op) {
    if (op->getNumRegions() != 0 &&
        llvm::any_of(accessesWithin(op), [](const Access &x) { return x.alloc != nullptr; }))
      return refuse(op, "has accesses in an unknown order; use scf.for and scf.if");
    SmallVector<int> own = sitesOf.lookup(op);
    for (int site : own)
      orderBefore(sites[site], startOfIssue(op));
    for (int number : own) {
      const Site &site = sites[number];
      // No barrier in this block can wait for a copy to the cluster's other block. The kernel's
      // rings must keep the source unchanged until that copy has ended.
      if (isa<ShareOp>(op))
        continue;
      history[number] = {.isRunning = site.isAsynchronous,
                         .lacksFence = site.isWrite && isReadByProxy(site)};
    }
  }

  //===--- Remedies ---===//

  /// Puts what the site needs before `place`. Each remedy is visited as it is inserted, so the next
  /// one sees what it has achieved.
  void orderBefore(const Site &site, Operation *place) {
    Location location = site.op->getLoc();
    b.setInsertionPoint(place);
    drainIf(location, [&](const Site &earlier) { return earlier.conflictsWith(site); });
    auto conflicts = llvm::make_filter_range(
        history, [&](const auto &entry) { return sites[entry.first].conflictsWith(site); });
    RoleSet members = 0;
    for (auto &[number, progress] : conflicts) {
      const Site &earlier = sites[number];
      if (progress.isRunning)
        return refuse(site.op,
                      "writes a buffer that a product is still reading; wait for it first");
      if (!earlier.staysInWarp(site) && !earlier.staysInThread(site) &&
          (progress.orderedFor & only(site.role)) == 0) {
        if (std::max(earlier.warps, site.warps) < roles[site.role].warps &&
            earlier.role == site.role)
          return refuse(site.op, "needs a barrier of only some of its role's warps");
        members |= only(earlier.role) | only(site.role);
      }
    }
    if (members != 0)
      insertBarrier(members, site.op);
    if (site.isAsynchronous && llvm::any_of(conflicts, [](auto &x) { return x.second.lacksFence; }))
      insert<ProxyFenceOp>(site.role, location);
    for (auto &[number, progress] : conflicts)
      if (!progress.isSynced && !sites[number].staysInThread(site))
        insert<SyncOp>(site.role, location);
  }

  /// Waits for the TMA stores that are still running and that `matters` accepts.
  void drainIf(Location location, function_ref<bool(const Site &)> matters) {
    for (auto &[number, progress] : history)
      if (const Site &site = sites[number];
          progress.isRunning && isa<SendMappedOp>(site.op) && matters(site))
        insert<DrainOp>(site.role, location);
  }

  void insertBarrier(RoleSet members, Operation *cause) {
    if (isDivergent(b.getInsertionBlock()))
      return refuse(cause, "needs a barrier in a branch or loop that depends on the thread");
    OpBuilder::InsertionGuard guard(b);
    if (!roles[0].name)
      return visit(gpu::BarrierOp::create(b, cause->getLoc()));
    SmallVector<Attribute> names;
    int warps = 0;
    for (auto [number, role] : llvm::enumerate(roles))
      if ((members & only(static_cast<int>(number))) != 0) {
        names.push_back(role.name);
        warps += role.warps;
      }
    // Barriers of the same roles can share an id, since those roles pass them in one order.
    int &id = barrierIds[b.getArrayAttr(names)];
    if (id == 0)
      id = ++lastId;
    if (id > kLastBarrierId)
      return refuse(cause, "needs a barrier for a 16th set of roles, and a block has 15");
    visit(BarrierOp::create(b, cause->getLoc(), b.getArrayAttr(names), id, warps));
  }

  template <class Op>
  void insert(int role, Location location) {
    visit(inRole(isInProgramOrder(kernel) ? roles[role].name : nullptr, Op::create(b, location)));
  }

  //===--- The history ---===//

  /// Changes the progress of each earlier access by a role.
  void update(std::optional<int> role, function_ref<void(const Site &, Progress &)> change) {
    for (auto &[site, progress] : history)
      if (sites[site].role == role)
        change(sites[site], progress);
  }

  bool lacksFence(int role) {
    return llvm::any_of(history, [&](const auto &entry) {
      return entry.second.lacksFence && sites[entry.first].role == role;
    });
  }

  void forget(ValueRange buffers) {
    for (Value buffer : buffers)
      std::erase_if(history,
                    [&](const auto &entry) { return sites[entry.first].alloc == allocOf(buffer); });
  }

  void refuse(Operation *op, StringRef reason) {
    if (!std::exchange(isBroken, true))
      op->emitOpError(reason);
  }

  gpu::GPUFuncOp kernel;
  OpBuilder b;
  SmallVector<Role> roles;
  SmallVector<Site, 0> sites;
  DenseMap<Operation *, SmallVector<int>> sitesOf;
  History history;
  /// By the names of the roles that meet.
  DenseMap<ArrayAttr, int> barrierIds;
  int lastId = 0;
  bool isBroken = false;
};

LogicalResult insertBarriers(gpu::GPUFuncOp kernel, const Target &) {
  if (opsWithin<AllocOp>(kernel).empty())
    return success();
  return BarrierInsertion(kernel).run();
}

} // namespace
} // namespace recurc::tile

namespace recurc {

#define GEN_PASS_DEF_TILEINSERTBARRIERS
#include "lowering/tile/Passes.h.inc"

namespace {

struct TileInsertBarriers : impl::TileInsertBarriersBase<TileInsertBarriers> {
  void runOnOperation() override {
    if (failed(tile::forEachKernel(getOperation(), tile::insertBarriers)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
