#include "runtime/vulkan/VulkanDevice.h"

#include "runtime/jit/Jit.h"
#include "runtime/vulkan/VulkanProgram.h"

#include <algorithm>
#include <chrono>
#include <deque>

namespace recurc::runtime {
namespace vulkan {
namespace {

/// The numbers of devices that applications hand in start here.
constexpr int kFirstAttached = 1000;

uint64_t addressOf(const void *pointer) { return reinterpret_cast<uintptr_t>(pointer); }

/// Which register of a fragment each element is, if that is the same in every lane. Otherwise zero.
int orderOf(std::span<const float> probed) {
  int order = 0;
  for (int index = 0; index < std::ssize(probed); ++index) {
    int lane = index / 8, element = index % 8, entry = static_cast<int>(probed[index]);
    int row = entry / 16, column = entry % 16, found = row / 8 * 2 + column / 8 * 4 + column % 2;
    if (lane == 0)
      order |= found << (3 * element);
    if (lane != row % 8 * 4 + column % 8 / 2 || (order >> (3 * element) & 7) != found)
      return 0;
  }
  return order;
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
    stream != nullptr ? record(static_cast<VkCommandBuffer>(stream)) : context().submit(record);
  }

  double time(const std::function<void(void *)> &work, bool asGraph) override {
    constexpr double kEnoughSeconds = 2, kWarmingSeconds = 1.5;
    int calls = asGraph && !isSoftware ? kCallsInGraph : 1;
    // A software device compiles a kernel at its first dispatch.
    work(nullptr);
    auto timeOnce = [&] {
      return context().secondsOf([&](VkCommandBuffer commands) {
        for (int call = 0; call < calls; ++call)
          work(commands);
      });
    };
    // An idle GPU may take a second of work to leave its slowest clock.
    auto start = std::chrono::steady_clock::now();
    while (calls > 1 && std::chrono::steady_clock::now() - start <
                            std::chrono::duration<double>(kWarmingSeconds))
      timeOnce();
    std::vector<double> timings;
    for (double spent = 0; timings.size() < kTimings && spent < kEnoughSeconds;
         spent += timings.back() * calls)
      timings.push_back(timeOnce() / calls);
    return median(timings);
  }

private:
  /// Listing devices opens none.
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

  /// Vulkan does not say where a matrix's elements lie. Where they are found to lie as in a
  /// fragment, kernels skip a trip through shared memory.
  void probeMatrices() {
    VulkanTraits &traits = adapter.traits;
    std::optional<std::array<int, 3>> agreed;
    for (int VulkanTraits::*type : {&VulkanTraits::f16, &VulkanTraits::bf16}) {
      if (traits.*type == 0)
        continue;
      VulkanTraits single{.lanes = traits.lanes};
      single.*type = 1;
      VulkanProgram program(compileProbe(single.name()), context());
      std::array<std::array<float, 256>, 3> probed{};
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
    for (int rank : {0, 1, 2})
      for (const Adapter &adapter : adapters)
        if (rank == (adapter.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU ? 0
                     : adapter.isSoftware()                                                ? 2
                                                                                           : 1))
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
