// Reverse-mode differentiation of index notation. Tokens, sequences and heads are never summed
// here: an adjoint keeps those axes, and the tensor that it is added to says which to sum.
#pragma once

#include "lowering/plan/Graph.h"
#include "lowering/support/Obstacle.h"

namespace recurc {

class Adjoints {
public:
  explicit Adjoints(Graph &graph) : graph(graph), b(graph.b) {}

  /// Null where nothing has been added. A value without T has two: terms for each token, and a term
  /// that counts once.
  [[nodiscard]] mlir::Value of(mlir::Value value) const { return perToken.lookup(value); }
  [[nodiscard]] mlir::Value onceOf(mlir::Value value) const { return once.lookup(value); }
  /// Marks values whose adjoints are wanted.
  void activate(mlir::ValueRange sources);
  /// Adds a term that came from a value with the axes `from`, summed along those that `value`
  /// lacks.
  void add(mlir::Value value, mlir::Value term, rec::AxisSet from);
  /// The same for the adjoint of log |value|, which takes no division where the value is a product
  /// of exponentials and sigmoids. Returns the op that is neither, or null.
  mlir::Operation *addLogarithmic(mlir::Value value, mlir::Value term, rec::AxisSet from);

  /// Moves adjoints from each op of the graph to its operands, last first, and stops at `end`.
  /// `intercept` may take an op over by returning true. Fails at an op that has no derivative, and
  /// leaves `obstacle`.
  mlir::LogicalResult sweep(llvm::function_ref<bool(mlir::Operation *)> intercept = nullptr,
                            mlir::Operation *end = nullptr);

  /// Whether it depends on an input whose gradient is wanted.
  bool isActive(mlir::Value value);

  std::optional<Obstacle> obstacle;

private:
  mlir::Value sumAlong(mlir::Value term, rec::Axis axis);
  mlir::LogicalResult propagate(mlir::Operation *op, mlir::Value adjoint);
  void propagate(rec::AtOp op, mlir::Value adjoint);
  void propagate(rec::RunningOp op);
  /// The term for one operand of an elementwise op, or null if there is none.
  mlir::Value elementwise(mlir::Operation *op, unsigned operand, mlir::Value adjoint);

  Graph &graph;
  Algebra &b;
  llvm::DenseMap<mlir::Value, bool> activity;
  llvm::DenseMap<mlir::Value, mlir::Value> perToken, once;
  llvm::DenseMap<std::tuple<mlir::Value, mlir::Value, rec::Axis>, mlir::Value> sums;
};

} // namespace recurc
