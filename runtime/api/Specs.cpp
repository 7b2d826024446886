#include "runtime/Assumptions.h"
#include "runtime/Embedded.h"
#include "runtime/Shapes.h"
#include "runtime/api/Boundary.h"

using namespace recurc;
using namespace recurc::runtime;
using nlohmann::json;

namespace {

std::vector<Tensor> exampleTensors(const Settings &settings, const Config &config) {
  std::vector<Tensor> tensors = exampleInputs(settings, config);
  std::ranges::copy(outputsFor(Call(settings, tensors), config), std::back_inserter(tensors));
  return tensors;
}

void requireFeatureSizes(const Settings &settings) {
  for (const SizeDecl &feature : settings.interface.features)
    if (!settings.interface.fixedFeatures && feature.historyOf.empty() &&
        !settings.sizes.contains(feature.name))
      throw invalid("kernels are specialized on " + feature.name + "; set it, as in " +
                    feature.name + "=" + std::to_string(feature.example));
}

} // namespace

recurc_status recurc_builtins(recurc_text **result) {
  return guarded([&] {
    json list = json::array();
    for (const Builtin &builtin : kBuiltins)
      list.push_back(
          {{"name", builtin.name}, {"source", builtin.source}, {"cases", builtin.cases}});
    giveJson(list, result);
  });
}

recurc_status recurc_spec_load(const char *nameOrPath, recurc_spec **spec) {
  return guarded([&] {
    recurc_spec *&result = required(spec, "spec");
    result = new recurc_spec{Spec::load(requiredText(nameOrPath, "name_or_path"))};
  });
}

recurc_status recurc_spec_parse(const char *name, const char *text, size_t size,
                                recurc_spec **spec) {
  return guarded([&] {
    recurc_spec *&result = required(spec, "spec");
    result =
        new recurc_spec{Spec::parse(requiredText(name, "name"), {&required(text, "text"), size})};
  });
}

void recurc_spec_free(recurc_spec *spec) { delete spec; }

recurc_status recurc_spec_interface(const recurc_spec *spec, recurc_text **result) {
  return guarded([&] {
    const std::optional<Interface> &interface = required(spec, "spec").spec->interface;
    giveJson(interface ? toJson(*interface) : json(), result);
  });
}

recurc_status recurc_example(const recurc_spec *spec, const recurc_config *config,
                             recurc_text **result) {
  return guarded([&] {
    Settings settings(required(spec, "spec").spec->interfaceFor(orDefault(config)),
                      orDefault(config));
    giveJson(toJson(exampleTensors(settings, orDefault(config)), settings), result);
  });
}

recurc_status recurc_infer_outputs(const recurc_spec *spec, const recurc_config *config,
                                   const recurc_tensor *inputs, size_t count,
                                   recurc_text **result) {
  return guarded([&] {
    Settings settings(required(spec, "spec").spec->interfaceFor(orDefault(config)),
                      orDefault(config));
    Call call(settings, tensorsFrom(inputs, count));
    for (const auto &[name, view] : call.views)
      if (view.isOutput)
        throw invalid("'" + name + "' is an output; give only inputs");
    call.checkSequenceOffsets();
    giveJson(toJson(outputsFor(call, orDefault(config)), settings), result);
  });
}

recurc_status recurc_emit(const recurc_spec *handle, const recurc_config *given,
                          const recurc_tensor *tensors, size_t count, recurc_level level,
                          recurc_text **output, recurc_text **plan) {
  return guarded([&] {
    const Spec &spec = *required(handle, "spec").spec;
    const Config &config = orDefault(given);
    recurc_text *&result = required(output, "output");
    if (level < RECURC_LEVEL_REC || level > RECURC_LEVEL_CODE)
      throw invalid("unknown level; use one of RECURC_LEVEL_REC to RECURC_LEVEL_CODE");
    CompileOptions options = config.compile;
    if (options.target.empty())
      throw invalid("there is no device to choose a target by; set one, such as sm_90a or cpu");
    Signature signature;
    if (spec.interface) {
      Settings settings(spec.interfaceFor(config), config);
      if (count == 0)
        requireFeatureSizes(settings);
      Call call(settings,
                count == 0 ? exampleTensors(settings, config) : tensorsFrom(tensors, count));
      signature = signatureOf(call, options.target != "cpu");
      options.doublePrecision |= call.hasF64();
    }
    Binary binary = compileSpec(spec, signature, options, level);
    if (plan != nullptr) {
      json described = describePlan(binary.plan, nullptr);
      described.update({{"target", options.target}, {"origin", "compiler"}});
      giveJson(described, plan);
    }
    result = new recurc_text{std::move(binary.code)};
  });
}
