// Chooses the numbers of a chunked kernel's schedule, and assembles its roles.
#include "lowering/chunk/Rewrites.h"
#include "lowering/emit/Role.h"
#include "lowering/pipeline/Backends.h"
#include "lowering/rec/Rewrites.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::schedule {
namespace {

constexpr int kWarpgroupRows = 64, kWarpsInGroup = 4, kRegistersPerProcessor = 65536;
constexpr int kMostStages = 12, kBarrierBytes = 8;
/// What an epilogue adds to the cost of a warpgroup's rows, where it takes a kernel of its own.
constexpr double kEpilogueCost = 0.5;

/// What a kernel takes of shared memory, which is known only once its roles are emitted.
struct Footprint {
  Arena stage, common;
  bool hasEpilogue = false;

  [[nodiscard]] int bytes(const ChunkSchedule &schedule) const {
    int barriers =
        (hasEpilogue ? 3 : 2) * schedule.stages + std::lcm(schedule.stages, schedule.prepareWarps);
    return common.bytes() + schedule.stages * stage.bytes() + barriers * kBarrierBytes;
  }
};

/// Starts the roles and returns their bodies. The argument of each is its warp's number.
SmallVector<Block *> createRoles(Code &b, Value warp, ArrayRef<StringRef> names,
                                 ArrayRef<int32_t> warps, ArrayRef<int32_t> registers = {}) {
  auto op = tile::RolesOp::create(b, warp, b.getStrArrayAttr(names), b.getDenseI32ArrayAttr(warps),
                                  registers.empty() ? nullptr : b.getDenseI32ArrayAttr(registers),
                                  names.size());
  return llvm::map_to_vector(op.getRoles(), [&](Region &region) {
    return b.createBlock(&region, {}, b.getI32Type(), b.getLoc());
  });
}

SmallVector<int32_t> registerBudgets(const ChunkSchedule &schedule) {
  if (schedule.borrowedRegisters == 0)
    return {};
  int even = kRegistersPerProcessor / schedule.blocksPerProcessor / schedule.threads() / 8 * 8;
  return {even + schedule.borrowedRegisters,
          even - schedule.borrowedRegisters * schedule.scanWarps() / (schedule.prepareWarps + 1)};
}

/// Lays shared memory out as `footprint` says, and leaves in it what the kernel really took.
Kernel emitKernel(const ChunkProblem &problem, const ChunkSchedule &schedule, const Target &target,
                  Plan &plan, Footprint &footprint, bool isTrial) {
  KernelBuilder kernel(problem.func, plan.kernelName("chunked_" + std::to_string(schedule.rows)),
                       schedule.threads(), target);
  Code &b = kernel.b;

  Pipeline pipeline{kernel,
                    problem,
                    schedule,
                    Arena(footprint.stage.matrixBytes),
                    Arena(),
                    footprint.common.bytes(),
                    footprint.stage.bytes()};
  int barriers = pipeline.stageStart + schedule.stages * pipeline.stageBytes;
  auto ring = [&](StringRef name, int slots, int arrivals) {
    return tile::RingAttr::get(b.getContext(), name,
                               std::exchange(barriers, barriers + slots * kBarrierBytes), slots,
                               arrivals);
  };
  // A prepare warp skips chunks. With this many slots, it has seen each one's previous phase end.
  pipeline.loaded = ring("loaded", std::lcm(schedule.stages, schedule.prepareWarps), 1);
  pipeline.prepared = ring("prepared", schedule.stages, 1);
  pipeline.freed = pipeline.scanned = ring("scanned", schedule.stages, schedule.scanWarps());
  SmallVector<Attribute> rings{pipeline.loaded, pipeline.prepared, pipeline.scanned};
  if (problem.hasEpilogue())
    rings.push_back(pipeline.freed = ring("freed", schedule.stages, schedule.scanWarps()));
  tile::InitOp::create(b, b.getArrayAttr(rings));

  kernel.frame.kernel.sharedBytes = barriers;
  locateScanBlock(pipeline);

  SmallVector<Block *> groups =
      createRoles(b, {}, {"scan", "supply"}, {schedule.scanWarps(), schedule.prepareWarps + 1},
                  registerBudgets(schedule));
  SmallVector<Block *> suppliers =
      createRoles(b, groups[1]->getArgument(0), {"prepare", "load"}, {schedule.prepareWarps, 1});
  b.setInsertionPointToStart(groups[0]);
  emitScanRole(pipeline, groups[0]->getArgument(0));
  b.setInsertionPointToStart(suppliers[0]);
  emitPrepareRole(pipeline, suppliers[0]->getArgument(0));
  b.setInsertionPointToStart(suppliers[1]);
  emitLoadRole(pipeline);
  footprint = {pipeline.stage, pipeline.common, problem.hasEpilogue()};
  return isTrial ? kernel.discard() : kernel.finish(plan);
}

ChunkSchedule chooseChunkAndAtom(const ChunkProblem &problem, const Target &target,
                                 const CompileOptions &options) {
  bool isNarrow = !problem.operand.isF32();
  // Longer chunks share the scan's fixed costs among more tokens, but inverses and split pairs
  // grow faster than that saves.
  bool isLong = isNarrow && problem.isLight() && !problem.hasManyKeys() &&
                (!problem.stage.split || (target.instruction(tile::Atom::Warpgroup) &&
                                          problem.paddedKeys() <= kWarpgroupRows));
  return {.chunk = options.chunk != 0 ? options.chunk
                   : isLong           ? 32
                                      : 16,
          .atom = !isNarrow ? options.allowTf32 ? tile::Atom::Tf32 : tile::Atom::SplitTf32
                  : target.instruction(tile::Atom::Warpgroup) ? tile::Atom::Warpgroup
                                                              : tile::Atom::Warp,
          .usesTensorMaps = target.has(kTma)};
}

class VariantChooser {
public:
  VariantChooser(const ChunkProblem &problem, const ChunkSchedule &base, const Target &target)
      : problem(problem), target(target), base(base) {}

