// What some tokens do to a group of diagonal states, as tiles:
//
//     s_i ↦ ⊕_j (weight_ij ⊗ s_j) ⊕ offset_i.
//
// analysis/Diagonal.h introduces the semirings. Every op here is elementwise, so the tiles may have
// any layout, as long as it is the same for all of them.
#pragma once

#include "lowering/analysis/Diagonal.h"
#include "lowering/support/Code.h"

namespace recurc::emit {

/// The tiles of a map of n states: n offsets, and then the n × n weights by rows. If the group may
/// drop a state, n × n flags follow, which are 0 where s_j has no part in s_i, and 1 elsewhere.
using StateMap = Code::Values;

class StateMaps {
public:
  StateMaps(Code &b, const DiagonalGroup &group) : b(b), group(group), count(group.states.size()) {}

  /// The map of each token by itself. `tileOf` emits a value that does not depend on the group.
  StateMap ofTokens(rec::ScanOp scan, llvm::function_ref<mlir::Value(mlir::Value)> tileOf,
                    mlir::Type type);
  /// The numbers in the map that changes nothing.
  [[nodiscard]] llvm::SmallVector<double> identity() const;
  /// The map that does `earlier`, and then `later`.
  StateMap compose(const StateMap &later, const StateMap &earlier);
  Code::Values apply(const StateMap &map, mlir::ValueRange states);

private:
  /// One value of the step, as ⊕_j (weights[j] ⊗ s_j) ⊕ offset. A null tile is the semiring's
  /// zero. `kept[j]` is the flag of a weight, and null if that is always 1.
  struct Row {
    Code::Values weights, kept;
    mlir::Value offset;
  };
  Row rowOf(mlir::Operation *op, llvm::ArrayRef<Row> operands, llvm::ArrayRef<bool> varies);
  /// Applies `change` to every weight, and to the offset.
  static Row scaled(Row row, llvm::function_ref<mlir::Value(mlir::Value)> change);
  Row plus(const Row &x, const Row &y);
  Row selected(mlir::Value condition, const Row &x, const Row &y);

  [[nodiscard]] double zero() const;
  [[nodiscard]] double one() const { return group.semiring == Semiring::Sum ? 1 : 0; }
  mlir::Value filled(double number, mlir::Type type);
  /// x ⊕ y. Either may be null.
  mlir::Value plus(mlir::Value x, mlir::Value y);
  /// weight_ij ⊗ x, or zero where the map drops s_j.
  mlir::Value weigh(const StateMap &map, size_t i, size_t j, mlir::Value x);
  [[nodiscard]] size_t weightAt(size_t i, size_t j) const { return count + i * count + j; }
  [[nodiscard]] size_t flagAt(size_t i, size_t j) const { return weightAt(i, j) + count * count; }

  Code &b;
  const DiagonalGroup &group;
  size_t count;
};

} // namespace recurc::emit
