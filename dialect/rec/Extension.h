// How a dialect adds ops to the language of `rec.func`, as `chunk` does.
#pragma once

#include "dialect/rec/AxisChecks.h"

#include "mlir/IR/DialectInterface.h"

namespace recurc::rec {

/// Axes are not part of a value's type, so an op cannot check them alone: the function's verifier
/// walks the body, and asks each op's dialect through this interface.
class LanguageExtension : public mlir::DialectInterface::Base<LanguageExtension> {
public:
  explicit LanguageExtension(mlir::Dialect *dialect) : Base(dialect) {}

  /// Whether the op has the operands, region and results of `rec.scan`. Its states have no axis T.
  [[nodiscard]] virtual bool isLoop(mlir::Operation *op) const = 0;
  /// The axes of the result of an op that is not a loop. `operands` is the union of its operands'.
  [[nodiscard]] virtual AxisSet inferAxes(mlir::Operation *op, AxisSet operands,
                                          const AxisAnalysis &axes) const = 0;
  /// Checks an op that is not a loop.
  virtual mlir::LogicalResult verify(mlir::Operation *op, AxisChecks &checks) const = 0;

  /// Null for the ops of `rec`, `arith` and `math`.
  static const LanguageExtension *of(mlir::Operation *op) {
    return llvm::dyn_cast_if_present<LanguageExtension>(op->getDialect());
  }
};

/// Whether the op is a `rec.scan`, or another dialect's loop.
inline bool isLoop(mlir::Operation *op) {
  const LanguageExtension *extension = LanguageExtension::of(op);
  return llvm::isa<ScanOp>(op) || (extension != nullptr && extension->isLoop(op));
}

/// Checks that a loop's states, region and results agree.
mlir::LogicalResult verifyLoopShape(mlir::Operation *loop);

} // namespace recurc::rec
