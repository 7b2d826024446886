// A GPU's special-function unit computes only 2^x, so exp(x) costs an extra multiplication by
// log₂e. In exp(x · a), where a is the same for all tokens, as in Mamba's exp(Δ A), that
// multiplication can be applied to a once, before the loop.
#include "lowering/rec/Rewrites.h"
#include "lowering/support/Algebra.h"

#include <numbers>

using namespace mlir;

void recurc::foldExponentScales(rec::FuncOp func) {
  auto scan = cast<rec::ScanOp>(rec::findRecurrence(func));
  rec::AxisAnalysis axes(func);
  for (auto power : scan.getOps<math::ExpOp>()) {
    auto product = power.getOperand().getDefiningOp<arith::MulFOp>();
    if (!product)
      continue;
    Value x = product.getLhs(), parameter = product.getRhs();
    if (!axes.of(x).has(rec::kTime))
      std::swap(x, parameter);
    if (axes.of(parameter).has(rec::kTime))
      continue;
    Algebra b(scan, axes);
    Value scaled = b.mul(parameter, b.number(std::numbers::log2e));
    b.setInsertionPoint(power);
    power.replaceAllUsesWith(b.make<math::Exp2Op>(b.mul(x, scaled)));
    // Rewrite Σ y a as ln 2 · Σ y (a log₂e), so that the loop keeps only the scaled copy of the
    // parameter in registers.
    for (Operation *user : llvm::to_vector(parameter.getUsers())) {
      auto sum = dyn_cast<rec::ContractOp>(user);
      if (!sum || sum->getParentOp() != scan || sum.getLhs() == sum.getRhs())
        continue;
      b.setInsertionPoint(sum);
      Value total = b.contract(sum.getLhs() == parameter ? sum.getRhs() : sum.getLhs(), scaled,
                               axes.axis(sum.getAxis()));
      sum.replaceAllUsesWith(b.mul(total, b.number(std::numbers::ln2)));
    }
  }
}
