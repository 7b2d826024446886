// One call of a spec, on arrays that it copies to a device and back.
#pragma once

#include "tools/recurc/Array.h"

#include <optional>

namespace recurc::cli {

struct ChosenDevice {
  recurc_device device = kCpu;
  std::string name;
  /// Whether kernels run on the CPU, directly or through a software Vulkan device.
  bool isSoftware = true;
};

/// `backend` is "auto", "cuda", "vulkan" or "cpu". "auto" takes a CUDA GPU, or else a Vulkan device
/// that is not software, or else the CPU. A GPU backend that is named but missing is an error.
ChosenDevice chooseDevice(const std::string &backend, int index);

/// Prints the remarks of a kernel's plan to stderr.
void reportRemarks(const nlohmann::json &plan);

class Job {
public:
  /// The inputs must outlive the job.
  Job(const Spec &spec, const Config &config, const Arrays &inputs, recurc_device device);

  /// Launches, and fills `outputs`.
  void run();

  Arrays outputs;
  /// On a GPU, the copies of the inputs and then of the outputs. Empty on the CPU.
  std::vector<DeviceBuffer> buffers;
  Tensors tensors;
  std::optional<DeviceBuffer> workspace;
  PreparedKernel kernel{nullptr};
};

} // namespace recurc::cli
