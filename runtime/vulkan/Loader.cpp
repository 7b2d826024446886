#include "runtime/vulkan/Loader.h"

#include "dialect/contract/Error.h"

#include <dlfcn.h>

namespace recurc::runtime::vulkan {

Instance::Instance(PFN_vkGetInstanceProcAddr find, VkInstance handle) : find(find), handle(handle) {
#define RECURC_FIND(name) vk##name = reinterpret_cast<PFN_vk##name>(find(handle, "vk" #name));
  RECURC_VULKAN_FUNCTIONS(RECURC_FIND)
#undef RECURC_FIND
  if (vkGetPhysicalDeviceProperties2 == nullptr || vkGetBufferDeviceAddress == nullptr)
    throw Error(
        Error::Kind::Device,
        "the Vulkan instance is older than 1.3; update the loader, and ask for that apiVersion");
}

const Instance &Instance::own() {
  static const Instance instance = [] {
    void *library = dlopen("libvulkan.so.1", RTLD_NOW | RTLD_LOCAL);
    void *symbol = library != nullptr ? dlsym(library, "vkGetInstanceProcAddr") : nullptr;
    if (symbol == nullptr)
      throw Error(Error::Kind::Device,
                  std::string("there is no Vulkan loader (") + dlerror() +
                      "); install one, such as Debian's libvulkan1, or use the CPU");
    auto find = reinterpret_cast<PFN_vkGetInstanceProcAddr>(symbol);
    VkApplicationInfo application{.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                  .pEngineName = "recurc",
                                  .apiVersion = VK_API_VERSION_1_3};
    VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                              .pApplicationInfo = &application};
    VkInstance handle = nullptr;
    check(reinterpret_cast<PFN_vkCreateInstance>(find(nullptr, "vkCreateInstance"))(&info, nullptr,
                                                                                    &handle),
          "start Vulkan");
    return Instance(find, handle);
  }();
  return instance;
}

void check(VkResult result, const char *action) {
  if (result == VK_SUCCESS)
    return;
  std::string reason = "Vulkan reports error " + std::to_string(result);
  if (result == VK_ERROR_DEVICE_LOST)
    reason = "the Vulkan device was lost, to a fault or to the driver's time limit; check the "
             "tensors' addresses, and start again with a new device";
  else if (result == VK_ERROR_OUT_OF_DEVICE_MEMORY || result == VK_ERROR_OUT_OF_HOST_MEMORY)
    reason = "Vulkan is out of memory; free some, or split the batch";
  else if (result == VK_ERROR_INCOMPATIBLE_DRIVER)
    reason = "there is no Vulkan driver; install your GPU's, or use the CPU";
  throw Error(Error::Kind::Device, std::string("cannot ") + action + ": " + reason);
}

} // namespace recurc::runtime::vulkan
