#pragma once

#include "dialect/contract/Plan.h"
#include "lowering/target/Target.h"

namespace recurc {

/// Fails, with a diagnostic at `spec`, if a kernel has more parameters than CUDA takes.
mlir::LogicalResult checkParameters(mlir::Location spec, const Plan &plan);

/// Compiles the module's `gpu.module`, at the level of single threads, to PTX.
mlir::FailureOr<std::string> emitPtx(mlir::ModuleOp module, const Target &target, const Plan &plan);

} // namespace recurc
