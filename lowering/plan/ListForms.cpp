#include "lowering/analysis/Diagonal.h"
#include "lowering/plan/Passes.h"
#include "lowering/plan/Stateless.h"
#include "lowering/rec/Rewrites.h"
#include "lowering/support/BoundTensor.h"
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

bool hasMatrixState(Operation *loop) {
  return llvm::any_of(loop->getAttrOfType<ArrayAttr>("stateAxes").getAsRange<ArrayAttr>(),
                      [](ArrayAttr axes) { return axes.size() > 1; });
}

/// Whether a block should take a strip of heads together with all their features, as only a serial
/// kernel does. That is so if one head has too few channels for its accesses to coalesce, or if the
/// heads share the tokens' vectors, as Mamba-1's do.
bool suitsStrips(rec::FuncOp func, const DiagonalStep &step) {
  constexpr int kFewestChannels = 16;
  rec::AxisAnalysis axes(func);
  return plan::optionsOf(func).getStrip() > 1 && !step.channels.empty() &&
         (step.width(axes) < kFewestChannels || sharesVectors(func, axes));
}

/// A state such as [V, 2], whose two columns turn into each other, is two diagonal states. Returns
/// the step in those terms, or null if it is not diagonal even then.
OwningOpRef<rec::FuncOp> asDiagonalVectors(rec::FuncOp func) {
  OwningOpRef<rec::FuncOp> copy = func.clone();
  unrollRanks(*copy, /*toVectors=*/true);
  bool isDiagonal = !hasMatrixState(rec::findRecurrence(*copy)) &&
                    std::holds_alternative<DiagonalStep>(DiagonalStep::analyze(*copy));
  return isDiagonal ? std::move(copy) : nullptr;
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
  // The last part of a step that `plan-split-states` has cut up may have an empty loop.
  bool onlyCombinesFinalStates = loop->getNumResults() == 0;
  if (auto conv = dyn_cast<rec::ConvOp>(loop)) {
    refuseChunks("a convolution streams its tokens");
    bool streams = !recurrence.getGradients() || streamsBackwards(conv);
    addForm(streams ? FormKind::Streaming : FormKind::Serial);
  } else if (plan::Work::of(func).overSegments || onlyCombinesFinalStates ||
             request == FormRequest::Serial || request == FormRequest::Decode) {
    addForm(FormKind::Serial);
  } else if (isStateless(func)) {
    refuseChunks("a step without states streams its tokens");
    addForm(FormKind::Streaming);
  } else if (isa<rec::ScanOp>(loop) && !hasMatrixState(loop) && !requiresChunks(recurrence)) {
    std::variant<DiagonalStep, Obstacle> step = DiagonalStep::analyze(func);
    const auto *obstacle = std::get_if<Obstacle>(&step);
    if (obstacle == nullptr && !suitsStrips(func, std::get<DiagonalStep>(step)))
      addForm(FormKind::Streaming);
    // The segments of a sequence run in parallel anyway.
    else if (obstacle != nullptr && !func->hasAttr(plan::kSegmentsAttribute))
      std::ignore = blockForm(addEmptyForm(FormKind::Streaming), *obstacle);
    addForm(FormKind::Serial);
  } else {
    addForm(FormKind::Chunked);
    if (recurrence.getGradients())
      addForm(FormKind::Chunked).setByScans(true);
    if (isa<rec::ScanOp>(loop) && !requiresChunks(recurrence))
      if (OwningOpRef<rec::FuncOp> vectors = asDiagonalVectors(func))
        addEmptyForm(FormKind::Streaming).getBody()->push_back(vectors.release());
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
