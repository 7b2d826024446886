// The structure of a step that is linear in its one state:
//     S̄ = f ⊙ S,   S ← S̄ + Σ_w k_w u_wᵀ,
// where an update u may subtract a read of the state, and outputs are any function of reads. A
// subclass says what a read is, and so writes the step again in a form of its own.
#pragma once

#include "lowering/analysis/LinearForm.h"
#include "lowering/support/Algebra.h"

#include "mlir/IR/IRMapping.h"

#include <variant>

namespace recurc {

/// Which state a read sees: S as the token finds it, S̄, or S as the token leaves it.
enum class Moment { Previous, Decayed, Next };

/// The axis that reads sum over, and the other.
struct Sides {
  rec::Axis key, row;
};

/// The ways in which the scan's state might be read, best first, or why there is none.
std::variant<llvm::SmallVector<Sides>, Obstacle> findSides(rec::FuncOp func);

class LinearStep {
public:
  LinearStep(rec::FuncOp func, Sides sides);
  virtual ~LinearStep() = default;

  std::optional<Obstacle> obstacle;

protected:
  /// The terms of the next state that share their factors along the key axis.
  struct Write {
    Factors keyFactors;
    Terms given, recalled;
    mlir::Value key, update;
    /// The update subtracts a read by this, unless it is null.
    mlir::Value eraser;
    Moment erased = Moment::Decayed;
  };

  /// Finds the decay, the writes and their erasers, and computes them where `b` inserts. An update
  /// is then only its given part, or null.
  bool analyze();
  virtual mlir::Value read(mlir::Value reader, Moment moment) = 0;
  /// The step's outputs. Call it once the updates are final.
  llvm::SmallVector<mlir::Value> lowerOutputs();

  rec::ScanOp scan;
  rec::AxisAnalysis axes;
  Algebra b;
  rec::Axis key, row;
  /// Null if there is none. It has the key axis or the row axis, or neither.
  mlir::Value decay;
  std::vector<Write> writes;

  /// Where the term includes the decay, takes it out. That leaves a read of the decayed state.
  bool takeDecayFrom(Term &term) const;
  mlir::Value product(Factors factors);
  /// Terms that differ only in factors without feature axes share one product.
  mlir::Value sumOfProducts(const Terms &terms);

private:
  bool block(mlir::Operation *op, const llvm::Twine &reason);
  bool sortTerms();
  mlir::Value sum(const Terms &terms, llvm::function_ref<mlir::Value(const Term &)> magnitude);
  mlir::Value copy(mlir::Value value);
  mlir::Value lower(mlir::Value value);

  LinearForms forms;
  Factors decayFactors;
  bool isDecayASum = false;
  mlir::IRMapping lowered;
};

} // namespace recurc
