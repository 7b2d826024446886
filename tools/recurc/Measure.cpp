// The commands that run a spec on random inputs.
#include "tools/recurc/Commands.h"

#include "llvm/ADT/STLExtras.h"

#include <nlohmann/json.hpp>

#include <cstdio>
#include <iostream>

using nlohmann::json;

namespace recurc::cli {
namespace {

/// The numerical contract of docs/guarantees.md. "Narrow" means bf16, f16 or tf32.
constexpr double kF32Tolerance = 1e-4, kNarrowTolerance = 1e-2;
constexpr double kF32GradientTolerance = 1e-3, kNarrowGradientTolerance = 2e-2;

/// Each output's error against the serial form in f64, on the same rounded inputs.
std::map<std::string, double> errorsOf(const Job &job, const Spec &spec, const Case &settings,
                                       const Arrays &inputs) {
  Case exact{.values = settings.values,
             .without = settings.without,
             .lengths = settings.lengths,
             .form = "serial",
             .f64 = true,
             .backward = settings.backward};
  Job reference(spec, exact.config(), inputs, kCpu);
  reference.run();
  std::map<std::string, double> errors;
  for (auto [got, want] : llvm::zip(job.outputs, reference.outputs))
    errors[got.name] = relativeError(got, want);
  return errors;
}

std::string formOf(const json &plan) {
  return plan["form"].get<std::string>() +
         (plan["chunk"] != 0 ? " by " + plan["chunk"].dump() : "");
}

/// Times and checks each pass of a case. The "floor" is the time that its inputs and outputs would
/// take to move once at `bandwidth`, which no kernel can beat.
json measure(const Case &whole, const Request &request, const ChosenDevice &device,
             double bandwidth) {
  Spec spec = Spec::load(whole.spec);
  json result{{"name", whole.name}, {"spec", whole.spec}, {"device", device.name}};
  double seconds = 0, bytes = 0, worst = 0;
  size_t peak = 0;
  for (const Case &settings : whole.passes(spec)) {
    Arrays inputs = randomInputs(spec, settings, request.seed);
    Job job(spec, settings.config(), inputs, device.device);
    json plan = json::parse(job.kernel.planJson());
    reportRemarks(plan);
    job.run();
    double own = job.kernel.secondsPerLaunch(job.tensors);
    seconds += own;
    result[settings.backward ? "backward_milliseconds" : "forward_milliseconds"] = own * 1e3;
    result.update({{"target", plan["target"]}, {"form", plan["form"]}, {"chunk", plan["chunk"]}});
    for (const Array &array : llvm::concat<Array>(inputs, job.outputs)) {
      bytes += static_cast<double>(array.bytes.size());
      result["tensors"][array.name] = {{"dtype", recurc_dtype_name(array.dtype)},
                                       {"shape", array.shape}};
    }
    for (const Array &output : job.outputs)
      peak += output.bytes.size();
    result["peak_bytes"] =
        std::max(peak + job.workspace->size(), result.value("peak_bytes", size_t{0}));
    if (request.skipsCheck)
      continue;
    for (const auto &[name, error] : errorsOf(job, spec, settings, inputs)) {
      // A NaN counts as the worst error of all.
      if (std::isnan(error) || error > worst)
        worst = error;
      result["errors"][name] = error;
      result.update(
          {{"error", worst},
           {"passed", result.value("passed", true) && error <= toleranceOf(job, settings)}});
    }
  }
  result.update({{"milliseconds", seconds * 1e3},
                 {"bytes", bytes},
                 {"bytes_per_second", bytes / seconds},
                 {"floor_milliseconds", bytes / bandwidth * 1e3},
                 {"floor_share", bytes / bandwidth / seconds}});
  return result;
}

} // namespace

Arrays randomInputs(const Spec &spec, const Case &settings, uint64_t seed) {
  Arrays inputs;
  for (const json &tensor : json::parse(spec.exampleJson(settings.config()))) {
    if (tensor["output"])
      continue;
    Array &array = inputs.emplace_back(Array::zeros(tensor));
    if (array.name != "cu_seqlens") {
      fillRandomly(array, tensor["distribution"], seed);
      continue;
    }
    int64_t offset = 0;
    for (auto [index, length] : llvm::enumerate(settings.lengths)) {
      offset += length;
      array.set(index + 1, static_cast<double>(offset));
    }
  }
  return inputs;
}

double toleranceOf(const Job &job, const Case &settings) {
  bool isNarrow =
      llvm::any_of(job.tensors, [](const Tensor &x) { return recurc_dtype_bytes(x.dtype) == 2; });
  if (settings.backward)
    return isNarrow || settings.tf32 ? kNarrowGradientTolerance : kF32GradientTolerance;
  return isNarrow || settings.tf32 ? kNarrowTolerance : kF32Tolerance;
}

std::vector<Case> benchCases(const Request &request, const ChosenDevice &device) {
  Request sized = request;
  // The built-in cases are sized for an H100, and would keep a CPU busy for minutes.
  if (device.isSoftware && !isCaseFile(request.settings.spec))
    sized.settings.values.insert({{"B", "1"}, {"T", "1024"}});
  std::vector<Case> cases = selectCases(sized);
  if (cases.empty()) {
    cases = {{.name = request.settings.spec,
              .spec = request.settings.spec,
              .values = {{"B", "4"}, {"T", "4096"}},
              .dtypes = {{"", "bf16"}}}};
    cases[0].overlay(sized.settings);
  }
  return cases;
}

void check(const Request &request) {
  Spec spec = Spec::load(request.settings.spec);
  ChosenDevice device = request.device();
  bool passed = true;
  for (const Case &settings : request.settings.passes(spec)) {
    Arrays inputs = randomInputs(spec, settings, request.seed);
    Job job(spec, settings.config(), inputs, device.device);
    json plan = json::parse(job.kernel.planJson());
    reportRemarks(plan);
    job.run();
    std::printf("%s%s on %s (%s), %s\n", settings.spec.c_str(),
                settings.backward ? " backward" : "", device.name.c_str(),
                plan["target"].get<std::string>().c_str(), formOf(plan).c_str());
    double tolerance = toleranceOf(job, settings);
    for (const auto &[name, error] : errorsOf(job, spec, settings, inputs)) {
      std::printf("  %-18s error %.2e, limit %.0e: %s\n", name.c_str(), error, tolerance,
                  error <= tolerance ? "ok" : "FAILED");
      passed &= error <= tolerance;
    }
  }
  if (!passed)
    throw std::runtime_error(
        "the results differ from the serial form in f64; if the recurrence "
        "grows or overflows on random inputs, say how to draw them with `random`");
}

void bench(const Request &request) {
  ChosenDevice device = request.device();
  std::vector<Case> cases = benchCases(request, device);
  double bandwidth = copyBandwidth(device.device);
  json results = json::array();
  for (const Case &settings : cases) {
    const json &result = results.emplace_back(measure(settings, request, device, bandwidth));
    if (request.asJson)
      continue;
    if (results.size() == 1)
      std::printf("%s, which copies %.0f GB/s\n%-16s %-14s %10s %8s %9s %9s\n", device.name.c_str(),
                  bandwidth / 1e9, "case", "form", "ms", "GB/s", "of floor", "error");
    std::printf("%-16s %-14s %10.4f %8.1f %8.1f%%", settings.name.c_str(), formOf(result).c_str(),
                result["milliseconds"].get<double>(),
                result["bytes_per_second"].get<double>() / 1e9,
                result["floor_share"].get<double>() * 100);
    if (!request.skipsCheck)
      std::printf(" %9.2e", result["error"].get<double>());
    std::printf("\n");
    std::fflush(stdout);
  }
  if (request.asJson)
    std::cout << results.dump(2, ' ', false, json::error_handler_t::replace) << "\n";
  for (const json &result : results)
    if (!result.value("passed", true))
      throw std::runtime_error(
          "the case '" + result["name"].get<std::string>() +
          "' differs from the serial form in f64; `recurc check` shows each output");
}

} // namespace recurc::cli
