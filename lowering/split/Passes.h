// The pass that cuts time. Passes.td describes them.
#pragma once

#include "dialect/chunk/ChunkOps.h"
#include "dialect/plan/PlanOps.h"

#include "mlir/Pass/Pass.h"

namespace recurc {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "lowering/split/Passes.h.inc"

} // namespace recurc
