// What the roles of a chunked kernel have in common. ChunkSchedule.h introduces them, and
// ChunkBuffers says what each owes the others.
#pragma once

#include "lowering/emit/TileEmitter.h"
#include "lowering/schedule/ChunkBuffers.h"

namespace recurc::emit {

using schedule::Area;
using schedule::ChunkBuffers;
using schedule::ChunkProblem;
using schedule::ChunkSchedule;
using schedule::kPanelKeys;
using schedule::MatrixScales;
using schedule::Padding;
using schedule::Placement;
using schedule::Product;
using schedule::Supply;

/// The kernel that is being emitted.
struct ChunkedKernel {
  KernelBuilder &kernel;
  const ChunkProblem &problem;
  const ChunkSchedule &schedule;
  const ChunkBuffers &buffers;
  /// That of the scan's products.
  const MatrixInstruction &instruction;
  /// The distance between two slots, or between two images.
  int slotBytes = buffers.bytesOf(Area::Slot);

  /// `freed` is `scanned`, unless an epilogue comes between them.
  tile::RingAttr loaded, prepared, scanned, freed;
  Origins origins;
  /// The chunks that the block takes, those of earlier slabs, and all of its sequence's.
  Value chunks, skipped, allChunks;
  /// Without a ring: the image of the head's first chunk, and where a preparing warp's area starts.
  Value images, warpAreaOffset;
};

/// Each emits its role at the builder's insertion point.
void emitScanRole(ChunkedKernel &chunked, Value warp);
void emitPrepareRole(ChunkedKernel &chunked, Value warp);
void emitLoadRole(ChunkedKernel &chunked);
/// The scan's warps finish the chunk of this step.
void emitEpilogue(ChunkedKernel &chunked, Value step);
/// One warp prepares the chunk with this number.
void emitPreparation(ChunkedKernel &chunked, Value chunk);
/// Adds to the scan's loop the copies of each chunk's image and inputs.
void emitChunkCopies(ChunkedKernel &chunked, mlir::scf::ForOp loop);

class Role : public TileEmitter {
public:
  explicit Role(ChunkedKernel &chunked);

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
  Value view(Placement place);
  /// A tile of an input with T, from the stage if it is there.
  Value inputTile(Value input, Value column, LayoutAttr layout);
  /// Where the kernel keeps something. It is a fault of the compiler if the table lacks it.
  template <class Table, class Key>
  auto find(const Table &table, const Key &key) {
    if (!table.contains(key))
      missBuffer();
    return table.lookup(key);
  }
  void missBuffer() {
    kernel.fail("the schedule of this stage lacks a buffer that its kernel needs");
  }
  /// Whether the value is an input that the tensor cores can take as it is stored.
  bool isStoredOperand(Value value, Axis axis);
  Value load(Placement place, Value column, LayoutAttr layout);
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

  ChunkedKernel &chunked;
  const ChunkProblem &problem;
  const ChunkSchedule &schedule;
  const ChunkBuffers &buffers;
  const Axis key, row;
  Value slotOffset, image;
  /// Whether this role finds the stage, inputs included, in shared memory.
  bool hasSlot;
};

} // namespace recurc::emit
