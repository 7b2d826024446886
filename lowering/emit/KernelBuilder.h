// Builds the `gpu.func` of one variant, and the `plan.kernel` that launches it.
#pragma once

#include "dialect/tile/TileOps.h"
#include "lowering/kernel/Frame.h"
#include "lowering/plan/Launches.h"
#include "lowering/target/Target.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"

namespace recurc::emit {

using mlir::StringAttr;
using mlir::Value;
using rec::Axis;
using rec::AxisSet;
using tile::BufferType;
using tile::LayoutAttr;

/// Where a tile starts along each axis, as an i32. Null is zero.
using Origins = std::array<Value, rec::kFirstFeature + rec::kMaxFeatures>;

class KernelBuilder {
public:
  /// Adds a function to the module's `gpu.module`, which it makes if there is none.
  KernelBuilder(plan::VariantOp variant, const std::string &name, int threads,
                const Target &target);

  StringAttr nameOf(Axis axis) { return b.getStringAttr(axes.name(axis)); }
  /// The size of a feature axis.
  [[nodiscard]] int sizeOf(Axis axis) const { return static_cast<int>(axes.size(axis)); }
  /// The size of any axis but B, as an i32.
  Value endOf(Axis axis);
  Value threadIndex();
  /// The grid is one-dimensional, and a block's number is decoded one coordinate at a time, fastest
  /// first. This takes the next coordinate, which is below `count`.
  Value takeBlockIndex(Value count);
  /// The slowest coordinate: what takeBlockIndex has left of the block's number.
  Value lastBlockIndex() { return block; }

  /// A `tile.window` at these origins of a tensor, bounded by `sequence`. With `isAligned`, the
  /// origins are multiples of the vector width. Without it, only the head's is known to be. With
  /// `mayOverrun`, the last vector of a row may reach into a buffer's padding, which holds
  /// anything.
  Value window(const BoundTensor &tensor, const Origins &origins, bool isAligned = true,
               bool mayOverrun = false);
  /// The axis along which such a window does overrun, if it does.
  std::optional<Axis> overrunAxis(const BoundTensor &tensor);

  /// What TMA needs to copy a buffer of this type at these origins of a tensor, `rows` at a time.
  struct Box {
    Value map;
    Code::Values coordinates;
  };
  Box box(const BoundTensor &tensor, BufferType type, const Origins &origins, int rows);

  /// A window on `size` contiguous f32 words, along an axis named "word". It is aligned to runs
  /// of `width` of them.
  Value wordWindow(Value pointer, Value offset, Value size,
                   int width = kWidestAccessBytes / kF32Bytes);

  /// The stage's buffers whose names start with this.
  llvm::SmallVector<plan::BufferOp> findBuffers(llvm::StringRef prefix) {
    return plan::findBuffers(variant, prefix);
  }
  Value addressOf(plan::BufferOp buffer) {
    return frame.argument({Argument::Kind::Pointer, buffer.getName().str()});
  }

  /// In a watched kernel: where this head of the sequence records the levels of a value. The first
  /// call for a value gives it a site. See support/Magnitudes.h.
  Value levelsOf(Value value, int tag, Value head);

  /// A buffer in shared memory that lasts for the whole kernel. `tile-allocate` places it.
  tile::AllocOp allocate(BufferType type, llvm::StringRef ring = {}, int slots = 1);

  /// Whether the kernel may run beside another variant of its stage. See kLeastLead.
  [[nodiscard]] bool mayTakeLeader() const;

  /// Makes the block take one slab of its sequence, as Kernel::savedBytes describes. Only its first
  /// `threads` threads hold states that must be saved.
  void stagger(int threads);
  /// Where this thread saves a tile from one slab to the next. `firstWord` counts the words that it
  /// saves before this tile, and it moves `run` words in one access.
  Value savedWindow(int firstWord, int run);

  /// The address of this block's scratch memory, of so many bytes. See kScratchPrefix.
  Value scratch(int64_t bytes);

  /// Reports that the schedule cannot be emitted. The caller may go on, and `finish` then fails.
  void fail(const llvm::Twine &reason);
  /// Ends the kernel, and replaces the variant's function by its launch.
  mlir::LogicalResult finish();

  const Target &target;
  /// How many words each thread saves between slabs, and how many threads do so.
  int savedWords = 0, savingThreads = 0;
  /// Which slab a staggered block takes. Otherwise it is null.
  Value slab;
  mlir::gpu::GPUFuncOp function;
  Code b;
  Frame frame;
  rec::AxisAnalysis &axes;
  Sequence sequence;
  /// The axes along which the tiles now being emitted are known to be in bounds, and need no masks.
  AxisSet inside;

private:
  void reserveSavedWords();
  /// Adds a buffer to the stage, with these counts of words for each block.
  void reserveForBlocks(const std::string &name, llvm::ArrayRef<Count> counts);

  plan::VariantOp variant;
  bool hasFailed = false;
  int64_t scratchBytes = 0;
  /// The site of each watched value, as an operand or as a result.
  llvm::DenseMap<std::pair<Value, int>, int64_t> sites;
  /// What is left to decode of the block's number, and all of it.
  Value block, wholeBlock;
};

} // namespace recurc::emit
