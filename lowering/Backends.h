// The entry points of the back ends. Each takes a module with one specialized, normalized
// `rec.func`, which holds exactly one `rec.scan`, `chunk.loop` or `rec.conv`, and reports failure
// through diagnostics.
#pragma once

#include "dialect/contract/Plan.h"
#include "dialect/contract/Signature.h"
#include "dialect/rec/RecOps.h"

namespace recurc {

/// Why a form cannot be had, and the op that is in the way.
struct Obstacle {
  mlir::Location location;
  std::string reason;
};

/// Replaces the function by CPU kernels in upstream dialects, and fills in the plan's variants.
mlir::LogicalResult lowerToCpu(mlir::ModuleOp module, const CompileOptions &options, Plan &plan);
/// Compiles the result of lowerToCpu to an object file.
mlir::FailureOr<std::string> emitHostObject(mlir::ModuleOp module);

/// Replaces a function with a `chunk.loop` by a `tile.kernel` for each variant. Where no schedule
/// exists, it leaves the module as it was and says why.
std::optional<Obstacle> scheduleChunks(mlir::ModuleOp module, const CompileOptions &options);
/// Replaces a function with a `rec.scan` by a `tile.kernel`.
mlir::LogicalResult scheduleSerial(mlir::ModuleOp module, const CompileOptions &options);
/// Replaces each `tile.kernel` by a `gpu.func`, and fills in the plan's variants.
mlir::LogicalResult distributeTiles(mlir::ModuleOp module, const CompileOptions &options,
                                    Plan &plan);
/// Replaces a function with a `rec.conv` by `gpu.func`s, and fills in the plan's variants.
mlir::LogicalResult lowerStreaming(mlir::ModuleOp module, const CompileOptions &options,
                                   Plan &plan);
/// Compiles the module's `gpu.module` to PTX.
mlir::FailureOr<std::string> emitPtx(mlir::ModuleOp module, const CompileOptions &options);

} // namespace recurc
