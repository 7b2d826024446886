// The serial kernel: any step, one token at a time, with its states in registers.
// schedule/SerialSchedule.h describes its groups of tokens, and what is passed in and out of the
// steps. The methods below are grouped by the file that defines and explains them.
#pragma once

#include "lowering/emit/ReadAhead.h"
#include "lowering/emit/TileEmitter.h"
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

  /// A step's token. It is number `offset` in a *run* of `count` unrolled steps, whose earliest
  /// token is at `firstRow` of the group. That row is a multiple of `count`.
  struct Token {
    Value firstRow;
    int offset = 0, count = 1;
  };

  /// Where a tile starts in shared memory.
  struct Place {
    Value buffer, column;
  };

  // SerialKernel.cpp
  Code::Values decode(Code::Values carried);
  Value produce(Value value, LayoutAttr layout) override;
  bool isWorthReloading(Value value, LayoutAttr layout);
  LayoutAttr layoutFor(AxisSet has) override;
  size_t scopeFor(Value value) override;
  bool isHoistable(Value value);
  bool isPadded(Axis axis) override;

  // Groups.cpp
  Code::Values runGroups(Code::Values carried);
  Code::Values runIteration(Value iteration, Value groups, bool areWhole, mlir::ValueRange current);
  void atGroup(Value index, bool isWhole, llvm::function_ref<void()> body);
  Code::Values runGroup(mlir::ValueRange current);
  Value readAhead(Value value, LayoutAttr layout);
  void prefetch();
  void inGroupLayout(Value nonNegative, llvm::function_ref<void()> body);
  void finishGroup(mlir::ValueRange sums, Code::Values &next);
  LayoutAttr groupLayout(AxisSet has);

  // Steps.cpp
  Code::Values advance(Value count, Code::Values carried);
  Code::Values advanceWholeGroup(Code::Values carried);
  Code::Values advanceRun(Value row, int tokens, Code::Values carried);
  void atToken(Token at, mlir::ValueRange states, llvm::function_ref<void()> body);
  Code::Values fullStep(Token at, mlir::ValueRange replayed, mlir::ValueRange carried);

  // Replay.cpp
  Code::Values replay(Value count, const Code::Values &saved, Code::Values carried);
  Code::Values replayStep(Token at, mlir::ValueRange states);
  Code::Values replayRun(Value row, int tokens, Code::Values states);
  Code::Values replaySteps(Value from, Value to, int tokens, const Code::Values &states);
  Code::Values reverseRun(Value row, int tokens, const Code::Values &states,
                          mlir::ValueRange carried);
  void forEachWaypointPart(Value number, const Code::Values &states,
                           llvm::function_ref<void(size_t, Value, LayoutAttr)> access);
  void storeWaypoints(Value count, int tokens, const Code::Values &saved);
  Code::Values loadWaypoint(Value number, const Code::Values &saved);
  Code::Values replayWholeSpan(const Code::Values &saved, Code::Values carried);

  // Passing.cpp
  void allocateBuffers();
  BufferType tokensType(Value value, int tokens);
  Place placeOf(Value value, Value skipped, Value first, int tokens);
  Place placeOfGroup(Value value, int part);
  Value load(Place place, LayoutAttr layout);
  void store(Value tile, Place place);
  Value passIn(Value value, LayoutAttr layout);
  Value loadVectors(Value value, LayoutAttr layout, Value first, int tokens);
  void passOut(Value value);
  void flushStores();

  // SwappedPairs.cpp
  void chooseSwaps();
  Value swapOf(Axis axis);
  Value swapPairs(Value tile);
  Value sumSwapped(Value terms, Axis axis, Axis kept);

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
  /// Whether they are for the phase that follows the group's steps.
  bool isAfterSteps = false;
  Token token;
  /// What the current run has loaded from transposed buffers, by value and offset in the run.
  llvm::DenseMap<std::pair<Value, int>, Value> vectors;
  /// For each axis whose pairs are swapped in the steps, the lane bit that says whether they are.
  std::map<Axis, int> swapBits;
  /// Each value without T that the steps use, with its tile as they hold it.
  llvm::MapVector<Value, Value> swappedInvariants;
  /// Each tile with its place, until flushStores.
  llvm::SmallVector<std::pair<Value, Place>> pendingStores;
  /// For each sum that is passed out, a thread's partial sums at the last few tokens, in token
  /// order.
  llvm::DenseMap<Value, Code::Values> unsummed;
  ReadAhead ahead;
  /// The loop's induction variable if inputs are read ahead, and otherwise null.
  Value readAheadIteration;
};

} // namespace recurc::emit
