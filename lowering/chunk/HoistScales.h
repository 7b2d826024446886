// `chunk-hoist-scales` for a chunk form that is about to be differentiated, one product at a time.
#pragma once

#include "lowering/support/Algebra.h"

namespace recurc {

class ScaleHoister {
public:
  ScaleHoister(Algebra &b, rec::Axis key) : b(b), key(key) {}

  /// Emits a pair, or a product with the state, with each token's scalars taken out of the operands
  /// that lie along the key axis. A pair also loses its decay, which has no feature axes:
  ///
  ///     pair(α r, β k, f)[i, j] = (α[i] · pair(r, k)[i, j]) · (β[j] · D[i, j]).
  ///
  /// Pairs with one writer share the last factor, and so its adjoint.
  mlir::Value hoist(mlir::Value product);

private:
  mlir::Value hoist(chunk::PairOp pair);

  Algebra &b;
  rec::Axis key;
  /// An operand's scale, which may be null, and the rest of it.
  llvm::DenseMap<mlir::Value, std::pair<mlir::Value, mlir::Value>> operands;
  /// D, by its factor and whether it is early; and β D, by β and D.
  llvm::DenseMap<std::pair<mlir::Value, int>, mlir::Value> decays;
  llvm::DenseMap<std::pair<mlir::Value, mlir::Value>, mlir::Value> weights;
};

} // namespace recurc
