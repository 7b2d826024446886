// A spec can move entries from one axis to another only by a sum over a mask. The second half of a
// vector x[K], for example, is
//
//     y[N] = Σ_K (K = N + 64 ? x[K] : 0),
//
// which takes 128 operations for each entry. Where the mask is known, and lets at most one term
// through to each result, this pass writes y[N] = x[position[N]] instead. A sum along several axes,
// as in a flattened outer product, becomes a gather of each factor.
#include "lowering/analysis/StateAnalysis.h"
#include "lowering/rec/Passes.h"
#include "lowering/rec/Positions.h"
#include "lowering/rec/Rewrites.h"
#include "lowering/support/Forms.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {
namespace {

/// Σ (mask ? terms : 0) along some axes.
struct MaskedSum {
  Value mask, terms;
  SmallVector<Axis> summed;
};

std::optional<MaskedSum> matchMaskedSum(Value value, AxisAnalysis &axes) {
  MaskedSum found;
  while (auto sum = value.getDefiningOp<ContractOp>()) {
    if (!Algebra::isOne(sum.getRhs()))
      return std::nullopt;
    found.summed.push_back(axes.axis(sum.getAxis()));
    value = sum.getLhs();
  }
  auto select = value.getDefiningOp<arith::SelectOp>();
  if (!select || !Algebra::isZero(select.getFalseValue()))
    return std::nullopt;
  found.mask = select.getCondition();
  found.terms = select.getTrueValue();
  return found;
}

class Gatherer {
public:
  Gatherer(ContractOp result, const MaskedSum &sum, AxisAnalysis &axes,
           const StateAnalysis &ofStates)
      : sum(sum), axes(axes), ofStates(ofStates), b(result, axes),
        to(axes.of(result).features().list().front()) {}

  /// Null if the sum is no gather. Whatever has been built by then is unused.
  Value run() {
    if (!findPositions())
      return {};
    Value taken = take(sum.terms);
    if (!taken || taken.getDefiningOp<GatherOp>() || !isSometimesEmpty)
      return taken;
    Value exists = b.compare(arith::CmpFPredicate::OGE, positions.begin()->second, b.number(0));
    return b.make<arith::SelectOp>(exists, taken, b.number(0));
  }

private:
  /// False unless the mask is known, and lets at most one term through to each result.
  bool findPositions() {
    SmallVector<Axis> all{to};
    all.append(sum.summed);
    std::optional<std::vector<float>> mask = tabulate(sum.mask, all, axes);
    if (!mask)
      return false;
    size_t terms = mask->size() / axes.size(to);
    // For each result, the number of its term among all combinations of the summed axes.
    SmallVector<int> chosen(axes.size(to), kNoPosition);
    for (auto [entry, isTaken] : llvm::enumerate(*mask)) {
      if (isTaken == 0)
        continue;
      if (std::exchange(chosen[entry / terms], static_cast<int>(entry % terms)) != kNoPosition)
        return false;
    }
    isSometimesEmpty = llvm::is_contained(chosen, kNoPosition);
    for (Axis axis : llvm::reverse(sum.summed)) {
      auto size = static_cast<int>(axes.size(axis));
      SmallVector<int> along;
      for (int &term : chosen) {
        along.push_back(term == kNoPosition ? term : term % size);
        term = term == kNoPosition ? term : term / size;
      }
      positions[axis] = buildPositions(b, along, to);
    }
    return true;
  }

  /// The value at the entries that each result takes. Null if a matrix would have to be gathered.
  Value take(Value value) {
    SmallVector<Axis> features = axes.of(value).features().list();
    auto isSummed = [&](Axis axis) { return positions.contains(axis); };
    if (llvm::none_of(features, isSummed))
      return value;
    if (taken.contains(value))
      return taken.lookup(value);
    Operation *op = value.getDefiningOp();
    Value result;
    if (features.size() == 1 && value.getType().isF32()) {
      // A short state that is shifted along itself becomes a row of delays when it is unrolled.
      if (ofStates.reaches(value) && axes.size(features.front()) <= kMaxRank)
        return {};
      result = b.make<GatherOp>(value, axes.name(features.front()), positions[features.front()]);
    } else if (op != nullptr && isElementwise(op) &&
               llvm::all_of(op->getOperands(), [&](Value x) { return take(x); })) {
      result = b.clone(*op, taken)->getResult(0);
    }
    if (result)
      taken.map(value, result);
    return result;
  }

  const MaskedSum &sum;
  AxisAnalysis &axes;
  const StateAnalysis &ofStates;
  Algebra b;
  /// The axis of the result.
  Axis to;
  /// For each summed axis, the entry along it that each result takes.
  std::map<Axis, Value> positions;
  bool isSometimesEmpty = false;
  IRMapping taken;
};

LogicalResult findGathers(FuncOp func) {
  auto scan = dyn_cast<ScanOp>(findRecurrence(func));
  if (!scan || plan::optionsOf(func).getF64())
    return success();
  AxisAnalysis axes(func);
  StateAnalysis ofStates(scan, allStates(scan));
  SmallVector<ContractOp> sums;
  func.walk([&](ContractOp sum) { sums.push_back(sum); });
  bool hasChanged = false;
  // The last go first, since they are the outer sums of those that nest.
  for (ContractOp result : llvm::reverse(sums)) {
    std::optional<MaskedSum> sum = matchMaskedSum(result, axes);
    if (!sum || axes.of(result).features().size() != 1)
      continue;
    if (Value gathered = Gatherer(result, *sum, axes, ofStates).run()) {
      result.replaceAllUsesWith(gathered);
      hasChanged = true;
    }
  }
  if (hasChanged && !func.isStage())
    plan::Work().applyTo(func); // The verifier lets only a stage have a gather.
  // Even a sum that was no gather may have left unused ops.
  return normalize(func);
}

} // namespace

#define GEN_PASS_DEF_RECFINDGATHERS
#include "lowering/rec/Passes.h.inc"

namespace {

struct RecFindGathers : impl::RecFindGathersBase<RecFindGathers> {
  void runOnOperation() override {
    if (failed(forEachFunction(getOperation(), findGathers)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
