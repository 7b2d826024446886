#include "lowering/plan/Passes.h"
#include "lowering/plan/Stateless.h"
#include "lowering/support/Forms.h"

using namespace mlir;
using recurc::plan::FormKind;
using recurc::plan::FormRequest;

namespace recurc {

#define GEN_PASS_DEF_PLANLISTFORMS
#include "lowering/plan/Passes.h.inc"

namespace {

/// Whether `rec.conv_adjoint` can compute this convolution's gradients. It needs more than one tap,
/// and a final state that goes straight to an output, with no ops on it.
bool streamsBackwards(rec::ConvOp conv) {
  rec::AxisAnalysis axes(cast<rec::FuncOp>(conv->getParentOp()));
  return axes.size(axes.axis(conv.getTapAxis())) > 1 &&
         llvm::all_of(conv.getFinalState().getUsers(), llvm::IsaPred<rec::OutputOp>);
}

LogicalResult listForms(rec::FuncOp func) {
  auto recurrence = dyn_cast<plan::RecurrenceOp>(func->getParentOp());
  if (!recurrence)
    return success();
  OpBuilder b(func);
  auto addEmptyForm = [&](FormKind kind) {
    auto form = plan::FormOp::create(b, func.getLoc(), kind, nullptr, nullptr, nullptr,
                                     /*byScans=*/false, /*spills=*/false);
    form.getRegion().emplaceBlock();
    return form;
  };
  auto addForm = [&](FormKind kind) {
    plan::FormOp form = addEmptyForm(kind);
    form.getBody()->push_back(func.clone());
    return form;
  };
  Operation *loop = rec::findRecurrence(func);
  // If the caller requires chunks, add a blocked chunked form, whose reason `plan-choose-form` then
  // reports.
  auto refuseChunks = [&](const char *reason) {
    if (requiresChunks(recurrence))
      std::ignore = blockForm(addEmptyForm(FormKind::Chunked), {loop->getLoc(), reason});
  };

  FormRequest request = plan::optionsOf(func).getForm();
  if (auto conv = dyn_cast<rec::ConvOp>(loop)) {
    refuseChunks("a convolution streams its tokens");
    bool streams = !recurrence.getGradients() || streamsBackwards(conv);
    addForm(streams ? FormKind::Streaming : FormKind::Serial);
  } else if (recurrence.getSerial() || request == FormRequest::Serial ||
             request == FormRequest::Decode) {
    addForm(FormKind::Serial);
  } else if (isStateless(func)) {
    refuseChunks("a step without states streams its tokens");
    addForm(FormKind::Streaming);
  } else {
    addForm(FormKind::Chunked);
    if (recurrence.getGradients())
      addForm(FormKind::Chunked).setByScans(true);
    addForm(FormKind::Serial);
  }
  func.erase();
  return success();
}

struct PlanListForms : impl::PlanListFormsBase<PlanListForms> {
  void runOnOperation() override {
    if (failed(forEachFunction(getOperation(), listForms)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
