// What the kernel of a map does for one head of one chunk, in order, and what it keeps in shared
// memory for that. This is found from the function before any code is emitted: the cost model reads
// the sizes, and the emitter follows the steps.
#pragma once

#include "lowering/schedule/MapProblem.h"

namespace recurc::schedule {

struct MapStep {
  enum class Kind {
    Vector,     ///< store a vector, for other roles
    Invariant,  ///< store a scalar or a vector that a head has for all its chunks
    Decay,      ///< store the vectors from which the decays between tokens of a factor are made
    Operand,    ///< store a tile for the tensor cores
    Accumulate, ///< add a panel's terms to a sum along the rows
    Output,     ///< write an output
  };
  Kind kind;
  mlir::Value value;
  rec::OutputOp output;
};

/// A tile along the keys that is one accumulator: a sum of terms, some of them products.
struct KeySum {
  mlir::Value value;
  /// Whether it goes on from head to head of a strip.
  bool spansStrip = false;
  /// The products along the rows, which the sweep adds, and the terms that are added after it.
  llvm::SmallVector<mlir::Value> sweptTerms, laterTerms;
};

/// A tile that the tensor cores read from shared memory, and that is not an input.
struct MapOperand {
  MapRole writer;
  /// Whether another role reads it, so that it needs a ring.
  bool isShared = false;
};

/// The vectors that a MapStep::Kind::Decay stores. DecayEmitter::SplitDecay says what they are.
inline constexpr int kVectorsOfDecay = 4;

class MapSteps {
public:
  explicit MapSteps(const MapProblem &problem);

  /// The first op that the kernel has no way to compute. The rest is then incomplete.
  std::optional<Obstacle> obstacle;

  /// The steps of the role "gates", which runs ahead, and those of the others: before the sweep,
  /// for each of its panels, and after it. The outputs of strips follow the last head.
  llvm::SmallVector<MapStep> gates, before, sweep, after;
  /// The outputs along the keys or their angles, which end a head. They go a piece at a time, or
  /// where the map divides its keys, 16 tokens at a time.
  llvm::SmallVector<MapStep> keyOutputs;
  /// Those that span a strip come first, and each comes before any that it depends on.
  llvm::SmallVector<KeySum> keySums;

  /// The inputs with tokens and features, and the states, which the role "load" copies.
  llvm::SetVector<mlir::Value> inputs;
  llvm::SetVector<mlir::Value> vectors, invariants, decays;
  llvm::MapVector<mlir::Value, MapOperand> operands;
  /// How many sums there are across the warps of a role. Each passes through shared memory.
  int sumsAcrossWarps = 0;

private:
  class Finder;
};

} // namespace recurc::schedule
