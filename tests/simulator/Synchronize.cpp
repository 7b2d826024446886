// Barriers, fences, and the copies that complete on an mbarrier.
#include "tests/simulator/Block.h"

#include <cstring>

namespace simulator {
namespace {

using Operands = std::vector<Operand>;

uint32_t word(const Warp &warp, const Operand &operand, int lane) {
  return static_cast<uint32_t>(warp.rows[operand.rows[0]][lane]);
}

uint32_t sharedAddress(const Warp &warp, const Operand &operand, int lane) {
  return word(warp, operand, lane) + static_cast<uint32_t>(operand.offset);
}

Barrier &barrierAt(Warp &warp, const Operand &operand, int lane) {
  uint32_t address = sharedAddress(warp, operand, lane);
  auto found = warp.block->barriers.find(address);
  if (found == warp.block->barriers.end())
    throw Fault("unwritten: the mbarrier has not been initialized");
  warp.block->shared.read(address, 8, warp.access(lane), warp.known);
  return found->second;
}

void finishPhase(Barrier &barrier) {
  if (barrier.pending < 0)
    throw Fault("race: the mbarrier has more arrivals than it expects");
  if (barrier.pending > 0 || barrier.pendingBytes != 0)
    return;
  barrier.pending = barrier.expected;
  barrier.arriving.ordinary[barrier.agent] = ++barrier.phase;
  barrier.finished = barrier.arriving;
}

/// The action that runs `body` for each active lane.
template <class Body>
Action eachLane(const Instruction &instruction, Body body) {
  return [body, operands = instruction.operands](Warp &warp) {
    warp.forEachLane([&](int lane) { body(warp, operands, lane); });
    return true;
  };
}

void initialize(Warp &warp, const Operands &operands, int lane) {
  uint32_t address = sharedAddress(warp, operands[0], lane);
  auto count = static_cast<int>(word(warp, operands[1], lane));
  int agent = kMostWarps + static_cast<int>(warp.block->barriers.size());
  if (address % 8 != 0 || agent >= kInFlight)
    throw Fault("the mbarrier is misaligned, or there are too many");
  warp.block->shared.write(address, std::array<uint8_t, 8>{}, warp.access(lane), warp.known);
  warp.block->barriers[address] = {agent, count, count};
}

/// A lane publishes what its warp did before their last bar.warp.sync.
void arrive(Warp &warp, const Operands &operands, int lane) {
  Barrier &barrier = barrierAt(warp, operands[1], lane);
  barrier.arriving.join(warp.known);
  --barrier.pending;
  finishPhase(barrier);
}

/// Only a wait that succeeds returns, which the instruction allows.
Action await(const Instruction &instruction) {
  return [operands = instruction.operands](Warp &warp) {
    int lane = std::countr_zero(warp.active);
    Barrier &barrier = barrierAt(warp, operands[1], lane);
    if ((barrier.phase & 1) == (word(warp, operands[2], lane) & 1))
      return false;
    warp.known.join(barrier.finished);
    return warp.set(operands[0].rows[0], [](int) { return 1; });
  };
}

void copy(Warp &warp, const Operands &operands, int lane) {
  uint32_t to = sharedAddress(warp, operands[0], lane), size = word(warp, operands[2], lane);
  uint32_t present = word(warp, operands.back(), lane);
  uint64_t from = warp.rows[operands[1].rows[0]][lane] + operands[1].offset;
  if (to % size != 0 || (present > 0 && from % size != 0) || present > size)
    throw Fault("misaligned: a copy of " + std::to_string(size) + " bytes");
  std::array<uint8_t, 16> data{};
  if (present > 0)
    std::copy_n(warp.block->launch->memory.read(from, present), present, data.begin());
  warp.block->shared.write(to, std::span(data).first(size), warp.access(lane), warp.known);
  warp.block->shared.land(to, size, kInFlight, 0);
  warp.copies[lane].push_back({to, size});
}

/// Without .noinc, it raises the pending count by as much as its arrival lowers it.
void trackCopies(Warp &warp, const Operands &operands, int lane) {
  Barrier &barrier = barrierAt(warp, operands[0], lane);
  for (Span span : std::exchange(warp.copies[lane], {}))
    warp.block->shared.land(span.address, span.size, barrier.agent, barrier.phase);
}

void awaitCopies(Warp &warp, const Operands &, int lane) {
  for (Span span : std::exchange(warp.copies[lane], {}))
    warp.block->shared.land(span.address, span.size, warp.number, warp.access(lane).time, lane);
}

/// The box is packed densely, innermost axis first, and then swizzled. What lies outside is zero.
void copyBox(Warp &warp, const Operands &operands, int lane) {
  const Launch &launch = *warp.block->launch;
  TensorMap map;
  uint64_t mapOffset = warp.rows[operands[1].rows[0]][lane];
  if (mapOffset % 64 != 0 || mapOffset + sizeof map > launch.parameters.size())
    throw Fault("the tensor map is no aligned parameter");
  std::memcpy(&map, &launch.parameters[mapOffset], sizeof map);
  uint32_t to = sharedAddress(warp, operands[0], lane);
  if (map.rank != operands[1].rows.size() - 1 || to % 128 != 0)
    throw Fault("the tensor map has another rank, or the destination is misaligned");
  auto origin = [&](int axis) -> int64_t {
    return static_cast<int32_t>(warp.rows[operands[1].rows[axis + 1]][lane]);
  };
  auto isInside = [&](int axis, int64_t at) { return static_cast<uint64_t>(at) < map.sizes[axis]; };
  size_t elementBytes = map.strides[0], inPiece = 16 / elementBytes, elements = 1;
  if (origin(0) * elementBytes % 16 != 0)
    throw Fault("misaligned: the box's first column");
  for (int axis = 0; axis < map.rank; ++axis)
    elements *= map.box[axis];

  Barrier &barrier = barrierAt(warp, operands[2], lane);
  for (size_t first = 0; first < elements; first += inPiece) {
    uint64_t address = map.address;
    bool isRowInside = true;
    for (size_t axis = 0, rest = first; axis < map.rank; rest /= map.box[axis++]) {
      int64_t at = origin(axis) + static_cast<int64_t>(rest % map.box[axis]);
      address += at * map.strides[axis];
      isRowInside &= axis == 0 || isInside(axis, at);
    }
    std::array<uint8_t, 16> piece{};
    for (size_t i = 0; i < inPiece && isRowInside; ++i)
      if (isInside(0, origin(0) + static_cast<int64_t>(first % map.box[0] + i)))
        std::copy_n(launch.memory.read(address + i * elementBytes, elementBytes), elementBytes,
                    &piece[i * elementBytes]);
    uint64_t place = swizzled(to + first * elementBytes, map.swizzleBytes);
    warp.block->shared.write(place, piece, warp.access(lane, true), warp.known);
    warp.block->shared.land(place, 16, barrier.agent, barrier.phase);
  }
  barrier.pendingBytes -= static_cast<int64_t>(elements * elementBytes);
  finishPhase(barrier);
}

bool meetBlock(Warp &warp) {
  if (!warp.isAtBarrier && !warp.isReleased) {
    warp.synchronize();
    warp.isAtBarrier = true;
    releaseBarrier(*warp.block);
  }
  return std::exchange(warp.isReleased, false);
}

bool fenceProxy(Warp &warp) {
  warp.known.proxied = warp.known.ordinary;
  ++warp.known.proxied[warp.number];
  return true;
}

Action decodeBarrier(const Instruction &instruction) {
  if (instruction.has("init"))
    return eachLane(instruction, initialize);
  if (instruction.has("parity"))
    return await(instruction);
  if (instruction.has("arrive"))
    return instruction.operands.size() == 2 ? eachLane(instruction, arrive) : Action();
  if (instruction.has("expect_tx"))
    return eachLane(instruction, [](Warp &warp, const Operands &operands, int lane) {
      barrierAt(warp, operands[0], lane).pendingBytes += word(warp, operands[1], lane);
    });
  return {};
}

} // namespace

Action decodeSynchronization(const Instruction &instruction) {
  const std::string &name = instruction.name;
  if (name == "mbarrier")
    return decodeBarrier(instruction);
  if (name == "cp" && instruction.has("tensor") && instruction.has("mbarrier::complete_tx::bytes"))
    return eachLane(instruction, copyBox);
  if (name == "cp" && instruction.has("mbarrier") && !instruction.has("noinc"))
    return eachLane(instruction, trackCopies);
  if (name == "cp" && (instruction.has("ca") || instruction.has("cg")))
    return eachLane(instruction, copy);
  if (name == "cp" && instruction.has("wait_all"))
    return eachLane(instruction, awaitCopies);
  if (name == "bar" && instruction.has("warp"))
    return [](Warp &warp) { return warp.synchronize(), true; };
  if (name == "bar" && instruction.has("sync") && instruction.operands.size() == 1)
    return meetBlock;
  if (name == "fence" && instruction.has("proxy"))
    return fenceProxy;
  if (name == "griddepcontrol" && instruction.has("wait"))
    return [](Warp &warp) { return warp.block->launch->memory.awaitEarlierLaunches(), true; };
  if (name == "setmaxnreg" || name == "griddepcontrol")
    return [](Warp &) { return true; };
  if (name == "elect")
    return [rows = instruction.operands[0].rows](Warp &warp) {
      warp.rows[rows[0]].fill(0);
      return warp.set(rows[1], [](int lane) { return lane == 0; });
    };
  return {};
}

} // namespace simulator
