#include "runtime/vulkan/VulkanDevice.h"

#include "runtime/jit/Jit.h"
#include "runtime/vulkan/VulkanProgram.h"

#include <algorithm>
#include <chrono>
#include <deque>

namespace recurc::runtime {
namespace vulkan {
namespace {

/// Devices from recurc_vulkan_attach are numbered from here, apart from those that recurc finds
/// itself.
constexpr int kFirstAttached = 1000;

uint64_t addressOf(const void *pointer) { return reinterpret_cast<uintptr_t>(pointer); }

/// A cooperative matrix is 16 × 16, and each of a subgroup's 32 lanes holds 8 of its elements.
constexpr int kMatrixSide = 16, kElementsInLane = 8;

/// Turns the probe's output for one matrix into a register layout of VulkanTraits, or into zero if
/// the matrix is not laid out like an `mma.sync` fragment.
///
/// probed[8 · lane + e] is 16 · row + column of the entry that the lane holds as its element e. In
/// a fragment, that entry belongs to
///
///     lane  = 4 · (row mod 8) + (column mod 8) / 2
///     value = 4 · (column / 8) + 2 · (row / 8) + column mod 2
///
/// The layout is usable if every entry is in that lane, and all lanes map elements to values alike.
int orderOf(std::span<const float> probed) {
  constexpr int kBitsInField = 3, kFieldMask = 7;
  int order = 0;
  for (int index = 0; index < std::ssize(probed); ++index) {
    int lane = index / kElementsInLane, element = index % kElementsInLane;
    int entry = static_cast<int>(probed[index]);
    int row = entry / kMatrixSide, column = entry % kMatrixSide;
    int fragmentLane = 4 * (row % 8) + column % 8 / 2;
    int fragmentValue = 4 * (column / 8) + 2 * (row / 8) + column % 2;
    int shift = kBitsInField * element;
    if (lane == 0)
      order |= fragmentValue << shift;
    if (lane != fragmentLane || (order >> shift & kFieldMask) != fragmentValue)
      return 0;
  }
  return order;
}

/// Devices are numbered in this order, so that device 0 is likely the fastest.
enum class Kind { DiscreteGpu, OtherGpu, Software };

Kind kindOf(const Adapter &adapter) {
  if (adapter.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU)
    return Kind::DiscreteGpu;
  return adapter.isSoftware() ? Kind::Software : Kind::OtherGpu;
}

class VulkanDevice : public Device {
public:
  VulkanDevice(const Adapter &adapter, int index) : adapter(adapter) {
    place = {RECURC_VULKAN, index};
    name = adapter.properties.deviceName;
    problem = adapter.problem;
    target = adapter.traits.name();
    isSoftware = adapter.isSoftware();
    processors = 0;
    memoryBytes = static_cast<int64_t>(adapter.memoryBytes);
    sharedBytes = adapter.traits.shared;
  }

  void attach(VkDevice device, VkQueue queue) {
    requireUsable();
    opened.emplace(adapter, device, queue);
  }
  void detach() {
    unloadAll();
    context().close();
  }

  std::string chooseTarget(const std::string &asked) override {
    requireUsable();
    if (kHasCompiler)
      std::call_once(probing, [&] { probeMatrices(); });
    if (asked.empty())
      return adapter.traits.name();
    std::optional<VulkanTraits> traits = VulkanTraits::parse(asked);
    if (!traits || !traits->runsOn(adapter.traits))
      throw wrongTarget(asked);
    return asked;
  }

  std::shared_ptr<Program> makeProgram(const Binary &binary) override {
    return std::make_shared<VulkanProgram>(binary, context());
  }
  MappedMemory mapHostMemory(size_t bytes) override { return context().mapHostMemory(bytes); }
  void *allocate(size_t bytes) override {
    return reinterpret_cast<void *>(context().allocate(bytes));
  }
  void deallocate(void *data) override { context().deallocate(addressOf(data)); }
  void upload(void *to, const void *from, size_t bytes) override {
    context().upload(addressOf(to), from, bytes);
  }
  void download(void *to, const void *from, size_t bytes) override {
    context().download(to, addressOf(from), bytes);
  }
  void synchronize() override {
    context().submit([](VkCommandBuffer) {});
  }

  void copyWithin(void *to, const void *from, size_t bytes, void *stream) override {
    auto record = [&](VkCommandBuffer commands) {
      context().recordCopy(commands, addressOf(to), addressOf(from), bytes);
    };
    if (stream != nullptr)
      record(static_cast<VkCommandBuffer>(stream));
    else
      context().submit(record);
  }

  double time(const std::function<void(void *)> &work, bool asGraph) override {
    constexpr double kEnoughSeconds = 2, kWarmingSeconds = 1.5;
    int calls = asGraph && !isSoftware ? kCallsInGraph : 1;
    // The first run is not timed, since a software device compiles a kernel at its first dispatch.
    work(nullptr);
    auto timeOnce = [&] {
      return context().secondsOf([&](VkCommandBuffer commands) {
        for (int call = 0; call < calls; ++call)
          work(commands);
      });
    };
    // Warm up: an idle GPU may need a second of work before it raises its clock.
    auto start = std::chrono::steady_clock::now();
    while (calls > 1 && std::chrono::steady_clock::now() - start <
                            std::chrono::duration<double>(kWarmingSeconds))
      timeOnce();
    std::vector<double> timings;
    double spent = 0;
    while (timings.size() < kTimings && spent < kEnoughSeconds) {
      timings.push_back(timeOnce() / calls);
      spent += timings.back() * calls;
    }
    return median(timings);
  }

private:
  /// The logical device is created on first use, so that listing the devices creates none.
  Context &context() {
    requireUsable();
    std::lock_guard lock(mutex);
    if (!opened) {
      VkDevice device = adapter.createDevice();
      VkQueue queue = nullptr;
      adapter.instance.vkGetDeviceQueue(device, adapter.queueFamily, 0, &queue);
      opened.emplace(adapter, device, queue);
    }
    return *opened;
  }

