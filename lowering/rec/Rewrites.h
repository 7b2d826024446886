// From a spec as written to the normal form that the back ends take.
#pragma once

#include "dialect/contract/Signature.h"
#include "dialect/rec/RecOps.h"

namespace recurc {

/// What the function asks of its caller.
Interface interfaceOf(rec::FuncOp func);

/// Fixes feature sizes and options, binds each tensor, and removes those that are absent.
void specialize(rec::FuncOp func, const Signature &signature, const CompileOptions &options);
rec::BindingAttr bindingAttribute(const TensorBinding &binding, mlir::MLIRContext *context);

/// Makes the function a stage that takes up to `widest` heads at once.
void takeStrips(rec::FuncOp func, int widest);

/// Replaces the `rec.conv` by a scan with a state for each column of its history.
void convolutionToScan(rec::FuncOp func);

/// Writes `rec.rotate`, `rec.twist` and `rec.apply` as sums over masks.
mlir::LogicalResult expandToSums(rec::FuncOp func);
/// x − period ⌊x / period⌋, for a number or a tile.
mlir::Value wrapped(mlir::ImplicitLocOpBuilder &b, mlir::Value x, mlir::Value period);

/// Rewrites exp(x · a), where a is the same for all tokens, as exp2(x · (a log₂e)).
void foldExponentScales(rec::FuncOp func);

/// Where a small axis only numbers several reads and writes of one matrix state, repeats the ops
/// for each of its entries.
void unrollRanks(rec::FuncOp func);

/// Removes what `specialize` recorded of the tensors, which leaves a spec again.
void unbind(rec::FuncOp func);

/// Expands shorthand, decides constant conditions and removes repeated or unused ops. Every op
/// with the axis T moves into the loop, and every op that is the same for all tokens moves out.
mlir::LogicalResult normalize(rec::FuncOp func);

} // namespace recurc
