// The passes from a tile kernel in program order to one that can be distributed over threads.
// Passes.td describes them.
#pragma once

#include "dialect/tile/TileOps.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Pass/Pass.h"

namespace recurc {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "lowering/tile/Passes.h.inc"

} // namespace recurc
