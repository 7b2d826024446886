#include "runtime/vulkan/Adapter.h"

#include <algorithm>
#include <array>
#include <bit>
#include <string_view>

namespace recurc::runtime::vulkan {
namespace {

/// The most threads and bytes of shared memory that the name of a target can give a workgroup.
constexpr uint32_t kMostThreads = 1024, kMostSharedBytes = 1 << 20;
/// The subgroup size to ask for where there is a choice. Kernels use cooperative matrices only with
/// it.
constexpr int kWarpLanes = 32;
/// The tokens of one dispatch on a real GPU, where only the driver's time limit bounds them.
constexpr int kHardwareSlabTokens = 4096;

// VK_KHR_shader_bfloat16 is newer than Debian 12's Vulkan headers, so it is declared here. Its
// VkStructureType and its VkComponentTypeKHR have the same value, kBf16Number.
constexpr const char *kBf16Extension = "VK_KHR_shader_bfloat16";
constexpr int kBf16Number = 1000141000;
struct Bf16Features {
  int32_t structureType = kBf16Number;
  void *next = nullptr;
  VkBool32 type = VK_FALSE, dotProduct = VK_FALSE, cooperativeMatrix = VK_FALSE;
};

/// The pNext chain of feature structures, both for querying a device and for creating one. An
/// extension's structure is linked in only if the device has that extension.
struct Features {
  Features(bool hasMatrices, bool hasBf16) {
    v13.pNext = hasMatrices ? &matrices : nullptr;
    matrices.pNext = hasBf16 ? &bf16 : nullptr;
  }
  Features(const Features &) = delete;

