// Computes a stage's values as tiles, on demand, in whatever layout their user asks for. Each kind
// of kernel derives from this class, and overrides `produce` for the values that it gets in some
// other way, such as from shared memory.
//
// Tiles are cached in a stack of *scopes*, which follow the kernel's loops. A value is emitted in
// the outermost scope that can compute it, so what does not vary with a loop is hoisted out of it.
#pragma once

#include "lowering/emit/KernelBuilder.h"

#include <map>

namespace recurc::emit {

class TileEmitter {
public:
  explicit TileEmitter(KernelBuilder &kernel);
  virtual ~TileEmitter() = default;

protected:
  /// The value, repeated along the axes of the layout that it lacks.
  Value emit(Value value, LayoutAttr layout);
  /// Computes a value that is not cached, in a layout with no axis that the value lacks. This
  /// version reads inputs from device memory, and computes other ops from their operands.
  virtual Value produce(Value value, LayoutAttr layout);
  /// A layout that covers these axes, and agrees with every other that the schedule uses for them.
  virtual LayoutAttr layoutFor(AxisSet axes) = 0;
  /// The outermost scope that can compute the value.
  virtual size_t scopeFor(Value value) { return scopes.size() - 1; }
  /// Whether a tile may reach past the end of the axis.
  virtual bool isPadded(Axis axis) = 0;
  /// Whether the value is known to be finite past the end of the axis, so that zero times it is
  /// zero.
  virtual bool isFiniteOnPadding(Value value, Axis axis) { return !axes.of(value).has(axis); }

  /// Records a value's tile in the current scope. `tag` tells apart several tiles of one value.
  Value remember(Value value, Value tile, int tag = 0);
  /// Null if it has not been computed.
  Value recall(Value value, LayoutAttr layout, int tag = 0);

  /// Emits a loop whose body is a new scope.
  Code::Values scopedLoop(Value from, Code::Operand to, int step, mlir::ValueRange carried,
                          llvm::function_ref<Code::Values(Value, mlir::ValueRange)> body);
  /// The loop over a whole sequence. Where a launch takes only one slab of it, the carried tiles
  /// are saved for the next launch, and all that is emitted after the loop runs only in the last
  /// slab.
  Code::Values loopOverTokens(Value steps, int tokensInStep, mlir::ValueRange inits,
                              llvm::function_ref<Code::Values(Value, mlir::ValueRange)> body);
  /// The layout in which each of so many threads saves its registers of a tile as plain words, and
  /// the words that it moves in one access. Neighbouring threads take neighbouring runs of those,
  /// so the accesses coalesce.
  std::pair<LayoutAttr, int> wordLayout(Value tile, int threads);
  /// Runs `body` in a new scope, in place.
  void scoped(llvm::function_ref<void()> body);
  /// Runs `body` in an enclosing scope, before the loop that leads from it to the current one.
  Value inScope(size_t level, llvm::function_ref<Value()> body);
  Origins &origins() { return scopes.back().origins; }
  /// Adds the sign bit of `nonNegative` to x. That is always zero, but neither LLVM nor ptxas can
  /// tell, so what is computed from the sum is not hoisted out of a loop or shared with other code.
  Value plusHiddenZero(Value x, Value nonNegative) {
    return b.add(x, b.shiftRight(nonNegative, 31));
  }

  LayoutAttr project(LayoutAttr layout, AxisSet kept);
  Value splat(Value scalar, LayoutAttr layout);
  Value splat(double number, LayoutAttr layout) { return splat(b.f32(number), layout); }
  Value broadcast(Value tile, LayoutAttr layout);
  /// Coordinates within the tile.
  Value indexAlong(Axis axis, LayoutAttr layout);
  /// Replaces the elements past the end of the axis.
  Value fillPadding(Value tile, Axis axis, double filler);
  /// Whether the value is zero past the end of the axis, because its inputs are read as zero there.
  virtual bool vanishesOnPadding(Value value, Axis axis);
  /// The value with zeros past the end of the axis, ready to be summed along it.
  Value summand(Value value, LayoutAttr layout, Axis axis);
  Value reduce(tile::Combiner kind, Value tile, Axis axis);
  /// The same registers under another layout. No data moves.
  Value renamed(Value tile, llvm::ArrayRef<tile::Digit> registers,
                llvm::ArrayRef<tile::Digit> threads);
  /// Each thread's sum of the elements that it holds. The layout has no threads.
  Value sumOwn(Value tile, Axis axis);
  /// The layout of a running sum over the tokens of tiles in `layout`. Each thread adds its own
  /// tokens into one register, by addOwnTokens, and threads are combined only once, after the loop.
  LayoutAttr summingLayout(LayoutAttr layout);
  Value addOwnTokens(Value sum, Value tile);
  /// A reduce-scatter: the lanes along the axis each end up with a part of the totals, which takes
  /// fewer shuffles than giving every lane all of them.
  Value scatteredSum(Value tile, Axis axis);
  /// lhs · rhs before it is summed, with zeros on padding.
  Value termsOf(rec::ContractOp sum, LayoutAttr layout);
  /// A `rec.contract` or `rec.reduce`, with its operands in this layout.
  Value emitReduction(mlir::Operation *op, LayoutAttr layout);
  Value read(const BoundTensor &tensor, LayoutAttr layout);
  void write(rec::OutputOp output, Value tile);

