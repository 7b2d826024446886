#include "runtime/Program.h"

#include "llvm/Support/MathExtras.h"

#include <nlohmann/json.hpp>

namespace recurc::runtime {
namespace {

int64_t blocksOf(const Kernel &kernel, const Call &call) {
  uint64_t blocks = kernel.gridMultiplier;
  for (const GridFactor &factor : kernel.grid) {
    int64_t size = std::max<int64_t>(call.size(factor.size), factor.size == kTimeAxis ? 1 : 0);
    int64_t plus = factor.plus.empty() ? 0 : call.size(factor.plus);
    blocks =
        llvm::SaturatingMultiply<uint64_t>(blocks, llvm::divideCeil(size, factor.divisor) + plus);
  }
  if (blocks > INT32_MAX)
    throw Error(Error::Kind::Unsupported, "the call needs more than 2^31 blocks; split its batch");
  return call.size(kSequenceCount) == 0 ? 0 : static_cast<int64_t>(blocks);
}

} // namespace

size_t Program::chooseVariant(const Call &call) const {
  auto cost = [&](const Variant &variant) {
    uint64_t waves = llvm::divideCeil(blocksOf(variant.kernels[0], call),
                                      processors * variant.blocksPerProcessor);
    return variant.waveCost * static_cast<double>(waves);
  };
  return std::ranges::min_element(plan.variants, {}, cost) - plan.variants.begin();
}

void Program::launch(const Call &call, void *stream) const {
  for (const Kernel &kernel : plan.variants[chooseVariant(call)].kernels)
    if (int64_t blocks = blocksOf(kernel, call); blocks > 0)
      for (int64_t row = 0; row < call.launches(); ++row)
        run(kernel, blocks, call, row, stream);
}

int64_t Program::valueOf(const Argument &argument, const Call &call, int64_t row) {
  if (argument.kind == Argument::Kind::Pointer)
    return reinterpret_cast<intptr_t>(call.address(argument.tensor, row));
  if (argument.kind == Argument::Kind::Stride)
    return call.view(argument.tensor).axes.at(argument.axis).stride;
  return call.size(argument.axis);
}

nlohmann::json describePlan(const Plan &plan, const Program *loaded) {
  nlohmann::json variants = nlohmann::json::array();
  for (const Variant &variant : plan.variants) {
    nlohmann::json kernels = nlohmann::json::array();
    for (const Kernel &kernel : variant.kernels) {
      kernels.push_back({{"name", kernel.name},
                         {"threads", kernel.threads},
                         {"shared_bytes", kernel.sharedBytes}});
      if (loaded != nullptr)
        loaded->report(kernel, kernels.back());
    }
    variants.push_back({{"notes", variant.notes}, {"kernels", kernels}});
  }
  return {{"form", plan.form},
          {"chunk", plan.chunk},
          {"remarks", plan.remarks},
          {"variants", variants}};
}

} // namespace recurc::runtime
