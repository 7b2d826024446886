// Four scans find the gradient of log f, G = Σ_rows Λ ⊙ S̄, as a running sum from the start of each
// span; see Transpose.cpp. A NaN in a reader r or in a read's adjoint ρ *spoils* Λ, and so G, at
// its own token and at all earlier ones. But the sum would also carry it to the later tokens of the
// span, where a loop over tokens never takes it.
//
// So the sum *restarts* after the last such read. Let Λ′ be the adjoint that only the later reads
// and the final state give. G there pairs Λ′ with all that has been written to the state so far:
//
//     G = Σ_rows S₀ ⊙ Λ′₀ + Σ k ⊙ (Λ′ u), over the writes of the spoiled tokens,
//
// where S₀ is the initial state. One serial scan backwards finds that, and which tokens are
// spoiled. It takes only the sequences in which some span's sum starts from a value that is not
// finite, so ordinary inputs pay for little more than its launch.
//
// In the example of Transpose.cpp, let the first ρ be NaN. Then Λ′ = (1/2, 1) and Λ′₀ = 1/4, and
// the sum restarts from G₁ = 4 · 1/4 + 1 · 1/2 · 4 = 3, as it should.
#pragma once

#include "lowering/chunk/LinearStep.h"
#include "lowering/plan/Graph.h"

namespace recurc {

class Restart {
public:
  /// A write k uᵀ, or a read's term r ρᵀ of the adjoint.
  struct Outer {
    mlir::Value alongKeys, alongRows;
  };
  struct Step {
    mlir::Value decay, initialState, ofFinalState;
    /// The reads before a token's decay are early. They do not reach that token's own G.
    llvm::SmallVector<Outer> earlyReads, lateReads, writes;
  };

  /// Adds its stages, which must come after the four scans and before the running sum.
  Restart(Graph &graph, Sides sides);

  /// `atSpanStart` is G at the start of each span, summed over the keys, in a parallel stage.
  void find(const Step &step, mlir::Value atSpanStart);

  /// Takes the running sum less a token's early reads, and returns that token's G.
  mlir::Value gradient(mlir::Value sum);
  /// Takes the sum that would pass to the next token without a restart, and returns the one that
  /// does.
  mlir::Value next(mlir::Value sum);

private:
  /// How many entries of these reads' r are not finite, for each decay. Null if there are no reads.
  mlir::Value countInReaders(llvm::ArrayRef<Outer> reads);
  /// How many entries of their ρ are not finite. Null if there are no reads.
  mlir::Value countInAdjoints(llvm::ArrayRef<Outer> reads);
  /// `adjoint`, plus the terms of these reads wherever `count` is zero.
  mlir::Value addUnspoiled(mlir::Value adjoint, llvm::ArrayRef<Outer> reads, mlir::Value count);
  mlir::Value exceeds(mlir::Value x, double bound);
  /// Pins to the stage every op that has been added to the graph after `last`.
  void pinAfter(mlir::Operation *last, StageId stage);

  Graph &graph;
  Algebra &b;
  Sides sides;
  /// The scan divides the keys among its blocks, so that a state of any size fits. If all keys
  /// share one decay, the sums along them therefore need a stage before it and one after it.
  StageId readersStage, scanStage, sumStage;
  bool hasDecayForEachKey = false;
  /// The G from which the sum restarts.
  mlir::Value restart;
  /// The restart may fall inside a token, so tokens are counted in *halves*: first the early reads,
  /// and then all the rest. This counts the spoiled halves from the current token on:
  ///
  ///     2 or more   the token's G is spoiled, and the sum passes `restart` on
  ///     1           only its early reads are, so its G is `restart`
  ///     0 or less   the sum runs as usual
  ///
  /// So the scan need store only one count for each span, and nothing for each token.
  mlir::Value halvesLeft;
};

} // namespace recurc
