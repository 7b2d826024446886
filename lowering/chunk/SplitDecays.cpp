// Tokens i > j first differ in some bit h. Their decay is then the product from the start of i's
// block of h tokens, times the product to the end of j's. So a matmul with a decay is a sum over h
// of plain matmuls, each of which takes the entries of one level.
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
      return b.make<chunk::MatmulOp>(b.make<chunk::LevelOp>(op.getMatrix(), bit), tokens, Value(),
                                     false);
    };
    auto pair = op.getMatrix().getDefiningOp<chunk::PairOp>();
    Value sum =
        pair && pair.getTriangle() != chunk::Triangle::Lower ? Value() : level(0, op.getTokens());
    for (int bit = 1; bit < chunkTokens; bit *= 2) {
      auto within = [&](chunk::Span span) {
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
  // Only a GPU's chunking names the rows.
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
