// A step without states, such as a norm, is parallel over its tokens.
#pragma once

#include "lowering/plan/Graph.h"

namespace recurc {

bool isStateless(rec::FuncOp func);
/// Copies the step into a parallel stage, which is the graph's tail. Returns what it yields.
llvm::SmallVector<mlir::Value> addTokenStage(Graph &graph, std::string purpose);
llvm::SmallVector<StageFunction> spreadTokens(rec::FuncOp func);

} // namespace recurc
