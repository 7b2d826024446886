#include "runtime/jit/Cache.h"

#include "runtime/jit/DiskCache.h"
#include "runtime/spec/Embedded.h"

#include <nlohmann/json.hpp>

#include <limits>
#include <mutex>
#include <sstream>

namespace recurc::runtime {
namespace {

struct Entry {
  /// Held while this kernel compiles. Each has its own, so that different ones compile in parallel.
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

/// The sizes, options and dtypes, as `recurc cache list` shows them. This text is also part of the
/// cache key, so it prints numbers exactly.
std::string summarize(const Signature &signature) {
  std::ostringstream text;
  text.precision(std::numeric_limits<double>::max_digits10);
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

/// A hash of everything that the compiled code depends on.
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
  if (std::optional<Binary> stored = disk::find(key)) {
    entry->program = device.load(*stored);
    return {entry->program, "disk"};
  }
  Binary binary = compileSpec(spec, signature, options, RECURC_LEVEL_CODE);
  entry->program = device.load(binary);
  std::string diskProblem = disk::store(key, &binary,
                                        {{"spec", spec.name},
                                         {"target", options.target},
                                         {"form", binary.plan.form},
                                         {"description", summarize(signature)}});
  return {entry->program, "compiler", diskProblem};
}

void clearCaches() {
  std::lock_guard lock(memory().mutex);
  memory().entries.clear();
  disk::clear();
}

} // namespace recurc::runtime
