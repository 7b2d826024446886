// Finds the pairs of a vector's entries that turn with a phase φ, where a step spells that out with
// `sin`, `cos`, slices and joins. Each entry is multiplied out into terms, and differentiated. For
//
//     y = (a cos φ − b sin φ,  a sin φ + b cos φ)
//
// that gives y₀′ = −y₁ and y₁′ = y₀, which is what it means for the pair (y₀, y₁) to turn by φ.
#pragma once

#include "dialect/rec/Axes.h"

namespace recurc {

/// For each entry of a phase, the two entries of a vector that it turns, from the first towards the
/// second. Both are kNoPosition if it turns none.
struct TurnedPairs {
  llvm::SmallVector<int> first, second;

  bool operator==(const TurnedPairs &) const = default;
};

/// A vector whose pairs turn, and the value of whose sine and cosine it is made.
struct Turn {
  TurnedPairs pairs;
  mlir::Value angle;
};

/// How a value changes with the phase.
enum class Change {
  None,
  /// It is the phase itself, plus something that does not change.
  WithPhase,
  Other,
};

/// Empty unless each of the vector's entries either turns with another or does not change, all by
/// one angle. The phase lies along `angles`.
std::optional<Turn> findTurn(mlir::Value vector, rec::Axis angles,
                             llvm::function_ref<Change(mlir::Value)> changeOf,
                             rec::AxisAnalysis &axes);

} // namespace recurc
