#include "runtime/launch/Overlap.h"

#include <algorithm>

namespace recurc::runtime {
namespace {

/// Memory that a kernel reads or writes: the bytes [first, end) from addresses[position]. Only
/// temporaries share a position, so for a caller's tensor the range [0, 1) stands for all of it.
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
  // A final state may be the memory of an initial one, which is known only at launch. So all states
  // count as one tensor, at this position.
  constexpr int kAnyState = -1;
  std::vector<Use> uses;
  for (const Argument &argument : kernel.arguments) {
    auto found = call.views.find(argument.tensor);
    if (found == call.views.end() || argument.kind == Argument::Kind::Stride)
      continue;
    const Tensor &tensor = found->second.tensor;
    Use use{tensor.position, 0, 1, std::ranges::count(kernel.written, argument.tensor) != 0};
    if (found->second.dims == nullptr) { // a temporary, which no spec declares
      use.first = tensor.offset;
      int64_t elements = tensor.shape.empty() ? 1 : tensor.shape[0] * tensor.strides[0];
      use.end = use.first + elements * bytesOf(tensor.dtype);
    } else if (!call.settings.isBackward && !hasAxis(*found->second.dims, kTimeAxis)) {
      use.position = kAnyState;
    }
    uses.push_back(use);
  }
  return uses;
}

} // namespace

void markOverlaps(std::span<Dispatch> dispatches, const Call &call) {
  // The uses of all kernels since the last one that waited for its predecessors.
  std::vector<Use> running;
  for (Dispatch &dispatch : dispatches) {
    const Kernel &kernel = *dispatch.kernel;
    // A staggered kernel's waves are full, and already overlap one another.
    bool mayOverlap = !kernel.written.empty() && !dispatch.isStaggered;
    std::vector<Use> own = mayOverlap ? usesOf(kernel, call) : std::vector<Use>();
    bool isIndependent = !own.empty() && !running.empty();
    for (const Use &use : own)
      isIndependent &=
          std::ranges::none_of(running, [&](const Use &x) { return x.conflicts(use); });
    if (!isIndependent)
      running.clear();
    running.insert(running.end(), own.begin(), own.end());
    // The index check reads the indices before it waits. As the call's first kernel, it could race
    // with the caller's kernel that writes them. After one of ours, that kernel has ended.
    bool followsOwnKernel = kernel.waitsToWrite && &dispatch != dispatches.data();
    dispatch.startsEarly |= isIndependent || kernel.waitsAtStart || followsOwnKernel;
  }
}

} // namespace recurc::runtime
