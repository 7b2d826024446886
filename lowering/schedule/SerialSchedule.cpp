// The cost model of serial kernels. SerialSchedule.h introduces the terms. It decides, in order:
//
//   1. which values are computed in the steps, and which for a whole group (classifyValues);
//   2. how many threads lie along each axis, from the registers that a step's largest tile takes
//      (spreadOverThreads);
//   3. how many tokens a group has, from its shared memory and registers (fitGroup);
//   4. whether its buffers are transposed (chooseBuffers), and how many steps are unrolled;
//   5. how many blocks an SM should hold (blocksPerSm).
//
// Counts of threads are powers of two, and are given as their logarithms, in *bits*.
#include "lowering/schedule/SerialSchedule.h"

#include "lowering/analysis/Diagonal.h"
#include "lowering/rec/Rewrites.h"
#include "lowering/schedule/Variants.h"
#include "lowering/support/BoundTensor.h"
#include "lowering/support/Types.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::schedule {
namespace {

using tile::kLaneBits;

//===--- Threads ---===//

/// A block usually has 128 threads, one warp for each of an SM's schedulers. One that takes a strip
/// of heads may grow to 256 to keep its tiles small.
constexpr int kUsualThreadBits = 7, kStripThreadBits = 8;
/// Eight lanes of 16 bytes each cover a cache line.
constexpr int kCacheLineLaneBits = 3;
/// The most that a thread loads in one instruction, and that many 16-bit elements.
constexpr int kVectorBytes = 16, kVectorElements = 8;
/// A decode loads all of a token's inputs at once. Larger blocks have too few registers for that.
constexpr int kMostDecodeThreads = 512;

//===--- Registers, as elements of the largest tile in one thread ---===//

/// A step has several tiles live at once, so the largest gets only a part of a thread's registers.
constexpr int kUsualRegisters = 32;
/// A replay holds the forward states as well as their gradients.
constexpr int kReplayRegisters = kUsualRegisters / 2;
/// A block of 256 threads leaves each 255 registers, which hold two such tiles beside the vectors.
constexpr int kLargeRegisters = 64, kFewWarpsBits = 8;
/// Strips are for small states. Their steps are bound by latency, so they get many light threads.
constexpr int kStripRegisters = 4;
/// The limit for a tile in a group's layout, which is live beside the states.
constexpr int kGroupRegisters = 16;
/// Past this, nearly all of a tile would be spilled.
constexpr int64_t kMostRegisters = 1024;

//===--- Groups ---===//

/// A group is halved until it fits. If even the shortest does not, the kernel is not grouped.
constexpr int kUsualGroup = 32, kShortestGroup = 4;
/// Leaves room for several blocks on an SM: five, on an H100.
constexpr int kUsualSharedBytes = 44 * 1024;

//===--- Unrolling ---===//

/// Steps are unrolled, so that the loads and sums of neighbouring tokens overlap. Together they may
/// take this many registers of their largest tile, and there are at most this many of them.
constexpr int64_t kUnrolledRegisters = 32, kMostUnrolled = 8;
/// The most ops in an unrolled loop. A step of hundreds of ops gains nothing from being repeated,
/// and takes long to compile.
constexpr int64_t kUnrolledOps = 2048;
/// With transposed buffers all of a group's steps are unrolled. This is the most ops that they may
/// have over a thread's elements, which is about 32 KB of instructions.
constexpr int64_t kUnrolledGroupOps = 2048;

//===--- Occupancy ---===//

/// How many blocks of 128 threads an SM should hold. More blocks hide more latency, but leave each
/// thread fewer of the SM's 65,536 registers.
///
///   | Kernel                                               | Blocks | Registers |
///   |------------------------------------------------------|--------|-----------|
///   | parallel over spans, with steps and small groups     | 8      | 64        |
///   | a scan of small states                               | 5      | 96        |
///   | any other parallel one, a decode, or a small replay  | 4      | 128       |
///   | the rest                                             | 1      | 255       |
constexpr int kBlocksAt64Registers = 8, kBlocksAt96Registers = 5, kBlocksAt128Registers = 4;

/// The axes of the tiles that an op takes and makes.
AxisSet touchedBy(Operation *op, AxisAnalysis &axes) {
  if (isa<RotateOp, GatherOp, ApplyOp>(op)) // no tile has both its axes
    return axes.of(op->getResult(0)) & axes.tiled();
  return axes.touchedBy(op) & axes.tiled();
}

} // namespace

