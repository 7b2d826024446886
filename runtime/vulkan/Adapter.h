// What a physical device reports, and what recurc asks of it.
#pragma once

#include "dialect/contract/VulkanTraits.h"
#include "runtime/vulkan/Loader.h"

namespace recurc::runtime::vulkan {

struct Adapter {
  Adapter(const Instance &instance, VkPhysicalDevice handle);

  /// A device with all the features that recurc can use, and one queue of `queueFamily`.
  [[nodiscard]] VkDevice createDevice() const;
  [[nodiscard]] bool isSoftware() const {
    return properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
  }

  Instance instance;
  VkPhysicalDevice handle;
  VkPhysicalDeviceProperties properties{};
  /// What the device lacks, as a message. Empty for one that recurc can use.
  std::string problem;
  VulkanTraits traits;
  /// The subgroup size that pipelines must request, or zero if the device offers no choice.
  uint32_t requiredLanes = 0;
  uint32_t queueFamily = 0;
  uint64_t largestBuffer = 0, memoryBytes = 0;

private:
  void findFeatures();
  void findSubgroups();
  void findMatrices();
  /// Records the first missing feature in `problem`.
  void require(bool isPresent, const char *feature);

  /// Whether conversions to f16 can round to nearest even, as the operands of matrix products must.
  bool roundsToEven = false;
};

} // namespace recurc::runtime::vulkan
