#ifndef RECURC_CHUNK_PASSES_TD
#define RECURC_CHUNK_PASSES_TD

include "lowering/support/StagePass.td"

def ChunkSerialize : StagePass<"chunk-serialize"> {
  let summary = "Take chunks of one token";
  let description = [{
    A `chunk.loop` that the user has written is right for chunks of any length. This pass replaces it by
    the `rec.scan` that it equals for a length of one, in a serial form and before differentiation.
  }];
}

def ChunkDerive : StagePass<"chunk-derive"> {
  let summary = "Derive a linear step's chunked form";
  let description = [{
    Replaces the `rec.scan` of each stage that is marked `chunked` by a `chunk.loop`, whose work is matrix
    products. If the step is not linear in one matrix state, the stage's form is blocked.
    `ChunkForm.h` has the equations.
  }];
}

def ChunkHoistScales : StagePass<"chunk-hoist-scales"> {
  let summary = "Move each token's scalars out of matrix products";
  let description = [{
    In `pair(β k, k)`, the factor β has no feature axis, so the product equals `β ⊙ pair(k, k)`. Then k goes
    from memory to the tensor cores as it is stored, and is neither loaded into registers nor rounded.
  }];
}

def ChunkSplitDecays : StagePass<"chunk-split-decays"> {
  let summary = "Write each matmul with a decay as plain matmuls";
  let description = [{
    A decay along the state's rows stands between the two operands of a `chunk.matmul`, where a tensor core
    cannot apply it. For chunks of C tokens, the matmul becomes a sum of log₂ C + 1 plain ones.
    `SplitDecays.cpp` has an example. The CPU applies such a decay directly, so there nothing changes.
  }];
}

#endif
