// How a kernel finds its data. It gains a parameter for each address, stride or size that it uses.
#pragma once

#include "dialect/contract/Plan.h"
#include "dialect/plan/PlanOps.h"
#include "dialect/rec/Axes.h"
#include "lowering/support/BoundTensor.h"
#include "lowering/support/Code.h"

namespace recurc {

/// The tokens of one sequence. Each field is an i32.
struct Sequence {
  mlir::Value index, batch, start, length;
  /// The entry to use of a tensor that has one for each span.
  mlir::Value span;
  /// Those of the whole sequence, where this is a piece of it.
  mlir::Value wholeStart = start, wholeLength = length;
  /// With a pool: where its states lie, and an i1 that is false if it is to be left out.
  mlir::Value readSlot, writeSlot, isLive;
};

class Frame {
public:
  /// `declare` adds a parameter to the kernel and returns its value, a pointer or an i64.
  using Declare = std::function<mlir::Value(const Argument &, unsigned position)>;

  Frame(rec::FuncOp func, Code &b, Declare declare)
      : func(func), work(plan::Work::of(func)), axes(func), b(b), declare(std::move(declare)) {}

  mlir::Value argument(const Argument &argument);
  mlir::Value pointer(const BoundTensor &tensor);
  /// An i64, in elements.
  mlir::Value stride(const BoundTensor &tensor, rec::Axis axis);
  /// An i32.
  mlir::Value size(llvm::StringRef name);
  mlir::Value headCount() { return size(func.getHeadAxis()); }

  /// Entry `index` of `cu_seqlens`, clamped so that a wrong one reaches nothing out of bounds.
  mlir::Value sequenceStart(mlir::Value index);
  /// Its last entry.
  mlir::Value packedEnd() {
    return sequenceStart(size(isSegmented() ? kWholeCount : kSequenceCount));
  }
  /// Whether each segment of a sequence counts as a sequence.
  [[nodiscard]] bool isSegmented() const { return func->hasAttr(plan::kSegmentsAttribute); }
  /// Whether a sequence may start at any token, and end before its tensors do.
  [[nodiscard]] bool isRagged();
  Sequence sequence(mlir::Value index);
  /// The same, without narrowing it to the tokens between two checkpoints.
  Sequence wholeSequence(mlir::Value index);
  /// Spans of `tokens` are numbered as kSpanCount says. This finds a span's sequence.
  Sequence sequenceOfSpan(mlir::Value span, int tokens);
  /// The number of a sequence's first span. The index may be the count of sequences.
  mlir::Value firstSpan(mlir::Value index, int tokens);
  /// What the stage's blocks divide among them: sequences, or else spans.
  [[nodiscard]] Count pieces() const;
  /// One of those. For a sequence, `span` is its first.
  Sequence piece(mlir::Value index);
  /// A token's number in its whole sequence. `current` is counted in the piece, and null is zero.
  mlir::Value pickToken(rec::Pick pick, const Sequence &sequence, mlir::Value current);
  /// The entry of the tensor's head axis that a head, or its strip, uses.
  mlir::Value headEntry(const BoundTensor &tensor, mlir::Value head);
  /// The i64 offset of the sequence's first token, at a head unless that is null, and at the
  /// features that the tensor picks. If it picks tokens, that is the whole sequence's first.
  mlir::Value offset(const BoundTensor &tensor, const Sequence &sequence, mlir::Value head);

  /// Makes all that was emitted since the sequence was found depend on its being live.
  void skipUnlessLive(const Sequence &sequence);

  /// Entry `index` of `cu_seqlens` as it is, an i64.
  mlir::Value loadOffset(mlir::Value index);
  /// Null if the call has no such integer tensor.
  mlir::Type indexType(llvm::StringRef tensor);
  /// An i64. A vector has no column.
  mlir::Value loadIndex(llvm::StringRef tensor, mlir::Value row, mlir::Value column = {});
  /// An i32, which is negative for padding and for what lies outside the pool.
  mlir::Value loadSlot(llvm::StringRef tensor, mlir::Value row, mlir::Value column = {});
  /// An i1: whether the launch updates its states in place, as kInPlace says.
  mlir::Value isInPlace();
  /// Whether a sequence's final state has a slot of its own, or else replaces its last checkpoint.
  bool hasFinalSlot();
  /// How many columns of checkpoints a whole sequence has tokens for.
  mlir::Value reachedCheckpoints(const Sequence &sequence);
  /// Where the state lies after the first `columns` checkpoints, of which some may be padding.
  struct Checkpoint {
    mlir::Value tokens, slot;
  };
  Checkpoint lastCheckpoint(const Sequence &sequence, mlir::Value row, mlir::Value columns);

  rec::FuncOp func;
  plan::Work work;
  rec::AxisAnalysis axes;
  Kernel kernel;

private:
  /// The runtime's name for a size. In a loop over segments, the batch is the whole sequences, and
  /// the tokens are their segments.
  [[nodiscard]] std::string nameOfSize(llvm::StringRef name) const;
  /// The name that an axis has where the tensor is stored.
  [[nodiscard]] std::string storedAxis(const BoundTensor &tensor, rec::Axis axis) const;
  /// The row of the integer tensors for a sequence or a segment.
  mlir::Value rowOf(mlir::Value index);
  mlir::Value segmentLength(mlir::Value wholeLength);
  /// The tokens of a sequence or segment. The index may be their count.
  Sequence tokensOf(mlir::Value index);
  void findSlots(Sequence &sequence, mlir::Value row);
  /// Narrows the sequence to the tokens between two checkpoints.
  void takeLeg(Sequence &sequence, mlir::Value row);

  Code &b;
  Declare declare;
  llvm::SmallVector<mlir::Value> values;
};

} // namespace recurc
