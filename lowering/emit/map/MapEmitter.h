// Writes a map over chunks as a tile kernel in program order. MapProblem.h introduces its roles,
// and MapSteps.h lists what they do. The tile passes then add its rings' mbarriers and its fences.
//
//     for each work item of this SM: a chunk, a strip of heads, and a slice of the keys
//       load the inputs along the keys that the strip shares
//       for each head of the strip
//         load its own inputs along the keys; compute its gates; take the steps before the sweep
//         for each panel of the rows
//           load the panel of each state and of each input along the rows; take the sweep's steps
//         take the steps after the sweep
//       write the sums over the strip
//
// A map that divides its keys loads its inputs along them after the sweep, and ends each head with
// the adjoint of its decay.
#pragma once

#include "lowering/emit/DecayEmitter.h"
#include "lowering/emit/map/ReverseButterfly.h"
#include "lowering/schedule/MapSchedule.h"

namespace recurc::emit {

using schedule::MapPeriod;
using schedule::MapRole;
using schedule::MapShape;
using schedule::MapStep;

class MapEmitter : public DecayEmitter, mlir::OpBuilder::Listener {
public:
  MapEmitter(KernelBuilder &kernel, const schedule::MapProblem &problem,
             const schedule::MapSteps &steps, const schedule::MapSchedule &schedule);
  ~MapEmitter() override { b.setListener(nullptr); }

  void run();

private:
  //===--- MapKernel.cpp: roles, loops and loads ---===//

  /// Gives each new tile op the current role.
  void notifyOperationInserted(mlir::Operation *op, mlir::OpBuilder::InsertPoint) override;
  void enter(MapRole role) { currentRole = static_cast<int>(role); }
  [[nodiscard]] MapRole role() const { return static_cast<MapRole>(currentRole); }

  /// `count`, or zero if the stage reads marks, and these heads have none. They are numbered
  /// through all sequences, as i64. See schedule/Marks.h.
  Value ifMarked(Value firstHead, Value heads, Value count);
  /// In a map that repeats an attempt in f16: `count`, or zero if no sequence needs that.
  Value ifAnyRepeated(Value count);
  chunk::PairOp findPairOfStrip();
  void emitStrip(Value firstHead, Value heads);
  /// Takes and returns the accumulator of each of the steps' `keySums`.
  Code::Values emitHead(Code::Values keySums);
  Code::Values emitSweep(Code::Values keySums);
  void take(const MapStep &step);
  void takeStepsBeforeSweep();
  void takeStepsAfterSweep();
  /// Frees the registers of that role's tiles, but for those of some ops.
  void forgetTilesOfPairs(llvm::function_ref<bool(mlir::Operation *)> isKept);
  /// Loads the inputs with this period, through one ring.
  void fetch(llvm::StringRef ring, MapPeriod period);
  /// Copies an input into a buffer, from this corner on.
  void copyInput(Value input, Value buffer, const Origins &corner, bool isWholeChunk);
  std::string newRing() { return "value" + std::to_string(ringCount++); }

  //===--- MapValues.cpp: vectors, matrices and tiles ---===//

  Value produce(Value value, LayoutAttr layout) override;
  LayoutAttr layoutFor(AxisSet has) override;
  bool isPadded(Axis axis) override;
  bool vanishesOnPadding(Value value, Axis axis) override;
  /// A warpgroup's fragment of all the chunk's tokens by so many columns.
  LayoutAttr byToken(Axis columnAxis, int columns);
  /// Its transpose for a slice of the keys, with so many tokens.
  LayoutAttr byKey(int tokens);
  /// The value as a tile with zeros on all its padding.
  Value clean(Value value, LayoutAttr layout);

  Value produceRotation(rec::RotateOp op, LayoutAttr layout);

  Value produceVector(Value vector, LayoutAttr layout);
  /// Stores a vector, for other roles to load. It lies along T, T' or the keys, or has no axis. All
  /// the gates' vectors share one ring, whatever `ring` says.
  Value storeVector(Value tile, llvm::StringRef ring = {});
  Value loadVector(Value buffer, LayoutAttr layout);
  /// The vector of a step, in the registers of the role that computes it.
  Value computeVector(Value vector);
  void storeInvariant(Value value);
  void storeDecay(Value factor);

  Value produceMatrix(mlir::Operation *op, LayoutAttr layout);
  Value earlyDecay(Value factor);
  /// Zeros above the diagonal, and with `isStrict` on it.
  Value keepTriangle(Value matrix, bool isStrict);
  /// The matrix with zeros above its diagonal and on its padding.
  Value triangle(Value matrix);

  //===--- MapSums.cpp: products and sums ---===//

