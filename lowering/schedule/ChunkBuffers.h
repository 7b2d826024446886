// What a chunked kernel keeps in shared memory, found from its loop before any code is emitted. The
// cost model reads the sizes, and the roles read what they owe one another. `tile-allocate` later
// gives the buffers their offsets.
#pragma once

#include "lowering/schedule/ChunkSchedule.h"
#include "lowering/schedule/Sweeps.h"

#include <set>

namespace recurc::schedule {

enum class Area {
  Slot,    ///< one for each head and slot of the ring; without a ring, a chunk's image
  Vectors, ///< like Slot, but not rounded up to 1 KiB; for the small f32 vectors of a ring
  Group,   ///< one for each slot, which the block's heads share
  Block,   ///< one for each head of the scan's block
  Scan,    ///< with a ring, one for each scan warp
  Warp,    ///< one for each warp that prepares
};

struct ChunkBuffer {
  tile::BufferType type;
  Area area = Area::Slot;
  /// Equal numbers mean the same memory.
  int number = 0;
  /// The bytes of its area's earlier buffers. In an image, which two kernels must agree on, this is
  /// its offset.
  int start = 0;
  /// If it is a view: the memory that its number stands for, and its offset in that.
  tile::BufferType storage;
  int offset = 0;
};

/// Plain memory, for views to be taken of.
tile::BufferType wordsType(mlir::MLIRContext *context, int bytes);

/// Vectors along T: what each row of a matrix was multiplied by, and its reciprocal.
struct MatrixScales {
  ChunkBuffer narrow, restore;
};

class ChunkBuffers {
public:
  /// Of the schedule, only the rows, the heads, the supply, stacking, TMA and the store warp
  /// matter.
  ChunkBuffers(const ChunkProblem &problem, const ChunkSchedule &schedule);

  /// Rounded up to 1 KiB, the largest alignment of a buffer, so that `tile-allocate` needs no more.
  [[nodiscard]] int bytesOf(Area area) const;
  /// A slot of the ring, for all of the block's heads.
  [[nodiscard]] int slotBytes(const ChunkSchedule &schedule) const;
  /// The shared memory of a kernel with a ring: its block's area, its slots and its mbarriers.
  [[nodiscard]] int ringKernelBytes(const ChunkSchedule &schedule) const;
  /// That of a scan whose chunks an earlier kernel has prepared.
  [[nodiscard]] int scanKernelBytes(const ChunkSchedule &schedule) const;
  /// The part of that which holds the copy of a chunk's image.
  [[nodiscard]] int copiedImageBytes(const ChunkSchedule &schedule) const;

  //===--- What passes between roles ---===//

  /// All that the prepare role leaves for the scan.
  [[nodiscard]] llvm::SmallVector<ChunkBuffer> prepared() const;
  /// Inputs with tokens and features, as they are stored.
  llvm::MapVector<mlir::Value, ChunkBuffer> inputs;
  /// Those that the scan or the epilogue reads. Only the prepare role needs the others.
  llvm::DenseSet<mlir::Value> inputsOfScan;
  /// The names of the counts of groups of those in Area::Group.
  std::set<std::string> sharedGroups;
  /// The computed right operands of the scan's products, by the axis that the product sums over.
  /// They hold zeros past the end of that axis. With two parts, each is the sum of two matrices.
  llvm::MapVector<std::pair<mlir::Value, rec::Axis>, llvm::SmallVector<ChunkBuffer, 2>> operands;
  /// In a stacked schedule: the right operands of ChunkProblem::findTwoReads, as one matrix. Each
  /// is also among the inputs or the operands.
  ChunkBuffer stack;
  /// The f32 vectors along T or the key axis, and the scalars, that the scan reads.
  llvm::MapVector<mlir::Value, ChunkBuffer> vectors;
  /// In f16, each row of a matrix between tokens is scaled to a common size.
  llvm::MapVector<mlir::Value, MatrixScales> matrixScales;
  /// For the careful path: a scalar that is infinite if an inverse is large, and then the first
  /// token whose row of it is.
  ChunkBuffer alarm, firstLarge;
  /// What rounding has left out of each matrix that is made from an inverse.
  llvm::MapVector<mlir::Value, ChunkBuffer> remainders;
  /// Where the scan leaves each output that the store warp sends.
  llvm::MapVector<mlir::Operation *, ChunkBuffer> stored;
  /// What the scan leaves for the epilogue.
  llvm::MapVector<mlir::Value, ChunkBuffer> passed;

  //===--- What one role keeps to itself ---===//

  /// For each other output with tokens and rows, where the scan transposes it. With a ring, each
  /// warp has its own.
  llvm::DenseMap<mlir::Operation *, ChunkBuffer> transposed;
  /// With keys in parts: where warps add up their reads of the state, [row, part and T].
  ChunkBuffer partialReads;
  /// For each output of 16-bit states that TMA sends, where the scan puts them for that.
  llvm::DenseMap<mlir::Operation *, ChunkBuffer> sent;
  /// For each inverse, composition and matmul of the prepare role, where its operand passes
  /// through.
  llvm::DenseMap<mlir::Operation *, ChunkBuffer> scratch;
  /// For a composition that is taken in two parts of bf16, the same for the second part.
  llvm::DenseMap<mlir::Operation *, ChunkBuffer> lowScratch;
  /// With a ring: the prepare role's vectors along the keys that no chunk changes, such as a bias.
  /// From device memory, each panel of a sweep would wait for its own load.
  llvm::MapVector<mlir::Value, ChunkBuffer> invariants;
  /// Where a pair's right operand passes through, on a target that takes none from registers.
  ChunkBuffer passage;
  /// Where the prepare role keeps the vectors that it allocates as it needs them. The area's size
  /// includes an upper bound on those.
  Area spareArea;
  /// How many buffers are numbered above.
  int count = 0;

  Sweeps sweeps;

private:
  class Finder;

  std::array<int, 6> usedBytes{};
  bool hasEpilogue;
};

} // namespace recurc::schedule
