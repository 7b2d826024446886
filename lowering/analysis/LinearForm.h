// Multiplies a value of a step out into a sum of products, each of which has the state as a factor
// at most once. Chunking needs to know a step's decay, writes and reads, and in this form they can
// be read off, however the user has ordered or grouped the ops.
//
// The gated delta rule, with a state S[K, V] and scalars f and β, is usually written as
//
//     S̄ = f S,   u = β (v − Σ_K k S̄),   next = S̄ + k u.
//
// Multiplied out, `next` has three terms:
//
//     term               sign   factors   base       reader   what LinearStep makes of it
//     f S                 +     f         Previous            the decay
//     β k v               +     β, k, v   One                 a write with the key k
//     β f k (Σ_K k S)     −     β, f, k   Previous   k        that write's feedback
//
// With K = V = 1, f = β = 1/2, k = 1 and S = 4, a token with v = 8 gives 2 + 4 − 1 = 5, and a
// second with v = 4 gives 2.5 + 2 − 1.25 = 3.25, as the step itself does. A step that is written as
// f S − β k (Σ_K k f S) + k (β v) has the same three terms.
#pragma once

#include "dialect/rec/Axes.h"
#include "lowering/analysis/StateAnalysis.h"
#include "lowering/support/Obstacle.h"

#include <deque>
#include <map>

namespace recurc {

/// A factor that does not depend on the state.
struct Factor {
  enum class Kind { Value, Reciprocal, Dot, Holds, Fails };
  Kind kind = Kind::Value;
  /// The factor is this value, or its reciprocal. For Holds and Fails, it is a *mask*: 1 where this
  /// condition holds or fails, and 0 elsewhere. Null for a Dot.
  mlir::Value value;
  /// A Dot is the product of these factors, summed along the key axis, as in Σ_K q k.
  std::vector<const Factor *> summed;
  rec::AxisSet axes;
  /// A hash of the ops that compute it. Sorting by it gives factors an order that does not depend
  /// on the order of the ops in the spec.
  uint64_t hash = 0;
};

/// A product, sorted by hash. Equal factors have the same address, so `==` compares products.
using Factors = std::vector<const Factor *>;

/// ± factors · base, or for a read, ± factors · Σ_key (reader · base).
struct Term {
  /// What the factors multiply: 1, the state before this token, or the state that the step yields.
  enum class Base { One, Previous, Next };
  bool isNegative = false;
  Factors factors;
  Base base = Base::One;
  /// Which of the scan's states the base is.
  unsigned state = 0;
  /// Whether the base is summed along the key axis.
  bool isRead = false;
  /// The factors inside that sum, which are those that had the key axis when it was taken.
  Factors reader;
  /// The last op that changed the term. A remark about the term points at this op.
  mlir::Operation *origin = nullptr;

  /// Whether the two are the same product, wherever they come from.
  bool operator==(const Term &other) const {
    return std::tie(isNegative, factors, base, state, isRead, reader) ==
           std::tie(other.isNegative, other.factors, other.base, other.state, other.isRead,
                    other.reader);
  }
};
using Terms = std::vector<Term>;

/// The product of two products.
Factors merge(const Factors &x, const Factors &y);
/// The factors that have the axis, and those that lack it.
std::pair<Factors, Factors> splitBy(const Factors &factors, rec::Axis axis);

class LinearForms {
public:
  /// For a scan whose states are matrices, which reads sum along `key`.
  LinearForms(rec::ScanOp scan, rec::AxisAnalysis &axes, rec::Axis key);

  [[nodiscard]] bool dependsOnState(mlir::Value value) const { return state.reaches(value); }
  /// Empty where the value is not linear; `obstacle` then says why.
  std::optional<Terms> expand(mlir::Value value);
  /// Makes later calls of `expand` treat these next states as the base `Next`, instead of
  /// multiplying them out. An output then shows as one read of the state after the token's writes.
  void stopAtNextStates(llvm::ArrayRef<unsigned> which);

  /// The factor Σ_key of this product.
  const Factor *dot(const Factors &summed) {
    return leaf({.kind = Factor::Kind::Dot, .summed = summed}).factors.front();
  }

  std::optional<Obstacle> obstacle;

private:
  std::optional<Terms> expandOp(mlir::Operation *op);
  std::optional<Terms> expandSelect(mlir::arith::SelectOp select);
  std::optional<Terms> multiply(mlir::Operation *op, const Terms &x, const Terms &y);
  std::optional<Terms> sumOverKeys(mlir::Operation *op, Terms terms);
  std::nullopt_t block(mlir::Operation *op, const llvm::Twine &reason);
  /// A term that consists of this one factor.
  Term leaf(Factor factor);
  uint64_t hashOf(mlir::Value value);

  rec::ScanOp scan;
  rec::AxisAnalysis &axes;
  rec::Axis key;
  StateAnalysis state;
  llvm::DenseMap<mlir::Value, Terms> expanded;
  llvm::DenseMap<mlir::Value, uint64_t> hashes;
  std::deque<Factor> factors;
};

} // namespace recurc
