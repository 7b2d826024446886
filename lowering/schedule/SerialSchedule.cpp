#include "lowering/schedule/SerialSchedule.h"

#include "lowering/rec/Rewrites.h"
#include "lowering/schedule/Variants.h"
#include "lowering/support/BoundTensor.h"
#include "lowering/support/Types.h"

using namespace mlir;
using namespace recurc::rec;
using recurc::tile::LayoutAttr;

namespace recurc::schedule {
namespace {

using tile::kLaneBits;
constexpr int kUsualBits = 7;
constexpr int kStripRegisters = 4, kUsualRegisters = 32, kGroupRegisters = 16, kVectorElements = 8;
/// Past this many elements of one value in a thread, nearly all of them would be spilled.
constexpr int64_t kMostRegisters = 1024;
/// Leaves room for several blocks on a multiprocessor.
constexpr int kUsualSharedBytes = 44 * 1024;

/// The axes of an op's operands and results together.
AxisSet touchedBy(Operation *op, AxisAnalysis &axes) {
  if (isa<RotateOp, ApplyOp>(op)) // no tile has both its axes
    return axes.of(op->getResult(0)) & axes.tiled();
  AxisSet touched;
  for (Value value : llvm::concat<Value>(op->getOperands(), op->getResults()))
    touched = touched | axes.of(value);
  if (auto output = dyn_cast<OutputOp>(op))
    touched = touched | axes.of(output.getDims());
  return touched & axes.tiled();
}

} // namespace

int SerialSchedule::perThread(Axis axis) const {
  if (axis == split)
    return splitRun;
  // An even count keeps each pair of partners in one thread.
  auto count = static_cast<int>(llvm::divideCeil(axes.size(axis), 1 << bits.at(axis)));
  return count > 1 ? count + count % 2 : 1;
}

int SerialSchedule::groupBits(Axis axis) const {
  return std::min<int>(innerBits, llvm::Log2_32_Ceil(extent(axis)));
}

int SerialSchedule::columns(AxisSet has) const {
  SmallVector<Axis> inner = (has & axes.tiled()).list();
  if (inner.empty())
    return 1;
  int lanes = 1 << groupBits(inner[0]);
  return static_cast<int>(
      llvm::alignTo(extent(inner[0]), extent(inner[0]) > lanes ? 2 * lanes : lanes));
}

/// Where a warp's lanes lie along tokens, rows that start in different banks save it time.
int SerialSchedule::pitch(AxisSet has) const {
  SmallVector<Axis> inner = (has & axes.tiled()).list();
  if (!isTimeMajor || columns(has) % 8 != 0)
    return columns(has);
  return columns(has) + (columns(has) <= kWarpSize ? std::gcd(perThread(inner[0]), 4) : 4);
}

int SerialSchedule::partsOf(Value value) const {
  auto sum = value.getDefiningOp<ContractOp>();
  if (!sum || !exported.contains(value) || llvm::any_of(value.getUsers(), [&](Operation *user) {
        return isa<YieldOp>(user)
                   ? llvm::is_contained(scan.getNextStates(), value)
                   : user->getNumResults() == 1 && stepwise.contains(user->getResult(0));
      }))
    return 1;
  int used = 0;
  for (Axis axis : order)
    used += bits.at(axis);
  Axis axis = axes.axis(sum.getAxis());
  bool ownsAllWarps =
      axis == order.back() && used == threadBits && used - bits.at(axis) <= kLaneBits;
  return ownsAllWarps ? threads() >> kLaneBits : 1;
}

int SerialSchedule::bufferBytes(Value value) const {
  return static_cast<int>(llvm::alignTo(4 * partsOf(value) * group * pitch(axes.of(value)), 16));
}

SerialSchedule::Shapes SerialSchedule::findShapes(FuncOp func) const {
  std::set<AxisSet> shapes{{}};
  AxisSet used, free = axes.allFeatures();
  func.getBody()->walk([&](Operation *op) {
    for (StringRef key : {"axis", "along", "angleAxis"})
      if (auto name = op->getAttrOfType<StringAttr>(key))
        free = free - AxisSet{axes.axis(name)};
    if (auto output = dyn_cast<OutputOp>(op))
      free = free & axes.of(output.getDims());
    if (isa<ScanOp, YieldOp>(op) || (applied && op == applied.getMatrix().getDefiningOp()))
      return;
    used = used | touchedBy(op, axes);
    auto output = dyn_cast<OutputOp>(op);
    if (!isGrouped || touchedBy(op, axes).size() > 1 ||
        (output ? !axes.of(output.getValue()).has(kTime) : stepwise.contains(op->getResult(0))))
      shapes.insert(touchedBy(op, axes));
  });
  for (Value state : scan.getStates()) {
    used = used | *shapes.insert(axes.of(state) & axes.tiled()).first;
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

void SerialSchedule::spread(FuncOp func, const Target &target) {
  bits.clear();
  threadBits = 0;
  Shapes shapes = findShapes(func);
  if (!shapes.independent.empty() && strip == 1)
    split = shapes.independent.list().back();
  // Summed features take the low bits, so that their sums stay within a warp where they can.
  order = shapes.used.list();
  std::ranges::sort(order, {},
                    [&](Axis axis) { return std::pair(axis == split || axis == kHead, axis); });
  for (Axis axis : order)
    threadBits += bits[axis] = axis == kHead ? static_cast<int>(llvm::Log2_32(strip)) : 0;
  // Where sums run along both heads and features, a thread that has two heads shuffles less.
  if (work.replayed != 0 && isGrouped && strip > 1 && order.size() > 1)
    --threadBits, --bits[kHead];

  if (applied) { // a thread takes one row of the matrix, and uses each entry several times
    Axis rows = axes.axis(applied.getAlong());
    splitRun = kVectorElements;
    threadBits += bits[rows] = static_cast<int>(
        llvm::Log2_64_Ceil(std::min<int64_t>(axes.size(rows), target.mostThreads)));
  } else if (isForDecode && strip == 1) {
    followMemory(func);
  }

  // Doubles the threads along the longest axis of the largest value, until values are small enough.
  auto shrinkTo = [&](int64_t wanted, int mostBits) {
    while (true) {
      AxisSet largest = largestTile(shapes);
      registers = registersFor(largest);
      if (registers <= wanted || threadBits >= mostBits || threads() >= target.mostThreads)
        return;
      ++bits[std::ranges::max(largest.list(), {}, [&](Axis axis) { return perThread(axis); })];
      ++threadBits;
    }
  };
  if (strip > 1)
    shrinkTo(kStripRegisters, kUsualBits + 1);
  shrinkTo(work.replayed != 0 ? kUsualRegisters / 2 : kUsualRegisters, INT_MAX);
  for (; split && !applied && threadBits < kUsualBits && extent(*split) < axes.size(*split);
       ++threadBits)
    ++bits[*split];
  shrinkTo(1, kLaneBits);
  threadBits = std::max(
      threadBits, work.parallel ? kUsualBits : std::countr_zero<unsigned>(target.leastThreads));
}

void SerialSchedule::followMemory(FuncOp func) {
  constexpr int kVectorBytes = 16, kLineBits = 3, kRows = 8;
  for (Operation &op : *func.getBody()) {
    if (!isa<InputOp, OutputOp>(op))
      continue;
    BoundTensor tensor(&op);
    std::optional<Axis> unit = axes.find(tensor.binding.getUnitAxis());
    if (axes.of(tensor.dims).has(kTime) || axes.of(tensor.dims).features().size() < 2 || !unit ||
        !bits.contains(*unit))
      continue;
    int run = kVectorBytes / bytesOf(tensor.binding.getDtype());
    splitRun = unit == split ? run : kRows * 4 / run;
    // Where nothing sums along the axis, a line of the cache is enough, and leaves more blocks.
    threadBits += bits[*unit] =
        std::min<int>(llvm::Log2_64_Ceil(llvm::divideCeil(axes.size(*unit), run)),
                      unit == split ? kLineBits : kLaneBits);
    auto *place = llvm::find(order, *unit);
    std::rotate(order.begin(), place, place + 1);
    return;
  }
}

bool SerialSchedule::isWide(Value value) const {
  Operation *op = value.getDefiningOp();
  return op != nullptr && touchedBy(op, axes).size() > 1;
}

void SerialSchedule::divide() {
  DenseMap<Value, bool> known;
  std::function<bool(Value)> isDependent = [&](Value value) {
    if (auto found = known.find(value); found != known.end())
      return found->second;
    Operation *op = value.getDefiningOp();
    bool result = op == nullptr || isWide(value) || llvm::any_of(op->getOperands(), isDependent);
    return known[value] = result;
  };
  std::function<void(Value)> needInStep = [&](Value value) {
    Operation *op = value.getDefiningOp();
    if (!isDependent(value) && value.getType().isF32()) {
      if (axes.of(value).has(kTime))
        staged.insert(value);
    } else if (stepwise.insert(value).second && op != nullptr) {
      llvm::for_each(op->getOperands(), needInStep);
    }
  };
  DenseSet<Value> seen;
  SmallVector<Value> late;
  std::function<void(Value)> findWide = [&](Value value) {
    if (!isDependent(value) || !seen.insert(value).second)
      return;
    if (!value.getDefiningOp() || isWide(value))
      needInStep(value);
    else
      llvm::for_each(value.getDefiningOp()->getOperands(), findWide);
  };
  std::function<void(Value)> needInGroup = [&](Value value) {
    if (stepwise.contains(value) && value.getType().isF32())
      exported.insert(value);
    else if (isDependent(value) && seen.insert(value).second)
      llvm::for_each(value.getDefiningOp()->getOperands(), needInGroup);
  };

  llvm::for_each(scan.getNextStates(), needInStep);
  for (auto [value, result] : llvm::zip(scan.getYieldedOutputs(), scan.getOutputs())) {
    bool isWideOutput = touchedBy(*result.user_begin(), axes).size() > 1;
    isWideOutput ? needInStep(value) : findWide(late.emplace_back(value));
  }
  seen.clear();
  llvm::for_each(late, needInGroup);
}

bool SerialSchedule::fit(int sharedBytes) {
  int widest = 1;
  for (Axis axis : order)
    widest = std::max(widest, extent(axis));
  // Where a token has only a few numbers, each thread takes all of one token's.
  bool isThin = work.parallel && strip == 1 && widest <= (isTimeMajor ? kGroupRegisters : 1);
  for (group = work.replayed != 0 ? work.span : isThin ? threads() : 32; group >= 4; group /= 2) {
    if (work.span != 0 && !work.parallel)
      group = std::min(group, work.span);

    innerBits = isTimeMajor ? std::min<int>(llvm::Log2_32_Ceil(widest), kLaneBits)
                            : std::min<int>(llvm::Log2_32_Ceil(llvm::divideCeil(
                                                widest, strip > 1 ? headsInLane : kVectorElements)),
                                            kLaneBits);
    innerBits = std::max(isThin ? 0 : innerBits, std::min(threadBits - tokenBits(), kLaneBits));
    int bytes = 4 * threads();
    for (Value value : llvm::concat<const Value>(staged, exported))
      bytes += bufferBytes(value);
    groupElements = llvm::divideCeilSigned(int64_t{group} * widest, threads());
    if (bytes <= std::min(sharedBytes, kUsualSharedBytes) && groupElements <= kGroupRegisters)
      return true;
    if (work.replayed != 0)
      break;
  }
  return false;
}

SerialSchedule::SerialSchedule(FuncOp func)
    : axes(func), scan(cast<ScanOp>(findRecurrence(func))), work(plan::Work::of(func)),
      strip(func.stripHeads()), isForDecode(func->hasAttr(plan::kDecodeAttribute)) {
  // The input with the most to read decides.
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
        headsInLane = std::min(binding.getAlignment(), 4) / bytesOf(binding.getDtype());
    }
  }
  func.walk([&](ApplyOp op) { applied = op; });
}

SerialSchedule SerialSchedule::choose(FuncOp func, const Target &target) {
  if (SerialSchedule grouped(func); !grouped.applied && !grouped.isForDecode) {
    grouped.divide();
    grouped.spread(func, target);
    if (grouped.fit(target.sharedBytes))
      return grouped;
  }
  SerialSchedule plain(func);
  plain.isGrouped = false;
  if (plain.work.span != 0 && !plain.work.parallel)
    plain.group = plain.work.span;
  plain.spread(func, target);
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
                               b.getI64ArrayAttr(counts), split ? nameOf(*split) : nullptr,
                               splitRun, group, isGrouped, isTimeMajor, 1 << innerBits);
}

