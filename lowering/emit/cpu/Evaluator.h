// Emits the loops that compute one op's array from its operands' arrays.
#pragma once

#include "dialect/chunk/ChunkOps.h"
#include "lowering/emit/cpu/Arrays.h"

namespace recurc::cpu {

class Evaluator {
public:
  Evaluator(Code &b, Arrays &arrays, rec::AxisAnalysis &axes, mlir::Type real)
      : b(b), arrays(arrays), axes(axes), real(real) {}

  /// Emits the op's loops. An elementwise op with a single elementwise user gets none: it is fused
  /// into that user's loop.
  void evaluate(mlir::Operation *op);
  /// Evaluates the leading ops in one loop, as far as they are elementwise over the same axes, and
  /// returns their count. This saves compile time, which in LLVM grows with the square of the
  /// number of loops in a function.
  size_t evaluateTogether(llvm::ArrayRef<mlir::Operation *> ops);
  /// The value at a point, as a vector.
  mlir::Value at(mlir::Value value, const Point &point);
  /// Fills an array, repeating the value along the axes that it lacks.
  void copy(mlir::Value value, const Array &to);
  /// `outer` fixes the axes that only one of them has.
  void copy(const Array &from, const Array &to, const Point &outer);

  /// Gives a value an array, which the caller fills.
  Array define(mlir::Value value) { return stored[value] = arrays.allocate(axes.of(value)); }

  /// Where a convolution's adjoint finds what it needs of other tokens. Each number is an i64.
  struct Surroundings {
    /// The gradient of the output along T', for a span and the W − 1 tokens after it.
    Array ofOutputs;
    /// The tokens from the span's start to the end of its sequence.
    mlir::Value remaining;
  };
  /// The gradients of the input and the weights at one token of the span.
  void convolveBack(rec::ConvAdjointOp op, const Surroundings &around, mlir::Value token);
  /// The gradient of the state, for the span that starts its sequence.
  void defineStateGradient(rec::ConvAdjointOp op, const Surroundings &around);

  llvm::DenseMap<mlir::Value, Array> stored;

private:
  bool isFused(mlir::Operation *op);
  mlir::Value apply(mlir::Operation *op, const Point &point);
  /// Gives each op an array, and fills them in one loop. They have the same axes.
  void storeTogether(llvm::ArrayRef<mlir::Operation *> ops);
  void reduce(mlir::Operation *op, rec::Reduction kind, rec::Axis axis);
  void swapPartners(rec::PartnerOp op);
  // ChunkOps.cpp
  void decay(chunk::DecayOp op);
  void accumulate(chunk::AccumulateOp op);
  void decayAdjoint(chunk::DecayAdjointOp op);
  void between(chunk::BetweenOp op);
  void below(chunk::BelowOp op);
  void pair(chunk::PairOp op);
  void pairWithoutDecay(chunk::PairOp op, const Array &result);
  void inverse(chunk::InverseOp op);
  void compose(chunk::ComposeOp op);
  void composeTransposed(chunk::ComposeOp op, const Array &result);
  void matmul(chunk::MatmulOp op);
  void matmulTransposed(chunk::MatmulOp op, const Array &result);
  // Convolution.cpp
  void convolve(rec::ConvOp op);
  mlir::Value inputGradient(rec::ConvAdjointOp op, const Surroundings &around, mlir::Value token,
                            const Point &point);

  /// Folds `step` over the indices from 0 to `count`.
  mlir::Value fold(mlir::Value count, int64_t stride, mlir::Value start,
                   llvm::function_ref<mlir::Value(mlir::Value index, mlir::Value carried)> step);
  mlir::Value multiplyAdd(mlir::Value x, mlir::Value y, mlir::Value sum);
  mlir::Value acrossLanes(rec::Reduction kind, mlir::Value vector);

  Code &b;
  Arrays &arrays;
  rec::AxisAnalysis &axes;
  mlir::Type real;
  /// In a backward pass, the input that each tap of the convolution took at the current token.
  Array tapInputs;
};

} // namespace recurc::cpu