  Value allocateOperand(Value value, llvm::StringRef ring);
  /// These lie along the keys, and share the work on each piece, such as their angles' sines.
  void storeKeyOperands(llvm::ArrayRef<Value> values);
  /// Any other operand.
  void storeOperand(Value value);
  /// The buffer from which the tensor cores read a value.
  Value operandOf(Value value);
  /// Of a buffer that has all the keys, those of a tile with this layout from `first` on.
  Value columnsOf(Value buffer, LayoutAttr layout, Value first);
  /// Calls `visit` for each piece of so many keys, in a scope that starts at the piece. It gets the
  /// piece's distance from `first`.
  void forEachPiece(Value first, int keys, llvm::function_ref<void(int)> visit);
  Value pieceOf(Value slice, int distance);
  /// A buffer is summed over its columns, or with its flag over its rows.
  struct Factor {
    Value value;
    bool isOverRows = false;
  };
  /// addend + left · rightᵀ. A null addend is zero. `left` is a buffer or an f32 tile.
  Value multiply(Factor left, Factor right, Value addend, LayoutAttr layout);
  /// sum + term. A product takes the sum as its accumulator. A null sum is zero.
  Value addTerm(Value sum, Value term, LayoutAttr layout);
  /// Adds the terms that follow the sweep.
  Value finishKeySum(const schedule::KeySum &keySum, Value swept);

  /// What a sum along the rows starts from, and the same after the current panel.
  Value startRowSum(Value sum);
  Value addPanel(Value sum, Value sofar);
  Value addStateDot(rec::ContractOp dot, Value sofar);
  [[nodiscard]] bool dotsStatesOnTensorCores() const;
  /// The fragment in which the tensor cores take a part of a state's panel for that.
  LayoutAttr byState();
  /// Combines `sofar`, unless it is null, with a sum of tiles along the columns of this layout.
  Value addColumns(mlir::Operation *sum, LayoutAttr layout, Value sofar);
  /// A sum along an axis that the role's warps divide. The result has no layout yet.
  Value sumAcrossWarps(Value tile, Axis axis);

  //===--- MapBlocks.cpp: keys that the warps divide ---===//

  /// Has a role read what its tiles along the keys need of the values that no chunk changes.
  void readInvariants(MapRole reader);
  /// The adjoint of the decay, and the outputs along the keys.
  void takeBlocks(llvm::ArrayRef<Value> keySums);
  /// Stores the matrices of the decay's adjoint, as ReverseButterfly reads them.
  llvm::SmallVector<ReverseButterfly::Matrix, 0> storeBands();
  /// A matrix's 16 columns from this source on, and those of each token's own block.
  Value bandOf(Value matrix, int firstSource);
  Value ownBand(Value matrix);
  /// Which entries of the latter have tokens that first differ in this bit. 0 is the diagonal.
  Value isOnLevel(int bit);
  /// Rounds and stores tiles that `reader` will load, each in a buffer of its own. Returns those.
  Code::Values handOver(llvm::ArrayRef<Value> tiles, BufferType type, MapRole reader,
                        llvm::StringRef ring);
  /// The operands of the decay's adjoint, for the block at the tokens' origin.
  ReverseButterfly::Tiles operandsOfBlock(bool withReaders, bool withWriters);
  ReverseButterfly::Tiles takeAcrossBlocks(ReverseButterfly &butterfly,
                                           llvm::ArrayRef<Value> keySums);
  /// `buffers` hold what `takeAcrossBlocks` has given.
  void takeWithinBlocks(ReverseButterfly &butterfly, const ReverseButterfly::Tiles &buffers);
  void writeWarpSums(rec::OutputOp output, rec::ContractOp sum);

  //===--- MapOutputs.cpp ---===//

  void writeOutput(rec::OutputOp output, Value value);
  void writeTile(rec::OutputOp output, Value tile);
  void addToStrip(rec::OutputOp output, Value tile);
  /// The layout in which each lane loads 16 contiguous bytes of what its own warp has stored.
  LayoutAttr layoutOfRuns(BufferType type, LayoutAttr stored);
  void writeKeyOutputs(llvm::ArrayRef<Value> keySums);
  void clearStripSums();
  void writeStripSums(llvm::ArrayRef<Value> keySums);
  /// An empty span of packed sequences still has its entries in the sums over tokens.
  void writeEmptySums(Value firstHead, Value heads);

  const schedule::MapProblem &problem;
  const schedule::MapSteps &steps;
  const schedule::MapSchedule &schedule;
  const Axis key, row;
  tile::Atom atom;
  /// The fragments with T and a slice of the keys, a piece of them, a panel of the rows or T'; and
  /// a vector in one warp.
  LayoutAttr bySlice, byPiece, byPanel, bySource, byLane;
  /// Where the map divides its keys: the fragment with a slice of them and 16 tokens.
  LayoutAttr byBlock;
  /// The first key of the block's slice.
  Value firstKey;

  /// The buffers of the current head and panel, by the value that they hold.
  llvm::DenseMap<Value, Value> inputs, operands, vectors;
  llvm::DenseMap<Value, std::array<Value, schedule::kVectorsOfDecay>> decays;
  /// The tiles that the sweep has left of the pairs and the vectors that sum along the rows.
  llvm::DenseMap<Value, Value> swept;
  llvm::DenseMap<mlir::Type, Value> staging;
  int ringCount = 0;
  /// The ring of the last step, if the role "sums" stored a vector in it.
  std::string ringOfSums;
};

} // namespace recurc::emit