//===--- The threads of a step ---===//

SerialSchedule::Shapes SerialSchedule::findShapes(FuncOp func) const {
  std::set<AxisSet> shapes{{}};
  AxisSet used, free = axes.allFeatures();
  func.getBody()->walk([&](Operation *op) {
    free = free - axes.namedBy(op);
    if (auto output = dyn_cast<OutputOp>(op))
      free = free & axes.of(output.getDims());
    if (isa<ScanOp, YieldOp>(op) || (applied && op == applied.getMatrix().getDefiningOp()))
      return;
    used = used | touchedBy(op, axes);
    // An output without tokens is written after the loop, in a step's layout.
    auto hasStepLayout = [&] {
      if (auto output = dyn_cast<OutputOp>(op))
        return !axes.of(output.getValue()).has(kTime);
      return stepwise.contains(op->getResult(0));
    };
    if (!isGrouped || touchedBy(op, axes).size() > 1 || hasStepLayout())
      shapes.insert(touchedBy(op, axes));
  });
  for (Value state : scan.getStates()) {
    AxisSet shape = axes.of(state) & axes.tiled();
    shapes.insert(shape);
    used = used | shape;
    free = free & axes.of(state);
  }
  return {shapes, used, free};
}

int64_t SerialSchedule::registersFor(AxisSet shape) const {
  uint64_t product = 1;
  for (Axis axis : shape.list())
    product = llvm::SaturatingMultiply<uint64_t>(product, perThread(axis));
  return static_cast<int64_t>(std::min<uint64_t>(product, INT32_MAX));
}

AxisSet SerialSchedule::largestTile(const Shapes &shapes) const {
  return std::ranges::max(shapes.tiles, {}, [&](AxisSet shape) { return registersFor(shape); });
}

bool SerialSchedule::hasSmallStates() const {
  if (!divided || order.size() != 2 || !(work.rows || (isGrouped && hasNoFeedback())))
    return strip > 1;
  constexpr int64_t kMostEntries = (kStripRegisters << kStripThreadBits) / kDividedExtent;
  return llvm::all_of(order, [&](Axis x) { return x == divided || axes.size(x) <= kMostEntries; });
}

bool SerialSchedule::hasNoFeedback() const {
  auto isWide = [&](Value state) { return axes.of(state).features().size() == 2; };
  if (!divided || axes.size(*divided) < kDividedExtent || order.size() != 2 || applied ||
      isForDecode || work.parallel || scan.getStates().empty() ||
      !llvm::all_of(scan.getStates(), isWide))
    return false;
  return llvm::all_of(scan.getBody()->without_terminator(), [&](Operation &op) {
    Value value = op.getResult(0);
    return axes.namedBy(&op).empty() ||
           (isGrouped && (!stepwise.contains(value) || isDeferredSum(value)));
  });
}

