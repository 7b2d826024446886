// Rewrites of one function that several passes use. Each takes a normalized function, and leaves
// one that has to be normalized again.
#pragma once

#include "dialect/rec/RecOps.h"

namespace recurc {

/// Merges a write that uses the previous token's key into that token's own write, which saves its
/// matrix products. Retime.cpp has the equations. Delays must already be `rec.at` ops, as
/// `hoistFeeders` leaves them.
void retimeWrites(rec::FuncOp func);

/// Replaces the `chunk.loop` by the `rec.scan` that it equals for chunks of one token.
void serializeChunks(rec::FuncOp func);

} // namespace recurc
