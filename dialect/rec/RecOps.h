#pragma once

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OpImplementation.h"

#include "dialect/rec/RecDialect.h.inc"
#include "dialect/rec/RecEnums.h.inc"
#define GET_ATTRDEF_CLASSES
#include "dialect/rec/RecAttrs.h.inc"
#define GET_OP_CLASSES
#include "dialect/rec/RecOps.h.inc"

namespace recurc::rec {

/// Whether `op` is one of the `arith` and `math` ops that a spec may use.
bool isElementwise(mlir::Operation *op);

/// The fields of a `#rec.stage`. A function without one has these defaults.
struct Stage {
  static Stage of(FuncOp func);
  void applyTo(FuncOp func) const;

  bool reverse = false;
  int span = 0;
  bool parallel = false;
  int replayed = 0, strip = 1;
  mlir::StringAttr rows;
  bool narrow = false, split = false;
};

/// The function's `rec.scan`, `chunk.loop`, `rec.conv` or `rec.total`.
mlir::Operation *findRecurrence(FuncOp func);

} // namespace recurc::rec
