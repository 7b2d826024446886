#include "runtime/launch/Overlap.h"

#include <algorithm>

namespace recurc::runtime {
namespace {

/// Bytes from one of the launch's addresses.
struct Use {
  int position;
  int64_t first, end;
  bool isWrite;

  [[nodiscard]] bool conflicts(const Use &other) const {
    return (isWrite || other.isWrite) && position == other.position && first < other.end &&
           other.first < end;
  }
};

std::vector<Use> usesOf(const Kernel &kernel, const Call &call) {
  constexpr int kAnyState = -1;
  std::vector<Use> uses;
  for (const Argument &argument : kernel.arguments) {
    auto found = call.views.find(argument.tensor);
    if (found == call.views.end() || argument.kind == Argument::Kind::Stride)
      continue;
    const Tensor &tensor = found->second.tensor;
    Use use{tensor.position, 0, 1, std::ranges::count(kernel.written, argument.tensor) != 0};
    if (tensor.position == call.workspacePosition()) {
      use.first = tensor.offset;
      use.end = use.first + tensor.shape[0] * tensor.strides[0] * bytesOf(tensor.dtype);
    } else if (!call.settings.isBackward && !hasAxis(*found->second.dims, kTimeAxis)) {
      use.position = kAnyState; // since it may be updated in place
    }
    uses.push_back(use);
  }
  return uses;
}

} // namespace

void markOverlaps(std::span<Dispatch> dispatches, const Call &call) {
  std::vector<Use> running;
  for (Dispatch &dispatch : dispatches) {
    const Kernel &kernel = *dispatch.kernel;
    std::vector<Use> own = kernel.written.empty() ? std::vector<Use>() : usesOf(kernel, call);
    bool isBeside = !own.empty() && !running.empty();
    for (const Use &use : own)
      isBeside &= std::ranges::none_of(running, [&](const Use &x) { return x.conflicts(use); });
    if (!isBeside)
      running.clear();
    running.insert(running.end(), own.begin(), own.end());
    // The index check reads at once, which is safe only behind a kernel of its own call.
    bool followsOwnKernel = kernel.waitsToWrite && &dispatch != dispatches.data();
    dispatch.startsEarly |= isBeside || kernel.waitsAtStart || followsOwnKernel;
  }
}

} // namespace recurc::runtime
