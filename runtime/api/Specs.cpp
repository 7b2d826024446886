#include "runtime/api/Boundary.h"
#include "runtime/call/Assumptions.h"
#include "runtime/call/HostIndices.h"
#include "runtime/call/Shapes.h"
#include "runtime/launch/BoundCall.h"
#include "runtime/spec/Bundle.h"
#include "runtime/spec/Embedded.h"

#include "llvm/Support/MemoryBuffer.h"

using namespace recurc;
using namespace recurc::runtime;
using nlohmann::json;

namespace {

std::shared_ptr<const Spec> parseSpec(const std::string &name, const std::string &text) {
  auto spec = std::make_shared<Spec>(Spec{name});
  if (isBundle(text)) {
    readBundle(text, *spec);
  } else {
    constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
    spec->text = text.substr(text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
    spec->interface = describeSource(name, spec->text);
  }
  if (spec->interface)
    spec->backwardInterface = withGradients(*spec->interface);
  return spec;
}

/// The built-in of this name, or else the file at this path.
std::shared_ptr<const Spec> loadSpec(const std::string &nameOrPath) {
  std::string names;
  for (const Builtin &builtin : kBuiltins) {
    if (builtin.name == nameOrPath)
      return parseSpec(nameOrPath + ".mlir", std::string(builtin.source));
    names.append(names.empty() ? ", or one of: " : ", ").append(builtin.name);
  }
  auto file = llvm::MemoryBuffer::getFile(nameOrPath);
  if (!file)
    throw Error(Error::Kind::Io, "cannot read the spec '" + nameOrPath + "' (" +
                                     file.getError().message() + "); give a path" + names);
  return parseSpec(nameOrPath, (*file)->getBuffer().str());
}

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

/// The signature and options for compiling ahead of time, when there is no device to ask.
std::pair<Signature, CompileOptions> aheadOfTimeRequest(const Spec &spec, const Config &config,
                                                        const std::vector<Tensor> &tensors) {
  // About the SMs of a data-center GPU. It only decides whether the plan gets stages for segments.
  constexpr int kUsualProcessors = 128;
  CompileOptions options = config.compile;
  if (options.target.empty())
    throw invalid("there is no device to choose a target by; set one, such as sm_90a or cpu");
  if (!spec.interface)
    return {{}, options};
  Settings settings(spec.interfaceFor(config), config);
  if (tensors.empty())
    requireFeatureSizes(settings);
  Call call(settings, tensors.empty() ? exampleTensors(settings, config) : tensors);
  Signature signature = signatureOf(call, options.target != "cpu");
  options.doublePrecision |= call.hasF64();
  options.split =
      chooseSplit(call, signature, options.target.starts_with("sm_") ? kUsualProcessors : 0);
  return {signature, options};
}

/// PTX runs on later chips too, and some of those have less shared memory than its target. A kernel
/// that needs more than they have is followed by one that fits them.
void addToBundle(const Spec &spec, const Signature &signature, CompileOptions options,
                 std::vector<Precompiled> &kernels) {
  Binary binary = compileSpec(spec, signature, options, RECURC_LEVEL_CODE);
  int64_t least = leastSharedBytesOfLaterChips(options.target);
  bool fitsAll = least == 0 || sharedBytesOf(binary.plan) <= least;
  kernels.push_back({signature, options, std::move(binary)});
  if (fitsAll)
    return;
  options.sharedMemoryLimit = least;
  try {
    kernels.push_back(
        {signature, options, compileSpec(spec, signature, options, RECURC_LEVEL_CODE)});
  } catch (const Error &error) {
    // The form that was asked for cannot fit those chips. The bundle still serves the others, and
    // preparing it on a smaller chip reports the lack of shared memory.
    if (error.kind != Error::Kind::Unsupported)
      throw;
  }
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
    result = new recurc_spec{loadSpec(requiredText(nameOrPath, "name_or_path"))};
  });
}

recurc_status recurc_spec_parse(const char *name, const char *text, size_t size,
                                recurc_spec **spec) {
  return guarded([&] {
    recurc_spec *&result = required(spec, "spec");
    result =
        new recurc_spec{parseSpec(requiredText(name, "name"), {&required(text, "text"), size})};
  });
}

void recurc_spec_free(recurc_spec *spec) { delete spec; }

recurc_status recurc_spec_interface(const recurc_spec *spec, recurc_text **result) {
  return guarded([&] {
    const std::optional<Interface> &interface = required(spec, "spec").spec->interface;
    giveJson(interface ? toJson(*interface) : json(), result);
  });
}

recurc_status recurc_spec_summary(const recurc_spec *spec, recurc_text **result) {
  return guarded([&] { giveJson(summarizeSpec(*required(spec, "spec").spec), result); });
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
    if (call.device.backend == RECURC_CPU)
      HostIndices(call, addressesOf(inputs, count)).checkRanges();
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
    if (level < RECURC_LEVEL_REC || level > RECURC_LEVEL_PLAN)
      throw invalid("unknown level; use one of RECURC_LEVEL_REC to RECURC_LEVEL_PLAN");
    auto [signature, options] = aheadOfTimeRequest(spec, config, tensorsFrom(tensors, count));
    Binary binary = compileSpec(spec, signature, options, level);
    if (plan != nullptr) {
      json described = describePlan(binary.plan, nullptr);
      described.update({{"target", options.target}, {"origin", "compiler"}});
      giveJson(described, plan);
    }
    result = new recurc_text{std::move(binary.code)};
  });
}

recurc_status recurc_bundle(const recurc_spec *handle, const recurc_config *const *configs,
                            size_t count, recurc_text **bundle) {
  return guarded([&] {
    const Spec &spec = *required(handle, "spec").spec;
    recurc_text *&result = required(bundle, "bundle");
    if (count == 0)
      throw invalid("a bundle needs at least one config");
    const Interface &interface = spec.interfaceFor({});
    std::vector<Precompiled> kernels;
    for (const recurc_config *config : std::span(&required(configs, "configs"), count)) {
      auto [signature, options] = aheadOfTimeRequest(spec, orDefault(config), {});
      options.isForLoading = options.isPortable = true;
      addToBundle(spec, signature, options, kernels);
    }
    result = new recurc_text{writeBundle(interface, kernels)};
  });
}
