// What a kernel assumes about its tensors. It is compiled for the Signature of one call: dtypes,
// feature sizes, contiguous axes and alignment. Each later call is checked against that signature.
#pragma once

#include "runtime/call/Call.h"

namespace recurc::runtime {

/// The signature to compile for this call. It leaves out what would not make the kernel faster,
/// such as alignment on the CPU, so that more calls share one kernel.
Signature signatureOf(const Call &call, bool isForGpu);

/// Throws unless a kernel with this signature can safely run the call.
void checkAssumptions(const Signature &signature, const Call &call);

} // namespace recurc::runtime
