// How a serial kernel spreads a step over its threads. One layout covers every axis of a token, and
// each value takes its projection. That repeats a value with few axes in many threads, so where
// shared memory allows, those that no state needs at once are computed for a group of tokens
// together, each element by one thread: some before the group's steps, and the rest after.
#pragma once

#include "dialect/plan/PlanOps.h"
#include "dialect/rec/Axes.h"
#include "dialect/tile/TileOps.h"
#include "lowering/support/Obstacle.h"
#include "lowering/target/Target.h"

#include "llvm/ADT/SetVector.h"

#include <map>
#include <set>

namespace recurc::schedule {

struct SerialSchedule {
  static SerialSchedule choose(rec::FuncOp func, const Target &target);
  /// Empty if the attribute does not suit the function, as in a plan that has been edited.
  static std::optional<SerialSchedule> of(rec::FuncOp func, plan::SerialAttr attribute);
  [[nodiscard]] plan::SerialAttr toAttribute() const;

  /// The elements along an axis that a thread holds in a step, and that its block does.
  [[nodiscard]] int perThread(rec::Axis axis) const;
  [[nodiscard]] int extent(rec::Axis axis) const { return perThread(axis) << bits.at(axis); }
  [[nodiscard]] int splitExtent() const { return split ? extent(*split) : 1; }
  /// Of a row of the value's buffer, and of the rows' distance.
  [[nodiscard]] int columns(rec::AxisSet has) const;
  [[nodiscard]] int pitch(rec::AxisSet has) const;
  /// The lane bits that a group's layout has along an axis.
  [[nodiscard]] int groupBits(rec::Axis axis) const;
  /// How many warps each leave their own part of a value that is summed along them.
  [[nodiscard]] int partsOf(mlir::Value value) const;
  [[nodiscard]] int tokenBits() const { return static_cast<int>(llvm::Log2_32(group)); }
  [[nodiscard]] int threads() const { return 1 << threadBits; }
  [[nodiscard]] int bufferBytes(mlir::Value value) const;
  /// What a multiprocessor should have room for, and the shared memory that this leaves each.
  [[nodiscard]] int blocksPerSm() const;
  static int mostSharedBytes(int blocksPerSm, const Target &target);

  /// The layout of a step, with every axis of a token.
  [[nodiscard]] tile::LayoutAttr stepLayout() const;
  /// That of a group's tokens and these axes: as the inputs suggest, or with lanes along the rows.
  [[nodiscard]] tile::LayoutAttr groupLayout(rec::AxisSet has) const;
  [[nodiscard]] tile::LayoutAttr rowLayout(rec::AxisSet has) const;

  /// Whether the op is a rotation in a group's layout, where a warp holds all of a token's angles.
  [[nodiscard]] bool canRotate(mlir::Operation *op) const;

  mutable rec::AxisAnalysis axes;
  mutable rec::ScanOp scan;
  plan::Work work;
  /// The heads that a block takes.
  int strip;
  bool isForDecode;
  /// A strip never straddles two groups of heads, so where there are groups it is never cut short.
  bool hasWholeStrips = false;
  /// The axes that tiles have, in the order in which they take the bits of a thread's number.
  llvm::SmallVector<rec::Axis> order;
  std::map<rec::Axis, int> bits;
  /// An axis that blocks divide among them.
  std::optional<rec::Axis> split;
  /// The elements that a thread holds along it.
  int splitRun = 1;
  /// The op, if the step has one.
  mutable rec::ApplyOp applied;
  int threadBits = 0;
  /// The most elements of one value that a thread holds in a step, and in a group.
  int64_t registers = 0, groupElements = 0;

  /// The tokens between barriers. Unless `isGrouped`, all is computed a token at a time.
  int group = 32;
  bool isGrouped = true;
  /// Whether a group's layout gives its low bits to tokens, as the inputs' strides suggest.
  bool isTimeMajor = false;
  /// Only whole words can be read ahead, so a lane takes two heads of a 16-bit tensor.
  int headsInLane = 1;
  /// The bits of a group's layout that lie along a value's one axis beside T.
  int innerBits = 0;
  /// The values that are computed a token at a time.
  llvm::DenseSet<mlir::Value> stepwise;
  /// What passes through shared memory into the steps, and out of them.
  llvm::SetVector<mlir::Value> staged, exported;

private:
  /// Finds what does not depend on any choice.
  explicit SerialSchedule(rec::FuncOp func);

  /// The axes of a step's tiles.
  struct Shapes {
    /// Those of each tile that a thread holds during a step.
    std::set<rec::AxisSet> tiles{{}};
    /// Those that any tile has, and those that blocks may divide: no op moves data along them.
    rec::AxisSet used, independent;
  };
  [[nodiscard]] Shapes findShapes(rec::FuncOp func) const;
  /// The elements of such a tile that a thread holds.
  [[nodiscard]] int64_t registersFor(rec::AxisSet shape) const;
  [[nodiscard]] rec::AxisSet largestTile(const Shapes &shapes) const;
  void spread(rec::FuncOp func, const Target &target);
  /// With few tokens the states' traffic is all the cost, so lanes follow their contiguous axis.
  void followMemory(rec::FuncOp func);
  [[nodiscard]] mlir::StringAttr nameOf(rec::Axis axis) const;
  [[nodiscard]] tile::LayoutAttr layOutGroup(rec::AxisSet has, int rowBits, bool byTokens) const;
  bool isWide(mlir::Value value) const;
  void divide();
  bool fit(int sharedBytes);
};

/// Gives a stage with a scan its variant, or says why there is none. The stage's function is left
/// for the caller to erase.
std::optional<Obstacle> addSerialVariant(plan::StageOp stage, const Target &target);

} // namespace recurc::schedule
