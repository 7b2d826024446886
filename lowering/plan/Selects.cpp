#include "lowering/plan/Selects.h"

#include "dialect/rec/Extension.h"
#include "lowering/analysis/StateAnalysis.h"
#include "lowering/plan/Passes.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {
namespace {

constexpr llvm::StringLiteral kFlagPrefix = "~flag";

/// A call may write its final states over the initial ones, which the repeat still needs. So a
/// first stage copies those that `func` reads, and `func` takes the copies.
void copyInitialStates(plan::FormOp form, FuncOp func, int &nextBuffer) {
  AxisAnalysis axes(func);
  auto states = llvm::filter_to_vector(func.getOps<InputOp>(), [&](InputOp input) {
    return !plan::isBufferName(input.getName()) && !axes.of(input).has(kTime) &&
           AxisSet{kBatch, kHead}.within(axes.of(input)) && BoundTensor(input).group.empty();
  });
  auto isFinalState = [&](OutputOp output) {
    return !plan::isBufferName(output.getName()) && !axes.of(output.getDims()).has(kTime);
  };
  if (states.empty() || llvm::none_of(func.getOps<OutputOp>(), isFinalState))
    return;
  OpBuilder b = OpBuilder::atBlockBegin(form.getBody());
  FuncOp copier = b.cloneWithoutRegions(func);
  copier->removeAttr(plan::kRepeatedAttribute);
  b.createBlock(&copier.getRegion());
  auto originals =
      llvm::map_to_vector(states, [&](InputOp x) { return b.clone(*x)->getResult(0); });
  auto loop = ScanOp::create(b, func.getLoc(), TypeRange(), ValueRange(), b.getArrayAttr({}));
  b.createBlock(&loop.getRegion());
  YieldOp::create(b, func.getLoc(), ValueRange());
  b.setInsertionPointAfter(loop);
  Type element = plan::optionsOf(form).getF64() ? b.getF64Type() : b.getF32Type();
  for (auto [state, original] : llvm::zip(states, originals)) {
    Port port = declareBuffer(copier, axes, "~" + std::to_string(nextBuffer++),
                              bufferDimsOf(state, axes), element);
    port.createOutput(b, original);
    OpBuilder beforeState(state);
    state.replaceAllUsesWith(port.createInput(beforeState, state.getLoc()).getResult());
    state.erase();
  }
  createStage({copier, "a copy of the initial states"});
}

/// Appends copies of the serial form's buffers and stages, which run only where the flag is set.
void appendRepeat(plan::FormOp form, plan::FormOp serial, plan::BufferOp flag) {
  int nextBuffer = nextBufferNumber(form->getParentOfType<ModuleOp>());
  OpBuilder b = OpBuilder::atBlockEnd(form.getBody());
  for (Operation &op : *serial.getBody()) {
    auto stage = dyn_cast<plan::StageOp>(op);
    if (!stage) {
      b.clone(op);
      continue;
    }
    auto func = cast<FuncOp>(b.clone(*stage.getFunction()));
    func->setAttr(plan::kRepeatedAttribute, flag.getNameAttr());
    if (!cast<plan::RecurrenceOp>(form->getParentOp()).getGradients())
      copyInitialStates(form, func, nextBuffer);
    createStage(
        {func, (stage.getPurpose() + " again, if the flag is set").str(), stage.getChunked()});
  }
}

} // namespace

bool hasSelectOnMatrix(ScanOp scan, AxisAnalysis &axes) {
  if (llvm::any_of(scan.getOps<arith::SelectOp>(), [&](Value x) { return axes.isMatrix(x); }))
    return true;
  return llvm::any_of(scan.getStates(), [&](Value state) {
    return axes.isMatrix(state) &&
           llvm::any_of(StateAnalysis(state).pathToNext(), llvm::IsaPred<arith::SelectOp>);
  });
}

void addFlag(Graph &graph, ArrayRef<const Carry *> carries, bool isBackward, Value other) {
  StageId stage = graph.addStage({}, "whether a state has met a NaN");
  Algebra &b = graph.b;
  Value sum;
  for (const Carry *carry : carries) {
    Value total = carry->final;
    for (Axis axis : graph.axes.of(total).features().list())
      total = graph.pin(b.contract(total, {}, axis), stage);
    sum = graph.pin(b.add(sum, total), stage);
  }
  SmallVector<DimAttr> dims;
  if (!isBackward)
    dims.push_back(DimAttr::plain(b.getContext(), kBatchAxis));
  Type element = plan::optionsOf(graph.func).getF64() ? b.getF64Type() : b.getF32Type();
  Port flag = declareBuffer(graph.func, graph.axes, graph.freshName(kFlagPrefix), dims, element);
  graph.contribute(sum, flag);
  if (other)
    graph.contribute(other, flag);
}

#define GEN_PASS_DEF_PLANREPEATSELECTS
#include "lowering/plan/Passes.h.inc"

namespace {

struct PlanRepeatSelects : impl::PlanRepeatSelectsBase<PlanRepeatSelects> {
  void runOnOperation() override {
    getOperation().walk<WalkOrder::PreOrder>([](plan::RecurrenceOp recurrence) {
      auto forms = llvm::to_vector(recurrence.getOps<plan::FormOp>());
      for (plan::FormOp form : forms)
        for (auto buffer : llvm::to_vector(form.getOps<plan::BufferOp>()))
          if (buffer.getName().starts_with(kFlagPrefix))
            appendRepeat(form, forms.back(), buffer);
      return WalkResult::skip();
    });
  }
};

} // namespace
} // namespace recurc
