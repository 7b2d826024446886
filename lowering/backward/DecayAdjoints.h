// The adjoint of a decay that has a feature axis. Such a decay cannot be a matrix between tokens,
// since each feature would have its own. So it stays inside the ops that use it:
//
//     along the keys    r ⊙ prefix f,   w ⊙ suffix f,   total f,   pair(r, w, decay f)
//     along the rows    y ⊙ prefix f,   w ⊙ suffix f,   total f,   matmul(M, w, decay f)
//
// Times its result's adjoint, each of these is one term of the sum in `chunk.decay_adjoint`. This
// class takes those ops over from the sweep, gathers their terms, and emits that one op for all.
//
// Along the keys, r and w are the step's readers and keys, and M is a pair's adjoint. Along the
// rows, the places are swapped: r is the adjoint of a read, w is an update, and M is the pair.
//
// That op decays only by the factors strictly between two tokens. A read that sees its own token's
// factor therefore has the reader r ⊙ f. If it also sees its own token's write, that adds the
// diagonal of M, which has no decay at all.
#pragma once

#include "lowering/backward/Adjoints.h"

#include <map>

namespace recurc {

class DecayAdjoints {
public:
  /// `factor` has one feature axis. `isAlongRows` says which of the state's two that is.
  DecayAdjoints(Adjoints &adjoints, Algebra &b, mlir::Value factor, bool isAlongRows)
      : adjoints(adjoints), b(b), factor(factor), isAlongRows(isAlongRows),
        tileAxes(b.axes.of(factor).features() | rec::AxisSet{rec::kTime}) {}

  /// Returns whether the op uses the decay. If so, this has taken its result's adjoint.
  bool gather(mlir::Operation *op);
  /// Adds the adjoints of the factor, the readers and the writers. Call it once all uses have been
  /// gathered, and sweep again afterwards.
  void finish();

private:
  /// A reader or a writer. `weight` is its E or F, and null stands for zero.
  struct Side {
    mlir::Value tokens;
    bool seesOwnFactor = false;
    mlir::Value weight;
  };
  /// A pair's diagonal, as a vector, with the numbers of its reader and its writer.
  struct Diagonal {
    mlir::Value entries;
    size_t reader = 0, writer = 0;
  };

  /// The side's number in the list, to which it is added if it is new.
  static size_t numberOf(llvm::SmallVector<Side> &sides, mlir::Value tokens, bool seesOwnFactor);
  void gatherScaled(mlir::Value tokens, chunk::DecayOp decay, mlir::Value adjoint);
  void gatherMatmul(chunk::MatmulOp matmul, mlir::Value adjoint);
  void gatherMatrix(mlir::Value matrix, chunk::Triangle triangle, mlir::Value reader,
                    mlir::Value writer);
  /// For a `lower` pair without a decay, or elementwise ops on those and on vectors.
  mlir::Value diagonalOf(mlir::Value matrix);
  void addToReader(size_t reader, mlir::Value term);

  Adjoints &adjoints;
  Algebra &b;
  mlir::Value factor;
  bool isAlongRows;
  /// T and the factor's feature axis.
  rec::AxisSet tileAxes;

  mlir::Value totalWeight;
  llvm::SmallVector<Side> readers, writers;
  std::map<std::pair<size_t, size_t>, mlir::Value> matrices;
  llvm::SmallVector<Diagonal> diagonals;
};

} // namespace recurc
