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
