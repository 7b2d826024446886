// Converts between the plan's ops and the structs that the runtime reads.
#pragma once

#include "dialect/contract/Plan.h"
#include "dialect/plan/PlanOps.h"

namespace recurc {

/// Where `plan-export` leaves its JSON, on the module.
inline constexpr llvm::StringLiteral kExportedPlanAttribute = "recurc.plan";

/// A name for the variant's kernel that no other stage has, such as "recurc_3_serial".
std::string kernelName(plan::VariantOp variant, const llvm::Twine &kind);

/// Replaces the variant's function by the launch of the kernel that has been emitted from it.
void replaceByKernel(plan::VariantOp variant, const Kernel &kernel);

/// The runtime's view of the module. Stages that have no kernels yet are left out.
mlir::FailureOr<Plan> exportPlan(mlir::ModuleOp module);

} // namespace recurc