  Bf16Features bf16;
  VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrices{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR};
  VkPhysicalDeviceVulkan13Features v13{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES};
  VkPhysicalDeviceVulkan12Features v12{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES, &v13};
  VkPhysicalDeviceVulkan11Features v11{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES, &v12};
  VkPhysicalDeviceFeatures2 all{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, &v11};
};

} // namespace

Adapter::Adapter(const Instance &instance, VkPhysicalDevice handle)
    : instance(instance), handle(handle) {
  VkPhysicalDeviceProperties2 basic{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
  instance.vkGetPhysicalDeviceProperties2(handle, &basic);
  properties = basic.properties;
  require(properties.apiVersion >= VK_API_VERSION_1_3, "Vulkan 1.3");
  if (!problem.empty())
    return;
  const VkPhysicalDeviceLimits &limits = properties.limits;
  traits.threads = static_cast<int>(std::bit_floor(std::min(
      {limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0], kMostThreads})));
  traits.shared = static_cast<int>(std::min(limits.maxComputeSharedMemorySize, kMostSharedBytes));
  require(traits.shared >= VulkanTraits().shared, "32 KB of shared memory");
  // lavapipe silently ends a kernel's loops after 65,535 iterations in total, so a software device
  // keeps the shorter default slab.
  if (!isSoftware())
    traits.slab = kHardwareSlabTokens;
  findSubgroups();
  findFeatures();

  auto families = listOf<VkQueueFamilyProperties>(
      [&](auto... list) { instance.vkGetPhysicalDeviceQueueFamilyProperties(handle, list...); });
  auto family = std::ranges::find_if(
      families, [](auto &x) { return (x.queueFlags & VK_QUEUE_COMPUTE_BIT) != 0; });
  require(family != families.end(), "a compute queue");
  queueFamily = family - families.begin();
  VkPhysicalDeviceMemoryProperties memory{};
  instance.vkGetPhysicalDeviceMemoryProperties(handle, &memory);
  for (const VkMemoryHeap &heap : memory.memoryHeaps)
    if ((heap.flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT) != 0)
      memoryBytes = std::max(memoryBytes, heap.size);
}

void Adapter::require(bool isPresent, const char *feature) {
  if (!isPresent && problem.empty())
    problem = std::string(properties.deviceName) + " lacks " + feature +
              "; update its driver, or use another device";
}

void Adapter::findSubgroups() {
  VkPhysicalDeviceVulkan13Properties v13{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES};
  VkPhysicalDeviceVulkan12Properties v12{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES,
                                         &v13};
  VkPhysicalDeviceVulkan11Properties v11{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES,
                                         &v12};
  VkPhysicalDeviceProperties2 all{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, &v11};
  instance.vkGetPhysicalDeviceProperties2(handle, &all);
  roundsToEven = v12.shaderRoundingModeRTEFloat16 != VK_FALSE;
  largestBuffer = std::min(v11.maxMemoryAllocationSize, v13.maxBufferSize);
  require(v12.shaderSignedZeroInfNanPreserveFloat32 != VK_FALSE,
          "shaderSignedZeroInfNanPreserveFloat32");
  require((v11.subgroupSupportedOperations & VK_SUBGROUP_FEATURE_SHUFFLE_BIT) != 0,
          "subgroup shuffles");
  if (v13.minSubgroupSize < v13.maxSubgroupSize &&
      (v13.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) != 0) {
    requiredLanes = std::clamp<uint32_t>(kWarpLanes, v13.minSubgroupSize, v13.maxSubgroupSize);
    traits.threads = static_cast<int>(std::min<uint64_t>(
        traits.threads,
        std::bit_floor(uint64_t{requiredLanes} * v13.maxComputeWorkgroupSubgroups)));
  }
  traits.lanes = static_cast<int>(requiredLanes != 0 ? requiredLanes : v11.subgroupSize);
  require(traits.lanes >= 8 && traits.lanes <= 64, "subgroups of 8 to 64 lanes");
  require(traits.threads >= VulkanTraits().threads, "workgroups of 128 threads");
}

void Adapter::findFeatures() {
  auto extensions = listOf<VkExtensionProperties>([&](auto... list) {
    instance.vkEnumerateDeviceExtensionProperties(handle, nullptr, list...);
  });
  auto has = [&](std::string_view name) {
    return std::ranges::any_of(extensions, [&](auto &x) { return x.extensionName == name; });
  };
  Features found(has(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME), has(kBf16Extension));
  instance.vkGetPhysicalDeviceFeatures2(handle, &found.all);
  require(found.all.features.shaderInt64 != VK_FALSE, "shaderInt64");
  require(found.v11.storageBuffer16BitAccess != VK_FALSE, "storageBuffer16BitAccess");
  require(found.v12.bufferDeviceAddress != VK_FALSE, "bufferDeviceAddress");
  require(found.v12.vulkanMemoryModel != VK_FALSE, "vulkanMemoryModel");
  require(found.v13.computeFullSubgroups != VK_FALSE, "computeFullSubgroups");
  if (found.matrices.cooperativeMatrix == VK_FALSE || traits.lanes != kWarpLanes || !roundsToEven ||
      instance.vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR == nullptr)
    return;
  findMatrices();
  traits.f16 &= static_cast<int>(found.v12.shaderFloat16);
  traits.bf16 &= static_cast<int>(found.bf16.type & found.bf16.cooperativeMatrix);
}

void Adapter::findMatrices() {
  for (const auto &x : listOf<VkCooperativeMatrixPropertiesKHR>(
           [&](auto... list) {
             instance.vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR(handle, list...);
           },
           {VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR})) {
    // Kernels use only 16 × 16 × 16 products within a subgroup, with f32 accumulators.
    if (x.MSize != 16 || x.NSize != 16 || x.KSize != 16 || x.scope != VK_SCOPE_SUBGROUP_KHR ||
        x.AType != x.BType || x.CType != VK_COMPONENT_TYPE_FLOAT32_KHR || x.ResultType != x.CType)
      continue;
    traits.f16 |= x.AType == VK_COMPONENT_TYPE_FLOAT16_KHR ? 1 : 0;
    traits.bf16 |= static_cast<int>(x.AType) == kBf16Number ? 1 : 0;
  }
}

VkDevice Adapter::createDevice() const {
  std::vector<const char *> extensions;
  if (traits.f16 + traits.bf16 > 0)
    extensions.push_back(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME);
  if (traits.bf16 != 0)
    extensions.push_back(kBf16Extension);
  Features wanted(!extensions.empty(), traits.bf16 != 0);
  wanted.all.features.shaderInt64 = wanted.v11.storageBuffer16BitAccess =
      wanted.v12.bufferDeviceAddress = VK_TRUE;
  wanted.v12.vulkanMemoryModel = wanted.v13.subgroupSizeControl = wanted.v13.computeFullSubgroups =
      VK_TRUE;
  wanted.matrices.cooperativeMatrix = wanted.bf16.type = wanted.bf16.cooperativeMatrix = VK_TRUE;
  wanted.v12.shaderFloat16 = traits.f16;
  float priority = 1;
  VkDeviceQueueCreateInfo queue{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                .queueFamilyIndex = queueFamily,
                                .queueCount = 1,
                                .pQueuePriorities = &priority};
  VkDeviceCreateInfo info{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                          .pNext = &wanted.all,
                          .queueCreateInfoCount = 1,
                          .pQueueCreateInfos = &queue,
                          .enabledExtensionCount = static_cast<uint32_t>(extensions.size()),
                          .ppEnabledExtensionNames = extensions.data()};
  VkDevice device = nullptr;
  check(instance.vkCreateDevice(handle, &info, nullptr, &device), "open the Vulkan device");
  return device;
}

} // namespace recurc::runtime::vulkan
