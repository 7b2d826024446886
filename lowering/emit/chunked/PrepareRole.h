// The prepare role computes every value that lacks the row axis. One warp takes a whole chunk.
//
// A value along T alone is computed with one token in each lane. Where it is needed in another
// layout, it is stored to a vector in shared memory and loaded again. A value with the key axis is
// never whole in registers: sweeps compute it a panel at a time, as schedule/Sweeps.h describes.
#pragma once

#include "lowering/emit/chunked/Role.h"

namespace recurc::emit {

class PrepareRole : public Role {
public:
  explicit PrepareRole(ChunkedKernel &chunked);
  /// With a ring: the loop of this prepare warp, which takes one head's chunks in turn with others.
  void run(Value warp);
  /// Without a ring: prepares one chunk, into its image.
  void runOnce(Value chunk, Value warp);

private:
  // PrepareRole.cpp
  void sendChunk(Value chunk);
  void receiveChunk(Value chunk);
  void storeInvariants();
  void prepareChunk();
  void watchPanel();
  int turnedKeys();
  void sweep(int depth);
  void storeForScan(int depth, bool inSweep);
  /// With zeros outside its triangle and on its padding.
  Value matrixForScan(Value matrix);
  ChunkBuffer vectorOf(Value value);
  Value storeVector(Value value, Value tile);
  /// A new vector along T, or a scalar, that only this role uses.
  ChunkBuffer addVector(bool hasTokens);
  ChunkBuffer stash(Value tile);
  Value loadAlong(Axis axis, ChunkBuffer vector, LayoutAttr layout);
  Value compose(chunk::ComposeOp op);
  Value produceMatrix(mlir::Operation *op, LayoutAttr layout);
  Value multiplyTokens(chunk::MatmulOp op);
  Value produce(Value value, LayoutAttr layout) override;
  LayoutAttr layoutFor(AxisSet has) override;
  size_t scopeFor(Value value) override;

  // Care.cpp
  /// multiplyBy(tokens), which is their product with this matrix.
  Value guarded(Value matrix, Value tokens, llvm::function_ref<Value(Value)> multiplyBy);
  Value sizesOfInverses();
  void storeAlarm();

  // Pairs.cpp
  bool decaysByKey(chunk::PairOp pair);
  /// Whether decays are rounded to the operands' type before they scale an operand.
  [[nodiscard]] bool roundsDecays() const;
  /// The current panel of a pair's operands, for the level of this bit.
  Value scaledReader(chunk::PairOp pair, int bit);
  Value scaledWriter(chunk::PairOp pair, int bit);
  Value addLevel(Value lowerLevels, Value level, int bit);
  /// Whether a sweep with these pairs takes levelsOfPanel and mergeLevels, or else pairsOfPanel.
  bool sumsLevelsApart(llvm::ArrayRef<chunk::PairOp> pairs);
  Code::Values interleave(Code::Values tiles);
  Code::Values levelsOfPanel(llvm::ArrayRef<chunk::PairOp> pairs, mlir::ValueRange sums);
  /// Returns each pair's sum over keys.
  Code::Values mergeLevels(llvm::ArrayRef<chunk::PairOp> pairs, llvm::ArrayRef<Value> sums);
  /// Adds the current panel's terms to each pair's sum over keys, and returns the new sums.
  Code::Values pairsOfPanel(llvm::ArrayRef<chunk::PairOp> pairs, mlir::ValueRange sums);
  /// A panel of the value, times the factor's decays within blocks of `length` tokens.
  Value scaledPanel(Value value, Value factor, chunk::Span span, int length);
  /// For a product value · decay: its tile, if a pair has already scaled this value by this factor
  /// in shorter blocks, so that scaledPanel can go on from there. Otherwise null.
  Value continueScaling(mlir::Operation *product);
  /// After the sweep: applies a decay that all keys share, and zeroes what is outside the triangle.
  Value finishPair(chunk::PairOp pair, Value sum);
  /// D[i, j] = Π f[m] over j < m ≤ i, or j < m < i if `isEarly`, for a factor without the key axis.
  Value decayBetweenTokens(Value factor, bool isEarly);
  Value keepTriangle(Value matrix, chunk::Triangle triangle);
  Value multiply(Value left, Value right, Value addend, LayoutAttr result);
  Value produceLevel(chunk::LevelOp op);

  /// Whether the current panel lies past the keys that rotations turn.
  bool isPastAngles = false;
  bool hasStoredInvariants = false;
  /// [T] with a token in each lane, and the tensor-core fragments [T, panel of keys] and [T, T'].
  LayoutAttr byLane, byPanel, bySource;
  const schedule::Sweeps &sweeps;
  llvm::DenseMap<Value, ChunkBuffer> storedVectors;
  /// The results of scaledPanel for the current panel, by its arguments.
  llvm::DenseMap<std::tuple<Value, Value, chunk::Span, int>, Value> scaledPanels;
  /// The current panel of each input that pairs take as it is stored.
  llvm::DenseMap<Value, Value> storedPanels;
  /// The operands that the current panel has computed and rounded, and their tiles.
  llvm::SmallVector<std::pair<Value, Value>> roundedInPanel;
};

} // namespace recurc::emit
