#pragma once

#include "dialect/contract/Plan.h"
#include "lowering/target/Target.h"

namespace recurc {

/// Compiles the module's `gpu.module`, at the level of single threads, to SPIR-V. That is one
/// module with an entry point for each kernel, or with `isSeparate` a module for each, end to end.
/// The plan learns where each kernel's module lies.
mlir::FailureOr<std::string> emitSpirv(mlir::ModuleOp module, Plan &plan, bool isSeparate);

/// Fills an empty module and plan with the kernel that shows how cooperative matrices lie in
/// registers, and compiles it.
mlir::FailureOr<std::string> emitMatrixProbe(mlir::ModuleOp module, const Target &target,
                                             Plan &plan);

} // namespace recurc
