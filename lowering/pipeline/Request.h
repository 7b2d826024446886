#pragma once

#include "dialect/contract/Signature.h"

#include "mlir/IR/BuiltinOps.h"

namespace recurc {

/// Writes the caller's request on a spec's module, which is all that the passes know of it.
void recordRequest(mlir::ModuleOp module, const Signature &signature,
                   const CompileOptions &options);

} // namespace recurc
