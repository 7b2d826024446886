#include "dialect/chunk/Rules.h"

#include "dialect/chunk/ChunkOps.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::chunk {

bool Rules::isLoop(Operation *op) const { return isa<LoopOp>(op); }

AxisSet Rules::inferAxes(Operation *op, AxisSet operands, const AxisAnalysis &axes) const {
  const AxisSet time{kTime}, source{kSource};
  return TypeSwitch<Operation *, AxisSet>(op)
      .Case([&](DecayOp decay) {
        return decay.getSpan() == Span::Total ? operands - time : operands | time;
      })
      .Case([&](PairOp pair) {
        return (operands | time | source) - AxisSet{axes.axis(pair.getAxis())};
      })
      .Case<MatmulOp, AccumulateOp, DecayAdjointOp>(
          [&](auto) { return (operands | time) - source; })
      .Case([&](SourceOp) { return (operands - time) | source; })
      .Default(operands | time | source); // The other ops take a matrix to a matrix.
}

LogicalResult Rules::verify(Operation *op, AxisChecks &checks) const {
  auto isMatrix = [&](Value x) {
    return succeeded(checks.within(op, x, {kBatch, kTime, kSource, kHead}, "the matrix"));
  };
  auto isPerToken = [&](Value x) {
    return succeeded(checks.within(op, x, checks.tokenAxes(), "the operand"));
  };
  if (op->hasAttr("transposed") && !checks.inStage())
    return AxisChecks::error(op) << "only the compiler may use 'transposed', since a token cannot "
                                    "see later ones";
  if (isa<LevelOp, BetweenOp, BelowOp, AccumulateOp, DecayAdjointOp>(op) && !checks.inStage())
    return AxisChecks::refuse(op);
  return TypeSwitch<Operation *, LogicalResult>(op)
      .Case([&](DecayOp decay) -> LogicalResult {
        if (decay.getWithin() && !(checks.inStage() && llvm::isPowerOf2_32(*decay.getWithin())))
          return AxisChecks::error(op)
                 << "only the compiler may use 'within', since it chooses the chunk";
        return checks.verifyTokenOperands(op);
      })
      .Case([&](PairOp pair) {
        return checks.verifySum(op, pair.getAxis(), op->getOperands().take_front(2));
      })
      .Case<InverseOp, ComposeOp, LevelOp, BelowOp>(
          [&](auto) { return success(llvm::all_of(op->getOperands(), isMatrix)); })
      .Case([&](AccumulateOp) { return checks.verifyTokenOperands(op); })
      .Case([&](MatmulOp matmul) -> LogicalResult {
        if (matmul.getTransposed() && matmul.getFactor())
          return AxisChecks::error(op) << "a transposed matmul has no decay";
        return success(isMatrix(matmul.getMatrix()) &&
                       llvm::all_of(op->getOperands().drop_front(), isPerToken));
      })
      .Case([&](DecayAdjointOp adjoint) -> LogicalResult {
        size_t readers = adjoint.getReaders().size(), writers = adjoint.getWriters().size();
        if (adjoint.getReaderWeights().size() != readers ||
            adjoint.getWriterWeights().size() != writers ||
            adjoint.getMatrices().size() != readers * writers ||
            op->getNumResults() != 1 + readers + writers)
          return AxisChecks::error(op)
                 << "a decay's adjoint needs a weight for each reader and writer, a matrix for "
                    "each two of them, and a result for the factor and for each of them";
        return success(llvm::all_of(op->getOperands().drop_back(readers * writers), isPerToken) &&
                       llvm::all_of(adjoint.getMatrices(), isMatrix) &&
                       succeeded(checks.within(op, adjoint.getTotalWeight(),
                                               checks.tokenAxes() - AxisSet{kTime},
                                               "the weight of the total")));
      })
      .Case<SourceOp, BetweenOp>([&](auto) {
        return checks.within(op, op->getOperand(0), {kBatch, kTime, kHead}, "the operand");
      })
      .Default([&](Operation *) { return AxisChecks::refuse(op); });
}

LogicalResult LoopOp::verifyRegions() { return verifyLoopShape(*this); }

} // namespace recurc::chunk
