// Decides which of a step's states run together. Each *part* becomes a recurrence of its own, which
// has at most one group of matrix states.
#pragma once

#include "dialect/rec/Axes.h"
#include "lowering/analysis/StateAnalysis.h"

namespace recurc {

struct Part {
  StateGroup states;
  bool hasMatrix = false;
};

/// The parts, each after those that it reads. Empty if the step gains nothing from being split.
llvm::SmallVector<Part> findParts(rec::FuncOp func);

} // namespace recurc