  std::optional<Obstacle> run(ArrayRef<FuncOp> later, Plan &plan) {
    int fewest = base.atom == tile::Atom::Warpgroup ? kWarpgroupRows : kRowsPerWarp;
    int most =
        problem.hasManyKeys() || problem.operand.isF32() ? kWarpgroupRows : 2 * kWarpgroupRows;
    int widest = std::clamp(static_cast<int>(llvm::PowerOf2Ceil(problem.rows)), fewest, most);
    bool isJoined = widest >= problem.rows && addJoinedVariant(later, widest, plan);
    // Narrower blocks repeat the preparation, but fill a GPU that has few heads to work on.
    for (int rows = isJoined ? widest / 2 : widest;
         rows >= fewest && (rows >= kWarpgroupRows || plan.steps.back().variants.empty());
         rows /= 2)
      if (addVariant(rows, plan) && isJoined) {
        Variant &made = plan.steps.back().variants.back();
        made.waveCost += kEpilogueCost * made.blocksPerProcessor * rows / kWarpgroupRows;
      }
    if (plan.steps.back().variants.empty())
      return problem.lacksMemory(base.chunk, leastBytes, target.sharedBytes);
    return std::nullopt;
  }

private:
  /// Takes as many stages as fit, and no more prepare warps than they can keep busy.
  static bool fit(ChunkSchedule &schedule, const Footprint &footprint, int bytes,
                  int fewestStages) {
    int warps = schedule.prepareWarps;
    for (schedule.stages = kMostStages; schedule.stages >= fewestStages; --schedule.stages) {
      schedule.prepareWarps = std::clamp(schedule.stages - 1, 1, warps);
      if (footprint.bytes(schedule) <= bytes)
        return true;
    }
    return false;
  }

  bool addJoinedVariant(ArrayRef<FuncOp> later, int rows, Plan &plan) {
    OwningOpRef<FuncOp> func = joinStages(problem.func, later);
    std::optional<Epilogue> epilogue = func ? Epilogue::find(*func, problem.row) : std::nullopt;
    if (!epilogue)
      return false;
    OpBuilder(problem.func).insert(*func);
    ChunkProblem joined = problem;
    joined.func = *func;
    joined.loop = cast<chunk::LoopOp>(findRecurrence(*func));
    joined.epilogue = *epilogue;
    return VariantChooser(joined, base, target).addVariant(rows, plan);
  }

