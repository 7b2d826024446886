// Settings that were measured to be faster than the defaults, for calls of about one shape.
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
