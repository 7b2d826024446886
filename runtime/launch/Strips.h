// How many heads a block of a map over chunks takes. See kStripCount.
#pragma once

#include "runtime/device/Program.h"

namespace recurc::runtime {

/// Gives the call the sizes kProcessorCount and kStripCount, and one with kPartsPrefix for each
/// count of groups. Call it after the sequences have been cut into segments.
void chooseStrips(Call &call, const Program &program);

} // namespace recurc::runtime
