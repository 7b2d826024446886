// A feeder is a small state beside a scan's one matrix state, such as Mamba-3's phase. The matrix's
// update may read it, but it never reads the matrix, so an earlier stage can compute it for all
// tokens. That leaves a scan with one state, which can be chunked.
#pragma once

#include "lowering/plan/Graph.h"

namespace recurc {

/// Computes the feeders before the scan and in parallel over time, which leaves the matrix as the
/// only state. Each must be a delay, which holds a value of the previous token, or have the form s
/// ← factor ⊙ s + term. Sums that do not need the matrix move out too, and so do the
/// rotations that a chunked kernel cannot compute for itself. Returns whether the scan was
/// replaced.
bool hoistFeeders(Graph &graph);

/// Whether the step has one matrix state, and work beside it that the matrix's chunked kernel
/// cannot take: feeders, rotations, sums along an axis other than the key axis, or the flag of
/// Selects.h.
bool hasWorkBesideMatrix(rec::FuncOp func);

/// Cuts such a forward pass into stages: its feeders, the matrix, and then those sums.
llvm::SmallVector<StageFunction> separateFeeders(rec::FuncOp func);

} // namespace recurc
