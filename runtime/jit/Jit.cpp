#include "runtime/jit/Jit.h"

#include "lowering/pipeline/Compiler.h"

#include <nlohmann/json.hpp>

namespace recurc::runtime {
namespace {

Source sourceOf(const Spec &spec) {
  if (!spec.compiled.empty())
    throw Error(Error::Kind::Unsupported,
                spec.name + " is a bundle; compile the spec that it came from");
  return {spec.name, spec.text};
}

} // namespace

const bool kHasCompiler = true;

std::optional<Interface> describeSource(const std::string &name, const std::string &text) {
  return recurc::describe(Source{name, text});
}

nlohmann::json summarizeSpec(const Spec &spec) {
  nlohmann::json parts = nlohmann::json::array();
  for (const auto &[input, output, mixed, period, transition] : summarize(sourceOf(spec)))
    parts.push_back({{"input", input},
                     {"output", output},
                     {"mixed", mixed},
                     {"period", period},
                     {"transition", transition}});
  return parts;
}

Binary compileSpec(const Spec &spec, const Signature &signature, const CompileOptions &options,
                   recurc_level level) {
  // By recurc_level, whose numbers are fixed and so are not in the pipeline's order.
  constexpr std::array kLevels{Level::Rec, Level::Chunk, Level::Tile,
                               Level::Gpu, Level::Code,  Level::Plan};
  Compiled compiled = compile(sourceOf(spec), signature, options, kLevels.at(level));
  return {std::move(compiled.plan), std::move(compiled.output)};
}

Binary compileProbe(const std::string &target) {
  Compiled compiled = compileMatrixProbe(target);
  return {std::move(compiled.plan), std::move(compiled.output)};
}

std::string targetOfChip(int major, int minor) { return cudaTargetFor(major, minor); }

int64_t leastSharedBytesOfLaterChips(const std::string &target) {
  return recurc::leastSharedBytesOfLaterChips(target);
}

std::string hostFeatures() { return hostDescription(); }

} // namespace recurc::runtime
