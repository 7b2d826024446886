// The pass that guards the host. Passes.td describes them.
#pragma once

#include "mlir/Pass/Pass.h"

namespace recurc {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "lowering/pipeline/Passes.h.inc"

} // namespace recurc
