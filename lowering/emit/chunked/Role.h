// What the roles of a chunked kernel have in common. ChunkSchedule.h introduces the roles, and
// ChunkBuffers.h lists the buffers through which they pass values to one another.
#pragma once

#include "lowering/emit/DecayEmitter.h"
#include "lowering/schedule/ChunkBuffers.h"

#include <map>

namespace recurc::emit {

using schedule::Area;
using schedule::ChunkBuffer;
using schedule::ChunkBuffers;
using schedule::ChunkProblem;
using schedule::ChunkSchedule;
using schedule::kPanelKeys;
using schedule::MatrixScales;
using schedule::Padding;
using schedule::Product;
using schedule::Supply;

/// The kernel that is being emitted.
struct ChunkedKernel {
  KernelBuilder &kernel;
  const ChunkProblem &problem;
  const ChunkSchedule &schedule;
  const ChunkBuffers &buffers;
  /// The instruction of the scan's products.
  const MatrixInstruction &instruction;
  /// The distance in bytes between two images.
  int imageBytes = buffers.bytesOf(Area::Slot);

  /// The mbarriers through which a slot goes round: load → prepare → scan → load. `freed` lets the
  /// load warp refill a slot. It is the same ring as `scanned`, unless an epilogue or the store
  /// warp reads the slot after the scan.
  tile::RingAttr loaded, prepared, scanned, freed;
  /// The block's first head and its first row.
  Origins origins;
  /// How many chunks the block takes, how many earlier slabs have taken (null unless the kernel is
  /// staggered), and how many the whole sequence has.
  Value chunks, skipped, allChunks;
  /// In a cluster: 0 or 1, the first of the chunks that this block prepares.
  Value rank;
  /// Without a ring: the image of the head's first chunk.
  Value images;
  /// The buffer to which the scan copies each chunk's image, if it does.
  Value copiedImage;
  /// The `tile.alloc` of each buffer that has been used, by its number.
  std::map<int, Value> allocs;
  int bufferCount = buffers.count;
};

/// Each emits its role at the builder's insertion point.
void emitScanRole(ChunkedKernel &chunked, Value warp);
void emitPrepareRole(ChunkedKernel &chunked, Value warp);
void emitLoadRole(ChunkedKernel &chunked);
void emitStoreRole(ChunkedKernel &chunked);
/// Emits the epilogue of the chunk that the scan took in this step. The scan's warps run it.
void emitEpilogue(ChunkedKernel &chunked, Value step);
/// Without a ring: emits the preparation of the chunk with this number, by one warp.
void emitPreparation(ChunkedKernel &chunked, Value chunk, Value warp);
/// Adds to the scan's loop the copies of each chunk's image and inputs.
void emitChunkCopies(ChunkedKernel &chunked, mlir::scf::ForOp loop);

class Role : public DecayEmitter {
public:
  explicit Role(ChunkedKernel &chunked);

protected:
  /// Points the current scope at the tokens of this step of the loop, and at their slot or image. A
  /// reverse loop takes the last chunk in step 0.
  void enterChunk(Value step);
  /// For a role that copies: enters each chunk in turn, and calls `copy` with its step and with
  /// whether TMA may copy it.
  void forEachChunk(llvm::function_ref<void(Value step, bool mayUseMaps)> copy);
  /// Ends the role's part in a step. A slot is freed for both blocks of a cluster at once.
  void arrive(tile::RingAttr ring, Value step);
  /// Points the current scope at this one of the block's heads.
  void enterHead(Value number);
  /// One in Area::Slot lies in the current slot or image.
  Value view(ChunkBuffer buffer);
  /// A tile of an input with T: from the slot if there is one, and otherwise from device memory.
  Value inputTile(Value input, Value column, LayoutAttr layout);
  /// Looks a buffer up in a table of ChunkBuffers. A missing entry is a bug in the compiler.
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
  Value load(ChunkBuffer buffer, Value column, LayoutAttr layout);
  /// One warp copies 16 rows of a chunk's tokens from this column of a buffer to an output, at the
  /// current origins.
  void copyToOutput(rec::OutputOp output, Value buffer, Value column);
  /// Rounds an f32 tile to the type that the tensor cores multiply, unless it has that type.
  Value asOperand(Value tile);
  /// The same, widened to f32 again.
  Value rounded(Value tile);
  /// The condition of a branch whose code is kept out of the loop's way.
  Value rarely(Value condition) {
    return b.make<mlir::LLVM::ExpectOp>(condition, b.integer(0, b.getI1Type()));
  }
  /// Powers of two, one for each row of a tile. `narrow` brings the row into the range of f16, and
  /// `restore` is its reciprocal.
  struct RangeScales {
    Value narrow, restore;
  };
  RangeScales rangeScales(Value tile, Axis along);
  /// The tile times the scales, which lack one of its axes. Null stands for ones.
  Value scaleRows(Value tile, Value scales);
  LayoutAttr fragment(Axis rowAxis, int rows, Axis columnAxis, int columns);
  bool isPadded(Axis axis) override;
  /// Also true of decays, whose factors are 1 on padding, and of per-token scalars, which are read
  /// from vectors that hold zeros there.
  bool isFiniteOnPadding(Value value, Axis axis) override;
  /// The f32 tiles that stand for this one as an operand: itself, or with `twoParts` a high part
  /// with the 8 bits of bf16 and the remainder. The product of two remainders is left out. If both
  /// high parts were truncated, that term would always have the sign of the whole product, and bias
  /// the sum. So one side of each product sets `isRounded`, which rounds its high part to nearest.
  Code::Values partsOf(Value tile, bool isRounded);
  /// The high part and the remainder, even where the stage's other operands have one part.
  Code::Values splitInTwo(Value tile, bool isRounded);

  // Care.cpp
  /// A tile with zeros for its entries that are not finite, and for each of its columns the first
  /// token that one of those reaches through a matrix with this `blockOfZeros`.
  struct Finite {
    Value tile, first;
  };
  Finite takeFinite(Value tokens, int block, bool isTransposed = false);
  /// Each token's place in the order in which a product with a matrix, or with its transpose, takes
  /// values from one token to another.
  Value placesInOrder(LayoutAttr layout, bool isTransposed);
  /// The tile with NaN from that token on.
  Value spoilFrom(Value first, Value tokens, bool isTransposed = false);

  Value paddedFactor(Value factor, LayoutAttr layout) override;

  ChunkedKernel &chunked;
  const ChunkProblem &problem;
  const ChunkSchedule &schedule;
  const ChunkBuffers &buffers;
  const Axis key, row;
  /// The step of the loop that the role is in, its image, and which of the block's heads it is at.
  Value currentStep, image, currentHead;
  /// The warp's number in its role, where it has buffers of its own.
  Value ownWarp;
  /// Whether this role finds the chunk's buffers and inputs in shared memory. Otherwise it uses the
  /// image and the input tensors in device memory.
  bool hasSlot;

private:
  /// The buffer's `tile.alloc`, which its first use puts at the start of the kernel.
  Value allocate(ChunkBuffer buffer);
  /// The step that picks the role's current copy of an area's buffers. Null if there is only one.
  Value copyOf(Area area);
};

} // namespace recurc::emit