void SerialSchedule::spreadOverThreads(FuncOp func, const Target &target) {
  bits.clear();
  threadBits = 0;
  // Whether a block takes exactly kDividedExtent channels of the divided axis.
  bool takesChannels = false;
  auto addBits = [&](Axis axis, int count) {
    bits[axis] += count;
    threadBits += count;
    if (takesChannels && axis == divided)
      dividedRun = kDividedExtent >> bits[axis];
  };
  Shapes shapes = findShapes(func);
  bool hasLanesOnVectors = false;
  if (work.rows)
    divided = axes.axis(work.rows);
  else if (!shapes.independent.empty() && strip == 1)
    divided = shapes.independent.list().back();
  // The divided axis and the heads take the high bits. The others may be summed over, and in the
  // low bits their sums are shuffles within a warp.
  order = shapes.used.list();
  std::ranges::sort(order, {},
                    [&](Axis axis) { return std::pair(axis == divided || axis == kHead, axis); });
  // Start with one thread for each head of the strip. Channels are treated like those heads.
  takesChannels = work.rows || (divided && hasSmallStates());
  Axis heads = takesChannels ? *divided : kHead;
  int headCount = takesChannels ? kDividedExtent : strip;
  // Otherwise a thread that takes several channels uses each entry that it loads several times.
  // That puts more lanes along the entries, whose sums then take longer.
  int64_t mostEntries = int64_t{target.mostThreads} * kUsualRegisters / kVectorWords;
  if (!takesChannels && hasNoFeedback() && axes.size(order.front()) <= mostEntries)
    dividedRun = kVectorWords;
  for (Axis axis : order)
    addBits(axis, axis == heads ? static_cast<int>(llvm::Log2_32(headCount)) : 0);
  // A replay's gradients are summed along heads as well as features. A thread with two heads adds
  // those in its registers, which saves shuffles.
  if (work.replayed != 0 && isGrouped && headCount > 1 && order.size() > 1)
    addBits(heads, -1);

  if (applied) {
    // A thread takes one row of the matrix. It holds several elements along the divided axis, so
    // that each entry that it loads is used several times.
    Axis rows = axes.axis(applied.getAlong());
    dividedRun = kVectorElements;
    int64_t rowThreads = std::min<int64_t>(axes.size(rows), target.mostThreads);
    addBits(rows, static_cast<int>(llvm::Log2_64_Ceil(rowThreads)));
  } else if (isForDecode && headCount == 1) {
    alignLanesWithState(func);
  } else if (std::optional<Axis> summed = findAxisOfVectorSums(); summed && headCount == 1) {
    auto *place = llvm::find(order, *summed);
    std::rotate(order.begin(), place, place + 1);
    addBits(*summed, std::min<int>(llvm::Log2_64_Ceil(axes.size(*summed)), kLaneBits));
    hasLanesOnVectors = true;
  }

  // Doubles the threads along the axis of which a thread holds most in the largest tile, until that
  // tile takes `wanted` registers or the block may grow no more.
  auto shrinkTo = [&](int64_t wanted, int mostBits) {
    while (true) {
      AxisSet largest = largestTile(shapes);
      registers = registersFor(largest);
      if (registers <= wanted || threadBits >= mostBits || threads() >= target.mostThreads)
        return;
      addBits(std::ranges::max(largest.list(), {}, [&](Axis axis) { return perThread(axis); }), 1);
    }
  };
  if (hasSmallStates())
    shrinkTo(kStripRegisters, kStripThreadBits);
  // Each warp then repeats all the work on those vectors, so a block has few, with large tiles.
  if (hasLanesOnVectors)
    shrinkTo(kUsualRegisters, kFewWarpsBits);
  int wanted = work.replayed != 0 ? kReplayRegisters : kUsualRegisters;
  shrinkTo(hasLanesOnVectors ? kLargeRegisters : wanted, /*mostBits=*/INT_MAX);
  // Fill a block of the usual size with more of the divided axis.
  if (divided && !applied && !takesChannels) {
    while (threadBits < kUsualThreadBits && extent(*divided) < axes.size(*divided))
      addBits(*divided, 1);
  }
  // A warp's lanes run whether they have work or not, so give them all some.
  shrinkTo(/*wanted=*/1, kLaneBits);
  // Threads that are added here repeat the steps of others, but share the work on groups.
  int leastBits =
      work.parallel ? kUsualThreadBits : std::countr_zero<unsigned>(target.leastThreads);
  threadBits = std::max(threadBits, leastBits);
}

/// The axis along which a step with a matrix state most often sums a vector, as a norm of a read
/// does. Each such sum waits for the last, so they should take shuffles and no barriers.
std::optional<Axis> SerialSchedule::findAxisOfVectorSums() const {
  if (llvm::none_of(scan.getStates(), [&](Value x) { return axes.of(x).features().size() > 1; }))
    return std::nullopt;
  std::map<Axis, int> counts;
  for (Operation &op : scan.getBody()->without_terminator())
    if (touchedBy(&op, axes).size() == 1 && (!isGrouped || stepwise.contains(op.getResult(0))))
      for (Axis axis : axes.summedBy(&op).list())
        ++counts[axis];
  if (counts.empty())
    return std::nullopt;
  return llvm::max_element(counts, llvm::less_second())->first;
}

