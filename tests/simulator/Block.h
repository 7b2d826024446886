// A block of threads. Its warps take turns, and each runs until it has to wait.
#pragma once

#include "tests/simulator/Memory.h"

#include <bit>

namespace simulator {

struct Block;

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
    return {known.ordinary[number], line, static_cast<uint8_t>(number), static_cast<uint8_t>(lane),
            isAsyncProxy};
  }
  /// Orders all that its lanes have done before all that they will do.
  void synchronize() { ++known.ordinary[number]; }

  Block *block = nullptr;
  int number = 0, line = 0;
  std::vector<Row> rows;
  std::vector<uint8_t> local;
  /// Sorted by instruction.
  std::vector<Path> paths;
  Mask active = 0, live = 0;
  Knowledge known;
  bool isAtBarrier = false, isReleased = false;
  /// Each lane's cp.async that no mbarrier tracks yet.
  std::array<std::vector<Span>, kLanes> copies;

  /// For each row, how many wgmma.fence came before its last write. A result of wgmma has
  /// kProduct plus its group instead.
  static constexpr uint32_t kProduct = 1U << 31;
  std::vector<uint32_t> stamps;
  uint32_t fences = 0, committedGroups = 0, finishedGroups = 0;
  /// The shared memory that unfinished groups read.
  std::vector<std::pair<uint32_t, Span>> productReads;
};

struct Barrier {
  int agent = 0, expected = 0, pending = 0;
  int64_t pendingBytes = 0;
  uint32_t phase = 0;
  /// What the arrivals of this phase know, and what those of the finished ones did.
  Knowledge arriving, finished;
};

struct Launch {
  const Kernel &kernel;
  std::vector<uint8_t> parameters;
  unsigned blocks = 0, threads = 0, sharedBytes = 0;
  DeviceMemory &memory;
};

struct Block {
  const Launch *launch = nullptr;
  SharedMemory shared;
  std::vector<Warp> warps;
  std::map<uint64_t, Barrier> barriers;
  /// Counts what may let a waiting warp go on.
  uint64_t progress = 0;
};

/// Lets the warps at bar.sync go on, if they are all that are left.
void releaseBarrier(Block &block);

/// Throws a Fault that says where it happened.
void run(const Launch &launch);

} // namespace simulator
