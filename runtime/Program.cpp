#include "runtime/Program.h"

#include "llvm/Support/MathExtras.h"

#include <nlohmann/json.hpp>

namespace recurc::runtime {
namespace {

int64_t blocksOf(const Kernel &kernel, const Call &call) {
  uint64_t blocks = kernel.gridMultiplier;
  for (const Count &count : kernel.grid)
    blocks = llvm::SaturatingMultiply<uint64_t>(blocks, call.count(count));
  blocks = llvm::divideCeil(blocks, kernel.gridDivisor);
  if (blocks > INT32_MAX)
    throw Error(Error::Kind::Unsupported, "the call needs more than 2^31 blocks; split its batch");
  return static_cast<int64_t>(blocks);
}

} // namespace

size_t Program::chooseVariant(size_t step, const Call &call) const {
  const std::vector<Variant> &variants = plan.steps[step].variants;
  auto cost = [&](const Variant &variant) {
    uint64_t waves =
        llvm::divideCeil(blocksOf(variant.kernel, call), processors * variant.blocksPerProcessor);
    return variant.waveCost * static_cast<double>(waves);
  };
  return std::ranges::min_element(variants, {}, cost) - variants.begin();
}

void Program::launch(const Call &call, void *stream) const {
  std::vector<Dispatch> dispatches;
  for (size_t step = 0; step < plan.steps.size(); ++step) {
    const Kernel &kernel = plan.steps[step].variants[chooseVariant(step, call)].kernel;
    if (int64_t blocks = blocksOf(kernel, call); blocks > 0)
      for (int64_t row = 0; row < call.launches(); ++row)
        dispatches.push_back({&kernel, blocks, row});
  }
  run(dispatches, call, stream);
}

int64_t Program::valueOf(const Argument &argument, const Call &call, int64_t row) {
  if (argument.kind == Argument::Kind::Pointer)
    return reinterpret_cast<intptr_t>(call.address(argument.tensor, row));
  if (argument.kind == Argument::Kind::Stride)
    return call.view(argument.tensor).axes.at(argument.axis).stride;
  return call.size(argument.axis);
}

nlohmann::json describePlan(const Plan &plan, const Program *loaded) {
  nlohmann::json steps = nlohmann::json::array();
  for (const Step &step : plan.steps) {
    nlohmann::json variants = nlohmann::json::array();
    for (const auto &[kernel, waveCost, blocks, notes] : step.variants) {
      variants.push_back({{"name", kernel.name},
                          {"notes", notes},
                          {"threads", kernel.threads},
                          {"shared_bytes", kernel.sharedBytes}});
      if (loaded != nullptr)
        loaded->report(kernel, variants.back());
    }
    steps.push_back({{"purpose", step.purpose}, {"variants", variants}});
  }
  return {{"form", plan.form}, {"chunk", plan.chunk}, {"remarks", plan.remarks}, {"steps", steps}};
}

} // namespace recurc::runtime
