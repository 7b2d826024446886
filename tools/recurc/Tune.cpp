// Autotuning: times each chunk size and count of segments, and stores the best in the cache.
#include "tools/recurc/Commands.h"

#include "llvm/ADT/STLExtras.h"

#include <nlohmann/json.hpp>

#include <cmath>
#include <cstdio>

using nlohmann::json;

namespace recurc::cli {
namespace {

struct Trial {
  Case settings;
  double seconds = 0;
};

/// Times the settings. They replace `best` if they are clearly faster, and their results agree with
/// those of the default settings, which `usual` has run.
void attempt(const Spec &spec, const Case &settings, const Arrays &inputs, const Job &usual,
             recurc_device device, Trial &best) {
  // A gain of less than 3% may be noise.
  constexpr double kClearGain = 0.97;
  std::printf("  chunk %2d, segments %4d: ", settings.chunk, settings.segments);
  try {
    Job job(spec, settings.config(), inputs, device);
    job.run();
    bool agrees = llvm::all_of(llvm::zip(job.outputs, usual.outputs), [&](auto pair) {
      return relativeError(std::get<0>(pair), std::get<1>(pair)) <= toleranceOf(job, settings);
    });
    double seconds = job.kernel.secondsPerLaunch(job.tensors);
    std::printf("%.4f ms%s\n", seconds * 1e3, agrees ? "" : ", but the results differ");
    if (agrees && seconds < kClearGain * best.seconds)
      best = {settings, seconds};
  } catch (const Failure &error) {
    if (error.status != RECURC_UNSUPPORTED)
      throw;
    std::printf("not available\n");
  }
  std::fflush(stdout);
}

/// Finds the best chunk size first, and then the best count of segments with that chunk size.
void tunePass(const Spec &spec, Case settings, const Request &request, recurc_device device) {
  constexpr int kShortestSegment = 64, kMostSegments = 64;
  settings.chunk = settings.segments = 0;
  Arrays inputs = randomInputs(spec, settings, request.seed);
  Tensors shapes = placeholders(spec, settings.config(), device);
  // Storing zeros clears an earlier result, so that `usual` runs with the cost model's choices.
  spec.cacheTuning(shapes, settings.config());
  Job usual(spec, settings.config(), inputs, device);
  usual.run();
  Trial best{settings, usual.kernel.secondsPerLaunch(usual.tensors)};
  std::printf("%s%s: %.4f ms by default\n", settings.name.c_str(),
              settings.backward ? " backward" : "", best.seconds * 1e3);
  json plan = json::parse(usual.kernel.planJson());
  for (int chunk : {16, 32, 64}) {
    settings.chunk = chunk;
    if (plan["form"] == "chunked" && plan["chunk"] != chunk)
      attempt(spec, settings, inputs, usual, device, best);
  }
  settings = best.settings;
  int64_t tokens = settings.lengths.empty() ? std::lround(std::stod(settings.values.at("T")))
                                            : *llvm::max_element(settings.lengths);
  int64_t mostSegments = std::min<int64_t>(kMostSegments, tokens / kShortestSegment);
  for (int segments = 1; segments <= mostSegments; segments *= 2) {
    settings.segments = segments;
    attempt(spec, settings, inputs, usual, device, best);
  }
  spec.cacheTuning(shapes, best.settings.config());
  std::printf("  stored chunk %d, segments %d\n", best.settings.chunk, best.settings.segments);
}

} // namespace

void tune(const Request &request) {
  ChosenDevice device = request.device();
  if (request.settings.chunk != 0 || request.settings.segments != 0 ||
      !request.settings.form.empty())
    throw std::runtime_error(
        "tune chooses the form's chunk and segments itself; drop --form, --chunk and --segments");
  for (Case &whole : benchCases(request, device)) {
    if (!whole.form.empty() && whole.form != "auto") {
      std::printf("%s: its form is fixed\n", whole.name.c_str());
      continue;
    }
    // tunePass needs the length, so spell out the one that recurc_example assumes.
    whole.values.try_emplace("T", "256");
    Spec spec = Spec::load(whole.spec);
    for (const Case &settings : whole.passes(spec))
      tunePass(spec, settings, request, device.device);
  }
}

} // namespace recurc::cli
