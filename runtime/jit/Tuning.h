// Autotuning results: the chunk size and count of segments that `recurc tune` measured to be the
// fastest. Each is kept in the disk cache, for one spec, one kind of device and calls of similar
// shape.
#pragma once

#include "runtime/device/Device.h"
#include "runtime/spec/Spec.h"

namespace recurc::runtime {

/// A zero leaves that choice to the cost model.
struct Tuning {
  int chunk = 0, segments = 0;

  bool operator==(const Tuning &) const = default;
};

Tuning findTuning(const Spec &spec, const Call &call, const Device &device);
void storeTuning(const Spec &spec, const Call &call, const Device &device, Tuning tuning);

} // namespace recurc::runtime