std::optional<SerialSchedule> SerialSchedule::of(FuncOp func, plan::SerialAttr attribute) {
  SerialSchedule result(func);
  result.threadBits = static_cast<int>(llvm::Log2_32(attribute.getThreads()));
  result.innerBits = static_cast<int>(llvm::Log2_32(attribute.getInnerLanes()));
  result.splitRun = attribute.getDividedRun();
  result.group = attribute.getGroup();
  result.isGrouped = attribute.getGrouped();
  result.isTimeMajor = attribute.getTimeMajor();
  if (result.isGrouped)
    result.divide();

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
  if (StringAttr divided = attribute.getDivided()) {
    result.split = result.axes.find(divided);
    if (!result.split || !(shapes.independent & listed).has(*result.split))
      return std::nullopt;
  }
  if (listed != shapes.used)
    return std::nullopt;
  result.registers = result.registersFor(result.largestTile(shapes));
  return result.registers <= kMostRegisters ? std::optional(result) : std::nullopt;
}

int SerialSchedule::blocksPerSm() const {
  // Small states hide their latency only among many warps, but a replay needs the registers.
  if (threadBits != kUsualBits)
    return 1;
  if (work.parallel && isGrouped && !stepwise.empty() && groupElements <= kVectorElements)
    return 8;
  if (work.parallel || (isForDecode && registers <= kUsualRegisters))
    return 4;
  return registers > kStripRegisters ? 1 : work.replayed != 0 ? 4 : 5;
}

