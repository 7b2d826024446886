#pragma once

#include "runtime/device/Device.h"

namespace recurc::runtime {

Device &cpuDevice();

} // namespace recurc::runtime
