// Between the token level and the chunk level. Each takes a normalized function, and leaves one
// that should be normalized again.
#pragma once

#include "dialect/rec/RecOps.h"
#include "lowering/support/Obstacle.h"

namespace recurc {

/// A write with the previous token's key, made before the decay, becomes a part of that token's own
/// write, which the reads take out again. It takes a function whose delays are `rec.at`.
void retimeWrites(rec::FuncOp func);

/// Replaces the `rec.scan` by a `chunk.loop`, or leaves it and says what is in the way.
std::optional<Obstacle> deriveChunks(rec::FuncOp func);

/// Moves factors that have no feature axis out of matrix products, so that inputs reach the tensor
/// cores as they were stored.
void hoistScales(rec::FuncOp func);

/// Rewrites each `chunk.matmul` that has a decay as matmuls without one, for chunks of this length.
void splitDecayedMatmuls(rec::FuncOp func, int chunkTokens);

/// Replaces the `chunk.loop` by the `rec.scan` that it equals for chunks of one token.
void serializeChunks(rec::FuncOp func);

} // namespace recurc
