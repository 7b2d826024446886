// The checks on axes that the rules of many ops share. Each reports its own error.
#pragma once

#include "dialect/rec/Axes.h"

namespace recurc::rec {

class AxisChecks {
public:
  explicit AxisChecks(FuncOp func) : func(func), axes(func), isStage(func.isStage()) {}

  /// The name is that of a feature axis.
  mlir::LogicalResult feature(mlir::Operation *op, llvm::StringRef name) const;
  /// The value has no axis but those `allowed`. `what` names it in the error.
  mlir::LogicalResult within(mlir::Operation *op, mlir::Value value, AxisSet allowed,
                             const llvm::Twine &what);
  /// No operand is a matrix between tokens.
  mlir::LogicalResult verifyTokenOperands(mlir::Operation *op);
  /// The op may sum `operands` over the named axis.
  mlir::LogicalResult verifySum(mlir::Operation *op, llvm::StringRef name,
                                mlir::ValueRange operands);

  /// Every axis that a token's value may have.
  [[nodiscard]] AxisSet tokenAxes() const {
    return axes.allFeatures() | AxisSet{kBatch, kTime, kHead};
  }
  /// Whether the compiler has made the function, which may then use the compiler's own ops.
  [[nodiscard]] bool inStage() const { return isStage; }

  /// An error at the op, without the op's name: the user reads it beside a line of their spec.
  static mlir::InFlightDiagnostic error(mlir::Operation *op) {
    return mlir::emitError(op->getLoc());
  }
  /// The error for an op that is not part of the language.
  static mlir::LogicalResult refuse(mlir::Operation *op);

protected:
  FuncOp func;
  AxisAnalysis axes;
  bool isStage;
};

} // namespace recurc::rec
