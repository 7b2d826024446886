#include "runtime/device/ErrorFlags.h"

#include "runtime/call/HostIndices.h"

#include <atomic>
#include <cstring>
#include <mutex>

namespace recurc::runtime {
namespace {

struct Registry {
  std::mutex mutex;
  std::vector<const ErrorFlags *> devices;
};

/// Never destroyed, since the devices that are registered here live until the process ends.
Registry &registry() {
  static auto *instance = new Registry();
  return *instance;
}

} // namespace

ErrorFlags::ErrorFlags(MappedMemory memory, std::string deviceName)
    : memory(memory), deviceName(std::move(deviceName)) {
  std::memset(memory.onHost, 0, kErrorFlagCount * sizeof(uint32_t));
  std::lock_guard lock(registry().mutex);
  registry().devices.push_back(this);
}

ErrorFlags::~ErrorFlags() {
  std::lock_guard lock(registry().mutex);
  std::erase(registry().devices, this);
}

void ErrorFlags::check() const {
  auto *words = static_cast<uint32_t *>(memory.onHost);
  auto isSet = [](uint32_t &word) {
    return std::atomic_ref(word).load(std::memory_order_relaxed) != 0;
  };
  if (std::none_of(words, words + kErrorFlagCount, isSet))
    return;
  std::string problems;
  for (IndexRule rule : {IndexRule::InRange, IndexRule::Unshared})
    for (std::string_view tensor : kIndexTensors)
      if (uint32_t flag = std::atomic_ref(words[errorFlagOf(rule, tensor)]).exchange(0); flag != 0)
        problems += std::string(tensor) + describe(Shape{flag - 1}) +
                    " was wrong: " + describe(rule, tensor) + ". ";
  // Another thread may have cleared the flags since the first look. That thread reports them.
  if (!problems.empty())
    throw invalid("in a call that has run on " + deviceName + ", " + problems +
                  "That call wrote NaN for the sequences concerned, whose states may be wrong too");
}

void ErrorFlags::checkAll() {
  std::lock_guard lock(registry().mutex);
  for (const ErrorFlags *flags : registry().devices)
    flags->check();
}

} // namespace recurc::runtime
