// Between a tensor's storage type and the type that the CPU computes in.
#pragma once

#include "lowering/kernel/Total.h"

namespace recurc::cpu {

/// How a stored element is loaded. bf16 moves as an integer, since not every system library has the
/// routines that LLVM would call for it.
mlir::Type memoryType(mlir::Type stored);
/// Both take scalars or vectors.
mlir::Value fromMemory(Code &b, mlir::Value x, mlir::Type real);
mlir::Value toMemory(Code &b, mlir::Value x, mlir::Type stored);

class VectorPieces : public Pieces {
public:
  VectorPieces(Code &b, mlir::Type real) : b(b), real(real) {}

  mlir::Value zero(int width) override;
  mlir::Value load(mlir::Value address, mlir::Type stored, int width, int alignment) override;
  void store(mlir::Value piece, mlir::Value address, mlir::Type stored, int width,
             int alignment) override;

private:
  Code &b;
  mlir::Type real;
};

} // namespace recurc::cpu
