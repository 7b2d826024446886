#include "runtime/spec/Bundle.h"

#include "runtime/call/Assumptions.h"
#include "runtime/spec/Sealed.h"

#include <charconv>

using nlohmann::json;

template <>
struct nlohmann::adl_serializer<recurc::OptionValue> {
  // NOLINTBEGIN(readability-identifier-naming): the library calls these.
  // A number is written as text, since JSON has no infinity.
  static void to_json(json &to, const recurc::OptionValue &value) {
    std::array<char, 32> text{}; // A double takes at most 24 characters.
    if (const auto *number = std::get_if<double>(&value))
      to = std::string(text.data(), std::to_chars(text.begin(), text.end(), *number).ptr);
    else
      to = std::get<bool>(value);
  }
  static void from_json(const json &from, recurc::OptionValue &value) {
    if (from.is_boolean()) {
      value = from.get<bool>();
      return;
    }
    auto text = from.get<std::string>();
    double number = 0;
    std::from_chars(text.data(), text.data() + text.size(), number);
    value = number;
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

// These field names and the numeric values of the enums are the file format, so they must not
// change. A field that is added later needs a default, for the stored bundles that lack it.
namespace recurc {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Dim, axis, group, optional, variadic)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TensorDecl, name, dims, alternateOption, alternateDims, optional,
                                   dtype, like, enabledBy, distribution)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SizeDecl, name, example, historyOf)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(OptionDecl, name, isBoolean, defaultValue)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Interface, name, heads, features, fixedFeatures,
                                                takesStrips, phaseAxis, options, inputs, outputs)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TensorBinding, dtype, droppedAxes, unitAxis, alignment, mappable,
                                   isUngrouped)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Signature, features, options, tensors, indices, strip)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CompileOptions, target, form, chunk, backward, allowTf32,
                                   allowNarrow, split, doublePrecision)
} // namespace recurc

namespace recurc::runtime {
namespace {

constexpr llvm::StringLiteral kMagic = "recurc bundle ";
/// Version 2 added Plan::indexCheck, Plan::workList, Kernel::sharingHeads and the argument
/// kInPlace. Version 1 is read as it is.
constexpr unsigned kVersion = 2;

/// Whether PTX for the target `code` runs on `chip`. That for a plain target such as sm_80 runs on
/// every later chip. That for a target with a suffix, such as sm_90a, runs only on that one.
bool runsOnChip(llvm::StringRef code, llvm::StringRef chip) {
  unsigned needed = 0, present = 0;
  if (!code.consume_front("sm_") || !chip.consume_front("sm_") || code.consumeInteger(10, needed) ||
      chip.consumeInteger(10, present))
    return false;
  return code.empty() ? needed <= present : needed == present && code == chip;
}

bool suitsDevice(const std::string &target, const Device &device) {
  if (device.place.backend == RECURC_CUDA)
    return runsOnChip(target, device.target);
  if (device.place.backend == RECURC_VULKAN)
    return target.starts_with("vulkan");
  return target == "cpu";
}

void checkDevice(const Precompiled &kernel, const Config &config, Device &device) {
  const std::string &target = kernel.options.target;
  if (!suitsDevice(target, device))
    throw invalid("it cannot run on " + device.name + ", whose target is " + device.target);
  // This throws if a Vulkan device lacks something that the target assumes.
  std::ignore = device.chooseTarget(target);
  if (target == "cpu" && !__builtin_cpu_supports("x86-64-v3"))
    throw invalid("it needs a processor with AVX2");
  int64_t needed = target == "cpu" ? 0 : sharedBytesOf(kernel.binary.plan);
  if (needed > device.sharedBytes)
    throw invalid("it needs more shared memory than " + device.name + " has");
  if (int64_t cap = config.compile.sharedMemoryLimit; cap > 0 && needed > cap)
    throw invalid("it needs more shared memory than the config allows");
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
      throw invalid("it has " + option.name + "=" +
                    (own ? llvm::StringRef(json(*own).dump()).trim('"').str() : "its default"));
  }
  const Plan &plan = kernel.binary.plan;
  bool targetFits = asked.target.empty() || asked.target == made.target;
  bool formFits = asked.form == Form::Auto || asked.form == made.form ||
                  (asked.form == Form::Chunked && plan.form == "chunked");
  bool chunkFits = asked.chunk == 0 || asked.chunk == plan.chunk;
  bool segmentsFit = config.segments <= 1 || plan.firstSplitStep < std::ssize(plan.steps);
  bool precisionFits = !asked.doublePrecision || made.doublePrecision;
  if (!(targetFits && formFits && chunkFits && segmentsFit && precisionFits))
    throw invalid(
        "it has another target, form, chunk, precision or split than the config asks for");
}

/// Whether a bundle's enums are in range, and the names in its interface and signatures refer to
/// things that it declares. The compiler guarantees this, and the runtime relies on it without
/// checking again, so a damaged file must be caught here.
bool isSound(const Spec &spec) {
  auto isType = [](DType x) { return static_cast<size_t>(x) < kDTypeNames.size(); };
  const Interface &interface = *spec.interface;
  bool sound = !interface.outputs.empty();
  auto isAmong = [](const std::string &name, const auto &declared) {
    return name.empty() || llvm::any_of(declared, [&](const auto &x) { return x.name == name; });
  };
  for (const SizeDecl &feature : interface.features)
    sound &= isAmong(feature.historyOf, interface.features);
  for (const TensorDecl &tensor :
       llvm::concat<const TensorDecl>(interface.inputs, interface.outputs)) {
    sound &= (!tensor.dtype || isType(*tensor.dtype)) &&
             tensor.distribution <= Distribution::Small && tensor.distribution >= Distribution() &&
             isAmong(tensor.like, interface.inputs) &&
             isAmong(tensor.enabledBy, interface.options) &&
             isAmong(tensor.alternateOption, interface.options);
    for (const Dim &dim : llvm::concat<const Dim>(tensor.dims, tensor.alternateDims))
      sound &=
          dim.axis == interface.heads.name ||
          (dim.group.empty() && (dim.axis == kBatchAxis || dim.axis == kTimeAxis ||
                                 (!dim.axis.empty() && isAmong(dim.axis, interface.features))));
  }
  for (const Precompiled &kernel : spec.compiled) {
    sound &= kernel.signature.strip >= 1 &&
             llvm::all_of(llvm::make_second_range(kernel.signature.indices), isType);
    for (const std::string &feature : llvm::make_first_range(kernel.signature.features))
      sound &= !feature.empty() && isAmong(feature, interface.features);
    for (const TensorBinding &binding : llvm::make_second_range(kernel.signature.tensors))
      sound &= isType(binding.dtype) && binding.alignment >= 1;
  }
  return sound;
}

} // namespace

