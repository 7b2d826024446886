#include "runtime/launch/BoundCall.h"

#include "runtime/call/Assumptions.h"
#include "runtime/launch/Dispatches.h"
#include "runtime/launch/Overlap.h"
#include "runtime/launch/Workspace.h"
#include "runtime/launch/ZeroFill.h"

#include "llvm/Support/MathExtras.h"

#include <algorithm>

namespace recurc::runtime {
namespace {

constexpr size_t kWorkspaceAlignment = 16;

/// As many as fill the processors, or 1 where that would not pay: segments take about three passes
/// for each state.
int64_t usefulSegments(const Call &call, const Signature &signature, int processors) {
  constexpr int64_t kLeastTokens = 512, kLeastForEachState = 4;
  const Interface &interface = call.settings.interface;
  int64_t sequences = std::max<int64_t>(call.size(kSequenceCount), 1);
  int64_t strips = llvm::divideCeilSigned(std::max<int64_t>(call.size(interface.heads.name), 1),
                                          interface.takesStrips ? signature.strip : 1);
  int64_t count =
      std::min(processors / strips / sequences, call.size(kTimeAxis) / sequences / kLeastTokens);
  int64_t states = std::ranges::count_if(interface.inputs, [](const TensorDecl &x) {
    return !x.name.starts_with(kGradientPrefix) && hasAxis(x.dims, kBatchAxis) &&
           !hasAxis(x.dims, kTimeAxis);
  });
  return count >= kLeastForEachState * std::max<int64_t>(states, 1) ? count : 1;
}

} // namespace

Split chooseSplit(const Call &call, const Signature &signature, int processors) {
  if (call.settings.segments != 0)
    return call.settings.segments > 1 ? Split::Always : Split::Never;
  return usefulSegments(call, signature, processors) > 1 ? Split::Optional : Split::Never;
}

BoundCall::BoundCall(const Device &device, const Program &program, const Signature &signature,
                     Call given)
    : device(device), program(program), call(std::move(given)) {
  checkAssumptions(signature, call);
  for (const auto &[name, view] : call.views)
    if (!view.tensor.isEmpty())
      places.push_back({view.tensor, Footprint(view.tensor), signature.tensors.at(name).alignment,
                        view.isOutput,
                        !call.settings.isBackward && !hasAxis(*view.dims, kTimeAxis)});
  for (const auto &[name, tensor] : call.indices)
    if (!tensor.isEmpty())
      places.push_back({tensor, Footprint(tensor), bytesOf(tensor.dtype)});
  for (const Place &place : places)
    if (place.isOutput && place.footprint.overlapsItself())
      throw invalid("the strides of the output '" + place.tensor.name +
                    "' put two elements in one place; give each memory of its own");
  bindIndexCheck(program, call, indexCheck);

  const Plan &plan = program.plan;
  int first = 0, end = static_cast<int>(plan.steps.size());
  if (plan.firstSplitStep < end) {
    int64_t wanted = call.settings.segments != 0
                         ? call.settings.segments
                         : usefulSegments(call, signature, program.processors);
    int64_t most = std::min(llvm::divideCeilSigned(call.size(kTimeAxis), kSegmentAlignment),
                            kLargestSize / std::max<int64_t>(call.size(kSequenceCount), 1));
    segments = static_cast<int>(std::max<int64_t>(std::min(wanted, most), 1));
    (segments > 1 || plan.firstSplitStep == 0 ? first : end) = plan.firstSplitStep;
    if (first == plan.firstSplitStep)
      call.takeSegments(segments);
  }
  Workspace layout(plan, first, end, call);
  layout.lend(call);
  fastest = bindSteps(first, end, layout.bytes(), true);
  if (fastest.workspace > layout.bytes())
    leanest = bindSteps(first, end, layout.bytes(), false);
}

BoundCall::Launches BoundCall::bindSteps(int first, int end, size_t temporaryBytes,
                                         bool mayStagger) {
  Launches made{.workspace = temporaryBytes,
                .variant = chooseVariant(program, first, call, mayStagger).variant};
  int64_t legs = call.indices.contains(kCheckpointSlots) ? call.size(kCheckpointCount) + 1 : 1;
  for (int64_t leg = 0; leg < legs; ++leg) {
    // No sequence is long enough for the later checkpoints.
    if (legs > 1 && (leg + 1) * call.size(kCheckpointTokens) > call.size(kTimeAxis))
      leg = legs - 1;
    call.takeLeg(leg);
    for (int step = first; step < end; ++step) {
      Choice choice = chooseVariant(program, step, call, mayStagger);
      made.workspace = std::max(made.workspace, temporaryBytes + choice.savedBytes);
      bindStep(program, step, choice, call, temporaryBytes, made.dispatches);
      step += program.plan.steps[step].variants[choice.variant].takesNextStep ? 1 : 0;
    }
  }
  made.dispatches.insert(made.dispatches.end(), indexCheck.begin(), indexCheck.end());
  markOverlaps(made.dispatches, call);
  return made;
}

void BoundCall::checkAddresses(std::span<void *const> data) const {
  if (std::ssize(data) != call.tensorCount)
    throw invalid("the call was bound to " + std::to_string(call.tensorCount) +
                  " tensors; give an address for each");
  for (const Place &place : places) {
    const Tensor &tensor = place.tensor;
    if (data[tensor.position] == nullptr)
      throw invalid("'" + tensor.name + "' has elements, but no data");
    if (reinterpret_cast<uintptr_t>(data[tensor.position]) % place.alignment != 0)
      throw invalid("'" + tensor.name + "' needs an address aligned to " +
                    std::to_string(place.alignment) + " bytes; prepare a kernel for these tensors");
  }
}

bool BoundCall::checkAliasing(std::span<void *const> data) const {
  bool areAllInPlace = true;
  for (const Place &place : places) {
    if (!place.isOutput)
      continue;
    const Tensor &tensor = place.tensor;
    const void *address = data[tensor.position];
    bool isInPlace = false;
    for (const Place &other : places) {
      const void *otherAddress = data[other.tensor.position];
      if (&other == &place)
        continue;
      if (address == otherAddress && place.isState && other.isState && !other.isOutput &&
          std::tie(other.tensor.dtype, other.tensor.shape, other.tensor.strides) ==
              std::tie(tensor.dtype, tensor.shape, tensor.strides))
        isInPlace |= tensor.name == "final_" + other.tensor.name;
      else if (place.footprint.overlaps(address, other.footprint, otherAddress))
        throw invalid("the output '" + tensor.name + "' shares memory with '" + other.tensor.name +
                      "'; only a state can be updated in place, in the same dtype and layout");
    }
    if (place.isState && !isInPlace && call.indices.contains(kCheckpointSlots))
      throw invalid("with 'checkpoint_slots', '" + tensor.name +
                    "' must be the pool that the state comes from");
    areAllInPlace &= isInPlace || !place.isState;
  }
  return areAllInPlace;
}

const BoundCall::Launches &BoundCall::chooseLaunches(std::span<void *const> data, void *memory,
                                                     size_t bytes) const {
  auto fits = [&](const Launches &x) {
    return x.workspace == 0 || (memory != nullptr && bytes >= x.workspace &&
                                reinterpret_cast<uintptr_t>(memory) % kWorkspaceAlignment == 0);
  };
  const Launches &launches = leanest && !fits(fastest) ? *leanest : fastest;
  if (!fits(launches))
    throw invalid("this launch needs a workspace of " + std::to_string(fastest.workspace) +
                  " bytes, aligned to " + std::to_string(kWorkspaceAlignment) +
                  "; recurc_kernel_workspace gives the size");
  if (launches.workspace == 0)
    return launches;
  Footprint workspace(launches.workspace);
  for (const Place &place : places)
    if (workspace.overlaps(memory, place.footprint, data[place.tensor.position]))
      throw invalid("the workspace shares memory with '" + place.tensor.name +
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
  if (!call.indices.empty() && indexCheck.empty()) // a bundle of version 1
    zeroAllTokens(program, call, data, stream);
  program.run(launches.dispatches, addresses, stream);
  // Without a command buffer, Vulkan has already run the kernels.
  if (call.device.backend == RECURC_VULKAN && stream == nullptr)
    device.checkErrors();
}

} // namespace recurc::runtime
