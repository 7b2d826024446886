#include "runtime/launch/Dispatches.h"

#include "runtime/launch/Stagger.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/MathExtras.h"

#include <cmath>

namespace recurc::runtime {
namespace {

int64_t blocksOf(const Kernel &kernel, const Call &call) {
  uint64_t blocks = kernel.gridMultiplier;
  for (const Count &count : kernel.grid)
    blocks = llvm::SaturatingMultiply<uint64_t>(blocks, call.count(count, kernel.subtokens));
  blocks = llvm::divideCeil(blocks, kernel.gridDivisor);
  if (blocks > INT32_MAX)
    throw Error(Error::Kind::Unsupported, "the call needs more than 2^31 blocks; split its batch");
  return static_cast<int64_t>(blocks);
}

/// The value of one argument in a dispatch that is not staggered, which has one slab and saves no
/// states, and that has no work list. bindStage and addWorkList change those values
/// afterwards, and Vulkan sets kSlab by a push constant.
Operand operandOf(const Argument &argument, const Call &call, int64_t slice,
                  const Dispatch &dispatch) {
  if (argument.axis == kSlab || argument.axis == kFirstTask || argument.tensor == kSaved ||
      argument.tensor == kWorkList || argument.axis == kFirstWaiting ||
      argument.axis == kLeastLead || argument.axis == kTakesLeader)
    return {.number = 0};
  if (argument.axis == kInPlace)
    return {.position = call.inPlacePosition()};
  if (argument.kind == Argument::Kind::Size) {
    if (argument.axis == kSlabCount)
      return {.number = 1};
    if (argument.axis == kBlocksInSlab)
      return {.number = dispatch.blocks};
    if (argument.axis == kTimeAxis)
      return {.number = dispatch.tokens};
    return {.number = call.size(argument.axis)};
  }
  bool isStride = argument.kind == Argument::Kind::Stride;
  if (auto index = call.indices.find(argument.tensor); index != call.indices.end()) {
    const Tensor &tensor = index->second;
    if (isStride)
      return {.number = tensor.strides.at(argument.axis == kIndexAxes[0] ? 0 : 1)};
    return {.position = tensor.position};
  }
  const View &view = call.view(argument.tensor);
  if (isStride)
    return {.number = view.axes.at(argument.axis).stride};
  Operand address{.number = view.tensor.offset + call.offsetOfSlice(view, slice),
                  .position = view.tensor.position,
                  .elementBytes = bytesOf(view.tensor.dtype)};
  if (!view.tensor.isEmpty())
    for (const std::string &axis : argument.mapAxes)
      address.extents.push_back(view.axes.at(axis));
  return address;
}

/// Whether the heads that share a block's grouped tensors are always of one group.
bool dividesGroups(const Kernel &kernel, const Call &call) {
  int64_t heads = call.size(call.settings.interface.heads.name);
  return std::ranges::all_of(kernel.sharedGroups, [&](const std::string &groups) {
    return heads % (std::max<int64_t>(call.size(groups), 1) * kernel.sharingHeads) == 0;
  });
}

} // namespace

Dispatch bindKernel(const Program &program, const Kernel &kernel, const Call &call, int64_t slice) {
  program.checkLimits(kernel, call);
  Dispatch dispatch{&kernel, blocksOf(kernel, call), call.tokens(kernel.subtokens)};
  for (const Argument &argument : kernel.arguments)
    dispatch.operands.push_back(argument.tensor == kErrorFlags
                                    ? Operand{static_cast<int64_t>(program.errorFlags)}
                                    : operandOf(argument, call, slice, dispatch));
  return dispatch;
}

Choice chooseVariant(const Program &program, size_t stage, const Call &call, bool mayStagger) {
  const std::vector<Variant> &variants = program.plan.steps[stage].variants;
  Choice best;
  double least = INFINITY;
  for (size_t i = 0; i < variants.size(); ++i) {
    if (!dividesGroups(variants[i].kernel, call))
      continue;
    int64_t blocks = blocksOf(variants[i].kernel, call);
    int64_t tokens = mayStagger ? call.tokens(variants[i].kernel.subtokens) : 0;
    auto [slabs, waves] = chooseStagger(variants[i], blocks, tokens, program.processors);
    double cost = variants[i].waveCost * waves;
    if (cost < least) {
      least = cost;
      const Kernel &kernel = variants[i].kernel;
      int64_t overflow = std::min<int64_t>(blocks, kOverflowBlocks) * kernel.overflowBytes;
      best = {i, slabs, slabs > 1 ? blocks * kernel.savedBytes : overflow};
    }
  }
  return best;
}

void bindIndexCheck(const Program &program, const Call &call, std::vector<Dispatch> &dispatches) {
  for (const Variant &variant : program.plan.indexCheck.variants)
    dispatches.push_back(bindKernel(program, variant.kernel, call));
}

void bindStage(const Program &program, size_t stage, Choice choice, const Call &call,
               size_t savedOffset, std::vector<Dispatch> &dispatches) {
  const Variant &variant = program.plan.steps[stage].variants[choice.variant];
  const Kernel &kernel = variant.kernel;
  int64_t blocks = blocksOf(kernel, call);
  if (blocks == 0)
    return;
  for (int64_t slice = 0; slice < call.batchSlices(); ++slice) {
    dispatches.push_back(bindKernel(program, kernel, call, slice));
    for (auto [argument, operand] : llvm::zip(kernel.arguments, dispatches.back().operands))
      if (argument.tensor == kSaved && choice.savedBytes != 0)
        operand = {static_cast<int64_t>(savedOffset), call.workspacePosition()};
    if (choice.slabs > 1)
      splitIntoWaves(dispatches, choice.slabs, blocksInWave(variant, program.processors));
  }
}

} // namespace recurc::runtime
