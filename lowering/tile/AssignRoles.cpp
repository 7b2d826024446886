// Spreads roles from the ops that name one to the ops that use their results.
#include "lowering/tile/Kernels.h"
#include "lowering/tile/Passes.h"

using namespace mlir;

namespace recurc::tile {
namespace {

bool isControlFlow(Operation *op) {
  return isa<scf::ForOp, scf::IfOp, scf::YieldOp, gpu::ReturnOp>(op);
}

/// Whether it is wrong, or wasteful, for every role to run the op for itself.
bool needsRole(Operation *op) {
  if (isControlFlow(op) || isa<AllocOp>(op) || isThreadLocal(op))
    return false;
  if (llvm::any_of(llvm::concat<Type>(op->getOperandTypes(), op->getResultTypes()), isTile))
    return true;
  return !wouldOpBeTriviallyDead(op);
}

/// A loop may bring a role back to an earlier op, so this repeats until nothing changes.
void spreadRoles(ArrayRef<Operation *> ops) {
  for (bool hasChanged = true; hasChanged;) {
    hasChanged = false;
    for (Operation *op : ops) {
      if (roleOf(op) || isControlFlow(op))
        continue;
      for (Value operand : op->getOperands())
        if (StringAttr role = roleOf(operand); role && !roleOf(op)) {
          inRole(role, op);
          hasChanged = true;
        }
    }
  }
}

LogicalResult checkControlFlow(gpu::GPUFuncOp kernel, Operation *op) {
  if (roleOf(op))
    return op->emitOpError("is shared by all roles; give the role to the ops inside");
  // The bounds and the step of a loop, or the condition of a branch.
  ValueRange controls;
  if (auto loop = dyn_cast<scf::ForOp>(op))
    controls = loop->getOperands().take_front(loop.getNumControlOperands());
  else if (isa<scf::IfOp>(op))
    controls = op->getOperands();
  for (Value control : controls)
    if (StringAttr role = roleOf(control); role && rolesOf(kernel).size() > 1)
      return op->emitOpError("is shared by all roles, but depends on a value of ") << role;
  for (Value result : op->getResults()) {
    StringAttr role = roleOf(result);
    if (!role && isTile(result.getType()))
      return op->emitOpError("carries a tile that belongs to no role");
    for (Value source : sourcesOf(result))
      if (StringAttr other = roleOf(source); other && other != role)
        return op->emitOpError("carries one value for both ") << role << " and " << other;
  }
  return success();
}

LogicalResult checkRole(gpu::GPUFuncOp kernel, Operation *op) {
  if (isControlFlow(op))
    return checkControlFlow(kernel, op);
  if (op->getNumRegions() != 0)
    return op->emitOpError("cannot be in a kernel in program order; use scf.for and scf.if");
  if (isa<ViewOp, RequestOp, ReceiveOp, InitOp, ArriveOp, AwaitOp, BarrierOp, gpu::BarrierOp>(op))
    return op->emitOpError("cannot be in a kernel in program order, whose offsets and barriers "
                           "come from passes");
  StringAttr role = roleOf(op);
  if (!role && needsRole(op))
    return op->emitOpError("needs a role; give it the attribute ") << kRoleAttribute;
  if (role && !findRole(kernel, role))
    return op->emitOpError("has the role ") << role << ", which the kernel does not list";
  for (Value operand : op->getOperands())
    if (StringAttr other = roleOf(operand); other && other != role)
      return op->emitOpError("runs in ")
             << role << " but takes a value of " << other << "; pass it through a buffer";
  return success();
}

/// The kernel's argument that a window, a pointer or a tensor map comes from.
Value pointerOf(Value value) {
  while (isa_and_present<WindowOp, LLVM::GEPOp>(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

/// No barrier orders device memory, so a kernel must not read what it writes.
LogicalResult checkDeviceMemory(ArrayRef<Operation *> ops) {
  DenseMap<Value, bool> isWritten;
  for (Operation *op : ops) {
    SmallVector<MemoryEffects::EffectInstance> effects;
    if (auto declared = dyn_cast<MemoryEffectOpInterface>(op))
      declared.getEffects(effects);
    for (const MemoryEffects::EffectInstance &effect : effects) {
      Value place = effect.getValue();
      if (!place || isa<BufferType>(place.getType()))
        continue;
      bool isWrite = isa<MemoryEffects::Write>(effect.getEffect());
      if (isWritten.try_emplace(pointerOf(place), isWrite).first->second != isWrite)
        return op->emitOpError("uses a pointer that the kernel both reads and writes through, and "
                               "program order does not cover device memory");
    }
  }
  return success();
}

LogicalResult assignRoles(gpu::GPUFuncOp kernel, const Target &) {
  SmallVector<RoleAttr> roles = rolesOf(kernel);
  if (roles.empty())
    return success();
  SmallVector<Operation *> ops(llvm::drop_begin(opsWithin(kernel)));
  if (roles.size() == 1)
    for (Operation *op : ops)
      if (!roleOf(op) && needsRole(op))
        inRole(roles[0].getName(), op);
  spreadRoles(ops);
  for (Operation *op : ops)
    if (failed(checkRole(kernel, op)))
      return failure();
  return checkDeviceMemory(ops);
}

} // namespace
} // namespace recurc::tile

namespace recurc {

#define GEN_PASS_DEF_TILEASSIGNROLES
#include "lowering/tile/Passes.h.inc"

namespace {

struct TileAssignRoles : impl::TileAssignRolesBase<TileAssignRoles> {
  void runOnOperation() override {
    if (failed(tile::forEachKernel(getOperation(), tile::assignRoles)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
