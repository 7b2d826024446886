// The cost model of chunked kernels: how many rows a block takes, and how it spends its registers
// and its shared memory. Its numbers were tuned on an H100, on the cases of docs/performance.md.
#include "lowering/schedule/ChunkSchedule.h"

#include "lowering/schedule/ChunkBuffers.h"
#include "lowering/schedule/Variants.h"
#include "lowering/support/Forms.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::schedule {
namespace {

constexpr int kWarpgroupRows = kWarpsInWarpgroup * kRowsPerWarp;

//===--- Registers ---===//

/// An SM has 65,536 registers, so a block of twelve warps leaves each thread 168, and a block of
/// eight leaves it 255.
constexpr int kWarpsAt168Registers = 12, kWarpsAt255Registers = 8;
/// The load warp and the prepare warps together fill one warpgroup or two, since `setmaxnreg`
/// applies to whole warpgroups.
constexpr int kFewPrepareWarps = kWarpsInWarpgroup - 1,
              kManyPrepareWarps = 2 * kWarpsInWarpgroup - 1;
/// Past this many tokens, a chunk's tiles no longer fit in 168 registers.
constexpr int kLongestChunkAt168Registers = 32;

/// What each scan thread takes from the other roles, by the kind of block.
///
///   | Block                                          | Even share | Scan | Others |
///   |------------------------------------------------|------------|------|--------|
///   | two on an SM, each of 4 + 4 warps              | 128        | 160  | 96     |
///   | 8 + 8 warps                                    | 128        | 144  | 112    |
///   | 8 + 8 warps, whose prepare warps invert        | 128        | 136  | 120    |
///   | 8 + 4 warps, whose state comes in two parts    | 168        | 216  | 72     |
constexpr int kBorrowedWithTwoBlocks = 32, kBorrowedFromManyWarps = 16, kBorrowedBesideInverse = 8,
              kBorrowedForTwoParts = 48;

//===--- Shared memory ---===//

/// Enough for every prepare warp to have a chunk while a few more are being loaded.
constexpr int kMostSlots = 12;
/// With two blocks on an SM, each prepare warp and the scan need a slot at once.
constexpr int kFewestSlotsWithTwoBlocks = kFewPrepareWarps + 1;
/// An epilogue lags the scan by a chunk, so it holds a slot beside the scan's and the next one's.
constexpr int kFewestSlotsWithEpilogue = 3;

//===--- Time, where the scan of one warpgroup's rows takes 1 ---===//

/// Each block prepares every chunk, however few of the rows it has.
constexpr double kPreparationCost = 1;
/// Operands in two parts leave the scan waiting so often that a part of the second block on an SM
/// is hidden behind the first.
constexpr double kHiddenPreparationCost = 0.75;
/// What an epilogue adds for each warpgroup's rows, where it takes a kernel of its own.
constexpr double kSeparateEpilogueCost = 0.5;

//===--- Two kernels ---===//

/// Every Vulkan device has workgroups of four warps.
constexpr int kMostWarpsWithoutRoles = 4;

Obstacle lacksMemory(const ChunkProblem &problem, int needed, const Target &target) {
  return {
      problem.loop.getLoc(),
      llvm::formatv("a chunk of {0} tokens needs {1} bytes of shared memory, and a block has {2}",
                    problem.chunk, needed, target.sharedBytes)};
}

/// Chooses the schedule of one kernel with a ring, for a given number of rows.
class RingSchedule {
public:
  RingSchedule(const ChunkProblem &problem, int rows, const Target &target)
      : problem(problem), target(target), instruction(problem.instructionOn(target)),
        schedule{.rows = rows, .usesTma = target.has(kTma)}, buffers(problem, schedule),
        leastBytes(buffers.ringKernelBytes(schedule)) {}

  /// Empty if not even the smallest ring fits.
  std::optional<VariantFields> choose() {
    if (!fitTwoBlocks() && !fitOneBlock())
      return std::nullopt;
    if (tradesRegisters())
      tradeRegisters();
    // A staggered launch starts early, and fills its ring by TMA while the one before it ends. It
    // must find no room on an SM until a block of that one has left.
    schedule.isStaggered =
        target.has(kEarlyStart) && schedule.usesTma && problem.hasEqualSequences() &&
        (blocksPerSm + 1) * buffers.ringKernelBytes(schedule) > target.sharedBytes;
    return VariantFields{schedule.toAttribute(problem.func.getContext()), blocksPerSm, waveCost(),
                         problem.hasEpilogue(), describe()};
  }

  /// The shared memory of a kernel whose ring has one slot.
  [[nodiscard]] int leastSharedBytes() const { return leastBytes; }

private:
  [[nodiscard]] bool tradesRegisters() const {
    return instruction.warps == kWarpsInWarpgroup && target.has(kRegisterTrading);
  }
  [[nodiscard]] bool hasTwoWarpgroups() const { return schedule.rows > kWarpgroupRows; }
  /// Whether the state and a chunk's tiles are small enough for 168 registers.
  [[nodiscard]] bool hasSmallTiles() const {
    return !problem.hasManyKeys() && !problem.operand.isF32() &&
           problem.chunk <= kLongestChunkAt168Registers;
  }

