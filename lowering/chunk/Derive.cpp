// The chunked form of a linear step. Over a chunk, a read by r of the state at each token is
//     read(r) = (r ⊙ prefix f) S + Σ_w pair(r, k_w) U_w.
// An update u = x − Sᵀa is then U = (I + strict pair(a, k))⁻¹ (X − the rest of read(a)), and
//     S ← total f ⊙ S + Σ_w (k_w ⊙ suffix f)ᵀ U_w.
// A decay along the row axis goes with the updates instead of the keys.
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
  Value over(Span span) { return decay ? b.make<chunk::DecayOp>(span, decay, nullptr) : Value(); }

  Value pair(Moment moment, Value reader, Value writer) {
    Triangle triangle = moment == Moment::Next                        ? Triangle::Lower
                        : moment == Moment::Previous && !decaysRows() ? Triangle::Early
                                                                      : Triangle::Strict;
    return b.make<chunk::PairOp>(triangle, reader, writer, axes.name(key),
                                 decaysRows() ? Value() : decay);
  }

  Value times(Value matrix, Value tokens) {
    return b.make<chunk::MatmulOp>(matrix, tokens, Value(), false);
  }

  /// U_w + Σ_v L_wv U_v = X_w, by Gaussian elimination on the blocks, which are strictly lower.
  void solveFeedback() {
    SmallVector<Write *> unknown;
    SmallVector<Value> residuals, inverses;
    for (Write &write : writes)
      if (write.eraser)
        unknown.push_back(&write), residuals.push_back(std::exchange(write.update, Value()));
    size_t count = unknown.size();
    SmallVector<SmallVector<Value>> blocks(count);
    for (auto [write, residual, line] : llvm::zip(unknown, residuals, blocks)) {
      residual = b.sub(residual, read(write->eraser, write->erased));
      for (Write *source : unknown)
        line.push_back(pair(write->erased, write->eraser, source->key));
    }
    for (size_t pivot = 0; pivot < count; ++pivot) {
      inverses.push_back(b.make<chunk::InverseOp>(blocks[pivot][pivot]));
      for (size_t i = pivot + 1; i < count; ++i) {
        Value weight = b.make<chunk::ComposeOp>(blocks[i][pivot], inverses[pivot]);
        residuals[i] = b.sub(residuals[i], times(weight, residuals[pivot]));
        for (size_t j = pivot + 1; j < count; ++j)
          blocks[i][j] = b.sub(blocks[i][j], b.make<chunk::ComposeOp>(weight, blocks[pivot][j]));
      }
    }
    for (size_t i = count; i-- > 0;) {
      for (size_t j = i + 1; j < count; ++j)
        residuals[i] = b.sub(residuals[i], times(blocks[i][j], unknown[j]->update));
      unknown[i]->update = times(inverses[i], residuals[i]);
    }
  }

  /// Counts the writes whose updates are known.
  Value read(Value reader, Moment moment) override {
    Value kept = over(moment == Moment::Previous ? Span::Before : Span::Prefix),
          state = loop.getStates()[0];
    Value result = decaysRows() ? b.mul(kept, b.contract(reader, state, key))
                                : b.contract(b.mul(reader, kept), state, key);
    for (const Write &write : writes)
      if (write.update)
        result = b.add(result, b.make<chunk::MatmulOp>(pair(moment, reader, write.key),
                                                       write.update, decaysRows() ? decay : Value(),
                                                       decaysRows() && moment == Moment::Previous));
    return result;
  }

  Value nextState() {
    Value next = b.mul(over(Span::Total), loop.getStates()[0]);
    for (Write write : writes) {
      Value &decayed = decaysRows() ? write.update : write.key;
      decayed = b.mul(decayed, over(Span::Suffix));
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
  for (Sides sides : std::get<0>(found))
    if (obstacle = Derivation(func, sides).run(); !obstacle)
      break;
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
