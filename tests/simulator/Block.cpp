#include "tests/simulator/Block.h"

namespace simulator {
namespace {

constexpr uint64_t kMostInstructions = uint64_t{1} << 32;

void setSpecials(Warp &warp, const Launch &launch, unsigned index) {
  warp.active = kAllLanes;
  for (const auto &[name, row] : launch.kernel.specials) {
    const std::map<std::string, uint64_t> values{{"%tid.x", warp.number * kLanes},
                                                 {"%laneid", 0},
                                                 {"%ctaid.x", index},
                                                 {"%cluster_ctarank", warp.block->rank},
                                                 {"%ntid.x", launch.threads},
                                                 {"%nctaid.x", launch.blocks}};
    if (!values.contains(name))
      throw Fault("the simulator does not know " + name);
    uint64_t first = values.at(name), step = name == "%tid.x" || name == "%laneid";
    warp.set(row, [&](int lane) { return first + step * lane; });
  }
}

void start(Block &block, unsigned index) {
  const Launch &launch = *block.launch;
  block.shared.reset(launch.sharedBytes, block.warps.size() * launch.kernel.blocksInCluster);
  block.progress = 0;
  block.barriers.clear();
  for (Warp &warp : block.warps) {
    unsigned lanes = launch.threads - warp.number * kLanes;
    warp.live = lanes >= kLanes ? kAllLanes : (1U << lanes) - 1;
    warp.paths = {{0, warp.live}};
    warp.known = {};
    warp.copies = {};
    warp.stores = {};
    warp.products = {};
    warp.barrier.reset();
    warp.atClusterBarrier.reset();
    warp.isReleased = false;
    warp.fences = 0;
    warp.stamps.assign(launch.kernel.rows, 0);
    setSpecials(warp, launch, index);
  }
}

/// A wgmma needs a fence after its registers were written, and a wait before they are used. The
/// assembler removes the moves between those, so a move only passes the stamp on.
void trackRegisters(Warp &warp, const Instruction &instruction) {
  if (instruction.isMove && instruction.operands[1].rows.size() == 1) {
    for (int row : instruction.operands[0].rows)
      warp.stamps[row] = warp.stamps[instruction.row(1)];
    return;
  }
  if (instruction.isWarpgroupProduct)
    return;
  if (!warp.products.pieces.empty())
    for (size_t i = instruction.hasResult; i < instruction.operands.size(); ++i)
      for (int row : instruction.operands[i].rows)
        if (warp.stamps[row] >= Warp::kProduct + warp.products.finished)
          throw Fault("race: a result of wgmma is used before its wait");
  if (instruction.hasResult)
    for (int row : instruction.operands[0].rows)
      warp.stamps[row] = warp.fences;
}

Mask guardedLanes(const Warp &warp, const Instruction &instruction, Mask lanes) {
  if (instruction.guard < 0)
    return lanes;
  Mask set = 0;
  for (int lane = 0; lane < kLanes; ++lane)
    set |= static_cast<Mask>(warp.rows[instruction.guard][lane] & 1) << lane;
  return lanes & (instruction.isGuardNegated ? ~set : set);
}

void addPath(Warp &warp, Warp::Path path) {
  if (path.lanes == 0)
    return;
  auto place = std::ranges::lower_bound(warp.paths, path.next, {}, &Warp::Path::next);
  if (place != warp.paths.end() && place->next == path.next)
    place->lanes |= path.lanes;
  else
    warp.paths.insert(place, path);
}

void endLanes(Warp &warp) {
  warp.forEachLane([&](int lane) {
    if (!warp.stores[lane].pieces.empty())
      throw Fault("race: warp " + std::to_string(warp.number) +
                  " ends while a TMA store may still read shared memory");
  });
  warp.live &= ~warp.active;
  releaseBarrier(*warp.block, 0);
}

/// Runs one path until it branches, meets another or has to wait. Returns whether it moved.
bool follow(Warp &warp, size_t index) {
  Block &block = *warp.block;
  Warp::Path path = warp.paths[index];
  warp.paths.erase(warp.paths.begin() + static_cast<ptrdiff_t>(index));
  int meeting = index < warp.paths.size() ? warp.paths[index].next : -1;
  uint64_t before = block.progress;
  for (; path.next != meeting; ++path.next, ++block.progress) {
    const Instruction &instruction = block.launch->kernel.instructions[path.next];
    warp.line = instruction.line;
    warp.active = guardedLanes(warp, instruction, path.lanes);
    if (warp.active == 0)
      continue;
    if (instruction.target >= 0 || instruction.isExit) {
      if (instruction.isExit)
        endLanes(warp);
      else
        addPath(warp, {instruction.target, warp.active});
      path = {path.next + 1, path.lanes & ~warp.active};
      ++block.progress;
      break;
    }
    try {
      if ((instruction.isCollective && warp.active != warp.live) || !instruction.action(warp))
        break;
      trackRegisters(warp, instruction);
    } catch (const Fault &fault) {
      throw Fault(std::string(fault.what()) + "\n  in warp " + std::to_string(warp.number) +
                  ", at line " + std::to_string(warp.line) + ": " + instruction.text);
    }
  }
  addPath(warp, path);
  return block.progress != before;
}

Fault deadlock(std::span<Warp *const> warps) {
  std::string text = "deadlock:";
  for (const Warp *warp : warps)
    for (Warp::Path path : warp->paths) {
      const Instruction &instruction = warp->block->launch->kernel.instructions[path.next];
      text += "\n  " + std::to_string(std::popcount(path.lanes)) + " lanes of warp " +
              std::to_string(warp->agent) + " wait at line " + std::to_string(instruction.line) +
              ": " + instruction.text;
    }
  return Fault(text);
}

/// Each warp gets as far ahead of the others as it can. Odd clusters start with the last one.
void finish(std::span<Block> cluster, bool isReversed) {
  std::vector<Warp *> warps;
  for (Block &block : cluster)
    for (Warp &warp : block.warps)
      warps.push_back(&warp);
  if (isReversed)
    std::ranges::reverse(warps);
  auto progress = [&] { return cluster.front().progress + cluster.back().progress; };
  while (!std::ranges::all_of(cluster, &Block::hasEnded)) {
    uint64_t before = progress();
    for (Warp *warp : warps) {
      for (size_t index = 0; index < warp->paths.size();) {
        index = follow(*warp, index) ? 0 : index + 1;
        if (warp->block->progress > kMostInstructions)
          throw Fault("deadlock: the loop at line " + std::to_string(warp->line) + " never ends");
      }
    }
    if (progress() == before)
      throw deadlock(warps);
  }
}

void makeWarps(Block &block) {
  const Launch &launch = *block.launch;
  block.warps.resize((launch.threads + kLanes - 1) / kLanes);
  for (Warp &warp : block.warps) {
    warp.block = &block;
    warp.number = static_cast<int>(&warp - block.warps.data());
    warp.agent = static_cast<int>(block.rank * block.warps.size()) + warp.number;
    warp.rows.resize(std::max<size_t>(warp.rows.size(), launch.kernel.rows));
    warp.local.assign(launch.kernel.localBytes * kLanes, 0xff);
    for (auto [value, row] : launch.kernel.constants)
      warp.rows[row].fill(value);
  }
}

} // namespace

const uint8_t *AsyncReads::start(Warp &warp, int lane, uint64_t address) {
  SharedMemory &shared = warp.block->shared;
  const uint8_t *data =
      shared.read(address, kPieceBytes, warp.access(lane, /*isAsyncProxy=*/true), warp.known);
  shared.hold(address, kPieceBytes);
  pieces.emplace_back(committed, address);
  return data;
}

/// Each read is recorded again, so that a later write has to be ordered after the wait.
void AsyncReads::wait(Warp &warp, int lane, uint32_t unfinished) {
  finished = std::max(finished + unfinished, committed) - unfinished;
  std::erase_if(pieces, [&](const std::pair<uint32_t, uint64_t> &piece) {
    auto [group, address] = piece;
    if (group >= finished)
      return false;
    warp.block->shared.release(address, kPieceBytes);
    warp.block->shared.read(address, kPieceBytes, warp.access(lane), warp.known);
    return true;
  });
}

void releaseBarrier(Block &block, uint32_t id) {
  std::vector<Warp *> waiting;
  size_t expected = 0;
  for (Warp &warp : block.warps) {
    if (warp.barrier == id)
      waiting.push_back(&warp);
    expected += warp.live != 0;
  }
  if (waiting.empty())
    return;
  uint32_t threads = waiting[0]->barrierThreads;
  if (std::ranges::any_of(waiting, [&](Warp *x) { return x->barrierThreads != threads; }))
    throw Fault("race: the warps at one barrier wait for different numbers of threads");
  if (waiting.size() < (threads == 0 ? expected : threads / kLanes))
    return;
  Knowledge joined;
  for (Warp *warp : waiting)
    joined.join(warp->known);
  for (Warp *warp : waiting) {
    warp->known = joined;
    warp->barrier.reset();
    warp->isReleased = true;
  }
}

void run(const Launch &launch) {
  // Their buffers are large, so launches share them.
  static std::array<Block, 2> blocks;
  unsigned size = launch.kernel.blocksInCluster;
  if (size > blocks.size() || launch.blocks % size != 0 ||
      size * launch.threads > kMostWarps * kLanes)
    throw Fault("the grid is whole clusters, of at most two blocks and 32 warps");
  std::span cluster(blocks.data(), size);
  for (unsigned rank = 0; rank < size; ++rank) {
    cluster[rank].launch = &launch;
    cluster[rank].rank = rank;
    cluster[rank].other = size > 1 ? &cluster[1 - rank] : nullptr;
    makeWarps(cluster[rank]);
  }
  for (unsigned number = launch.blocks / size; number-- > 0;) {
    unsigned index = number * size;
    try {
      launch.memory.startBlock();
      for (Block &block : cluster)
        start(block, index + block.rank);
      finish(cluster, number % 2 != 0);
    } catch (const Fault &fault) {
      throw Fault(std::string(fault.what()) + "\n  in block " + std::to_string(index) + " of " +
                  launch.kernel.name);
    }
  }
}

} // namespace simulator
