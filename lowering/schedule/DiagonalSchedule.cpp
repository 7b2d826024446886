#include "lowering/schedule/DiagonalSchedule.h"

#include "lowering/schedule/Gathers.h"
#include "lowering/schedule/Variants.h"
#include "lowering/support/BoundTensor.h"
#include "lowering/support/Types.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::schedule {
namespace {

/// An SM holds this many threads at 128 registers each. A block has half of them if it takes only a
/// few channels, so that two blocks hide each other's barriers.
constexpr int kThreadsOnSm = 512;
/// Two 16-bit channels are the 4 bytes that `cp.async` copies at least. Eight are the widest load.
constexpr int kLeastChannels = 2, kMostChannels = 8;
/// Where tokens are contiguous, few lanes lie along the channels. The other eight runs of a warp
/// then read whole cache lines.
constexpr int kTimeMajorLanes = 4;
/// The most elements of one value that a thread holds. More would be spilled.
constexpr int kMostElements = 64;

/// A thread that takes a whole token holds up to so many channels of each vector.
constexpr int kWidestToken = 128;
/// Four such blocks on an SM leave each thread 128 registers.
constexpr int kWholeTokenThreads = 128;
/// A thread that loads a whole long vector spills at 128 registers. Three blocks leave it 168.
constexpr int kBlocksThatReadLongVectors = 3;

/// Whether each thread should take a whole token. Its gathers then only pick among its registers.
/// That is worth the scattered accesses where they spread short vectors over long ones, as a
/// feature map does. The step must have no states, whose maps would all pass between threads.
bool suitsWholeTokens(FuncOp func, const DiagonalStep &step, AxisAnalysis &axes) {
  // A slice or a join changes a vector's length by a factor of two or three.
  constexpr int kLeastSpread = 4;
  if (!step.groups.empty() || func.stripHeads() > 1 ||
      llvm::any_of(step.channels.list(), [&](Axis x) { return axes.size(x) > kWidestToken; }))
    return false;
  return llvm::any_of(findRecurrence(func)->getRegion(0).getOps<GatherOp>(), [&](GatherOp gather) {
    int64_t from = axes.size(axes.axis(gather.getAlong()));
    int64_t to = axes.size(axes.of(gather.getPosition()).list().front());
    return std::max(from, to) >= kLeastSpread * std::min(from, to);
  });
}

/// Whether some input with channels is contiguous along T.
bool isTimeMajor(FuncOp func, AxisAnalysis &axes) {
  return llvm::any_of(func.getOps<InputOp>(), [&](InputOp input) {
    return !(axes.of(input) & axes.tiled()).empty() &&
           BoundTensor(input).binding.getUnitAxis() == kTimeAxis;
  });
}

plan::DiagonalAttr chooseAttribute(FuncOp func, const DiagonalStep &step, const Target &target) {
  AxisAnalysis axes(func);
  plan::Work work = plan::Work::of(func);
  // Vulkan has no 16-bit stores to shared memory, and little of that for a tile of f32.
  if (work.parallel && !target.vulkan && suitsWholeTokens(func, step, axes)) {
    auto attribute = plan::DiagonalAttr::get(func.getContext(), kWholeTokenThreads, /*lanes=*/1,
                                             /*run=*/1);
    if (DiagonalSchedule::of(func, attribute, target))
      return attribute;
  }
  int width = step.width(axes);
  // A replay takes one span at a time.
  int tokens = work.replayed != 0 ? work.span : step.tileTokens(axes, /*isReplay=*/false);
  if (work.parallel)
    tokens = std::min(tokens, work.span);
  // Only the next tile's copies are in flight, and those of a single input are too few to keep the
  // memory busy.
  auto hasChannels = [&](InputOp x) {
    return axes.of(x).has(kTime) && !axes.of(x).features().empty();
  };
  if (work.rows && work.replayed == 0 && llvm::count_if(func.getOps<InputOp>(), hasChannels) == 1)
    tokens *= 2;
  int threads = width > kDividedExtent ? kThreadsOnSm : kThreadsOnSm / 2;
  threads = std::min(threads, static_cast<int>(llvm::bit_floor<unsigned>(target.mostThreads)));
  // A forward kernel that sums along its channels writes next to nothing. It is limited by its
  // copies and shuffles, both of which are fewer if a thread has more channels.
  bool onlySums = work.rows && work.span == 0;
  int lanes = std::clamp(width / (onlySums ? 2 * kLeastChannels : kLeastChannels), 1, kWarpSize);
  if (isTimeMajor(func, axes))
    lanes = std::min(lanes, kTimeMajorLanes);
  lanes = std::min(std::max(lanes, width / kMostChannels), threads);
  threads = std::max(std::min(threads, lanes * tokens), target.leastThreads);
  lanes = std::max(lanes, threads / tokens);
  // States are saved only between a tile's parts.
  if (work.span != 0 && !work.parallel)
    tokens = std::min(tokens, work.span * threads / std::max(lanes, kWarpSize));
  return plan::DiagonalAttr::get(func.getContext(), threads, lanes,
                                 std::min(tokens * lanes / threads, kMostElements));
}

} // namespace