int SerialSchedule::mostSharedBytes(int blocksPerSm, const Target &target) {
  int share = blocksPerSm > 1 ? target.sharedBytesFor(blocksPerSm) : 0;
  return std::min(target.sharedBytes, std::max(share, kUsualSharedBytes));
}

StringAttr SerialSchedule::nameOf(Axis axis) const {
  return StringAttr::get(scan.getContext(), axes.name(axis));
}

LayoutAttr SerialSchedule::stepLayout() const {
  SmallVector<tile::Digit> own, lanes;
  for (Axis axis : order) {
    own.push_back({nameOf(axis), perThread(axis), 1});
    for (int bit = 0; bit < bits.at(axis); ++bit)
      lanes.push_back({nameOf(axis), 2, own.back().count << bit});
  }
  // A wide load from shared memory costs double, unless lanes i and i ^ 1 or i ^ 2 share it.
  if (auto *other = llvm::find_if(lanes, [&](tile::Digit x) { return x.axis != lanes[0].axis; });
      isGrouped && other != lanes.end() && other - lanes.begin() < kLaneBits)
    std::rotate(lanes.begin() + 1, other, other + 1);
  lanes.resize(threadBits);
  return LayoutAttr::of(scan.getContext(), own, lanes);
}

/// Every inner axis takes the same lane bits, so that values without one agree on their layout.
LayoutAttr SerialSchedule::layOutGroup(AxisSet has, int rowBits, bool byTokens) const {
  StringAttr time = nameOf(kTime);
  SmallVector<tile::Digit> held, inner(rowBits), tokens(threadBits - rowBits);
  for (Axis axis : (has & axes.tiled()).list()) {
    int taken = std::min(rowBits, groupBits(axis));
    held.push_back({nameOf(axis), columns({axis}) >> taken, 1});
    for (int bit = 0; bit < taken; ++bit)
      inner[bit] = {nameOf(axis), 2, held.back().count << bit};
  }
  // Where tokens are contiguous in memory, a thread's own are neighbours.
  int lanes = std::min(group, 1 << tokens.size()), own = group / lanes;
  for (int bit = 0; 1 << bit < lanes; ++bit)
    tokens[bit] = {time, 2, (byTokens ? own : 1) << bit};
  held.push_back({time, own, byTokens ? 1 : lanes});
  if (byTokens)
    std::swap(inner, tokens);
  inner.append(tokens);
  return LayoutAttr::of(scan.getContext(), held, inner);
}

