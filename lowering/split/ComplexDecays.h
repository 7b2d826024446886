// A matrix with a complex decay is two real matrices that turn into each other:
//
//     S ← r exp(iθ) S + W,   with S = R + i I.
//
// No chunked kernel takes that. But write S = P ⊙ X, where the *phase* P takes all the turning:
//
//     P ← exp(iθ) P,   X ← r X + W / P,   from P = 1 and X = S.
//
// P is a diagonal state, and the two parts of X are independent matrices with the real decay r. The
// division is safe, since |P| is 1 but for rounding. With r = 1/2, θ = π/2, S = 4 and W = 1, one
// token gives S = 1 + 2i, and likewise P = i and X = 2 − i.
#pragma once

#include "dialect/rec/RecOps.h"

namespace recurc {

/// Rewrites each such pair of matrices, unless the step feeds a read of them back.
void factorOutPhases(rec::FuncOp func);

} // namespace recurc
