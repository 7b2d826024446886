#include "tools/recurc/Job.h"

#include <nlohmann/json.hpp>

#include <iostream>

using nlohmann::json;

namespace recurc::cli {

ChosenDevice chooseDevice(const std::string &backend, int index) {
  json found = json::parse(devicesJson());
  // CUDA's devices are listed before Vulkan's, so "auto" prefers them.
  for (const json &device : found["devices"]) {
    if (device["backend"] == "cpu" || device["index"] != index)
      continue;
    bool isWanted =
        backend == "auto" ? !device["software"].get<bool>() : device["backend"] == backend;
    if (isWanted)
      return {device["backend"] == "cuda" ? cuda(index) : vulkan(index), device["name"],
              device["software"]};
  }
  if ((backend != "auto" && backend != "cpu") || index != 0) {
    std::string reasons;
    for (const json &note : found["notes"])
      reasons += ": " + note.get<std::string>();
    throw std::runtime_error("cannot use device " + std::to_string(index) + " of the backend '" +
                             backend + "'" + reasons + "; `recurc devices` lists what there is");
  }
  return {kCpu, found["devices"][0]["name"]};
}

void reportRemarks(const json &plan) {
  for (const json &remark : plan["remarks"])
    std::cerr << remark.get<std::string>() << "\n";
  if (std::string problem = plan.value("cache_problem", ""); !problem.empty())
    std::cerr << "warning: the kernel was not cached (" << problem
              << "); set RECURC_CACHE_DIR to a writable folder\n";
}

Job::Job(const Spec &spec, const Config &config, const Arrays &inputs, recurc_device device)
    : tensors(viewsOf(inputs)) {
  for (const json &output : json::parse(spec.outputsJson(tensors, config)))
    outputs.push_back(Array::zeros(output));
  std::ranges::copy(viewsOf(outputs), std::back_inserter(tensors));
  if (device.backend != RECURC_CPU) {
    for (size_t i = 0; i < tensors.size(); ++i) {
      const Array &array = i < inputs.size() ? inputs[i] : outputs[i - inputs.size()];
      buffers.emplace_back(device, array.bytes.size()).upload(array.bytes.data());
      tensors[i].data = buffers.back().data();
      tensors[i].device = device;
    }
  }
  kernel = spec.prepare(tensors, config);
  workspace.emplace(device, kernel.workspaceBytes(tensors));
}

void Job::run() {
  kernel.launch(tensors, nullptr, workspace->data(), workspace->size());
  if (!buffers.empty()) {
    size_t firstOutput = buffers.size() - outputs.size();
    for (size_t i = 0; i < outputs.size(); ++i)
      buffers[firstOutput + i].download(outputs[i].bytes.data());
  }
  checkErrors();
}

} // namespace recurc::cli
