// Tensors that do not exist yet. They are contiguous, and have no data.
#pragma once

#include "runtime/call/Call.h"

#include <nlohmann/json_fwd.hpp>

namespace recurc::runtime {

/// The inputs of a call with the config's sizes, and the spec's examples for the rest.
std::vector<Tensor> exampleInputs(const Settings &settings, const Config &config);
/// The outputs that the config wants of these inputs.
std::vector<Tensor> outputsFor(const Call &inputs, const Config &config);

nlohmann::json toJson(const std::vector<Tensor> &tensors, const Settings &settings);
nlohmann::json toJson(const Interface &interface);

} // namespace recurc::runtime
