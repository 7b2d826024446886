#include "runtime/jit/Cache.h"

#include "runtime/jit/DiskCache.h"
#include "runtime/spec/Embedded.h"

#include <nlohmann/json.hpp>

#include <mutex>
#include <sstream>

namespace recurc::runtime {
namespace {

struct Entry {
  std::mutex mutex;
  std::shared_ptr<Program> program;
};

struct Memory {
  std::mutex mutex;
  std::map<std::pair<std::string, const Device *>, std::shared_ptr<Entry>> entries;
};

/// Never destroyed: at exit, the driver may already be gone.
Memory &memory() {
  static auto *instance = new Memory();
  return *instance;
}

std::string summarize(const Signature &signature) {
  std::ostringstream text;
  text.precision(17);
  text << std::boolalpha;
  for (const auto &[name, size] : signature.features)
    text << name << "=" << size << " ";
  for (const auto &[name, value] : signature.options)
    std::visit([&](auto plain) { text << name << "=" << plain << " "; }, value);
  for (const auto &[name, tensor] : signature.tensors)
    text << name << ":" << nameOf(tensor.dtype) << " ";
  for (const auto &[name, dtype] : signature.indices)
    text << name << ":" << nameOf(dtype) << " ";
  return text.str().substr(0, text.view().size() - 1);
}

std::string keyOf(const Spec &spec, const Signature &signature, const CompileOptions &options) {
  nlohmann::json parts{kCompilerDigest,
                       spec.name,
                       spec.text,
                       summarize(signature),
                       options.target == "cpu" ? hostFeatures() : options.target,
                       options.form,
                       options.chunk,
                       options.backward,
                       signature.strip,
                       options.allowTf32,
                       options.allowNarrow,
                       options.split,
                       options.doublePrecision,
                       options.sharedMemoryLimit};
  for (const auto &[name, tensor] : signature.tensors)
    parts.push_back({tensor.droppedAxes, tensor.unitAxis, tensor.alignment, tensor.mappable,
                     tensor.isUngrouped});
  return disk::keyFrom(parts);
}

} // namespace

Obtained obtain(const Spec &spec, const Signature &signature, const CompileOptions &options,
                Device &device) {
  std::string key = keyOf(spec, signature, options);
  std::shared_ptr<Entry> entry = [&] {
    std::lock_guard lock(memory().mutex);
    return memory().entries.try_emplace({key, &device}, std::make_shared<Entry>()).first->second;
  }();
  std::lock_guard lock(entry->mutex);
  if (entry->program)
    return {entry->program, "memory"};
  if (std::optional<Binary> stored = disk::find(key))
    return {entry->program = device.load(*stored), "disk"};
  Binary binary = compileSpec(spec, signature, options, RECURC_LEVEL_CODE);
  entry->program = device.load(binary);
  return {entry->program, "compiler",
          disk::store(key, &binary,
                      {{"spec", spec.name},
                       {"target", options.target},
                       {"form", binary.plan.form},
                       {"description", summarize(signature)}})};
}

void clearCaches() {
  std::lock_guard lock(memory().mutex);
  memory().entries.clear();
  disk::clear();
}

} // namespace recurc::runtime
