// The axes of each chunk op's result, and the axes that its operands may have.
#pragma once

#include "dialect/rec/Extension.h"

namespace recurc::chunk {

class Rules final : public rec::LanguageExtension {
public:
  using LanguageExtension::LanguageExtension;

  [[nodiscard]] bool isLoop(mlir::Operation *op) const override;
  [[nodiscard]] rec::AxisSet inferAxes(mlir::Operation *op, rec::AxisSet operands,
                                       const rec::AxisAnalysis &axes) const override;
  mlir::LogicalResult verify(mlir::Operation *op, rec::AxisChecks &checks) const override;
};

} // namespace recurc::chunk
