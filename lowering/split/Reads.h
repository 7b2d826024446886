// Rewrites a step so that each of its matrix states is read in only one way, which a chunked kernel
// needs. A *read* is a sum along one axis of a matrix that depends on a state.
#pragma once

#include "dialect/rec/Axes.h"

namespace recurc {

/// The matrices that are computed from a matrix state with no read in between, and the state
/// itself.
llvm::DenseSet<mlir::Value> matricesFrom(mlir::Value state, rec::AxisAnalysis &axes);

/// Writes a read of a sum of states as a sum of reads: qᵀ(α A + B) becomes α qᵀA + qᵀB.
void distributeReads(rec::FuncOp func);

/// Gives a state a copy for each further way in which it is read. Oja's rule, for example, feeds
/// back a read along V, and has an output that is a read along K:
///
///     u = k − S v,   S ← S + u vᵀ,   out = Sᵀq.
///
/// It gets a copy S′ ← S′ + u vᵀ, and then out = S′ᵀq. The copy takes u from S and has no feedback
/// of its own, so it can run afterwards. A read by a vector that comes from another read, as in S
/// (S q), gets a copy likewise.
void copyStatesForReads(rec::FuncOp func);

} // namespace recurc
