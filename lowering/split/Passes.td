#ifndef RECURC_SPLIT_PASSES_TD
#define RECURC_SPLIT_PASSES_TD

include "lowering/support/StagePass.td"

def PlanSplitTime : StagePass<"plan-split-time"> {
  let summary = "Add the program that takes the segments of each sequence in parallel";
  let description = [{
    A step that is affine in each state takes it to M s + N over a segment. The program has a recurrence
    for each N, each M, and each chain from segment to segment, and then the step itself on all segments.
    `Segments.cpp` has the equations.

    With the option `split = always`, it replaces the program for whole sequences, and a step that is not
    affine is an error. The pass also refuses checkpoints of a state that cannot be resumed from its pool.
  }];
}

def PlanSplitStates : StagePass<"plan-split-states"> {
  let summary = "Give each group of states that read one another a recurrence of its own";
  let description = [{
    The parts run in order, and each takes what it needs of the earlier ones from buffers. Every part
    then has its own forms. A state that is read along both of its axes, or by a vector that comes from
    another read of it, is first copied, and a complex decay's phase becomes a state of its own. So does
    a matrix of weights that is not fed back. A first part without states computes any feature maps.
    `States.cpp` has an example.

    A step is left whole if it has no matrix state that is affine, or if the caller asks for the serial form.
  }];
}

def PlanSplitTokens : StagePass<"plan-split-tokens"> {
  let summary = "Differentiate a step with successive writes as one write for each subtoken";
  let description = [{
    Where each of a token's writes reads what the ones before it have written, as in DeltaProduct, the
    backward pass becomes that of a step with one write, over more tokens. Steps without states copy
    the operands to buffers in that order, and take their gradients back. `Subtokens.cpp` has an example.
  }];
}

#endif
