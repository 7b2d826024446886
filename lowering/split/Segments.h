// One long sequence as many short ones, which run in parallel.
#pragma once

#include "dialect/contract/Plan.h"
#include "dialect/contract/Signature.h"
#include "dialect/rec/RecOps.h"
#include "lowering/support/Obstacle.h"

namespace recurc {

/// A specialized and normalized function, with what it is compiled for.
struct Problem {
  rec::FuncOp func;
  Signature signature;
  CompileOptions options;
};

/// Adds the steps for segments to the plan. They are smaller problems, each of which `solve` must
/// add to it in turn. After an obstacle, nothing has changed.
std::optional<Obstacle> planSegments(const Problem &whole, Plan &plan,
                                     llvm::function_ref<void(const Problem &)> solve);

} // namespace recurc
