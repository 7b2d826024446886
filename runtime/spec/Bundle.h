// A bundle is a file of kernels that were compiled ahead of time: the line "recurc bundle VERSION",
// and then the container of Sealed.h.
#pragma once

#include "runtime/device/Device.h"
#include "runtime/spec/Spec.h"

namespace recurc::runtime {

/// The most shared memory that a block of any of the plan's kernels needs.
int64_t sharedBytesOf(const Plan &plan);

bool isBundle(std::string_view bytes);
std::string writeBundle(const Interface &interface, const std::vector<Precompiled> &kernels);
/// Fills in the spec's interface and kernels. Throws if the bundle is damaged or too new.
void readBundle(std::string_view bytes, Spec &spec);

/// The first kernel that can take the call on the device. Otherwise throws, with each one's reason.
const Precompiled &findInBundle(const Spec &spec, const Config &config, const Call &call,
                                Device &device);

Error damagedBundle(const Spec &spec);

} // namespace recurc::runtime
