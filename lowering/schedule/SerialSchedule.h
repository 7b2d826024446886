// The schedule of a serial kernel, which takes one token at a time with its states in registers.
//
// In a *step*, one layout covers every axis of a token, and each value takes that layout's
// projection. A value with few axes, such as a gate, is then computed over again by many threads.
// To avoid that, the kernel works on a *group* of tokens in three phases, with barriers between
// them:
//
//   1. Values that do not depend on a state are computed for all the group's tokens at once, each
//      element by one thread, and are *passed in* to the steps through shared memory.
//   2. The steps run one after another, and *pass out* their results the same way.
//   3. What follows from those results, and feeds no state, is again computed for all at once.
//
// In phases 1 and 3, a value has at most one axis beside T, its *inner* axis. A decode, or a kernel
// whose buffers would not fit, is not grouped and does everything in its steps.
//
// A buffer usually has a row for each token, and a thread reads its part of that row as a vector.
// Where states are small, a thread's part is only one to four elements. The buffers are then
// *transposed*, with a row for each element of the inner axis, so that one vector holds an element
// for four successive steps. Such steps are so short that loops and masks would be much of their
// cost, so a whole group's steps are also unrolled.
//
// SerialSchedule.cpp chooses the numbers, and SerialLayouts.cpp derives layouts from them.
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
  static std::optional<SerialSchedule> of(rec::FuncOp func, plan::SerialAttr attribute,
                                          const Target &target);
  [[nodiscard]] plan::SerialAttr toAttribute() const;

  /// The elements along an axis that a thread holds in a step, and that its block does.
  [[nodiscard]] int perThread(rec::Axis axis) const;
  [[nodiscard]] int extent(rec::Axis axis) const { return perThread(axis) << bits.at(axis); }
  [[nodiscard]] int dividedExtent() const { return divided ? extent(*divided) : 1; }
  /// The elements that a buffer has for each token of a value with these axes.
  [[nodiscard]] int columns(rec::AxisSet has) const;
  /// Whether the value's buffer is transposed.
  [[nodiscard]] bool isTransposed(mlir::Value value) const;
  /// The distance between the rows of the value's buffer, and between its parts, in elements.
  [[nodiscard]] int pitch(mlir::Value value) const;
  [[nodiscard]] int partElements(mlir::Value value) const;
  /// How many bits of a thread's number lie along this inner axis in a group's layout.
  [[nodiscard]] int groupBits(rec::Axis axis) const;
  /// Whether the value is a sum that is passed out, and that no step needs.
  [[nodiscard]] bool isDeferredSum(mlir::Value value) const;
  /// Such a sum across warps is passed out as one partial sum for each warp, which saves a barrier
  /// in every step. This is the number of those parts, and 1 for any other value.
  [[nodiscard]] int partsOf(mlir::Value value) const;
  [[nodiscard]] int tokenBits() const { return static_cast<int>(llvm::Log2_32(group)); }
  [[nodiscard]] int threads() const { return 1 << threadBits; }
  /// How many steps are unrolled into one *run*. It is a power of two.
  [[nodiscard]] int unrolling() const;
  /// Whether a replay keeps the state at each run's start in memory; see emit/serial/Replay.cpp.
  [[nodiscard]] bool storesWaypoints() const;
  /// Whether the first token is taken before the loop, with all its inputs loaded at once.
  [[nodiscard]] bool peelsFirstToken(const Target &target) const;
  /// How many values of each thread a sum across warps exchanges between two barriers.
  [[nodiscard]] int scratchWords(const Target &target) const;
  /// The most shared memory that the kernel needs, before it reads any input ahead.
  [[nodiscard]] int sharedBytes(const Target &target) const;
  /// Whether the kernel would keep much of its tiles in local memory.
  [[nodiscard]] bool spills(rec::FuncOp func) const;
  /// The occupancy to compile for. It becomes the kernel's launch bound, and so caps its registers.
  [[nodiscard]] int blocksPerSm() const;
  /// The shared memory that a block may then use, including its buffers for reading ahead.
  static int mostSharedBytes(int blocksPerSm, const Target &target);

  /// The layout of a step, with every axis of a token.
  [[nodiscard]] tile::LayoutAttr stepLayout() const;
  /// The layout of a value with these axes, for all of a group's tokens. Its lanes follow the axis
  /// along which the largest input is contiguous.
  [[nodiscard]] tile::LayoutAttr groupLayout(rec::AxisSet has) const;
  /// A layout of a group whose lanes follow the inner axis, for outputs that are not contiguous
  /// along T.
  [[nodiscard]] tile::LayoutAttr rowLayout(rec::AxisSet has) const;

  /// Whether the op is a rotation or a gather that can be emitted as it is. A rotation needs a warp
  /// to hold all of a token's angles, as it does in a group's layout unless that is time-major. A
  /// gather needs all of the block's warps, which a step may not have.
  [[nodiscard]] bool canMove(mlir::Operation *op) const;

  mutable rec::AxisAnalysis axes;
  mutable rec::ScanOp scan;
  plan::Work work;
  /// The heads that a block takes.
  int strip;
  bool isForDecode;
  /// Whether every strip is known to be full, so that heads need no mask. That is so if an input
  /// has grouped heads, since the strip divides the number of heads that share an entry.
  bool hasWholeStrips = false;
  /// The axes that tiles have, in the order in which they take the bits of a thread's number.
  llvm::SmallVector<rec::Axis> order;
  /// How many of those bits each axis takes: log2 of the threads along it.
  std::map<rec::Axis, int> bits;
  /// An axis that blocks divide among them. Nothing sums over it, unless it is the stage's `rows`.
  /// A block then takes kDividedExtent of those, and writes its own part of each such sum.
  std::optional<rec::Axis> divided;
  /// The elements that a thread holds along it.
  int dividedRun = 1;
  /// The step's `rec.apply`, or null.
  mutable rec::ApplyOp applied;
  int threadBits = 0;
  /// The most elements of one value that a thread holds in a step, and in a group.
  int64_t registers = 0, groupElements = 0;

  /// The tokens between barriers. Unless `isGrouped`, all is computed a token at a time.
  int group = 32;
  bool isGrouped = true;
  /// Whether a group's layout gives its low bits to tokens, as the inputs' strides suggest.
  bool isTimeMajor = false;
  /// Whether buffers are transposed. It follows from the other choices; see chooseBuffers.
  bool hasTransposedBuffers = false;
  /// The heads that one lane takes in a group's layout, where they are contiguous. `cp.async`
  /// copies at least 4 bytes, so that is two for a 16-bit tensor.
  int headsInLane = 1;
  /// The bits of a thread's number that lie along the inner axis in a group's layout.
  int innerBits = 0;
  /// The values that are computed a token at a time.
  llvm::DenseSet<mlir::Value> stepwise;
  /// What passes through shared memory into the steps, and out of them.
  llvm::SetVector<mlir::Value> passedIn, passedOut;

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
  /// Whether a block takes a strip of heads, or as many channels of a divided axis, and each of
  /// those has few entries.
  [[nodiscard]] bool hasSmallStates() const;
  /// Whether the states are matrices, and no step waits for a sum along the axis that is not
  /// divided.
  [[nodiscard]] bool hasNoFeedback() const;
  void spreadOverThreads(rec::FuncOp func, const Target &target);
  [[nodiscard]] std::optional<rec::Axis> findAxisOfVectorSums() const;
  void alignLanesWithState(rec::FuncOp func);
  [[nodiscard]] int bufferBytes(mlir::Value value) const;
  [[nodiscard]] mlir::StringAttr nameOf(rec::Axis axis) const;
  [[nodiscard]] tile::LayoutAttr layOutGroup(rec::AxisSet has, int rowBits, bool byTokens) const;
  /// Whether the op that computes the value involves more than one axis beside T. Such an op has no
  /// place in a group's layout.
  bool isWide(mlir::Value value) const;
  void classifyValues();
  bool fitGroup(const Target &target);
  void chooseBuffers(const Target &target);
};

/// The f32 elements in the widest access to shared memory, of 16 bytes.
inline constexpr int kVectorWords = 4;

/// Gives a stage with a scan a serial kernel. Returns false, and changes nothing, if its values do
/// not fit in a block's registers and shared memory.
bool addSerialVariant(plan::StageOp stage, const Target &target);

} // namespace recurc::schedule
