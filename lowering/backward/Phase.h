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
// So each span restarts the sum from the states that the scans have saved at its end. The turning
// is either a `rec.rotate`, or is spelled out as Turns.h describes.
#pragma once

#include "lowering/backward/Adjoints.h"
#include "lowering/backward/Turns.h"
#include "lowering/chunk/LinearStep.h"

namespace recurc {

struct Phase {
  /// Empty unless every rotation of the step turns by one phase, and no output but the final state
  /// would change if that phase were larger by a constant. The two entries of each pair must be the
  /// same distance apart.
  static std::optional<Phase> find(rec::ScanOp scan, Sides sides, rec::AxisAnalysis &axes);

  /// One stage sums along the rows, and a second goes from keys to angles. A single kernel would
  /// have to spread its threads over all three axes. This also sets the span of all later stages.
  void addStages(Graph &graph);
  /// The sums above. The carries are those of the state and of its adjoint.
  [[nodiscard]] Adjoints::KnownSums sums(Graph &graph, const Carry &state,
                                         const Carry &adjoint) const;

  /// For each value that the sweep reaches. A vector that is turned without a `rec.rotate` adds its
  /// twist to its angle's adjoint. Returns true for that angle's sine and cosine, which the sweep
  /// then has to skip.
  bool addTwist(Graph &graph, Adjoints &adjoints, mlir::Value value) const;

  /// For each entry of the phase, the vector's entry at this key.
  mlir::Value gather(Algebra &b, mlir::Value vector, llvm::ArrayRef<int> keys) const;
  /// The matrix with the two keys of each pair swapped.
  mlir::Value swapPairs(Graph &graph, mlir::Value matrix) const;

  mutable rec::RunningOp running;
  Sides sides;
  /// The axis of the phase, and the keys that each of its entries turns.
  rec::Axis angles = 0;
  TurnedPairs pairs;
  /// The vectors whose turning is spelled out, and the angle of each.
  llvm::DenseMap<mlir::Value, mlir::Value> anglesOfTurned;
  /// Whether a `rec.rotate` turns them, so that they are the pairs of `rec.partner`.
  bool isRotation = false;
  /// Whether the step takes the sine or cosine of no other angle.
  bool isOnlyAngle = false;
  StageId ofKeys = kNoStage, ofAngles = kNoStage;
};

} // namespace recurc
