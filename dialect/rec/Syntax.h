// Pieces of custom syntax that the dialects share.
#pragma once

#include "dialect/rec/RecOps.h"

namespace recurc::rec {

/// `K`
mlir::ParseResult parseAxis(mlir::AsmParser &parser, mlir::StringAttr &axis);
void printAxis(mlir::AsmPrinter &printer, mlir::Operation *, mlir::StringAttr axis);

/// `[B..., T, H/G, K?]`
mlir::ParseResult parseDims(mlir::AsmParser &parser, mlir::ArrayAttr &dims);
void printDims(mlir::AsmPrinter &printer, mlir::Operation *, mlir::ArrayAttr dims);

/// `1`, `-0.5`, `inf` or `-inf`
mlir::ParseResult parseNumber(mlir::AsmParser &parser, mlir::FloatAttr &number);
void printNumber(mlir::AsmPrinter &printer, mlir::Operation *, mlir::FloatAttr number);

/// `(%S : [K, V] = %state, ...) { ... }`
mlir::ParseResult parseLoop(mlir::OpAsmParser &parser, mlir::OperationState &result);
void printLoop(mlir::OpAsmPrinter &printer, mlir::Operation *loop, mlir::ArrayAttr stateAxes);

} // namespace recurc::rec
