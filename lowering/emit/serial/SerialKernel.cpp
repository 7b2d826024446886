// The outline of a serial kernel: what a block takes, its loop over the sequence, and where each
// value comes from.
#include "lowering/emit/serial/SerialEmitter.h"

#include "lowering/analysis/Diagonal.h"
#include "lowering/emit/Kernels.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {

SerialEmitter::SerialEmitter(KernelBuilder &kernel, const SerialSchedule &schedule,
                             int mostSharedBytes)
    : TileEmitter(kernel), schedule(schedule), scan(schedule.scan), work(schedule.work),
      stateCount(scan.getInits().size()), stepLayout(schedule.stepLayout()),
      ahead(kernel, mostSharedBytes - schedule.sharedBytes(kernel.target)) {
  for (auto [value, result] : llvm::zip(scan.getYieldedOutputs(), scan.getOutputs())) {
    auto output = cast<OutputOp>(*result.user_begin());
    AxisSet has = axes.of(output.getDims());
    yields.push_back(
        {output, value, !schedule.isGrouped || (has & axes.tiled()).size() > 1, !has.has(kTime)});
  }
  scratchWords = schedule.scratchWords(kernel.target);
  if (schedule.hasTransposedBuffers)
    kernel.function->setAttr(tile::kFoldOffsetsAttribute, b.getUnitAttr());
  allocateBuffers();
}

void SerialEmitter::run() {
  locateBlock(schedule.divided, schedule.dividedExtent());
  if (schedule.hasWholeStrips)
    kernel.inside = {kHead};
  // Like whole strips, whole blocks of channels need no masks.
  if (schedule.divided && schedule.dividedExtent() == kDividedExtent &&
      kernel.sizeOf(*schedule.divided) % kDividedExtent == 0)
    kernel.inside = {*schedule.divided};
  chooseSwaps();
  // The loop carries the states that are not replayed, then the sums over tokens that the steps
  // add to, then those that each group adds to.
  Code::Values carried;
  for (size_t i = work.replayed; i < stateCount; ++i)
    carried.push_back(swapPairs(emit(scan.getInits()[i], layoutFor(axes.of(scan.getStates()[i])))));
  for (bool isStepwise : {true, false})
    for (Yielded &yield : yields)
      if (AxisSet has = axes.of(yield.output.getDims());
          yield.isSummed && yield.isStepwise == isStepwise)
        carried.push_back(splat(0, isStepwise ? layoutFor(has)
                                              : summingLayout(groupLayout(has | AxisSet{kTime}))));
  if (schedule.peelsFirstToken(kernel.target))
    carried = decode(carried);
  else if (scan.getNumResults() != 0)
    carried = runGroups(carried);

  Value *next = carried.begin();
  for (Value result : scan.getFinalStates().drop_front(work.replayed))
    remember(result, swapPairs(*next++));
  SmallVector<std::pair<OutputOp, Value>> written;
  for (bool isStepwise : {true, false})
    for (Yielded &yield : yields)
      if (yield.isSummed && yield.isStepwise == isStepwise)
        written.emplace_back(yield.output, isStepwise
                                               ? swapPairs(*next++)
                                               : reduce(tile::Combiner::Sum, *next++, kTime));
  writeAfterLoop(written);
}

/// The first token is peeled off the loop, so that its loads are issued together with the
/// state's. If the sequence is empty, the result of that step is discarded.
Code::Values SerialEmitter::decode(Code::Values carried) {
  Value zero = b.i32(0), length = kernel.sequence.length;
  for (auto [kept, moved] : llvm::zip(carried, fullStep({zero}, {}, carried)))
    kept = b.select(splat(b.less(zero, length), tile::layoutOf(kept)), moved, kept);
  return scopedLoop(b.i32(1), length, 1, carried,
                    [&](Value row, ValueRange current) { return fullStep({row}, {}, current); });
}

Value SerialEmitter::produce(Value value, LayoutAttr layout) {
  if (auto op = value.getDefiningOp<ApplyOp>())
    return apply(op, layout);
  if (!isInGroup && schedule.passedIn.contains(value))
    return passIn(value, layout);
  if (isAfterSteps && isWorthReloading(value, layout))
    return load(placeOfGroup(value, 0), layout);
  if (isInGroup && axes.of(value).has(kTime) && value.getDefiningOp<InputOp>() &&
      !schedule.passedOut.contains(value))
    return readAhead(value, layout);
  if (!isInGroup || !schedule.passedOut.contains(value))
    return TileEmitter::produce(value, layout);
  Value total = load(placeOfGroup(value, 0), layout);
  for (int part = 1; part < schedule.partsOf(value); ++part)
    total = b.addf(total, load(placeOfGroup(value, part), layout));
  return total;
}

/// Whether the phase after the steps should take a value from the buffer that passed it in, instead
/// of computing it again. From a transposed buffer that is one instruction for several tokens. If
/// threads shared elements, it would also cost a barrier before the next group overwrites them.
bool SerialEmitter::isWorthReloading(Value value, LayoutAttr layout) {
  return schedule.passedIn.contains(value) && schedule.isTransposed(value) &&
         !value.getDefiningOp<InputOp>() && layout == groupLayout(axes.of(value)) &&
         llvm::all_of(layout.getThreads(), [](tile::Digit x) { return x.axis; });
}

LayoutAttr SerialEmitter::layoutFor(AxisSet has) {
  return isInGroup ? groupLayout(has) : project(stepLayout, has);
}

size_t SerialEmitter::scopeFor(Value value) {
  bool varies = axes.of(value).has(kTime) || (isInGroup && !isHoistable(value));
  return varies ? scopes.size() - 1 : 0;
}

/// Whether a value without T can be computed before the loop. One that depends on what the steps
/// pass out cannot.
bool SerialEmitter::isHoistable(Value value) {
  if (auto found = hoistable.find(value); found != hoistable.end())
    return found->second;
  bool result =
      !schedule.passedOut.contains(value) &&
      llvm::all_of(value.getDefiningOp()->getOperands(), [&](Value x) { return isHoistable(x); });
  return hoistable[value] = result;
}

bool SerialEmitter::isPadded(Axis axis) {
  if (kernel.inside.has(axis))
    return false;
  return axis < kFirstFeature ||
         (isInGroup ? schedule.columns({axis}) : schedule.extent(axis)) != kernel.sizeOf(axis);
}

LogicalResult emitSerial(plan::VariantOp variant, plan::SerialAttr attribute,
                         const Target &target) {
  std::optional<SerialSchedule> schedule =
      SerialSchedule::of(variant.getFunction(), attribute, target);
  if (!schedule || schedule->threads() > target.mostThreads ||
      schedule->sharedBytes(target) > target.sharedBytes)
    return variant.emitOpError("has a schedule that does not suit its step and the target");
  KernelBuilder kernel(variant, kernelName(variant, "serial"), schedule->threads(), target);
  int mostBytes =
      SerialSchedule::mostSharedBytes(static_cast<int>(variant.getBlocksPerSm()), target);
  SerialEmitter(kernel, *schedule, mostBytes).run();
  return kernel.finish();
}

} // namespace recurc::emit