  /// Takes as many slots as fit, and no more prepare warps than those can keep busy while the scan
  /// holds one.
  bool fitRing(int prepareWarps, int bytes, int fewestSlots) {
    for (schedule.slots = kMostSlots; schedule.slots >= fewestSlots; --schedule.slots) {
      schedule.prepareWarps = std::clamp(schedule.slots - 1, 1, prepareWarps);
      if (buffers.ringKernelBytes(schedule) <= bytes)
        return true;
    }
    return false;
  }

  /// Where a chunk takes little preparation, two small blocks on an SM hide each other's waits.
  bool fitTwoBlocks() {
    blocksPerSm = 2;
    return tradesRegisters() && !hasTwoWarpgroups() && hasSmallTiles() && !problem.isCrowded() &&
           problem.isLight() &&
           fitRing(kFewPrepareWarps, target.sharedBytesFor(blocksPerSm), kFewestSlotsWithTwoBlocks);
  }

  bool fitOneBlock() {
    blocksPerSm = 1;
    // A crowded scan needs 255 registers, unless it has two warpgroups: then it borrows.
    bool fitsIn168 = hasSmallTiles() && (!problem.isCrowded() || hasTwoWarpgroups());
    int warps = fitsIn168 ? kWarpsAt168Registers : kWarpsAt255Registers;
    int spare = warps - schedule.scanWarps() - 1; // beside the load warp
    return fitRing(std::clamp(spare, 1, kManyPrepareWarps), target.sharedBytes,
                   problem.hasEpilogue() ? kFewestSlotsWithEpilogue : 1);
  }

  void tradeRegisters() {
    // Two scan warpgroups outrun three warps that prepare a decay for each key.
    ChunkSchedule withMoreWarps = schedule;
    withMoreWarps.prepareWarps = kManyPrepareWarps;
    bool needsMoreWarps =
        hasTwoWarpgroups() && hasSmallTiles() && !problem.isCrowded() && problem.hasWideWork;
    if (needsMoreWarps && schedule.slots >= kManyPrepareWarps &&
        buffers.ringKernelBytes(withMoreWarps) <= target.sharedBytes) {
      schedule = withMoreWarps;
      schedule.borrowedRegisters =
          problem.hasInverse ? kBorrowedBesideInverse : kBorrowedFromManyWarps;
    } else if (blocksPerSm == 2) {
      schedule.borrowedRegisters = kBorrowedWithTwoBlocks;
    } else if (problem.isCrowded() && hasTwoWarpgroups() &&
               schedule.prepareWarps == kFewPrepareWarps) {
      schedule.borrowedRegisters = kBorrowedForTwoParts;
    }
  }

  /// A wave's time grows with the rows on an SM, and with each of its blocks' preparation.
  [[nodiscard]] double waveCost() const {
    bool hidesPreparation = problem.hasTwoParts && blocksPerSm == 2;
    double preparation = hidesPreparation ? kHiddenPreparationCost : kPreparationCost;
    return blocksPerSm * (preparation + static_cast<double>(schedule.rows) / kWarpgroupRows);
  }

  [[nodiscard]] SmallVector<std::string> describe() const {
    SmallVector<std::string> notes{
        llvm::formatv("{0} scan warps carry {1} rows of the state, and multiply {2} by {3}",
                      schedule.scanWarps(), schedule.rows, problem.operand, instruction.name),
        llvm::formatv("{0} prepare warps take chunks in turn", schedule.prepareWarps),
        llvm::formatv("one load warp fills {0} slots of {1} KiB by {2}", schedule.slots,
                      buffers.bytesOf(Area::Slot) / 1024,
                      schedule.usesTma ? "TMA, where tensors are aligned" : "cp.async")};
    if (problem.hasEpilogue())
      notes.emplace_back("it also does the next step's work, which then has no launch");
    return notes;
  }

