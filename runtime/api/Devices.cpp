#include "runtime/api/Backends.h"
#include "runtime/api/Boundary.h"
#include "runtime/vulkan/VulkanDevice.h"

using namespace recurc::runtime;

namespace {

recurc_status copyBytes(decltype(&Device::upload) copy, recurc_device device, void *to,
                        const void *from, size_t bytes) {
  return guarded([&] {
    if (bytes != 0)
      (findDevice(device).*copy)(&required(static_cast<char *>(to), "to"),
                                 &required(static_cast<const char *>(from), "from"), bytes);
  });
}

} // namespace

recurc_status recurc_devices(recurc_text **result) {
  return guarded([&] { giveJson(listDevices(), result); });
}

recurc_status recurc_allocate(recurc_device device, size_t bytes, void **data) {
  return guarded([&] {
    void *&result = required(data, "data");
    result = findDevice(device).allocate(bytes);
  });
}

recurc_status recurc_deallocate(recurc_device device, void *data) {
  return guarded([&] { findDevice(device).deallocate(data); });
}

recurc_status recurc_copy_to_device(recurc_device device, void *to, const void *from,
                                    size_t bytes) {
  return copyBytes(&Device::upload, device, to, from, bytes);
}

recurc_status recurc_copy_to_host(recurc_device device, void *to, const void *from, size_t bytes) {
  return copyBytes(&Device::download, device, to, from, bytes);
}

recurc_status recurc_synchronize(recurc_device device) {
  return guarded([&] { findDevice(device).synchronize(); });
}

recurc_status recurc_copy_bandwidth(recurc_device device, double *bytesPerSecond) {
  return guarded(
      [&] { required(bytesPerSecond, "bytes_per_second") = findDevice(device).copyBandwidth(); });
}

recurc_status recurc_vulkan_attach(const recurc_vulkan_device *given, recurc_device *device) {
  return guarded([&] {
    recurc_device &result = required(device, "device");
    if (required(given, "given").struct_size != sizeof *given ||
        given->get_instance_proc_addr == nullptr || given->instance == nullptr ||
        given->physical_device == nullptr || given->device == nullptr || given->queue == nullptr)
      throw invalid("a Vulkan device needs all its handles, and a struct_size of "
                    "sizeof(recurc_vulkan_device)");
    result = attachVulkanDevice(*given);
  });
}

recurc_status recurc_vulkan_detach(recurc_device device) {
  return guarded([&] { detachVulkanDevice(device); });
}
