// Matrix instructions. The tables are those of the PTX ISA manual, in which a lane is thread
// `lane % 4` of group `lane / 4`. Sums are rounded as f32 does, where a tensor core truncates.
#include "tests/simulator/Block.h"
#include "tests/simulator/Numbers.h"

#include <cstring>

namespace simulator {
namespace {

constexpr int kRows = 16, kDepth = 16, kMostColumns = 256;

using Left = std::array<std::array<float, kDepth>, kRows>;
/// By depth, then by column.
using Right = std::array<std::array<float, kMostColumns>, kDepth>;

enum class Element { Half, Brain, Tf32 };

Element elementOf(const std::string &type) {
  if (type == "tf32")
    return Element::Tf32;
  return type == "bf16" ? Element::Brain : Element::Half;
}

/// Value `part` of a register. A tensor core ignores the low 13 bits of tf32.
float unpack(uint64_t word, int part, Element element) {
  return element == Element::Tf32 ? fromBits<float>(word & 0xffffe000)
                                  : widen(word >> (16 * part), element == Element::Brain);
}

/// Register i has the rows 8 further down if i is odd, and the second half of the columns if i > 1.
Left leftOperand(const Warp &warp, const std::vector<int> &rows, Element element) {
  int parts = element == Element::Tf32 ? 1 : 2;
  Left left{};
  for (int i = 0; i < 4; ++i)
    for (int lane = 0; lane < kLanes; ++lane)
      for (int part = 0; part < parts; ++part)
        left[lane / 4 + i % 2 * 8][(lane % 4 + i / 2 * 4) * parts + part] =
            unpack(warp.rows[rows.at(i)][lane], part, element);
  return left;
}

/// Each four registers are eight more columns: two of the group's row, then two of the row 8 below.
void accumulate(Warp &warp, const Left &left, const Right &right, const std::vector<int> &results,
                const std::vector<int> &addends) {
  size_t columns = 2 * results.size();
  for (size_t row = 0; row < kRows; ++row) {
    std::array<float, kMostColumns> sums;
    std::fill_n(sums.begin(), columns, 0);
    for (int k = 0; k < kDepth; ++k)
      for (size_t column = 0; column < columns; ++column)
        sums[column] += left[row][k] * right[k][column];
    for (size_t column = 0; column < columns; ++column) {
      size_t i = column / 8 * 4 + row / 8 * 2 + column % 2, lane = row % 8 * 4 + column % 8 / 2;
      float addend = addends.empty() ? 0 : fromBits<float>(warp.rows[addends[i]][lane]);
      warp.rows[results[i]][lane] = toBits(addend + sums[column]);
    }
  }
}

Action warpProduct(const Instruction &instruction) {
  Element element = elementOf(instruction.types().at(1));
  if (!instruction.has(element == Element::Tf32 ? "m16n8k8" : "m16n8k16") ||
      instruction.types()[0] != "f32")
    return {};
  return [element, operands = instruction.operands](Warp &warp) {
    int parts = element == Element::Tf32 ? 1 : 2;
    static Right right;
    for (auto &row : right)
      std::fill_n(row.begin(), 8, 0);
    for (int i = 0; i < 2; ++i)
      for (int lane = 0; lane < kLanes; ++lane)
        for (int part = 0; part < parts; ++part)
          right[(lane % 4 + i * 4) * parts + part][lane / 4] =
              unpack(warp.rows[operands[2].rows[i]][lane], part, element);
    accumulate(warp, leftOperand(warp, operands[1].rows, element), right, operands[0].rows,
               operands[3].rows);
    return true;
  };
}

/// A matrix in shared memory is made of pieces of eight elements, along the depth unless it is
/// transposed. This is the address of the piece that starts at (k, column).
uint64_t pieceAddress(uint64_t descriptor, bool isTransposed, unsigned k, unsigned column) {
  auto field = [&](int first) { return (descriptor >> first & 0x3fff) << 4; };
  uint64_t start = field(0), leading = field(16), stride = field(32);
  unsigned swizzle = std::array{0, 128, 64, 32}[descriptor >> 62];
  if (swizzle == 0)
    return start + (isTransposed ? k : column) % 8 * 16 + column / 8 * stride + k / 8 * leading;
  unsigned width = swizzle / 2;
  return swizzled(start + (isTransposed ? column % width * 2 + column / width * leading +
                                              k % 8 * swizzle + k / 8 * stride
                                        : k * 2 + column % 8 * swizzle + column / 8 * stride),
                  swizzle);
}

/// Calls `take(k, column, value)` for each element of a matrix in shared memory, in `count` columns
/// from `first` on. For a left operand, those are its rows.
template <class Take>
void readOperand(Warp &warp, const Operand &descriptor, bool isTransposed, Element element,
                 unsigned first, unsigned count, Take take) {
  const Row &descriptors = warp.rows[descriptor.rows[0]];
  if (std::ranges::count(descriptors, descriptors[0]) != kLanes)
    throw Fault("the lanes have different descriptors");
  for (unsigned k = 0; k < kDepth; k += isTransposed ? 1 : 8) {
    for (unsigned column = 0; column < count; column += isTransposed ? 8 : 1) {
      uint64_t address = pieceAddress(descriptors[0], isTransposed, k, first + column);
      std::array<uint16_t, 8> piece;
      std::memcpy(piece.data(), warp.products.start(warp, kManyLanes, address), kPieceBytes);
      for (unsigned i = 0; i < piece.size(); ++i) {
        if (isTransposed)
          take(k, column + i, unpack(piece[i], 0, element));
        else
          take(k + i, column, unpack(piece[i], 0, element));
      }
    }
  }
}

void requireFence(const Warp &warp, const Operand &operand) {
  for (int row : operand.rows)
    if (warp.stamps[row] == warp.fences)
      throw Fault("race: no wgmma.fence follows the write of this operand");
}

/// Warp w of the four has rows 16 w and on, so each can work alone. The operands are the sums,
/// left, right, whether to add, two signs, and whether each operand in shared memory is transposed.
Action warpgroupProduct(const Instruction &instruction) {
  const std::vector<Operand> &operands = instruction.operands;
  Element element = elementOf(instruction.types().at(1));
  bool isLeftShared = operands.at(1).rows.size() == 1;
  if (element == Element::Tf32 || operands.size() != (isLeftShared ? 8 : 7) ||
      operands[4].offset != 1 || operands[5].offset != 1 ||
      !instruction.has("m64n" + std::to_string(2 * operands[0].rows.size()) + "k16"))
    return {};
  return [element, operands, isLeftShared](Warp &warp) {
    const std::vector<int> &sums = operands[0].rows;
    bool adds = (warp.rows[operands[3].rows[0]][0] & 1) != 0;
    if (adds)
      requireFence(warp, operands[0]);
    Left left{};
    if (isLeftShared) {
      readOperand(warp, operands[1], operands[6].offset != 0, element, warp.number % 4 * kRows,
                  kRows, [&](unsigned k, unsigned row, float x) { left[row][k] = x; });
    } else {
      requireFence(warp, operands[1]);
      left = leftOperand(warp, operands[1].rows, element);
    }
    static Right right;
    readOperand(warp, operands[2], operands.back().offset != 0, element, 0, 2 * sums.size(),
                [&](unsigned k, unsigned column, float x) { right[k][column] = x; });
    accumulate(warp, left, right, sums, adds ? sums : std::vector<int>());
    for (int row : sums)
      warp.stamps[row] = Warp::kProduct + warp.products.committed;
    return true;
  };
}

/// Lane l points at row l % 8 of matrix l / 8. A lane holds two neighbours in the row of its group,
/// or with .trans in the column.
Action moveMatrices(const Instruction &instruction) {
  bool isLoad = instruction.name == "ldmatrix", isTransposed = instruction.has("trans");
  if (!instruction.has("m8n8") || !instruction.has("shared"))
    return {};
  return [=, place = instruction.operands[isLoad],
          rows = instruction.operands[!isLoad].rows](Warp &warp) {
    const Row addresses = warp.rows[place.rows[0]];
    for (size_t line = 0; line < 8 * rows.size(); ++line) {
      auto address = static_cast<uint32_t>(addresses[line] + place.offset);
      if (address % 16 != 0)
        throw Fault("misaligned: a row of a matrix");
      SharedMemory &shared = warp.block->shared;
      std::array<uint8_t, 16> data;
      if (isLoad)
        std::copy_n(shared.read(address, 16, warp.access(kManyLanes), warp.known), 16,
                    data.begin());
      for (size_t i = 0; i < 8; ++i) {
        size_t row = isTransposed ? i : line % 8, column = isTransposed ? line % 8 : i;
        uint8_t *half =
            reinterpret_cast<uint8_t *>(&warp.rows[rows[line / 8]][row * 4 + column / 2]) +
            column % 2 * 2;
        if (isLoad)
          std::memcpy(half, &data[2 * i], 2);
        else
          std::memcpy(&data[2 * i], half, 2);
      }
      if (!isLoad)
        shared.write(address, data, warp.access(kManyLanes), warp.known);
    }
    return true;
  };
}

} // namespace

Action decodeMatrix(const Instruction &instruction) {
  if (instruction.name == "mma")
    return warpProduct(instruction);
  if (instruction.name == "ldmatrix" || instruction.name == "stmatrix")
    return moveMatrices(instruction);
  if (instruction.name != "wgmma")
    return {};
  if (instruction.has("fence"))
    return [](Warp &warp) { return ++warp.fences != 0; };
  if (instruction.has("commit_group"))
    return [](Warp &warp) { return ++warp.products.committed != 0; };
  if (instruction.has("wait_group"))
    return [unfinished = instruction.operands.at(0).offset](Warp &warp) {
      warp.products.wait(warp, kManyLanes, unfinished);
      return true;
    };
  return warpgroupProduct(instruction);
}

} // namespace simulator