/// A decode's time is all in reading and writing its states. So the lowest lane bits follow the
/// contiguous axis of the first matrix state, with 16 bytes in each lane, and accesses coalesce.
void SerialSchedule::alignLanesWithState(FuncOp func) {
  for (Operation &op : *func.getBody()) {
    if (!isa<InputOp, OutputOp>(op))
      continue;
    BoundTensor tensor(&op);
    std::optional<Axis> unit = axes.find(tensor.binding.getUnitAxis());
    if (axes.of(tensor.dims).has(kTime) || axes.of(tensor.dims).features().size() < 2 || !unit ||
        !bits.contains(*unit))
      continue;
    int run = kVectorBytes / bytesOf(tensor.binding.getDtype());
    // If the divided axis is the other one, a thread takes as many vectors as fill its registers.
    dividedRun = unit == divided ? run : kUsualRegisters / run;
    // Along the divided axis, a cache line is enough to coalesce, and leaves more blocks to fill
    // the GPU. Along a summed axis, up to a whole warp lies side by side.
    int mostBits = unit == divided ? kCacheLineLaneBits : kLaneBits;
    bits[*unit] =
        std::min<int>(llvm::Log2_64_Ceil(llvm::divideCeil(axes.size(*unit), run)), mostBits);
    threadBits += bits[*unit];
    auto *place = llvm::find(order, *unit);
    std::rotate(order.begin(), place, place + 1);
    return;
  }
}

//===--- Groups ---===//

bool SerialSchedule::isWide(Value value) const {
  Operation *op = value.getDefiningOp();
  return op != nullptr && touchedBy(op, axes).size() > 1;
}

/// Fills `stepwise`, `passedIn` and `passedOut`.
void SerialSchedule::classifyValues() {
  // Whether a value depends on a state or on a wide op, and so cannot be computed before the steps.
  DenseMap<Value, bool> known;
  std::function<bool(Value)> isDependent = [&](Value value) {
    if (auto found = known.find(value); found != known.end())
      return found->second;
    Operation *op = value.getDefiningOp();
    bool result = op == nullptr || isWide(value) || llvm::any_of(op->getOperands(), isDependent);
    return known[value] = result;
  };
  // A step needs this value: it is passed in if it can be, and otherwise computed there. One
  // without T is computed before the loop. Buffers hold only f32, so a condition is never passed.
  std::function<void(Value)> needInStep = [&](Value value) {
    Operation *op = value.getDefiningOp();
    if (!isDependent(value) && value.getType().isF32()) {
      if (axes.of(value).has(kTime))
        passedIn.insert(value);
    } else if (stepwise.insert(value).second && op != nullptr) {
      llvm::for_each(op->getOperands(), needInStep);
    }
  };
  DenseSet<Value> seen;
  SmallVector<Value> groupOutputs;
  // Of what an output is computed from, the states and the wide ops must be in the steps.
  std::function<void(Value)> findWide = [&](Value value) {
    if (!isDependent(value) || !seen.insert(value).second)
      return;
    if (!value.getDefiningOp() || isWide(value))
      needInStep(value);
    else
      llvm::for_each(value.getDefiningOp()->getOperands(), findWide);
  };
  // The rest of it is computed after the steps, from what they pass out.
  std::function<void(Value)> needInGroup = [&](Value value) {
    if (stepwise.contains(value) && value.getType().isF32())
      passedOut.insert(value);
    else if (isDependent(value) && seen.insert(value).second)
      llvm::for_each(value.getDefiningOp()->getOperands(), needInGroup);
  };

  llvm::for_each(scan.getNextStates(), needInStep);
  for (auto [value, result] : llvm::zip(scan.getYieldedOutputs(), scan.getOutputs())) {
    bool isWideOutput = touchedBy(*result.user_begin(), axes).size() > 1;
    if (isWideOutput) {
      needInStep(value);
    } else {
      groupOutputs.push_back(value);
      findWide(value);
    }
  }
  seen.clear();
  llvm::for_each(groupOutputs, needInGroup);
}

