// A map's matrices have zeros where one token cannot reach another. But 0 · NaN is NaN, so a NaN
// spreads over its whole chunk. Guarding each product would slow every call, and so would testing
// the map's results.
//
// A NaN or an infinity in any token stays in the state of one of the two scans, though, to the end.
// So each warp of a scan tests its final state, and writes a *mark*: 1 if that is not finite, and
// otherwise 0. A second, careful map then repeats the marked heads of each sequence, with
// 0 · NaN = 0. On ordinary inputs it only reads the marks.
#pragma once

#include "dialect/contract/Plan.h"
#include "lowering/schedule/ChunkProblem.h"

namespace recurc::schedule {

/// The warps that hold a head's state, and so its marks.
inline int marksOfHead(const ChunkProblem &scan) {
  return llvm::divideCeilSigned(scan.rows, kRowsPerWarp) * scan.keyParts();
}

} // namespace recurc::schedule
