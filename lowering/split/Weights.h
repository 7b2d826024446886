// A product of a token's vector with weights, y = Wᵀx, is a read of a matrix state that starts from
// W and never changes. As such it becomes a part of its own, which is chunked like any other, and
// the gradient of its initial state is that of W. S5's step, for example, has three parts:
//
//     u = B x,   h ← λ ⊙ h + u,   y = C h.
#pragma once

#include "dialect/rec/RecOps.h"

namespace recurc {

/// Makes a state of each large matrix of weights, for those products whose results do not feed back
/// into their own operands, as an LSTM's do.
void carryWeights(rec::FuncOp func);

} // namespace recurc
