#include "runtime/api/Boundary.h"

using namespace recurc::runtime;

namespace {

recurc_status copyBytes(recurc_device device, void *to, const void *from, size_t bytes) {
  return guarded([&] {
    if (bytes != 0)
      Device::get(device).copy(&required(static_cast<char *>(to), "to"),
                               &required(static_cast<const char *>(from), "from"), bytes);
  });
}

} // namespace

recurc_status recurc_devices(recurc_text **result) {
  return guarded([&] { giveJson(Device::list(), result); });
}

recurc_status recurc_allocate(recurc_device device, size_t bytes, void **data) {
  return guarded([&] {
    void *&result = required(data, "data");
    result = Device::get(device).allocate(bytes);
  });
}

recurc_status recurc_deallocate(recurc_device device, void *data) {
  return guarded([&] { Device::get(device).deallocate(data); });
}

recurc_status recurc_copy_to_device(recurc_device device, void *to, const void *from,
                                    size_t bytes) {
  return copyBytes(device, to, from, bytes);
}

recurc_status recurc_copy_to_host(recurc_device device, void *to, const void *from, size_t bytes) {
  return copyBytes(device, to, from, bytes);
}

recurc_status recurc_synchronize(recurc_device device) {
  return guarded([&] { Device::get(device).synchronize(); });
}

recurc_status recurc_copy_bandwidth(recurc_device device, double *bytesPerSecond) {
  return guarded(
      [&] { required(bytesPerSecond, "bytes_per_second") = Device::get(device).copyBandwidth(); });
}
