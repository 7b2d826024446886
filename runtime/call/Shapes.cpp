#include "runtime/call/Shapes.h"

#include <nlohmann/json.hpp>

using nlohmann::json;

namespace recurc::runtime {
namespace {

constexpr int64_t kExampleTokens = 256;

template <class Value>
Value lookup(const std::map<std::string, Value> &map, const std::string &name, Value fallback) {
  auto found = map.find(name);
  return found == map.end() ? fallback : found->second;
}

Tensor contiguous(const std::string &name, DType dtype, const Shape &shape) {
  return {.name = name, .dtype = dtype, .shape = shape, .strides = contiguousStrides(shape)};
}

const char *nameOf(Distribution distribution) {
  constexpr std::array kNames{"normal", "unit", "gate", "log_decay", "negative", "small"};
  return kNames[static_cast<size_t>(distribution)];
}

json toJson(const std::vector<Dim> &dims) {
  json list = json::array();
  for (const Dim &dim : dims)
    list.push_back({{"axis", dim.axis},
                    {"group", dim.group},
                    {"optional", dim.optional},
                    {"variadic", dim.variadic}});
  return list;
}

json toJson(const SizeDecl &size) {
  return {{"name", size.name}, {"example", size.example}, {"history_of", size.historyOf}};
}

json toJson(const TensorDecl &tensor) {
  return {{"name", tensor.name},
          {"dims", toJson(tensor.dims)},
          {"alternate_option", tensor.alternateOption},
          {"alternate_dims", toJson(tensor.alternateDims)},
          {"optional", tensor.optional},
          {"dtype", tensor.dtype ? json(nameOf(*tensor.dtype)) : json()},
          {"like", tensor.like},
          {"enabled_by", tensor.enabledBy},
          {"distribution", nameOf(tensor.distribution)}};
}

json toJson(const OptionDecl &option) {
  auto plain = [](auto value) { return json(value); };
  return {{"name", option.name},
          {"boolean", option.isBoolean},
          {"default", option.defaultValue ? std::visit(plain, *option.defaultValue) : json()}};
}

template <class Decl>
json listOf(const std::vector<Decl> &decls) {
  json list = json::array();
  for (const Decl &decl : decls)
    list.push_back(toJson(decl));
  return list;
}

} // namespace

std::vector<Tensor> exampleInputs(const Settings &settings, const Config &config) {
  const Interface &interface = settings.interface;
  std::map<std::string, int64_t> sizes = settings.sizes;
  sizes.insert({{kBatchAxis, 1},
                {kTimeAxis, kExampleTokens},
                {interface.heads.name, interface.heads.example}});
  for (const SizeDecl &feature : interface.features)
    if (feature.historyOf.empty() || interface.fixedFeatures)
      sizes.try_emplace(feature.name, feature.example);
  for (const SizeDecl &feature : interface.features)
    if (!sizes.contains(feature.name))
      sizes[feature.name] = std::max<int64_t>(sizes.at(feature.historyOf) - 1, 0);

  std::vector<Tensor> inputs;
  bool isPacked = lookup(config.present, kSequenceOffsets, false);
  for (const TensorDecl &input : interface.inputs) {
    if (!lookup(config.present, input.name, settings.isEnabled(input)))
      continue;
    const std::vector<Dim> &dims = settings.dimsOf(input);
    Shape shape;
    for (const Dim &dim : dims) {
      bool isOne = lookup(config.droppedAxes, input.name, {}).contains(dim.axis) ||
                   (isPacked && dim.axis == kBatchAxis && hasAxis(dims, kTimeAxis));
      shape.push_back(isOne ? 1 : lookup(sizes, dim.group, sizes.at(dim.axis)));
    }
    DType usual = input.dtype.value_or(config.dtype.value_or(DType::F32));
    // An output's gradient has the type that the output would have.
    if (input.name.starts_with(kGradientPrefix)) {
      auto like = std::ranges::find(inputs, input.like, &Tensor::name);
      usual = like != inputs.end() ? like->dtype : DType::F32;
    }
    inputs.push_back(contiguous(input.name, lookup(config.dtypes, input.name, usual), shape));
  }
  auto isGiven = [&](const std::string &name) {
    return settings.isIndex(name) && lookup(config.present, name, false);
  };
  for (std::string_view index : kIndexTensors) {
    std::string name(index);
    Shape shape{sizes.at(kBatchAxis) + (name == kSequenceOffsets ? 1 : 0)};
    if (name == kCheckpointSlots || (name == kReadSlots && isGiven(kAccepted)))
      shape.push_back(1);
    if (isGiven(name))
      inputs.push_back(contiguous(name, lookup(config.dtypes, name, DType::I32), shape));
  }
  return inputs;
}

std::vector<Tensor> outputsFor(const Call &inputs, const Config &config) {
  std::vector<Tensor> outputs;
  for (const TensorDecl &output : inputs.settings.interface.outputs) {
    bool isGradient = inputs.settings.isBackward;
    // An input that is not given has no gradient.
    if (isGradient && !inputs.views.contains(output.like))
      continue;
    bool isWantedByDefault = isGradient || inputs.settings.isEnabled(output);
    if (!lookup(config.present, output.name, isWantedByDefault))
      continue;
    DType usual = config.compile.doublePrecision || inputs.hasF64() ? DType::F64 : DType::F32;
    if (inputs.views.contains(output.like) && !config.compile.doublePrecision)
      usual = inputs.view(output.like).tensor.dtype;
    outputs.push_back(
        contiguous(output.name, lookup(config.dtypes, output.name, usual),
                   isGradient ? inputs.view(output.like).tensor.shape : inputs.shapeOf(output)));
    outputs.back().device = inputs.device;
  }
  return outputs;
}

json toJson(const std::vector<Tensor> &tensors, const Settings &settings) {
  const TensorDecl offsets{.dims = {{kBatchAxis}}};
  json list = json::array();
  for (const Tensor &tensor : tensors) {
    const TensorDecl &decl = settings.isIndex(tensor.name) ? offsets : settings.tensor(tensor.name);
    json axes = json::array();
    size_t rank = tensor.shape.size();
    for (const Dim &dim : settings.dimsOf(decl)) {
      // `B...` names all the axes that the other declared ones leave over.
      size_t axisCount = dim.variadic ? rank + 1 - decl.dims.size() : 1;
      for (size_t i = 0; i < axisCount && axes.size() < rank; ++i)
        axes.push_back(dim.axis);
    }
    list.push_back({{"name", tensor.name},
                    {"dtype", nameOf(tensor.dtype)},
                    {"shape", tensor.shape},
                    {"axes", axes},
                    {"output", settings.isOutput(decl)},
                    {"distribution", nameOf(decl.distribution)}});
  }
  return list;
}

json toJson(const Interface &interface) {
  return {{"name", interface.name},
          {"heads", toJson(interface.heads)},
          {"features", listOf(interface.features)},
          {"fixed_features", interface.fixedFeatures},
          {"phase_axis", interface.phaseAxis},
          {"options", listOf(interface.options)},
          {"inputs", listOf(interface.inputs)},
          {"outputs", listOf(interface.outputs)}};
}

} // namespace recurc::runtime
