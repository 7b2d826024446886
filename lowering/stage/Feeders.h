#pragma once

#include "dialect/contract/Signature.h"
#include "lowering/stage/Graph.h"

namespace recurc {

/// Where a scan has one matrix state, and others that feed it but never read it, gives those others
/// a stage of their own, so that the matrix can be chunked. Otherwise the function is the only
/// stage.
llvm::SmallVector<StageFunction> separateFeeders(rec::FuncOp func, const CompileOptions &options,
                                                 Plan &plan);

} // namespace recurc
