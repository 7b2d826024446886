// Shape inference: the shapes and dtypes of tensors that the caller has yet to allocate. The
// results are contiguous, and have no data.
#pragma once

#include "runtime/call/Call.h"

#include <nlohmann/json_fwd.hpp>

namespace recurc::runtime {

/// The inputs of a call with the config's sizes, and the spec's examples for the rest.
std::vector<Tensor> exampleInputs(const Settings &settings, const Config &config);
/// The outputs that the config wants of these inputs.
std::vector<Tensor> outputsFor(const Call &inputs, const Config &config);

/// The JSON of recurc_example and recurc_infer_outputs.
nlohmann::json toJson(const std::vector<Tensor> &tensors, const Settings &settings);
/// The JSON of recurc_spec_interface.
nlohmann::json toJson(const Interface &interface);

} // namespace recurc::runtime
