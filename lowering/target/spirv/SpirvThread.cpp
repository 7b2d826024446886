#include "lowering/target/spirv/SpirvThread.h"

#include "lowering/support/Types.h"

#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;

namespace recurc::distribute {

void createBarrier(ImplicitLocOpBuilder &b, spirv::Scope scope, bool overflows) {
  using enum spirv::MemorySemantics;
  spirv::MemorySemantics memory = overflows ? WorkgroupMemory | UniformMemory : WorkgroupMemory;
  spirv::ControlBarrierOp::create(b, scope, scope,
                                  AcquireRelease | memory | MakeAvailable | MakeVisible);
}

SpirvThread::SpirvThread(gpu::GPUFuncOp kernel, const Target &target) : Thread(kernel, target) {
  declare(kZerosSymbol, 0);
}

void SpirvThread::syncWarp() {
  createBarrier(b, target.hasWholeWarps() ? spirv::Scope::Subgroup : spirv::Scope::Workgroup,
                overflows());
}

FailureOr<Operation *> SpirvThread::lowerOwn(Operation *op) {
  if (auto dot = dyn_cast<tile::DotOp>(op)) {
    Registers sums = lower(dot);
    registers[dot] = sums;
  } else if (auto test = dyn_cast<tile::AnyNotFiniteOp>(op)) {
    lower(test);
  } else {
    return failure();
  }
  return nullptr;
}

/// A sum is not finite if any of its terms is not.
void SpirvThread::lower(tile::AnyNotFiniteOp op) {
  Value sum;
  for (Value tile : op.getTiles())
    for (Value x : registers[tile])
      sum = combine(tile::Combiner::Sum, sum, x);
  for (int lanes = 1; lanes < kWarpSize; lanes *= 2)
    sum = b.addf(sum, shuffleXor(sum, lanes)[0]);
  // A driver may assume that no comparison meets a NaN, so this looks at the exponent's bits.
  constexpr int32_t kExponentField = 0x7f800000;
  op.replaceAllUsesWith(
      b.equal(b.bitAnd(b.bitcast(sum, b.getI32Type()), kExponentField), kExponentField));
}

/// Rounds to nearest, with ties to even. Only a device with f16 matrices is known to do so by
/// itself, and no rounding mode covers bf16, which NVIDIA's driver truncates.
Value SpirvThread::packPair(Value low, Value high, Type type) {
  auto pairOf = [&](Value x, Value y) {
    return b.make<spirv::CompositeConstructOp>(VectorType::get(2, b.getF32Type()), Registers{x, y});
  };
  if (type.isF16() && target.multiplies(type))
    return b.make<spirv::BitcastOp>(
        b.getI32Type(), b.make<spirv::FConvertOp>(VectorType::get(2, type), pairOf(low, high)));
  int dropped = type.isBF16() ? 16 : 13;
  auto rounded = [&](Value x) {
    Value bits = b.bitcast(x, b.getI32Type());
    bits = b.add(b.add(bits, (1 << (dropped - 1)) - 1), b.bitAnd(b.shiftRight(bits, dropped), 1));
    return b.select(b.make<arith::CmpFOp>(arith::CmpFPredicate::UNO, x, x), b.i32(0x7fc00000),
                    b.bitAnd(bits, -(1 << dropped)));
  };
  low = rounded(low);
  high = rounded(high);
  if (type.isBF16())
    return b.bitOr(b.shiftRight(low, 16), high);
  return b.make<spirv::GLPackHalf2x16Op>(
      b.getI32Type(), pairOf(b.bitcast(low, b.getF32Type()), b.bitcast(high, b.getF32Type())));
}

Value SpirvThread::widenF16(Value word, int half) {
  Value pair = b.make<spirv::GLUnpackHalf2x16Op>(VectorType::get(2, b.getF32Type()), word);
  return b.make<spirv::CompositeExtractOp>(pair, ArrayRef(half));
}

/// No branch, so that a tile's loads are all in flight before the first is used.
Registers SpirvThread::loadGlobal(Value address, Value isInside, int bytes) {
  Value pointer =
      b.select(isInside, address, b.make<LLVM::AddressOfOp>(address.getType(), kZerosSymbol));
  if (bytes == 2)
    return {b.make<arith::ExtUIOp>(b.getI32Type(),
                                   b.make<LLVM::LoadOp>(b.getI16Type(), pointer, bytes))};
  Value words = b.make<LLVM::LoadOp>(VectorType::get(bytes / 4, b.getI32Type()), pointer, bytes);
  return vector::ToElementsOp::create(b, words).getElements();
}

void SpirvThread::storeGlobal(Value address, Value isInside, ArrayRef<Value> words, int bytes) {
  b.when(isInside, [&] {
    Value stored =
        bytes == 2
            ? b.make<arith::TruncIOp>(b.getI16Type(), words[0])
            : b.make<vector::FromElementsOp>(VectorType::get(bytes / 4, b.getI32Type()), words);
    LLVM::StoreOp::create(b, stored, address, bytes);
  });
}

/// No other thread writes these elements, so the sum needs no atomic instruction.
void SpirvThread::addGlobal(tile::WriteOp, Value address, Value isInside, ArrayRef<Value> words) {
  Type f32 = b.getF32Type();
  int bytes = static_cast<int>(words.size()) * kF32Bytes;
  Registers sums = fromWords(loadGlobal(address, isInside, bytes), f32, words.size());
  for (auto [sum, word] : llvm::zip(sums, words))
    sum = b.addf(sum, b.bitcast(word, f32));
  storeGlobal(address, isInside, toWords(sums, f32), bytes);
}

Registers SpirvThread::shuffle(ArrayRef<Value> values, Value source, int reach) {
  Value distance = b.bitXor(lane(), source);
  if (reach < target.vulkan->lanes) {
    Value own = b.make<arith::IndexCastOp>(b.getI32Type(), b.make<gpu::LaneIdOp>(nullptr));
    Value other = b.bitXor(own, distance);
    return llvm::map_to_vector(values, [&](Value x) {
      return b.make<spirv::GroupNonUniformShuffleOp>(spirv::Scope::Subgroup, x, other);
    });
  }
  // Between subgroups, as many values at a time as the reserved memory holds.
  int rowBytes = 4 * (*kernel.getKnownBlockSize())[0];
  Value own = reservedAddress(b.mul(thread, 4)),
        other = reservedAddress(b.mul(b.bitXor(thread, distance), 4));
  Registers received;
  while (received.size() < values.size()) {
    ArrayRef<Value> batch =
        values.drop_front(received.size()).take_front(target.reservedBytes / rowBytes);
    for (int i = 0; i < std::ssize(batch); ++i)
      storeRun(sharedPointer(own, i * rowBytes), batch[i], b.getF32Type());
    syncWarp();
    for (int i = 0; i < std::ssize(batch); ++i)
      received.append(loadRun(sharedPointer(other, i * rowBytes), 1, b.getF32Type()));
    syncWarp();
  }
  return received;
}

Registers SpirvThread::shuffleXor(ArrayRef<Value> values, int lanes) {
  if (lanes >= target.vulkan->lanes)
    return shuffle(values, b.bitXor(lane(), lanes), lanes);
  return llvm::map_to_vector(values, [&](Value x) {
    return b.make<spirv::GroupNonUniformShuffleXorOp>(spirv::Scope::Subgroup, x, b.i32(lanes));
  });
}

} // namespace recurc::distribute
