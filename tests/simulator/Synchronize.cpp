// Barriers, fences and asynchronous copies.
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

Block &blockAt(const Warp &warp, uint32_t address) {
  if (address < kInOtherBlock)
    return *warp.block;
  if (warp.block->other == nullptr || warp.block->other->hasEnded())
    throw Fault("race: the other block of the cluster has ended, or there is none");
  return *warp.block->other;
}

Barrier &barrierAt(Warp &warp, const Operand &operand, int lane) {
  Block &block = blockAt(warp, sharedAddress(warp, operand, lane));
  uint32_t address = sharedAddress(warp, operand, lane) % kInOtherBlock;
  auto found = block.barriers.find(address);
  if (found == block.barriers.end())
    throw Fault("unwritten: the mbarrier has not been initialized");
  block.shared.read(address, 8, warp.access(lane), warp.known);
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
  for (auto [memory, source] : std::exchange(barrier.sources, {}))
    memory->release(source.address, source.size);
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
  size_t number = warp.block->barriers.size() * warp.block->launch->kernel.blocksInCluster;
  int agent = kMostWarps + static_cast<int>(number + warp.block->rank);
  if (address % 8 != 0 || agent >= kInFlight)
    throw Fault("the mbarrier is misaligned, or there are too many");
  warp.block->shared.write(address, std::array<uint8_t, 8>{}, warp.access(lane), warp.known);
  warp.block->barriers[address] = {agent, count, count};
}

/// A lane publishes what its warp did before their last bar.warp.sync.
void arrive(Warp &warp, const Operands &operands, int lane) {
  Barrier &barrier = barrierAt(warp, operands[1], lane);
  barrier.arriving.join(warp.known);
  barrier.pending -= operands.size() > 2 ? static_cast<int>(word(warp, operands[2], lane)) : 1;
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
    warp.block->shared.land(span.address, span.size, warp.agent, warp.access(lane).time, lane);
}

/// Sixteen bytes of a box: where they are in shared memory, and in the tensor. Of those bytes, the
/// first `present` are inside the tensor.
struct Piece {
  uint64_t shared = 0, device = 0;
  size_t present = 0;
};

/// The box is packed densely, innermost axis first, and then swizzled.
std::vector<Piece> piecesOfBox(const Warp &warp, const Operand &tensor, const Operand &buffer,
                               int lane) {
  const Launch &launch = *warp.block->launch;
  TensorMap map;
  uint64_t mapOffset = warp.rows[tensor.rows[0]][lane];
  if (mapOffset % 64 != 0 || mapOffset + sizeof map > launch.parameters.size())
    throw Fault("the tensor map is no aligned parameter");
  std::memcpy(&map, &launch.parameters[mapOffset], sizeof map);
  uint32_t start = sharedAddress(warp, buffer, lane);
  if (map.rank != tensor.rows.size() - 1 || start % 128 != 0)
    throw Fault("the tensor map has another rank, or the buffer is misaligned");
  auto origin = [&](size_t axis) -> int64_t {
    return static_cast<int32_t>(warp.rows[tensor.rows[axis + 1]][lane]);
  };
  size_t elementBytes = map.strides[0], elements = 1;
  if (origin(0) * elementBytes % kPieceBytes != 0)
    throw Fault("misaligned: the box's first column");
  for (int axis = 0; axis < map.rank; ++axis)
    elements *= map.box[axis];

  std::vector<Piece> pieces;
  for (size_t first = 0; first < elements; first += kPieceBytes / elementBytes) {
    Piece piece{swizzled(start + first * elementBytes, map.swizzleBytes), map.address, kPieceBytes};
    for (size_t axis = 0, rest = first; axis < map.rank; rest /= map.box[axis++]) {
      // A negative coordinate becomes one that is far past the end.
      uint64_t at = origin(axis) + rest % map.box[axis];
      piece.device += at * map.strides[axis];
      if (at >= map.sizes[axis])
        piece.present = 0;
      else if (axis == 0)
        piece.present = std::min(piece.present, (map.sizes[0] - at) * elementBytes);
    }
    pieces.push_back(piece);
  }
  return pieces;
}

/// What lies outside the tensor is zero.
void loadBox(Warp &warp, const Operands &operands, int lane) {
  std::vector<Piece> pieces = piecesOfBox(warp, operands[1], operands[0], lane);
  Barrier &barrier = barrierAt(warp, operands[2], lane);
  for (const Piece &piece : pieces) {
    std::array<uint8_t, kPieceBytes> data{};
    if (piece.present > 0)
      std::copy_n(warp.block->launch->memory.read(piece.device, piece.present), piece.present,
                  data.begin());
    warp.block->shared.write(piece.shared, data, warp.access(lane, true), warp.known);
    warp.block->shared.land(piece.shared, kPieceBytes, barrier.agent, barrier.phase);
  }
  barrier.pendingBytes -= static_cast<int64_t>(pieces.size() * kPieceBytes);
  finishPhase(barrier);
}

/// Pieces outside the tensor are not written. An H100 does write the whole of one that starts
/// inside.
void storeBox(Warp &warp, const Operands &operands, int lane) {
  for (const Piece &piece : piecesOfBox(warp, operands[0], operands[1], lane)) {
    const uint8_t *data = warp.stores[lane].start(warp, lane, piece.shared);
    if (piece.present > 0)
      warp.block->launch->memory.write(piece.device, {data, kPieceBytes});
  }
}

