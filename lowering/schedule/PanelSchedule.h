// The schedule of a panel kernel. It takes one token at a time, as a serial kernel does, but keeps
// its values in memory instead of registers. So it runs a step of any size, and its matrix products
// can each have a layout of their own, as tensor cores need.
//
// A few of a step's values are *stored*: its states, its sums, and what would otherwise be computed
// many times over. A block computes each of those in a loop over its *panels*, from other stored
// values and from the inputs. Take an Elman network, h ← tanh(x + W h), with W[V, K]:
//
//     level   stored value        loop over    reads
//     0       y = Σ_K W h         V and K      W, which lies in shared memory, and h
//     1       z = tanh(x + y)     V            y, and x from device memory
//     2       the next h = z      K            z, by a gather
//
// Values of one *level* need nothing from each other, so there is one barrier for each level.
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
/// How many values of each thread a sum across warps exchanges between two barriers.
inline constexpr int kPanelScratchWords = 4;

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
  /// For a function without rotations. The stored values get at most so much shared memory.
  PanelSchedule(rec::FuncOp func, int sharedBytes, const Target &target);

  /// An axis's size with its padding.
  [[nodiscard]] int padded(rec::Axis axis) const;
  /// The elements of a value with these axes, with their padding.
  [[nodiscard]] int64_t elementsOf(rec::AxisSet has) const;
  /// Whether the tensor cores compute this value.
  [[nodiscard]] bool isProduct(mlir::Value value) const;
  /// The stored values and the inputs that a value is computed from, with no stored one between.
  [[nodiscard]] llvm::SmallVector<mlir::Value> sourcesOf(mlir::Value value) const;
  /// Whether computing the value, from those sources, involves a product.
  [[nodiscard]] bool takesProduct(mlir::Value value) const;

  mutable rec::AxisAnalysis axes;
  mutable rec::ScanOp scan;
  int threads;
  /// Null if the step has no products.
  mlir::Type operand;
  bool allowsTf32 = false;
  /// By value: the states, the ops that are stored, and the inputs that have a copy in shared
  /// memory. A sum over tokens is stored too, under the loop's result.
  llvm::MapVector<mlir::Value, Storage> stored;
  /// In a backward pass, the bytes of one token's replayed states in scratch memory, and where the
  /// first token's start. The `offset` of each counts from there.
  llvm::SmallVector<Storage> history;
  int64_t historyStride = 0, historyStart = 0;
  int64_t scratchBytes = 0;

private:
  /// The ops that compute a value from its sources.
  [[nodiscard]] llvm::SmallVector<mlir::Value> treeOf(mlir::Value value) const;
  bool needsStorage(mlir::Value value);
  [[nodiscard]] bool joinsItsUser(mlir::Value product) const;
  [[nodiscard]] Storage storageFor(rec::AxisSet has, mlir::Type element) const;
  void place(rec::FuncOp func, int sharedBytes, const Target &target);
};

/// Whether a scan's step multiplies two matrices that are large enough for the tensor cores.
bool hasProducts(rec::FuncOp func, const Target &target);

/// Gives a stage with a scan a panel kernel, or says why there is none.
std::optional<Obstacle> addPanelVariant(plan::StageOp stage, const Target &target);

} // namespace recurc::schedule
