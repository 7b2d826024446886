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
// results instead of k and the readers.
#include "lowering/chunk/LinearStep.h"
#include "lowering/chunk/Passes.h"
#include "lowering/rec/Rewrites.h"
#include "lowering/support/Forms.h"

using namespace mlir;
using recurc::chunk::Span;
using recurc::chunk::Triangle;

namespace recurc {
namespace {

class Derivation : public LinearStep {
public:
  using LinearStep::LinearStep;

  std::optional<Obstacle> run() {
    loop = b.startLoop<chunk::LoopOp>(scan, scan.getNumResults());
    SmallVector<Value> yielded;
    if (analyze()) {
      solveFeedback();
      yielded.push_back(nextState());
      yielded.append(lowerOutputs());
    }
    if (obstacle) {
      loop.erase();
      return obstacle;
    }
    rec::YieldOp::create(b, yielded);
    scan.replaceAllUsesWith(loop);
    scan.erase();
    return std::nullopt;
  }

private:
  bool decaysRows() { return decay && axes.of(decay).has(row); }
  Value decayOver(Span span) {
    return decay ? b.make<chunk::DecayOp>(span, decay, nullptr) : Value();
  }

  /// What a read at this moment of token i sees of the write of token j.
  Value pair(Moment moment, Value reader, Value writer) {
    // Only a read after the writes sees the token's own. One before the decay also lacks f_i, but a
    // decay along the rows is applied by the matmul in `read`, which then leaves f_i out.
    Triangle triangle = Triangle::Strict;
    if (moment == Moment::Next)
      triangle = Triangle::Lower;
    else if (moment == Moment::Previous && !decaysRows())
      triangle = Triangle::Early;
    return b.make<chunk::PairOp>(triangle, reader, writer, axes.name(key),
                                 decaysRows() ? Value() : decay);
  }

  Value matmul(Value matrix, Value tokens) {
    return b.make<chunk::MatmulOp>(matrix, tokens, Value(), false);
  }

  /// Finds the updates of the writes that have an eraser. Each eraser reads all the writes, so
  /// these updates satisfy U_w + Σ_v L_wv U_v = R_w, where L_wv = pair(a_w, k_v), and the residual
  /// R_w is X_w less what a_w reads of S and of the writes without an eraser. This is block
  /// Gaussian elimination. Every L is strictly lower triangular, so I + L always has an inverse and
  /// no pivoting is needed.
  void solveFeedback() {
    SmallVector<Write *> unknown;
    SmallVector<Value> residuals, inverses;
    for (Write &write : writes) {
      if (!write.eraser)
        continue;
      unknown.push_back(&write);
      residuals.push_back(write.update);
      write.update = Value(); // so that `read` skips this write until it is solved
    }
    size_t count = unknown.size();
    SmallVector<SmallVector<Value>> blocks(count);
    for (auto [write, residual, blockRow] : llvm::zip(unknown, residuals, blocks)) {
      residual = b.sub(residual, read(write->eraser, write->eraserMoment));
      for (Write *source : unknown)
        blockRow.push_back(pair(write->eraserMoment, write->eraser, source->key));
    }
    for (size_t pivot = 0; pivot < count; ++pivot) {
      inverses.push_back(b.make<chunk::InverseOp>(blocks[pivot][pivot]));
      for (size_t i = pivot + 1; i < count; ++i) {
        Value weight = b.make<chunk::ComposeOp>(blocks[i][pivot], inverses[pivot]);
        residuals[i] = b.sub(residuals[i], matmul(weight, residuals[pivot]));
        for (size_t j = pivot + 1; j < count; ++j)
          blocks[i][j] = b.sub(blocks[i][j], b.make<chunk::ComposeOp>(weight, blocks[pivot][j]));
      }
    }
    // Back substitution.
    for (size_t i = count; i-- > 0;) {
      for (size_t j = i + 1; j < count; ++j)
        residuals[i] = b.sub(residuals[i], matmul(blocks[i][j], unknown[j]->update));
      unknown[i]->update = matmul(inverses[i], residuals[i]);
    }
  }

  /// (reader ⊙ prefix f) S + Σ_w pair(reader, k_w) U_w, over the writes whose updates are known.
  Value read(Value reader, Moment moment) override {
    Value sinceStart = decayOver(moment == Moment::Previous ? Span::Before : Span::Prefix);
    Value state = loop.getStates()[0];
    Value result = decaysRows() ? b.mul(sinceStart, b.contract(reader, state, key))
                                : b.contract(b.mul(reader, sinceStart), state, key);
    Value rowDecay = decaysRows() ? decay : Value();
    bool isEarly = decaysRows() && moment == Moment::Previous;
    for (const Write &write : writes) {
      if (!write.update)
        continue;
      Value weights = pair(moment, reader, write.key);
      result = b.add(result, b.make<chunk::MatmulOp>(weights, write.update, rowDecay, isEarly));
    }
    return result;
  }

  /// total f ⊙ S + Σ_w (k_w ⊙ suffix f)ᵀ U_w
  Value nextState() {
    Value next = b.mul(decayOver(Span::Total), loop.getStates()[0]);
    for (Write write : writes) {
      Value &decayed = decaysRows() ? write.update : write.key;
      decayed = b.mul(decayed, decayOver(Span::Suffix));
      next = b.add(next, b.contract(write.key, write.update, rec::kTime));
    }
    return next;
  }

  chunk::LoopOp loop;
};

std::optional<Obstacle> deriveChunks(rec::FuncOp func) {
  auto found = findSides(func);
  if (auto *obstacle = std::get_if<Obstacle>(&found))
    return *obstacle;
  std::optional<Obstacle> obstacle;
  for (Sides sides : std::get<0>(found)) {
    obstacle = Derivation(func, sides).run();
    if (!obstacle)
      break;
  }
  return obstacle;
}

LogicalResult visit(rec::FuncOp func) {
  auto stage = dyn_cast<plan::StageOp>(func->getParentOp());
  bool isWanted = stage ? stage.getChunked() : isa<ModuleOp>(func->getParentOp());
  if (!isWanted || !isa<rec::ScanOp>(rec::findRecurrence(func)))
    return success();
  if (std::optional<Obstacle> obstacle = deriveChunks(func))
    return blockForm(func, *obstacle);
  return normalize(func);
}

} // namespace

#define GEN_PASS_DEF_CHUNKDERIVE
#include "lowering/chunk/Passes.h.inc"

namespace {

struct ChunkDerive : impl::ChunkDeriveBase<ChunkDerive> {
  void runOnOperation() override {
    if (failed(forEachFunction(getOperation(), visit)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
