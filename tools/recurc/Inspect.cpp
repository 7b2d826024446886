// The commands that describe specs, devices and the cache.
#include "tools/recurc/Commands.h"

#include "llvm/ADT/StringExtras.h"

#include <nlohmann/json.hpp>

#include <iomanip>
#include <iostream>

using nlohmann::json;

namespace recurc::cli {
namespace {

std::string text(const json &value) {
  return value.is_string() ? value.get<std::string>() : value.dump();
}

std::string namesOf(const json &list) {
  std::vector<std::string> names;
  for (const json &entry : list)
    names.push_back(text(entry["name"]) + (entry.value("optional", false) ? "?" : ""));
  return llvm::join(names, ", ");
}

void printVariants(const json &plan) {
  for (const json &step : plan["steps"]) {
    for (const json &kernel : step["variants"]) {
      std::cout << "\nkernel " << text(kernel["name"]) << ", for " << text(step["purpose"]) << ": ";
      if (plan["target"] == "cpu")
        std::cout << kernel["shared_bytes"] << " bytes of scratch for each thread";
      else
        std::cout << kernel["threads"] << " threads, " << kernel["shared_bytes"]
                  << " bytes of shared memory";
      if (kernel.contains("registers"))
        std::cout << ", " << kernel["registers"] << " registers, " << kernel["local_bytes"]
                  << " bytes spilled";
      std::cout << "\n";
      for (const json &note : kernel["notes"])
        std::cout << "  " << text(note) << "\n";
    }
  }
}

} // namespace

std::vector<Case> selectCases(const Request &request) {
  std::vector<Case> cases = casesOf(request.settings.spec);
  if (!request.caseName.empty()) {
    std::string names =
        llvm::join(llvm::map_range(cases, [](const Case &x) { return x.name; }), ", ");
    std::erase_if(cases, [&](const Case &x) { return x.name != request.caseName; });
    if (cases.empty())
      throw std::runtime_error("there is no case '" + request.caseName + "' among: " + names);
  }
  for (Case &entry : cases)
    entry.overlay(request.settings);
  return cases;
}

Tensors placeholders(const Spec &spec, const Config &config, recurc_device device) {
  Tensors tensors;
  for (const json &tensor : json::parse(spec.exampleJson(config)))
    tensors.push_back(
        {tensor["name"], nullptr, dtypeNamed(tensor["dtype"]), tensor["shape"], {}, device});
  return tensors;
}

void explain(const Request &request) {
  Spec spec = Spec::load(request.settings.spec);
  Case settings = request.settings.pass(spec, /*isBackward=*/true);
  // With --target, the kernel is only compiled, so no device is needed. Without it, the kernel is
  // also loaded on a device, whose driver reports its registers and spills.
  bool loads = settings.target.empty();
  ChosenDevice device = loads ? request.device() : ChosenDevice();

  Tensors tensors = placeholders(spec, settings.config(), device.device);
  json plan =
      json::parse(loads ? spec.prepare(tensors, settings.config()).planJson()
                        : spec.emit(RECURC_LEVEL_CODE, settings.config(), tensors).planJson);
  settings.target = plan["target"];
  Config config = settings.config();
  if (request.asJson) {
    std::cout << plan.dump(2) << "\n";
    return;
  }
  // A plan has the form of its best part. But a part that fell back to serial sets the time.
  bool hasFallenBack = std::ranges::any_of(plan["remarks"], [](const json &remark) {
    return text(remark).find("remark: runs serially") != std::string::npos;
  });
  bool isPartlySerial = hasFallenBack && plan["form"] != "serial";
  std::cout << settings.spec << " for " << settings.target << ": "
            << (isPartlySerial ? "partly serial" : text(plan["form"]));
  if (plan["chunk"] != 0)
    std::cout << ", " << plan["chunk"] << " tokens at a time";
  std::cout << "\n";
  for (const json &remark : plan["remarks"])
    std::cout << text(remark) << "\n";
  std::cout << "\n"
            << spec.emit(plan["form"] == "serial" ? RECURC_LEVEL_REC : RECURC_LEVEL_CHUNK, config,
                         tensors)
                   .output;
  printVariants(plan);
}

void listBuiltins(const Request &request) {
  json interfaces = json::array();
  for (const json &builtin : json::parse(builtinsJson()))
    interfaces.push_back(json::parse(Spec::load(builtin["name"]).interfaceJson()));
  if (request.asJson) {
    std::cout << interfaces.dump(2) << "\n";
    return;
  }
  for (const json &interface : interfaces)
    std::cout << std::left << std::setw(18) << text(interface["name"])
              << namesOf(interface["inputs"]) << "; options: " << namesOf(interface["options"])
              << "\n";
}

void listDevices(const Request &request) {
  json found = json::parse(devicesJson());
  if (request.asJson) {
    std::cout << found.dump(2) << "\n";
    return;
  }
  for (const json &device : found["devices"])
    std::cout << text(device["backend"]) << " " << device["index"] << ": " << text(device["name"])
              << ", target " << text(device["target"])
              << (device["processors"] == 0 ? ""
                                            : ", " + device["processors"].dump() + " processors")
              << "\n";
  for (const json &note : found["notes"])
    std::cout << "note: " << text(note) << "\n";
}

void listCache(const Request &request) {
  json cache = json::parse(cacheJson());
  if (request.asJson) {
    std::cout << cache.dump(2) << "\n";
    return;
  }
  std::cout << cache["entries"].size() << " kernels in " << text(cache["directory"]) << "\n";
  for (const json &entry : cache["entries"])
    std::cout << text(entry["key"]).substr(0, 12) << "  " << text(entry["spec"]) << "  "
              << text(entry["target"]) << "  " << text(entry["form"]) << "  " << entry["bytes"]
              << " bytes  " << text(entry["description"]) << "\n";
}

void warmCache(const Request &request) {
  std::vector<Case> cases = selectCases(request);
  if (cases.empty())
    throw std::runtime_error("'" + request.settings.spec +
                             "' is neither a .json case file nor a built-in");
  ChosenDevice device = request.device();
  for (const Case &whole : cases) {
    Spec spec = Spec::load(whole.spec);
    for (const Case &settings : whole.passes(spec)) {
      Config config = settings.config();
      json plan =
          json::parse(spec.prepare(placeholders(spec, config, device.device), config).planJson());
      if (!text(plan["cache_problem"]).empty())
        throw std::runtime_error("cannot write to the cache (" + text(plan["cache_problem"]) +
                                 "); set RECURC_CACHE_DIR to a writable folder");
      reportRemarks(plan);
      std::cout << settings.name << (settings.backward ? ", backward: " : ": ")
                << (plan["origin"] == "compiler" ? "compiled" : "already cached") << " for "
                << text(plan["target"]) << "\n";
    }
  }
}

} // namespace recurc::cli
