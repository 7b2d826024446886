#include "runtime/launch/BoundCall.h"

#include "runtime/call/Assumptions.h"
#include "runtime/launch/Dispatches.h"
#include "runtime/launch/Overlap.h"
#include "runtime/launch/Strips.h"
#include "runtime/launch/WorkList.h"
#include "runtime/launch/Workspace.h"
#include "runtime/launch/ZeroFill.h"

#include "llvm/Support/MathExtras.h"

#include <algorithm>

namespace recurc::runtime {
namespace {

/// Kernels access temporaries with vectors of up to this many bytes.
constexpr size_t kWorkspaceAlignment = 16;

/// How many segments to cut each sequence into: enough to give every SM a block, or 1 if that would
/// not be faster.
///
/// A scan has one block for each head of each sequence, so a few long sequences leave most SMs
/// idle. Segments run in parallel, but their initial states must be found first. That makes about
/// three passes over the tokens for each state tensor, so it takes at least four segments for each
/// to gain, and at least as many as the plan says.
int64_t usefulSegments(const Call &call, const Signature &signature, int processors,
                       const Plan &plan) {
  constexpr int64_t kLeastTokensInSegment = 512, kLeastSegmentsForEachState = 4;
  const Interface &interface = call.settings.interface;
  int64_t sequences = std::max<int64_t>(call.size(kSequenceCount), 1);
  int64_t heads = std::max<int64_t>(call.size(interface.heads.name), 1);
  int64_t blocksForEachSequence =
      plan.blocksForHead != 0
          ? heads * plan.blocksForHead
          : llvm::divideCeilSigned(heads, interface.takesStrips ? signature.strip : 1);
  int64_t count = std::min(processors / blocksForEachSequence / sequences,
                           call.size(kTimeAxis) / sequences / kLeastTokensInSegment);
  int64_t states = std::ranges::count_if(interface.inputs, [](const TensorDecl &x) {
    return !x.name.starts_with(kGradientPrefix) && hasAxis(x.dims, kBatchAxis) &&
           !hasAxis(x.dims, kTimeAxis);
  });
  int64_t least = std::max<int64_t>(plan.leastSegments,
                                    kLeastSegmentsForEachState * std::max<int64_t>(states, 1));
  return count >= least ? count : 1;
}

} // namespace

Split chooseSplit(const Call &call, const Signature &signature, int processors) {
  if (call.settings.segments != 0)
    return call.settings.segments > 1 ? Split::Always : Split::Never;
  return usefulSegments(call, signature, processors, Plan()) > 1 ? Split::Optional : Split::Never;
}

BoundCall::BoundCall(const Device &device, const Program &program, const Signature &signature,
                     Call given)
    : device(device), program(program), call(std::move(given)) {
  checkAssumptions(signature, call);
  for (const auto &[name, view] : call.views)
    if (!view.tensor.isEmpty())
      checkedTensors.push_back({view.tensor, Footprint(view.tensor),
                                signature.tensors.at(name).alignment, view.isOutput,
                                !call.settings.isBackward && !hasAxis(*view.dims, kTimeAxis)});
  for (const auto &[name, tensor] : call.indices)
    if (!tensor.isEmpty())
      checkedTensors.push_back({tensor, Footprint(tensor), bytesOf(tensor.dtype)});
  for (const CheckedTensor &checked : checkedTensors)
    if (checked.isOutput && checked.footprint.overlapsItself())
      throw invalid("the strides of the output '" + checked.tensor.name +
                    "' put two elements in one place; give each memory of its own");
  bindIndexCheck(program, call, indexCheck);

  const Plan &plan = program.plan;
  int first = 0, end = static_cast<int>(plan.steps.size());
  if (plan.firstSplitStep < end) {
    int64_t wanted = call.settings.segments != 0
                         ? call.settings.segments
                         : usefulSegments(call, signature, program.processors, plan);
    // More segments than this would be empty, or would overflow the kernels' count of sequences.
    int64_t most = std::min(llvm::divideCeilSigned(call.size(kTimeAxis), kSegmentAlignment),
                            kLargestSize / std::max<int64_t>(call.size(kSequenceCount), 1));
    segments = static_cast<int>(std::max<int64_t>(std::min(wanted, most), 1));
    // A plan that has only the stages for segments runs them even for a single segment.
    if (segments > 1 || plan.firstSplitStep == 0) {
      first = plan.firstSplitStep;
      call.splitIntoSegments(segments);
    } else {
      end = plan.firstSplitStep;
    }
  }
  if (call.settings.isBackward)
    chooseStrips(call, program);
  Workspace layout(plan, first, end, call);
  residuals = layout.residualCount();
  // Whole sequences and segments have different residuals. Each takes a multiple of 64 elements, so
  // one more tells the two apart.
  if (residuals != 0 && first == plan.firstSplitStep)
    ++residuals;
  if (call.residuals)
    bindResiduals(*call.residuals);
  layout.addViews(call);
  fastest = bindStages(first, end, layout.bytes(), /*mayBalance=*/true);
  if (fastest.workspace > layout.bytes())
    unbalanced = bindStages(first, end, layout.bytes(), /*mayBalance=*/false);
}

/// Its length stands for its layout, which follows from the call's sizes and its count of segments.
void BoundCall::bindResiduals(const Tensor &tensor) {
  if (tensor.dtype != DType::F32 || tensor.shape != Shape{static_cast<int64_t>(residuals)} ||
      (residuals > 0 && tensor.strides != Shape{1}))
    throw invalid("'" + tensor.name + "' must be " + std::to_string(residuals) +
                  " contiguous f32 elements for this call, as recurc_call_residuals says; leave it "
                  "out of both passes if their counts differ");
  if (!tensor.isEmpty())
    checkedTensors.push_back(
        {tensor, Footprint(tensor), kWorkspaceAlignment, /*isOutput=*/!call.settings.isBackward});
}

BoundCall::Launches BoundCall::bindStages(int first, int end, size_t temporaryBytes,
                                          bool mayBalance) {
  Launches made{.workspace = temporaryBytes,
                .variant = chooseVariant(program, first, call, mayBalance).variant};
  // The plan runs once for each checkpoint, and a last time for the tokens that remain.
  int64_t lastRun = call.indices.contains(kCheckpointSlots) ? call.size(kCheckpointCount) : 0;
  for (int64_t run = 0; run <= lastRun; ++run) {
    // No sequence reaches a checkpoint that lies past T, so skip to the last run.
    if (run < lastRun && (run + 1) * call.size(kCheckpointTokens) > call.size(kTimeAxis))
      run = lastRun;
    call.setCheckpointRun(run);
    for (int stage = first; stage < end; ++stage) {
      if (call.residuals && program.plan.steps[stage].recomputes)
        continue;
      Choice choice = chooseVariant(program, stage, call, mayBalance);
      made.workspace = std::max(made.workspace, temporaryBytes + choice.savedBytes);
      bindStage(program, stage, choice, call, temporaryBytes, made.dispatches);
      if (program.plan.steps[stage].variants[choice.variant].takesNextStep)
        ++stage;
    }
  }
  if (mayBalance)
    made.workspace += addWorkList(program, call, made.workspace, made.dispatches);
  made.dispatches.insert(made.dispatches.end(), indexCheck.begin(), indexCheck.end());
  markOverlaps(made.dispatches, call);
  return made;
}

void BoundCall::checkAddresses(std::span<void *const> data) const {
  if (std::ssize(data) != call.tensorCount)
    throw invalid("the call was bound to " + std::to_string(call.tensorCount) +
                  " tensors; give an address for each");
  for (const CheckedTensor &checked : checkedTensors) {
    const Tensor &tensor = checked.tensor;
    if (data[tensor.position] == nullptr)
      throw invalid("'" + tensor.name + "' has elements, but no data");
    if (reinterpret_cast<uintptr_t>(data[tensor.position]) % checked.alignment != 0)
      throw invalid("'" + tensor.name + "' needs an address aligned to " +
                    std::to_string(checked.alignment) +
                    " bytes; prepare a kernel for these tensors");
  }
}

bool BoundCall::checkAliasing(std::span<void *const> data) const {
  bool areAllInPlace = true;
  for (const CheckedTensor &checked : checkedTensors) {
    if (!checked.isOutput)
      continue;
    const Tensor &tensor = checked.tensor;
    const void *address = data[tensor.position];
    bool isInPlace = false;
    for (const CheckedTensor &other : checkedTensors) {
      const void *otherAddress = data[other.tensor.position];
      if (&other == &checked)
        continue;
      bool isSameView = address == otherAddress &&
                        std::tie(other.tensor.dtype, other.tensor.shape, other.tensor.strides) ==
                            std::tie(tensor.dtype, tensor.shape, tensor.strides);
      if (isSameView && checked.isState && other.isState && !other.isOutput)
        isInPlace |= tensor.name == "final_" + other.tensor.name;
      else if (checked.footprint.overlaps(address, other.footprint, otherAddress))
        throw invalid("the output '" + tensor.name + "' shares memory with '" + other.tensor.name +
                      "'; only a state can be updated in place, in the same dtype and layout");
    }
    // Each run between checkpoints reads the state that the previous run wrote.
    if (checked.isState && !isInPlace && call.indices.contains(kCheckpointSlots))
      throw invalid("with 'checkpoint_slots', '" + tensor.name +
                    "' must be the pool that the state comes from");
    areAllInPlace &= isInPlace || !checked.isState;
  }
  return areAllInPlace;
}

const BoundCall::Launches &BoundCall::chooseLaunches(std::span<void *const> data, void *memory,
                                                     size_t bytes) const {
  auto fits = [&](const Launches &x) {
    return x.workspace == 0 || (memory != nullptr && bytes >= x.workspace &&
                                reinterpret_cast<uintptr_t>(memory) % kWorkspaceAlignment == 0);
  };
  const Launches &launches = unbalanced && !fits(fastest) ? *unbalanced : fastest;
  if (!fits(launches))
    throw invalid("this launch needs a workspace of " + std::to_string(fastest.workspace) +
                  " bytes, aligned to " + std::to_string(kWorkspaceAlignment) +
                  "; recurc_kernel_workspace gives the size");
  if (launches.workspace == 0)
    return launches;
  Footprint workspace(launches.workspace);
  for (const CheckedTensor &checked : checkedTensors)
    if (workspace.overlaps(memory, checked.footprint, data[checked.tensor.position]))
      throw invalid("the workspace shares memory with '" + checked.tensor.name +
                    "'; give it memory of its own");
  return launches;
}

void BoundCall::launch(std::span<void *const> data, void *memory, size_t bytes,
                       void *stream) const {
  device.checkErrors();
  checkAddresses(data);
  bool isInPlace = checkAliasing(data);
  const Launches &launches = chooseLaunches(data, memory, bytes);
  std::vector<void *> addresses(call.inPlacePosition() + 1);
  std::ranges::copy(data, addresses.begin());
  addresses[call.workspacePosition()] = memory;
  addresses[call.inPlacePosition()] = reinterpret_cast<void *>(uintptr_t{isInPlace});

  if (call.device.backend == RECURC_CPU) {
    HostIndices indices(call, data, isInPlace);
    indices.checkRanges();
    indices.checkSharing();
    program.run(launches.dispatches, addresses, stream);
    zeroPadding(program, call, indices, data);
    return;
  }
  // A bundle of version 1 has no index check to write the zeros of padding.
  if (!call.indices.empty() && indexCheck.empty())
    zeroAllTokens(program, call, data, stream);
  program.run(launches.dispatches, addresses, stream);
  // Without a command buffer, Vulkan has already run the kernels.
  if (call.device.backend == RECURC_VULKAN && stream == nullptr)
    device.checkErrors();
}

} // namespace recurc::runtime
