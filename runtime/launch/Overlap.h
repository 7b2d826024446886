#pragma once

#include "runtime/device/Program.h"

namespace recurc::runtime {

/// Lets each dispatch start early that shares no written memory with those that may still run.
/// A plan ends in many short kernels, each of which would leave most of the GPU idle.
void markOverlaps(std::span<Dispatch> dispatches, const Call &call);

} // namespace recurc::runtime
