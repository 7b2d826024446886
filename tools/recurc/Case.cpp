#include "tools/recurc/Case.h"

#include "dialect/contract/Json.h"
#include "tools/recurc/Files.h"

#include "llvm/ADT/StringExtras.h"

#include <filesystem>
#include <numeric>

using nlohmann::json;

namespace recurc::cli {
namespace {

constexpr int kCaseFileVersion = 1;

/// Reads the fields of one JSON object. `finish` then refuses any key that was not read, so that a
/// misspelled one is an error.
class Fields {
public:
  Fields(const json &object, std::string place) : object(object), place(std::move(place)) {
    if (!object.is_object())
      fail("must be an object");
  }

  template <class Value>
  void read(const char *key, Value &value, const char *expected, bool (*isValid)(const json &)) {
    known.emplace_back(key);
    if (!object.contains(key))
      return;
    if (!isValid(object[key]))
      fail(std::string("has a '") + key + "' that is not " + expected);
    object[key].get_to(value);
  }
  void read(const char *key, std::string &value) {
    read(key, value, "a string", [](const json &x) { return x.is_string(); });
  }
  void read(const char *key, std::map<std::string, std::string> &value) {
    read(key, value, "an object of strings", [](const json &x) {
      return x.is_object() && llvm::all_of(x, [](const json &y) { return y.is_string(); });
    });
  }

