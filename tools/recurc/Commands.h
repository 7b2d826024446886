// The subcommands of `recurc`. Each throws on failure.
#pragma once

#include "tools/recurc/Case.h"
#include "tools/recurc/Job.h"

namespace recurc::cli {

struct Request {
  /// What the flags set. Its `spec` is the command's argument.
  Case settings;
  std::string backend = "auto", emit, input, output, caseName;
  /// Every --target, of which only a bundle may have several. `settings.target` is the first.
  std::vector<std::string> targets;
  int deviceIndex = 0;
  uint64_t seed = 0;
  bool asJson = false, skipsCheck = false;

  /// The device to run on. Without --backend, a --target or --f64 implies the backend.
  [[nodiscard]] ChosenDevice device() const {
    if (backend != "auto")
      return chooseDevice(backend, deviceIndex);
    if (settings.f64 || settings.target == "cpu")
      return chooseDevice("cpu", deviceIndex);
    if (settings.target.empty())
      return chooseDevice("auto", deviceIndex);
    return chooseDevice(settings.target.starts_with("vulkan") ? "vulkan" : "cuda", deviceIndex);
  }
};

void compile(const Request &request);
void run(const Request &request);
void check(const Request &request);
void bench(const Request &request);
void tune(const Request &request);
void explain(const Request &request);
void listBuiltins(const Request &request);
void listDevices(const Request &request);
void listCache(const Request &request);
void warmCache(const Request &request);

/// The cases of the built-in or the case file that the request names, overridden by its flags.
std::vector<Case> selectCases(const Request &request);
/// The same, or for a spec without cases one of a typical size.
std::vector<Case> benchCases(const Request &request, const ChosenDevice &device);
Arrays randomInputs(const Spec &spec, const Case &settings, uint64_t seed);
/// The relative error that the job's results may have.
double toleranceOf(const Job &job, const Case &settings);
/// Tensors without data, as the config describes them.
Tensors placeholders(const Spec &spec, const Config &config, recurc_device device);

} // namespace recurc::cli