std::optional<DiagonalSchedule> DiagonalSchedule::of(FuncOp func, plan::DiagonalAttr attribute,
                                                     const Target &target) {
  std::variant<DiagonalStep, Obstacle> step = DiagonalStep::analyze(func);
  if (std::holds_alternative<Obstacle>(step))
    return std::nullopt;
  DiagonalSchedule schedule{AxisAnalysis(func),     cast<ScanOp>(findRecurrence(func)),
                            plan::Work::of(func),   std::get<DiagonalStep>(step),
                            attribute.getThreads(), attribute.getLanes(),
                            attribute.getRun()};
  const plan::Work &work = schedule.work;
  if (schedule.takesWholeTokens())
    schedule.step.divided.reset();
  int elements = schedule.run * std::max(schedule.step.width(schedule.axes) / schedule.lanes, 1);
  bool suitsSpans = work.span == 0 || work.parallel;
  if (work.replayed != 0)
    suitsSpans = work.span == schedule.tokens();
  else if (!work.reverse)
    suitsSpans |= work.span % schedule.partTokens() == 0;
  if (!suitsSpans || elements > (schedule.takesWholeTokens() ? kWidestToken : kMostElements) ||
      schedule.threads > target.mostThreads || schedule.sharedBytes() > target.sharedBytes ||
      (target.vulkan && target.vulkan->slab % schedule.tokens() != 0))
    return std::nullopt;
  return schedule;
}

int DiagonalSchedule::sharedBytes() const {
  int words = threads; // for a sum across warps
  for (const DiagonalGroup &group : step.groups) {
    auto count = static_cast<int>(group.states.size());
    int entries = count + count * count * (group.mayDrop ? 2 : 1);
    int channels = 1;
    for (Axis axis : (axes.of(scan.getStates()[group.states.front()]) & axes.tiled()).list())
      channels = extent(axis);
    words += entries * static_cast<int>(llvm::alignTo(parts() * channels, kWarpSize));
  }
  if (takesWholeTokens()) {
    llvm::SetVector<tile::BufferType> staging;
    for (Operation &op : *scan->getBlock())
      if (isa<InputOp, OutputOp>(op) && isStaged(&op))
        staging.insert(stagingType(&op));
    int bytes = words * kF32Bytes;
    for (tile::BufferType type : staging)
      bytes += type.bytes();
    return bytes;
  }
  return words * kF32Bytes + gatherBytes(cast<FuncOp>(scan->getParentOp()), axes, tokens(),
                                         [&](Axis axis) { return extent(axis); });
}

