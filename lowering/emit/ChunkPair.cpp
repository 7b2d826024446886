// Chunks on a target without warp roles, as two kernels. The first prepares every chunk at once, a
// warp each, and leaves an image of its stage in the workspace. The second scans them.
#include "lowering/emit/Role.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::schedule {
namespace {

constexpr int kMostRows = 64, kMostPrepareWarps = 4;

class ChunkPair {
public:
  ChunkPair(const ChunkProblem &problem, const ChunkSchedule &schedule, const Target &target,
            Plan &plan)
      : problem(problem), schedule(schedule), target(target), plan(plan),
        images("~images" + std::to_string(plan.steps.size())) {}

  /// Leaves the plan as it was, and returns the shared memory needed, unless they fit.
  std::optional<int> run() {
    // Sizes are known only once the roles are emitted.
    scan("", /*isTrial=*/true);
    prepare("", 1, /*isTrial=*/true);
    int warps = kMostPrepareWarps;
    while (warps * kWarpSize > target.leastThreads && warps * own.bytes() > target.sharedBytes)
      warps /= 2;
    if (int needed = std::max(scanBytes(), warps * own.bytes()); needed > target.sharedBytes)
      return needed;

    std::string purpose = std::exchange(plan.steps.back().purpose, "the chunks of the next kernel");
    std::string first = plan.kernelName("prepare");
    auto step = static_cast<int>(plan.steps.size()) - 1;
    plan.steps.push_back({purpose});
    plan.steps.back().variants = {
        {.kernel = scan(plan.kernelName("chunked"), false),
         .notes = {
             llvm::formatv("{0} warps carry {1} rows of the state, and multiply {2} by {3}",
                           schedule.scanWarps(), schedule.rows, problem.operand,
                           problem.operand.isF32() ? "multiply-adds" : "cooperative matrices"),
             schedule.supply == Supply::Copied
                 ? "each chunk is copied to shared memory during the one before"
                 : "chunks are read from device memory"}}};
    plan.steps[step].variants = {
        {.kernel = prepare(first, warps, false),
         .notes = {llvm::formatv("each warp prepares one chunk, and writes {0} KiB",
                                 image.bytes() / 1024)}}};
    plan.temporaries.push_back({.name = images,
                                .axes = {"span", "head", "word"},
                                .shape = {{kSpanCount, schedule.chunk},
                                          {FuncOp(problem.func).getHeadAxis().str()},
                                          {"", image.bytes() / 4}},
                                .firstStep = step,
                                .lastStep = step + 1});
    return std::nullopt;
  }

private:
  [[nodiscard]] int scanBytes() const {
    return common.bytes() +
           (schedule.supply == Supply::Copied
                ? static_cast<int>(llvm::alignTo(image.bytes(), schedule.copyBytes()))
                : 0);
  }

  /// Points the pipeline at the images of one head of its sequence.
  void locateImages(Pipeline &pipeline) {
    KernelBuilder &kernel = pipeline.kernel;
    Code &b = kernel.b;
    Value heads = b.widen(kernel.frame.headCount());
    Value first =
        b.mul(b.widen(kernel.frame.firstSpan(kernel.sequence.index, schedule.chunk)), heads);
    pipeline.images =
        b.element(kernel.frame.argument({Argument::Kind::Pointer, images}), b.getI8Type(),
                  b.mul(b.add(first, b.widen(pipeline.origins[kHead])), image.bytes()));
    pipeline.chunks = pipeline.allChunks = b.ceilDiv(kernel.sequence.length, schedule.chunk);
  }

  Kernel scan(const std::string &name, bool isTrial) {
    KernelBuilder kernel(problem.func, name, schedule.scanWarps() * kWarpSize, target);
    Pipeline pipeline{
        kernel,         problem,      schedule, Arena(image.matrixBytes), Arena(common.matrixBytes),
        common.bytes(), image.bytes()};
    locateScanBlock(pipeline);
    locateImages(pipeline);
    emitScanRole(pipeline, kernel.b.div(kernel.threadIndex(), kWarpSize));
    image = pipeline.stage, common = pipeline.common;
    operands = pipeline.operands, vectors = pipeline.vectors;
    matrixScales = pipeline.matrixScales;
    kernel.frame.kernel.sharedBytes = scanBytes();
    return isTrial ? kernel.discard() : kernel.finish(plan);
  }

  Kernel prepare(const std::string &name, int warps, bool isTrial) {
    KernelBuilder kernel(problem.func, name, warps * kWarpSize, target);
    Code &b = kernel.b;
    Frame &frame = kernel.frame;
    Pipeline pipeline{kernel, problem, schedule, Arena(), Arena(own.matrixBytes), 0, image.bytes()};
    pipeline.operands = operands, pipeline.vectors = vectors;
    pipeline.matrixScales = matrixScales;
    frame.kernel.grid = {{frame.func.getHeadAxis().str(), warps}, {kSpanCount, schedule.chunk}};
    frame.kernel.sharedBytes = int64_t{warps} * own.bytes();
    // Every warp must reach each barrier, so one that has no head repeats the last.
    Value warp = b.div(kernel.threadIndex(), kWarpSize), heads = frame.headCount();
    Value head = b.add(b.mul(kernel.takeBlockIndex(b.ceilDiv(heads, warps)), warps), warp);
    pipeline.origins[kHead] = b.min(head, b.sub(heads, 1));
    kernel.sequence = frame.sequenceOfSpan(kernel.lastBlockIndex(), schedule.chunk);
    Value chunk =
        b.sub(kernel.lastBlockIndex(), frame.firstSpan(kernel.sequence.index, schedule.chunk));
    locateImages(pipeline);
    pipeline.commonOffset = b.mul(warp, own.bytes());
    b.when(b.inRange(chunk, pipeline.chunks), [&] { emitPreparation(pipeline, chunk); });
    own = pipeline.common;
    return isTrial ? kernel.discard() : kernel.finish(plan);
  }

  const ChunkProblem &problem;
  ChunkSchedule schedule;
  const Target &target;
  Plan &plan;
  std::string images;
  /// A chunk's image, the rest of the scan's shared memory, and that of a warp that prepares.
  Arena image, common, own;
  decltype(Pipeline::operands) operands;
  decltype(Pipeline::vectors) vectors;
  decltype(Pipeline::matrixScales) matrixScales;
};

} // namespace

std::optional<Obstacle> scheduleChunkPair(ChunkProblem problem, ChunkSchedule schedule,
                                          const Target &target, Plan &plan) {
  int fewest = target.leastThreads / kWarpSize * kRowsPerWarp;
  schedule.rows = std::clamp(static_cast<int>(llvm::PowerOf2Ceil(problem.rows)), fewest, kMostRows);
  schedule.supply = Supply::Copied;
  // Cooperative matrices come from shared memory, which f32 chunks are too large for.
  if (!problem.operand.isF32() && !ChunkPair(problem, schedule, target, plan).run())
    return std::nullopt;
  if (!problem.operand.isF32())
    plan.remarks.push_back(located(problem.loop.getLoc(), problem.func.getName().str(),
                                   "remark: multiplies in f32, since a chunk of 16-bit operands "
                                   "does not fit in shared memory"));
  problem.widenOperands();
  schedule.supply = Supply::Direct;
  schedule.atom = tile::Atom::SplitTf32;
  std::optional<int> needed = ChunkPair(problem, schedule, target, plan).run();
  return needed ? std::optional(problem.lacksMemory(schedule.chunk, *needed, target.sharedBytes))
                : std::nullopt;
}

} // namespace recurc::schedule
