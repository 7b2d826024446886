// How a pass visits the functions of a plan, and reports that a form is impossible.
//
// A pass also takes a function that stands alone in its module, which is how its test gives it one.
#pragma once

#include "dialect/plan/PlanOps.h"
#include "lowering/support/Obstacle.h"

namespace recurc {

/// Calls `visit` with each function that the module has now, until one call fails. `visit` may
/// replace its function, or block the form that holds it. A blocked form is then emptied.
mlir::LogicalResult forEachFunction(mlir::ModuleOp module,
                                    llvm::function_ref<mlir::LogicalResult(rec::FuncOp)> visit);

/// Whether the function belongs to a form of this kind, or stands alone.
bool isInForm(rec::FuncOp func, plan::FormKind kind);
/// Whether the function is to be differentiated, and has not been yet.
bool awaitsGradients(rec::FuncOp func);

/// Whether the caller has asked for the chunked form of this recurrence, and takes no other.
bool requiresChunks(plan::RecurrenceOp recurrence);

/// Records the obstacle on the form that is or contains `op`. For a function that stands alone it
/// is a remark. A stage whose form has been chosen has no other to fall back to, so there it is an
/// error, and the call fails.
mlir::LogicalResult blockForm(mlir::Operation *op, const Obstacle &obstacle);

/// Tells the user why `op` takes a slower path, unless it is in a form that is then not chosen.
void addRemark(mlir::Operation *op, mlir::Location location, const llvm::Twine &text);
/// The same, for a remark that already starts with its place.
void addLocatedRemark(mlir::Operation *op, mlir::StringAttr remark);

} // namespace recurc
