// Records gated linear attention into an application's own command buffer, submits that twice with
// the state updated in place, and compares the result with the CPU's.
#include "examples/vulkan_application.h"

#include <recurc/recurc.hpp>

#include <cmath>
#include <cstdio>

namespace {

constexpr int64_t kTokens = 100, kHeads = 2, kWidth = 32;
constexpr int64_t kTensor = kTokens * kHeads * kWidth, kState = kHeads * kWidth * kWidth;
/// The buffer holds q, k, v, g and out, then the state, then the workspace.
constexpr int64_t kUsed = 5 * kTensor + kState;

recurc::Tensors tensorsAt(float *base, recurc_device device) {
  recurc::Tensors tensors;
  for (const char *name : {"q", "k", "v", "g", "out"})
    tensors.push_back({name,
                       base + tensors.size() * kTensor,
                       RECURC_F32,
                       {1, kTokens, kHeads, kWidth},
                       {},
                       device});
  for (const char *name : {"state", "final_state"})
    tensors.push_back(
        {name, base + 5 * kTensor, RECURC_F32, {1, kHeads, kWidth, kWidth}, {}, device});
  return tensors;
}

float largestDifference() {
  Application application;
  recurc_vulkan_device handles = application.handles();
  recurc_device device{};
  if (recurc_vulkan_attach(&handles, &device) != RECURC_OK)
    throw std::runtime_error(recurc_last_error());

  std::vector<float> host(kUsed);
  for (int64_t i = 0; i < kUsed; ++i)
    application.mapped[i] = host[i] = -0.1F * std::fabs(std::sin(0.37F * static_cast<float>(i)));
  recurc::Spec spec = recurc::Spec::load("gla");
  recurc::Tensors tensors = tensorsAt(application.address, device),
                  onCpu = tensorsAt(host.data(), recurc::kCpu);
  recurc::PreparedKernel kernel = spec.prepare(tensors), reference = spec.prepare(onCpu);

  // The launch brings its own barriers, before and after. Nothing runs until the submission.
  application.record([&](VkCommandBuffer commands) {
    kernel.launch(tensors, commands, application.address + kUsed,
                  Application::kBytes - kUsed * sizeof(float));
  });
  for (int turn = 0; turn < 2; ++turn) {
    application.submit();
    reference.launch(onCpu);
  }
  recurc_vulkan_detach(device);

  float largest = 0;
  for (int64_t i = 0; i < kUsed; ++i)
    if (float difference = std::fabs(application.mapped[i] - host[i]); !(difference <= largest))
      largest = std::isnan(difference) ? INFINITY : difference;
  return largest;
}

} // namespace

int main() {
  try {
    float difference = largestDifference();
    std::printf("Vulkan and the CPU differ by at most %g\n", difference);
    return difference < 1e-4 ? 0 : 1;
  } catch (const std::exception &failure) {
    std::fprintf(stderr, "%s\n", failure.what());
    return 1;
  }
}
