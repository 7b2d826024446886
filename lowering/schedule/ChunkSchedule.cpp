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

/// The warps beside the scan and the load warp, and the registers that each scan thread takes from
/// all of those.
struct Division {
  int prepareWarps;
  bool hasStoreWarp;
  int borrowedRegisters;
};

/// On a target with `wgmma`. The table gives the warps of the scan and of the other roles, and the
/// registers of a thread in each.
///
///   | Division          | Warps        | Registers | For                                         |
///   |-------------------|--------------|-----------|---------------------------------------------|
///   | kHalfOfSm         | 4 + 4, twice | 160, 96   | two blocks on an SM                         |
///   | kLight            | 8 + 8        | 160, 96   | chunks that take little preparation         |
///   | kInverting        | 8 + 8        | 144, 112  | an inverse                                  |
///   | kWide             | 8 + 8        | 152, 104  | elementwise work on [T, key] tiles          |
///   | kWideInverting    | 8 + 8        | 144, 112  | an inverse with such work, or of 32 tokens  |
///   | kTwoParts         | 8 + 4        | 216, 72   | a state that is multiplied in two parts     |
///   | kStoring          | 4 + 8        | 168, 168  | 64 rows whose outputs a store warp can take |
///   | kPreparingMost    | 4 + 12       | 152, 120  | 64 rows with a decay for each key           |
///   | kCluster          | 4 + 6        | 168, 168  | 64 rows that share their preparation        |
///   | kClusterInverting | 4 + 8        | 184, 160  | the same, with inverses of 32 tokens        |
///   | kClusterOfPairs   | 4 + 4        | 255, 255  | the same, with three or more inverses       |
///
/// Work on [T, key] tiles leaves the scan waiting for its prepare warps. So a block of 128 rows
/// gives up none of those for a store warp, and one of 64 rows has eight, two for each scheduler.
/// In a cluster it has one for each, since a second would only make the first hold its slot longer.
constexpr Division kHalfOfSm{3, false, 32}, kLight{6, true, 32}, kInverting{6, true, 16},
    kWide{7, false, 24}, kWideInverting{7, false, 16}, kTwoParts{3, false, 48},
    kStoring{6, true, 0}, kPreparingMost{8, true, 24}, kCluster{4, true, 0},
    kClusterInverting{4, true, 16}, kClusterOfPairs{3, false, 0};

//===--- Shared memory ---===//

/// Enough for every prepare warp to have a chunk while as many are being loaded. With a power of
/// two, each role finds its slot without a multiplication.
constexpr int kMostSlots = 16;
/// With two heads on an SM, each prepare warp and the scan need a slot at once.
constexpr int kFewestSlotsWithTwoHeads = kFewPrepareWarps + 1;
/// Both blocks of a cluster need a slot for each chunk that either prepares, loads or scans. More
/// than twelve would only need more mbarriers.
constexpr int kFewestSlotsInCluster = 6, kMostSlotsInCluster = 12;
/// An epilogue lags the scan by a chunk, so it holds a slot beside the scan's and the next one's.
constexpr int kFewestSlotsWithEpilogue = 3;

//===--- Time, where the scan of one warpgroup's rows takes 1 ---===//

/// Each block prepares every chunk, however few of the rows it has.
constexpr double kPreparationCost = 1;
/// Operands in two parts leave the scan waiting so often that a part of the second block on an SM
/// is hidden behind the first.
constexpr double kHiddenPreparationCost = 0.75;
/// What each head saves by sharing its keys' loads with another.
constexpr double kSharedLoadsSaving = 0.3;
/// What each block of a cluster saves by preparing only half of the chunks.
constexpr double kClusterSaving = 0.2;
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

/// A `wgmma` with 16 columns keeps the tensor cores busy for 8 cycles, but takes 12 to issue. So
/// two reads of a state cost a third less as one product with 32 columns.
bool gainsFromStacking(const ChunkProblem &problem, const Target &target) {
  return problem.instructionOn(target).isAsynchronous && problem.chunk == kShortChunk &&
         problem.findTwoReads();
}

/// Blocks of one warpgroup's rows spend more instructions on a chunk's preparation than on its
/// scan, unless it is light. Two blocks of one head can share that.
bool suitsCluster(const ChunkProblem &problem, int rows, const Target &target) {
  return target.has(kClusters) && problem.instructionOn(target).isAsynchronous &&
         rows == kWarpgroupRows && llvm::divideCeil(problem.rows, rows) % 2 == 0 &&
         !problem.isLight() && !problem.hasManyKeys() && !problem.hasTwoParts &&
         !problem.hasEpilogue();
}

