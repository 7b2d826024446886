// What follows from a serial schedule once it is chosen: the sizes of its buffers in shared memory,
// and the layouts of its tiles. SerialSchedule.h introduces the terms.
#include "lowering/schedule/Gathers.h"
#include "lowering/schedule/SerialSchedule.h"

using namespace mlir;
using namespace recurc::rec;
using recurc::tile::kLaneBits;
using recurc::tile::LayoutAttr;

namespace recurc::schedule {
namespace {

/// A decode has one token, so nothing hides its barriers, and it exchanges several values at once.
constexpr int kDecodeScratchWords = 4;
/// Shared memory has this many banks, of one word each.
constexpr int kBanks = 32;

/// Orders a warp's lane bits so that each goes to the axis of which the bits before it cover least.
/// Half a warp then reads few rows of a transposed buffer, and adjacent ones.
void interleave(MutableArrayRef<tile::Digit> lanes) {
  auto byStride = [](tile::Digit x) { return std::pair(x.stride, x.axis.getValue()); };
  std::ranges::sort(lanes, {}, byStride);
}

} // namespace

//===--- Extents and buffers ---===//

int SerialSchedule::perThread(Axis axis) const {
  if (axis == divided)
    return dividedRun;
  // Round up to an even count, so that entries 2r and 2r + 1, which `rec.partner` swaps, are in one
  // thread.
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
  // Every lane gets the same number of elements, and an even number if it gets several.
  int lanes = 1 << groupBits(inner[0]);
  return static_cast<int>(
      llvm::alignTo(extent(inner[0]), extent(inner[0]) > lanes ? 2 * lanes : lanes));
}

/// The parts of a sum across warps go to an output that is contiguous along their inner axis, so
/// they keep a row for each token.
bool SerialSchedule::isTransposed(Value value) const {
  return hasTransposedBuffers && partsOf(value) == 1;
}

/// In a time-major layout, a warp's lanes access one column in successive rows. If rows were a
/// multiple of 8 words apart, many lanes would hit the same bank. So rows are padded, by a number
/// of words that keeps the steps' vector loads aligned. The same holds for the steps' own accesses
/// to a transposed buffer.
int SerialSchedule::pitch(Value value) const {
  if (isTransposed(value))
    return group + kVectorWords;
  AxisSet has = axes.of(value);
  SmallVector<Axis> inner = (has & axes.tiled()).list();
  bool isReadByRows =
      hasTransposedBuffers && llvm::all_of(value.getUsers(), llvm::IsaPred<YieldOp>);
  if (!isTimeMajor || isReadByRows || columns(has) % 8 != 0)
    return columns(has);
  if (columns(has) <= kWarpSize)
    return columns(has) + std::gcd(perThread(inner[0]), kVectorWords);
  return columns(has) + kVectorWords;
}

int SerialSchedule::partElements(Value value) const {
  return (isTransposed(value) ? columns(axes.of(value)) : group) * pitch(value);
}

bool SerialSchedule::isDeferredSum(Value value) const {
  auto needsItInStep = [&](Operation *user) {
    if (isa<YieldOp>(user))
      return llvm::is_contained(scan.getNextStates(), value);
    return user->getNumResults() == 1 && stepwise.contains(user->getResult(0));
  };
  return value.getDefiningOp<ContractOp>() && passedOut.contains(value) &&
         llvm::none_of(value.getUsers(), needsItInStep);
}

int SerialSchedule::partsOf(Value value) const {
  if (!isDeferredSum(value))
    return 1;
  int used = 0;
  for (Axis axis : order)
    used += bits.at(axis);
  Axis axis = axes.axis(value.getDefiningOp<ContractOp>().getAxis());
  // A warp's number must be a position along the summed axis, and along no other.
  bool ownsAllWarps =
      axis == order.back() && used == threadBits && used - bits.at(axis) <= kLaneBits;
  return ownsAllWarps ? threads() >> kLaneBits : 1;
}

int SerialSchedule::bufferBytes(Value value) const {
  int elements = partsOf(value) * partElements(value);
  return static_cast<int>(llvm::alignTo(elements, kVectorWords) * sizeof(float));
}

int SerialSchedule::scratchWords(const Target &target) const {
  // So does a step whose lanes all lie along one axis, since it sums the other across its warps.
  bool sumsAcrossWarps = strip == 1 && order.size() > 1 && bits.at(order.front()) == kLaneBits &&
                         !divided && !work.parallel;
  return peelsFirstToken(target) || sumsAcrossWarps ? kDecodeScratchWords : 1;
}

int SerialSchedule::sharedBytes(const Target &target) const {
  int words = scratchWords(target) * threads();
  if (applied)
    words += static_cast<int>(
        llvm::alignTo(extent(axes.axis(applied.getAlong())) * dividedExtent(), kVectorWords));
  int bytes = words * static_cast<int>(sizeof(float));
  for (Value value : llvm::concat<const Value>(passedIn, passedOut))
    bytes += bufferBytes(value);
  return bytes + gatherBytes(cast<FuncOp>(scan->getParentOp()), axes, isGrouped ? group : 1,
                             [&](Axis axis) { return columns({axis}); });
}

//===--- Layouts ---===//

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
  if (hasTransposedBuffers)
    interleave(MutableArrayRef(lanes).take_front(kLaneBits));
  // A vector load from shared memory takes twice as long, unless lane i reads the same address as
  // lane i ^ 1 or lane i ^ 2. So lane bits 0 and 1 get different axes: a value that is passed in
  // has only one axis, and is then the same across one of those bits.
  auto *other = llvm::find_if(lanes, [&](tile::Digit x) { return x.axis != lanes[0].axis; });
  if (isGrouped && other != lanes.end() && other - lanes.begin() < kLaneBits)
    std::rotate(lanes.begin() + 1, other, other + 1);
  // Any thread bits that are left over hold copies.
  lanes.resize(threadBits);
  return LayoutAttr::of(scan.getContext(), own, lanes);
}

