// Rewrites of one function that several passes use. Each takes a normalized function, and leaves
// one that has to be normalized again.
#pragma once

#include "dialect/rec/RecOps.h"

namespace recurc {

/// A write with the previous token's key, made before the decay, becomes a part of that token's own
/// write, which the reads take out again. It takes a function whose delays are `rec.at`.
void retimeWrites(rec::FuncOp func);

/// Replaces the `chunk.loop` by the `rec.scan` that it equals for chunks of one token.
void serializeChunks(rec::FuncOp func);

} // namespace recurc