/// Finds the longest group whose buffers and tiles fit, and its layout. False if none does.
bool SerialSchedule::fitGroup(const Target &target) {
  int widest = 1;
  for (Axis axis : order)
    widest = std::max(widest, extent(axis));
  // Where a token has only a few elements, each thread takes a whole token.
  bool isThin = work.parallel && strip == 1 && widest <= (isTimeMajor ? kGroupRegisters : 1);
  // The elements along the inner axis that one thread should take.
  int innerRun = 1;
  if (!isTimeMajor)
    innerRun = strip > 1 ? headsInLane : kVectorElements;
  int wantedInnerBits =
      isThin ? 0 : std::min<int>(llvm::Log2_32_Ceil(llvm::divideCeil(widest, innerRun)), kLaneBits);

  // A replay starts from the state that was saved for its span, so its group is exactly that span.
  if (work.replayed != 0)
    group = work.span;
  else
    group = isThin ? threads() : kUsualGroup;
  for (; group >= kShortestGroup; group /= 2) {
    // States are saved only between groups.
    if (work.span != 0 && !work.parallel)
      group = std::min(group, work.span);
    // With more threads than tokens, the rest lie along the inner axis.
    innerBits = std::max(wantedInnerBits, std::min(threadBits - tokenBits(), kLaneBits));
    groupElements = llvm::divideCeilSigned(int64_t{group} * widest, threads());
    // A block with large tiles has an SM to itself.
    int mostBytes = registers > kUsualRegisters ? target.sharedBytes : kUsualSharedBytes;
    if (sharedBytes(target) <= std::min(target.sharedBytes, mostBytes) &&
        groupElements <= kGroupRegisters)
      return true;
    if (work.replayed != 0)
      break;
  }
  return false;
}

/// Transposes the buffers of small states, unless that would cost more than it saves.
void SerialSchedule::chooseBuffers(const Target &target) {
  // Such a kernel has two loops over groups, and Vulkan's slabs can divide only one.
  if (target.vulkan || !isGrouped || !hasSmallStates() || work.parallel || stepwise.empty() ||
      order.size() > 2 || registers > kStripRegisters)
    return;
  if (group * registers * std::ssize(stepwise) > kUnrolledGroupOps)
    return;
  hasTransposedBuffers = true;
  // Half a warp loads its vectors together. Those of eight successive rows fill the 32 banks, so
  // lanes that skip rows, or span more of them, would have bank conflicts.
  constexpr int kRowsInBanks = 8;
  tile::LayoutAttr layout = stepLayout();
  auto halfWarp = tile::LayoutAttr::get(layout.getContext(), layout.getRegisters(),
                                        layout.getThreads().take_front(kLaneBits - 1));
  bool hasConflicts = llvm::any_of(order, [&](Axis axis) {
    return perThread(axis) > 1 && halfWarp.extent(nameOf(axis)) > kRowsInBanks;
  });
  hasTransposedBuffers = !hasConflicts && unrolling() >= kVectorWords &&
                         sharedBytes(target) <= std::min(target.sharedBytes, kUsualSharedBytes);
}

//===--- Runs of steps ---===//

int SerialSchedule::unrolling() const {
  if (!isGrouped && work.replayed == 0)
    return 1;
  int64_t held = std::max<int64_t>(1, registers) * std::max(work.replayed, 1);
  // With waypoints a short run costs no more replayed steps than a long one. So a run has room to
  // keep a second tile for each state, such as its decay, instead of computing that twice.
  if (work.replayed != 0 && hasTransposedBuffers)
    held *= 2;
  auto ops = static_cast<int64_t>(scan.getBody()->getOperations().size());
  int64_t tokens =
      std::min({kUnrolledRegisters / held, kUnrolledOps / ops, kMostUnrolled, int64_t{group}});
  return static_cast<int>(llvm::bit_floor<uint64_t>(std::max<int64_t>(tokens, 1)));
}

//===--- The whole schedule ---===//