LayoutAttr SerialSchedule::groupLayout(AxisSet has) const {
  return layOutGroup(has, innerBits, isTimeMajor);
}

LayoutAttr SerialSchedule::rowLayout(AxisSet has) const {
  return layOutGroup(has, std::min(innerBits, std::max(threadBits - tokenBits(), 0)), false);
}

bool SerialSchedule::canRotate(Operation *op) const {
  return isa<RotateOp>(op) && isGrouped && !isTimeMajor && axes.of(op->getResult(0)).has(kTime) &&
         !stepwise.contains(op->getResult(0));
}

std::optional<Obstacle> addSerialVariant(plan::StageOp stage, const Target &target) {
  FuncOp func = stage.getFunction();
  // Neither rewrite can fail, since no output changes.
  foldExponentScales(func);
  std::ignore = normalize(func);
  SerialSchedule schedule = SerialSchedule::choose(func, target);
  // Expanding one rotation may move another into the steps, so they are expanded all or none.
  WalkResult rotations = func.walk([&](Operation *op) {
    bool needsExpansion = isa<RotateOp, TwistOp>(op) && !schedule.canRotate(op);
    return needsExpansion ? WalkResult::interrupt() : WalkResult::advance();
  });
  if (rotations.wasInterrupted()) {
    std::ignore = expandToSums(func);
    schedule = SerialSchedule::choose(func, target);
  }
  if (schedule.registers > kMostRegisters)
    return Obstacle{schedule.scan.getLoc(), "one head's values are too large for a block's "
                                            "registers; use smaller feature sizes, or the CPU"};

  VariantFields fields{.schedule = schedule.toAttribute(), .blocksPerSm = schedule.blocksPerSm()};
  fields.notes.push_back("one token at a time, for " + std::to_string(schedule.strip) + " of " +
                         func.getHeadAxis().str() + " in a block");
  if (schedule.isGrouped)
    fields.notes.push_back("what no state needs is computed for " + std::to_string(schedule.group) +
                           " tokens at once");
  addVariant(stage, func, fields);
  return std::nullopt;
}

} // namespace recurc::schedule
