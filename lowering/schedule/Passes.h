// The passes that decide how a stage is computed. They emit no code. Passes.td describes them.
#pragma once

#include "dialect/chunk/ChunkOps.h"
#include "dialect/plan/PlanOps.h"
#include "dialect/tile/TileOps.h"

#include "mlir/Pass/Pass.h"

namespace recurc {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "lowering/schedule/Passes.h.inc"

} // namespace recurc
