// How a kernel finds its data, on the CPU and on a GPU: its arguments, its sequence's tokens, and
// its offsets in tensors. The kernel gains a parameter for each address, stride or size when it
// first uses it, so parameters come in the order of first use.
#pragma once

#include "dialect/contract/Plan.h"
#include "dialect/plan/PlanOps.h"
#include "dialect/rec/Axes.h"
#include "lowering/support/BoundTensor.h"
#include "lowering/support/Code.h"
#include "lowering/support/Types.h"

namespace recurc {

/// The tokens of one sequence or work item. Each field is an i32 unless it says otherwise.
struct Sequence {
  /// The sequence's number, its entry along B in tensors with tokens (0 if they are packed), and
  /// its range along T.
  mlir::Value index, batch, start, length;
  /// The entry to use of a tensor that has one for each span.
  mlir::Value span;
  /// The start and length of the whole sequence, where this is one span of it.
  mlir::Value wholeStart = start, wholeLength = length;
  /// With a pool, the state slots of its initial and final state; and an i1 that is false if the
  /// kernel is to skip it. Each may be null.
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
  /// The name that an axis has where the tensor is stored.
  [[nodiscard]] std::string storedAxis(const BoundTensor &tensor, rec::Axis axis) const;
  /// An i64, in elements.
  mlir::Value stride(const BoundTensor &tensor, rec::Axis axis);
  /// An i32.
  mlir::Value size(llvm::StringRef name);
  mlir::Value headCount() { return size(func.getHeadAxis()); }

  /// Entry `index` of `cu_seqlens`, clamped so that a wrong one reaches nothing out of bounds.
  mlir::Value sequenceStart(mlir::Value index);
  /// The last entry of `cu_seqlens`, clamped likewise.
  mlir::Value packedEnd() {
    return sequenceStart(size(isSegmented() ? kWholeCount : kSequenceCount));
  }
  /// Whether each segment of a sequence counts as a sequence.
  [[nodiscard]] bool isSegmented() const { return func->hasAttr(plan::kSegmentsAttribute); }
  /// Whether a sequence may start at any token, and end before its tensors do.
  [[nodiscard]] bool isRagged();
  /// The sequence with this number. With checkpoints, only the tokens between the two that this run
  /// of the plan lies between; see kLeg. A stage with plan::kRepeatedAttribute skips the sequences
  /// that do not need it.
  Sequence sequence(mlir::Value index);
  /// The same, without narrowing it to the tokens between two checkpoints.
  Sequence wholeSequence(mlir::Value index);
  /// Whether the stage has plan::kRepeatedAttribute, and its buffer one number for all sequences.
  bool isRepeatedAsWhole();
  /// In a stage with plan::kRepeatedAttribute, an i1: whether this sequence needs the stage.
  mlir::Value isRepeated(mlir::Value index);
  /// Spans of `tokens` are numbered as kSpanCount says. This finds a span's sequence.
  Sequence sequenceOfSpan(mlir::Value span, int tokens);
  /// The number of a sequence's first span. The index may be the count of sequences.
  mlir::Value firstSpan(mlir::Value index, int tokens);
  /// The number of *work items* that the stage's blocks divide among them. An item is a span in a
  /// parallel stage, and otherwise a sequence.
  [[nodiscard]] Count workItems() const;
  /// The work item with this number. If it is a sequence, `span` is its first span.
  Sequence workItem(mlir::Value index);
  /// An i1: whether this launch takes the sequence at this place of kWorkList. See kLeastLead.
  mlir::Value takesPlace(mlir::Value place);
  /// The picked token's number in its whole sequence. `current` counts from the start of the work
  /// item, and null stands for zero.
  mlir::Value pickToken(rec::Pick pick, const Sequence &sequence, mlir::Value current);
  /// The entry of the tensor's head axis that a head, or its strip, uses.
  mlir::Value headEntry(const BoundTensor &tensor, mlir::Value head);
  /// The i64 offset in elements of the sequence's first token, at `head` unless that is null, and
  /// at any fixed entries that the tensor picks. If the tensor picks a token, the offset is that of
  /// the whole sequence's first token, from which pickToken counts.
  mlir::Value offset(const BoundTensor &tensor, const Sequence &sequence, mlir::Value head);

  /// Moves all that has been emitted after `sequence.isLive` into an `scf.if` on it.
  void skipUnlessLive(const Sequence &sequence);

  /// Entry `index` of `cu_seqlens` as it is, an i64.
  mlir::Value loadOffset(mlir::Value index);
  /// Null if the call has no such integer tensor.
  mlir::Type indexType(llvm::StringRef tensor);
  /// An entry of an index tensor, as an i64. For a vector, `column` is null.
  mlir::Value loadIndex(llvm::StringRef tensor, mlir::Value row, mlir::Value column = {});
  /// A state slot from an index tensor, as an i32. It is −1 for padding and if it is outside the
  /// pool.
  mlir::Value loadSlot(llvm::StringRef tensor, mlir::Value row, mlir::Value column = {});
  /// An i1: whether the launch updates its states in place, as kInPlace says.
  mlir::Value isInPlace();
  /// Whether the final state goes to `writeSlot`. Otherwise it overwrites the last checkpoint.
  bool hasFinalSlot();
  /// How many columns of checkpoints a whole sequence has tokens for.
  mlir::Value reachedCheckpoints(const Sequence &sequence);
  /// The state slot that holds a sequence's state after so many tokens.
  struct Checkpoint {
    mlir::Value tokens, slot;
  };
  /// The last of the first `columns` checkpoints that is not padding, or else the initial state.
  Checkpoint lastCheckpoint(const Sequence &sequence, mlir::Value row, mlir::Value columns);

  rec::FuncOp func;
  plan::Work work;
  rec::AxisAnalysis axes;
  Kernel kernel;

private:
  /// The runtime's name for a size. In a loop over segments, the batch is the whole sequences, and
  /// the tokens are their segments.
  [[nodiscard]] std::string nameOfSize(llvm::StringRef name) const;
  /// The row of the integer tensors for a sequence or a segment.
  mlir::Value rowOf(mlir::Value index);
  /// The number of the sequence at this place of kWorkList.
  mlir::Value listedSequence(mlir::Value place);
  /// The entry of a tensor with these spans that they pick.
  mlir::Value pickSpan(rec::DimAttr spans, const Sequence &sequence);
  mlir::Value segmentLength(mlir::Value wholeLength);
  /// The tokens of a sequence or segment. The index may be their count.
  Sequence tokensOf(mlir::Value index);
  void findSlots(Sequence &sequence, mlir::Value row);
  /// Narrows the sequence to the tokens between two checkpoints.
  void narrowToCheckpoints(Sequence &sequence, mlir::Value row);

  Code &b;
  Declare declare;
  llvm::SmallVector<mlir::Value> values;
};

} // namespace recurc
