#pragma once

#include "dialect/contract/DType.h"

#include "mlir/IR/Builders.h"

namespace recurc {

inline constexpr int kF32Bytes = 4;
/// The most that a GPU thread loads or stores in one instruction.
inline constexpr int kWidestAccessBytes = 16;

inline mlir::Type typeOf(DType type, mlir::MLIRContext *context) {
  mlir::Builder b(context);
  // In the order of DType's enumerators.
  return std::array<mlir::Type, 6>{
      b.getF32Type(), b.getBF16Type(), b.getF16Type(),
      b.getF64Type(), b.getI32Type(),  b.getI64Type()}[static_cast<size_t>(type)];
}

inline int bytesOf(mlir::Type type) { return static_cast<int>(type.getIntOrFloatBitWidth() / 8); }

} // namespace recurc
