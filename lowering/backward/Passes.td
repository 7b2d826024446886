#ifndef RECURC_BACKWARD_PASSES_TD
#define RECURC_BACKWARD_PASSES_TD

include "lowering/support/StagePass.td"

def PlanDifferentiate : StagePass<"plan-differentiate"> {
  let summary = "Replace each form of a backward pass by the stages that compute its gradients";
  let description = [{
    | Form | Stages |
    |---|---|
    | chunked | The adjoint of the step's chunk form, cut into two scans and a map over chunks. `ChunkGradients.cpp` has the equations. |
    | chunked, `byScans` | Four linear scans, each marked `chunked`, and parallel stages around them. `Transpose.cpp` has the equations, and `Restart.h` those of the stages that run only after a NaN. |
    | serial | One scan saves a state for each span. A second replays each span, and runs its adjoint. Where `Record.cpp` applies, the first saves vectors for each token instead, and nothing is replayed. |
    | streaming | One parallel stage. |

    Gradients that sum over tokens, sequences or heads get a stage with a `rec.total`. A step that a form
    cannot differentiate blocks that form.
  }];
}

def PlanKeepF16Precision : StagePass<"plan-keep-f16-precision"> {
  let summary = "Take bf16 out of the backward pass of f16 tensors, unless their range needs it";
  let description = [{
    `plan-differentiate` gives bf16 buffers and operands to any call in 16 bits. For tensors of f16:

    | Form | Becomes |
    |---|---|
    | chunked, on a target that multiplies f16 | An attempt in f16, a stage that judges the magnitudes that it has met, and the same stages in bf16 for the sequences that need them. `lowering/support/Magnitudes.h` has the rules. |
    | any other | The same stages, with buffers of f32. |
  }];
}

#endif
