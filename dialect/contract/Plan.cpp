#include "dialect/contract/Plan.h"

#include "dialect/contract/Error.h"

#include <nlohmann/json.hpp>

namespace recurc {

NLOHMANN_JSON_SERIALIZE_ENUM(Argument::Kind, {{Argument::Kind::Pointer, "pointer"},
                                              {Argument::Kind::Stride, "stride"},
                                              {Argument::Kind::Size, "size"},
                                              {Argument::Kind::TensorMap, "tensor_map"}})
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Argument, kind, tensor, axis, mapAxes, box, swizzleBytes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Count, size, divisor)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Temporary, name, elementBytes, axes, shape, firstStep, lastStep)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Kernel, name, arguments, grid, gridMultiplier, gridDivisor,
                                   threads, sharedBytes, slabTokens, isTotal, codeStart, codeBytes, waitsAtStart, written)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Variant, kernel, waveCost, blocksPerProcessor, notes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Step, purpose, variants)
// Printed IR from before there were segments lacks `firstSplitStep`.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Plan, form, chunk, steps, firstSplitStep,
                                                temporaries, remarks)

std::string toJson(const Plan &plan) {
  return nlohmann::json(plan).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

Plan planFromJson(const std::string &text) {
  try {
    return nlohmann::json::parse(text).get<Plan>();
  } catch (const nlohmann::json::exception &error) {
    throw Error(Error::Kind::InvalidSpec, std::string("the launch plan is damaged (") +
                                              error.what() + "); compile the spec again");
  }
}

} // namespace recurc
