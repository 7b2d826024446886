#pragma once

#include "runtime/device/Device.h"

namespace recurc::runtime {

/// The devices that recurc finds by itself, without attached ones. Throws if there are none.
int vulkanDeviceCount();
/// Throws if there is no such device.
Device &vulkanDevice(int index);
/// These implement recurc_vulkan_attach and recurc_vulkan_detach.
recurc_device attachVulkanDevice(const recurc_vulkan_device &given);
void detachVulkanDevice(recurc_device device);

} // namespace recurc::runtime
