// Each command throws on failure.
#pragma once

#include "tools/recurc/Case.h"
#include "tools/recurc/Job.h"

namespace recurc::cli {

struct Request {
  /// What the flags set. Its `spec` is the command's argument.
  Case settings;
  std::string backend = "auto", emit, input, output, caseName;
  /// The first is that of `settings`.
  std::vector<std::string> targets;
  int deviceIndex = 0;
  uint64_t seed = 0;
  bool asJson = false, skipsCheck = false;

  /// A target or f64 arithmetic narrows the backend "auto".
  [[nodiscard]] ChosenDevice device() const {
    bool needsCpu = settings.f64 || settings.target == "cpu";
    return chooseDevice(backend != "auto"                       ? backend
                        : needsCpu                              ? "cpu"
                        : settings.target.empty()               ? "auto"
                        : settings.target.starts_with("vulkan") ? "vulkan"
                                                                : "cuda",
                        deviceIndex);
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

/// The cases that the request's argument names, under its flags.
std::vector<Case> selectCases(const Request &request);
/// Those, or else one case of a usual size.
std::vector<Case> benchCases(const Request &request, const ChosenDevice &device);
Arrays randomInputs(const Spec &spec, const Case &settings, uint64_t seed);
/// The relative error that the job's results may have.
double toleranceOf(const Job &job, const Case &settings);
/// Tensors without data, as the config describes them.
Tensors placeholders(const Spec &spec, const Config &config, recurc_device device);

} // namespace recurc::cli
