#include "dialect/contract/Plan.h"

#include "dialect/contract/Error.h"
#include "dialect/contract/Json.h"

namespace recurc {

NLOHMANN_JSON_SERIALIZE_ENUM(Argument::Kind, {{Argument::Kind::Pointer, "pointer"},
                                              {Argument::Kind::Stride, "stride"},
                                              {Argument::Kind::Size, "size"},
                                              {Argument::Kind::TensorMap, "tensor_map"}})
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Argument, kind, tensor, axis, mapAxes, box, swizzleBytes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Count, size, divisor)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Temporary, name, elementBytes, axes, shape,
                                                firstStep, lastStep, isResidual, rowAlignment,
                                                subtokens)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Kernel, name, arguments, grid, gridMultiplier,
                                                gridDivisor, threads, sharedBytes, slabTokens,
                                                isTotal, codeStart, codeBytes, waitsAtStart,
                                                written, waitsToWrite, savedBytes, sharingHeads,
                                                sharedGroups, overflowBytes, subtokens)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Variant, kernel, waveCost, blocksPerProcessor,
                                                takesNextStep, notes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Step, purpose, variants, recomputes)
// Bundles of version 1 lack `leastSegments`, `blocksForHead`, `workList` and `indexCheck`.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Plan, form, chunk, steps, firstSplitStep,
                                                leastSegments, blocksForHead, temporaries, workList,
                                                indexCheck, remarks)

namespace {

template <class AnyPlan>
auto variantsOf(AnyPlan &plan) {
  std::vector<decltype(plan.indexCheck.variants.data())> all;
  for (auto &step : plan.steps)
    for (auto &variant : step.variants)
      all.push_back(&variant);
  for (auto *step : {&plan.workList, &plan.indexCheck})
    for (auto &variant : step->variants)
      all.push_back(&variant);
  return all;
}

/// Whether every number that the runtime divides by, indexes with or multiplies is in range. A plan
/// comes from a bundle or the cache, and a damaged one must give an error rather than a crash.
bool isSound(const Plan &plan) {
  auto isSmall = [](int64_t x) { return x >= 1 && x <= INT32_MAX; };
  auto isCount = [&](const Count &x) {
    return isSmall(x.divisor) || (x.size.empty() && x.divisor == 0);
  };
  auto areSubtokens = [](int count) { return count >= 1 && count <= kMostSubtokens; };
  bool sound = !plan.steps.empty() && plan.firstSplitStep >= 0;
  for (const Step &step : plan.steps)
    sound &= !step.variants.empty();
  for (const Variant *variant : plan.variants()) {
    const Kernel &kernel = variant->kernel;
    sound &= isSmall(variant->blocksPerProcessor) && isSmall(kernel.gridDivisor) &&
             isSmall(kernel.threads) && (kernel.sharedBytes == 0 || isSmall(kernel.sharedBytes)) &&
             (kernel.savedBytes == 0 || isSmall(kernel.savedBytes)) && kernel.gridMultiplier >= 0 &&
             (kernel.overflowBytes == 0 || isSmall(kernel.overflowBytes)) &&
             isSmall(kernel.sharingHeads) && areSubtokens(kernel.subtokens) &&
             kernel.slabTokens >= 0 && std::ranges::all_of(kernel.grid, isCount);
    // A TMA descriptor has at most 5 axes.
    for (const Argument &argument : kernel.arguments)
      sound &= argument.box.size() == argument.mapAxes.size() && argument.box.size() <= 5;
  }
  for (const Temporary &temporary : plan.temporaries)
    sound &= temporary.shape.size() == temporary.axes.size() && isSmall(temporary.elementBytes) &&
             isSmall(temporary.rowAlignment) && areSubtokens(temporary.subtokens) &&
             std::ranges::all_of(temporary.shape, isCount);
  return sound;
}

} // namespace

std::vector<const Variant *> Plan::variants() const { return variantsOf(*this); }
std::vector<Variant *> Plan::variants() { return variantsOf(*this); }

std::string toJson(const Plan &plan) {
  return nlohmann::json(plan).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

Plan planFromJson(const std::string &text) {
  try {
    auto plan = parseJson(text).get<Plan>();
    if (!isSound(plan))
      throw std::invalid_argument("a number is out of range");
    return plan;
  } catch (const std::exception &error) {
    throw Error(Error::Kind::InvalidSpec, std::string("the launch plan is damaged (") +
                                              error.what() + "); compile the spec again");
  }
}

} // namespace recurc
