// The backward pass of a scan, as stages that are scans themselves.
#pragma once

#include "lowering/backward/Adjoints.h"

namespace recurc {

/// What the routes share: the ends of the graph, where gradients come in and go out.
class Backward {
public:
  /// Uses up a normalized function with a `rec.scan` or `rec.conv`, whose outputs stand for their
  /// gradients. `gradients` binds those of the inputs that are wanted. Each route that fails leaves
  /// an obstacle.
  Backward(rec::FuncOp func, mlir::DictionaryAttr gradients);

  /// Any step: the forward pass saves a state for each span, and each span is replayed from it.
  mlir::LogicalResult replay();
  /// A linear step: four linear scans that can be chunked.
  mlir::LogicalResult transpose();

  /// A convolution: one stream, whose threads each take a span of tokens.
  mlir::LogicalResult convolve();

  /// A step without states: every token by itself.
  mlir::LogicalResult spread();

  [[nodiscard]] std::optional<Obstacle> obstacle() const {
    return adjoints.obstacle ? adjoints.obstacle : ownObstacle;
  }

  Graph graph;

private:
  friend class Transposition;

  /// Sends the gradients of the outputs without T back to the final states, for which these values
  /// stand. Returns the adjoint of each.
  mlir::FailureOr<llvm::SmallVector<mlir::Value>> seedFinalStates(mlir::ValueRange finals);
  /// Starts the adjoints of one token, whose outputs these are, and of the initial states.
  void seedLoop(mlir::ValueRange outputs, mlir::ValueRange ofInitialStates);
  void handIn();
  mlir::Value gradientOf(rec::OutputOp output);

  /// Null for a convolution.
  rec::ScanOp scan;
  mlir::DictionaryAttr gradients;
  std::optional<Obstacle> ownObstacle;
  llvm::SmallVector<mlir::Value> wanted;
  Adjoints adjoints;
};

} // namespace recurc
