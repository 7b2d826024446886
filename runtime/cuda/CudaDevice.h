#pragma once

#include "runtime/device/Device.h"

namespace recurc::runtime {

/// Throws if there is no CUDA driver.
int cudaDeviceCount();
/// Throws if there is no CUDA driver, or no such device.
Device &cudaDevice(int index);

} // namespace recurc::runtime
