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

Operand operandOf(const Argument &argument, const Call &call, int64_t row) {
  if (argument.kind == Argument::Kind::Size)
    return {argument.axis == kSlab ? 0 : call.size(argument.axis)};
  bool isStride = argument.kind == Argument::Kind::Stride;
  if (auto index = call.indices.find(argument.tensor); index != call.indices.end()) {
    const Tensor &tensor = index->second;
    return isStride ? Operand{tensor.strides.at(argument.axis == kIndexAxes[0] ? 0 : 1)}
                    : Operand{0, tensor.position};
  }
  const View &view = call.view(argument.tensor);
  if (isStride)
    return {view.axes.at(argument.axis).stride};
  Operand address{view.tensor.offset + call.offsetOfRow(view, row),
                  view.tensor.position,
                  {},
                  bytesOf(view.tensor.dtype)};
  if (!view.tensor.isEmpty())
    for (const std::string &axis : argument.mapAxes)
      address.extents.push_back(view.axes.at(axis));
  return address;
}

} // namespace

size_t Program::chooseVariant(size_t step, const Call &call) const {
  const std::vector<Variant> &variants = plan.steps[step].variants;
  if (variants.size() == 1)
    return 0;
  auto cost = [&](const Variant &variant) {
    uint64_t onBusiest = llvm::divideCeil(blocksOf(variant.kernel, call), processors);
    return variant.waveCost * static_cast<double>(onBusiest) / variant.blocksPerProcessor;
  };
  return std::ranges::min_element(variants, {}, cost) - variants.begin();
}

void Program::bindStep(size_t step, const Call &call, std::vector<Dispatch> &dispatches) const {
  const Kernel &kernel = plan.steps[step].variants[chooseVariant(step, call)].kernel;
  int64_t blocks = blocksOf(kernel, call);
  for (int64_t row = 0; blocks > 0 && row < call.launches(); ++row) {
    checkLimits(kernel, call);
    dispatches.push_back({&kernel, blocks, call.size(kTimeAxis)});
    for (const Argument &argument : kernel.arguments)
      dispatches.back().operands.push_back(operandOf(argument, call, row));
  }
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
    steps.push_back({{"purpose", step.purpose},
                     {"variants", variants},
                     {"segmented", std::ssize(steps) >= plan.firstSplitStep}});
  }
  return {{"form", plan.form}, {"chunk", plan.chunk}, {"remarks", plan.remarks}, {"steps", steps}};
}

} // namespace recurc::runtime
