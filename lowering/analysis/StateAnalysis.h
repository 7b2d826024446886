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

/// The numbers of some of a scan's states.
using StateGroup = llvm::SmallVector<unsigned>;

inline StateGroup allStates(rec::ScanOp scan) {
  return llvm::to_vector(llvm::seq<unsigned>(scan.getInits().size()));
}

/// How the values of a `rec.scan`'s step depend on one of its states, or on a group of them taken
/// together. The other states count as inputs.
class StateAnalysis {
public:
  explicit StateAnalysis(mlir::Value state);
  StateAnalysis(rec::ScanOp scan, const StateGroup &group);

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
  /// Whether the op is x + t or x − t, where only x depends on the state.
  [[nodiscard]] bool onlyAdds(mlir::Operation *op) const;

private:
  [[nodiscard]] bool reachesOperand(mlir::Operation *op, unsigned index) const {
    return reaches(op->getOperand(index));
  }

  mlir::Block *step;
  llvm::SmallVector<mlir::Value> nexts;
  llvm::DenseSet<mlir::Value> dependent;
};

/// Tells the user why `isAffine` refuses this op.
std::string whyNotAffine(mlir::Operation *op);

/// The values of a step that `roots` are computed from, and the roots themselves.
llvm::DenseSet<mlir::Value> neededBy(mlir::ValueRange roots, mlir::Block &step);

/// Divides the states into groups that read one another, however indirectly. These are the strongly
/// connected components of "the next value of this state reads that one". Each group comes after
/// all the others that it reads. Where that leaves a choice, states with fewer axes come first.
///
/// `alsoNeeded` may list more values for each state, which it is taken to read.
llvm::SmallVector<StateGroup>
groupStates(rec::ScanOp scan, llvm::ArrayRef<llvm::SmallVector<mlir::Value>> alsoNeeded = {});

} // namespace recurc