SerialSchedule::SerialSchedule(FuncOp func)
    : axes(func), scan(cast<ScanOp>(findRecurrence(func))), work(plan::Work::of(func)),
      strip(func.stripHeads()), isForDecode(func->hasAttr(plan::kDecodeAttribute)) {
  // A group's layout follows the strides of the input with the most elements for each token and
  // head.
  int64_t most = 0;
  for (auto input : func.getOps<InputOp>()) {
    hasWholeStrips |= strip > 1 && !BoundTensor(input).group.empty();
    int64_t elements = AxisSet{kHead, kTime}.within(axes.of(input)) ? 1 : 0;
    for (Axis axis : axes.of(input).features().list())
      elements *= axes.size(axis);
    if (BindingAttr binding = BoundTensor(input).binding; elements > most) {
      most = elements;
      isTimeMajor = binding.getUnitAxis() == axes.name(kTime);
      if (binding.getUnitAxis() == axes.name(kHead))
        headsInLane =
            std::min(binding.getAlignment(), kLeastAsyncCopyBytes) / bytesOf(binding.getDtype());
    }
  }
  func.walk([&](ApplyOp op) { applied = op; });
}

SerialSchedule SerialSchedule::choose(FuncOp func, const Target &target) {
  if (SerialSchedule grouped(func); !grouped.applied && !grouped.isForDecode) {
    grouped.classifyValues();
    grouped.spreadOverThreads(func, target);
    if (grouped.fitGroup(target)) {
      grouped.chooseBuffers(target);
      return grouped;
    }
  }
  SerialSchedule plain(func);
  plain.isGrouped = false;
  if (plain.work.span != 0 && !plain.work.parallel)
    plain.group = plain.work.span;
  plain.spreadOverThreads(func, target);
  return plain;
}

plan::SerialAttr SerialSchedule::toAttribute() const {
  Builder b(scan.getContext());
  SmallVector<Attribute> names;
  SmallVector<int64_t> counts;
  for (Axis axis : order) {
    names.push_back(nameOf(axis));
    counts.push_back(int64_t{1} << bits.at(axis));
  }
  return plan::SerialAttr::get(b.getContext(), threads(), b.getArrayAttr(names),
                               b.getI64ArrayAttr(counts), divided ? nameOf(*divided) : nullptr,
                               dividedRun, group, isGrouped, isTimeMajor, 1 << innerBits);
}

std::optional<SerialSchedule> SerialSchedule::of(FuncOp func, plan::SerialAttr attribute,
                                                 const Target &target) {
  SerialSchedule result(func);
  result.threadBits = static_cast<int>(llvm::Log2_32(attribute.getThreads()));
  result.innerBits = static_cast<int>(llvm::Log2_32(attribute.getInnerLanes()));
  result.dividedRun = attribute.getDividedRun();
  result.group = attribute.getGroup();
  result.isGrouped = attribute.getGrouped();
  result.isTimeMajor = attribute.getTimeMajor();
  // States are saved only between groups.
  if (result.work.span != 0 && !result.work.parallel && result.group > result.work.span)
    return std::nullopt;
  if (result.isGrouped)
    result.classifyValues();

  Shapes shapes = result.findShapes(func);
  AxisSet listed;
  for (auto [name, count] : llvm::zip(attribute.getAxes().getAsValueRange<StringAttr>(),
                                      attribute.getThreadsAlong().getAsValueRange<IntegerAttr>())) {
    std::optional<Axis> axis = result.axes.find(name);
    if (!axis || listed.has(*axis))
      return std::nullopt;
    listed = listed | AxisSet{*axis};
    result.order.push_back(*axis);
    result.bits[*axis] = static_cast<int>(count.logBase2());
  }
  if (StringAttr name = attribute.getDivided()) {
    result.divided = result.axes.find(name);
    AxisSet allowed = result.work.rows ? listed : shapes.independent & listed;
    if (!result.divided || !allowed.has(*result.divided))
      return std::nullopt;
  }
  if (result.work.rows &&
      (attribute.getDivided() != result.work.rows || result.dividedExtent() != kDividedExtent))
    return std::nullopt;
  if (listed != shapes.used)
    return std::nullopt;
  result.registers = result.registersFor(result.largestTile(shapes));
  if (result.registers > kMostRegisters)
    return std::nullopt;
  result.chooseBuffers(target);
  return result;
}

/// Replaying from the span's start takes span / (2 · run) steps for each token.
bool SerialSchedule::storesWaypoints() const {
  return work.replayed != 0 && !hasTransposedBuffers && unrolling() < kMostUnrolled;
}

bool SerialSchedule::peelsFirstToken(const Target &target) const {
  return isForDecode && !target.vulkan && work.span == 0 && !work.reverse && !applied &&
         threads() <= kMostDecodeThreads;
}

