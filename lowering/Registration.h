#pragma once

#include "mlir/IR/DialectRegistry.h"

namespace recurc {

/// Adds every dialect that some level of the IR uses, with its conversions to LLVM.
void registerDialects(mlir::DialectRegistry &registry);

/// Makes the passes available by name.
void registerPasses();

} // namespace recurc
