// Writes a matmul with a decay,
//
//     y[i, v] = Σ_{j ≤ i} M[i, j] u[j, v] f[j + 1, v] ⋯ f[i, v],
//
// as plain matmuls. The decay depends on i, j and v, so it fits in neither operand. It equals
// prefix[i] / prefix[j], which would fit, but a prefix may underflow or be zero.
//
// Instead, take a boundary between j and i. The decay is the product from j up to the boundary,
// which can scale u[j], times the product from the boundary to i, which can scale the result. If h
// is the highest bit in which i and j differ, then they lie in neighbouring aligned blocks of h
// tokens, and the boundary between those blocks serves all such pairs. `chunk.level` masks M to the
// entries of one h, so
//
//     y = level_0(M) u + Σ_{h = 1, 2, 4, …} prefix_h f ⊙ (level_h(M) (suffix_h f ⊙ u)),
//
// where level_0 is the diagonal, and prefix_h and suffix_h stay within a block of h tokens. For
// four tokens:
//
//     level of M[i, j]          h = 1                       h = 2
//       0                       prefix = (f0, f1, f2, f3)   prefix = (f0, f0 f1, f2, f2 f3)
//       1 0                     suffix = (1, 1, 1, 1)       suffix = (f1, 1, f3, 1)
//       2 2 0
//       2 2 1 0                 y3 = M33 u3 + f3 (M32 u2) + f2 f3 (M30 f1 u0 + M31 u1)
//
// With M = 1, u = (8, 4, 2, 1) and f = 1/2, that is y3 = 1 + 1 + 2 = 4.
#include "lowering/chunk/Passes.h"
#include "lowering/rec/Rewrites.h"
#include "lowering/support/Algebra.h"
#include "lowering/support/Forms.h"

using namespace mlir;

namespace recurc {
namespace {

void splitDecayedMatmuls(rec::FuncOp func, int chunkTokens) {
  rec::AxisAnalysis axes(func);
  for (auto op : cast<chunk::LoopOp>(rec::findRecurrence(func)).getOps<chunk::MatmulOp>()) {
    if (!op.getFactor())
      continue;
    Algebra b(op, axes);
    auto level = [&](int bit, Value tokens) {
      return b.matmul(b.make<chunk::LevelOp>(op.getMatrix(), bit), tokens);
    };
    auto pair = op.getMatrix().getDefiningOp<chunk::PairOp>();
    bool hasZeroDiagonal = pair && pair.getTriangle() != chunk::Triangle::Lower;
    Value sum = hasZeroDiagonal ? Value() : level(0, op.getTokens());
    for (int bit = 1; bit < chunkTokens; bit *= 2) {
      auto within = [&](chunk::Span span) {
        // In a block of one token, nothing comes before or after it, so the product is 1.
        bool isEmpty = bit == 1 && span != chunk::Span::Prefix;
        return isEmpty ? Value()
                       : b.make<chunk::DecayOp>(span, op.getFactor(), b.getI32IntegerAttr(bit));
      };
      Value product = level(bit, b.mul(op.getTokens(), within(chunk::Span::Suffix)));
      sum = b.add(
          sum, b.mul(within(op.getEarly() ? chunk::Span::Before : chunk::Span::Prefix), product));
    }
    op.replaceAllUsesWith(sum);
  }
}

LogicalResult visit(rec::FuncOp func) {
  // The CPU applies the decay directly. Its chunking is the one that has no `rows`.
  plan::ChunkingAttr chunking = plan::chunkingOf(func);
  if (!chunking || !chunking.getRows() || !isa<chunk::LoopOp>(rec::findRecurrence(func)))
    return success();
  splitDecayedMatmuls(func, chunking.getTokens());
  return normalize(func);
}

} // namespace

#define GEN_PASS_DEF_CHUNKSPLITDECAYS
#include "lowering/chunk/Passes.h.inc"

namespace {

struct ChunkSplitDecays : impl::ChunkSplitDecaysBase<ChunkSplitDecays> {
  void runOnOperation() override {
    if (failed(forEachFunction(getOperation(), visit)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
