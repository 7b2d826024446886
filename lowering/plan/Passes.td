#ifndef RECURC_PLAN_PASSES_TD
#define RECURC_PLAN_PASSES_TD

include "lowering/support/StagePass.td"

def PlanCreate : StagePass<"plan-create"> {
  let summary = "Start the plan of a specialized spec";
  let description = [{
    Moves the function into a `plan.recurrence`, in the program for whole sequences. A GPU call with
    integer tensors also gets a program that checks them. Its one stage lists the call's results, which it
    fills with zeros where no sequence writes them.
  }];
}

def PlanListForms : StagePass<"plan-list-forms"> {
  let summary = "List the forms that each recurrence might take";
  let description = [{
    Each `plan.form` gets a copy of the function. The best form comes first.

    | Recurrence | Forms |
    |---|---|
    | a scan with a matrix state | chunked, then streaming if it is a few diagonal vectors, then serial |
    | a scan with other states | streaming if they are diagonal, then serial |
    | a scan without states | streaming |
    | a convolution | streaming; serial for a backward pass that cannot stream |

    A caller who asks for the serial form gets only that one, except for a convolution.
  }];
}

def PlanPartition : StagePass<"plan-partition"> {
  let summary = "Cut each form of a forward pass into stages";
  let description = [{
    Most forms are one stage. A chunked kernel takes one matrix state and sums along one of its axes, so
    what else a chunked form has goes into stages around it: the small states that feed the matrix come
    before it, and sums across what it reads, such as a norm of the output, come after it. Values pass
    between stages through buffers.
  }];
}

def PlanRepeatSelects : StagePass<"plan-repeat-selects"> {
  let summary = "Follow a chunked form that has multiplied by a select's mask with the serial form";
  let description = [{
    Zero times a NaN is not zero, so the chunked form has flagged whether its state has met one. The stages
    that this pass adds run only then. `Selects.h` has the reasons.
  }];
}

def PlanChooseForm : StagePass<"plan-choose-form"> {
  let summary = "Keep each recurrence's best form that has no obstacle";
  let description = [{
    The stages of that form replace the `plan.recurrence`. Passing over the chunked form is a remark with
    the obstacle's place and reason, or an error if the caller has asked for chunks. A program for
    segments in which every form of some recurrence has an obstacle is dropped with a remark, if there
    is also a program for whole sequences.
  }];
}

def PlanFindResiduals : StagePass<"plan-find-residuals"> {
  let summary = "Mark the stages of a backward pass that only find its residuals again";
  let description = [{
    They repeat work of the forward pass, such as finding the state at each segment's start. A launch
    skips them if the caller has kept the residuals.
  }];
}

def PlanExport : StagePass<"plan-export"> {
  let summary = "Replace the plan by the JSON that the runtime reads";
  let description = [{
    Writes the module's attribute `recurc.plan`, and leaves only the kernels' functions. A buffer takes
    memory from the first stage that uses it to the last.
  }];
}

#endif
