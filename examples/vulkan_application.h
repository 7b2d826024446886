// What a Vulkan application has before it meets recurc: a device, a buffer and a command buffer.
#pragma once

#include <recurc/recurc.h>
#include <vulkan/vulkan_core.h>

#include <stdexcept>
#include <vector>

class Application {
public:
  static constexpr VkDeviceSize kBytes = 1 << 24;

  Application() {
    createDevice();
    createBuffer();
    VkCommandPoolCreateInfo poolInfo{.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                     .queueFamilyIndex = family};
    require(vkCreateCommandPool(device, &poolInfo, nullptr, &pool));
    VkCommandBufferAllocateInfo info{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                     .commandPool = pool,
                                     .commandBufferCount = 1};
    require(vkAllocateCommandBuffers(device, &info, &commands));
  }
  Application(const Application &) = delete;

  ~Application() {
    vkDestroyCommandPool(device, pool, nullptr);
    vkDestroyBuffer(device, buffer, nullptr);
    vkFreeMemory(device, memory, nullptr);
    vkDestroyDevice(device, nullptr);
    vkDestroyInstance(instance, nullptr);
  }

  /// What recurc_vulkan_attach takes.
  [[nodiscard]] recurc_vulkan_device handles() const {
    return {sizeof(recurc_vulkan_device),
            reinterpret_cast<void (*)()>(vkGetInstanceProcAddr),
            instance,
            physical,
            device,
            queue,
            family};
  }

  void record(auto fill) {
    VkCommandBufferBeginInfo begin{VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
    require(vkBeginCommandBuffer(commands, &begin));
    fill(commands);
    require(vkEndCommandBuffer(commands));
  }

  void submit() {
    VkSubmitInfo info{.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                      .commandBufferCount = 1,
                      .pCommandBuffers = &commands};
    require(vkQueueSubmit(queue, 1, &info, nullptr));
    require(vkQueueWaitIdle(queue));
  }

  /// The buffer, as the host and as kernels see it.
  float *mapped = nullptr, *address = nullptr;

private:
  static void require(VkResult result) {
    if (result != VK_SUCCESS)
      throw std::runtime_error("a Vulkan call failed");
  }

  void createDevice() {
    VkApplicationInfo version{.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                              .apiVersion = VK_API_VERSION_1_3};
    VkInstanceCreateInfo start{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                               .pApplicationInfo = &version};
    require(vkCreateInstance(&start, nullptr, &instance));
    uint32_t count = 1;
    if (vkEnumeratePhysicalDevices(instance, &count, &physical) < 0 || count == 0)
      throw std::runtime_error("there is no Vulkan device");
    vkGetPhysicalDeviceQueueFamilyProperties(physical, &count, nullptr);
    std::vector<VkQueueFamilyProperties> families(count);
    vkGetPhysicalDeviceQueueFamilyProperties(physical, &count, families.data());
    while ((families.at(family).queueFlags & VK_QUEUE_COMPUTE_BIT) == 0)
      ++family;

    // The features that recurc needs.
    VkPhysicalDeviceVulkan13Features v13{.sType =
                                             VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES,
                                         .subgroupSizeControl = VK_TRUE,
                                         .computeFullSubgroups = VK_TRUE};
    VkPhysicalDeviceVulkan12Features v12{.sType =
                                             VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES,
                                         .pNext = &v13,
                                         .bufferDeviceAddress = VK_TRUE,
                                         .vulkanMemoryModel = VK_TRUE};
    VkPhysicalDeviceVulkan11Features v11{.sType =
                                             VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES,
                                         .pNext = &v12,
                                         .storageBuffer16BitAccess = VK_TRUE};
    VkPhysicalDeviceFeatures basic{.shaderInt64 = VK_TRUE};
    float priority = 1;
    VkDeviceQueueCreateInfo queues{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                   .queueFamilyIndex = family,
                                   .queueCount = 1,
                                   .pQueuePriorities = &priority};
    VkDeviceCreateInfo info{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                            .pNext = &v11,
                            .queueCreateInfoCount = 1,
                            .pQueueCreateInfos = &queues,
                            .pEnabledFeatures = &basic};
    require(vkCreateDevice(physical, &info, nullptr, &device));
    vkGetDeviceQueue(device, family, 0, &queue);
  }

  void createBuffer() {
    VkBufferCreateInfo info{.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                            .size = kBytes,
                            .usage = VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT};
    require(vkCreateBuffer(device, &info, nullptr, &buffer));
    VkMemoryRequirements needs{};
    vkGetBufferMemoryRequirements(device, buffer, &needs);
    VkPhysicalDeviceMemoryProperties kinds{};
    vkGetPhysicalDeviceMemoryProperties(physical, &kinds);
    uint32_t kind = 0;
    while ((needs.memoryTypeBits >> kind & 1) == 0 ||
           (kinds.memoryTypes[kind].propertyFlags & VK_MEMORY_PROPERTY_HOST_COHERENT_BIT) == 0)
      ++kind;
    VkMemoryAllocateFlagsInfo flags{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                    .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
    VkMemoryAllocateInfo allocation{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags, needs.size,
                                    kind};
    require(vkAllocateMemory(device, &allocation, nullptr, &memory));
    require(vkBindBufferMemory(device, buffer, memory, 0));
    require(vkMapMemory(device, memory, 0, kBytes, 0, reinterpret_cast<void **>(&mapped)));
    VkBufferDeviceAddressInfo query{.sType = VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO,
                                    .buffer = buffer};
    address = reinterpret_cast<float *>(vkGetBufferDeviceAddress(device, &query));
  }

  VkInstance instance = nullptr;
  VkPhysicalDevice physical = nullptr;
  VkDevice device = nullptr;
  uint32_t family = 0;
  VkQueue queue = nullptr;
  VkBuffer buffer = nullptr;
  VkDeviceMemory memory = nullptr;
  VkCommandPool pool = nullptr;
  VkCommandBuffer commands = nullptr;
};
