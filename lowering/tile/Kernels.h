// A module's kernels, and the roles of those that are in program order.
#pragma once

#include "dialect/tile/TileOps.h"
#include "lowering/target/Target.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"

namespace recurc::tile {

/// Stops at the first kernel for which `change` fails. A module without kernels needs no target.
mlir::LogicalResult
forEachKernel(mlir::ModuleOp module,
              llvm::function_ref<mlir::LogicalResult(mlir::gpu::GPUFuncOp, const Target &)> change);

/// The ops of one kind anywhere within `root`, in program order.
template <class Op = mlir::Operation *>
llvm::SmallVector<Op> opsWithin(mlir::Operation *root) {
  llvm::SmallVector<Op> ops;
  root->walk<mlir::WalkOrder::PreOrder>([&](Op op) { ops.push_back(op); });
  return ops;
}

/// Puts the largest keys first, and keeps the order of equal ones. libstdc++ 12 has a stable sort
/// too, but Clang warns that it calls a deprecated function.
template <class Range, class Key>
void sortDescending(Range &range, Key key) {
  for (auto next = range.begin(); next != range.end(); ++next)
    std::rotate(std::ranges::upper_bound(range.begin(), next, key(*next), std::greater(), key),
                next, next + 1);
}

inline bool isInProgramOrder(mlir::gpu::GPUFuncOp kernel) {
  return kernel->hasAttr(kRolesAttribute);
}

/// Whether the roles of a kernel in program order keep warps of their own.
inline bool keepsRoles(mlir::gpu::GPUFuncOp kernel, const Target &target) {
  return target.has(kWarpRoles) && !kernel->hasAttr(kCarefulAttribute);
}

/// Empty unless the kernel is in program order.
llvm::SmallVector<RoleAttr> rolesOf(mlir::gpu::GPUFuncOp kernel);
/// Null if the kernel lists no role of this name.
RoleAttr findRole(mlir::gpu::GPUFuncOp kernel, mlir::StringAttr name);

/// The name of the role that runs an op, or null.
inline mlir::StringAttr roleOf(mlir::Operation *op) {
  return op->getAttrOfType<mlir::StringAttr>(kRoleAttribute);
}
/// The name of the role that made a value, looking through loops and branches, or null.
mlir::StringAttr roleOf(mlir::Value value);

/// Gives an op a role, unless that is null, and returns the op.
template <class Op>
Op inRole(mlir::StringAttr role, Op op) {
  if (role)
    op->setAttr(kRoleAttribute, role);
  return op;
}

/// Whether an op computes a tile from its operands within each thread, whatever the layout.
bool isThreadLocal(mlir::Operation *op);

/// What an `scf.for` or an `scf.if` may pass on as this value. It is empty for other values.
llvm::SmallVector<mlir::Value, 2> sourcesOf(mlir::Value value);

} // namespace recurc::tile