  const ChunkProblem &problem;
  const Target &target;
  const MatrixInstruction &instruction;
  ChunkSchedule schedule;
  ChunkBuffers buffers;
  int leastBytes, blocksPerSm = 1;
};

/// Adds a variant that also does the next stage's work, if that is an epilogue and the kernel fits.
bool addVariantWithEpilogue(plan::StageOp stage, const ChunkProblem &problem, int rows,
                            const Target &target) {
  OwningOpRef<FuncOp> joined = joinNextStage(stage, problem.func);
  if (!joined)
    return false;
  ChunkProblem withEpilogue = ChunkProblem::of(*joined, Supply::Ring);
  if (!withEpilogue.findEpilogue())
    return false;
  std::optional<VariantFields> fields = RingSchedule(withEpilogue, rows, target).choose();
  if (fields)
    addVariant(stage, *joined, *fields);
  return fields.has_value();
}

/// The widest block comes first. Narrower ones repeat the preparation, but fill a GPU that has few
/// heads to work on.
std::optional<Obstacle> addRingVariants(plan::StageOp stage, FuncOp func, const Target &target) {
  ChunkProblem problem = ChunkProblem::of(func, Supply::Ring);
  int fewestRows = problem.instructionOn(target).rows();
  // A wide state, or one whose operands are f32, leaves registers for one scan warpgroup only.
  bool isLarge = problem.hasManyKeys() || problem.operand.isF32();
  int mostRows = isLarge ? kWarpgroupRows : 2 * kWarpgroupRows;
  int rows = std::clamp(static_cast<int>(llvm::PowerOf2Ceil(problem.rows)), fewestRows, mostRows);

  // An epilogue sums along the rows, so only a block that has them all can take it.
  bool hasEpilogue = rows >= problem.rows && addVariantWithEpilogue(stage, problem, rows, target);
  if (hasEpilogue)
    rows /= 2;
  bool hasVariant = hasEpilogue;
  int leastBytes = 0;
  // Less than a warpgroup's rows is worth a kernel only if nothing wider fits.
  for (; rows >= fewestRows && (rows >= kWarpgroupRows || !hasVariant); rows /= 2) {
    RingSchedule chooser(problem, rows, target);
    leastBytes = chooser.leastSharedBytes();
    std::optional<VariantFields> fields = chooser.choose();
    if (!fields)
      continue;
    if (hasEpilogue)
      fields->waveCost += kSeparateEpilogueCost * fields->blocksPerSm * rows / kWarpgroupRows;
    addVariant(stage, func, *fields);
    hasVariant = true;
  }
  return hasVariant ? std::nullopt : std::optional(lacksMemory(problem, leastBytes, target));
}

/// The schedule of two kernels, and the shared memory that the larger of them needs.
std::pair<ChunkSchedule, int> scheduleWithoutRoles(const ChunkProblem &problem, Supply supply,
                                                   const Target &target) {
  int fewestWarps = target.leastThreads / kWarpSize;
  ChunkSchedule schedule{.rows = std::clamp(static_cast<int>(llvm::PowerOf2Ceil(problem.rows)),
                                            fewestWarps * kRowsPerWarp,
                                            kMostWarpsWithoutRoles * kRowsPerWarp),
                         .supply = supply,
                         .prepareWarps = kMostWarpsWithoutRoles};
  ChunkBuffers buffers(problem, schedule);
  auto prepareBytes = [&] { return schedule.prepareWarps * buffers.bytesOf(Area::Warp); };
  while (schedule.prepareWarps > fewestWarps && prepareBytes() > target.sharedBytes)
    schedule.prepareWarps /= 2;
  return {schedule, std::max(buffers.scanKernelBytes(schedule), prepareBytes())};
}

/// Cooperative matrices come from shared memory, so 16-bit chunks are copied there. Chunks of f32
/// are too large for that, and the scan reads them from device memory.
std::optional<Obstacle> addVariantWithoutRoles(plan::StageOp stage, FuncOp func,
                                               const Target &target) {
  ChunkProblem problem = ChunkProblem::of(func, Supply::Copied);
  Supply supply = problem.operand.isF32() ? Supply::Direct : Supply::Copied;
  if (supply == Supply::Copied &&
      scheduleWithoutRoles(problem, supply, target).second > target.sharedBytes) {
    addRemark(stage, problem.loop.getLoc(),
              "multiplies in f32, since a chunk of 16-bit operands does not fit in shared memory");
    supply = Supply::Direct;
  }
  problem = ChunkProblem::of(func, supply);
  auto [schedule, bytes] = scheduleWithoutRoles(problem, supply, target);
  if (bytes > target.sharedBytes)
    return lacksMemory(problem, bytes, target);
  addVariant(
      stage, func,
      {.schedule = schedule.toAttribute(func.getContext()),
       .notes = {llvm::formatv("{0} warps carry {1} rows of the state, and multiply {2} by {3}",
                               schedule.scanWarps(), schedule.rows, problem.operand,
                               problem.instructionOn(target).name),
                 supply == Supply::Copied
                     ? "each chunk is copied to shared memory during the one before"
                     : "chunks are read from device memory"}});
  return std::nullopt;
}

} // namespace

ChunkSchedule ChunkSchedule::of(plan::ChunkedAttr x) {
  return {x.getRows(),  x.getSupply(),       x.getPrepares(),
          x.getSlots(), x.getPrepareWarps(), x.getBorrowedRegisters(),
          x.getTma(),   x.getStaggered()};
}

plan::ChunkedAttr ChunkSchedule::toAttribute(MLIRContext *context) const {
  return plan::ChunkedAttr::get(context, rows, supply, prepares, slots, prepareWarps,
                                borrowedRegisters, usesTma, isStaggered);
}

std::optional<Obstacle> addChunkedVariants(plan::StageOp stage, const Target &target) {
  FuncOp func = stage.getFunction();
  if (std::optional<Obstacle> obstacle = ChunkProblem::checkDecisions(func, target))
    return obstacle;
  return target.has(kWarpRoles) ? addRingVariants(stage, func, target)
                                : addVariantWithoutRoles(stage, func, target);
}

} // namespace recurc::schedule
