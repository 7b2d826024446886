// Everything without the row axis, by one warp for each chunk. Values along T alone have a token in
// each lane, and reach other layouts through a vector in the stage. Values with the key axis are
// never whole in registers: sweeps compute them a panel of keys at a time.
#pragma once

#include "lowering/emit/Role.h"

namespace recurc::emit {

class PrepareRole : public Role {
public:
  explicit PrepareRole(ChunkedKernel &chunked);
  /// As a role of the ring, and as a kernel that takes one chunk.
  void run(Value warp);
  void runOnce(Value chunk);

private:
  // PrepareRole.cpp
  void prepareChunk();
  void sweep(int depth);
  void supply(int depth, bool inSweep);
  Placement vectorOf(Value value);
  Value storeVector(Value value, Value tile);
  /// The next of the spare vectors, as one along T or as a scalar.
  Placement takeSpareVector(bool hasTokens);
  Placement stash(Value tile);
  Value loadAlong(Axis axis, Placement vector, LayoutAttr layout);
  Value produceMatrix(mlir::Operation *op, LayoutAttr layout);
  Value multiplyTokens(chunk::MatmulOp op);
  Value produce(Value value, LayoutAttr layout) override;
  LayoutAttr layoutFor(AxisSet has) override;
  size_t scopeFor(Value value) override;

  // Pairs.cpp
  Code::Values pairsOfPanel(llvm::ArrayRef<chunk::PairOp> pairs, mlir::ValueRange sums);
  /// A panel of the value, times the factor's decays within blocks of `length` tokens.
  Value scaledPanel(Value value, Value factor, chunk::Span span, int length);
  /// A product with a decay, if a pair has done most of its work. Otherwise null.
  Value continueScaling(mlir::Operation *product);
  Value finishPair(chunk::PairOp pair, Value sum);
  Value decayBetweenTokens(Value factor, bool isEarly);
  Value keepTriangle(Value matrix, chunk::Triangle triangle);
  Value multiply(Value left, Value right, Value addend, LayoutAttr result);
  Value produceLevel(chunk::LevelOp op);

  LayoutAttr byLane, byPanel, bySource;
  const schedule::Sweeps &sweeps;
  llvm::ArrayRef<Placement> spareVectors;
  llvm::DenseMap<Value, Placement> storedVectors;
  /// By value, factor, span and length, for the current panel.
  llvm::DenseMap<std::tuple<Value, Value, chunk::Span, int>, Value> scaledPanels;
};

} // namespace recurc::emit