  /// Returns whether it fits.
  bool addVariant(int rows, Plan &plan) {
    ChunkSchedule schedule = base;
    schedule.rows = rows;
    Footprint footprint;
    emitKernel(problem, schedule, target, plan, footprint, /*isTrial=*/true);
    leastBytes = footprint.bytes(schedule);

    // Twelve warps leave 168 registers a thread, and eight leave 255.
    bool isRoomy = !problem.hasManyKeys() && !problem.operand.isF32() && base.chunk <= 32;
    bool isCrowded = problem.isCrowded();
    int spareWarps =
        (isRoomy && (!isCrowded || rows > kWarpgroupRows) ? 12 : 8) - schedule.scanWarps() - 1;
    schedule.prepareWarps = kWarpsInGroup - 1;
    schedule.blocksPerProcessor = 2;
    bool isPaired = base.atom == tile::Atom::Warpgroup && rows == kWarpgroupRows && isRoomy &&
                    !isCrowded && problem.isLight();
    if (!isPaired || !fit(schedule, footprint, target.sharedBytesFor(2), kWarpsInGroup)) {
      schedule.prepareWarps = std::clamp(spareWarps, 1, 2 * kWarpsInGroup - 1);
      schedule.blocksPerProcessor = 1;
      if (!fit(schedule, footprint, target.sharedBytes, problem.hasEpilogue() ? 3 : 1))
        return false;
    }

    // Two scan warpgroups outrun three warps that prepare a decay for each key. Seven fit only with
    // fewer registers each, of which an inverse needs the most.
    ChunkSchedule doubled = schedule;
    doubled.prepareWarps = 2 * kWarpsInGroup - 1;
    doubled.borrowedRegisters = problem.hasInverse ? 8 : 16;
    if (base.atom == tile::Atom::Warpgroup && rows > kWarpgroupRows && isRoomy && !isCrowded &&
        problem.hasWideWork && schedule.stages >= doubled.prepareWarps &&
        footprint.bytes(doubled) <= target.sharedBytes)
      schedule = doubled;
    else if (schedule.blocksPerProcessor == 2)
      schedule.borrowedRegisters = 32;
    else if (isCrowded && base.atom == tile::Atom::Warpgroup && rows > kWarpgroupRows &&
             schedule.prepareWarps == kWarpsInGroup - 1)
      schedule.borrowedRegisters = 48;

    // A launch that starts early must find no room until a block of the last one has ended.
    schedule.isStaggered =
        target.has(kTma) && problem.hasEqualSequences() &&
        (schedule.blocksPerProcessor + 1) * footprint.bytes(schedule) > target.sharedBytes;

    Variant variant{.kernel =
                        emitKernel(problem, schedule, target, plan, footprint, /*isTrial=*/false),
                    .blocksPerProcessor = schedule.blocksPerProcessor,
                    .takesNextStep = problem.hasEpilogue()};
    // A wave's time grows with the rows on a multiprocessor, and with each block's preparation.
    // Split operands leave the scan waiting so often that part of a second block is hidden.
    double preparation = problem.stage.split && schedule.blocksPerProcessor == 2 ? 0.75 : 1;
    variant.waveCost =
        schedule.blocksPerProcessor * (preparation + static_cast<double>(rows) / kWarpgroupRows);
    variant.notes = describe(schedule, footprint);
    if (variant.takesNextStep)
      variant.notes.emplace_back("it also does the next step's work, which then has no launch");
    plan.steps.back().variants.push_back(variant);
    return true;
  }

  [[nodiscard]] std::vector<std::string> describe(const ChunkSchedule &schedule,
                                                  const Footprint &footprint) const {
    constexpr std::array kAtoms = {"mma.sync", "wgmma", "mma.sync in tf32",
                                   "mma.sync in three tf32 parts"};
    return {llvm::formatv("{0} scan warps carry {1} rows of the state, and multiply {2} by {3}",
                          schedule.scanWarps(), schedule.rows, problem.operand,
                          kAtoms[static_cast<size_t>(schedule.atom)]),
            llvm::formatv("{0} prepare warps take chunks in turn", schedule.prepareWarps),
            llvm::formatv("one load warp fills {0} stages of {1} KiB by {2}", schedule.stages,
                          footprint.stage.bytes() / 1024,
                          schedule.usesTensorMaps ? "TMA, where tensors are aligned" : "cp.async")};
  }

  const ChunkProblem &problem;
  const Target &target;

  ChunkSchedule base;
  int leastBytes = 0;
};

} // namespace
} // namespace recurc::schedule

std::optional<recurc::Obstacle> recurc::scheduleChunks(FuncOp func, ArrayRef<FuncOp> later,
                                                       const Target &target,
                                                       const CompileOptions &options, Plan &plan) {
  auto analyzed = schedule::ChunkProblem::analyze(func);
  if (auto *obstacle = std::get_if<Obstacle>(&analyzed))
    return *obstacle;
  auto &problem = std::get<schedule::ChunkProblem>(analyzed);
  if (!target.multiplies(problem.operand))
    problem.widenOperands();
  schedule::ChunkSchedule base = schedule::chooseChunkAndAtom(problem, target, options);
  plan.chunk = base.chunk;
  if (problem.operand.isF16())
    schedule::scaleOperandsForF16(problem);
  splitDecayedMatmuls(func, base.chunk);
  if (succeeded(normalize(func)))
    problem.loop = cast<chunk::LoopOp>(findRecurrence(func));
  std::optional<Obstacle> obstacle =
      target.vulkan ? scheduleChunkPair(problem, base, target, plan)
                    : schedule::VariantChooser(problem, base, target).run(later, plan);
  if (!obstacle)
    func.erase();
  return obstacle;
}
