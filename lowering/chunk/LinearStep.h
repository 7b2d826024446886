// Finds the structure of a step that is linear in its one matrix state S[key, row]:
//
//     S̄ = f ⊙ S               the decay
//     S ← S̄ + Σ_w k_w u_wᵀ    the writes, each a key k times an update u
//     u = x − Sᵀa             an update may subtract a read by an *eraser* a, as a delta rule does
//     y = Sᵀr                 a read by a *reader* r; outputs are any function of reads
//
// A second matrix of the same kind, the *momentum* Z, may flow into it:
//
//     Z′ = e Z + its own writes,   S ← f S + λ Z′ + μ Z + its own writes,
//
// where e, f, λ and μ are scalars. Updates and outputs may then read both.
//
// Subclasses then write the step again, each with its own way to compute a read: ChunkForm.h for a
// chunk of tokens, Retime.cpp with some writes moved by a token, split/Subtokens.cpp with one write
// at a time, and backward/Transpose.cpp for differentiation.
#pragma once

#include "lowering/analysis/LinearForm.h"
#include "lowering/support/Algebra.h"

#include "mlir/IR/IRMapping.h"

#include <variant>

namespace recurc {

/// Which state a read sees: S before the token's decay, S̄ after it, or S after the token's writes.
/// Where the decay varies along both axes, an eraser may also see S after only the rows' factor.
enum class Moment { Previous, RowsDecayed, Decayed, Next };

/// The state's two axes: `key` is the one that reads sum over, and `row` is the other.
struct Sides {
  rec::Axis key, row;
};

/// Which of the state's axes is the key axis, or why the step has no such matrix state. If
/// nothing in the step decides it, both choices are returned.
std::variant<llvm::SmallVector<Sides>, Obstacle> findSides(rec::FuncOp func);

class LinearStep {
public:
  LinearStep(rec::FuncOp func, Sides sides);
  virtual ~LinearStep() = default;

  std::optional<Obstacle> obstacle;

protected:
  /// One outer product k uᵀ: all terms of the next state that have the same factors along the key
  /// axis.
  struct Write {
    /// The factors that the key had before any were moved to it.
    [[nodiscard]] Factors unmovedKeyFactors() const;

    Factors keyFactors;
    /// Those of them that `moveScalarsToKey` has taken from the update.
    Factors movedFactors;
    /// The terms of u that do not depend on the state, and those that read it.
    Terms inputTerms, feedbackTerms;
    mlir::Value key, update;
    /// The a in u = x − Sᵀa, or null if the update does not read the state.
    mlir::Value eraser;
    /// Which state the eraser reads.
    Moment eraserMoment = Moment::Decayed;
    /// The numbers of the same token's writes that the eraser sees beside S̄. It then reads
    /// S̄ + Σ k_v u_vᵀ over those.
    llvm::SmallVector<size_t> seen;
    /// Whether it goes to the momentum; and the eraser that reads the previous momentum, or null.
    bool isForMomentum = false;
    mlir::Value momentumEraser;
  };

  struct Momentum {
    /// Its number among the scan's states.
    unsigned index = 0;
    /// e, which is never null, and λ and μ, for which null stands for zero.
    mlir::Value decay, weightOfNext, weightOfPrevious;
  };

  /// Finds the decay and the writes, and emits their values where `b` inserts. Each `update` is
  /// then only x, or null if x is zero: the subclass subtracts the eraser's read. Returns false,
  /// and sets `obstacle`, if the step does not have the structure above.
  bool analyze();
  /// Emits Sᵀ reader, for the state at that moment of each token.
  virtual mlir::Value read(mlir::Value reader, Moment moment) = 0;
  /// The same for the momentum. Only a subclass that takes steps with one has to override it.
  virtual mlir::Value readMomentum(mlir::Value, Moment) { return {}; }
  /// Emits the step's outputs, with `read` for each read. Call it once the updates are final.
  llvm::SmallVector<mlir::Value> lowerOutputs();

  rec::ScanOp scan;
  rec::AxisAnalysis axes;
  Algebra b;
  rec::Axis key, row;
  /// The decay is the product of a factor that lacks the row axis and one that has it. Each of the
  /// three is null if there is none.
  mlir::Value decay, keyDecay, rowDecay;
  std::vector<Write> writes;
  std::optional<Momentum> momentum;
  /// The number of S among the scan's states.
  unsigned stateIndex = 0;
  /// Set before `analyze`, this writes k (β (x − Sᵀa))ᵀ as (β k) (x − Sᵀa)ᵀ, for any scalars β that
  /// all terms of an update with an eraser share. It also writes α (Sᵀr) as Sᵀ(α r).
  bool movesScalarsToKeys = false;
  /// Set before `analyze`, this fills `Write::seen`. Otherwise what an eraser reads of its token's
  /// other writes is multiplied out, which makes each x and a a sum of several vectors.
  bool findsSeenWrites = false;

  /// If the term has every factor of the decay, removes those and returns true. A read of S with
  /// the factor f is thus recognized as a read of S̄.
  bool takeDecayFrom(Term &term) const { return take(decayFactors, term); }
  mlir::Value product(Factors factors);
  /// Emits a sum of terms, factoring out what they share along the row axis: β v + γ v becomes (β +
  /// γ) v, which takes one vector product instead of two.
  mlir::Value sumOfProducts(const Terms &terms);

private:
  bool block(mlir::Operation *op, const llvm::Twine &reason);
  /// Assigns each term of a next state to a write, or else to the list that it returns.
  std::optional<Terms> findWrites(unsigned index, bool isForMomentum);
  bool findMomentum();
  bool classifyTerms();
  /// The sum of the terms' factors, which must be scalars. Null if there are no terms.
  mlir::Value scalarSum(const Terms &terms);
  bool splitDecay(const Terms &terms);
  /// Removes some of the decay's factors from the term, if it has them all.
  bool take(const Factors &factors, Term &term) const;
  /// Takes out of the write's terms what its eraser reads of the others, which are as in `whole`.
  void findSeenWrites(size_t index, llvm::ArrayRef<Write> whole);
  bool findEraser(Write &write);
  static void moveScalarsToKey(Write &write);
  mlir::Value valueOf(const Factor &factor);
  mlir::Value sum(const Terms &terms, llvm::function_ref<mlir::Value(const Term &)> magnitude);
  bool isUpdate(mlir::Value output, const Write &write);
  /// Lowers each output that is a write's update to that update itself.
  void reuseUpdates();
  /// Clones the value's op where `b` inserts, on lowered operands.
  mlir::Value copy(mlir::Value value);
  /// Emits a value of the old step where `b` inserts, with `read` for each read of the state.
  mlir::Value lower(mlir::Value value);

  LinearForms forms;
  Factors decayFactors, rowDecayFactors;
  /// Whether the decay is not a plain product, as 1 − g in S − g ⊙ S. No term then contains it as
  /// factors.
  bool isDecayASum = false;
  mlir::IRMapping lowered;
};

} // namespace recurc
