// The chunked kernel. Three roles work one behind another over a ring of stages in shared memory:
//   load     one warp fills a stage with a chunk's input tiles;
//   prepare  warps take chunks in turn, and compute all that lacks the row axis;
//   scan     each warp carries 16 rows of the state through every chunk.
// The roles are emitted from last to first, and each supplies what the later ones asked for.
// Where warps cannot wait for one another, prepare and scan are two kernels instead.
#pragma once

#include "lowering/emit/TileEmitter.h"
#include "lowering/schedule/ChunkProblem.h"

#include "llvm/ADT/MapVector.h"

namespace recurc::schedule {

/// How a chunk reaches the scan.
enum class Supply {
  Ring,   ///< from the other roles of its block
  Copied, ///< from an earlier kernel, through shared memory
  Direct, ///< from an earlier kernel, in device memory
};

struct ChunkSchedule {
  Supply supply = Supply::Ring;
  int chunk = 16;
  /// The rows of the state that one block carries.
  int rows = 64;
  int stages = 1, prepareWarps = 1, blocksPerProcessor = 1;
  /// What each scan thread takes from the other roles, which must then be whole warpgroups.
  int borrowedRegisters = 0;
  /// The instruction of the scan's products.
  tile::Atom atom = tile::Atom::Warp;
  bool usesTensorMaps = false, isStaggered = false;

  [[nodiscard]] int scanWarps() const { return rows / kRowsPerWarp; }
  /// What the scan's threads copy at once.
  [[nodiscard]] int copyBytes() const { return scanWarps() * kWarpSize * 16; }
  [[nodiscard]] int threads() const { return (scanWarps() + prepareWarps + 1) * kWarpSize; }
};

struct Slot {
  BufferType type;
  int offset = 0;
  /// Otherwise it belongs to a chunk's stage.
  bool isCommon = false;
};

/// Vectors along T: what each row of a matrix was multiplied by, and its reciprocal.
struct MatrixScales {
  Slot narrow, restore;
};

/// Hands out shared memory, with matrices first so that their alignment wastes none.
class Arena {
public:
  /// Small buffers go after `matrixBytes`, which an earlier attempt has measured.
  explicit Arena(int matrixBytes = 0) : vectorStart(matrixBytes) {}

  Slot allocate(BufferType type) {
    bool isMatrix = type.getRows() > 1;
    int &used = isMatrix ? matrixBytes : vectorBytes;
    auto offset = static_cast<int>(llvm::alignTo(used, type.alignment()));
    used = offset + type.bytes();
    return {type, offset + (isMatrix ? 0 : vectorStart)};
  }
  [[nodiscard]] int bytes() const {
    return static_cast<int>(llvm::alignTo(matrixBytes + vectorBytes, 1024));
  }

  int matrixBytes = 0;

private:
  int vectorStart, vectorBytes = 0;
};

struct Pipeline {
  KernelBuilder &kernel;
  const ChunkProblem &problem;
  ChunkSchedule schedule;
  /// One stage, and what the block has once.
  Arena stage, common;
  /// Where the stages start, and the distance between them.
  int stageStart = 0, stageBytes = 0;
  /// `freed` is `scanned`, unless an epilogue comes between them.
  tile::RingAttr loaded, prepared, scanned, freed;
  Origins origins;
  /// The steps that the block takes, those of earlier slabs, and all of its sequence's.
  Value chunks, skipped, allChunks;
  /// Between two kernels: the image of the head's first chunk, and where a warp's common slots
  /// start.
  Value images, commonOffset;

