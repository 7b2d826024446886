// The passes from tiles to one thread's instructions. Passes.td describes them.
#pragma once

#include "mlir/Dialect/SPIRV/IR/SPIRVDialect.h"
#include "mlir/Pass/Pass.h"

namespace recurc {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "lowering/target/gpu/Passes.h.inc"

} // namespace recurc
