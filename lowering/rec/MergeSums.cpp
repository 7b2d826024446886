// Σ a b + Σ c d = Σ (a b + c d). Gradients have many such sums along one axis, and in a kernel that
// takes one token at a time, each costs shuffles or a pass through shared memory.
#include "lowering/rec/Rewrites.h"
#include "lowering/support/Algebra.h"

#include <map>

using namespace mlir;
using namespace recurc::rec;

namespace recurc {
namespace {

/// `root` is the last addition of some terms. The ops that lose their uses go to `replaced`.
void mergeTerms(arith::AddFOp root, int64_t mostElements, AxisAnalysis &axes,
                SmallVectorImpl<Operation *> &replaced) {
  SmallVector<Value> terms(root->getOperands());
  SmallVector<Operation *> unused{root};
  for (size_t i = 0; i < terms.size(); ++i) {
    while (terms[i].getDefiningOp<arith::AddFOp>() && terms[i].hasOneUse()) {
      unused.push_back(terms[i].getDefiningOp());
      terms[i] = unused.back()->getOperand(0);
      terms.push_back(unused.back()->getOperand(1));
    }
  }
  std::map<std::pair<Axis, AxisSet>, SmallVector<ContractOp>> groups;
  for (Value term : terms) {
    auto sum = term.getDefiningOp<ContractOp>();
    SmallVector<Axis> all = sum ? axes.touchedBy(sum).features().list() : SmallVector<Axis>();
    if (all.size() == 2 && term.hasOneUse() && sum->getBlock() == root->getBlock() &&
        axes.size(all[0]) * axes.size(all[1]) <= mostElements)
      groups[{axes.axis(sum.getAxis()), axes.of(term).features()}].push_back(sum);
  }
  std::erase_if(groups, [](const auto &group) { return group.second.size() < 2; });
  if (groups.empty())
    return;
  Algebra b(root, axes);
  for (auto &[key, sums] : groups) {
    Value summand;
    for (ContractOp sum : sums) {
      summand = b.add(summand, b.mul(sum.getLhs(), sum.getRhs()));
      llvm::erase(terms, sum.getResult());
      unused.push_back(sum);
    }
    terms.push_back(b.contract(summand, {}, key.first));
  }
  Value total;
  for (Value term : terms)
    total = b.add(total, term);
  root.replaceAllUsesWith(total);
  replaced.append(unused);
}

} // namespace

void mergeSums(FuncOp func, int64_t mostElements) {
  auto scan = cast<ScanOp>(findRecurrence(func));
  AxisAnalysis axes(func);
  // `axes` knows values by their addresses, so nothing is erased while it is in use.
  SmallVector<Operation *> replaced;
  auto roots = llvm::filter_to_vector(scan.getOps<arith::AddFOp>(), [](arith::AddFOp x) {
    return !x->hasOneUse() || !isa<arith::AddFOp>(*x->user_begin());
  });
  for (arith::AddFOp root : roots)
    mergeTerms(root, mostElements, axes, replaced);
  for (Operation *op : replaced)
    op->erase();
}

} // namespace recurc
