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
  /// With a ring: the loop of this prepare warp, which takes every `prepareWarps`-th chunk.
  void run(Value warp);
  /// Without a ring: prepares one chunk, into its image.
  void runOnce(Value chunk);

private:
  // PrepareRole.cpp
  void prepareChunk();
  void sweep(int depth);
  void storeForScan(int depth, bool inSweep);
  ChunkBuffer vectorOf(Value value);
  Value storeVector(Value value, Value tile);
  /// A new vector along T, or a scalar, that only this role uses.
  ChunkBuffer addVector(bool hasTokens);
  ChunkBuffer stash(Value tile);
  Value loadAlong(Axis axis, ChunkBuffer vector, LayoutAttr layout);
  Value produceMatrix(mlir::Operation *op, LayoutAttr layout);
  Value multiplyTokens(chunk::MatmulOp op);
  Value produce(Value value, LayoutAttr layout) override;
  LayoutAttr layoutFor(AxisSet has) override;
  size_t scopeFor(Value value) override;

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

  /// [T] with a token in each lane, and the tensor-core fragments [T, panel of keys] and [T, T'].
  LayoutAttr byLane, byPanel, bySource;
  const schedule::Sweeps &sweeps;
  llvm::DenseMap<Value, ChunkBuffer> storedVectors;
  /// The results of scaledPanel for the current panel, by its arguments.
  llvm::DenseMap<std::tuple<Value, Value, chunk::Span, int>, Value> scaledPanels;
};

} // namespace recurc::emit
