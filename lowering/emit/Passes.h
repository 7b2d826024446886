// The pass from stages to tile kernels. Passes.td describes them.
#pragma once

#include "dialect/tile/TileOps.h"

#include "mlir/Pass/Pass.h"

namespace recurc {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "lowering/emit/Passes.h.inc"

} // namespace recurc
