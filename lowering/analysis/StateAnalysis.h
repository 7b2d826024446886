// What is affine in which state. Chunking, the hoisting of feeders and the splitting of time all
// rest on this one analysis.
//
// Take the step  m ← max(m, g);  S ← exp(g − m) ⊙ S + k ⊗ v.  For the state S, the product and the
// sum depend on S, and both are affine in it: the other factor, exp(g − m), does not depend on S.
// For the state m, `max` is the first op that is not affine. The next S reads m, but the next m
// does not read S, so the order of the states is m, S.
#pragma once

#include "dialect/rec/RecOps.h"

namespace recurc {

/// How the values of a `rec.scan`'s step depend on one of its states. The other states count as
/// inputs.
class StateAnalysis {
public:
  explicit StateAnalysis(mlir::Value state);

  /// Whether the value is the state, or is computed from it within the step.
  [[nodiscard]] bool reaches(mlir::Value value) const { return dependent.contains(value); }
  /// Whether the op's result is affine in the state, given that its operands are.
  [[nodiscard]] bool isAffine(mlir::Operation *op) const;

  /// The ops through which the state reaches its own next value, in order.
  [[nodiscard]] llvm::SmallVector<mlir::Operation *> pathToNext() const;
  /// The first of those that is not affine, or null. A state that is only added to may end with a
  /// `rec.wrap`, since wrapping a running sum after each token or only at the end gives the same.
  [[nodiscard]] mlir::Operation *findNonAffineOp() const;
  /// The period of that `rec.wrap`, or null.
  [[nodiscard]] mlir::FloatAttr period() const;

private:
  [[nodiscard]] bool reachesOperand(mlir::Operation *op, unsigned index) const {
    return reaches(op->getOperand(index));
  }
  /// Whether the op is x + t or x − t, where only x depends on the state.
  [[nodiscard]] bool onlyAdds(mlir::Operation *op) const;

  mlir::Block *step;
  mlir::Value next;
  llvm::DenseSet<mlir::Value> dependent;
};

/// The values of a step that `roots` are computed from, and the roots themselves.
llvm::DenseSet<mlir::Value> neededBy(mlir::ValueRange roots, mlir::Block &step);

/// The states' numbers, each after the others that its next value reads. It leaves out the states
/// that read each other, and all that read those.
llvm::SmallVector<unsigned> orderStates(rec::ScanOp scan);

} // namespace recurc
