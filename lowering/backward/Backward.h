// The backward pass of a scan, as stages that are scans themselves.
#pragma once

#include "lowering/backward/Adjoints.h"
#include "lowering/chunk/LinearStep.h"

namespace recurc {

/// Whether the value is only a tensor times scalars. `chunk-hoist-scales` takes those out of a
/// matrix product, so the tensor is used as it is stored.
bool isScaledTensor(mlir::Value value, rec::AxisAnalysis &axes);

/// Builds the graph of a backward pass. Call one of the six methods below, and then `graph.cut()`.
/// A method that fails leaves an `obstacle`.
class Backward {
public:
  /// Takes over a normalized function with a `rec.scan` or `rec.conv`. Each of its outputs stands
  /// for the gradient that the caller gives of it. `gradients` has a binding for each input's
  /// gradient that the caller wants.
  Backward(rec::FuncOp func, mlir::DictionaryAttr gradients);

  /// For any step. One stage runs forwards and saves the states at the start of each span. A second
  /// takes the spans from the last, recomputes each one's states, and runs the step's derivative
  /// backwards over them. On a GPU, it calls `record` instead if that suits the step.
  mlir::LogicalResult replay();
  /// For a diagonal step: the same two stages, with a span for each tile of their kernels.
  mlir::LogicalResult stream();
  /// For a linear step: the adjoint of its chunk form, as two scans and a map over chunks. See
  /// ChunkGradients.cpp.
  mlir::LogicalResult differentiateChunks();
  /// For a linear step: four linear scans, each of which can be chunked. See Transpose.cpp.
  mlir::LogicalResult transpose();

  /// For a convolution: one streaming stage, which takes spans of tokens in parallel.
  mlir::LogicalResult convolve();

  /// For a step without states: each token is differentiated by itself, in a parallel stage.
  mlir::LogicalResult differentiateStateless();

  [[nodiscard]] std::optional<Obstacle> obstacle() const {
    return adjoints.obstacle ? adjoints.obstacle : ownObstacle;
  }

  Graph graph;

private:
  friend class ChunkGradients;
  friend class Recording;
  friend class Transposition;

  /// Saves a few vectors for every token, so that nothing is replayed; see Record.cpp. If the step
  /// does not suit that, this changes nothing and returns no result.
  std::optional<mlir::LogicalResult> record();
  /// What `replay` does, with spans of this many tokens. With `mayRound`, the saved states may be
  /// bf16. DiagonalStep explains `dividedBySums`.
  mlir::LogicalResult replaySpans(int span, bool mayRound, std::optional<rec::Axis> dividedBySums);
  /// The gradient of a matrix that all tokens share is a sum of outer products of their vectors. If
  /// it is large, this leaves that sum to a later stage, which can take it by matrix products.
  void deferOuterProducts(mlir::Value weight, StageId reversing);
  /// If all tokens share the op's result and it is a matrix, adds up its adjoints in a state of the
  /// reverse stage. The ops that compute it are then differentiated once, and not for each token.
  void sumOverTokens(mlir::Operation *op, StageId reversing);
  /// Takes the feeders out of the scan, which leaves it one matrix state. Returns that state's
  /// axes, or sets an obstacle.
  std::optional<Sides> isolateMatrix();
  /// Of each token's sums that do not depend on the state, moves those that `moves` picks to a
  /// parallel stage before the scans. `readsStage` is the parallel stage after the first scan.
  void pinSums(StageId readsStage, llvm::function_ref<bool(mlir::Operation *)> moves);
  /// The obstacle if a reverse scan needs this value, but only a later stage computes it.
  std::optional<Obstacle> checkReadyBy(StageId scanStage, mlir::Value value);
  /// Propagates the gradients of the outputs without T back through the ops after the loop.
  /// `finals` stand for the final states in the graph. Returns the adjoint of each.
  mlir::FailureOr<llvm::SmallVector<mlir::Value>> seedFinalStates(mlir::ValueRange finals);
  /// Gives `outputs`, the graph's copies of what the step yields, the caller's gradients as their
  /// adjoints. Also gives the scan's initial states the adjoints `ofInitialStates`.
  void seedLoop(mlir::ValueRange outputs, mlir::ValueRange ofInitialStates);
  /// Adds the adjoint of each wanted input to its gradient tensor, or zero if it has none.
  void contributeGradients();
  /// Reads the gradient that the caller gives of an output.
  mlir::Value gradientOf(rec::OutputOp output);

  /// Null for a convolution.
  rec::ScanOp scan;
  mlir::DictionaryAttr gradients;
  std::optional<Obstacle> ownObstacle;
  llvm::SmallVector<mlir::Value> wanted;
  Adjoints adjoints;
};

} // namespace recurc
