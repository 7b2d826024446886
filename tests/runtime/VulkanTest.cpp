// An application's device, seen through a loader that can be made to fail.
#include "examples/vulkan_application.h"
#include "tests/runtime/Fixture.h"

#include <string_view>

namespace {

using testing::HasSubstr;

bool hidesInt64 = false, isLost = false, refusesKernels = false;

void queryFeatures(VkPhysicalDevice device, VkPhysicalDeviceFeatures2 *features) {
  vkGetPhysicalDeviceFeatures2(device, features);
  features->features.shaderInt64 = hidesInt64 ? VK_FALSE : VK_TRUE;
}

VkResult submit(VkQueue queue, uint32_t count, const VkSubmitInfo *work, VkFence fence) {
  return isLost ? VK_ERROR_DEVICE_LOST : vkQueueSubmit(queue, count, work, fence);
}

VkResult createPipelines(VkDevice device, VkPipelineCache cache, uint32_t count,
                         const VkComputePipelineCreateInfo *infos,
                         const VkAllocationCallbacks *allocator, VkPipeline *pipelines) {
  if (refusesKernels)
    return VK_ERROR_UNKNOWN;
  return vkCreateComputePipelines(device, cache, count, infos, allocator, pipelines);
}

PFN_vkVoidFunction find(VkInstance instance, const char *name) {
  if (std::string_view(name) == "vkGetPhysicalDeviceFeatures2")
    return reinterpret_cast<PFN_vkVoidFunction>(queryFeatures);
  if (std::string_view(name) == "vkQueueSubmit")
    return reinterpret_cast<PFN_vkVoidFunction>(submit);
  if (std::string_view(name) == "vkCreateComputePipelines")
    return reinterpret_cast<PFN_vkVoidFunction>(createPipelines);
  return vkGetInstanceProcAddr(instance, name);
}

class Vulkan : public RuntimeTest {
protected:
  recurc_status attach() {
    recurc_vulkan_device handles = application.handles();
    handles.get_instance_proc_addr = reinterpret_cast<void (*)()>(find);
    return recurc_vulkan_attach(&handles, &device);
  }

  void TearDown() override {
    hidesInt64 = isLost = refusesKernels = false;
    recurc_vulkan_detach(device);
    RuntimeTest::TearDown();
  }

  [[nodiscard]] recurc::Tensors convolution(int64_t tokens) const {
    float *base = application.address;
    return {{"x", base, RECURC_F32, {1, tokens, 1024}, {}, device},
            {"weight", base + (1 << 20), RECURC_F32, {1024, 4}, {}, device},
            {"out", base + (2 << 20), RECURC_F32, {1, tokens, 1024}, {}, device}};
  }

  std::string errorOfLaunch(int64_t tokens, const std::function<void()> &fault) {
    recurc::PreparedKernel kernel = recurc::Spec::load("causal_conv1d").prepare(convolution(8));
    kernel.launch(convolution(8));
    fault();
    try {
      kernel.launch(convolution(tokens));
    } catch (const recurc::Failure &failure) {
      return failure.what();
    }
    return "";
  }

  Application application;
  recurc_device device{};
};

TEST_F(Vulkan, AMissingFeatureIsNamed) {
  hidesInt64 = true;
  EXPECT_EQ(attach(), RECURC_UNSUPPORTED);
  EXPECT_THAT(recurc_last_error(), HasSubstr("lacks shaderInt64"));
}

TEST_F(Vulkan, ALostDeviceIsReported) {
  ASSERT_EQ(attach(), RECURC_OK);
  EXPECT_THAT(errorOfLaunch(8, [] { isLost = true; }), HasSubstr("the Vulkan device was lost"));
}

TEST_F(Vulkan, AKernelThatTheDriverRefusesIsNamedWithARemedy) {
  ASSERT_EQ(attach(), RECURC_OK);
  refusesKernels = true;
  auto prepare = [&] { return recurc::Spec::load("causal_conv1d").prepare(convolution(8)); };
  EXPECT_THAT(prepare, testing::ThrowsMessage<recurc::Failure>(testing::AllOf(
                           HasSubstr("'recurc_streaming'"), HasSubstr("`recurc devices`"))));
  refusesKernels = false;
  EXPECT_NO_THROW(prepare());
}

TEST_F(Vulkan, ATensorPastTheLimitIsRefusedByName) {
  ASSERT_EQ(attach(), RECURC_OK);
  EXPECT_THAT(errorOfLaunch(1 << 30, [] {}), HasSubstr("'x' is past the limit"));
  void *data = nullptr;
  EXPECT_EQ(recurc_allocate(device, size_t{1} << 50, &data), RECURC_UNSUPPORTED);
  EXPECT_THAT(recurc_last_error(), HasSubstr("past the limit"));
}

TEST_F(Vulkan, AKernelOfADetachedDeviceFails) {
  ASSERT_EQ(attach(), RECURC_OK);
  EXPECT_THAT(errorOfLaunch(8, [&] { recurc_vulkan_detach(device); }), HasSubstr("was detached"));
}

TEST_F(Vulkan, RecordedCommandsOutliveTheirKernel) {
  ASSERT_EQ(attach(), RECURC_OK);
  constexpr int kWeights = 1 << 20, kOutputs = 2 << 20, kLastToken = 7 * 1024;
  std::fill_n(application.mapped, 8 * 1024, 1.0F);
  std::fill_n(application.mapped + kWeights, 4 * 1024, 1.0F);
  application.record([&](VkCommandBuffer commands) {
    recurc::Spec::load("causal_conv1d").prepare(convolution(8)).launch(convolution(8), commands);
  });
  recurc::clearCache();
  application.submit();
  EXPECT_EQ(application.mapped[kOutputs + kLastToken], 4);
}

TEST_F(Vulkan, CopiesStayWithinAnAllocation) {
  ASSERT_EQ(attach(), RECURC_OK);
  void *data = nullptr;
  ASSERT_EQ(recurc_allocate(device, 8, &data), RECURC_OK);
  EXPECT_EQ(recurc_copy_to_device(device, data, "too many bytes", 9), RECURC_INVALID_ARGUMENT);
}

} // namespace
