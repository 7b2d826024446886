// Finds the backward passes in which 16-bit rounding would add up over a whole sequence.
//
// Take keys and readers that turn by a *running angle* φ ← φ + θ. Only differences of φ affect the
// outputs, so the gradient of θ is a sum over all later tokens whose terms for keys cancel those
// for readers. Their rounding does not cancel: in bf16 the error would pass 2% at about 6,000
// tokens, and grow with the root of the length. The same holds for the gradient of a frequency that
// multiplies a position, and for a phase that is carried as a complex number.
//
// Such a pass keeps all its vectors in f32, and takes the four scans of backward/Transpose.cpp with
// operands in two parts. A `rec.rotate` does not count here, since backward/Phase.h covers it.
#pragma once

#include "dialect/rec/RecOps.h"

namespace recurc {

/// Gives the function the attribute `plan::kCancelsAttribute` if its step has a matrix state, and
/// one of these gradients passes through a running angle. Its parts and stages inherit that.
void markRunningAngle(rec::FuncOp func, mlir::DictionaryAttr gradients);

} // namespace recurc
