#pragma once

#include "runtime/device/Program.h"
#include "runtime/vulkan/Context.h"

namespace recurc::runtime::vulkan {

class VulkanProgram : public Program {
public:
  VulkanProgram(const Binary &binary, Context &context);

  /// A kernel with the values of its arguments.
  struct Bound {
    const Kernel *kernel;
    std::vector<int64_t> arguments;
    int64_t blocks = 1, slabs = 1;
  };
  /// Records the kernels into `commands`, in order. If that is null, it runs them and waits.
  void dispatch(const std::vector<Bound> &kernels, VkCommandBuffer commands) const;

private:
  void run(const std::vector<Dispatch> &dispatches, std::span<void *const> addresses,
           void *stream) const override;
  /// Does nothing: vkCmdFillBuffer needs a VkBuffer, and a launch has only device addresses. So
  /// with a bundle of version 1, the outputs of padding stay unwritten on Vulkan.
  void zeroRows(void *, int64_t, Extent, void *) const override {}
  void checkLimits(const Kernel &kernel, const Call &call) const override;

  Context &context;
  std::map<std::string, std::shared_ptr<std::remove_pointer_t<VkPipeline>>> pipelines;
};

} // namespace recurc::runtime::vulkan