  /// For a kernel whose block takes a work item, a strip of heads, and `extent` entries of the
  /// divided axis if there is one. Sets the grid, and the origins of this block.
  void locateBlock(std::optional<Axis> divided, int extent);
  /// Whether the output takes a state at the edge of each span.
  bool isSavedAtEdges(rec::OutputOp output);
  /// Writes these sums over tokens, and the outputs that follow from the final states.
  void writeAfterLoop(llvm::SmallVector<std::pair<rec::OutputOp, Value>> written);

  // Watch.cpp. These do nothing unless the stage is watched.
  [[nodiscard]] bool isWatched() const {
    return kernel.frame.func->hasAttr(plan::kWatchedAttribute);
  }
  [[nodiscard]] bool isSampled() const {
    return kernel.frame.func->hasAttr(plan::kSampledAttribute);
  }
  /// A tile of a value that is being rounded to f16. Its padding is zero, or like its other
  /// entries.
  void watchOperand(Value value, Value tile);
  /// A tile that goes to an output. Without a window, its padding is zero.
  void watchOutput(rec::OutputOp output, Value tile, Value window = {});

  /// Sends the input through shared memory. All of the block's threads must run this together.
  Value gather(rec::GatherOp op, LayoutAttr layout);
  /// The same where each thread holds whole vectors, so that it only picks among its registers.
  Value gatherRegisters(Value input, rec::GatherOp op, LayoutAttr layout,
                        llvm::ArrayRef<float> positions);
  /// The same, from a buffer that holds the input already.
  Value gatherFrom(Value buffer, rec::GatherOp op, LayoutAttr layout);

  // Rotations.cpp
  Value negateEvenEntries(Value tile, Axis axis);
  /// In any layout in which a warp holds all the angles.
  Value rotate(rec::RotateOp op, LayoutAttr layout);
  /// In a fragment, a thread holds both entries of each pair of columns. This is its layout with
  /// one entry for each pair, along the axis of the angles.
  LayoutAttr layoutOfPairs(LayoutAttr fragment, StringAttr angles);
  /// `readAngles` gives the op's storedAngleOf in a layout, from the angles' current origin.
  Value rotateFragment(rec::RotateOp op, LayoutAttr fragment,
                       llvm::function_ref<Value(LayoutAttr)> readAngles);
  /// The same from a buffer in shared memory. Past its end, the result is any of its angles.
  Value loadAngles(Value buffer, LayoutAttr layout);
  /// x[2r] y[2r + 1] − x[2r + 1] y[2r], in the layout of the pairs.
  Value twistFragments(Value x, Value y, StringAttr angles);

  KernelBuilder &kernel;
  Code &b;
  rec::AxisAnalysis &axes;
  /// How many values of each thread a reduction passes between warps at once.
  int scratchWords = 1;
  /// In a kernel in program order, the role whose ops are being emitted. Each has its own tiles.
  int currentRole = 0;

  struct Scope {
    Origins origins;
    /// The loop that opened the scope, if one did.
    mlir::Operation *loop = nullptr;
    llvm::DenseMap<std::tuple<Value, mlir::Attribute, int, int>, Value> tiles;
  };
  std::vector<Scope> scopes;
  /// The buffer that holds each tile that has been gathered from.
  llvm::DenseMap<Value, Value> gatheredBuffers;
};

} // namespace recurc::emit
