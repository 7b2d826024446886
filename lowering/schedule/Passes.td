#ifndef RECURC_SCHEDULE_PASSES_TD
#define RECURC_SCHEDULE_PASSES_TD

include "lowering/support/StagePass.td"

// Shared memory is counted from the types of the buffers that the kernel will have.
defvar CountsSharedMemory = ["::recurc::tile::TileDialect"];

def PlanChooseStrips : StagePass<"plan-choose-strips"> {
  let summary = "Let a serial kernel take several heads at once";
  let description = [{
    A step whose values have few elements cannot fill a block with one head. Its function gets the widest
    `strip` that divides every group of heads, and whose largest value still fits in a block.
  }];
}

def PlanAssignPrecision : StagePass<"plan-assign-precision"> {
  let summary = "Decide what each chunk loop's products multiply";
  let description = [{
    Writes `plan.precision`. Operands have 16 bits only where the target multiplies them, some input has
    that type, and the results need no more. Where those results go into a sum that cancels, each computed
    operand has two parts.
  }];
}

def PlanCheckMaps : StagePass<"plan-check-maps", CountsSharedMemory> {
  let summary = "Rule out the maps over chunks that do not suit the target";
  let description = [{
    A map that would run out of registers marks its form `spills`. So does one that lacks shared memory,
    which becomes a careful map, with a remark. One that has no schedule even then blocks its form.
    This comes before the levels `rec` and `chunk` are printed, so they show the backward pass that runs.
  }];
}

def PlanChooseChunk : StagePass<"plan-choose-chunk"> {
  let summary = "Choose the length of chunks, and the axis that warps divide";
  let description = [{
    Writes `plan.chunking`. A GPU's kernel carries its states as accumulators, so it takes matrices over
    two axes, and sums along one of them. A loop of any other shape blocks its form.
  }];
}

def ChunkFoldScales : StagePass<"chunk-fold-scales"> {
  let summary = "Move tokens' scales from the scan's tiles into matrices, and join the rest";
  let description = [{
    In bf16, a scale that all terms of a matmul's tokens share goes into its matrix, and two scales of
    one tile become one. `FoldScales.cpp` has the equations.
  }];
}

def ChunkScaleF16 : StagePass<"chunk-scale-f16"> {
  let summary = "Bring computed operands into the range of f16";
  let description = [{
    Divides each token's operand by a scale, and applies that scale to the product in f32. `F16Range.cpp`
    has the equations.
  }];
}

def PlanChooseSchedule : StagePass<"plan-choose-schedule", CountsSharedMemory> {
  let summary = "Give each stage its variants";
  let description = [{
    Each variant has a schedule from a cost model: `ChunkSchedule.cpp` for a chunk loop,
    `MapSchedule.cpp` for a map, `SerialSchedule.cpp` for a scan, and `StreamSchedule.cpp` for a
    convolution. A stage that fits the target's registers and shared memory under no schedule blocks its
    form.
  }];
}

def PlanAddCarefulMaps : StagePass<"plan-add-careful-maps", CountsSharedMemory> {
  let summary = "Follow each map with one that repeats, with care, the heads that have a NaN";
  let description = [{
    A map's matrices have zeros where one token cannot reach another, but 0 · NaN is NaN. So each scan
    before it gets a buffer of marks, which say whose final state is not finite. A copy of the map's
    stage, with a `careful` precision, takes the marked heads again.
  }];
}

def PlanSeparatePreparation : StagePass<"plan-separate-preparation", CountsSharedMemory> {
  let summary = "Prepare chunks in a stage of their own, where warps have no roles";
  let description = [{
    A chunked stage whose supply is not a ring becomes two. The first prepares every chunk at once, and
    writes the results to a new buffer. The second scans them.
  }];
}

def PlanListWork : StagePass<"plan-list-work"> {
  let summary = "Let blocks take packed sequences longest first";
  let description = [{
    On CUDA, marks each function whose blocks walk whole packed sequences as `plan.listed`, and adds
    the program that writes their work list.
  }];
}

#endif
