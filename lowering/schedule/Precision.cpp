#include "dialect/chunk/ChunkOps.h"
#include "dialect/rec/Axes.h"
#include "lowering/schedule/ChainSchedule.h"
#include "lowering/schedule/PanelSchedule.h"
#include "lowering/schedule/Passes.h"
#include "lowering/support/BoundTensor.h"
#include "lowering/support/Forms.h"
#include "lowering/support/Types.h"
#include "lowering/target/Target.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {

#define GEN_PASS_DEF_PLANASSIGNPRECISION
#include "lowering/schedule/Passes.h.inc"

namespace {

/// The narrowest operands that keep the accuracy of the function's results.
Type narrowestOperand(FuncOp func) {
  Builder b(func.getContext());
  bool isDeclaredNarrow = func->hasAttr(plan::kNarrowAttribute);
  // A scan of the backward pass, or over segments, has no scales for its operands. So it takes bf16
  // even for tensors of f16, unless their magnitudes are watched.
  if (plan::Work work = plan::Work::of(func); work.rows || work.overSegments) {
    if (!isDeclaredNarrow)
      return b.getF32Type();
    return func->hasAttr(plan::kWatchedAttribute) ? b.getF16Type() : b.getBF16Type();
  }

  AxisAnalysis axes(func);
  // Null for a tensor that lacks tokens or features, such as a state or a gate.
  auto typeOfTiles = [&](Operation *op) {
    BoundTensor tensor(op);
    AxisSet has = axes.of(tensor.dims);
    return has.has(kTime) && !has.features().empty() ? tensor.binding.getDtype() : Type();
  };
  bool hasNarrowResults = isDeclaredNarrow;
  for (auto output : func.getOps<OutputOp>()) {
    // The type of a buffer does not say how accurate the caller's results are.
    if (isDeclaredNarrow && plan::isBufferName(output.getName()))
      continue;
    if (Type type = typeOfTiles(output)) {
      if (bytesOf(type) != 2)
        return b.getF32Type();
      hasNarrowResults = true;
    }
  }
  // Where inputs have both types, bf16 has the range for all of them.
  Type narrow;
  for (auto input : func.getOps<InputOp>())
    if (Type type = typeOfTiles(input); type && bytesOf(type) == 2 && (!narrow || type.isBF16()))
      narrow = type;
  return narrow && hasNarrowResults ? narrow : b.getF32Type();
}

/// Whether a pair has a decay that varies along a feature axis. The products of such a pair do not
/// split their operands in two, so 16 bits are too few where the results cancel.
bool hasDecayInsidePair(FuncOp func) {
  AxisAnalysis axes(func);
  return llvm::any_of(findRecurrence(func)->getRegion(0).getOps<chunk::PairOp>(),
                      [&](chunk::PairOp pair) {
                        return pair.getFactor() && !axes.of(pair.getFactor()).features().empty();
                      });
}

LogicalResult assignPrecision(FuncOp func) {
  // The CPU multiplies in the type that it computes in.
  if (isForCpu(func))
    return success();
  FailureOr<Target> target = Target::of(func);
  if (failed(target))
    return failure();
  bool isChain = schedule::ChainProblem::of(func, *target).has_value();
  bool isStep = !isChain && schedule::hasProducts(func, *target);
  if (!isChain && !isStep && !isa<chunk::LoopOp>(findRecurrence(func)))
    return success();
  Type operand = narrowestOperand(func);
  bool cancels = func->hasAttr(plan::kCancelsAttribute);
  // Operands in f16 must be scaled into its range. A panel kernel has no such scales, and a
  // forward scan has none when its operands are in two parts. Both then multiply f32. So does
  // a panel kernel whose operands would need two parts.
  bool lacksScales = isStep || (cancels && !plan::Work::of(func).rows);
  if (!target->multiplies(operand) || (lacksScales && operand.isF16()) ||
      (cancels && (isStep || hasDecayInsidePair(func))))
    operand = Float32Type::get(func.getContext());
  // A chain multiplies the whole state, and not a change to it, so its rounding would add up.
  bool hasTwoParts = !operand.isF32() && (plan::Work::of(func).twoParts || cancels || isChain);
  // On Vulkan, products of f32 are multiply-adds anyway. Such a map is therefore careful itself
  // (0 · NaN = 0), and needs no second kernel for the heads that have a NaN.
  bool isCareful = plan::isChunkMap(func) && operand.isF32() && !target->has(kWarpRoles);
  func->setAttr(plan::kPrecisionAttribute,
                plan::PrecisionAttr::get(func.getContext(), operand, hasTwoParts,
                                         plan::optionsOf(func).getTf32(), isCareful));
  return success();
}

struct PlanAssignPrecision : impl::PlanAssignPrecisionBase<PlanAssignPrecision> {
  void runOnOperation() override {
    if (failed(forEachFunction(getOperation(), assignPrecision)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
