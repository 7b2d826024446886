// Replaces the scan of a chunked stage by its chunk form, which ChunkForm.h derives.
#include "lowering/chunk/ChunkForm.h"
#include "lowering/chunk/Passes.h"
#include "lowering/rec/Rewrites.h"
#include "lowering/support/Forms.h"

using namespace mlir;

namespace recurc {
namespace {

class Derivation : public ChunkForm {
public:
  using ChunkForm::ChunkForm;

  std::optional<Obstacle> run() {
    auto loop = b.startLoop<chunk::LoopOp>(scan, scan.getNumResults());
    SmallVector<Value> yielded;
    findsSeenWrites = true;
    if (analyze()) {
      yielded = advance(loop.getStates());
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
  // The chunk form takes a chunk's tokens in the scan's own order.
  if (plan::Work work = plan::Work::of(func); work.reverse) {
    work.mirrored = true;
    work.applyTo(func);
  }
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
