// The pass from stages to loops for the CPU. Passes.td describes them.
#pragma once

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Pass/Pass.h"

namespace recurc {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "lowering/emit/cpu/Passes.h.inc"

} // namespace recurc
