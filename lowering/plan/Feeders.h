// A scan's feeders are the states beside its one matrix, which never read that matrix.
#pragma once

#include "lowering/plan/Graph.h"

namespace recurc {

/// Where each feeder is a delay or is affine in itself, computes them outside the scan and in
/// parallel over time, which leaves the matrix as the only state. Rotations go with them. Returns
/// whether the scan was replaced.
bool hoistFeeders(Graph &graph);

/// Whether the step has one matrix state, and work beside it that the matrix's chunked kernel
/// cannot take: feeders, rotations, or sums across what it reads.
bool hasWorkBesideMatrix(rec::FuncOp func);

/// Cuts such a forward pass into stages: its feeders, the matrix, and then those sums.
llvm::SmallVector<StageFunction> separateFeeders(rec::FuncOp func);

} // namespace recurc
