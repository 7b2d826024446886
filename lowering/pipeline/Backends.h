// The entry points of the back ends. Those that take a `rec.func` need it specialized and
// normalized, and replace it. Failures are reported through diagnostics.
#pragma once

#include "dialect/contract/Plan.h"
#include "dialect/contract/Signature.h"
#include "dialect/rec/RecOps.h"
#include "lowering/support/Obstacle.h"

namespace recurc {

struct BoundTensor;
struct Target;

/// Makes a CPU kernel in upstream dialects, as the plan's last step.
mlir::LogicalResult lowerToCpu(rec::FuncOp func, const CompileOptions &options, Plan &plan);
/// Compiles the result of lowerToCpu to an object file.
mlir::FailureOr<std::string> emitHostObject(mlir::ModuleOp module, const CompileOptions &options);

/// These add tile kernels to the module's `gpu.module`, as the variants of the plan's last step.
/// A chunked one may take on the first of the `later` stages.
std::optional<Obstacle> scheduleChunks(rec::FuncOp func, llvm::ArrayRef<rec::FuncOp> later,
                                       const Target &target, const CompileOptions &options,
                                       Plan &plan);
mlir::LogicalResult scheduleSerial(rec::FuncOp func, const Target &target, Plan &plan);
mlir::LogicalResult scheduleStream(rec::FuncOp func, const Target &target, Plan &plan);
void scheduleTotal(rec::FuncOp func, const Target &target, Plan &plan);

/// Adds Plan::indexCheck for a specialized function, which stays as it is. `results` are the
/// tensors that the plan writes for its caller.
void scheduleIndexCheck(rec::FuncOp func, llvm::ArrayRef<BoundTensor> results, const Target &target,
                        Plan &plan);

/// Fails if a kernel has more parameters than CUDA takes.
mlir::LogicalResult checkParameters(mlir::Location spec, const Plan &plan);
/// Compiles the module's `gpu.module` to PTX.
mlir::FailureOr<std::string> emitPtx(mlir::ModuleOp module, const Target &target, const Plan &plan);
/// The same for Vulkan, as one SPIR-V module with an entry point for each kernel, or as a module
/// for each, end to end.
mlir::FailureOr<std::string> emitSpirv(mlir::ModuleOp module, Plan &plan, bool isSeparate);
/// Fills an empty module and plan for compileMatrixProbe.
mlir::FailureOr<std::string> emitMatrixProbe(mlir::ModuleOp module, const Target &target,
                                             Plan &plan);

} // namespace recurc
