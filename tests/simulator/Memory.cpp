#include "tests/simulator/Memory.h"

#include "tests/simulator/Numbers.h"

#include <bit>
#include <cstring>

namespace simulator {
namespace {

/// Since the last allocation. Until then, bits that look like poison are the host's own.
bool hasReadUnwritten = false;

bool happensBefore(const Access &early, const Access &late, const Knowledge &known) {
  return early.time < known.ordinary[early.agent] ||
         (early.agent == late.agent && early.lane == late.lane && early.lane != kManyLanes);
}

/// A barrier alone does not order an ordinary access before one by TMA or wgmma.
void requireProxyFence(const Access &early, const Access &late, const Knowledge &known,
                       const char *kind) {
  if (early.line != 0 && late.isAsyncProxy && !early.isAsyncProxy &&
      early.time >= known.proxied[early.agent])
    throw Fault(std::string("race: no fence.proxy.async follows the ") + kind + " at line " +
                std::to_string(early.line));
}

Fault race(const char *kind, uint64_t address, const Access &other) {
  std::string who = other.agent < kMostWarps ? "warp " + std::to_string(other.agent) : "a copy";
  return Fault("race: shared byte " + std::to_string(address - kSharedStart) + " is " + kind +
               " by " + who + " at line " + std::to_string(other.line) +
               ", and nothing orders the two");
}

} // namespace

void SharedMemory::reset(size_t size, size_t warpCount) {
  bytes.resize(size);
  for (size_t i = 0; i < size; ++i)
    bytes[i] = static_cast<uint8_t>(kPoison >> i % 2 * 8);

  cells.assign((size + 1) / 2, {});
  reads.resize(std::max(reads.size(), cells.size() * warpCount));
}

void SharedMemory::checkBounds(uint64_t address, size_t size) const {
  if (address < kSharedStart || address - kSharedStart + size > bytes.size())
    throw Fault("overrun: shared byte " + std::to_string(int64_t(address - kSharedStart)) +
                ", of " + std::to_string(bytes.size()));
}

const uint8_t *SharedMemory::read(uint64_t address, size_t size, Access access,
                                  const Knowledge &known) {
  checkBounds(address, size);
  size_t first = address - kSharedStart;
  for (size_t index = first / 2; index < (first + size + 1) / 2; ++index) {
    Cell &cell = cells[index];
    bool isWritten = cell.write.line != 0;
    hasReadUnwritten |= !isWritten;

    if (isWritten && !happensBefore(cell.write, access, known))
      throw race("written", address, cell.write);
    requireProxyFence(cell.write, access, known, "write");
    Access &last = reads[access.agent * cells.size() + index];
    bool isShared = (cell.readers >> access.agent & 1) != 0 && last.time == access.time &&
                    last.lane != access.lane;
    last = access;
    last.lane = isShared ? kManyLanes : access.lane;
    cell.readers |= 1U << access.agent;
  }
  return &bytes[first];
}

void SharedMemory::write(uint64_t address, std::span<const uint8_t> data, Access access,
                         const Knowledge &known) {
  checkBounds(address, data.size());
  size_t first = address - kSharedStart;
  // Threads that hold copies of a value may all store it.
  bool isRepeated = std::memcmp(&bytes[first], data.data(), data.size()) == 0;
  for (size_t index = first / 2; index < (first + data.size() + 1) / 2; ++index) {
    Cell &cell = cells[index];
    if (cell.holders != 0)
      throw Fault("race: shared byte " + std::to_string(2 * index) +
                  " is written while wgmma or a TMA store may still read it");
    if (cell.write.line != 0 && !happensBefore(cell.write, access, known) &&
        !(isRepeated && cell.write.line == access.line))
      throw race("also written", address, cell.write);
    requireProxyFence(cell.write, access, known, "write");
    for (uint32_t readers = cell.readers; readers != 0; readers &= readers - 1) {
      const Access &read = reads[std::countr_zero(readers) * cells.size() + index];
      if (!happensBefore(read, access, known))
        throw race("read", address, read);
      requireProxyFence(read, access, known, "read");
    }
    cell = {access};
  }
  std::ranges::copy(data, &bytes[first]);
}

void SharedMemory::land(uint64_t address, size_t size, int agent, uint32_t time, int lane) {
  for (Cell &cell : std::span(cells).subspan((address - kSharedStart) / 2, size / 2)) {
    cell.write.agent = agent;
    cell.write.time = time;
    cell.write.lane = lane;
  }
}

void SharedMemory::hold(uint64_t address, size_t size) {
  for (Cell &cell : std::span(cells).subspan((address - kSharedStart) / 2, size / 2))
    ++cell.holders;
}

void SharedMemory::release(uint64_t address, size_t size) {
  for (Cell &cell : std::span(cells).subspan((address - kSharedStart) / 2, size / 2))
    --cell.holders;
}

uint64_t DeviceMemory::allocate(size_t size, int device, bool isMapped) {
  constexpr uint64_t kGap = 1 << 20;
  hasReadUnwritten = false;
  Allocation made{next,
                  size,
                  device,
                  {static_cast<uint8_t *>(std::calloc(size + 1, 1)), std::free},
                  {static_cast<Cell *>(std::calloc(size / 2 + 1, sizeof(Cell))), std::free}};
  if (!made.bytes || !made.cells)
    throw std::bad_alloc();
  made.isMapped = isMapped;
  next += (size / kGap + 2) * kGap;
  return allocations.emplace(made.start, std::move(made)).first->first;
}

void DeviceMemory::release(uint64_t address) {
  recent = nullptr;
  if (allocations.erase(address) == 0)
    throw Fault("this address was not allocated");
}

bool DeviceMemory::contains(uint64_t address) const { return address >> 56 == 1; }

DeviceMemory::Allocation &DeviceMemory::find(uint64_t address, size_t size) {
  if (recent == nullptr || address - recent->start >= recent->size) {
    auto after = allocations.upper_bound(address);
    if (after == allocations.begin())
      throw Fault("overrun: the address lies before every allocation");
    recent = &std::prev(after)->second;
  }
  if (uint64_t offset = address - recent->start;
      offset > recent->size || size > recent->size - offset)
    throw Fault("overrun: byte " + std::to_string(offset) + " of an allocation of " +
                std::to_string(recent->size));
  return *recent;
}

DeviceMemory::Allocation &DeviceMemory::findOnDevice(uint64_t address, size_t size) {
  Allocation &found = find(address, size);
  if (found.device != currentDevice)
    throw Fault("overrun: the memory belongs to another device");
  return found;
}

uint8_t *DeviceMemory::expose(uint64_t address, size_t size, bool isWrite) {
  Allocation &found = find(address, size);
  size_t first = address - found.start;
  found.isOfHost |= isWrite;
  if (isWrite)
    std::fill_n(found.cells.get() + first / 2, (size + 1) / 2, Cell{kHost, 0});
  return found.bytes.get() + first;
}

void DeviceMemory::startLaunch(int device, bool startsEarly) {
  currentDevice = device, firstOwn = block + 1, isOrdered = !startsEarly;
  firstRunning = startsEarly ? firstRunning : firstOwn;
}

const uint8_t *DeviceMemory::read(uint64_t address, size_t size) {
  Allocation &found = findOnDevice(address, size);
  size_t first = address - found.start;
  for (Cell &cell : std::span(found.cells.get() + first / 2, (size + 1) / 2)) {
    hasReadUnwritten |= cell.writer == 0;
    if (cell.writer == 0)
      std::memcpy(found.bytes.get() + 2 * (&cell - found.cells.get()), &kPoison, 2);
    if (cell.writer >= firstBlock && cell.writer != block)
      throw Fault("race: another block writes the device memory that this one reads");
    // The launch's first reader is kept, since the last one may be the block that writes.
    cell.reader = cell.reader >= firstBlock ? cell.reader : block;
  }
  return found.bytes.get() + first;
}

void DeviceMemory::write(uint64_t address, std::span<const uint8_t> data) {
  Allocation &found = findOnDevice(address, data.size());
  size_t first = address - found.start;
  if (found.isMapped) {
    std::ranges::copy(data, found.bytes.get() + first);
    return;
  }
  // The low half of a word may be the fraction of an f32.
  for (size_t end = data.size(); hasReadUnwritten && found.isOfHost && end >= 2;
       end -= std::min<size_t>(end, 4))
    if (isPoison(data[end - 1] << 8 | data[end - 2]))
      throw Fault("unwritten: this value comes from memory that was read before it was written");
  bool isRepeated = std::memcmp(found.bytes.get() + first, data.data(), data.size()) == 0;
  for (Cell &cell : std::span(found.cells.get() + first / 2, (data.size() + 1) / 2)) {
    if (cell.reader >= firstBlock && cell.reader != block)
      throw Fault("race: another block reads the device memory that this one writes");
    if (cell.writer >= firstBlock && cell.writer != block && !isRepeated)
      throw Fault("race: two blocks write different values to device memory");
    cell.writer = block;
  }
  std::ranges::copy(data, found.bytes.get() + first);
}

} // namespace simulator
