// A `rec.gather` stores its input's tile in shared memory, with a row for each token, and each
// thread then loads the entries that it needs.
#pragma once

#include "dialect/rec/Axes.h"
#include "lowering/support/Types.h"

#include "llvm/ADT/SetVector.h"

namespace recurc::schedule {

/// The distance between those rows, in elements. Lanes that read one column for different tokens
/// would hit the same bank, so rows are padded by one vector.
inline int gatherPitch(int columns) { return static_cast<int>(llvm::alignTo(columns, 4)) + 4; }

/// The shared memory of all the function's gathers. A tile has so many tokens, and `columnsOf` says
/// how many entries along an axis.
inline int gatherBytes(rec::FuncOp func, rec::AxisAnalysis &axes, int tokens,
                       llvm::function_ref<int(rec::Axis)> columnsOf) {
  llvm::SetVector<mlir::Value> inputs;
  func.walk([&](rec::GatherOp gather) { inputs.insert(gather.getInput()); });
  int words = 0;
  for (mlir::Value input : inputs)
    words += (axes.of(input).has(rec::kTime) ? tokens : 1) *
             gatherPitch(columnsOf(axes.of(input).features().list().front()));
  return words * kF32Bytes;
}

} // namespace recurc::schedule
