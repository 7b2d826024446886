// The code of a `rec.total`, which the CPU and the GPU share. The output is cut into *pieces* of a
// few neighbouring elements, and one thread adds up all the parts of a piece.
#pragma once

#include "lowering/kernel/Frame.h"

namespace recurc {

/// How a back end holds a piece of `width` elements in registers. Alignments are in bytes.
class Pieces {
public:
  virtual ~Pieces() = default;
  virtual mlir::Value zero(int width) = 0;
  virtual mlir::Value load(mlir::Value address, mlir::Type stored, int width, int alignment) = 0;
  virtual void store(mlir::Value piece, mlir::Value address, mlir::Type stored, int width,
                     int alignment) = 0;
};

/// Sets the kernel's grid to one block for each `workers` pieces of the output, and emits the sum
/// of piece number `index`, an i64 that may lie past the end. Parts are added in a fixed order.
void emitSumOfPiece(Frame &frame, Code &b, mlir::Value index, int workers, Pieces &pieces);

} // namespace recurc