/// A delta rule's lone warpgroup waits for three products in a row, however long its chunk is. In a
/// cluster, the prepare warps keep up with long chunks, which halve the count of those waits.
bool suitsLongChunksInCluster(const ChunkProblem &problem, int rows, const Target &target) {
  return suitsCluster(problem, rows, target) && plan::optionsOf(problem.func).getChunk() == 0 &&
         problem.onlyRoundsOperands() && problem.hasInverse && problem.pairs <= 2 &&
         !problem.hasWideWork && !problem.decaysRows;
}

/// Chooses the schedule of one kernel with a ring, for a given number of rows.
class RingSchedule {
public:
  RingSchedule(const ChunkProblem &problem, int rows, int heads, const Target &target)
      : problem(problem), target(target), instruction(problem.instructionOn(target)),
        schedule{.rows = rows,
                 .heads = heads,
                 .prepareWarps = heads,
                 .usesTma = target.has(kTma),
                 .isStacked = heads == 1 && gainsFromStacking(problem, target),
                 .keyParts = problem.keyParts()},
        buffers(problem, schedule), leastBytes(buffers.ringKernelBytes(schedule)) {}

  /// Empty if not even the smallest ring fits.
  std::optional<VariantFields> choose() {
    if (schedule.heads > 1 ? !fitSharingHeads() : !fitTwoBlocks() && !fitOneBlock())
      return std::nullopt;
    if (tradesRegisters() && !formCluster())
      divideWarps();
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
           problem.chunk <= kLongestChunkAt168Registers && !problem.hasManyPairs();
  }

  /// Takes as many slots as fit, and no more prepare warps for each head than those can keep busy
  /// while the scan holds one.
  bool fitRing(int prepareWarps, int bytes, int fewestSlots) {
    for (schedule.slots = kMostSlots; schedule.slots >= fewestSlots; --schedule.slots) {
      schedule.prepareWarps = schedule.heads * std::clamp(schedule.slots - 1, 1, prepareWarps);
      if (buffers.ringKernelBytes(schedule) <= bytes)
        return true;
    }
    return false;
  }

  /// Where a chunk takes little preparation, two heads on an SM hide each other's waits.
  [[nodiscard]] bool suitsTwoHeads() const {
    return tradesRegisters() && !hasTwoWarpgroups() && hasSmallTiles() && !problem.isCrowded() &&
           problem.isLight();
  }

  bool fitTwoBlocks() {
    blocksPerSm = 2;
    return suitsTwoHeads() &&
           fitRing(kFewPrepareWarps, target.sharedBytesFor(blocksPerSm), kFewestSlotsWithTwoHeads);
  }

  /// The same two heads in one block, where they have grouped keys to share. That saves much of
  /// their traffic from L2, and leaves room for about twice the slots.
  bool fitSharingHeads() {
    return suitsTwoHeads() && !buffers.sharedGroups.empty() &&
           fitRing(kFewPrepareWarps, target.sharedBytes, kFewestSlotsWithTwoHeads);
  }

  [[nodiscard]] int headsOnSm() const { return blocksPerSm * schedule.heads; }

  bool fitOneBlock() {
    blocksPerSm = 1;
    // A crowded scan needs 255 registers, unless it has two warpgroups: then it borrows.
    bool fitsIn168 = hasSmallTiles() && (!problem.isCrowded() || hasTwoWarpgroups());
    int warps = fitsIn168 ? kWarpsAt168Registers : kWarpsAt255Registers;
    int spare = warps - schedule.scanWarps() - 1; // beside the load warp
    return fitRing(std::clamp(spare, 1, kManyPrepareWarps), target.sharedBytes,
                   problem.hasEpilogue() ? kFewestSlotsWithEpilogue : 1);
  }

  /// Each input along the rows takes up to 8 of the scan's registers. A gated output's gradient has
  /// four, which still fit. A convolution of the values has a dozen.
  [[nodiscard]] bool scanHasManyInputs() const {
    constexpr int kMostInputs = 4;
    FuncOp func = problem.func;
    AxisAnalysis axes(func);
    return llvm::count_if(func.getOps<InputOp>(), [&](InputOp input) {
             return axes.of(input).has(problem.row) && !axes.of(input).has(problem.key);
           }) > kMostInputs;
  }

