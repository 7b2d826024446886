// Values that are known when compiling, since they are computed from `rec.index` and constants
// alone. A traced step has them in the masks by which it slices, joins and reshapes its vectors.
#pragma once

#include "lowering/support/Algebra.h"

namespace recurc {

/// The value at every combination of entries along these axes, the last of which varies fastest. A
/// condition gives 0 or 1. Empty if the value is not known, has other axes, or has too many
/// entries.
std::optional<std::vector<float>> tabulate(mlir::Value value, llvm::ArrayRef<rec::Axis> along,
                                           rec::AxisAnalysis &axes);

/// In a list of positions, the entry that takes nothing.
inline constexpr int kNoPosition = -1;

/// The inverse: ops that compute these whole numbers along an axis.
mlir::Value buildPositions(Algebra &b, llvm::ArrayRef<int> positions, rec::Axis along);

/// A `rec.gather` as a sum over a mask, which costs the product of its two axes' sizes.
mlir::Value expandGather(rec::GatherOp gather, Algebra &b);

/// The adjoint of a gather's input: each entry is the sum of the result's adjoints that took it.
mlir::Value transposeGather(rec::GatherOp gather, mlir::Value adjoint, Algebra &b);

} // namespace recurc
