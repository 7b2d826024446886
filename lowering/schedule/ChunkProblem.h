// A `chunk.loop` as a GPU sees it. Its states are matrices over two axes: the *key* axis, which
// reads of the state sum over, and the *row* axis, which warps divide among them. They are carried
// transposed, [row, key], as tensor-core accumulators. Every product of the scan has a tile with
// the row axis on the left, and a tile without it on the right.
#pragma once

#include "dialect/chunk/ChunkOps.h"
#include "dialect/plan/PlanOps.h"
#include "dialect/rec/Axes.h"
#include "lowering/schedule/Epilogue.h"
#include "lowering/support/Obstacle.h"
#include "lowering/target/Target.h"

#include <variant>

namespace recurc::schedule {

/// The shortest chunk is one block of a tensor core's instruction.
inline constexpr int kShortChunk = 16, kLongChunk = 32;

/// One product of the scan. It sums over `axis`: the key axis, T, or the T' of a matrix.
struct Product {
  mlir::Value left, right;
  rec::Axis axis = 0;
  /// Whether it sums over the rows of `right`, which are tokens, and not over its columns.
  bool isOverRows = axis == rec::kTime;
};

/// What a tile with features holds for the tokens past a sequence's end, from best to worst.
enum class Padding { Zero, Finite, Unknown };

struct ChunkProblem {
  /// For a function with a chunk loop and its precision. Finds the axes' roles, or says why a GPU
  /// cannot take the loop. The length of its chunks is left open.
  static std::variant<ChunkProblem, Obstacle> analyze(rec::FuncOp func);
  /// For a function that also has its chunking. A `direct` supply multiplies in f32, whatever the
  /// precision allows.
  static ChunkProblem of(rec::FuncOp func, plan::Supply supply);
  /// Says what is wrong if the function lacks its precision or its chunking, or if they do not suit
  /// its loop and the target. That happens only in a plan that has been edited.
  static std::optional<Obstacle> checkDecisions(rec::FuncOp func, const Target &target);

  /// Sets `epilogue`, and returns whether the loop has one that a kernel can take.
  bool findEpilogue();

  /// The op as a product of the scan, or empty if it is not one.
  std::optional<Product> productOf(mlir::Operation *op, rec::AxisAnalysis &axes) const;
  /// The results of the first two products that read one state with different operands, unless
  /// operands come in two parts.
  [[nodiscard]] std::optional<std::array<mlir::Value, 2>> findTwoReads() const;
  /// Whether the value is the same for every chunk.
  bool isInvariant(mlir::Value value, rec::AxisAnalysis &axes) const;
  /// Whether the value is an input along T and `axis` that tensor cores can take as it is stored.
  bool isStoredOperand(mlir::Value value, rec::Axis axis, rec::AxisAnalysis &axes) const;
  /// What the value holds past the sequence's end. States count as finite here: if one is not, that
  /// row's results are already infinite or NaN, and padding cannot make them worse.
  Padding paddingOf(mlir::Value value, rec::AxisAnalysis &axes) const;

  mutable rec::FuncOp func;
  mutable chunk::LoopOp loop;
  plan::Work work;
  /// The axis of the state that reads sum over, the axis that warps divide, and their sizes.
  rec::Axis key = 0, row = 0;
  int keys = 0, rows = 0;
  /// The tokens in a chunk.
  int chunk = 0;

  /// The fields of `#plan.precision`.
  mlir::Type operand;
  bool hasTwoParts = false, allowsTf32 = false;
  /// Whether computed operands are scaled into the range of f16.
  bool scalesOperands = false;

  /// The number of `chunk.pair` ops, whether there is a `chunk.inverse`, and whether a decay varies
  /// along the rows or along the keys.
  int pairs = 0;
  bool hasInverse = false, decaysRows = false, decaysKeys = false;
  /// Whether it has elementwise work on [T, key] tiles, such as a decay for each key. That is most
  /// of what the prepare role then does.
  bool hasWideWork = false;
  /// Whether the kernel has each of the careful paths of emit/chunked/Care.cpp: the one that keeps
  /// a NaN from earlier tokens, and the one for a large inverse.
  bool guardsTokens = false, correctsRounding = false;
  Epilogue epilogue;

