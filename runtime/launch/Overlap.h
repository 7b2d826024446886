#pragma once

#include "runtime/device/Program.h"

namespace recurc::runtime {

/// Sets Dispatch::startsEarly wherever a kernel may start before the previous one has ended, by
/// programmatic dependent launch. A plan often ends in many short, independent kernels, and one at
/// a time they would leave most SMs idle. See Kernel::waitsAtStart for the kernels' side.
void markOverlaps(std::span<Dispatch> dispatches, const Call &call);

} // namespace recurc::runtime
