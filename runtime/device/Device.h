#pragma once

#include "runtime/device/ErrorFlags.h"
#include "runtime/device/Program.h"

#include <atomic>
#include <functional>
#include <mutex>

namespace recurc::runtime {

/// A device lives as long as the process.
class Device {
public:
  virtual ~Device() = default;

  /// The target to compile for: the best if `asked` is empty. Throws if it cannot run here.
  virtual std::string chooseTarget(const std::string &asked);
  /// Equal binaries share one program. On a GPU it is never unloaded, since a CUDA graph or a
  /// command buffer may run it at any later time, and recurc cannot know.
  std::shared_ptr<Program> load(const Binary &binary);
  /// Throws if a finished kernel has found a bad index.
  void checkErrors() const;
  virtual void *allocate(size_t bytes) = 0;
  virtual void deallocate(void *data) = 0;
  virtual void upload(void *to, const void *from, size_t bytes) = 0;
  virtual void download(void *to, const void *from, size_t bytes) { upload(to, from, bytes); }
  /// Within the device, in the order of a stream.
  virtual void copyWithin(void *to, const void *from, size_t bytes, void *stream) = 0;
  virtual void synchronize() = 0;
  /// The seconds that `work` takes on the stream that it is given. `asGraph` replays a capture of
  /// it.
  virtual double time(const std::function<void(void *stream)> &work, bool asGraph) = 0;

  /// Memory that is freed with its last owner.
  std::shared_ptr<void> borrow(size_t bytes);
  double copyBandwidth();

  recurc_device place{RECURC_CPU, 0};
  std::string name;
  std::string target;
  /// Why no target serves the device, if none does.
  std::string problem;
  bool isSoftware = false;
  int processors = 1;
  int64_t memoryBytes = 0, sharedBytes = 0;

protected:
  static constexpr int kTimings = 15, kCallsInGraph = 4;
  void requireUsable() const;
  [[nodiscard]] Error wrongTarget(const std::string &asked) const;
  static double median(std::vector<double> values);

  virtual std::shared_ptr<Program> makeProgram(const Binary &binary) = 0;
  /// It lasts as long as the device. Only GPUs are asked for it.
  virtual MappedMemory mapHostMemory(size_t bytes);
  /// For a device that is about to lose all its memory and code.
  void unloadAll();

private:
  /// One digest of a plan and its code.
  using Digest = std::pair<uint64_t, uint64_t>;
  struct Loaded {
    /// Held while the code loads, so that other code can load beside it.
    std::mutex mutex;
    std::weak_ptr<Program> program;
    std::shared_ptr<Program> keptOnGpu;
  };

  uint64_t errorFlagsAddress();

  /// It guards `programs` and `flags`.
  std::mutex loadMutex;
  std::map<Digest, Loaded> programs;
  std::optional<ErrorFlags> flags;
  /// Launches read this one, with no lock.
  std::atomic<const ErrorFlags *> activeFlags = nullptr;
};

} // namespace recurc::runtime
