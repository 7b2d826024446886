// The cost model of a convolution. It is bound by memory, so the aim is wide accesses along the
// contiguous axis, and enough blocks on an SM to keep many of them in flight.
#include "lowering/schedule/StreamSchedule.h"

#include "dialect/rec/Axes.h"
#include "lowering/support/BoundTensor.h"
#include "lowering/support/Types.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::schedule {
namespace {

/// The widest access of a thread.
constexpr int kVectorBytes = 16;
/// A thread keeps the weights of all its channels in registers, and takes fewer channels rather
/// than more registers than this.
constexpr int kMostChannels = 4, kWeightRegisters = 32;
constexpr int kMostTaps = 512;
/// The code of a backward pass grows with the taps times the tokens that it takes at once, so a
/// filter longer than this takes only kTokensAtEdge.
constexpr int kMostTapsWithLongTiles = 16;
/// A filter this short leaves registers for several blocks on an SM: five, or four where a thread
/// holds twice the tokens. A longer one gets all the registers that it needs.
constexpr int kMostTapsWithManyBlocks = 4, kBlocksWithShortTiles = 5, kBlocksWithLongTiles = 4;

StreamSchedule chooseForward(FuncOp func, int taps) {
  AxisAnalysis axes(func);
  StreamSchedule schedule;
  int narrowest = kVectorBytes;
  bool isGrouped = false;
  for (auto input : func.getOps<InputOp>()) {
    BoundTensor tensor(input);
    isGrouped |= !tensor.group.empty();
    if (axes.of(tensor.dims).has(kTime)) {
      schedule.isTimeMajor |= tensor.binding.getUnitAxis() == axes.name(kTime);
      narrowest = std::min(narrowest, bytesOf(tensor.binding.getDtype()));
    }
  }
  if (schedule.isTimeMajor) {
    // Two vectors fill a sector of 32 bytes.
    schedule.tokens = schedule.run = 2 * kVectorBytes / narrowest;
  } else if (!isGrouped) {
    schedule.channels = kMostChannels;
    while (schedule.channels > 1 && schedule.channels * taps > kWeightRegisters)
      schedule.channels /= 2;
  }
  // Only a sequence's first thread may read the state, since it may overwrite it too. So the second
  // thread's history has to lie within the first one's run.
  schedule.run = static_cast<int>(llvm::alignTo(std::max(schedule.run, taps), schedule.tokens));
  return schedule;
}

StreamSchedule chooseBackward(FuncOp func, int taps) {
  StreamSchedule schedule = chooseForward(func, taps);
  // Each tile reads the inputs before it again. A tile of twice the tokens does so half as often,
  // and gets its registers from taking half the channels.
  if (!schedule.isTimeMajor) {
    schedule.channels = std::max(schedule.channels / 2, 1);
    schedule.tokens *= 2;
  }
  if (taps > kMostTapsWithLongTiles)
    schedule.tokens = kTokensAtEdge;
  schedule.run = plan::Work::of(func).span;
  return schedule;
}

} // namespace

std::optional<Obstacle> addStreamingVariant(plan::StageOp stage) {
  FuncOp func = stage.getFunction();
  auto conv = cast<ConvOp>(findRecurrence(func));
  AxisAnalysis axes(func);
  auto taps = static_cast<int>(axes.size(axes.axis(conv.getTapAxis())));
  if (taps > kMostTaps)
    return Obstacle{conv.getLoc(),
                    llvm::formatv("on a GPU, a convolution has at most {0} taps, since "
                                  "they stay in registers; use the CPU",
                                  kMostTaps)};
  bool isBackward = plan::Work::of(func).parallel;
  StreamSchedule schedule = isBackward ? chooseBackward(func, taps) : chooseForward(func, taps);
  int blocksPerSm = 1;
  if (taps <= kMostTapsWithManyBlocks)
    blocksPerSm = isBackward || schedule.isTimeMajor ? kBlocksWithLongTiles : kBlocksWithShortTiles;
  addVariant(
      stage, func,
      {.schedule = plan::StreamingAttr::get(func.getContext(), schedule.channels, schedule.tokens,
                                            schedule.run, schedule.isTimeMajor),
       .blocksPerSm = blocksPerSm,
       .notes = {llvm::formatv(
           "each thread streams {0} tokens of {1} channels, with vectors along {2}", schedule.run,
           schedule.channels, axes.name(schedule.isTimeMajor ? kTime : kHead))}});
  return std::nullopt;
}

} // namespace recurc::schedule
