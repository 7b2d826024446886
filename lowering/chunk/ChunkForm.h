// Turns a step for one token into matrix products for a chunk of tokens, which tensor cores can
// run. LinearStep.h finds the step's parts. With one write, token i does
//
//     S̄ = f_i ⊙ S,   u_i = x_i − S̄ᵀa_i,   S ← S̄ + k_i u_iᵀ,   o_i = Sᵀq_i.
//
// Unrolled from the state S at the chunk's start, the state after token i is
//
//     (f_0 ⋯ f_i) ⊙ S + Σ_{j ≤ i} ((f_{j+1} ⋯ f_i) ⊙ k_j) u_jᵀ.
//
// No token's state has to be formed, since the step only reads it. Stack the tokens' vectors as the
// rows of X, U and O, and define
//
//     prefix f[i] = f_0 ⋯ f_i,   suffix f[j] = f_{j+1} ⋯ f_last,   total f = f_0 ⋯ f_last,
//     pair(r, k)[i, j] = Σ_key r_i k_j f_{j+1} ⋯ f_i,   for j ≤ i (lower) or j < i (strict).
//
// The read by a comes before the token's own write, so U = X − (a ⊙ prefix f) S − strict pair(a, k)
// U. That is a triangular system for U, and the chunk is
//
//     U = (I + strict pair(a, k))⁻¹ (X − (a ⊙ prefix f) S)
//     O = (q ⊙ prefix f) S + lower pair(q, k) U
//     S ← total f ⊙ S + (k ⊙ suffix f)ᵀ U.
//
// For example, take two tokens, a 1 × 1 state S = 4, f = (1/2, 1/2), k = (1, 2), x = (6, 5) and a =
// q = (1, 1). One token at a time, S̄ = 2, u = 4, S = 6, and then S̄ = 3, u = 2, S = 7. As a chunk:
//
//     prefix f = (1/2, 1/4),   suffix f = (1/2, 1),   total f = 1/4
//     strict pair(a, k) = [0 0; 1/2 0],   lower pair(q, k) = [1 0; 1/2 2]
//     U = [1 0; −1/2 1] ((6, 5) − (2, 1)) = (4, 2)
//     O = (2, 1) + [1 0; 1/2 2] (4, 2)    = (6, 7)
//     S ← 4/4 + (1/2, 2) · (4, 2)         = 7.
//
// With several writes, each adds its own term to O and to S. A decay that varies along the row axis
// instead of the key axis cannot go inside the sum in `pair`, so it multiplies U and the reads'
// results instead of k and the readers. Row v then has L ⊙ D_v in place of L, where D_v[i, j] is
// its decay from token j to token i. Such decays multiply along a path, so the inverse of I + L ⊙
// D_v is (I + L)⁻¹ ⊙ D_v, and one inverse serves all rows. A decay may have a factor of each kind.
//
// Momentum.cpp has the equations of a step with a momentum.
#pragma once

#include "lowering/chunk/LinearStep.h"

namespace recurc {

class ChunkForm : public LinearStep {
public:
  using LinearStep::LinearStep;

protected:
  /// The update U of a write that has an eraser. All such updates together satisfy
  ///
  ///     U_w + Σ_v L_wv U_v = R_w,
  ///
  /// where L_wv = pair(a_w, k_v), and the *right side* R_w is X_w less what a_w reads of S and of
  /// the writes without an eraser.
  struct Unknown {
    Write *write;
    mlir::Value rightSide;
    llvm::SmallVector<mlir::Value> blocks;
  };

  /// Emits the updates of a chunk that starts from these states, and returns the states after it.
  /// Call it after `analyze`, and before `lowerOutputs`.
  llvm::SmallVector<mlir::Value> advance(mlir::ValueRange starts);
  /// (reader ⊙ prefix f) S + Σ_w pair(reader, k_w) U_w, over the writes whose updates are known.
  mlir::Value read(mlir::Value reader, Moment moment) override;
  mlir::Value readMomentum(mlir::Value reader, Moment moment) override;
  /// Sets each write's update.
  virtual void solve(llvm::SmallVector<Unknown> unknowns);
  /// Takes each pair and each product with the state as it is emitted. Returns what stands for it.
  virtual mlir::Value finishProduct(mlir::Value product) { return product; }
  [[nodiscard]] bool decaysRows() const { return static_cast<bool>(rowDecay); }

  /// With a momentum: the weight in S, before token i, of what the momentum holds after token j.
  mlir::Value carriedWeights;

private:
  /// Null if the factor is.
  mlir::Value decayOver(chunk::Span span, mlir::Value factor);
  /// The matrix times the tokens, which decay along the rows on their way.
  mlir::Value apply(mlir::Value matrix, mlir::Value tokens, bool isEarly = false);
  /// What a read at this moment of token i sees of the write of token j.
  mlir::Value pair(Moment moment, mlir::Value reader, const Write &write);
  /// (reader ⊙ weight)ᵀ matrix, for a state at the chunk's start.
  mlir::Value readStart(mlir::Value reader, mlir::Value weight, mlir::Value matrix);
  /// What an unknown's erasers see of another's write.
  mlir::Value blockOf(const Write &write, const Write &source);
  llvm::SmallVector<Unknown> findUnknowns();

  // Momentum.cpp
  void prepareMomentum();
  mlir::Value pairOfMomentum(Moment moment, mlir::Value reader, const Write &write);
  mlir::Value weightOfStart(Moment moment);
  mlir::Value weightsOfWrites(Moment moment);
  mlir::Value flowIntoState(mlir::Value decayed);
  mlir::Value advanceMomentum();

  /// S and the momentum at the chunk's start.
  mlir::Value state, momentumState;
  /// n and N of Momentum.cpp, and what S has received of the first before each token.
  mlir::Value inflowOfStart, inflowOfWrites, carriedStart;
  llvm::DenseMap<std::pair<chunk::Span, mlir::Value>, mlir::Value> decays;
};

} // namespace recurc
