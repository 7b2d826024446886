// One function for each kind of schedule. Each adds a tile kernel to the module, and replaces the
// variant's function by its launch. A failure comes with a diagnostic.
#pragma once

#include "dialect/plan/PlanOps.h"
#include "lowering/target/Target.h"

namespace recurc::emit {

mlir::LogicalResult emitChunked(plan::VariantOp variant, plan::ChunkedAttr attribute,
                                const Target &target);
mlir::LogicalResult emitMap(plan::VariantOp variant, plan::MapAttr attribute, const Target &target);
mlir::LogicalResult emitSerial(plan::VariantOp variant, plan::SerialAttr attribute,
                               const Target &target);
mlir::LogicalResult emitDiagonal(plan::VariantOp variant, plan::DiagonalAttr attribute,
                                 const Target &target);
mlir::LogicalResult emitPanels(plan::VariantOp variant, plan::PanelsAttr attribute,
                               const Target &target);
mlir::LogicalResult emitChain(plan::VariantOp variant, plan::ChainAttr attribute,
                              const Target &target);
mlir::LogicalResult emitStreaming(plan::VariantOp variant, plan::StreamingAttr attribute,
                                  const Target &target);
mlir::LogicalResult emitTotal(plan::VariantOp variant, const Target &target);
mlir::LogicalResult emitClear(plan::VariantOp variant, const Target &target);
mlir::LogicalResult emitJudge(plan::VariantOp variant, const Target &target);
mlir::LogicalResult emitWorkList(plan::VariantOp variant, const Target &target);
mlir::LogicalResult emitIndexCheck(plan::VariantOp variant, const Target &target);

} // namespace recurc::emit
