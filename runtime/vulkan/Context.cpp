#include "runtime/vulkan/Context.h"

#include "runtime/call/Config.h"

#include <array>
#include <cstring>
#include <utility>

namespace recurc::runtime::vulkan {
namespace {

/// Copies between the host and the device pass through a host-visible buffer of this size.
constexpr uint64_t kStagingBytes = 32 << 20;
/// Every buffer is aligned as memory from cudaMalloc is.
constexpr uint64_t kAlignment = 256;
constexpr VkBufferUsageFlags kCopied =
    VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT;
constexpr VkBufferUsageFlags kAddressed =
    kCopied | VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT;
constexpr VmaAllocationCreateInfo kOnDevice{.usage = VMA_MEMORY_USAGE_AUTO_PREFER_DEVICE};
constexpr VmaAllocationCreateInfo kOnHost{.flags = VMA_ALLOCATION_CREATE_HOST_ACCESS_RANDOM_BIT,
                                          .usage = VMA_MEMORY_USAGE_AUTO_PREFER_HOST};

} // namespace

Context::Context(const Adapter &adapter, VkDevice device, VkQueue queue)
    : adapter(adapter), device(device), queue(queue) {
  try {
    open();
  } catch (...) {
    close();
    throw;
  }
}

void Context::open() {
  const char *action = "set up the Vulkan device";
  VmaVulkanFunctions functions{.vkGetInstanceProcAddr = vk.find,
                               .vkGetDeviceProcAddr = vk.vkGetDeviceProcAddr};
  VmaAllocatorCreateInfo memory{.flags = VMA_ALLOCATOR_CREATE_BUFFER_DEVICE_ADDRESS_BIT,
                                .physicalDevice = adapter.handle,
                                .device = device,
                                .pVulkanFunctions = &functions,
                                .instance = vk.handle,
                                .vulkanApiVersion = VK_API_VERSION_1_3};
  check(vmaCreateAllocator(&memory, &allocator), action);
  arguments = createBuffer(kArgumentBytes + kArgumentRange,
                           kCopied | VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT, kOnDevice);
  zeros = createBuffer(kAlignment, kAddressed, kOnDevice);

  VkCommandPoolCreateInfo pool{.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                               .queueFamilyIndex = adapter.queueFamily};
  check(vk.vkCreateCommandPool(device, &pool, nullptr, &commandPool), action);
  VkCommandBufferAllocateInfo commands{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                       .commandPool = commandPool,
                                       .commandBufferCount = 1};
  check(vk.vkAllocateCommandBuffers(device, &commands, &ownCommands), action);
  VkQueryPoolCreateInfo queries{.sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                .queryCount = 2};
  check(vk.vkCreateQueryPool(device, &queries, nullptr, &timestamps), action);

  constexpr VkDescriptorType kType = VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC;
  VkDescriptorSetLayoutBinding binding{0, kType, 1, VK_SHADER_STAGE_COMPUTE_BIT};
  VkDescriptorSetLayoutCreateInfo bindings{.sType =
                                               VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
                                           .bindingCount = 1,
                                           .pBindings = &binding};
  check(vk.vkCreateDescriptorSetLayout(device, &bindings, nullptr, &setLayout), action);
  VkPushConstantRange pushed{VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof(PushConstants)};
  VkPipelineLayoutCreateInfo layout{.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                    .setLayoutCount = 1,
                                    .pSetLayouts = &setLayout,
                                    .pushConstantRangeCount = 1,
                                    .pPushConstantRanges = &pushed};
  check(vk.vkCreatePipelineLayout(device, &layout, nullptr, &pipelineLayout), action);
  VkDescriptorPoolSize size{kType, 1};
  VkDescriptorPoolCreateInfo descriptors{.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO,
                                         .maxSets = 1,
                                         .poolSizeCount = 1,
                                         .pPoolSizes = &size};
  check(vk.vkCreateDescriptorPool(device, &descriptors, nullptr, &descriptorPool), action);
  VkDescriptorSetAllocateInfo set{.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO,
                                  .descriptorPool = descriptorPool,
                                  .descriptorSetCount = 1,
                                  .pSetLayouts = &setLayout};
  check(vk.vkAllocateDescriptorSets(device, &set, &argumentSet), action);
  VkDescriptorBufferInfo range{arguments.handle, 0, kArgumentRange};
  VkWriteDescriptorSet write{.sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                             .dstSet = argumentSet,
                             .descriptorCount = 1,
                             .descriptorType = kType,
                             .pBufferInfo = &range};
  vk.vkUpdateDescriptorSets(device, 1, &write, 0, nullptr);
  submit([&](VkCommandBuffer own) { vk.vkCmdFillBuffer(own, zeros.handle, 0, VK_WHOLE_SIZE, 0); });
}

void Context::close() noexcept {
  std::lock_guard lock(mutex);
  if (device == nullptr)
    return;
  vk.vkQueueWaitIdle(queue);
  for (VkPipeline pipeline : std::exchange(pipelines, {}))
    vk.vkDestroyPipeline(device, pipeline, nullptr);
  vk.vkDestroyDescriptorPool(device, descriptorPool, nullptr);
  vk.vkDestroyPipelineLayout(device, pipelineLayout, nullptr);
  vk.vkDestroyDescriptorSetLayout(device, setLayout, nullptr);
  vk.vkDestroyQueryPool(device, timestamps, nullptr);
  vk.vkDestroyCommandPool(device, commandPool, nullptr);
  if (allocator != nullptr) {
    for (const auto &[address, buffer] : buffers)
      vmaDestroyBuffer(allocator, buffer.handle, buffer.allocation);
    for (const Buffer &buffer : {arguments, zeros, staging})
      vmaDestroyBuffer(allocator, buffer.handle, buffer.allocation);
    vmaDestroyAllocator(allocator);
  }
  buffers.clear();
  device = nullptr;
}

void Context::requireOpen() const {
  std::lock_guard lock(mutex);
  if (device == nullptr)
    throw Error(Error::Kind::Device,
                "the Vulkan device was detached; attach it again, and prepare the kernel anew");
}

Buffer Context::createBuffer(uint64_t bytes, VkBufferUsageFlags usage,
                             const VmaAllocationCreateInfo &memory) {
  Buffer buffer{.bytes = bytes};
  VkBufferCreateInfo info{
      .sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, .size = bytes, .usage = usage};
  check(vmaCreateBufferWithAlignment(allocator, &info, &memory, kAlignment, &buffer.handle,
                                     &buffer.allocation, nullptr),
        "allocate a buffer");
  VkBufferDeviceAddressInfo query{.sType = VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO,
                                  .buffer = buffer.handle};
  if (usage == kAddressed)
    buffer.address = vk.vkGetBufferDeviceAddress(device, &query);
  return buffer;
}

uint64_t Context::allocate(uint64_t bytes) {
  std::lock_guard lock(mutex);
  requireOpen();
  if (bytes > adapter.largestBuffer)
    throw Error(Error::Kind::Unsupported,
                "a buffer of " + std::to_string(bytes) + " bytes is past the limit of " +
                    std::to_string(adapter.largestBuffer) + " on " + adapter.properties.deviceName +
                    "; split the batch or the sequence");
  Buffer buffer = createBuffer(std::max<uint64_t>(bytes, 1), kAddressed, kOnDevice);
  buffers[buffer.address] = buffer;
  return buffer.address;
}

MappedMemory Context::mapHostMemory(uint64_t bytes) {
  std::lock_guard lock(mutex);
  requireOpen();
  VmaAllocationCreateInfo memory = kOnHost;
  memory.flags |= VMA_ALLOCATION_CREATE_MAPPED_BIT;
  memory.requiredFlags = VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  Buffer buffer = createBuffer(bytes, kAddressed, memory);
  buffers[buffer.address] = buffer;
  VmaAllocationInfo allocation{};
  vmaGetAllocationInfo(allocator, buffer.allocation, &allocation);
  return {allocation.pMappedData, buffer.address};
}

const Buffer &Context::bufferAt(uint64_t address, uint64_t bytes) {
  requireOpen();
  // Only the last buffer that starts at or before the address can hold it.
  if (auto after = buffers.upper_bound(address); after != buffers.begin()) {
    const Buffer &buffer = std::prev(after)->second;
    if (bytes <= buffer.bytes && address - buffer.address <= buffer.bytes - bytes)
      return buffer;
  }
  throw invalid(
      "on Vulkan, this takes only memory that lies within one block from recurc_allocate");
}

void Context::deallocate(uint64_t address) {
  std::lock_guard lock(mutex);
  if (address == 0)
    return;
  Buffer buffer = bufferAt(address, 1);
  vmaDestroyBuffer(allocator, buffer.handle, buffer.allocation);
  buffers.erase(buffer.address);
}

void Context::inPieces(uint64_t bytes, const std::function<void(uint64_t, uint64_t)> &move) {
  if (staging.handle == nullptr)
    staging = createBuffer(kStagingBytes, kCopied, kOnHost);
  for (uint64_t first = 0; first < bytes; first += kStagingBytes)
    move(first, std::min(kStagingBytes, bytes - first));
}

void Context::upload(uint64_t to, const void *from, uint64_t bytes) {
  std::lock_guard lock(mutex);
  const Buffer &buffer = bufferAt(to, bytes);
  inPieces(bytes, [&](uint64_t first, uint64_t count) {
    check(vmaCopyMemoryToAllocation(allocator, static_cast<const char *>(from) + first,
                                    staging.allocation, 0, count),
          "copy to the device");
    VkBufferCopy region{0, to - buffer.address + first, count};
    submit([&](VkCommandBuffer own) {
      vk.vkCmdCopyBuffer(own, staging.handle, buffer.handle, 1, &region);
    });
  });
}

void Context::download(void *to, uint64_t from, uint64_t bytes) {
  std::lock_guard lock(mutex);
  const Buffer &buffer = bufferAt(from, bytes);
  inPieces(bytes, [&](uint64_t first, uint64_t count) {
    VkBufferCopy region{from - buffer.address + first, 0, count};
    submit([&](VkCommandBuffer own) {
      vk.vkCmdCopyBuffer(own, buffer.handle, staging.handle, 1, &region);
    });
    check(vmaCopyAllocationToMemory(allocator, staging.allocation, 0,
                                    static_cast<char *>(to) + first, count),
          "copy from the device");
  });
}

void Context::recordCopy(VkCommandBuffer commands, uint64_t to, uint64_t from, uint64_t bytes) {
  std::lock_guard lock(mutex);
  const Buffer &source = bufferAt(from, bytes), &destination = bufferAt(to, bytes);
  VkBufferCopy region{from - source.address, to - destination.address, bytes};
  vk.vkCmdCopyBuffer(commands, source.handle, destination.handle, 1, &region);
  recordBarrier(commands);
}

VkPipeline Context::createPipeline(const std::string &code, const std::string &entry) {
  requireOpen();
  std::vector<uint32_t> words(code.size() / sizeof(uint32_t));
  std::memcpy(words.data(), code.data(), words.size() * sizeof(uint32_t));
  VkShaderModuleCreateInfo source{.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                  .codeSize = code.size(),
                                  .pCode = words.data()};
  VkShaderModule module = nullptr;
  check(vk.vkCreateShaderModule(device, &source, nullptr, &module), "load SPIR-V");
  VkPipelineShaderStageRequiredSubgroupSizeCreateInfo lanes{
      .sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO,
      .requiredSubgroupSize = adapter.requiredLanes};
  VkComputePipelineCreateInfo info{
      .sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
      .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                .pNext = adapter.requiredLanes != 0 ? &lanes : nullptr,
                .flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT,
                .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                .module = module,
                .pName = entry.c_str()},
      .layout = pipelineLayout};
  VkPipeline pipeline = nullptr;
  VkResult result = vk.vkCreateComputePipelines(device, nullptr, 1, &info, nullptr, &pipeline);
  vk.vkDestroyShaderModule(device, module, nullptr);
  // NVIDIA's driver limits a thread's register spills, and gives only this code for a kernel that
  // exceeds the limit.
  if (result == VK_ERROR_UNKNOWN)
    throw Error(Error::Kind::Device,
                "the Vulkan driver cannot compile the kernel '" + entry +
                    "', most likely because its threads hold too many values; use the target "
                    "that `recurc devices` prints, smaller feature sizes, or another backend");
  check(result, "compile a kernel");
  std::lock_guard lock(mutex);
  pipelines.insert(pipeline);
  return pipeline;
}

