#pragma once

#include "dialect/rec/Axes.h"

namespace recurc {

/// A sum along an axis that warps divide, say "V", is stored as one partial sum for each warp. The
/// stage that adds those up sees them along a new axis, "V parts".
inline constexpr llvm::StringLiteral kPartsSuffix = " parts";

/// A stage that takes whole tokens picks an entry of this axis, to access one subtoken of each in a
/// buffer. split/Subtokens.cpp explains.
inline constexpr llvm::StringLiteral kSubtokenAxis = "subtoken of token";

/// A `rec.input` or `rec.output` whose storage is known.
struct BoundTensor {
  explicit BoundTensor(mlir::Operation *op);

  /// Null if the tensor lacks the axis.
  [[nodiscard]] rec::DimAttr dim(llvm::StringRef axis) const;
  /// Which token it is read at, relative to the current one.
  [[nodiscard]] rec::Pick token() const;
  /// Whether its axis B counts spans of tokens instead of whole sequences.
  [[nodiscard]] bool isPerSpan() const;
  /// Whether it is a buffer with room after each row, so that a whole vector may be accessed there.
  [[nodiscard]] bool hasPaddedRows() const;
  /// Whether TMA can copy it, with this axis innermost.
  [[nodiscard]] bool isMappableAlong(llvm::StringRef axis) const;

  std::string name;
  mlir::ArrayAttr dims;
  rec::BindingAttr binding;
  /// For grouped heads, `H/G`, the name G of the tensor's own head count. Otherwise empty.
  std::string group;
  /// Whether its last two axes are swapped in memory.
  bool isTransposed;
};

/// Describes a tensor that a stage will read or write, before there is an op for it.
struct Port {
  rec::InputOp createInput(mlir::OpBuilder &b, mlir::Location location) const;
  rec::OutputOp createOutput(mlir::OpBuilder &b, mlir::Value value) const;

  std::string name;
  mlir::ArrayAttr dims;
  rec::BindingAttr binding;
  /// Whether an output of it is marked plan::kAddedAttribute.
  bool isAddedTo = false;
};

/// The value that an output stores. If that is a loop's result, it is what the loop yields for it.
mlir::Value yieldedFor(rec::OutputOp output);

/// The inputs that a value is computed from. It must not depend on a state.
llvm::SmallVector<rec::InputOp> inputsOf(mlir::Value value);

/// Whether the function takes and gives only the caller's tensors, unlike a piece of a split step.
bool isWholeSpec(rec::FuncOp func);

/// Whether several heads read the same vector of some input at each token.
bool sharesVectors(rec::FuncOp func, rec::AxisAnalysis &axes);

/// The dimensions of a buffer for a value: B, the heads, and the value's other axes. A scalar for
/// each token is stored as [B, H, T], since a block takes many tokens of one head.
llvm::SmallVector<rec::DimAttr> bufferDimsOf(mlir::Value value, rec::AxisAnalysis &axes);
llvm::SmallVector<rec::DimAttr> bufferDimsOf(rec::AxisSet has, rec::AxisAnalysis &axes,
                                             mlir::MLIRContext *context);

/// The name of a tensor's gradient.
std::string gradientName(llvm::StringRef tensor);
/// The tensor that takes this input's gradient: that one, unless it is passed to a buffer.
std::string nameOfGradient(rec::InputOp input);

} // namespace recurc
