// A block of threads. Its warps take turns, and each runs until it has to wait.
#pragma once

#include "tests/simulator/Memory.h"

#include <bit>
#include <optional>

namespace simulator {

struct Block;

/// `mapa` adds this to an address of the cluster's other block.
inline constexpr uint32_t kInOtherBlock = 1U << 24;

/// TMA and wgmma move shared memory in pieces of this size, which the swizzle keeps whole.
inline constexpr size_t kPieceBytes = 16;

struct Span {
  uint64_t address = 0;
  size_t size = 0;
};

/// What the simulated driver keeps in a CUtensorMap.
struct TensorMap {
  uint64_t address = 0;
  /// The strides count bytes.
  std::array<uint64_t, 5> sizes{}, strides{};
  std::array<uint16_t, 5> box{};
  uint8_t rank = 0, swizzleBytes = 0;
};

/// The 16-byte pieces of a row trade places by the row's number among eight rows of 128 bytes.
inline uint64_t swizzled(uint64_t address, unsigned swizzleBytes) {
  return swizzleBytes == 0 ? address : address ^ (address >> 3 & (swizzleBytes - 16));
}

/// The reads of shared memory by wgmma or by TMA stores. They are committed in groups, which finish
/// in order.
struct AsyncReads {
  /// Reads 16 bytes, which nothing may write until their group has finished.
  const uint8_t *start(Warp &warp, int lane, uint64_t address);
  /// Finishes all committed groups but the last `unfinished`.
  void wait(Warp &warp, int lane, uint32_t unfinished);

  uint32_t committed = 0, finished = 0;
  /// The group and the address of each unfinished read.
  std::vector<std::pair<uint32_t, uint64_t>> pieces;
};

struct Warp {
  /// Lanes that are at one instruction.
  struct Path {
    int next = 0;
    Mask lanes = 0;
  };

  template <class Visit>
  void forEachLane(Visit visit) const {
    for (Mask rest = active; rest != 0; rest &= rest - 1)
      visit(std::countr_zero(rest));
  }
  /// Sets a row in the active lanes.
  template <class Compute>
  bool set(int row, Compute compute) {
    Row values;
    if (active != kAllLanes) {
      values = rows[row];
      forEachLane([&](int lane) { values[lane] = compute(lane); });
    } else {
      for (int lane = 0; lane < kLanes; ++lane)
        values[lane] = compute(lane);
    }
    rows[row] = values;
    return true;
  }
  [[nodiscard]] Access access(int lane, bool isAsyncProxy = false) const {
    return {known.ordinary[agent], line, static_cast<uint16_t>(agent), static_cast<uint8_t>(lane),
            isAsyncProxy};
  }
  /// Orders all that its lanes have done before all that they will do.
  void synchronize() { ++known.ordinary[agent]; }

  Block *block = nullptr;
  /// Its number in its block, and in its cluster.
  int number = 0, agent = 0;
  int line = 0;
  std::vector<Row> rows;
  std::vector<uint8_t> local;
  /// Sorted by instruction.
  std::vector<Path> paths;
  Mask active = 0, live = 0;
  Knowledge known;
  /// The id of the bar.sync that it waits at, if any, and how many threads that waits for. Zero
  /// threads stands for all that have not ended.
  std::optional<uint32_t> barrier;
  uint32_t barrierThreads = 0;
  bool isReleased = false;
  /// What it knew when it came to the cluster's barrier, which a kernel passes at most once.
  std::optional<Knowledge> atClusterBarrier;
  /// Each lane's cp.async that no mbarrier tracks yet.
  std::array<std::vector<Span>, kLanes> copies;
  /// Each lane's TMA stores.
  std::array<AsyncReads, kLanes> stores;

  /// For each row, how many wgmma.fence came before its last write. A result of wgmma has
  /// kProduct plus its group instead.
  static constexpr uint32_t kProduct = 1U << 31;
  std::vector<uint32_t> stamps;
  uint32_t fences = 0;
  AsyncReads products;
};

struct Barrier {
  int agent = 0, expected = 0, pending = 0;
  int64_t pendingBytes = 0;
  uint32_t phase = 0;
  /// What the arrivals of this phase know, and what those of the finished ones did.
  Knowledge arriving, finished;
  /// What the copies of this phase read in the other block of the cluster.
  std::vector<std::pair<SharedMemory *, Span>> sources;
};

struct Launch {
  const Kernel &kernel;
  std::vector<uint8_t> parameters;
  unsigned blocks = 0, threads = 0, sharedBytes = 0;
  DeviceMemory &memory;
};

struct Block {
  [[nodiscard]] bool hasEnded() const {
    return std::ranges::all_of(warps, [](const Warp &warp) { return warp.live == 0; });
  }

  const Launch *launch = nullptr;
  /// Its place in its cluster, and the other block of that, if it has two.
  unsigned rank = 0;
  Block *other = nullptr;
  SharedMemory shared;
  std::vector<Warp> warps;
  std::map<uint64_t, Barrier> barriers;
  /// Counts what may let a waiting warp go on.
  uint64_t progress = 0;
};

/// Lets the warps at this bar.sync go on, if all that it waits for have come.
void releaseBarrier(Block &block, uint32_t id);

/// Throws a Fault that says where it happened.
void run(const Launch &launch);

} // namespace simulator
