#include "runtime/Bundle.h"

#include "runtime/Assumptions.h"
#include "runtime/Digest.h"

#include <nlohmann/json.hpp>

using nlohmann::json;

template <>
struct nlohmann::adl_serializer<recurc::OptionValue> {
  // NOLINTBEGIN(readability-identifier-naming): the library calls these.
  static void to_json(json &to, const recurc::OptionValue &value) {
    std::visit([&](auto plain) { to = plain; }, value);
  }
  static void from_json(const json &from, recurc::OptionValue &value) {
    value = from.is_boolean() ? recurc::OptionValue(from.get<bool>()) : from.get<double>();
  }
};

template <class Value>
struct nlohmann::adl_serializer<std::optional<Value>> {
  static void to_json(json &to, const std::optional<Value> &value) {
    to = value ? json(*value) : json();
  }
  static void from_json(const json &from, std::optional<Value> &value) {
    value = from.is_null() ? std::nullopt : std::optional(from.get<Value>());
  }
  // NOLINTEND(readability-identifier-naming)
};

// These names, and the numbers of the enums, are the format. A field that is added later needs a
// default, for the bundles that lack it.
namespace recurc {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Dim, axis, group, optional, variadic)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TensorDecl, name, dims, alternateOption, alternateDims, optional,
                                   dtype, like, enabledBy, distribution)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SizeDecl, name, example, historyOf)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(OptionDecl, name, isBoolean, defaultValue)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Interface, name, heads, features, fixedFeatures, takesStrips,
                                   options, inputs, outputs)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TensorBinding, dtype, droppedAxes, unitAxis, alignment, mappable,
                                   isUngrouped)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Signature, features, options, tensors, indices, strip)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CompileOptions, target, form, chunk, backward, allowTf32,
                                   allowNarrow, split, doublePrecision)
} // namespace recurc

namespace recurc::runtime {
namespace {

constexpr llvm::StringLiteral kMagic = "recurc bundle ";
constexpr unsigned kVersion = 1;

/// PTX runs on later chips too, except what uses one chip's own instructions.
bool runsOnChip(llvm::StringRef code, llvm::StringRef chip) {
  unsigned needed = 0, present = 0;
  if (!code.consume_front("sm_") || !chip.consume_front("sm_") || code.consumeInteger(10, needed) ||
      chip.consumeInteger(10, present))
    return false;
  return code.empty() ? needed <= present : needed == present && code == chip;
}

void checkDevice(const Precompiled &kernel, Device &device) {
  const std::string &target = kernel.options.target;
  bool fits = device.place.backend == RECURC_CUDA     ? runsOnChip(target, device.target)
              : device.place.backend == RECURC_VULKAN ? target.starts_with("vulkan")
                                                      : target == "cpu";
  if (!fits)
    throw invalid("it cannot run on " + device.name + ", whose target is " + device.target);
  std::ignore = device.chooseTarget(target);
  if (target == "cpu" && !__builtin_cpu_supports("x86-64-v3"))
    throw invalid("it needs a processor with AVX2");
  for (const Step &step : kernel.binary.plan.steps)
    for (const Variant &variant : step.variants)
      if (target != "cpu" && variant.kernel.sharedBytes > device.sharedBytes)
        throw invalid("it needs more shared memory than " + device.name + " has");
}

void checkSettings(const Precompiled &kernel, const Config &config, const Call &call) {
  const CompileOptions &made = kernel.options, &asked = config.compile;
  if (made.backward != asked.backward)
    throw invalid(made.backward ? "it is a backward pass" : "it is a forward pass");
  for (const OptionDecl &option : call.settings.interface.options) {
    auto valueIn = [&](const std::map<std::string, OptionValue> &values) {
      return values.contains(option.name) ? values.at(option.name) : option.defaultValue;
    };
    if (auto own = valueIn(kernel.signature.options); own != valueIn(call.settings.options))
      throw invalid("it has " + option.name + "=" + (own ? json(*own).dump() : "its default"));
  }
  bool isChunked = kernel.binary.plan.form == "chunked";
  if ((!asked.target.empty() && asked.target != made.target) ||
      (asked.form != Form::Auto && asked.form != made.form &&
       !(asked.form == Form::Chunked && isChunked)) ||
      (asked.chunk != 0 && asked.chunk != kernel.binary.plan.chunk) ||
      (config.segments > 1 &&
       kernel.binary.plan.firstSplitStep >= std::ssize(kernel.binary.plan.steps)) ||
      (asked.doublePrecision && !made.doublePrecision))
    throw invalid(
        "it has another target, form, chunk, precision or split than the config asks for");
}

} // namespace

bool isBundle(std::string_view bytes) { return bytes.starts_with(kMagic.data()); }

std::string writeBundle(const Interface &interface, const std::vector<Precompiled> &kernels) {
  json entries = json::array();
  for (const auto &[signature, options, binary] : kernels)
    entries.push_back({{"signature", signature},
                       {"options", options},
                       {"plan", toJson(binary.plan)},
                       {"code", json::binary({binary.code.begin(), binary.code.end()})}});
  std::string body;
  json::to_cbor({{"interface", interface}, {"kernels", entries}}, body);
  return kMagic.str() + std::to_string(kVersion) + "\n" + digestOf(body) + body;
}

void readBundle(std::string_view bytes, Spec &spec) {
  auto damaged = [&] {
    return Error(Error::Kind::InvalidSpec,
                 "the bundle '" + spec.name + "' is damaged; copy or compile it again");
  };
  auto [line, rest] = llvm::StringRef(bytes).drop_front(kMagic.size()).split('\n');
  unsigned version = 0;
  if (line.getAsInteger(10, version) || version == 0)
    throw damaged();
  if (version > kVersion)
    throw Error(Error::Kind::Unsupported, "the bundle '" + spec.name + "' has version " +
                                              std::to_string(version) +
                                              ", but this recurc reads up to " +
                                              std::to_string(kVersion) + "; update recurc");
  llvm::StringRef body = rest.substr(kDigestLength);
  if (rest.take_front(kDigestLength) != digestOf(body))
    throw damaged();
  try {
    json file = json::from_cbor(body.begin(), body.end());
    spec.interface = file.at("interface").get<Interface>();
    for (const json &entry : file.at("kernels")) {
      const json::binary_t &code = entry.at("code").get_binary();
      spec.compiled.push_back({entry.at("signature").get<Signature>(),
                               entry.at("options").get<CompileOptions>(),
                               {planFromJson(entry.at("plan")), {code.begin(), code.end()}}});
    }
  } catch (const json::exception &) {
    throw damaged();
  }
  if (spec.compiled.empty())
    throw damaged();
}

const Precompiled &findInBundle(const Spec &spec, const Config &config, const Call &call,
                                Device &device) {
  std::string reasons;
  for (const Precompiled &kernel : spec.compiled) {
    try {
      checkDevice(kernel, device);
      checkSettings(kernel, config, call);
      checkAssumptions(kernel.signature, call);
      return kernel;
    } catch (const Error &error) {
      reasons += "\n  " + kernel.options.target + ": " +
                 llvm::StringRef(error.what()).split("; ").first.str();
    }
  }
  throw Error(Error::Kind::Unsupported, "no kernel in the bundle '" + spec.name +
                                            "' suits this call; compile one that does" + reasons);
}

} // namespace recurc::runtime
