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

#endif
