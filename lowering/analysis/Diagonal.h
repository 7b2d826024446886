// Finds whether a step is *diagonal*: each entry of a next state depends only on the same entry of
// the states, and in a way that composes. One token then takes that entry through
//
//     s ↦ (w ⊗ s) ⊕ c,
//
// where the *weight* w and the *offset* c do not depend on s, and ⊕ and ⊗ are those of a semiring:
//
//     semiring   ⊕     ⊗   zero   one   as in
//     Sum        +     ×   0      1     h ← a h + x             (minGRU, RG-LRU)
//     Max        max   +   −∞     0     m ← max(m + a, b)       (the stabilizers of mLSTM, RWKV-4)
//     Min        min   +   +∞     0
//
// Two such maps in a row are again one, with the weight w₂ ⊗ w₁ and the offset (w₂ ⊗ c₁) ⊕ c₂, so
// tokens can be combined in any grouping, and so in parallel. A few states that read one another,
// such as the two parts of a complex number, make w a small matrix. Any op may compute the weights
// and offsets of a group from the groups before it.
#pragma once

#include "dialect/rec/Axes.h"
#include "lowering/analysis/StateAnalysis.h"
#include "lowering/support/Obstacle.h"

#include <variant>

namespace recurc {

/// The channels of a divided axis that one block takes. In 16 bits that is a row of 64 bytes, which
/// is the least that device memory moves at its full rate.
inline constexpr int kDividedExtent = 32;

enum class Semiring { Sum, Max, Min };

struct DiagonalGroup {
  StateGroup states;
  Semiring semiring = Semiring::Sum;
  /// Whether some token may *drop* a state, as a select or a delay does. That is not the same as a
  /// weight of zero, which keeps a NaN.
  bool mayDrop = false;
};

/// Why these states of the scan are not diagonal, unless they are.
std::variant<DiagonalGroup, Obstacle> analyzeDiagonal(rec::ScanOp scan, const StateGroup &states,
                                                      rec::AxisAnalysis &axes);

/// A step whose states are all diagonal, and whose values have at most one axis beside T: their
/// *channels*. A block streams through the tokens, a tile of many at a time.
struct DiagonalStep {
  static std::variant<DiagonalStep, Obstacle> analyze(rec::FuncOp func);

  /// The channels that a block takes along an axis. It is a power of two.
  [[nodiscard]] int extent(rec::Axis axis, const rec::AxisAnalysis &axes) const;
  /// The largest of those, or 1.
  [[nodiscard]] int width(const rec::AxisAnalysis &axes) const;
  /// The tokens in a tile. The kernel that *replays* the states for their gradients has shorter
  /// tiles, and starts each from the states that were saved for it.
  [[nodiscard]] int tileTokens(const rec::AxisAnalysis &axes, bool isReplay) const;

  /// Each comes after those that it reads.
  llvm::SmallVector<DiagonalGroup> groups;
  /// The axes that its values have beside T.
  rec::AxisSet channels;
  /// One of those that blocks divide among them, since no op moves data along it.
  std::optional<rec::Axis> divided;
  /// An axis of all the states that blocks could divide if each wrote only its own part of the sums
  /// along it. Each such sum is an output itself, and is not used otherwise.
  std::optional<rec::Axis> dividedBySums;
};

} // namespace recurc
