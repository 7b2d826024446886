#include "lowering/schedule/ChunkProblem.h"
#include "lowering/schedule/Passes.h"
#include "lowering/support/Forms.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {

#define GEN_PASS_DEF_PLANCHOOSECHUNK
#include "lowering/schedule/Passes.h.inc"

namespace {

using schedule::kLongChunk;
using schedule::kShortChunk;

/// With more keys, a state's two parts leave no registers for the tiles of a long chunk.
constexpr int kMostKeysForLongTwoParts = 64;

/// Whether a loop that is not light can still prepare long chunks as fast as it scans them. That
/// takes one pair, without a decay for each key, and six or more prepare warps. Those leave the
/// scan enough registers if it is one warpgroup with nothing to invert, or if it has no outputs.
bool preparesLongChunks(const schedule::ChunkProblem &problem, const Target &target) {
  if (!problem.instructionOn(target).isAsynchronous || problem.hasTwoParts || problem.pairs > 1 ||
      problem.decaysKeys || problem.decaysRows)
    return false;
  if (problem.hasInverse)
    return problem.operand.isBF16() && !problem.hasWideWork && !problem.hasTokenOutputs() &&
           !problem.work.rows;
  return problem.rows <= kWarpsInWarpgroup * kRowsPerWarp;
}

/// A longer chunk shares the scan's fixed costs among more tokens. But an inverse, and the pairs of
/// a decay for each key, grow faster than that saves.
int chooseTokens(const schedule::ChunkProblem &problem, const Target &target) {
  if (problem.operand.isF32() || problem.hasManyKeys())
    return kShortChunk;
  if (!problem.isLight())
    return preparesLongChunks(problem, target) ? kLongChunk : kShortChunk;
  if (!problem.hasTwoParts)
    return kLongChunk;
  // An asynchronous product reads its right operand from shared memory, and needs no registers for
  // it.
  bool hasRoom = problem.instructionOn(target).isAsynchronous &&
                 problem.paddedKeys() <= kMostKeysForLongTwoParts;
  return hasRoom ? kLongChunk : kShortChunk;
}

LogicalResult chooseChunk(FuncOp func) {
  if (!isa<chunk::LoopOp>(findRecurrence(func)))
    return success();
  MLIRContext *context = func.getContext();
  int requested = plan::optionsOf(func).getChunk();
  if (plan::isChunkMap(func)) {
    plan::Work work = plan::Work::of(func);
    func->setAttr(plan::kChunkingAttribute, plan::ChunkingAttr::get(context, work.span, nullptr));
    return success();
  }
  if (isForCpu(func)) {
    int tokens = requested != 0 ? requested : kShortChunk;
    func->setAttr(plan::kChunkingAttribute, plan::ChunkingAttr::get(context, tokens, nullptr));
    return success();
  }

  FailureOr<Target> target = Target::of(func);
  if (failed(target))
    return failure();
  plan::PrecisionAttr precision = plan::precisionOf(func);
  if (!precision || !target->multiplies(precision.getOperand()))
    return emitError(func.getLoc(), "this chunk loop has no precision that the target multiplies");
  auto analyzed = schedule::ChunkProblem::analyze(func);
  if (auto *obstacle = std::get_if<Obstacle>(&analyzed))
    return blockForm(func, *obstacle);
  const auto &problem = std::get<schedule::ChunkProblem>(analyzed);
  int tokens = requested != 0 ? requested : chooseTokens(problem, *target);
  StringAttr rows = StringAttr::get(context, AxisAnalysis(func).name(problem.row));
  func->setAttr(plan::kChunkingAttribute, plan::ChunkingAttr::get(context, tokens, rows));
  return success();
}

struct PlanChooseChunk : impl::PlanChooseChunkBase<PlanChooseChunk> {
  void runOnOperation() override {
    if (failed(forEachFunction(getOperation(), chooseChunk)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
