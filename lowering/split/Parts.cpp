#include "lowering/split/Parts.h"

#include "lowering/analysis/Diagonal.h"
#include "lowering/split/Reads.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {
namespace {

class PartFinder {
public:
  explicit PartFinder(FuncOp func) : scan(cast<ScanOp>(findRecurrence(func))), axes(func) {
    // A matrix cannot pass to a later part. So its own part takes every op on it, and has to wait
    // for all operands of those.
    for (Value state : scan.getStates()) {
      SmallVector<Value> &own = needs.emplace_back();
      if (axes.isMatrix(state))
        for (Value matrix : matricesFrom(state, axes))
          for (Operation *user : matrix.getUsers())
            llvm::append_range(own, user->getResults());
    }
    groups = groupStates(scan, needs);
  }

  SmallVector<Part> run() {
    if (llvm::none_of(groups, [&](const StateGroup &group) {
          return hasMatrix(group) && StateAnalysis(scan, group).findNonAffineOp() == nullptr;
        }))
      return {};
    // For each group, the group in whose part it runs.
    SmallVector<size_t> hosts(groups.size());
    for (size_t i : llvm::reverse(llvm::seq(groups.size())))
      hosts[i] = findHost(i, hosts).value_or(i);

    SmallVector<Part> parts;
    for (auto [i, group] : llvm::enumerate(groups)) {
      if (hosts[i] != i)
        continue;
      if (parts.empty() || !canJoin(parts.back(), group))
        parts.push_back({.hasMatrix = hasMatrix(group)});
      for (auto [guest, host] : llvm::zip(groups, hosts))
        if (host == i)
          llvm::append_range(parts.back().states, guest);
    }
    return parts.size() > 1 ? parts : SmallVector<Part>();
  }

private:
  AxisSet featuresOf(unsigned state) { return axes.of(scan.getStates()[state]).features(); }
  bool hasMatrix(const StateGroup &group) {
    return llvm::any_of(group, [&](unsigned state) { return featuresOf(state).size() > 1; });
  }
  bool isDiagonal(const StateGroup &group) {
    return std::holds_alternative<DiagonalGroup>(analyzeDiagonal(scan, group, axes));
  }
  bool reads(const StateGroup &group, const StateAnalysis &other) {
    return llvm::any_of(group, [&](unsigned state) {
      return other.reaches(scan.getNextStates()[state]) ||
             llvm::any_of(needs[state], [&](Value x) { return other.reaches(x); });
    });
  }

  /// A feeder stays with the one matrix that it feeds, where plan/Feeders.h computes it. So does a
  /// delay or a phase that feeds no state, with the last matrix. Returns that matrix's group.
  std::optional<size_t> findHost(size_t index, ArrayRef<size_t> hosts) {
    const StateGroup &group = groups[index];
    StateAnalysis own(scan, group);
    auto isPlain = [](Operation *op) {
      return isa<WrapOp>(op) || (isElementwise(op) && !isa<arith::SelectOp>(op));
    };
    if (group.size() > 1 || hasMatrix(group) || own.findNonAffineOp() != nullptr ||
        !llvm::all_of(own.pathToNext(), isPlain))
      return std::nullopt;
    llvm::SetVector<size_t> readers;
    std::optional<size_t> lastMatrix;
    for (size_t later = index + 1; later < groups.size(); ++later) {
      if (reads(groups[later], own))
        readers.insert(hosts[later]);
      if (hasMatrix(groups[later]))
        lastMatrix = later;
    }
    bool isDelay = !own.reaches(scan.getNextStates()[group.front()]);
    if (readers.empty() && (isDelay || own.period()))
      return lastMatrix;
    if (readers.size() == 1 && hasMatrix(groups[readers.front()]))
      return readers.front();
    return std::nullopt;
  }

  /// Whether one diagonal kernel can take both, and still divide their channels among its blocks.
  bool canJoin(const Part &part, const StateGroup &group) {
    auto isAlike = [&](const StateGroup &other) {
      return !llvm::is_contained(part.states, other.front()) ||
             (isDiagonal(other) && featuresOf(other.front()) == featuresOf(group.front()));
    };
    return !part.hasMatrix && !hasMatrix(group) && isDiagonal(group) &&
           llvm::all_of(groups, isAlike);
  }

  ScanOp scan;
  AxisAnalysis axes;
  /// For each state, the values beside its next one that its part has to compute.
  SmallVector<SmallVector<Value>> needs;
  SmallVector<StateGroup> groups;
};

} // namespace

SmallVector<Part> findParts(FuncOp func) { return PartFinder(func).run(); }

} // namespace recurc
