// The schedule of a panel kernel. It takes one token at a time, as a serial kernel does, but its
// values may each have a layout of their own, and pass from one to another through memory. So it
// runs a step of any size, and its matrix products can use the tensor cores.
//
// A few of a step's values are *stored*: its states, most sums, and what would otherwise be
// computed many times over. A block computes each of those in a loop over its *panels*, from other
// stored values and from the inputs. Take an Elman network, h ← tanh(x + W h), with W[V, K]:
//
//     level   stored value        loop over    reads
//     0       y = Σ_K W h         V and K      W, which lies in shared memory, and h
//     1       z = tanh(x + y)     V            y and x
//     2       the next h = z      K            z, by a gather
//
// Values of one *level* need nothing from each other, so there is one barrier for each level.
//
// A value that fits in one panel has a *home*: the axes of that panel. All values with one home
// have the same layout, so they pass from op to op in registers, and are stored only for users with
// another home or none. Each row of a home with two axes lies in one warp. A sum along the rows is
// then a few shuffles, and stays at home too. So the layer norm of z[N, V] takes one level, where
// storing its mean, its variance and what follows from each would take five.
//
// Where a step has products, its large state may be *carried* from token to token in registers, as
// an accumulator of the tensor cores. That is the home of all values with its axes. The products
// that update the state leave their results there, and those that read it take it from there.
#pragma once

#include "dialect/plan/PlanOps.h"
#include "dialect/rec/Axes.h"
#include "lowering/support/Obstacle.h"
#include "lowering/target/Target.h"

#include "llvm/ADT/MapVector.h"

namespace recurc::schedule {

/// Eight warps leave each thread all the registers that it can address.
inline constexpr int kPanelThreads = 256;
/// The most entries of a panel along an axis.
inline constexpr int kLongestPanel = 128;
/// A value with at most this many elements is *small*. It may have a home, and is stored if it has
/// several users. A larger one costs less to compute again than to pass through memory.
inline constexpr int64_t kMostSmallElements = 4096;
/// How many values of each thread a sum across warps exchanges between two barriers.
inline constexpr int kPanelScratchWords = 4;

/// The axes of a home. It is empty for a value that has none.
using Home = std::optional<rec::AxisSet>;

/// Where a stored value lies. Its last axis is contiguous, and every axis is padded to whole
/// panels.
struct Storage {
  llvm::SmallVector<rec::Axis> order;
  mlir::Type element;
  /// The distance between rows, in elements, and the size of the whole.
  int pitch = 1;
  int64_t bytes = 0;
  /// Whether it is in shared memory. Otherwise it lies at `offset` in the block's scratch memory.
  bool isShared = false;
  int64_t offset = 0;
};

class PanelSchedule {
public:
  /// For a function from `rewriteForPanels`. The stored values get at most so much shared memory.
  PanelSchedule(rec::FuncOp func, int sharedBytes, const Target &target);

  /// An axis's size with its padding.
  [[nodiscard]] int padded(rec::Axis axis) const;
  /// The elements of a value with these axes, with their padding.
  [[nodiscard]] int64_t elementsOf(rec::AxisSet has) const;
  /// Whether the tensor cores compute this value.
  [[nodiscard]] bool isProduct(mlir::Value value) const;
  /// The feature axes from the shortest to the longest, which is the contiguous one.
  [[nodiscard]] llvm::SmallVector<rec::Axis> byLength(rec::AxisSet has) const;
  [[nodiscard]] Home homeOf(mlir::Value value) const { return homes.lookup(value); }
  /// Whether a task with this home has the value in its registers, even if it is stored.
  [[nodiscard]] bool isHeld(mlir::Value value, Home home) const {
    return home && homeOf(value) == home;
  }
  /// If the value is a product that takes an operand from the carried state's home, that operand.
  [[nodiscard]] mlir::Value heldOperandOf(mlir::Value value) const;
  /// The stored values and the inputs that a task with this home loads to compute the value.
  [[nodiscard]] llvm::SmallVector<mlir::Value> sourcesOf(mlir::Value value, Home home) const;
  /// Whether computing the value, from those sources, involves a product.
  [[nodiscard]] bool takesProduct(mlir::Value value) const;

  mutable rec::AxisAnalysis axes;
  mutable rec::ScanOp scan;
  int threads;
  /// Null if the step has no products.
  mlir::Type operand;
  bool allowsTf32 = false;
  /// The carried state, or null, and the fragment that holds it.
  struct {
    mlir::Value state;
    rec::Axis rows = 0, columns = 0;
    int warps = 0;
  } carried;
  /// By value: the states, the ops that are stored, and the inputs that have a copy in shared
  /// memory. A sum over tokens is stored too, under the loop's result.
  llvm::MapVector<mlir::Value, Storage> stored;
  /// The stored inputs that have tokens. Each step loads the next one's, and stores them last.
  llvm::SmallVector<mlir::Value> loadedAhead;
  /// In a backward pass, the bytes of one token's replayed states in scratch memory, and where the
  /// first token's start. The `offset` of each counts from there.
  llvm::SmallVector<Storage> history;
  int64_t historyStride = 0, historyStart = 0;
  int64_t scratchBytes = 0;

private:
  /// The ops that compute a value from its sources.
  [[nodiscard]] llvm::SmallVector<mlir::Value> treeOf(mlir::Value value, Home home) const;
  bool needsStorage(mlir::Value value);
  [[nodiscard]] bool joinsItsUser(mlir::Value product) const;
  [[nodiscard]] Storage storageFor(llvm::ArrayRef<rec::Axis> order, mlir::Type element) const;
  [[nodiscard]] llvm::SmallVector<rec::Axis> orderOfWeight(mlir::Value weight) const;
  [[nodiscard]] mlir::Type elementOf(mlir::Value value) const;
  void place(rec::FuncOp func, int sharedBytes, const Target &target);
  void copyInputs(rec::FuncOp func, llvm::function_ref<bool(Storage &)> takeShared);

  // PanelHomes.cpp
  void chooseCarried(rec::FuncOp func);
  [[nodiscard]] Home findHome(mlir::Operation *op) const;
  void findHomes();
  /// Whether the value has a home, and sums along an axis that its home lacks.
  [[nodiscard]] bool readsColumns(mlir::Value value) const;
  /// Whether any user needs the value elsewhere than in its home's registers.
  [[nodiscard]] bool hasForeignUse(mlir::Value value) const;

  llvm::DenseMap<mlir::Value, Home> homes;
  /// The values that cannot be computed in any layout but their home's, since they follow a sum
  /// or the carried state.
  llvm::DenseSet<mlir::Value> bound;
  /// The values with a home that are not stored, and that a task with another computes again.
  llvm::DenseSet<mlir::Value> repeated;
};

/// Whether the op is Σ_s x[a, s] y[b, s], where all three axes fill a tensor core's tile.
bool multipliesMatrices(mlir::Operation *op, rec::AxisAnalysis &axes);

/// Whether a scan's step multiplies two matrices that are large enough for the tensor cores.
bool hasProducts(rec::FuncOp func, const Target &target);

/// Whether a panel kernel is the faster one, even if a serial kernel would fit.
bool suitsPanels(rec::FuncOp func, const Target &target);

/// What `addPanelVariant` does to the function before it is scheduled.
void rewriteForPanels(rec::FuncOp func, const Target &target);

/// Gives a stage with a scan a panel kernel, or says why there is none.
std::optional<Obstacle> addPanelVariant(plan::StageOp stage, const Target &target);

} // namespace recurc::schedule
