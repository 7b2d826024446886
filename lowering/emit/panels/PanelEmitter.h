// The panel kernel. schedule/PanelSchedule.h describes its stored values and their levels. The
// methods below are grouped by the file that defines and explains them.
#pragma once

#include "lowering/emit/TileEmitter.h"
#include "lowering/schedule/PanelSchedule.h"

namespace recurc::emit {

class PanelEmitter : public TileEmitter {
public:
  PanelEmitter(KernelBuilder &kernel, const schedule::PanelSchedule &schedule);

  void run();

private:
  /// Where a stored value is now. `memory` is a buffer in shared memory, or an address.
  struct Place {
    const schedule::Storage *storage = nullptr;
    Value memory, offset;
  };

  /// One loop over panels: it computes a value, and puts it in a place or in an output. With
  /// neither, the value is the carried state's next one.
  struct Task {
    /// Null stands for zero.
    Value value;
    /// The axes of the destination.
    AxisSet axes;
    std::optional<Place> place;
    rec::OutputOp output;
    /// Whether the place is the value's own, where later tasks read it.
    bool stores = false;
    /// Whether the value is read from its own place, and not computed; and whether it is added to
    /// what the destination holds.
    bool copies = false, adds = false;
    /// The stored value that the place belongs to, if this task replaces what others have read.
    Value overwrites;
    /// If it is set, the task only stores this tile.
    Value loaded;
    llvm::SmallVector<Value> reads;
    int level = 0;
  };

  /// An axis that is contiguous in memory, the elements of its widest access, and how many of those
  /// are known to be aligned.
  struct Contiguity {
    Axis axis;
    int vector, aligned;
  };

  // PanelKernel.cpp
  void locateStorage();
  void initialize();
  void runTokens();
  void runSpan(Value index);
  void replaySpan(Value first, Value count);
  void step(Value token, size_t firstState, size_t states, bool hasOutputs);
  llvm::SmallVector<Task> loadInputs(Value token);
  void prefetch(Value token);
  Task storing(Value value);
  Task carrying(Value next);
  Task copyOf(Value value, Value destination);
  Task writing(rec::OutputOp output, Value value);
  void runTasks(llvm::SmallVector<Task> tasks, llvm::function_ref<bool(Value)> isDue = nullptr);
  static bool assignLevels(llvm::MutableArrayRef<Task> tasks);
  void updateInPlace(llvm::SmallVector<Task> &tasks);
  schedule::Home homeOf(const Task &task);
  llvm::SmallVector<Value> readsOf(const Task &task);

  // PanelLoops.cpp
  void runTask(const Task &task);
  Contiguity findContiguity(const Task &task, AxisSet all);
  bool streamsWeight(const Task &task, AxisSet all);
  LayoutAttr layoutOfTask(const Task &task, AxisSet all, AxisSet summed);
  LayoutAttr layoutOfHome(AxisSet has);
  LayoutAttr layoutOfCopy(const schedule::Storage &storage);
  LayoutAttr layoutOfCarried();
  LayoutAttr layoutOfProducts(Value value);
  void forEachPanel(llvm::ArrayRef<Axis> along, LayoutAttr layout, llvm::function_ref<void()> body);
  Value emitSum(mlir::Operation *op, LayoutAttr layout);
  Value multiply(rec::ContractOp product, Value addend, bool subtracts);
  Value viewOf(const Place &place, LayoutAttr layout, bool takesWholeRows = false);
  Value inAllWarps(Value tile);
  void store(Value tile, const Place &place);
  void flushStores();
  Value load(const Place &place, LayoutAttr layout);
  Value produce(Value value, LayoutAttr layout) override;
  LayoutAttr layoutFor(AxisSet has) override;
  bool isPadded(Axis axis) override { return schedule.padded(axis) != kernel.sizeOf(axis); }

  const schedule::PanelSchedule &schedule;
  rec::ScanOp scan;
  const plan::Work &work;
  llvm::DenseMap<Value, Place> places;
  /// The block's scratch memory, if it has any.
  Value scratch;
  /// The layout of the present task's panels, and the stored value that it computes, if any.
  LayoutAttr panel;
  Value computed;
  schedule::Home home;
  /// The carried state's latest tile, if there is such a state.
  Value carried;
  /// Where the present level's tasks stand, and the tiles that they have yet to store, with views.
  mlir::Block *levelBlock = nullptr;
  llvm::SmallVector<std::pair<Value, Value>> pendingStores;
};

} // namespace recurc::emit
