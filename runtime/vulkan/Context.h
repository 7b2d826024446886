// A logical device, with all that recurc keeps on it.
#pragma once

#include "runtime/device/ErrorFlags.h"
#include "runtime/vulkan/Adapter.h"
#include "runtime/vulkan/Allocator.h"

#include <functional>
#include <map>
#include <mutex>
#include <set>

namespace recurc::runtime::vulkan {

struct Buffer {
  VkBuffer handle = nullptr;
  VmaAllocation allocation = nullptr;
  uint64_t address = 0, bytes = 0;
};

/// What differs between the dispatches of one kernel. A large grid takes several, so the kernel
/// adds `firstBlock` to its workgroup's index. `slab` is the value of kSlab.
struct PushConstants {
  uint32_t firstBlock = 0, slab = 0;
};

class Context {
public:
  /// Kernels read their arguments from a uniform buffer. Each sees a window of this many bytes.
  static constexpr uint32_t kArgumentRange = 4096;
  /// The most bytes that one vkCmdUpdateBuffer can write to that buffer.
  static constexpr uint32_t kArgumentBytes = 65536;

  Context(const Adapter &adapter, VkDevice device, VkQueue queue);
  Context(const Context &) = delete;
  ~Context() { close(); }

  /// Destroys all that recurc made on the device. Later calls fail.
  void close() noexcept;
  void requireOpen() const;

  uint64_t allocate(uint64_t bytes);
  void deallocate(uint64_t address);
  /// Host-coherent memory that kernels can address. It lasts until `close`.
  MappedMemory mapHostMemory(uint64_t bytes);
  void upload(uint64_t to, const void *from, uint64_t bytes);
  void download(void *to, uint64_t from, uint64_t bytes);
  void recordCopy(VkCommandBuffer commands, uint64_t to, uint64_t from, uint64_t bytes);

  VkPipeline createPipeline(const std::string &code, const std::string &entry);
  void destroyPipeline(VkPipeline pipeline) noexcept;

  /// Records into recurc's own command buffer, submits it, and waits.
  void submit(const std::function<void(VkCommandBuffer)> &record);
  /// Orders all earlier kernels and copies before all later ones, and before the host.
  void recordBarrier(VkCommandBuffer commands) const;
  /// Submits the commands, and measures them with the device's timestamps.
  double secondsOf(const std::function<void(VkCommandBuffer)> &record);

  const Adapter adapter;
  const Instance &vk = adapter.instance;
  VkPipelineLayout pipelineLayout = nullptr;
  VkDescriptorSet argumentSet = nullptr;
  /// The uniform buffer of kernel arguments.
  Buffer arguments;
  /// A load that would be out of bounds reads from this buffer of zeros instead.
  Buffer zeros;

private:
  void open();
  Buffer createBuffer(uint64_t bytes, VkBufferUsageFlags usage,
                      const VmaAllocationCreateInfo &memory);
  /// The buffer from `allocate` that holds these bytes.
  const Buffer &bufferAt(uint64_t address, uint64_t bytes);
  /// Calls `move` for each piece that fits the staging buffer.
  void inPieces(uint64_t bytes, const std::function<void(uint64_t first, uint64_t count)> &move);

  VkDevice device;
  VkQueue queue;
  mutable std::recursive_mutex mutex;
  VmaAllocator allocator = nullptr;
  VkCommandPool commandPool = nullptr;
  VkCommandBuffer ownCommands = nullptr;
  VkDescriptorSetLayout setLayout = nullptr;
  VkDescriptorPool descriptorPool = nullptr;
  VkQueryPool timestamps = nullptr;
  Buffer staging;
  std::map<uint64_t, Buffer> buffers;
  std::set<VkPipeline> pipelines;
};

} // namespace recurc::runtime::vulkan
