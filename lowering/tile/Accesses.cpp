#include "lowering/tile/Accesses.h"

#include "lowering/tile/Kernels.h"

using namespace mlir;

namespace recurc::tile {

AllocOp allocOf(Value buffer) {
  while (isa_and_present<AliasOp, ColumnsOp, SlotOp, ViewOp>(buffer.getDefiningOp()))
    buffer = buffer.getDefiningOp()->getOperand(0);
  return buffer.getDefiningOp<AllocOp>();
}

bool isView(Value buffer) {
  while (auto alias = buffer.getDefiningOp<AliasOp>())
    buffer = alias.getBuffer();
  return isa_and_present<ViewOp, ColumnsOp>(buffer.getDefiningOp());
}

SmallVector<Access> accessesOf(Operation *op) {
  SmallVector<MemoryEffects::EffectInstance> effects;
  if (auto declared = dyn_cast<MemoryEffectOpInterface>(op))
    declared.getEffects(effects);
  SmallVector<Access> accesses;
  for (const MemoryEffects::EffectInstance &effect : effects) {
    Value buffer = effect.getValue();
    if (buffer && isa<BufferType>(buffer.getType()) &&
        isa<MemoryEffects::Read, MemoryEffects::Write>(effect.getEffect()))
      accesses.push_back(
          {op, buffer, allocOf(buffer), isa<MemoryEffects::Write>(effect.getEffect())});
  }
  return accesses;
}

SmallVector<Access> accessesWithin(Operation *op) {
  SmallVector<Access> accesses;
  for (Operation *inner : opsWithin(op)) {
    accesses.append(accessesOf(inner));
    if (auto wait = dyn_cast<WaitOp>(inner))
      for (Value accumulator : wait.getTiles())
        for (MmaOp product : productsInto(accumulator))
          accesses.append(accessesOf(product));
  }
  return accesses;
}

bool loadsForEachWarp(Operation *op) {
  return isa<LoadOp>(op) && !op->use_empty() && llvm::all_of(op->getUses(), [](OpOperand &use) {
           auto product = dyn_cast<MmaOp>(use.getOwner());
           return product && &use == &product.getRightMutable();
         });
}

MmaOp asAsynchronousProduct(Operation *op) {
  auto product = dyn_cast_if_present<MmaOp>(op);
  return product && product.getAtom() == Atom::Warpgroup ? product : MmaOp();
}

SmallVector<MmaOp> productsInto(Value accumulator) {
  SmallVector<MmaOp> products;
  while (accumulator) {
    if (auto fence = accumulator.getDefiningOp<FenceOp>()) {
      accumulator = fence.getTiles()[cast<OpResult>(accumulator).getResultNumber()];
    } else if (MmaOp product = asAsynchronousProduct(accumulator.getDefiningOp())) {
      products.push_back(product);
      accumulator = product.getAddend();
    } else {
      break;
    }
  }
  return products;
}

Operation *startOfIssue(Operation *op) {
  if (!asAsynchronousProduct(op))
    return op;
  for (Operation *earlier = op; earlier != nullptr; earlier = earlier->getPrevNode()) {
    bool isOwn = roleOf(earlier) == roleOf(op);
    if (isOwn && isa<FenceOp>(earlier))
      return earlier;
    bool isIssuing = isOwn && (asAsynchronousProduct(earlier) || isa<CommitOp>(earlier));
    if (!isIssuing && !isMemoryEffectFree(earlier))
      break;
  }
  return op;
}

} // namespace recurc::tile
