// The order in which a prepare warp computes a chunk's values.
//
// A value with the key axis is never whole in a warp's registers. The warp *sweeps* along that
// axis, a panel of 16 keys at a time, and a sum over keys is known only after its sweep. For
// example,
//     n = Σ_k k²;   P = pair(q, k / √n)
// takes two sweeps: the first finds n, and the second can then scale the keys and multiply them.
#pragma once

#include "lowering/schedule/ChunkProblem.h"

#include "llvm/ADT/MapVector.h"

namespace recurc::schedule {

inline constexpr int kPanelKeys = 16;

class Sweeps {
public:
  Sweeps() = default;
  /// For the values that the scan needs, and all that they are computed from.
  Sweeps(const ChunkProblem &problem, llvm::ArrayRef<mlir::Value> wanted);

  /// How many sweeps come before each value is known. Operands come before their users.
  llvm::MapVector<mlir::Value, int> depths;
  /// The ops that sum along the key axis.
  llvm::SmallVector<mlir::Operation *> sums;

private:
  void visit(mlir::Value value, const ChunkProblem &problem, rec::AxisAnalysis &axes);

  /// The first sweep that makes any pair.
  int pairSweep = 0;
};

} // namespace recurc::schedule
