#include "runtime/device/Device.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/xxhash.h"

#include <algorithm>

namespace recurc::runtime {

void Device::requireUsable() const {
  if (!problem.empty())
    throw Error(Error::Kind::Unsupported, problem);
}

Error Device::wrongTarget(const std::string &asked) const {
  return invalid("the target is " + asked + ", but the tensors are on " + name +
                 "; choose a target for that device, or none");
}

std::string Device::chooseTarget(const std::string &asked) {
  requireUsable();
  if (asked.empty())
    return target;
  // This serves the CPU and CUDA. Whether a GPU can run some other chip's PTX is left to its
  // driver.
  if ((asked == "cpu") != (target == "cpu") || asked.starts_with("vulkan"))
    throw wrongTarget(asked);
  return asked;
}

std::shared_ptr<Program> Device::load(const Binary &binary) {
  llvm::XXH128_hash_t digest =
      llvm::xxh3_128bits(llvm::arrayRefFromStringRef(toJson(binary.plan) + binary.code));
  Loaded &loaded = [&]() -> Loaded & {
    std::lock_guard lock(loadMutex);
    return programs[{digest.low64, digest.high64}];
  }();
  std::lock_guard lock(loaded.mutex);
  if (std::shared_ptr<Program> known = loaded.program.lock())
    return known;
  std::shared_ptr<Program> program = makeProgram(binary);
  if (!binary.plan.indexCheck.variants.empty())
    program->errorFlags = errorFlagsAddress();
  loaded.program = program;
  if (place.backend != RECURC_CPU)
    loaded.keptOnGpu = program;
  return program;
}

MappedMemory Device::mapHostMemory(size_t) {
  throw Error(
      Error::Kind::InvalidSpec,
      "the launch plan is for a GPU, and the tensors are not on one; compile the spec again");
}

uint64_t Device::errorFlagsAddress() {
  std::lock_guard lock(loadMutex);
  if (!flags)
    activeFlags = &flags.emplace(mapHostMemory(kErrorFlagCount * sizeof(uint32_t)), name);
  return flags->deviceAddress();
}

void Device::checkErrors() const {
  if (const ErrorFlags *active = activeFlags)
    active->check();
}

void Device::unloadAll() {
  std::lock_guard lock(loadMutex);
  activeFlags = nullptr;
  flags.reset();
  programs.clear();
}

std::shared_ptr<void> Device::borrow(size_t bytes) {
  auto release = [this](void *data) {
    try {
      deallocate(data);
    } catch (const std::exception &) {
      // Freeing fails once a kernel has faulted, and a destructor must not throw.
    }
  };
  return {allocate(bytes), release};
}

double Device::copyBandwidth() {
  // Both sizes are meant to exceed the last-level cache. The CPU and small GPUs get the smaller.
  constexpr int64_t kMiB = 1 << 20, kGiB = 1 << 30;
  const size_t bytes = memoryBytes > 8 * kGiB ? kGiB : 128 * kMiB;
  std::shared_ptr<void> memory = borrow(2 * bytes);
  char *first = static_cast<char *>(memory.get());
  // Write the source first. Pages that were never written may all map to one page of zeros, which
  // would be read from the cache.
  copyWithin(first, first + bytes, bytes, nullptr);
  // No graph here: within one, CUDA copies on a copy engine, which is slower than the SMs.
  double seconds = time([&](void *stream) { copyWithin(first + bytes, first, bytes, stream); },
                        /*asGraph=*/false);
  return 2.0 * static_cast<double>(bytes) / seconds;
}

double Device::median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

} // namespace recurc::runtime