  void allow(const char *key) { known.emplace_back(key); }
  void finish() const {
    for (const auto &entry : object.items())
      if (!llvm::is_contained(known, entry.key()))
        fail("has the unknown key '" + entry.key() + "'; expected " + llvm::join(known, ", "));
  }
  [[noreturn]] void fail(const std::string &problem) const {
    throw std::runtime_error(place + " " + problem);
  }

private:
  const json &object;
  std::string place;
  std::vector<std::string> known;
};

bool isCount(const json &x) { return x.is_number_unsigned() && x <= INT32_MAX; }

Case parseCase(const json &object, const std::string &place, const std::string &spec) {
  Case result{.name = spec, .spec = spec};
  Fields fields(object, place);
  std::map<std::string, json> values;
  std::string dtype;
  fields.read("name", result.name);
  fields.read("dtype", dtype);
  fields.read("dtypes", result.dtypes);
  fields.read("set", values, "an object", [](const json &x) { return x.is_object(); });
  fields.read("without", result.without, "a list of names", [](const json &x) {
    return x.is_array() && llvm::all_of(x, [](const json &y) { return y.is_string(); });
  });
  fields.read("drop", result.dropped);
  fields.read("lengths", result.lengths, "a list of token counts",
              [](const json &x) { return x.is_array() && llvm::all_of(x, isCount); });
  fields.read("form", result.form);
  fields.read("chunk", result.chunk, "16, 32 or 64", isCount);
  fields.read("segments", result.segments, "a count", isCount);
  fields.read("tf32", result.tf32, "true or false", [](const json &x) { return x.is_boolean(); });
  fields.read("backward", result.backward, "true or false",
              [](const json &x) { return x.is_boolean(); });
  fields.finish();
  if (!dtype.empty())
    result.dtypes[""] = dtype;
  for (const auto &[name, value] : values) {
    if (value.is_structured())
      fields.fail("sets " + name + " to more than one value");
    result.values[name] = value.is_string() ? value.get<std::string>() : value.dump();
  }
  return result;
}

std::vector<Case> parseCases(llvm::StringRef text, const std::string &path, const json &builtins) {
  json file;
  try {
    file = parseJson(text);
  } catch (const std::invalid_argument &error) {
    throw std::runtime_error(path + " is not JSON: " + error.what());
  }
  Fields fields(file, path);
  int version = 0;
  std::string spec;
  fields.read("version", version, "a whole number", isCount);
  if (version != kCaseFileVersion)
    fields.fail("must have \"version\": 1; a later version needs a later recurc");
  fields.read("spec", spec);
  size_t count = 0;
  if (file.contains("cases") && file["cases"].is_array())
    count = file["cases"].size();
  if (spec.empty() || count == 0)
    fields.fail("needs a \"spec\", and a list of one or more \"cases\"");
  fields.allow("cases");
  fields.finish();
  if (llvm::none_of(builtins, [&](const json &builtin) { return builtin["name"] == spec; }))
    spec = (std::filesystem::path(path).parent_path() / spec).string();
  std::vector<Case> cases;
  cases.reserve(count);
  for (const json &entry : file["cases"])
    cases.push_back(parseCase(entry, path + ": case " + std::to_string(cases.size() + 1), spec));
  return cases;
}

} // namespace

void Case::overlay(const Case &other) {
  for (auto field : {&Case::values, &Case::dtypes, &Case::dropped})
    for (const auto &[key, value] : other.*field)
      (this->*field)[key] = value;
  llvm::append_range(without, other.without);
  auto take = [&]<class Field>(Field Case::*field) {
    if (other.*field != Field())
      this->*field = other.*field;
  };
  take(&Case::lengths);
  take(&Case::form);
  take(&Case::target);
  take(&Case::chunk);
  take(&Case::segments);
  take(&Case::with);
  take(&Case::checkpointEvery);
  take(&Case::sharedMemory);
  take(&Case::tf32);
  take(&Case::f64);
  take(&Case::backward);
}

Config Case::config() const {
  Config config;
  for (const auto &[key, text] : values)
    config.set(key, text);
  for (const auto &[tensor, dtype] : dtypes) {
    if (tensor.empty())
      config.dtype(dtypeNamed(dtype));
    else
      config.dtype(tensor, dtypeNamed(dtype));
  }
  for (const std::string &tensor : without)
    config.present(tensor, false);
  for (const auto &[tensor, axis] : dropped)
    config.dropAxis(tensor, axis);
  if (!lengths.empty())
    config.present("cu_seqlens", true)
        .set("B", std::to_string(lengths.size()))
        .set("T", std::to_string(std::reduce(lengths.begin(), lengths.end())));
  for (const std::string &tensor : with)
    config.present(tensor, true);
  const auto *named = llvm::find(kForms, form.empty() ? "auto" : form);
  if (named == kForms.end())
    throw std::runtime_error("unknown form '" + form +
                             "'; expected auto, serial, chunked or decode");
  config.form(static_cast<recurc_form>(named - kForms.begin()))
      .segments(segments)
      .padSlot(padSlot)
      .checkpointEvery(checkpointEvery);
  config.chunk(chunk)
      .sharedMemory(sharedMemory)
      .tf32(tf32)
      .f64(f64)
      .backward(backward)
      .target(target);
  return config;
}

Case Case::pass(const Spec &spec, bool isBackward) const {
  json interface = json::parse(spec.interfaceJson());
  if (!backward || interface.is_null())
    return *this;
  Case result = *this;
  result.backward = isBackward;
  auto isGradient = [](const std::string &tensor) { return tensor.starts_with("grad_"); };
  if (!isBackward) {
    std::erase_if(result.without, isGradient);
    std::erase_if(result.dtypes, [&](const auto &entry) { return isGradient(entry.first); });
    return result;
  }
  // The backward pass takes each output's gradient in place of that output. It is left out if the
  // output is, and has the output's dtype unless the case gives it its own.
  for (const json &output : interface["outputs"]) {
    std::string tensor = output["name"];
    std::ranges::replace(result.without, tensor, "grad_" + tensor);
    if (auto type = result.dtypes.extract(tensor))
      result.dtypes.try_emplace("grad_" + tensor, type.mapped());
  }
  return result;
}

bool isCaseFile(const std::string &source) {
  return llvm::StringRef(source).ends_with_insensitive(".json");
}

std::vector<Case> casesOf(const std::string &source) {
  json builtins = json::parse(builtinsJson());
  for (const json &builtin : builtins)
    if (builtin["name"] == source)
      return parseCases(builtin["cases"].get<std::string>(), source, builtins);
  if (isCaseFile(source))
    return parseCases(readFile(source)->getBuffer(), source, builtins);
  return {};
}

} // namespace recurc::cli
