// Rewrites of one function that several passes use.
#pragma once

#include "dialect/contract/Interface.h"
#include "dialect/rec/RecOps.h"

namespace recurc {

/// What the function asks of its caller.
Interface interfaceOf(rec::FuncOp func);

/// Removes all that the passes have recorded on a function, which leaves a spec again.
void unbind(rec::FuncOp func);

/// What the pass `rec-normalize` does. It fails, with a diagnostic, if an output with the axis T
/// depends on a final state.
mlir::LogicalResult normalize(rec::FuncOp func);

/// The longest axis that is unrolled. Each entry adds a write and a read, and a chunk has a matrix
/// product for each pair of those, so the code grows with the square of this number.
inline constexpr int64_t kMaxRank = 8;
/// What the pass `rec-unroll-ranks` does, to a normalized function with a scan. With `toVectors`,
/// it instead makes a few vectors of each matrix state that has a very short side.
void unrollRanks(rec::FuncOp func, bool toVectors = false);

/// Writes `rec.rotate`, `rec.twist`, `rec.gather` and `rec.apply` as sums over masks, and
/// normalizes.
mlir::LogicalResult expandToSums(rec::FuncOp func, bool keepsGathers = false);

/// x − period ⌊x / period⌋, for a number or a tile.
mlir::Value wrapped(mlir::ImplicitLocOpBuilder &b, mlir::Value x, mlir::Value period);

/// In a scan's step, joins the sums that are added together and run along the same axis of a matrix
/// with at most so many elements.
void mergeSums(rec::FuncOp func, int64_t mostElements);

/// Rewrites exp(x · a), where a is the same for all tokens, as exp2(x · (a log₂e)).
void foldExponentScales(rec::FuncOp func);

} // namespace recurc
