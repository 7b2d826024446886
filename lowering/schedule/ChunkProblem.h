// What a `chunk.loop` is to the GPU: states [key, row] that are carried transposed, as
// accumulators, and products that each have the row axis on the left and a tile without it on the
// right.
#pragma once

#include "dialect/chunk/ChunkOps.h"
#include "dialect/rec/Axes.h"
#include "lowering/schedule/Epilogue.h"
#include "lowering/support/Obstacle.h"

#include <variant>

namespace recurc::schedule {

/// One product of the scan. It sums over `axis`: the key axis, T, or the T' of a matrix.
struct Product {
  mlir::Value left, right;
  rec::Axis axis;
};

/// What a tile with features holds for the tokens past a sequence's end, from best to worst.
enum class Padding { Zero, Finite, Unknown };

struct ChunkProblem {
  static std::variant<ChunkProblem, Obstacle> analyze(rec::FuncOp func);

  /// Empty for an op that is not one.
  std::optional<Product> productOf(mlir::Operation *op, rec::AxisAnalysis &axes) const;
  /// Whether the value is the same for every chunk.
  bool isInvariant(mlir::Value value, rec::AxisAnalysis &axes) const;
  /// It counts a state as finite: where one is not, its row is lost in any case.
  Padding paddingOf(mlir::Value value, rec::AxisAnalysis &axes) const;

  mutable rec::FuncOp func;
  mutable chunk::LoopOp loop;
  rec::Axis key = 0, row = 0;
  int keys = 0, rows = 0;
  /// What the tensor cores multiply: bf16, f16 or f32.
  mlir::Type operand;
  rec::Stage stage;
  bool hasInverse = false, decaysRows = false;
  /// Whether elementwise work on [T, key] tiles, such as a decay for each key, dominates.
  bool hasWideWork = false;

  int pairs = 0;
  Epilogue epilogue;
  mutable llvm::DenseMap<mlir::Value, Padding> paddings = decltype(paddings)();

  [[nodiscard]] bool hasEpilogue() const { return !epilogue.values.empty(); }
  /// Whether every block takes all T tokens.
  [[nodiscard]] bool hasEqualSequences() const;
  /// Makes the products f32, which needs no split.
  void widenOperands();
  [[nodiscard]] Obstacle lacksMemory(int chunk, int needed, int available) const;
  /// Then the state takes so many registers that a block has room for only two warpgroups.
  [[nodiscard]] bool hasManyKeys() const { return paddedKeys() > 128; }
  /// Then the state and its two parts leave few registers for anything else.
  [[nodiscard]] bool isCrowded() const { return stage.split && paddedKeys() > 64; }
  /// Whether a chunk takes little preparation, so that longer ones pay.
  [[nodiscard]] bool isLight() const {
    return !hasInverse && !hasWideWork && !decaysRows && pairs <= 2;
  }
  /// Tiles are cut along the key axis into whole panels.
  [[nodiscard]] int paddedKeys() const {
    return static_cast<int>(llvm::alignTo(keys, keys <= 16 ? 16 : 32));
  }
};

} // namespace recurc::schedule
