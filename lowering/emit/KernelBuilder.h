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
  /// Takes the block's next coordinate, which runs to `count`. The first varies fastest.
  Value takeBlockIndex(Value count);
  /// What is left of the block's number.
  Value lastBlockIndex() { return block; }

  /// A position in a tensor, within `sequence`. Unless `isAligned`, origins other than the head's
  /// may be any number.
  Value window(const BoundTensor &tensor, const Origins &origins, bool isAligned = true);

  /// `size` f32 words along the axis "word", aligned to 16 bytes.
  Value wordWindow(Value pointer, Value offset, Value size);

  // Slabs.cpp
  /// Makes the block take one slab, as Kernel::savedBytes says. Its first `threads` carry states.
  void stagger(int threads);
  /// Memory of this thread's own, which lasts from one slab to the next, in runs of so many words.
  Value savedWindow(int firstWord, int run);

  /// Reports that the schedule cannot be emitted. The caller may go on, and `finish` then fails.
  void fail(const llvm::Twine &reason);
  /// Ends the kernel, and replaces the variant's function by its launch.
  mlir::LogicalResult finish();

  const Target &target;
  /// What each thread saves between slabs, and how many do.
  int savedWords = 0, savingThreads = 0;
  /// Which slab a staggered block takes. Otherwise it is null.
  Value slab;
  mlir::gpu::GPUFuncOp function;
  Code b;
  Frame frame;
  rec::AxisAnalysis &axes;
  Sequence sequence;
  /// The axes along which the tiles now being made are known to lie within their tensors.
  AxisSet inside;

private:
  void reserveSavedWords();

  plan::VariantOp variant;
  bool hasFailed = false;
  Value block, wholeBlock;
};

} // namespace recurc::emit
