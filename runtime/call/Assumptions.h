// What a kernel takes for granted about its tensors.
#pragma once

#include "runtime/call/Call.h"

namespace recurc::runtime {

/// The most that a kernel for this call may assume. Only a GPU gains from alignment.
Signature signatureOf(const Call &call, bool isForGpu);

/// Throws unless a kernel with this signature can safely run the call.
void checkAssumptions(const Signature &signature, const Call &call);

} // namespace recurc::runtime