tile::LayoutAttr DiagonalSchedule::layout(AxisSet has) const {
  MLIRContext *context = scan.getContext();
  SmallVector<tile::Digit> held, bits(llvm::Log2_32(threads));
  for (Axis axis : (has & axes.tiled()).list()) {
    StringAttr name = StringAttr::get(context, axes.name(axis));
    int own = std::max(extent(axis) / lanes, 1);
    held.push_back({name, own, 1});
    for (int bit = 0; own << bit < extent(axis); ++bit)
      bits[bit] = {name, 2, own << bit};
  }
  if (has.has(kTime)) {
    StringAttr time = StringAttr::get(context, kTimeAxis);
    held.push_back({time, run, 1});
    for (int bit = 0; 1 << bit < runs(); ++bit)
      bits[llvm::Log2_32(lanes) + bit] = {time, 2, run << bit};
  }
  return tile::LayoutAttr::of(context, held, bits);
}

bool DiagonalSchedule::isStaged(Operation *tensor) const {
  // A shorter row is at most a few sectors, which a thread loads directly at little cost.
  constexpr int kShortestStagedRow = 32;
  BoundTensor bound(tensor);
  AxisSet has = axes.of(bound.dims);
  std::optional<Axis> unit = axes.find(bound.binding.getUnitAxis());
  return takesWholeTokens() && has.has(kTime) && unit && has.features().has(*unit) &&
         extent(*unit) >= kShortestStagedRow;
}

tile::BufferType DiagonalSchedule::stagingType(Operation *tensor) const {
  MLIRContext *context = scan.getContext();
  BindingAttr binding = BoundTensor(tensor).binding;
  int columns = extent(axes.axis(binding.getUnitAxis()));
  // One more vector in each row makes the rows of neighbouring lanes start in different banks.
  return tile::BufferType::get(context, binding.getDtype(), StringAttr::get(context, kTimeAxis),
                               tokens(), StringAttr::get(context, binding.getUnitAxis()), columns,
                               columns + kWidestAccessBytes / bytesOf(binding.getDtype()));
}

/// A warp has the same 32 tokens in both layouts, so it waits for no other.
tile::LayoutAttr DiagonalSchedule::rowLayout(Operation *tensor) const {
  tile::BufferType type = stagingType(tensor);
  int own = kWidestAccessBytes / type.elementBytes(), across = type.getColumns() / own;
  int down = kWarpSize / across;
  SmallVector<tile::Digit> bits;
  for (int lane = 1; lane < across; lane *= 2)
    bits.push_back({type.getColumnAxis(), 2, own * lane});
  for (int token = 1; token < threads; token *= 2)
    if (token < down || token >= kWarpSize)
      bits.push_back({type.getRowAxis(), 2, token});
  return tile::LayoutAttr::of(
      scan.getContext(), {{type.getColumnAxis(), own, 1}, {type.getRowAxis(), across, down}}, bits);
}

bool addDiagonalVariant(plan::StageOp stage, const Target &target) {
  FuncOp func = stage.getFunction();
  std::variant<DiagonalStep, Obstacle> step = DiagonalStep::analyze(func);
  if (std::holds_alternative<Obstacle>(step))
    return false;
  plan::DiagonalAttr attribute = chooseAttribute(func, std::get<DiagonalStep>(step), target);
  std::optional<DiagonalSchedule> schedule = DiagonalSchedule::of(func, attribute, target);
  if (!schedule)
    return false;
  // A replay may need more than 128 registers, and spilling them costs more than a second block
  // gains.
  int blocks = schedule->work.replayed != 0 ? 1 : std::max(kThreadsOnSm / schedule->threads, 1);
  if (schedule->takesWholeTokens() &&
      llvm::any_of(func.getOps<InputOp>(), [&](InputOp x) { return schedule->isStaged(x); }))
    blocks = kBlocksThatReadLongVectors;
  addVariant(stage, func,
             {.schedule = attribute,
              .blocksPerSm = blocks,
              .notes = {llvm::formatv("a block takes {0} channels, and {1} tokens at a time",
                                      schedule->step.width(schedule->axes), schedule->tokens())}});
  return true;
}

} // namespace recurc::schedule
