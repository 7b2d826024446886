// Loads, stores and shuffles.
#include "tests/simulator/Block.h"

#include <cstring>

namespace simulator {
namespace {

enum class Space { Parameter, Global, Shared, Local };

uint8_t *within(std::span<uint8_t> memory, uint64_t address, size_t size) {
  if (address > memory.size() || size > memory.size() - address)
    throw Fault("overrun: byte " + std::to_string(address) + " of " +
                std::to_string(memory.size()));
  return &memory[address];
}

uint8_t *localOf(Warp &warp, int lane, uint64_t address, size_t size) {
  size_t bytes = warp.local.size() / kLanes;
  return within(std::span(warp.local).subspan(lane * bytes, bytes), address, size);
}

const uint8_t *read(Warp &warp, int lane, Space space, uint64_t address, size_t size) {
  const Launch &launch = *warp.block->launch;
  switch (space) {
  case Space::Parameter:
    return within(const_cast<Launch &>(launch).parameters, address, size);
  case Space::Global:
    return launch.memory.read(address, size);
  case Space::Shared:
    return warp.block->shared.read(address, size, warp.access(lane), warp.known);
  case Space::Local:
    break;
  }
  return localOf(warp, lane, address, size);
}

void write(Warp &warp, int lane, Space space, uint64_t address, std::span<const uint8_t> data) {
  if (space == Space::Global) {

    warp.block->launch->memory.write(address, data);
  } else if (space == Space::Shared) {
    warp.block->shared.write(address, data, warp.access(lane), warp.known);
  } else {
    std::ranges::copy(data, localOf(warp, lane, address, data.size()));
  }
}

Action loadOrStore(const Instruction &instruction) {
  if (!instruction.has("param") && !instruction.has("global") && !instruction.has("shared") &&
      !instruction.has("local"))
    return {};
  Space space = instruction.has("param")    ? Space::Parameter
                : instruction.has("global") ? Space::Global
                : instruction.has("shared") ? Space::Shared
                                            : Space::Local;
  bool isLoad = instruction.name == "ld", isSigned = instruction.types()[0][0] == 's';
  size_t width = bitsOf(instruction.types()[0]) / 8;
  return [=, place = instruction.operands[isLoad],
          rows = instruction.operands[!isLoad].rows](Warp &warp) {
    size_t size = width * rows.size(), spare = 64 - 8 * width;
    warp.forEachLane([&](int lane) {
      uint64_t address = warp.rows[place.rows[0]][lane] + place.offset;
      address = space == Space::Global ? address : static_cast<uint32_t>(address);
      if (address % size != 0)
        throw Fault("misaligned: an access of " + std::to_string(size) + " bytes");
      if (!isLoad) {
        std::array<uint8_t, 40> data;
        for (size_t i = 0; i < rows.size(); ++i)
          std::memcpy(&data[i * width], &warp.rows[rows[i]][lane], sizeof(uint64_t));
        return write(warp, lane, space, address, std::span(data).first(size));
      }
      const uint8_t *data = read(warp, lane, space, address, size);
      for (size_t i = 0; i < rows.size(); ++i) {
        uint64_t value = 0;
        width == 4 ? std::memcpy(&value, data + 4 * i, 4)
                   : std::memcpy(&value, data + i * width, width);
        warp.rows[rows[i]][lane] = isSigned ? static_cast<int64_t>(value << spare) >> spare : value;
      }
    });
    return true;
  };
}

/// red.global.add.f32. Blocks that share an element would race, as with a load and a store.
Action addToMemory(const Instruction &instruction) {
  return [place = instruction.operands[0], rows = instruction.operands[1].rows](Warp &warp) {
    DeviceMemory &memory = warp.block->launch->memory;
    warp.forEachLane([&](int lane) {
      uint64_t address = warp.rows[place.rows[0]][lane] + place.offset;
      if (address % (sizeof(float) * rows.size()) != 0)
        throw Fault("misaligned: an addition to device memory");
      for (int row : rows) {
        float sum = 0;
        std::memcpy(&sum, memory.read(address, sizeof sum), sizeof sum);
        sum += std::bit_cast<float>(static_cast<uint32_t>(warp.rows[row][lane]));
        memory.write(address, std::bit_cast<std::array<uint8_t, sizeof sum>>(sum));
        address += sizeof sum;
      }
    });
    return true;
  };
}

Action shuffle(const Instruction &instruction) {
  return [mode = instruction.modifiers.at(1)[0], operands = instruction.operands](Warp &warp) {
    const Row values = warp.rows[operands[1].rows[0]], b = warp.rows[operands[2].rows[0]],
              c = warp.rows[operands[3].rows[0]];
    warp.forEachLane([&](int lane) {
      int distance = static_cast<int>(b[lane] & 31), segment = static_cast<int>(c[lane] >> 8 & 31);
      int first = lane & segment, last = first | static_cast<int>(c[lane] & 31 & ~segment);
      int source = mode == 'u'   ? lane - distance
                   : mode == 'd' ? lane + distance
                   : mode == 'b' ? lane ^ distance
                                 : first | (distance & ~segment);
      bool isInside = mode == 'u' ? source >= last : source <= last;
      if (isInside && (warp.active >> source & 1) == 0)
        throw Fault("unwritten: a shuffle reads a lane that has ended");
      warp.rows[operands[0].rows[0]][lane] = values[isInside ? source : lane];
      if (operands[0].rows.size() > 1)
        warp.rows[operands[0].rows[1]][lane] = isInside;
    });
    return true;
  };
}

} // namespace

Action decodeAccess(const Instruction &instruction) {
  const std::string &name = instruction.name;
  if (name == "ld" || name == "st")
    return loadOrStore(instruction);
  if (name == "red" && instruction.has("global") && instruction.has("add") &&
      instruction.has("f32"))
    return addToMemory(instruction);
  if (name == "shfl")
    return shuffle(instruction);
  if (name == "vote" && instruction.has("any"))
    return [to = instruction.row(0), from = instruction.row(1)](Warp &warp) {
      bool isAny = false;
      warp.forEachLane([&](int lane) { isAny |= (warp.rows[from][lane] & 1) != 0; });
      return warp.set(to, [&](int) { return isAny; });
    };
  if (name == "prefetch")
    return [](Warp &) { return true; };
  // No access takes a generic address, so each space may keep its own numbers.
  if (name == "cvta")
    return [to = instruction.row(0), from = instruction.row(1)](Warp &warp) {
      return warp.set(to, [&](int lane) { return warp.rows[from][lane]; });
    };
  return {};
}

} // namespace simulator
