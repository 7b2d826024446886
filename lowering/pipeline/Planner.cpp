#include "lowering/pipeline/Planner.h"

#include "lowering/backward/Backward.h"
#include "lowering/chunk/Rewrites.h"
#include "lowering/pipeline/Backends.h"
#include "lowering/plan/Feeders.h"
#include "lowering/plan/Stateless.h"
#include "lowering/rec/Rewrites.h"

using namespace mlir;

namespace recurc {
namespace {

/// Whether `rec.conv_adjoint` can take this convolution's gradients. Otherwise it is differentiated
/// as a scan.
bool streamsBackwards(rec::ConvOp conv) {
  rec::AxisAnalysis axes(cast<rec::FuncOp>(conv->getParentOp()));
  return axes.size(axes.axis(conv.getTapAxis())) > 1 &&
         llvm::all_of(conv.getFinalState().getUsers(), llvm::IsaPred<rec::OutputOp>);
}

} // namespace

Planner::Planner(rec::FuncOp func, const Signature &signature, const CompileOptions &options,
                 Plan &plan)
    : func(func), signature(signature), options(options), plan(plan),
      firstTemporary(plan.temporaries.size()) {}

LogicalResult Planner::chunk(rec::FuncOp stage) {
  if (isa<rec::ScanOp>(rec::findRecurrence(stage)))
    if (obstacle = deriveChunks(stage); obstacle || failed(normalize(stage)))
      return failure();
  hoistScales(stage);
  return normalize(stage);
}

LogicalResult Planner::differentiate(bool isChunked) {
  bool isConvolution = isa<rec::ConvOp>(rec::findRecurrence(func));
  if (!isChunked && !isConvolution)
    takeStrips(func, signature.strip);
  Backward backward(func, signature, options, plan);
  backward.graph.rowsInPart = options.target == "cpu" ? 0 : kRowsPerWarp;
  if (failed(isConvolution                    ? backward.convolve()
             : isChunked && isStateless(func) ? backward.spread()
             : isChunked                      ? backward.transpose()
                                              : backward.replay())) {
    obstacle = backward.obstacle;
    return failure();
  }
  stages = backward.graph.cut();
  return chunkStages();
}

LogicalResult Planner::makeStages(bool isChunked) {
  Operation *recurrence = rec::findRecurrence(func);
  auto conv = dyn_cast<rec::ConvOp>(recurrence);
  bool streams = conv && (!options.backward || streamsBackwards(conv));
  plan.form = isChunked ? "chunked" : streams ? "streaming" : "serial";
  if (isa<chunk::LoopOp>(recurrence) && (!isChunked || options.backward))
    serializeChunks(func);
  else if (conv && !streams)
    convolutionToScan(func);
  if (failed(normalize(func)))
    return failure();
  if (isChunked && isStateless(func)) {
    plan.form = "streaming";
    if (options.backward)
      return differentiate(true);
    stages = spreadTokens(func, options.doublePrecision, plan);
    return chunkStages();
  }
  if (isChunked)
    if (unrollRanks(func); failed(normalize(func)))
      return failure();
  if (options.backward)
    return differentiate(isChunked);
  stages = isChunked ? separateFeeders(func, options, plan)
                     : SmallVector<StageFunction>{{func, "the outputs"}};
  if (!isChunked)
    return success();
  return stages.empty() ? chunk(stages.emplace_back(func, "the outputs").func) : chunkStages();
}

LogicalResult Planner::chunkStages() {
  return success(llvm::all_of(stages, [&](StageFunction &stage) {
    return succeeded(normalize(stage.func)) && (!stage.isChunked || succeeded(chunk(stage.func)));
  }));
}

LogicalResult Planner::lower(const Target *target) {
  // A stage may take two steps, and lifetimes count steps.
  size_t betweenStages = plan.temporaries.size();
  SmallVector<int> firstSteps;
  auto funcs = llvm::map_to_vector(stages, [](const StageFunction &x) { return x.func; });
  for (auto [stage, purpose, isChunked] : stages) {
    firstSteps.push_back(static_cast<int>(plan.steps.size()));
    Operation *recurrence = rec::findRecurrence(stage);
    if (isa<rec::ScanOp>(recurrence) && !stage.getStage())
      takeStrips(stage, signature.strip);
    plan.steps.push_back({purpose});
    LogicalResult result = success();
    if (target == nullptr)
      result = lowerToCpu(stage, options, plan);
    else if (isa<chunk::LoopOp>(recurrence))
      obstacle = scheduleChunks(stage, ArrayRef(funcs).drop_front(firstSteps.size()), *target,
                                options, plan);
    else if (isa<rec::ScanOp>(recurrence))
      result = scheduleSerial(stage, *target, plan);
    else if (isa<rec::ConvOp>(recurrence))
      result = scheduleStream(stage, *target, plan);
    else
      scheduleTotal(stage, *target, plan);
    if (obstacle || failed(result))
      return failure();
  }
  firstSteps.push_back(static_cast<int>(plan.steps.size()));
  for (Temporary &temporary :
       MutableArrayRef(plan.temporaries).take_front(betweenStages).drop_front(firstTemporary))
    if (temporary.firstStep <= temporary.lastStep)
      temporary.firstStep = firstSteps[temporary.firstStep],
      temporary.lastStep = firstSteps[temporary.lastStep + 1] - 1;
  return success();
}

} // namespace recurc
