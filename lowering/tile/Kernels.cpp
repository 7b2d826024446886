#include "lowering/tile/Kernels.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;

namespace recurc::tile {

LogicalResult forEachKernel(ModuleOp module,
                            function_ref<LogicalResult(gpu::GPUFuncOp, const Target &)> change) {
  for (auto kernels : module.getOps<gpu::GPUModuleOp>()) {
    FailureOr<Target> target = Target::of(module);
    if (failed(target))
      return failure();
    for (auto kernel : kernels.getOps<gpu::GPUFuncOp>()) {
      if (!kernel.getBody().hasOneBlock())
        return kernel.emitOpError("has several blocks; branch with scf.if and scf.for");
      if (failed(change(kernel, *target)))
        return failure();
    }
  }
  return success();
}

SmallVector<RoleAttr> rolesOf(gpu::GPUFuncOp kernel) {
  auto roles = kernel->getAttrOfType<ArrayAttr>(kRolesAttribute);
  return roles ? llvm::to_vector(roles.getAsRange<RoleAttr>()) : SmallVector<RoleAttr>();
}

RoleAttr findRole(gpu::GPUFuncOp kernel, StringAttr name) {
  for (RoleAttr role : rolesOf(kernel))
    if (role.getName() == name)
      return role;
  return {};
}

StringAttr roleOf(Value value) {
  llvm::SetVector<Value> reached;
  reached.insert(value);
  for (size_t next = 0; next < reached.size(); ++next) {
    if (Operation *op = reached[next].getDefiningOp(); op != nullptr && roleOf(op))
      return roleOf(op);
    reached.insert_range(sourcesOf(reached[next]));
  }
  return {};
}

bool isThreadLocal(Operation *op) {
  return isa<SplatOp, IndexOp, BroadcastOp, RenameOp, PackOp, UnpackOp>(op) ||
         (op->hasTrait<OpTrait::Elementwise>() && op->getNumResults() == 1);
}

SmallVector<Value, 2> sourcesOf(Value value) {
  if (auto argument = dyn_cast<BlockArgument>(value)) {
    auto loop = dyn_cast<scf::ForOp>(argument.getOwner()->getParentOp());
    if (!loop || argument == loop.getInductionVar())
      return {};
    value = loop.getTiedLoopResult(argument);
  }
  unsigned index = cast<OpResult>(value).getResultNumber();
  if (auto loop = value.getDefiningOp<scf::ForOp>())
    return {loop.getInitArgs()[index], loop.getYieldedValues()[index]};
  if (auto branch = value.getDefiningOp<scf::IfOp>())
    return {branch.thenYield().getOperand(index), branch.elseYield().getOperand(index)};
  return {};
}

} // namespace recurc::tile
