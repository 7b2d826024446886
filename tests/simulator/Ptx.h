// PTX, parsed. Every operand is a row of the register file, constants and special registers too.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace simulator {

inline constexpr int kLanes = 32;
using Row = std::array<uint64_t, kLanes>;
using Mask = uint32_t;
inline constexpr Mask kAllLanes = ~Mask{0};

/// Dynamic shared memory starts here, as it does behind what sm_80 and later chips reserve.
inline constexpr uint32_t kSharedStart = 1024;

/// What a kernel did wrong, or what the simulator cannot run.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Operand {
  /// Several for {a, b}, for d|p and for [map, {x, y}].
  std::vector<int> rows;
  /// What an address adds to its row, or a constant's value.
  int64_t offset = 0;
  bool isNegated = false;
};

struct Warp;
/// Returns false if the lanes have to wait, and try the instruction again.
using Action = std::function<bool(Warp &)>;

struct Instruction {
  [[nodiscard]] bool has(const std::string &modifier) const {
    return std::ranges::find(modifiers, modifier) != modifiers.end();
  }
  [[nodiscard]] int row(size_t operand) const { return operands.at(operand).rows.at(0); }
  /// Its modifiers that name types, such as "f32", in order.
  [[nodiscard]] std::vector<std::string> types() const;

  std::string text, name;
  std::vector<std::string> modifiers;
  std::vector<Operand> operands;
  int line = 0;
  /// The row of its predicate, or -1.
  int guard = -1;
  bool isGuardNegated = false;
  /// Where a branch goes, or -1.
  int target = -1;
  /// Every lane of the warp has to be at it.
  bool isCollective = false;
  bool isExit = false, isMove = false, isWarpgroupProduct = false;
  /// Whether its first operand is a result.
  bool hasResult = false;
  Action action;
};

struct Parameter {
  size_t offset = 0, bytes = 0;
};

struct Kernel {
  std::string name;
  std::vector<Parameter> parameters;
  std::vector<Instruction> instructions;
  int rows = 0;
  std::map<uint64_t, int> constants;
  std::map<std::string, int> specials;
  size_t localBytes = 0;
  unsigned blocksInCluster = 1;
  int mostThreads = 1024, mostSharedBytes = 48 * 1024;
};

struct Module {
  std::string target;
  /// 81 for PTX 8.1.
  int version = 0;
  std::map<std::string, Kernel> kernels;
};

Module parse(const std::string &text);

/// Each gives an empty action for the instructions of the others.
Action decodeScalar(const Instruction &instruction);
Action decodeAccess(const Instruction &instruction);
Action decodeMatrix(const Instruction &instruction);
Action decodeSynchronization(const Instruction &instruction);

/// Of a type such as "f32" or "bf16x2".
int bitsOf(const std::string &type);

} // namespace simulator
