// One call of a spec, on arrays that it copies to a device and back.
#pragma once

#include "tools/recurc/Array.h"

#include <optional>

namespace recurc::cli {

struct ChosenDevice {
  recurc_device device = kCpu;
  std::string name;
  bool isSoftware = true;
};

/// `backend` is "auto", "cuda", "vulkan" or "cpu". Only "auto" settles for the CPU, and it passes
/// over a software Vulkan device.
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
  std::vector<DeviceBuffer> buffers;
  Tensors tensors;
  std::optional<DeviceBuffer> workspace;
  PreparedKernel kernel{nullptr};
};

} // namespace recurc::cli
