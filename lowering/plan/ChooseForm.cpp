#include "lowering/plan/Passes.h"
#include "lowering/support/Forms.h"

using namespace mlir;
using recurc::plan::FormKind;

namespace recurc {

#define GEN_PASS_DEF_PLANCHOOSEFORM
#include "lowering/plan/Passes.h.inc"

namespace {

Location placeOfObstacle(plan::FormOp form) { return form.getObstacleLocationAttr(); }

/// The best of these forms that has no obstacle, or null if they all have one.
plan::FormOp findViable(ArrayRef<plan::FormOp> forms) {
  plan::FormOp best;
  for (plan::FormOp form : forms) {
    if (form.getObstacle())
      continue;
    // A form that spills yields only to its own kind. It still beats a serial form, which is tens
    // of times slower.
    if (!best || (best.getSpills() && form.getKind() == best.getKind()))
      best = form;
  }
  return best;
}

FailureOr<plan::FormOp> choose(plan::RecurrenceOp recurrence) {
  auto forms = llvm::to_vector(recurrence.getOps<plan::FormOp>());
  if (forms.empty() ||
      llvm::any_of(forms, [](plan::FormOp x) { return !x.getOps<rec::FuncOp>().empty(); }))
    return recurrence.emitOpError("has not been cut into stages");
  plan::FormOp chosen = findViable(forms);
  // The last form is the most general, so its obstacle is the one that the user has to remove.
  if (!chosen)
    return emitError(placeOfObstacle(forms.back()), forms.back().getObstacleAttr().getValue());
  if (chosen.getKind() == forms.front().getKind() ||
      (chosen.getKind() == FormKind::Streaming && !requiresChunks(recurrence)))
    return chosen;

  auto best = cast<plan::FormOp>(chosen->getPrevNode());
  std::string reason = best.getObstacleAttr().str();
  // Either of a backward pass's two chunked forms would have done.
  if (StringRef other = forms.front().getObstacleAttr().getValue(); other != reason)
    reason += ", and " + other.str();
  if (requiresChunks(recurrence))
    return emitError(placeOfObstacle(best), "there is no chunked form: ")
           << reason << "; ask for the serial form, or leave the choice open";
  addRemark(recurrence, placeOfObstacle(best), "runs serially: " + reason);
  return chosen;
}

/// A program of several recurrences counts as chunked if any of them is.
void recordForm(plan::ProgramOp program, FormKind kind) {
  if (program.getForm() != FormKind::Chunked)
    program.setForm(kind);
}

void replaceByStages(plan::RecurrenceOp recurrence, plan::FormOp form) {
  if (ArrayAttr remarks = form.getRemarksAttr())
    for (auto remark : remarks.getAsRange<StringAttr>())
      addLocatedRemark(recurrence, remark);
  if (StringAttr purpose = recurrence.getPurposeAttr())
    for (auto stage : form.getOps<plan::StageOp>())
      stage.setPurposeAttr(purpose);
  recurrence->getBlock()->getOperations().splice(recurrence->getIterator(),
                                                 form.getBody()->getOperations());
  recurrence.erase();
}

/// Looks for a recurrence in which every form has an obstacle. Returns its last form, whose
/// obstacle is the one to report, or null if the program has no such recurrence.
plan::FormOp findDeadEnd(plan::ProgramOp program) {
  for (auto recurrence : program.getOps<plan::RecurrenceOp>()) {
    auto forms = llvm::to_vector(recurrence.getOps<plan::FormOp>());
    if (!forms.empty() && !findViable(forms))
      return forms.back();
  }
  return {};
}

/// Cutting a sequence into parallel segments is an optimization. If the segments' program cannot be
/// compiled, and the module also has a program for whole sequences, every call takes that one.
void dropBlockedSegments(ModuleOp module) {
  auto programs = llvm::to_vector(module.getOps<plan::ProgramOp>());
  if (llvm::none_of(programs,
                    [](plan::ProgramOp x) { return x.getKind() == plan::ProgramKind::Whole; }))
    return;
  for (plan::ProgramOp program : programs) {
    if (program.getKind() != plan::ProgramKind::Segments)
      continue;
    plan::FormOp blocked = findDeadEnd(program);
    if (!blocked)
      continue;
    addRemark(program, placeOfObstacle(blocked),
              "runs without segments: " + blocked.getObstacleAttr().getValue());
    program.erase();
  }
}

/// A backward pass runs the earlier pieces of a step forwards, in case a later piece's gradients
/// need their values. Only now is it known whether they do.
void dropUnreadStages(plan::ProgramOp program) {
  auto isRead = [](Value buffer) {
    return llvm::any_of(buffer.getUsers(), [&](Operation *user) {
      return llvm::is_contained(cast<plan::StageOp>(user).getReads(), buffer);
    });
  };
  auto stages = llvm::to_vector(program.getOps<plan::StageOp>());
  for (plan::StageOp stage : llvm::reverse(stages))
    if (!stage.getWrites().empty() && llvm::none_of(stage.getWrites(), isRead) &&
        !plan::writesCallersTensor(stage))
      stage.erase();
}

struct PlanChooseForm : impl::PlanChooseFormBase<PlanChooseForm> {
  void runOnOperation() override {
    dropBlockedSegments(getOperation());
    for (auto program : getOperation().getOps<plan::ProgramOp>()) {
      for (auto recurrence : llvm::make_early_inc_range(program.getOps<plan::RecurrenceOp>())) {
        FailureOr<plan::FormOp> form = choose(recurrence);
        if (failed(form))
          return signalPassFailure();
        recordForm(program, form->getKind());
        replaceByStages(recurrence, *form);
      }
      if (plan::optionsOf(program).getBackward())
        dropUnreadStages(program);
    }
  }
};

} // namespace
} // namespace recurc