  /// Empty where the even share that fitOneBlock counts on is best.
  [[nodiscard]] std::optional<Division> chooseDivision() const {
    if (headsOnSm() == 2)
      return blocksPerSm == 2 ? kHalfOfSm : kLight;
    if (problem.isCrowded() && hasTwoWarpgroups() && schedule.prepareWarps == kFewPrepareWarps)
      return kTwoParts;
    if (!hasSmallTiles() || problem.isCrowded())
      return std::nullopt;
    if (hasTwoWarpgroups() && problem.hasWideWork)
      return problem.hasInverse ? kWideInverting : kWide;
    // The other budgets are too tight for more than one read and one write, for the scales of f16,
    // or for many inputs.
    if (!problem.onlyRoundsOperands() || problem.hasTwoParts || problem.pairs > 2 ||
        problem.decaysRows || problem.hasEpilogue() || scanHasManyInputs())
      return std::nullopt;
    if (hasTwoWarpgroups() && problem.hasInverse && problem.chunk > kShortChunk)
      return problem.hasTokenOutputs() ? std::nullopt : std::optional(kWideInverting);
    if (hasTwoWarpgroups())
      return problem.hasInverse ? kInverting : kLight;
    if (problem.decaysKeys)
      return kPreparingMost;
    // A store warp needs about 850 cycles for a chunk. One warpgroup scans a short chunk in less,
    // if it can write its outputs while it waits for its products.
    bool outrunsStoreWarp = problem.chunk == kShortChunk && problem.worksWhileWaiting();
    return outrunsStoreWarp ? std::nullopt : std::optional(kStoring);
  }

  /// Takes the division with as many slots as fit. Returns false, and changes nothing, if those are
  /// fewer than `fewestSlots`.
  bool fitDivision(Division division, bool isClustered, int fewestSlots) {
    ChunkSchedule divided = schedule;
    divided.prepareWarps = division.prepareWarps;
    divided.hasStoreWarp = division.hasStoreWarp;
    divided.borrowedRegisters = division.borrowedRegisters;
    divided.isClustered = isClustered;
    ChunkBuffers placed(problem, divided);
    divided.hasStoreWarp &= !placed.stored.empty();
    divided.slots = isClustered ? kMostSlotsInCluster : kMostSlots;
    for (; divided.slots >= fewestSlots; --divided.slots) {
      if (placed.ringKernelBytes(divided) <= target.sharedBytesFor(blocksPerSm)) {
        schedule = divided;
        buffers = placed;
        return true;
      }
    }
    return false;
  }

  /// Returns whether the two blocks of a head's rows now share their preparation.
  bool formCluster() {
    bool isLong = problem.chunk > kShortChunk;
    Division division = isLong && problem.hasInverse ? kClusterInverting : kCluster;
    if (problem.hasManyPairs())
      division = kClusterOfPairs;
    return suitsCluster(problem, schedule.rows, target) &&
           (problem.hasWideWork || isLong || problem.hasManyPairs()) &&
           fitDivision(division, /*isClustered=*/true, kFewestSlotsInCluster);
  }

  /// Each prepare warp of a division needs a slot. With fewer slots, a store warp is still a gain.
  void divideWarps() {
    std::optional<Division> division = chooseDivision();
    if (!division || fitDivision(*division, /*isClustered=*/false,
                                 llvm::divideCeilSigned(division->prepareWarps, schedule.heads)))
      return;
    if (division->hasStoreWarp && division->borrowedRegisters == 0)
      fitDivision({schedule.prepareWarps, true, 0}, /*isClustered=*/false, schedule.slots);
  }

  /// A wave's time grows with the rows on an SM, and with each of its blocks' preparation.
  [[nodiscard]] double waveCost() const {
    bool hidesPreparation = problem.hasTwoParts && headsOnSm() == 2;
    double preparation = hidesPreparation ? kHiddenPreparationCost : kPreparationCost;
    if (schedule.heads > 1)
      preparation -= kSharedLoadsSaving;
    if (schedule.isClustered)
      preparation -= kClusterSaving;
    return headsOnSm() * (preparation + static_cast<double>(schedule.rows) / kWarpgroupRows);
  }