int SerialSchedule::blocksPerSm() const {
  if (threadBits != kUsualThreadBits)
    return 1;
  if (work.parallel && isGrouped && !stepwise.empty() && groupElements <= kVectorElements)
    return kBlocksAt64Registers;
  if (work.parallel || (isForDecode && registers <= kUsualRegisters))
    return kBlocksAt128Registers;
  if (registers > kStripRegisters)
    return 1;
  // Small states hide their latency only among many warps, but a replay needs more registers.
  return work.replayed != 0 ? kBlocksAt128Registers : kBlocksAt96Registers;
}

int SerialSchedule::mostSharedBytes(int blocksPerSm, const Target &target) {
  int share = blocksPerSm > 1 ? target.sharedBytesFor(blocksPerSm) : 0;
  return std::min(target.sharedBytes, std::max(share, kUsualSharedBytes));
}

bool SerialSchedule::canMove(Operation *op) const {
  bool hasTokens = axes.of(op->getResult(0)).has(kTime);
  bool isForGroup = isGrouped && hasTokens && !stepwise.contains(op->getResult(0));
  if (isa<GatherOp>(op))
    return strip == 1 && (isForGroup || !hasTokens);
  return isa<RotateOp>(op) && isForGroup && !isTimeMajor;
}

/// The states, the sums over tokens and the matrices that all tokens share stay in registers from
/// the first token to the last. A step also has a few temporaries as large as its largest tile.
bool SerialSchedule::spills(FuncOp func) const {
  constexpr int kRegistersOfSm = 65536, kMostOfThread = 255;
  int64_t held = 0;
  for (Value state : scan.getStates())
    held += registersFor(axes.of(state) & axes.tiled());
  for (Operation &op : *func.getBody())
    if (auto dims = op.getAttrOfType<ArrayAttr>("dims");
        dims && !axes.of(dims).has(kTime) && touchedBy(&op, axes).size() > 1 &&
        llvm::any_of(op.getUsers(), [&](Operation *user) { return scan->isProperAncestor(user); }))
      held += registersFor(touchedBy(&op, axes));
  int available = std::min(kRegistersOfSm / threads(), kMostOfThread);
  return held >= available || registers > std::max(available / 2, kLargeRegisters);
}

bool addSerialVariant(plan::StageOp stage, const Target &target) {
  OwningOpRef<FuncOp> copy = stage.getFunction().clone();
  FuncOp func = *copy;
  // Neither rewrite can fail, since no output changes.
  foldExponentScales(func);
  std::ignore = normalize(func);
  // Such a stage is bound by its instructions, and every matrix of its step is in registers.
  if (plan::Work::of(func).rows)
    mergeSums(func, /*mostElements=*/INT64_MAX);
  SerialSchedule schedule = SerialSchedule::choose(func, target);
  // A rotation or a gather that cannot be emitted as it is must be expanded into sums. That may
  // move another into the steps, so either all are expanded or none.
  WalkResult rotations = func.walk([&](Operation *op) {
    bool needsExpansion = isa<RotateOp, TwistOp, GatherOp>(op) && !schedule.canMove(op);
    return needsExpansion ? WalkResult::interrupt() : WalkResult::advance();
  });
  if (rotations.wasInterrupted()) {
    std::ignore = expandToSums(func);
    schedule = SerialSchedule::choose(func, target);
  }
  // A strip and a block's rows have small values, and the operand of a `rec.apply` has a buffer of
  // its own.
  bool isRequired = schedule.strip > 1 || schedule.work.rows || schedule.applied;
  if (schedule.sharedBytes(target) > target.sharedBytes || schedule.registers > kMostRegisters ||
      (!isRequired && schedule.spills(func)))
    return false;

  VariantFields fields{.schedule = schedule.toAttribute(), .blocksPerSm = schedule.blocksPerSm()};
  fields.notes.push_back("one token at a time, for " + std::to_string(schedule.strip) + " of " +
                         func.getHeadAxis().str() + " in a block");
  if (schedule.isGrouped)
    fields.notes.push_back("what no state needs is computed for " + std::to_string(schedule.group) +
                           " tokens at once");
  addVariant(stage, func, fields);
  return true;
}

} // namespace recurc::schedule