  /// Vulkan does not say which lane holds which element of a cooperative matrix, so portable code
  /// must convert matrices through shared memory. This runs a small kernel to find out. If the
  /// left, right and result matrices are all laid out like `mma.sync` fragments, in f16 and bf16
  /// alike, their layouts become part of the target, and kernels convert in registers.
  void probeMatrices() {
    VulkanTraits &traits = adapter.traits;
    std::optional<std::array<int, 3>> agreed;
    for (int VulkanTraits::*type : {&VulkanTraits::f16, &VulkanTraits::bf16}) {
      if (traits.*type == 0)
        continue;
      VulkanTraits single{.lanes = traits.lanes};
      single.*type = 1;
      VulkanProgram program(compileProbe(single.name()), context());
      std::array<std::array<float, kMatrixSide * kMatrixSide>, 3> probed{};
      std::shared_ptr<void> memory = borrow(sizeof probed);
      program.dispatch({{&program.plan.steps[0].variants[0].kernel,
                         {static_cast<int64_t>(addressOf(memory.get()))}}},
                       nullptr);
      download(probed.data(), memory.get(), sizeof probed);
      std::array orders{orderOf(probed[0]), orderOf(probed[1]), orderOf(probed[2])};
      if (std::ranges::count(orders, 0) > 0 || orders != agreed.value_or(orders))
        return;
      agreed = orders;
    }
    if (agreed)
      std::tie(traits.left, traits.right, traits.result) = std::tuple_cat(*agreed);
  }

  Adapter adapter;
  std::mutex mutex;
  std::once_flag probing;
  std::optional<Context> opened;
};

/// Never destroyed: at exit, the driver may already be gone.
struct Registry {
  std::mutex mutex;
  /// Those that recurc found itself, and those from recurc_vulkan_attach.
  std::deque<VulkanDevice> own, attached;
};

Registry &registry() {
  static auto *instance = new Registry();
  return *instance;
}

} // namespace
} // namespace vulkan

using namespace vulkan;

int vulkanDeviceCount() {
  std::lock_guard lock(registry().mutex);
  std::deque<VulkanDevice> &devices = registry().own;
  if (devices.empty()) {
    const Instance &instance = Instance::own();
    std::vector<Adapter> adapters;
    for (VkPhysicalDevice handle : listOf<VkPhysicalDevice>(
             [&](auto... list) { instance.vkEnumeratePhysicalDevices(instance.handle, list...); }))
      adapters.emplace_back(instance, handle);
    for (Kind kind : {Kind::DiscreteGpu, Kind::OtherGpu, Kind::Software})
      for (const Adapter &adapter : adapters)
        if (kindOf(adapter) == kind)
          devices.emplace_back(adapter, static_cast<int>(devices.size()));
  }
  if (devices.empty())
    throw Error(Error::Kind::Device,
                "there is no Vulkan device; install your GPU's driver, or use the CPU");
  return static_cast<int>(devices.size());
}

Device &vulkanDevice(int index) {
  int count = index >= kFirstAttached ? 0 : vulkanDeviceCount();
  std::lock_guard lock(registry().mutex);
  if (index >= kFirstAttached && index - kFirstAttached < std::ssize(registry().attached))
    return registry().attached[index - kFirstAttached];
  if (index < 0 || index >= count)
    throw Error(Error::Kind::Device, "there is no Vulkan device " + std::to_string(index) +
                                         "; `recurc devices` lists them");
  return registry().own[index];
}

recurc_device attachVulkanDevice(const recurc_vulkan_device &given) {
  Adapter adapter(
      Instance(reinterpret_cast<PFN_vkGetInstanceProcAddr>(given.get_instance_proc_addr),
               static_cast<VkInstance>(given.instance)),
      static_cast<VkPhysicalDevice>(given.physical_device));
  adapter.queueFamily = given.queue_family;
  adapter.traits.f16 &= given.f16_matrices != 0 ? 1 : 0;
  adapter.traits.bf16 &= given.bf16_matrices != 0 ? 1 : 0;
  std::lock_guard lock(registry().mutex);
  std::deque<VulkanDevice> &devices = registry().attached;
  VulkanDevice &device =
      devices.emplace_back(adapter, kFirstAttached + static_cast<int>(devices.size()));
  try {
    device.attach(static_cast<VkDevice>(given.device), static_cast<VkQueue>(given.queue));
  } catch (...) {
    devices.pop_back();
    throw;
  }
  return device.place;
}

void detachVulkanDevice(recurc_device device) {
  if (device.backend != RECURC_VULKAN || device.index < kFirstAttached)
    throw invalid("only a device from recurc_vulkan_attach can be detached");
  static_cast<VulkanDevice &>(vulkanDevice(device.index)).detach();
}

} // namespace recurc::runtime
