// Reverse-mode differentiation of the ops in a Graph. A value's *adjoint* is the gradient of the
// loss by that value. `sweep` visits the ops from last to first, and adds to each operand's adjoint
// the result's adjoint times the op's derivative.
//
// An operand that lacks one of the op's axes was broadcast along it, so its adjoint is summed along
// that axis. That is done here only for the axes that one block holds: the features, and the heads
// of a strip. An adjoint keeps its tokens, sequences and other heads, and `Graph::contribute` sums
// over those that the gradient tensor lacks.
//
// A value without T therefore has two adjoints. Take a scalar a, two tokens and K = 2:
//
//     y[t, k] = a x[t, k],   z = 3 a,   x = ((1, 2), (3, 4)),   and all adjoints of y and z are 1.
//
// From y, a gets Σ_k x[t, k] = (3, 7), a term *for each token*. From z it gets 3, a term that
// counts *once*. Its gradient is 3 + 7 + 3 = 13. Adding the two adjoints first would broadcast the
// 3 to both tokens, and give 16.
#pragma once

#include "lowering/plan/Graph.h"
#include "lowering/support/Obstacle.h"

namespace recurc {

class Adjoints {
public:
  explicit Adjoints(Graph &graph) : graph(graph), b(graph.b) {}

  /// The adjoint for each token, and the one that counts once. Null stands for zero.
  [[nodiscard]] mlir::Value of(mlir::Value value) const { return perToken.lookup(value); }
  [[nodiscard]] mlir::Value onceOf(mlir::Value value) const { return once.lookup(value); }
  /// Removes both, and returns their sum. This is for a value that has T, or that belongs to one
  /// chunk, so that no token shares it with another.
  mlir::Value take(mlir::Value value);
  /// Drops the adjoint for each token, and adds their total to the one that counts once.
  void replaceByTotal(mlir::Value value, mlir::Value total) {
    perToken.erase(value);
    once[value] = b.add(once.lookup(value), total);
  }
  /// Marks values whose adjoints are wanted.
  void activate(mlir::ValueRange sources);
  /// Marks a state as that of a chunk. All of the chunk's tokens share it and what is computed from
  /// it alone, so their adjoints are summed along T too.
  void activateChunkState(mlir::Value state);
  /// Adds a term to the value's adjoint. `from` are the axes of the op that the term comes from.
  /// The term is summed along those that `value` lacks and a block holds.
  void add(mlir::Value value, mlir::Value term, rec::AxisSet from);
  /// Like `add`, for a term of the adjoint of log |value|. The adjoint of the value itself would be
  /// term / value, which fails where the value underflows to zero. In a product of exponentials and
  /// sigmoids, the term goes straight to their arguments instead. It is divided only by the factors
  /// that are neither, which are added to `divisors`.
  void addLogarithmic(mlir::Value value, mlir::Value term, rec::AxisSet from,
                      llvm::SetVector<mlir::Value> &divisors);

  /// Moves adjoints from each op of the graph to its operands, last first, and stops at `end`.
  /// `intercept` may take an op over by returning true. Fails at an op that has no derivative, and
  /// leaves `obstacle`.
  mlir::LogicalResult sweep(llvm::function_ref<bool(mlir::Operation *)> intercept = nullptr,
                            mlir::Operation *end = nullptr);

  /// Whether it depends on an input whose gradient is wanted.
  bool isActive(mlir::Value value);

  /// For a running sum: what its uses add to its adjoint, over the tokens after each span and over
  /// all tokens. Where these are known in closed form, they need not be summed.
  struct KnownSums {
    mlir::Value afterSpan, total;
  };
  llvm::DenseMap<mlir::Operation *, KnownSums> knownSums;

  std::optional<Obstacle> obstacle;

private:
  mlir::Value sumAlong(mlir::Value term, rec::Axis axis);
  mlir::LogicalResult propagate(mlir::Operation *op, mlir::Value adjoint);
  void propagate(rec::AtOp op, mlir::Value adjoint);
  void propagate(rec::RunningOp op);
  /// The adjoints of `chunk` ops, in ChunkAdjoints.cpp.
  mlir::LogicalResult propagateInChunk(mlir::Operation *op, mlir::Value adjoint);
  void propagate(chunk::DecayOp op, mlir::Value adjoint);
  void propagate(chunk::BetweenOp op, mlir::Value adjoint);
  void propagate(chunk::AccumulateOp op, mlir::Value adjoint);
  void propagate(chunk::PairOp op, mlir::Value adjoint);
  void propagate(chunk::MatmulOp op, mlir::Value adjoint);
  /// Whether the value is computed once for each chunk.
  bool isPerChunk(mlir::Value value);
  /// The term for one operand of an elementwise op, or null if there is none.
  mlir::Value elementwise(mlir::Operation *op, unsigned operand, mlir::Value adjoint);

  Graph &graph;
  Algebra &b;
  llvm::DenseMap<mlir::Value, bool> activity;
  /// The cache of `isPerChunk`. It is empty unless the graph has a chunk's state.
  llvm::DenseMap<mlir::Value, bool> perChunk;
  llvm::DenseMap<mlir::Value, mlir::Value> perToken, once;
  llvm::DenseMap<std::tuple<mlir::Value, mlir::Value, rec::Axis>, mlir::Value> sums;
};

} // namespace recurc