  /// Inputs as they are stored.
  llvm::MapVector<Value, Slot> inputs;
  /// Right operands of the scan's products, with zeros past the end of the axis that is summed.
  /// In a split stage, each is the sum of two parts.
  llvm::MapVector<std::pair<Value, Axis>, llvm::SmallVector<Slot, 2>> operands;
  /// Slots of operands that are written only after every input's panel has been read. Until then,
  /// each may hold an input, which leaves room for more stages.
  llvm::SmallVector<Slot> idle;
  /// f32 vectors along T or the key axis, and scalars.
  llvm::MapVector<Value, Slot> vectors;
  /// In f16, the rows of each matrix between tokens are stored at a common size.
  llvm::MapVector<Value, MatrixScales> matrixScales;
  /// What the scan leaves for the epilogue.
  llvm::MapVector<Value, Slot> passed;
};

/// Each emits its role at the builder's insertion point.
void emitScanRole(Pipeline &pipeline, Value warp);
void emitPrepareRole(Pipeline &pipeline, Value warp);
void emitLoadRole(Pipeline &pipeline);
/// The scan's warps finish the chunk of this step.
void emitEpilogue(Pipeline &pipeline, Value step);
/// One warp prepares the chunk with this number.
void emitPreparation(Pipeline &pipeline, Value chunk);
/// Adds to the scan's loop the copies of all that it has asked for.
void emitChunkCopies(Pipeline &pipeline, mlir::scf::ForOp loop);
/// Gives the block its rows, its head and its sequence.
void locateScanBlock(Pipeline &pipeline);
std::optional<Obstacle> scheduleChunkPair(ChunkProblem problem, ChunkSchedule schedule,
                                          const Target &target, Plan &plan);

/// Rewrites the loop, so that the computed operands with the key axis fit the range of f16.
void scaleOperandsForF16(const ChunkProblem &problem);

class Role : public TileEmitter {
public:
  explicit Role(Pipeline &pipeline);

protected:
  /// The products of a factor within aligned blocks of tokens: from the block's start through each
  /// token, the same without that token, from after it to the block's end, and over the whole
  /// block. `other` is the product over the half of the block that the token is not in.
  struct Blocks {
    Value head, before, tail, total, other;
  };
  /// Tiles that one value has beside its own.
  enum Part { kDecayMatrix = 1, kEarlyDecayMatrix, kBlocks };

  /// Moves the current scope to the chunk and the stage of this step.
  void enterChunk(Value step);
  Value view(Slot slot);
  Slot commonSlot(BufferType type);
  /// For what only this role reads back.
  Slot ownSlot(BufferType type);
  BufferType vectorType(AxisSet has);
  /// A tile of an input with T, from the stage if it is there.
  Value inputTile(Value input, Value column, LayoutAttr layout);
  BufferType matrixType(mlir::Type element, Axis columnAxis, int columns);
  Slot inputSlot(Value input);
  Slot vectorSlot(Value value);
  /// Whether the value is an input that the tensor cores can take as it is stored.
  bool isStoredOperand(Value value, Axis axis);
  Value load(Slot slot, Value column, LayoutAttr layout);
  /// An f32 tile, as the tensor cores take it.
  Value asOperand(Value tile);
  /// Powers of two, one for each row of a tile, that bring it into the range of f16 and back.
  struct RangeScales {
    Value narrow, restore;
  };
  RangeScales rangeScales(Value tile, Axis along);
  /// The tile times the scales, which lack one of its axes. Null stands for ones.
  Value scaleRows(Value tile, Value scales);
  LayoutAttr fragment(Axis rowAxis, int rows, Axis columnAxis, int columns);
  bool isPadded(Axis axis) override;
  /// A token's scalars reach wider tiles through vectors, which hold zeros past the end.
  bool isFiniteOnPadding(Value value, Axis axis) override;
  /// The f32 tiles that add up to this one as operands: itself, or two in a split stage. Where only
  /// one side of a product rounds its first part, the product of the second parts has no bias.
  Code::Values partsOf(Value tile, bool isRounded);

  /// Each token's place along T or T' in the order of the loop.
  Value orderAlong(Axis axis, LayoutAttr layout);
  Value isLaterHalf(int distance, LayoutAttr layout);
  Value paddedFactor(Value factor, LayoutAttr layout);
  Blocks blocksOf(Value factor, LayoutAttr layout, int length);
  /// `layout` has T and the factor's axes.
  Value produceDecay(chunk::DecayOp decay, LayoutAttr layout);

  Pipeline &pipeline;
  const ChunkProblem &problem;
  const ChunkSchedule &schedule;
  const Axis key, row;
  Value stageOffset, image;
  /// Whether this role finds the stage, inputs included, in shared memory.
  bool isStaged;
};

} // namespace recurc::schedule
