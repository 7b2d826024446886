#include "lowering/emit/cpu/Storage.h"

#include "lowering/support/Types.h"

#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;

namespace recurc::cpu {
namespace {

/// `element`, or a vector of them as long as `model`.
Type shapedLike(Value model, Type element) {
  auto vector = dyn_cast<VectorType>(model.getType());
  return vector ? vector.clone(element) : element;
}

Value convertFloat(Code &b, Value x, Type to) {
  Type from = getElementTypeOrSelf(x);
  if (from == to)
    return x;
  return bytesOf(from) < bytesOf(to) ? b.make<arith::ExtFOp>(shapedLike(x, to), x)
                                     : b.make<arith::TruncFOp>(shapedLike(x, to), x);
}

} // namespace

Type memoryType(Type stored) {
  return stored.isBF16() ? IntegerType::get(stored.getContext(), 16) : stored;
}

Value fromMemory(Code &b, Value x, Type real) {
  if (getElementTypeOrSelf(x).isInteger())
    x = b.bitcast(b.shiftLeft(b.make<arith::ExtUIOp>(shapedLike(x, b.getI32Type()), x), 16),
                  shapedLike(x, b.getF32Type()));
  return convertFloat(b, x, real);
}

Value toMemory(Code &b, Value x, Type stored) {
  if (bytesOf(stored) == 2)
    x = convertFloat(b, x, b.getF32Type());
  if (!stored.isBF16())
    return convertFloat(b, x, stored);
  // bf16 is the upper half of an f32. Adding 0x7fff, and 1 more if that half is odd, rounds it to
  // nearest even. The sum could turn a NaN into another number, so a NaN becomes the quiet one.
  Value bits = b.bitcast(x, shapedLike(x, b.getI32Type()));
  Value toNearestEven = b.add(b.add(bits, 0x7fff), b.bitAnd(b.shiftRight(bits, 16), 1));
  Value isNaN = b.make<arith::CmpFOp>(arith::CmpFPredicate::UNO, x, x);
  Value rounded = b.select(isNaN, b.integer(0x7fc00000, bits.getType()), toNearestEven);
  return b.make<arith::TruncIOp>(shapedLike(x, b.getI16Type()), b.shiftRight(rounded, 16));
}

Value VectorPieces::zero(int width) {
  return b.make<vector::BroadcastOp>(VectorType::get(width, real), b.real(0, real));
}

Value VectorPieces::load(Value address, Type stored, int width, int alignment) {
  return fromMemory(
      b, b.make<LLVM::LoadOp>(VectorType::get(width, memoryType(stored)), address, alignment),
      real);
}

void VectorPieces::store(Value piece, Value address, Type stored, int, int alignment) {
  LLVM::StoreOp::create(b, toMemory(b, piece, stored), address, alignment);
}

} // namespace recurc::cpu
