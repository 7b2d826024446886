#include "runtime/Device.h"

#include <nlohmann/json.hpp>

namespace recurc::runtime {

Device &Device::get(recurc_device device) {
  if (device.backend == RECURC_CUDA)
    return cudaDevice(device.index);
  if (device.backend != RECURC_CPU)
    throw invalid("unknown backend; use RECURC_CPU or RECURC_CUDA");
  return cpuDevice();
}

nlohmann::json Device::list() {
  auto describe = [](const Device &device, const char *backend, int index) {
    return nlohmann::json{{"backend", backend},
                          {"index", index},
                          {"name", device.name},
                          {"target", device.target},
                          {"processors", device.processors}};
  };
  nlohmann::json devices = nlohmann::json::array({describe(cpuDevice(), "cpu", 0)});
  std::vector<std::string> notes;
  try {
    for (int index = 0; index < cudaDeviceCount(); ++index) {
      const Device &device = cudaDevice(index);
      if (device.target.empty()) {
        notes.push_back(device.name + " is older than sm_80");
        continue;
      }
      devices.push_back(describe(device, "cuda", index));
      devices.back().update(
          {{"memory_bytes", device.memoryBytes}, {"shared_bytes", device.sharedBytes}});
    }
  } catch (const Error &error) {
    notes.emplace_back(error.what());
  }
  return {{"devices", devices}, {"notes", notes}};
}

std::shared_ptr<void> Device::borrow(size_t bytes) {
  // After a kernel has failed, so does this, and a destructor must not throw.
  return {allocate(bytes), [this](void *data) { recurc_deallocate(place, data); }};
}

double Device::copyBandwidth() {
  // Far larger than any cache.
  const size_t bytes = memoryBytes > int64_t{8} << 30 ? size_t{1} << 30 : size_t{1} << 27;
  std::shared_ptr<void> memory = borrow(2 * bytes);
  char *first = static_cast<char *>(memory.get());
  // Memory that was never written may not be backed by pages of its own.
  copyWithin(first, first + bytes, bytes, nullptr);
  // In a graph, a copy runs on an engine that is slower than a kernel.
  double seconds = time([&](void *stream) { copyWithin(first + bytes, first, bytes, stream); },
                        /*asGraph=*/false);
  return 2.0 * static_cast<double>(bytes) / seconds;
}

double Device::median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

} // namespace recurc::runtime
