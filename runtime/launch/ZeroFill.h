// The zeros of padding, where no kernel writes them: on the CPU, and for bundles of version 1.
#pragma once

#include "runtime/call/HostIndices.h"
#include "runtime/device/Program.h"

namespace recurc::runtime {

/// Writes zeros for the tokens and the sequences that the kernels leave out.
void zeroPadding(const Program &program, const Call &call, const HostIndices &indices,
                 std::span<void *const> data);

/// Writes zeros over every output with T. It serves a GPU, whose indices the host cannot read.
void zeroAllTokens(const Program &program, const Call &call, std::span<void *const> data,
                   void *stream);

} // namespace recurc::runtime
