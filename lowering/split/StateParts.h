// Finds what a segment does to each state of a step that is affine in it: s ↦ M s + N. Segments.cpp
// has an example. The states are ordered, and M and N of one may depend on those before it.
#pragma once

#include "dialect/plan/PlanOps.h"
#include "dialect/rec/Axes.h"
#include "lowering/support/Obstacle.h"

#include <variant>

namespace recurc {

/// A matrix M needs a second axis for its columns, which index the old state. For a state that is
/// mixed along "K", that axis is "K.old".
inline constexpr llvm::StringLiteral kOldSuffix = ".old";

/// One state of the scan, and the shape of its M.
struct StatePart {
  /// Which of the scan's states it is.
  unsigned index = 0;
  /// The tensors that hold its initial and final values, with no op between. Either may be null.
  rec::InputOp input;
  rec::OutputOp output;
  llvm::SmallVector<llvm::StringRef> axes;
  /// The axis along which M is a matrix, as K is for the delta rule's I − β k kᵀ. If it is empty, M
  /// is an elementwise factor, such as a decay, with the axes `factorAxes`.
  llvm::StringRef mixed;
  llvm::SmallVector<llvm::StringRef> factorAxes;
  /// The state is wrapped after each token, unless this is null.
  mlir::FloatAttr period;
};

/// The states of a normalized function, each after those that it reads, or why its sequences cannot
/// be cut into segments. A `chunk.loop` is first replaced by its scan.
std::variant<llvm::SmallVector<StatePart>, Obstacle> findAffineParts(rec::FuncOp func);

/// Why the function cannot be stopped and later resumed from its state slots alone, if it cannot.
/// Checkpoints need that.
std::optional<Obstacle> findUnpooledState(rec::FuncOp func);

/// Replaces the outputs of a copy of the function by one, which is M.
rec::OutputOp makeTransition(rec::FuncOp func, const StatePart &part, llvm::StringRef name);

/// Replaces the scan by one with a further, last state, and the same block. The state yields
/// itself.
rec::ScanOp appendState(rec::ScanOp scan, mlir::Value init, mlir::Attribute stateAxes);

/// Removes the states that no output needs, and normalizes.
void dropUnusedStates(rec::FuncOp func);

/// Inserts a recurrence for a piece of `whole` before it, without the states and inputs that the
/// piece does not need. With `wanted`, it is the function's backward pass for those gradients.
plan::RecurrenceOp addPiece(plan::RecurrenceOp whole, mlir::OwningOpRef<rec::FuncOp> func,
                            bool isMinor, mlir::DictionaryAttr wanted);

/// Adds a feature axis to the function, and returns its name.
mlir::StringAttr addAxis(rec::FuncOp func, const llvm::Twine &name, int64_t size);
/// Adds a feature axis as long as `model`, for the columns of M, and returns its name.
mlir::StringAttr addOldAxis(rec::FuncOp func, llvm::StringRef model);
/// Plain dimensions with these names.
mlir::ArrayAttr dimsNamed(mlir::MLIRContext *context, llvm::ArrayRef<llvm::StringRef> leading,
                          llvm::ArrayRef<llvm::StringRef> features);

} // namespace recurc
