// The devices of all backends together.
#pragma once

#include "runtime/device/Device.h"

namespace recurc::runtime {

/// Throws if there is no such device.
Device &findDevice(recurc_device device);
/// The JSON of recurc_devices.
nlohmann::json listDevices();

} // namespace recurc::runtime
