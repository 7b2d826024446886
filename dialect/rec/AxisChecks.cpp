#include "dialect/rec/AxisChecks.h"

#include "dialect/contract/Interface.h"
#include "dialect/rec/Extension.h"

using namespace mlir;

namespace recurc::rec {

LogicalResult AxisChecks::feature(Operation *op, StringRef name) const {
  std::optional<Axis> axis = axes.find(name);
  if (axis && *axis >= kFirstFeature)
    return success();
  return error(op) << "'" << name << "' is not a feature axis; this operator declares "
                   << axes.describe(axes.allFeatures());
}

LogicalResult AxisChecks::within(Operation *op, Value value, AxisSet allowed, const Twine &what) {
  AxisSet extra = axes.of(value) - allowed;
  if (extra.empty())
    return success();
  return error(op) << what << " has the axes " << axes.describe(extra) << ", but may have only "
                   << axes.describe(allowed);
}

LogicalResult AxisChecks::verifyTokenOperands(Operation *op) {
  return success(llvm::all_of(op->getOperands(), [&](Value operand) {
    return succeeded(within(op, operand, tokenAxes(), "an operand"));
  }));
}

LogicalResult AxisChecks::verifySum(Operation *op, StringRef name, ValueRange operands) {
  bool overTokens = name == kTimeAxis && isa<ContractOp>(op);
  bool seesManyTokens = isLoop(op->getParentOp()) && !isa<ScanOp>(op->getParentOp());
  if (overTokens && !seesManyTokens)
    return error(op) << "a sum over T belongs in a chunk.loop; in a step, add to a state";
  bool overStrip = name == func.getHeadAxis() && func.stripHeads() > 1;
  if (!overTokens && !overStrip && failed(feature(op, name)))
    return failure();
  if (failed(verifyTokenOperands(op)))
    return failure();
  // Specialization may drop an optional axis from every operand of a valid sum.
  if (!func.getFixed() &&
      llvm::none_of(operands, [&](Value operand) { return axes.of(operand).has(axes.axis(name)); }))
    return error(op) << "no operand has the axis " << name << " to sum over";
  return success();
}

LogicalResult AxisChecks::refuse(Operation *op) {
  return error(op) << "'" << op->getName() << "' cannot be used in a spec; the language "
                   << "reference lists the arith and math ops that can";
}

} // namespace recurc::rec
