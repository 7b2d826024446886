// A step without states, such as a norm, is parallel over its tokens.
#pragma once

#include "lowering/plan/Graph.h"

namespace recurc {

/// Whether the function is a scan without states, all of whose outputs are per token.
bool isStateless(rec::FuncOp func);
/// Copies the step into a parallel stage, which is the graph's tail. Returns what it yields.
llvm::SmallVector<mlir::Value> addTokenStage(Graph &graph, std::string purpose);
/// Cuts the forward pass of such a function into stages that take spans of tokens in parallel.
llvm::SmallVector<StageFunction> cutStateless(rec::FuncOp func);

} // namespace recurc
