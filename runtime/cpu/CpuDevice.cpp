#include "runtime/cpu/CpuDevice.h"

#include "runtime/cpu/LoadedObject.h"

#include "llvm/Support/Threading.h"
#include "llvm/TargetParser/Host.h"

#include <atomic>
#include <chrono>
#include <cstring>
#include <thread>

namespace recurc::runtime {
namespace {

/// The unit of allocation. Kernels expect this alignment of their scratch memory, and it keeps
/// threads from sharing a cache line.
struct alignas(64) CacheLine {
  std::array<char, 64> bytes;
};

size_t linesFor(size_t bytes) { return bytes / sizeof(CacheLine) + 1; }

/// Runs a grid on `threads` threads, each of which takes the next block when it is free. They are
/// started anew for each grid, because a thread pool would not survive a fork.
void runBlocks(int64_t blocks, int64_t threads, size_t scratchBytes,
               const std::function<void(int64_t block, void *scratch)> &run) {
  size_t lines = linesFor(scratchBytes);
  std::vector<CacheLine> scratch(lines * threads);
  std::atomic<int64_t> next = 0;
  auto work = [&](int64_t thread) {
    for (int64_t block = next++; block < blocks; block = next++)
      run(block, &scratch[lines * thread]);
  };
  std::vector<std::jthread> helpers;
  for (int64_t thread = 1; thread < threads; ++thread)
    helpers.emplace_back(work, thread);
  work(0);
}

class CpuProgram : public Program {
public:
  CpuProgram(const Binary &binary, int processors)
      : Program(binary.plan, processors), object(binary.code) {}

private:
  void run(const std::vector<Dispatch> &dispatches, std::span<void *const> addresses,
           void *) const override {
    for (const auto &[kernel, blocks, tokens, operands, startsEarly, isStaggered] : dispatches) {
      std::vector<int64_t> arguments;
      arguments.reserve(operands.size());
      for (const Operand &operand : operands)
        arguments.push_back(operand.valueAt(addresses));
      // Starting a thread takes about as long as one block needs for this many tokens, so small
      // calls get fewer threads.
      constexpr int64_t kTokensPerThread = 16;
      int64_t worthwhile = 1 + blocks * tokens / kTokensPerThread;
      auto *function =
          reinterpret_cast<void (*)(const int64_t *, int64_t, void *)>(object.find(kernel->name));
      runBlocks(blocks, std::min<int64_t>({blocks, processors, worthwhile}), kernel->sharedBytes,
                [&](int64_t block, void *scratch) { function(arguments.data(), block, scratch); });
    }
  }

  void zeroRows(void *start, int64_t bytes, Extent rows, void *) const override {
    for (int64_t row = 0; row < rows.size; ++row)
      std::memset(static_cast<char *>(start) + row * rows.stride, 0, bytes);
  }

  LoadedObject object;
};

class CpuDevice : public Device {
public:
  CpuDevice() {
    name = llvm::sys::getHostCPUName();
    target = "cpu";
    processors = static_cast<int>(llvm::hardware_concurrency().compute_thread_count());
  }

  std::shared_ptr<Program> makeProgram(const Binary &binary) override {
    return std::make_shared<CpuProgram>(binary, processors);
  }
  void *allocate(size_t bytes) override { return new CacheLine[linesFor(bytes)]; }
  void deallocate(void *data) override { delete[] static_cast<CacheLine *>(data); }
  void upload(void *to, const void *from, size_t bytes) override { std::memcpy(to, from, bytes); }
  void synchronize() override {}

  void copyWithin(void *to, const void *from, size_t bytes, void *) override {
    size_t share = bytes / processors + 1;
    runBlocks(processors, processors, 0, [&](int64_t part, void *) {
      size_t first = std::min(part * share, bytes);
      upload(static_cast<char *>(to) + first, static_cast<const char *>(from) + first,
             std::min(share, bytes - first));
    });
  }

  double time(const std::function<void(void *)> &work, bool) override {
    // Slow kernels get fewer than kTimings measurements.
    constexpr double kEnoughSeconds = 1;
    work(nullptr); // Warms the caches.
    std::vector<double> timings;
    double spent = 0;
    while (timings.size() < kTimings && spent < kEnoughSeconds) {
      auto start = std::chrono::steady_clock::now();
      work(nullptr);
      timings.push_back(
          std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
      spent += timings.back();
    }
    return median(timings);
  }
};

} // namespace

Device &cpuDevice() {
  static auto *device = new CpuDevice();
  return *device;
}

} // namespace recurc::runtime