/// `rowBits` of a thread's number lie along the value's inner axis, and the rest along T. With
/// `byTokens`, T gets the low bits. Every inner axis gets the same bits, so that a value along T
/// alone has one layout, whatever it is combined with.
LayoutAttr SerialSchedule::layOutGroup(AxisSet has, int rowBits, bool byTokens) const {
  StringAttr time = nameOf(kTime);
  SmallVector<tile::Digit> held, inner(rowBits), tokens(threadBits - rowBits);
  for (Axis axis : (has & axes.tiled()).list()) {
    int taken = std::min(rowBits, groupBits(axis));
    held.push_back({nameOf(axis), columns({axis}) >> taken, 1});
    for (int bit = 0; bit < taken; ++bit)
      inner[bit] = {nameOf(axis), 2, held.back().count << bit};
    // Eight lanes move their vectors together. With 16 tokens those are two rows of a transposed
    // buffer, 20 words apart, and rows r and r + 4 are the nearest two that share no bank.
    if (byTokens && hasTransposedBuffers && group == kBanks / 2 && held.back().count == 1 &&
        taken > 2)
      std::rotate(inner.begin(), inner.begin() + 2, inner.begin() + 3);
  }
  // Where a tensor or a buffer is contiguous along T, each thread's tokens are consecutive, so that
  // it can move them as a vector.
  bool isConsecutive = byTokens || hasTransposedBuffers;
  int lanes = std::min(group, 1 << tokens.size()), own = group / lanes;
  for (int bit = 0; 1 << bit < lanes; ++bit)
    tokens[bit] = {time, 2, (isConsecutive ? own : 1) << bit};
  held.push_back({time, own, isConsecutive ? 1 : lanes});
  if (byTokens)
    std::swap(inner, tokens);
  inner.append(tokens);
  return LayoutAttr::of(scan.getContext(), held, inner);
}

LayoutAttr SerialSchedule::groupLayout(AxisSet has) const {
  return layOutGroup(has, innerBits, /*byTokens=*/isTimeMajor);
}

LayoutAttr SerialSchedule::rowLayout(AxisSet has) const {
  return layOutGroup(has, std::min(innerBits, std::max(threadBits - tokenBits(), 0)),
                     /*byTokens=*/false);
}

} // namespace recurc::schedule
