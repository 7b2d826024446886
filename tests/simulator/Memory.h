// Memory that knows who touched it, and whether the next access is ordered after that.
#pragma once

#include "tests/simulator/Ptx.h"

#include <memory>
#include <span>

namespace simulator {

/// Warps come first among the agents that write. Each mbarrier follows, as the author of the copies
/// that complete on it, with its phases as their times.
inline constexpr int kMostWarps = 32, kMostAgents = 288, kInFlight = kMostAgents - 1;
inline constexpr uint8_t kManyLanes = kLanes;

/// An agent's accesses before its entry in `ordinary` have happened. Those before the entry in
/// `proxied` have also passed a fence.proxy.async.
struct Knowledge {
  void join(const Knowledge &other) {
    for (int agent = 0; agent < kMostAgents; ++agent) {
      ordinary[agent] = std::max(ordinary[agent], other.ordinary[agent]);
      proxied[agent] = std::max(proxied[agent], other.proxied[agent]);
    }
  }

  std::array<uint32_t, kMostAgents> ordinary{}, proxied{};
};

struct Access {
  uint32_t time = 0;
  /// Of the PTX. It is 0 where there has been no access.
  int line = 0;
  uint16_t agent = 0;
  uint8_t lane = 0;
  /// By TMA or wgmma.
  bool isAsyncProxy = false;
};

class SharedMemory {
public:
  void reset(size_t size, size_t warpCount);
  /// Each throws on an overrun, and on a race with an earlier access.
  const uint8_t *read(uint64_t address, size_t size, Access access, const Knowledge &known);
  void write(uint64_t address, std::span<const uint8_t> data, Access access,
             const Knowledge &known);
  /// Names the author of a write that was in flight.
  void land(uint64_t address, size_t size, int agent, uint32_t time, int lane = kManyLanes);
  /// Between these two, TMA or wgmma may read the bytes at any time, so a write to them is a race.
  void hold(uint64_t address, size_t size);
  void release(uint64_t address, size_t size);

private:
  void checkBounds(uint64_t address, size_t size) const;
  /// Two bytes.
  struct Cell {
    Access write;
    /// The warps that have read it since.
    uint32_t readers = 0;
    /// The asynchronous reads of it that have not been waited for.
    uint32_t holders = 0;
  };

  std::vector<uint8_t> bytes;
  std::vector<Cell> cells;
  /// By warp, then by cell.
  std::vector<Access> reads;
};

class DeviceMemory {
public:
  /// Mapped memory holds error flags, which any block may set, so races on it are not reported.
  uint64_t allocate(size_t size, int device, bool isMapped = false);
  void release(uint64_t address);
  [[nodiscard]] bool contains(uint64_t address) const;
  /// For the host's copies.
  uint8_t *expose(uint64_t address, size_t size, bool isWrite);

  /// A launch that starts early races with those before it, except in a block that has waited.
  void startLaunch(int device, bool startsEarly);
  void startBlock() { ++block, firstBlock = firstRunning; }
  void awaitEarlierLaunches() { firstBlock = firstOwn, isOrdered = true; }
  [[nodiscard]] bool hasWaited() const { return isOrdered; }
  /// Each throws on an overrun, and on a race with another block of the launch. Padding may be
  /// read before it is written, here or in shared memory, but nothing computed from it may reach a
  /// result.
  const uint8_t *read(uint64_t address, size_t size);
  void write(uint64_t address, std::span<const uint8_t> data);

private:
  /// The blocks that last touched two bytes. Blocks are numbered across launches.
  struct Cell {
    uint32_t writer, reader;
  };
  struct Allocation {
    uint64_t start = 0;
    size_t size = 0;
    int device = 0;
    /// From calloc, whose pages cost nothing until they are touched.
    std::unique_ptr<uint8_t, void (*)(void *)> bytes;
    std::unique_ptr<Cell, void (*)(void *)> cells;
    /// The host has written to it, so it is no workspace.
    bool isOfHost = false;
    bool isMapped = false;
  };
  static constexpr uint32_t kHost = 1;

  Allocation &find(uint64_t address, size_t size);
  Allocation &findOnDevice(uint64_t address, size_t size);

  std::map<uint64_t, Allocation> allocations;
  Allocation *recent = nullptr;
  /// No host address is this high, and none is used twice.
  uint64_t next = uint64_t{1} << 56;
  uint32_t block = kHost;
  /// The first block that may run beside the current one, beside its launch, and in its launch.
  uint32_t firstBlock = kHost + 1, firstRunning = kHost + 1, firstOwn = kHost + 1;
  bool isOrdered = true;
  int currentDevice = 0;
};

} // namespace simulator
