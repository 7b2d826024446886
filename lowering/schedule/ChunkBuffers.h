// What a chunked kernel keeps in shared memory, found from its loop before any code is emitted. The
// cost model reads the sizes, and the roles read what they owe one another. `tile-allocate` later
// gives the buffers their offsets.
#pragma once

#include "lowering/schedule/ChunkSchedule.h"
#include "lowering/schedule/Sweeps.h"

namespace recurc::schedule {

enum class Area {
  Slot,  ///< one for each slot of the ring; without a ring, a chunk's image
  Block, ///< once for the scan's block
  Warp,  ///< without a ring, one for each warp of the kernel that prepares
};

struct ChunkBuffer {
  tile::BufferType type;
  Area area = Area::Slot;
  /// Equal numbers mean the same memory.
  int number = 0;
  /// The bytes of its area's earlier buffers. In an image, which two kernels must agree on, this is
  /// its offset.
  int start = 0;
};

/// Vectors along T: what each row of a matrix was multiplied by, and its reciprocal.
struct MatrixScales {
  ChunkBuffer narrow, restore;
};

class ChunkBuffers {
public:
  /// Of the schedule, only the rows, the supply and the use of TMA matter.
  ChunkBuffers(const ChunkProblem &problem, const ChunkSchedule &schedule);

  /// Rounded up to 1 KiB, the largest alignment of a buffer, so that `tile-allocate` needs no more.
  [[nodiscard]] int bytesOf(Area area) const;
  /// The shared memory of a kernel with a ring: its block's area, its slots and its mbarriers.
  [[nodiscard]] int ringKernelBytes(const ChunkSchedule &schedule) const;
  /// That of a scan whose chunks an earlier kernel has prepared.
  [[nodiscard]] int scanKernelBytes(const ChunkSchedule &schedule) const;
  /// The part of that which holds the copy of a chunk's image.
  [[nodiscard]] int copiedImageBytes(const ChunkSchedule &schedule) const;

  //===--- What passes between roles ---===//

  /// Inputs with tokens and features, as they are stored.
  llvm::MapVector<mlir::Value, ChunkBuffer> inputs;
  /// The computed right operands of the scan's products, by the axis that the product sums over.
  /// They hold zeros past the end of that axis. With two parts, each is the sum of two matrices.
  llvm::MapVector<std::pair<mlir::Value, rec::Axis>, llvm::SmallVector<ChunkBuffer, 2>> operands;
  /// The f32 vectors along T or the key axis, and the scalars, that the scan reads.
  llvm::MapVector<mlir::Value, ChunkBuffer> vectors;
  /// In f16, each row of a matrix between tokens is scaled to a common size.
  llvm::MapVector<mlir::Value, MatrixScales> matrixScales;
  /// What the scan leaves for the epilogue.
  llvm::MapVector<mlir::Value, ChunkBuffer> passed;

  //===--- What one role keeps to itself ---===//

  /// For each output with tokens and rows, where the scan transposes it.
  llvm::DenseMap<mlir::Operation *, ChunkBuffer> transposed;
  /// For each output of 16-bit states that TMA sends, where the scan puts them for that.
  llvm::DenseMap<mlir::Operation *, ChunkBuffer> sent;
  /// For each inverse, composition and matmul of the prepare role, where its operand passes
  /// through.
  llvm::DenseMap<mlir::Operation *, ChunkBuffer> scratch;
  /// Where a pair's right operand passes through, on a target that takes none from registers.
  ChunkBuffer passage;
  /// Where the prepare role keeps the vectors that it allocates as it needs them. The area's size
  /// includes an upper bound on those.
  Area prepareArea;
  /// How many buffers are numbered above.
  int count = 0;

  Sweeps sweeps;

private:
  class Finder;

  std::array<int, 3> usedBytes{};
  bool hasEpilogue;
};

} // namespace recurc::schedule
