#pragma once

#include "runtime/device/ErrorFlags.h"
#include "runtime/device/Program.h"

#include <atomic>
#include <functional>
#include <mutex>

namespace recurc::runtime {

/// The CPU or one GPU. Each backend has a subclass. A device lives as long as the process.
class Device {
public:
  virtual ~Device() = default;

  /// The target to compile for: the best if `asked` is empty. Throws if it cannot run here.
  virtual std::string chooseTarget(const std::string &asked);
  /// Loads compiled code. Equal binaries share one program. On a GPU it is never unloaded, since a
  /// CUDA graph or a command buffer may run it at any later time, and recurc cannot know.
  std::shared_ptr<Program> load(const Binary &binary);
  /// Throws if a finished kernel has found a bad index.
  void checkErrors() const;
  virtual void *allocate(size_t bytes) = 0;
  virtual void deallocate(void *data) = 0;
  virtual void upload(void *to, const void *from, size_t bytes) = 0;
  virtual void download(void *to, const void *from, size_t bytes) { upload(to, from, bytes); }
  /// Enqueues a device-to-device copy on the stream.
  virtual void copyWithin(void *to, const void *from, size_t bytes, void *stream) = 0;
  virtual void synchronize() = 0;
  /// The median time, in seconds, of what `work` enqueues on the stream that it is given. With
  /// `asGraph`, a GPU runs several calls from one CUDA graph or command buffer, which keeps the
  /// host's launch overhead out of the result.
  virtual double time(const std::function<void(void *stream)> &work, bool asGraph) = 0;

  /// Device memory that is freed when the last copy of the pointer is destroyed.
  std::shared_ptr<void> borrow(size_t bytes);
  /// Measures a large device-to-device copy: bytes read plus bytes written, per second.
  double copyBandwidth();

  recurc_device place{RECURC_CPU, 0};
  std::string name;
  std::string target;
  /// Why recurc cannot use this device, or empty if it can.
  std::string problem;
  /// Whether this is a Vulkan device that runs on the CPU, such as lavapipe.
  bool isSoftware = false;
  /// SMs on CUDA, and hardware threads on the CPU. Vulkan does not tell, so there it is 0.
  int processors = 1;
  /// The device's memory, and the most shared memory that one block may have.
  int64_t memoryBytes = 0, sharedBytes = 0;

protected:
  /// `time` takes the median of kTimings measurements, each of kCallsInGraph calls with `asGraph`.
  static constexpr int kTimings = 15, kCallsInGraph = 4;

  void requireUsable() const;
  [[nodiscard]] Error wrongTarget(const std::string &asked) const;
  static double median(std::vector<double> values);

  virtual std::shared_ptr<Program> makeProgram(const Binary &binary) = 0;
  /// Allocates host memory that kernels can write, which lasts as long as the device. Only GPUs
  /// implement this.
  virtual MappedMemory mapHostMemory(size_t bytes);
  /// Drops every program and the error flags, before a Vulkan device is detached.
  void unloadAll();

private:
  /// A 128-bit hash of a plan and its code.
  using Digest = std::pair<uint64_t, uint64_t>;
  struct Loaded {
    /// Held while this binary loads. Each has its own, so that different ones load in parallel.
    std::mutex mutex;
    std::weak_ptr<Program> program;
    /// Keeps a GPU's program loaded after its last user is gone. It is null on the CPU.
    std::shared_ptr<Program> keptOnGpu;
  };

  uint64_t errorFlagsAddress();

  /// Guards `programs` and `flags`.
  std::mutex loadMutex;
  std::map<Digest, Loaded> programs;
  std::optional<ErrorFlags> flags;
  /// Points to `flags` once they exist, so that each launch can check them without a lock.
  std::atomic<const ErrorFlags *> activeFlags = nullptr;
};

} // namespace recurc::runtime
