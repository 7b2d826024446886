// A GPU raises only 2 to a power, so each exp takes a product by log₂e, which a parameter can take
// once for all tokens.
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
    // Sums take the scaled copy too, so that the parameter itself needs no registers.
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