void Context::destroyPipeline(VkPipeline pipeline) noexcept {
  std::lock_guard lock(mutex);
  if (pipelines.erase(pipeline) != 0)
    vk.vkDestroyPipeline(device, pipeline, nullptr);
}

void Context::recordBarrier(VkCommandBuffer commands) const {
  constexpr VkPipelineStageFlags kStages =
      VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
  VkMemoryBarrier barrier{.sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
                          .srcAccessMask = VK_ACCESS_MEMORY_WRITE_BIT,
                          .dstAccessMask = VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT};
  vk.vkCmdPipelineBarrier(commands, kStages, kStages | VK_PIPELINE_STAGE_HOST_BIT, 0, 1, &barrier,
                          0, nullptr, 0, nullptr);
}

void Context::submit(const std::function<void(VkCommandBuffer)> &record) {
  std::lock_guard lock(mutex);
  requireOpen();
  const char *action = "run commands";
  check(vk.vkResetCommandPool(device, commandPool, 0), action);
  VkCommandBufferBeginInfo begin{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
                                 .flags = VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT};
  check(vk.vkBeginCommandBuffer(ownCommands, &begin), action);
  recordBarrier(ownCommands);
  record(ownCommands);
  recordBarrier(ownCommands);
  check(vk.vkEndCommandBuffer(ownCommands), action);
  VkSubmitInfo info{.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                    .commandBufferCount = 1,
                    .pCommandBuffers = &ownCommands};
  check(vk.vkQueueSubmit(queue, 1, &info, nullptr), action);
  check(vk.vkQueueWaitIdle(queue), action);
}

double Context::secondsOf(const std::function<void(VkCommandBuffer)> &record) {
  std::lock_guard lock(mutex);
  if (adapter.properties.limits.timestampComputeAndGraphics == VK_FALSE)
    throw Error(Error::Kind::Unsupported, std::string(adapter.properties.deviceName) +
                                              " has no timestamps; time a launch from the host");
  submit([&](VkCommandBuffer own) {
    vk.vkCmdResetQueryPool(own, timestamps, 0, 2);
    vk.vkCmdWriteTimestamp(own, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, timestamps, 0);
    record(own);
    vk.vkCmdWriteTimestamp(own, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, timestamps, 1);
  });
  std::array<uint64_t, 2> ticks{};
  check(vk.vkGetQueryPoolResults(device, timestamps, 0, 2, sizeof ticks, ticks.data(),
                                 sizeof ticks[0],
                                 VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT),
        "read the time");
  // timestampPeriod is in nanoseconds.
  return static_cast<double>(ticks[1] - ticks[0]) * adapter.properties.limits.timestampPeriod *
         1e-9;
}

} // namespace recurc::runtime::vulkan
