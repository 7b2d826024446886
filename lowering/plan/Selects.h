// A chunked form takes a select as a product with a mask: c ? 0 : S becomes (1 − [c]) S. The two
// differ only where the side that is not chosen is not finite, since 0 · NaN is NaN. A reset would
// then fail to clear a NaN, and a token that is skipped would put its own into the state.
//
// Such a NaN stays in the chunked state to the end. So two small stages add up the final state, and
// in a backward pass the initial state's gradient too. Where that *flag* is not finite, the stages
// of the serial form run afterwards and write every result again. On ordinary inputs they only read
// it.
#pragma once

#include "lowering/plan/Graph.h"

namespace recurc {

/// Whether the scan's step has a select that a chunked form would take as a product.
bool hasSelectOnMatrix(rec::ScanOp scan, rec::AxisAnalysis &axes);

/// Adds the stages that find the flag from these carries' final values. A forward pass has a flag
/// for each sequence. A backward pass has one for the call, since its gradients may sum over them.
/// `other` may be a number for each token, which also sets the flag where it is not finite.
void addFlag(Graph &graph, llvm::ArrayRef<const Carry *> carries, bool isBackward,
             mlir::Value other = {});

} // namespace recurc
