// What the runtime asks of the table of NVIDIA's chips.
#include "lowering/pipeline/Compiler.h"
#include "lowering/target/Target.h"

namespace recurc {

int64_t leastSharedBytesOfLaterChips(const std::string &name) {
  std::optional<Target> target = Target::find(name);
  if (!target || target->vulkan)
    return 0;
  int least = target->sharedBytes;
  for (const Target &chip : Target::all())
    if (!target->isExclusive && chip.computeCapability >= target->computeCapability)
      least = std::min(least, chip.sharedBytes);
  return least;
}

std::string cudaTargetFor(int major, int minor) {
  int device = major * 10 + minor;
  std::string best;
  for (const Target &target : Target::all())
    if (target.computeCapability == device ||
        (!target.isExclusive && target.computeCapability < device))
      best = target.chip;
  return best;
}

} // namespace recurc
