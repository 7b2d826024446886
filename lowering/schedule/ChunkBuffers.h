// What a chunked kernel keeps in shared memory, found from its loop before any code is emitted. The
// cost model reads the sizes, and the roles read what they owe one another, and where.
#pragma once

#include "lowering/schedule/ChunkSchedule.h"
#include "lowering/schedule/Sweeps.h"

namespace recurc::schedule {

enum class Area {
  Slot,  ///< one for each slot of the ring; without a ring, a chunk's image
  Block, ///< once for the scan's block
  Warp,  ///< without a ring, one for each warp of the kernel that prepares
};

struct Placement {
  tile::BufferType type;
  Area area = Area::Slot;
  /// In bytes, from the start of the area.
  int offset = 0;
};

/// Vectors along T: what each row of a matrix was multiplied by, and its reciprocal.
struct MatrixScales {
  Placement narrow, restore;
};

class ChunkBuffers {
public:
  /// Of the schedule, only the rows and the supply matter.
  ChunkBuffers(const ChunkProblem &problem, const ChunkSchedule &schedule);

  /// Each area is a multiple of 1 KiB, which keeps the swizzled matrices of the next one aligned.
  [[nodiscard]] int bytesOf(Area area) const;
  /// The shared memory of a kernel with a ring: its block's area, its slots and its mbarriers.
  [[nodiscard]] int ringKernelBytes(const ChunkSchedule &schedule) const;
  /// That of a scan whose chunks an earlier kernel has prepared.
  [[nodiscard]] int scanKernelBytes(const ChunkSchedule &schedule) const;

  //===--- What passes between roles ---===//

  /// Inputs with tokens and features, as they are stored.
  llvm::MapVector<mlir::Value, Placement> inputs;
  /// The computed right operands of the scan's products, by the axis that the product sums over.
  /// They hold zeros past the end of that axis. With two parts, each is the sum of two matrices.
  llvm::MapVector<std::pair<mlir::Value, rec::Axis>, llvm::SmallVector<Placement, 2>> operands;
  /// The f32 vectors along T or the key axis, and the scalars, that the scan reads.
  llvm::MapVector<mlir::Value, Placement> vectors;
  /// In f16, each row of a matrix between tokens is scaled to a common size.
  llvm::MapVector<mlir::Value, MatrixScales> matrixScales;
  /// What the scan leaves for the epilogue.
  llvm::MapVector<mlir::Value, Placement> passed;

  //===--- What one role keeps to itself ---===//

  /// For each output with tokens and rows, where the scan transposes it.
  llvm::DenseMap<mlir::Operation *, Placement> transposed;
  /// For each inverse, composition and matmul of the prepare role, where its operand passes
  /// through.
  llvm::DenseMap<mlir::Operation *, Placement> scratch;
  /// Where a pair's right operand passes through, on a target that takes none from registers.
  Placement passage;
  /// Vectors along T, which the prepare role takes as it needs them. This is an upper bound.
  llvm::SmallVector<Placement> spareVectors;

  Sweeps sweeps;

private:
  class Finder;

  std::array<int, 3> usedBytes{};
  bool hasEpilogue;
};

inline constexpr int kMbarrierBytes = 8;

} // namespace recurc::schedule
