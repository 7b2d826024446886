// Every pass of the compiler, in order. Each folder's Passes.td describes its own, and
// docs/architecture.md follows an example through them.
#include "lowering/pipeline/Pipeline.h"

#include "lowering/backward/Passes.h"
#include "lowering/chunk/Passes.h"
#include "lowering/emit/Passes.h"
#include "lowering/emit/cpu/Passes.h"
#include "lowering/pipeline/Passes.h"
#include "lowering/plan/Passes.h"
#include "lowering/rec/Passes.h"
#include "lowering/schedule/Passes.h"
#include "lowering/split/Passes.h"
#include "lowering/target/gpu/Passes.h"
#include "lowering/tile/Passes.h"

using namespace mlir;

namespace recurc {
namespace {

/// From a spec to the stages of each form that it might take.
void addStagePasses(OpPassManager &passes) {
  passes.addPass(createRecSpecialize());
  passes.addPass(createRecNormalize());
  passes.addPass(createPlanCreate());
  passes.addPass(createPlanSplitTime());
  passes.addPass(createRecFindGathers());
  passes.addPass(createPlanSplitStates());
  passes.addPass(createPlanSplitTokens());
  passes.addPass(createPlanListForms());

  passes.addPass(createChunkSerialize());
  passes.addPass(createRecConvToScan());
  passes.addPass(createRecUnrollRanks());
  passes.addPass(createRecSplitExponents());
  passes.addPass(createPlanChooseStrips());
  passes.addPass(createPlanPartition());
  passes.addPass(createPlanDifferentiate());
  passes.addPass(createPlanKeepF16Precision());
  passes.addPass(createPlanRepeatSelects());

  passes.addPass(createChunkDerive());
  passes.addPass(createPlanAssignPrecision());
  passes.addPass(createChunkHoistScales());
  passes.addPass(createPlanCheckMaps());
}

/// From those stages to one form, whose stages each have their variants.
void addSchedulePasses(OpPassManager &passes) {
  passes.addPass(createPlanChooseChunk());
  passes.addPass(createChunkFoldScales());
  passes.addPass(createChunkScaleF16());
  passes.addPass(createChunkSplitDecays());
  passes.addPass(createPlanChooseSchedule());
  passes.addPass(createPlanChooseForm());
  passes.addPass(createPlanAddCarefulMaps());
  passes.addPass(createPlanSeparatePreparation());
  passes.addPass(createPlanListWork());
  passes.addPass(createPlanFindResiduals());
}

/// From tiles to a kernel that says who holds each value, where each buffer lies, and who waits for
/// whom. Each pass leaves alone what a kernel already says. Barriers come after allocation, because
/// buffers that share memory need them too.
void addTilePasses(OpPassManager &passes) {
  passes.addPass(createTileMergeRoles());
  passes.addPass(createTileAssignRoles());
  passes.addPass(createTileAssignLayouts());
  passes.addPass(createTileLowerConversions());
  passes.addPass(createTileOrderProducts());
  passes.addPass(createTileFormRings());
  passes.addPass(createTileAllocate());
  passes.addPass(createTileInsertBarriers());
  passes.addPass(createTileSplitRoles());
}

} // namespace

void buildPipeline(OpPassManager &passes, std::optional<Level> from, Level to, bool isCpu) {
  auto passesThrough = [&](Level level) { return (!from || *from < level) && level <= to; };
  if (!from)
    addStagePasses(passes);
  if (passesThrough(Level::Plan))
    addSchedulePasses(passes);
  else if (!from) // The levels above a plan show the best form, whatever fits on the target.
    passes.addPass(createPlanChooseForm());

  if (passesThrough(Level::Tile))
    passes.addPass(isCpu ? createCpuFromStages() : createTileFromStages());
  // A source at the tile level may have been written by hand.
  if (!isCpu && (passesThrough(Level::Tile) || from == Level::Tile))
    addTilePasses(passes);
  if (passesThrough(Level::Gpu) && !isCpu)
    passes.addPass(createTileDistribute());
  if (to == Level::Code) {
    passes.addPass(createCheckCodeSize());
    if (!isCpu)
      passes.addPass(createGpuExpandMath());
    passes.addPass(createPlanExport());
  }
}

Error::Kind kindOfFailure(StringRef pass) {
  // The spec was valid until it met the caller's sizes.
  if (pass == "rec-specialize")
    return Error::Kind::InvalidArgument;
  if (pass == "rec-normalize")
    return Error::Kind::InvalidSpec;
  // These take whatever the earlier passes have made.
  if (pass.starts_with("tile-") || pass.starts_with("gpu-"))
    return Error::Kind::Internal;
  return Error::Kind::Unsupported;
}

void registerPasses() {
  registerBackwardPasses();
  registerChunkPasses();
  registerCpuPasses();
  registerEmitPasses();
  registerGpuPasses();
  registerPipelinePasses();
  registerPlanPasses();
  registerRecPasses();
  registerSchedulePasses();
  registerSplitPasses();
  registerTilePasses();
}

} // namespace recurc
