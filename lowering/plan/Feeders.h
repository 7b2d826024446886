// A scan's feeders are the states beside its one matrix, which never read that matrix.
#pragma once

#include "dialect/contract/Signature.h"
#include "lowering/plan/Graph.h"

namespace recurc {

/// Where each feeder is a delay or is affine in itself, computes them outside the scan and in
/// parallel over time, which leaves the matrix as the only state. Rotations go with them. Returns
/// whether the scan was replaced.
bool hoistFeeders(Graph &graph);

/// The stages of a forward pass whose matrix is to be chunked: its feeders, itself, and then any
/// sums across what it reads. Empty if it has nothing to separate.
llvm::SmallVector<StageFunction> separateFeeders(rec::FuncOp func, const CompileOptions &options,
                                                 Plan &plan);

} // namespace recurc
