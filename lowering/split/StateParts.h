// What a stretch of tokens does to each state of a step that is affine in it: s ↦ M s + N. The
// states are ordered, and M and N of one may depend on those before it.
#pragma once

#include "dialect/rec/Axes.h"
#include "lowering/support/Obstacle.h"

#include <variant>

namespace recurc {

/// The columns of M lie along the mixed axis's name with this added.
inline constexpr llvm::StringLiteral kOldSuffix = ".old";

struct StatePart {
  /// Which of the scan's states it is.
  unsigned index = 0;
  /// The tensors that it starts from and ends in, as they are. Either may be null.
  rec::InputOp input;
  rec::OutputOp output;
  llvm::SmallVector<llvm::StringRef> axes;
  /// The axis along which M mixes entries. If there is none, M is a number for each entry along
  /// `factorAxes`.
  llvm::StringRef mixed;
  llvm::SmallVector<llvm::StringRef> factorAxes;
  /// The state is wrapped after each token, unless this is null.
  mlir::FloatAttr period;
};

/// For a normalized function, whose `chunk.loop` it turns into a scan.
std::variant<llvm::SmallVector<StatePart>, Obstacle> findAffineParts(rec::FuncOp func);

/// Why the function cannot be stopped and resumed through its pool, if it cannot.
std::optional<Obstacle> findUnpooledState(rec::FuncOp func);

/// Replaces the outputs of a copy of the function by one, which is M.
rec::OutputOp makeTransition(rec::FuncOp func, const StatePart &part, llvm::StringRef name);

/// Removes the states that no output needs, and normalizes.
void dropUnusedStates(rec::FuncOp func);

/// Adds a feature axis as long as `model`, for the columns of M, and returns its name.
mlir::StringAttr addOldAxis(rec::FuncOp func, llvm::StringRef model);
/// Plain dimensions with these names.
mlir::ArrayAttr dimsNamed(mlir::MLIRContext *context, llvm::ArrayRef<llvm::StringRef> leading,
                          llvm::ArrayRef<llvm::StringRef> features);

} // namespace recurc
