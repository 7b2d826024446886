// The gradient of a *phase*: a running sum by which all keys and readers of a state turn.
//
// The adjoint of the phase before token e is the sum of the twists of all later tokens. Those of
// keys cancel those of readers, but the rounding of each chunk's saved states does not cancel. In
// bf16 the error would pass 1% at 2,048 tokens, and grow with the root of the length.
//
// But no result changes if the state before e, all later keys and readers, and the final state's
// gradient turn by one angle. The derivative by that angle is therefore zero, which gives the sum:
//
//     Σ twists from token e on = τ(final state) − τ(state before e),   τ(S) = Σ_rows twist(S, dS).
//
// So each span restarts the sum from the states that the scans have saved at its end.
#pragma once

#include "lowering/backward/Adjoints.h"
#include "lowering/chunk/LinearStep.h"

namespace recurc {

struct Phase {
  /// Empty unless every rotation of the step turns by one phase, and no output but the final state
  /// would change if that phase were larger by a constant.
  static std::optional<Phase> find(rec::ScanOp scan, Sides sides, rec::AxisAnalysis &axes);

  /// One stage sums along the rows, and a second goes from keys to angles. A single kernel would
  /// have to spread its threads over all three axes. This also sets the span of all later stages.
  void addStages(Graph &graph);
  /// The sums above. The carries are those of the state and of its adjoint.
  [[nodiscard]] Adjoints::KnownSums sums(Graph &graph, const Carry &state,
                                         const Carry &adjoint) const;

  rec::RunningOp running;
  /// One of the rotations. They all have the same axes and direction.
  mutable rec::RotateOp rotation;
  Sides sides;
  StageId ofKeys = kNoStage, ofAngles = kNoStage;
};

} // namespace recurc
