// Vulkan's functions, found at run time, so that the library loads on machines without them.
#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include <string>
#include <vector>

namespace recurc::runtime::vulkan {

// clang-format off
#define RECURC_VULKAN_FUNCTIONS(EACH) \
  EACH(EnumeratePhysicalDevices) EACH(EnumerateDeviceExtensionProperties) \
  EACH(GetPhysicalDeviceProperties2) EACH(GetPhysicalDeviceFeatures2) \
  EACH(GetPhysicalDeviceMemoryProperties) EACH(GetPhysicalDeviceQueueFamilyProperties) \
  EACH(GetPhysicalDeviceCooperativeMatrixPropertiesKHR) EACH(CreateDevice) \
  EACH(GetDeviceProcAddr) EACH(GetDeviceQueue) EACH(GetBufferDeviceAddress) \
  EACH(CreateShaderModule) EACH(DestroyShaderModule) EACH(CreateComputePipelines) \
  EACH(DestroyPipeline) EACH(CreateDescriptorSetLayout) EACH(DestroyDescriptorSetLayout) \
  EACH(CreatePipelineLayout) EACH(DestroyPipelineLayout) EACH(CreateDescriptorPool) \
  EACH(DestroyDescriptorPool) EACH(AllocateDescriptorSets) EACH(UpdateDescriptorSets) \
  EACH(CreateCommandPool) EACH(DestroyCommandPool) EACH(AllocateCommandBuffers) \
  EACH(BeginCommandBuffer) EACH(EndCommandBuffer) EACH(ResetCommandPool) EACH(QueueSubmit) \
  EACH(QueueWaitIdle) EACH(CreateQueryPool) EACH(DestroyQueryPool) EACH(GetQueryPoolResults) \
  EACH(CmdResetQueryPool) EACH(CmdWriteTimestamp) EACH(CmdPipelineBarrier) EACH(CmdBindPipeline) \
  EACH(CmdBindDescriptorSets) EACH(CmdPushConstants) EACH(CmdDispatch) EACH(CmdCopyBuffer) \
  EACH(CmdUpdateBuffer) EACH(CmdFillBuffer)
// clang-format on

struct Instance {
  Instance(PFN_vkGetInstanceProcAddr find, VkInstance handle);
  /// The one that recurc creates for itself. Throws if there is no loader or no driver.
  static const Instance &own();

  PFN_vkGetInstanceProcAddr find;
  VkInstance handle;
#define RECURC_DECLARE(name) PFN_vk##name vk##name;
  RECURC_VULKAN_FUNCTIONS(RECURC_DECLARE)
#undef RECURC_DECLARE
};

/// Throws unless the call succeeded. `action` completes "cannot ...".
void check(VkResult result, const char *action);

/// Vulkan's two-call idiom for lists: asks for the count, and then for the items. Each starts as
/// `blank`, which may set its sType.
template <class Item>
std::vector<Item> listOf(auto function, Item blank = {}) {
  uint32_t count = 0;
  function(&count, nullptr);
  std::vector<Item> items(count, blank);
  function(&count, items.data());
  items.resize(count);
  return items;
}

} // namespace recurc::runtime::vulkan
