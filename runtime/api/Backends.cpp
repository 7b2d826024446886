#include "runtime/api/Backends.h"

#include "runtime/cpu/CpuDevice.h"
#include "runtime/cuda/CudaDevice.h"
#include "runtime/vulkan/VulkanDevice.h"

#include <nlohmann/json.hpp>

namespace recurc::runtime {

Device &findDevice(recurc_device device) {
  if (device.backend == RECURC_CUDA)
    return cudaDevice(device.index);
  if (device.backend == RECURC_VULKAN)
    return vulkanDevice(device.index);
  if (device.backend != RECURC_CPU)
    throw invalid("unknown backend; use RECURC_CPU, RECURC_CUDA or RECURC_VULKAN");
  return cpuDevice();
}

nlohmann::json listDevices() {
  auto describe = [](const Device &device, const char *backend, int index) {
    return nlohmann::json{{"backend", backend},
                          {"index", index},
                          {"name", device.name},
                          {"target", device.target},
                          {"processors", device.processors}};
  };
  nlohmann::json devices = nlohmann::json::array({describe(cpuDevice(), "cpu", 0)});
  std::vector<std::string> notes;
  auto add = [&](const char *backend, int (*count)(), Device &(*find)(int)) {
    try {
      for (int index = 0; index < count(); ++index) {
        const Device &device = find(index);
        if (!device.problem.empty()) {
          notes.push_back(device.problem);
          continue;
        }
        devices.push_back(describe(device, backend, index));
        devices.back().update({{"memory_bytes", device.memoryBytes},
                               {"shared_bytes", device.sharedBytes},
                               {"software", device.isSoftware}});
      }
    } catch (const Error &error) {
      notes.emplace_back(error.what());
    }
  };
  add("cuda", cudaDeviceCount, cudaDevice);
  add("vulkan", vulkanDeviceCount, vulkanDevice);
  return {{"devices", devices}, {"notes", notes}};
}

} // namespace recurc::runtime
