#pragma once

#include "mlir/IR/DialectRegistry.h"

namespace recurc {

/// Adds every dialect that some level of the IR uses, with its conversions to LLVM.
void registerDialects(mlir::DialectRegistry &registry);

} // namespace recurc
