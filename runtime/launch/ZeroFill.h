// The outputs of padding must be zeros. On a GPU, the index check writes them. These functions do
// it where a plan has no such kernel: on the CPU, and in bundles of version 1.
#pragma once

#include "runtime/call/HostIndices.h"
#include "runtime/device/Program.h"

namespace recurc::runtime {

/// Writes zeros for the tokens and the sequences that the kernels leave out.
void zeroPadding(const Program &program, const Call &call, const HostIndices &indices,
                 std::span<void *const> data);

/// Zeroes every output that has T, before the kernels overwrite the real tokens. This is for a GPU,
/// where the host cannot read the indices to learn which tokens are padding.
void zeroAllTokens(const Program &program, const Call &call, std::span<void *const> data,
                   void *stream);

} // namespace recurc::runtime
