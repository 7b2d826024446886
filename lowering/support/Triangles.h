// Where a matrix between tokens is known to be zero. A product must leave those entries out: a
// scale or a token that is not finite would make NaN of them, and reach a token too early.
#pragma once

#include "dialect/chunk/ChunkOps.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

namespace recurc {

/// The tokens in a block, if the matrix has entries only where i lies in a later block than j. It
/// is 0 if the matrix may have a diagonal.
inline int blockOfZeros(mlir::Value matrix) {
  mlir::Operation *op = matrix.getDefiningOp();
  if (auto level = mlir::dyn_cast_if_present<chunk::LevelOp>(op))
    return static_cast<int>(level.getBit());
  if (auto pair = mlir::dyn_cast_if_present<chunk::PairOp>(op))
    return pair.getTriangle() == chunk::Triangle::Lower ? 0 : 1;
  int block = 0;
  if (mlir::isa_and_present<mlir::arith::MulFOp, mlir::arith::NegFOp>(op))
    for (mlir::Value factor : op->getOperands())
      // A product that has several uses is not followed, which keeps the time linear.
      if (!factor.getDefiningOp<mlir::arith::MulFOp>() || factor.hasOneUse())
        block = std::max(block, blockOfZeros(factor));
  return block;
}

} // namespace recurc