  /// Whether computed operands are rounded to 16 bits as they are, without scales.
  [[nodiscard]] bool onlyRoundsOperands() const { return !operand.isF32() && !scalesOperands; }
  [[nodiscard]] bool hasEpilogue() const { return !epilogue.values.empty(); }
  [[nodiscard]] bool hasTokenOutputs() const { return !loop.getOutputs().empty(); }
  /// Whether the scan has the registers for other work between issuing a batch of `wgmma` and
  /// waiting for it. Kernels with elementwise work on [T, key] tiles, and those of a backward pass,
  /// do not.
  [[nodiscard]] bool worksWhileWaiting() const { return !hasWideWork && !work.rows; }
  /// A computed right operand is the sum of so many 16-bit parts. With a decay for each key,
  /// P[i, j] = Σ (q_i ⊙ decay)(k_j ⊙ decay) already has both factors rounded. Rounding P as well
  /// would make dV = Pᵀ dY the least accurate gradient, unless the step has an inverse, whose error
  /// is larger. So such a backward scan keeps P in two parts, which costs one more small product.
  [[nodiscard]] size_t partCount(bool isMatrix) const {
    bool isSplit = isMatrix && work.rows && decaysKeys && !hasInverse && operand.isBF16();
    return hasTwoParts || isSplit ? 2 : 1;
  }
  /// The instruction of the scan's products.
  [[nodiscard]] const MatrixInstruction &instructionOn(const Target &target) const;
  /// Whether the kernel is known to take T tokens of every sequence, so that all blocks take
  /// equally long.
  [[nodiscard]] bool hasEqualSequences() const;
  /// A warp's 16 rows of each state take keys / 2 registers in each thread. With more than 64 of
  /// those, threads need so many registers that a block has room for only two warpgroups.
  [[nodiscard]] bool hasManyKeys() const { return paddedKeys() * loop.getInits().size() > 128; }
  /// Whether it has more pairs than a delta rule with two writes. One sweep holds all their sums,
  /// so they no longer fit in 168 registers.
  [[nodiscard]] bool hasManyPairs() const { return hasInverse && pairs > 6; }
  /// Whether the f32 state and its two 16-bit parts leave few registers for anything else.
  [[nodiscard]] bool isCrowded() const { return hasTwoParts && paddedKeys() > 64; }
  /// Whether a chunk takes little preparation, so that longer chunks are worth their larger pairs.
  [[nodiscard]] bool isLight() const {
    return !hasInverse && !hasWideWork && !decaysRows && pairs <= 2;
  }
  /// The warps that share 16 rows, each with a part of the keys. The state of 256 keys takes half
  /// of a thread's registers.
  [[nodiscard]] int keyParts() const { return keys > 256 ? 2 : 1; }
  /// The key axis is padded to one panel of 16, or else to a multiple of 32. Each of several parts
  /// is whole panels of a buffer.
  [[nodiscard]] int paddedKeys() const {
    if (keyParts() > 1)
      return static_cast<int>(llvm::alignTo(keys, 64 * keyParts()));
    return static_cast<int>(llvm::alignTo(keys, keys <= 16 ? 16 : 32));
  }
  [[nodiscard]] int keysOfWarp() const { return paddedKeys() / keyParts(); }

private:
  /// `row` is one of the two axes of the loop's states.
  ChunkProblem(rec::FuncOp func, rec::Axis row);
  /// The first op that the kernel has no way to compute.
  [[nodiscard]] std::optional<Obstacle> findUnsupportedOp() const;

  mutable llvm::DenseMap<mlir::Value, Padding> paddings;
};

} // namespace recurc::schedule
