// The serial kernel: any step, one token at a time, with its states in registers.
// schedule/SerialSchedule.h describes its groups of tokens, and what is passed in and out of the
// steps. The methods below are grouped by the file that defines and explains them.
#pragma once

#include "lowering/emit/TileEmitter.h"
#include "lowering/emit/serial/ReadAhead.h"
#include "lowering/schedule/SerialSchedule.h"
#include "lowering/support/Types.h"

namespace recurc::emit {

using schedule::SerialSchedule;

class SerialEmitter : public TileEmitter {
public:
  /// Inputs are read ahead only while the kernel stays within `mostSharedBytes`.
  SerialEmitter(KernelBuilder &kernel, const SerialSchedule &schedule, int mostSharedBytes);

  void run();

private:
  /// An output, and the value that a step yields for it.
  struct Yielded {
    rec::OutputOp output;
    Value value;
    /// Whether it is computed in the steps rather than for a group, and whether it is a sum over
    /// tokens.
    bool isStepwise = false, isSummed = false;
  };

  // SerialKernel.cpp
  void locateBlock();
  bool isSavedAtEdges(rec::OutputOp output);
  Code::Values decode(Code::Values carried);
  Value produce(Value value, LayoutAttr layout) override;
  LayoutAttr layoutFor(AxisSet has) override;
  size_t scopeFor(Value value) override;
  bool isHoistable(Value value);
  bool isPadded(Axis axis) override;

  // Groups.cpp
  Code::Values runIteration(Value iteration, Value groups, mlir::ValueRange current);
  void atGroup(Value iteration, Value groups, llvm::function_ref<void()> body);
  Code::Values runGroup(mlir::ValueRange current);
  Value readAhead(Value value, LayoutAttr layout);
  void prefetch();
  void inGroupLayout(Value nonNegative, llvm::function_ref<void()> body);
  void finishGroup(mlir::ValueRange sums, Code::Values &next);
  LayoutAttr groupLayout(AxisSet has);

  // Steps.cpp
  [[nodiscard]] int unrolling() const;
  Code::Values advance(Value first, Value count, Code::Values carried, bool isReplay);
  Code::Values replay(Value first, Value count, const Code::Values &saved, Code::Values carried);
  void atToken(Value first, Value row, mlir::ValueRange states, llvm::function_ref<void()> body);
  Code::Values replayStep(Value first, Value row, mlir::ValueRange states);
  Code::Values fullStep(Value first, Value row, mlir::ValueRange replayed, mlir::ValueRange carried,
                        int tokens = 1);

  // Passing.cpp
  void allocateBuffers();
  BufferType rowsType(Value value, int rows);
  Value rowsOf(Value value, Value first, int rows);
  Value bufferOf(Value value, int part);
  void passOut(Value value, int tokens);
  void flushStores();

  // Apply.cpp
  Value apply(rec::ApplyOp op, LayoutAttr layout);

  const SerialSchedule &schedule;
  rec::ScanOp scan;
  const plan::Work &work;
  size_t stateCount;
  LayoutAttr stepLayout;
  llvm::SmallVector<Yielded> yields;
  /// The buffer of each value that is passed in or out.
  llvm::DenseMap<Value, Value> buffers;
  /// The buffer of a `rec.apply`'s operand.
  Value appliedBuffer;
  llvm::DenseMap<Value, bool> hoistable;
  /// Whether tiles are now being emitted for a whole group, rather than for a step.
  bool isInGroup = false;
  /// The current step's place in its group.
  Value tokenRow;
  /// Each tile with its buffer, until flushStores.
  llvm::SmallVector<std::pair<Value, Value>> pendingStores;
  /// For each sum that is passed out, a thread's partial sums at the last few tokens, in token
  /// order.
  llvm::DenseMap<Value, Code::Values> unsummed;
  ReadAhead ahead;
  /// The loop's induction variable if inputs are read ahead, and otherwise null.
  Value readAheadIteration;
};

} // namespace recurc::emit