  [[nodiscard]] SmallVector<std::string> describe() const {
    SmallVector<std::string> notes{
        llvm::formatv("{0} scan warps carry {1} rows of the state, and multiply {2} by {3}",
                      schedule.scanWarpsOfHead(), schedule.rows, problem.operand, instruction.name),
        llvm::formatv("{0} prepare warps take chunks in turn",
                      schedule.prepareWarps / schedule.heads),
        llvm::formatv("one load warp fills {0} slots of {1} KiB by {2}", schedule.slots,
                      buffers.slotBytes(schedule) / 1024,
                      schedule.usesTma ? "TMA, where tensors are aligned" : "cp.async")};
    if (schedule.hasStoreWarp)
      notes.emplace_back("one store warp sends the outputs by TMA");
    if (schedule.heads > 1)
      notes.push_back(llvm::formatv(
          "a block has such warps for {0} heads of a group, which share its keys", schedule.heads));
    if (schedule.isClustered)
      notes.push_back(llvm::formatv(
          "two blocks form a cluster, and each prepares every second chunk of {0} tokens for both",
          problem.chunk));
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
  std::optional<VariantFields> fields =
      RingSchedule(withEpilogue, rows, /*heads=*/1, target).choose();
  if (fields)
    addVariant(stage, *joined, *fields);
  return fields.has_value();
}

/// The widest block comes first. Narrower ones repeat the preparation, but fill a GPU that has few
/// heads to work on.
std::optional<Obstacle> addRingVariants(plan::StageOp stage, FuncOp func, const Target &target) {
  ChunkProblem problem = ChunkProblem::of(func, Supply::Ring);
  int fewestRows = problem.instructionOn(target).rows();
  // A wide state, or one whose operands are f32, leaves registers for one scan warpgroup only. So
  // do many pairs.
  bool isLarge = problem.hasManyKeys() || problem.operand.isF32() || problem.hasManyPairs();
  int mostRows = isLarge ? kWarpgroupRows / problem.keyParts() : 2 * kWarpgroupRows;
  int rows = std::clamp(static_cast<int>(llvm::PowerOf2Ceil(problem.rows)), fewestRows, mostRows);

  // An epilogue sums along the rows, so only a block that has them all can take it.
  bool hasEpilogue = rows >= problem.rows && problem.keyParts() == 1 &&
                     addVariantWithEpilogue(stage, problem, rows, target);
  if (hasEpilogue)
    rows /= 2;
  bool hasVariant = hasEpilogue;
  int leastBytes = 0;
  // Less than a warpgroup's rows is worth a kernel only if nothing wider fits.
  for (; rows >= fewestRows && (rows >= kWarpgroupRows || !hasVariant); rows /= 2) {
    OwningOpRef<FuncOp> own = func.clone();
    if (suitsLongChunksInCluster(problem, rows, target))
      own.get()->setAttr(
          plan::kChunkingAttribute,
          plan::ChunkingAttr::get(func.getContext(), kLongChunk, plan::chunkingOf(func).getRows()));
    ChunkProblem ofVariant = ChunkProblem::of(*own, Supply::Ring);
    RingSchedule chooser(ofVariant, rows, /*heads=*/1, target);
    leastBytes = chooser.leastSharedBytes();
    std::optional<VariantFields> fields = chooser.choose();
    if (!fields)
      continue;
    if (hasEpilogue)
      fields->waveCost += kSeparateEpilogueCost * fields->blocksPerSm * rows / kWarpgroupRows;
    addVariant(stage, *own, *fields);
    hasVariant = true;
  }
  // A wider head fills a block by itself, and its rows share the keys already.
  if (!hasEpilogue && problem.rows <= kWarpgroupRows)
    if (auto fields = RingSchedule(problem, kWarpgroupRows, /*heads=*/2, target).choose())
      addVariant(stage, func, *fields);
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
  if (problem.keyParts() > 1)
    return Obstacle{problem.loop.getLoc(),
                    "without warp roles, a chunked form takes at most 256 keys"};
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
  return {x.getRows(),
          x.getHeads(),
          x.getSupply(),
          x.getPrepares(),
          x.getSlots(),
          x.getPrepareWarps(),
          x.getBorrowedRegisters(),
          x.getTma(),
          x.getStoreWarp(),
          x.getStacked(),
          x.getStaggered(),
          x.getClustered()};
}

plan::ChunkedAttr ChunkSchedule::toAttribute(MLIRContext *context) const {
  return plan::ChunkedAttr::get(context, rows, heads, supply, prepares, slots, prepareWarps,
                                borrowedRegisters, usesTma, hasStoreWarp, isStacked, isStaggered,
                                isClustered);
}

std::optional<Obstacle> addChunkedVariants(plan::StageOp stage, const Target &target) {
  FuncOp func = stage.getFunction();
  if (std::optional<Obstacle> obstacle = ChunkProblem::checkDecisions(func, target))
    return obstacle;
  return target.has(kWarpRoles) ? addRingVariants(stage, func, target)
                                : addVariantWithoutRoles(stage, func, target);
}

} // namespace recurc::schedule
