// The passes between the token level and the chunk level. Passes.td describes them.
#pragma once

#include "dialect/chunk/ChunkOps.h"
#include "dialect/plan/PlanOps.h"

#include "mlir/Pass/Pass.h"

namespace recurc {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "lowering/chunk/Passes.h.inc"

} // namespace recurc