/// The source may be read until the phase ends on which the copy completes.
void copyToOtherBlock(Warp &warp, const Operands &operands, int lane) {
  uint32_t to = sharedAddress(warp, operands[0], lane),
           from = sharedAddress(warp, operands[1], lane);
  uint32_t size = word(warp, operands[2], lane);
  if ((to | from | size) % kPieceBytes != 0 || to < kInOtherBlock)
    throw Fault("misaligned: a copy to the other block of " + std::to_string(size) + " bytes");
  Barrier &barrier = barrierAt(warp, operands[3], lane);
  SharedMemory &source = warp.block->shared, &destination = blockAt(warp, to).shared;
  Access access = warp.access(lane, /*isAsyncProxy=*/true);
  destination.write(to - kInOtherBlock, {source.read(from, size, access, warp.known), size}, access,
                    warp.known);
  destination.land(to - kInOtherBlock, size, barrier.agent, barrier.phase);
  source.hold(from, size);
  barrier.sources.emplace_back(&source, Span{from, size});
  barrier.pendingBytes -= size;
  finishPhase(barrier);
}

/// barrier.cluster.arrive and barrier.cluster.wait
Action meetCluster(const Instruction &instruction) {
  if (instruction.has("arrive"))
    return [](Warp &warp) {
      warp.synchronize();
      warp.atClusterBarrier = warp.known;
      return true;
    };
  return [](Warp &warp) {
    for (Block *block : {warp.block, warp.block->other}) {
      for (Warp &other : block->warps) {
        if (!other.atClusterBarrier)
          return false;
        warp.known.join(*other.atClusterBarrier);
      }
    }
    return true;
  };
}

Action decodeBulkCopy(const Instruction &instruction) {
  if (!instruction.has("tensor") && instruction.has("mbarrier::complete_tx::bytes"))
    return eachLane(instruction, copyToOtherBlock);
  if (instruction.has("tensor") && instruction.has("mbarrier::complete_tx::bytes"))
    return eachLane(instruction, loadBox);
  if (instruction.has("tensor") && instruction.has("bulk_group") &&
      instruction.operands.size() == 2)
    return eachLane(instruction, storeBox);
  if (instruction.has("commit_group"))
    return eachLane(instruction,
                    [](Warp &warp, const Operands &, int lane) { ++warp.stores[lane].committed; });
  if (instruction.has("wait_group"))
    return eachLane(instruction, [](Warp &warp, const Operands &operands, int lane) {
      warp.stores[lane].wait(warp, lane, word(warp, operands[0], lane));
    });
  return {};
}

/// bar.sync, with an id and perhaps a number of threads.
Action meet(const Instruction &instruction) {
  return [operands = instruction.operands](Warp &warp) {
    if (!warp.barrier && !warp.isReleased) {
      int lane = std::countr_zero(warp.active);
      uint32_t id = word(warp, operands[0], lane);
      warp.barrierThreads = operands.size() > 1 ? word(warp, operands[1], lane) : 0;
      if (id > 15 || warp.barrierThreads % kLanes != 0)
        throw Fault("a barrier has an id from 0 to 15, and waits for whole warps");
      warp.synchronize();
      warp.barrier = id;
      releaseBarrier(*warp.block, id);
    }
    return std::exchange(warp.isReleased, false);
  };
}

bool fenceProxy(Warp &warp) {
  warp.known.proxied = warp.known.ordinary;
  ++warp.known.proxied[warp.agent];
  return true;
}

Action decodeBarrier(const Instruction &instruction) {
  if (instruction.has("init"))
    return eachLane(instruction, initialize);
  if (instruction.has("parity"))
    return await(instruction);
  if (instruction.has("arrive"))
    return instruction.has("expect_tx") ? Action() : eachLane(instruction, arrive);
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
  if (name == "cp" && instruction.has("bulk"))
    return decodeBulkCopy(instruction);
  if (name == "cp" && instruction.has("mbarrier") && !instruction.has("noinc"))
    return eachLane(instruction, trackCopies);
  if (name == "cp" && (instruction.has("ca") || instruction.has("cg")))
    return eachLane(instruction, copy);
  if (name == "cp" && instruction.has("wait_all"))
    return eachLane(instruction, awaitCopies);
  if (name == "bar" && instruction.has("warp"))
    return [](Warp &warp) {
      warp.synchronize();
      return true;
    };
  if (name == "bar" && instruction.has("sync"))
    return meet(instruction);
  if (name == "barrier" && instruction.has("cluster"))
    return meetCluster(instruction);
  if (name == "mapa")
    return [to = instruction.row(0), from = instruction.row(1),
            rank = instruction.row(2)](Warp &warp) {
      return warp.set(to, [&](int lane) {
        bool isOwn = static_cast<uint32_t>(warp.rows[rank][lane]) == warp.block->rank;
        return warp.rows[from][lane] + (isOwn ? 0 : kInOtherBlock);
      });
    };
  if (name == "fence" && instruction.has("proxy"))
    return fenceProxy;
  if (name == "griddepcontrol" && instruction.has("wait"))
    return [](Warp &warp) {
      warp.block->launch->memory.awaitEarlierLaunches();
      return true;
    };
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