int64_t sharedBytesOf(const Plan &plan) {
  int64_t most = 0;
  for (const Variant *variant : plan.variants())
    most = std::max(most, variant->kernel.sharedBytes);
  return most;
}

bool isBundle(std::string_view bytes) { return bytes.starts_with(kMagic.data()); }

std::string writeBundle(const Interface &interface, const std::vector<Precompiled> &kernels) {
  json entries = json::array();
  std::string code;
  for (const auto &[signature, options, binary] : kernels) {
    entries.push_back({{"signature", signature},
                       {"options", options},
                       {"plan", toJson(binary.plan)},
                       {"codeBytes", binary.code.size()}});
    code += binary.code;
  }
  return kMagic.str() + std::to_string(kVersion) + "\n" +
         seal({{{"interface", interface}, {"kernels", entries}}, code});
}

Error damagedBundle(const Spec &spec) {
  return {Error::Kind::InvalidSpec,
          "the bundle '" + spec.name + "' is damaged; copy or compile it again"};
}

void readBundle(std::string_view bytes, Spec &spec) {
  auto [line, rest] = llvm::StringRef(bytes).drop_front(kMagic.size()).split('\n');
  unsigned version = 0;
  if (line.getAsInteger(10, version) || version == 0)
    throw damagedBundle(spec);
  if (version > kVersion)
    throw Error(Error::Kind::Unsupported, "the bundle '" + spec.name + "' has version " +
                                              std::to_string(version) +
                                              ", but this recurc reads up to " +
                                              std::to_string(kVersion) + "; update recurc");
  try {
    Sealed file = unseal(rest);
    spec.interface = file.header.at("interface").get<Interface>();
    size_t start = 0;
    for (const json &entry : file.header.at("kernels")) {
      spec.compiled.push_back(
          {entry.at("signature").get<Signature>(),
           entry.at("options").get<CompileOptions>(),
           {planFromJson(entry.at("plan")), file.code.substr(start, entry.at("codeBytes"))}});
      start += spec.compiled.back().binary.code.size();
    }
  } catch (const std::exception &) {
    throw damagedBundle(spec);
  }
  if (spec.compiled.empty() || !isSound(spec))
    throw damagedBundle(spec);
}

const Precompiled &findInBundle(const Spec &spec, const Config &config, const Call &call,
                                Device &device) {
  std::string reasons;
  for (const Precompiled &kernel : spec.compiled) {
    try {
      checkDevice(kernel, config, device);
      checkSettings(kernel, config, call);
      checkAssumptions(kernel.signature, call);
      return kernel;
    } catch (const Error &error) {
      // Keep the cause, and drop the remedy that follows it: that is for a caller who can compile.
      reasons += "\n  " + kernel.options.target + ": " +
                 llvm::StringRef(error.what()).split("; ").first.str();
    }
  }
  throw Error(Error::Kind::Unsupported, "no kernel in the bundle '" + spec.name +
                                            "' suits this call; compile one that does" + reasons);
}

} // namespace recurc::runtime
