// The scalar code of a `rec.total`, which the CPU and the GPU share.
#pragma once

#include "lowering/Frame.h"

namespace recurc {

/// Sets the kernel's grid to one block for each `workers` pieces of the output, and emits the sum
/// of piece number `index`, an i64 that may lie past the end. Parts are added in a fixed order.
void emitTotal(Frame &frame, Code &b, mlir::Value index, int workers, mlir::Type real);

/// How a stored element is loaded. bf16 moves as an integer, since not every system library has the
/// routines that LLVM would call for it.
mlir::Type memoryType(mlir::Type stored);
/// Both take scalars or vectors.
mlir::Value fromMemory(Code &b, mlir::Value x, mlir::Type real);
mlir::Value toMemory(Code &b, mlir::Value x, mlir::Type stored);

} // namespace recurc
