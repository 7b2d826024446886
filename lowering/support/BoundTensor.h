#pragma once

#include "dialect/rec/RecOps.h"

namespace recurc {

/// A stage that adds up the parts of a sum along "V" has them along the axis "V parts".
inline constexpr llvm::StringLiteral kPartsSuffix = " parts";

/// A `rec.input` or `rec.output` whose storage is known.
struct BoundTensor {
  explicit BoundTensor(mlir::Operation *op);

  /// Null if the tensor lacks the axis.
  [[nodiscard]] rec::DimAttr dim(llvm::StringRef axis) const;
  /// Which token it is read at, relative to the current one.
  [[nodiscard]] rec::Pick token() const;
  /// Whether it has an entry for each span, not each sequence.
  [[nodiscard]] bool isPerSpan() const;

  std::string name;
  mlir::ArrayAttr dims;
  rec::BindingAttr binding;
  /// The name of its own head count, if its heads are grouped.
  std::string group;
  /// Whether its last two axes are swapped in memory.
  bool isTransposed;
};

/// A tensor that a stage is to read or write.
struct Port {
  rec::InputOp createInput(mlir::OpBuilder &b, mlir::Location location) const;
  rec::OutputOp createOutput(mlir::OpBuilder &b, mlir::Value value) const;

  std::string name;
  mlir::ArrayAttr dims;
  rec::BindingAttr binding;
};

/// The name of a tensor's gradient.
std::string gradientName(llvm::StringRef tensor);

} // namespace recurc
