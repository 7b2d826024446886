// A value of a step as a sum of products, at most linear in the state. Steps that differ only in
// the order or grouping of their sums and products have the same form.
#pragma once

#include "dialect/rec/Axes.h"
#include "lowering/analysis/StateAnalysis.h"
#include "lowering/support/Obstacle.h"

#include <deque>
#include <map>

namespace recurc {

/// A factor that does not depend on the state.
struct Factor {
  enum class Kind { Value, Reciprocal, Dot };
  Kind kind = Kind::Value;
  mlir::Value value;
  /// A Dot is the sum of their product along the key axis.
  std::vector<const Factor *> summed;
  rec::AxisSet axes;
  /// A hash of how it is computed, which orders factors whatever the order of the source.
  uint64_t rank = 0;
};

/// In order of rank. Equal factors have the same address.
using Factors = std::vector<const Factor *>;

struct Term {
  /// Of the state before this token, or of the state that the step yields.
  enum class Base { One, Previous, Next };
  bool isNegative = false;
  Factors factors;
  Base base = Base::One;
  /// Whether the base, times the factors that have the key axis, is summed along that axis.
  bool isRead = false;
  /// The factors under that sum.
  Factors reader;
  /// The op that last shaped the term, for remarks.
  mlir::Operation *origin = nullptr;
};
using Terms = std::vector<Term>;

Factors merge(const Factors &x, const Factors &y);
/// The factors that have the axis, and those that lack it.
std::pair<Factors, Factors> splitBy(const Factors &factors, rec::Axis axis);

class LinearForms {
public:
  /// For a scan with one state, which reads sum along `key`.
  LinearForms(rec::ScanOp scan, rec::AxisAnalysis &axes, rec::Axis key);

  [[nodiscard]] bool dependsOnState(mlir::Value value) const { return state.reaches(value); }
  /// Empty where the value is not linear; `obstacle` then says why.
  std::optional<Terms> expand(mlir::Value value);
  /// From now on the next state is a base of its own.
  void stopAtNextState();

  std::optional<Obstacle> obstacle;

private:
  std::optional<Terms> expandOp(mlir::Operation *op);
  std::optional<Terms> multiply(mlir::Operation *op, const Terms &x, const Terms &y);
  std::optional<Terms> sumOverKeys(mlir::Operation *op, Terms terms);
  std::nullopt_t block(mlir::Operation *op, const llvm::Twine &reason);
  Term leaf(Factor factor);
  uint64_t rankOf(mlir::Value value);

  rec::ScanOp scan;
  rec::AxisAnalysis &axes;
  rec::Axis key;
  StateAnalysis state;
  llvm::DenseMap<mlir::Value, Terms> expanded;
  llvm::DenseMap<mlir::Value, uint64_t> ranks;
  std::deque<Factor> factors;
};

} // namespace recurc
