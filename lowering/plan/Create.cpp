#include "lowering/analysis/RunningAngles.h"
#include "lowering/plan/Passes.h"
#include "lowering/plan/Stages.h"
#include "lowering/support/BoundTensor.h"
#include "lowering/target/Target.h"

using namespace mlir;

namespace recurc {

#define GEN_PASS_DEF_PLANCREATE
#include "lowering/plan/Passes.h.inc"

namespace {

/// Appends a program to the module, and returns a builder inside it.
OpBuilder startProgram(ModuleOp module, plan::ProgramKind kind, Location location) {
  OpBuilder b = OpBuilder::atBlockEnd(module.getBody());
  b.createBlock(&plan::ProgramOp::create(b, location, kind, /*form=*/nullptr).getRegion());
  return b;
}

/// The bindings of the inputs' gradients that the module's signature lists.
DictionaryAttr wantedGradients(rec::FuncOp func) {
  auto signature =
      func->getParentOp()->getAttrOfType<plan::SignatureAttr>(plan::kSignatureAttribute);
  NamedAttrList gradients;
  if (signature && signature.getTensors())
    for (auto input : func.getOps<rec::InputOp>())
      if (auto entry = signature.getTensors().getNamed(gradientName(input.getName())))
        gradients.append(*entry);
  return gradients.getDictionary(func.getContext());
}

/// The tensors that the call writes: the outputs, or in a backward pass the wanted `gradients`.
SmallVector<Port> resultsOf(rec::FuncOp func, DictionaryAttr gradients) {
  SmallVector<Port> results;
  if (!gradients) {
    for (auto output : func.getOps<rec::OutputOp>())
      results.push_back({output.getName().str(), output.getDims(), output.getBindingAttr()});
    return results;
  }
  for (auto input : func.getOps<rec::InputOp>()) {
    std::string name = gradientName(input.getName());
    if (auto binding = gradients.getAs<rec::BindingAttr>(name))
      results.push_back({name, input.getDims(), binding});
  }
  return results;
}

/// Adds the program that checks the indices and zeroes the padding. Its function only lists the
/// tensors to zero, each as an output of a `rec.total` without operands.
void createIndexCheck(rec::FuncOp func, DictionaryAttr gradients) {
  auto module = func->getParentOfType<ModuleOp>();
  OpBuilder b = startProgram(module, plan::ProgramKind::IndexCheck, func.getLoc());
  auto check = cast<rec::FuncOp>(b.cloneWithoutRegions(*func));
  b.createBlock(&check.getRegion());
  Value zero = rec::TotalOp::create(b, func.getLoc(), b.getF32Type(), ValueRange());
  for (const Port &result : resultsOf(func, gradients))
    result.createOutput(b, zero);
  createStage({check, "checks the indices, and writes zeros for padding"});
}

struct PlanCreate : impl::PlanCreateBase<PlanCreate> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    Block *body = module.getBody();
    auto func = llvm::hasSingleElement(*body) ? dyn_cast<rec::FuncOp>(body->front()) : nullptr;
    if (!func) {
      emitError(module.getLoc(), "a plan starts from one specialized rec.func");
      return signalPassFailure();
    }
    DictionaryAttr gradients =
        plan::optionsOf(module).getBackward() ? wantedGradients(func) : nullptr;
    module->removeAttr(plan::kSignatureAttribute);
    if (gradients)
      markRunningAngle(func, gradients);

    OpBuilder b = startProgram(module, plan::ProgramKind::Whole, func.getLoc());
    auto recurrence = plan::RecurrenceOp::create(b, func.getLoc(), /*purpose=*/nullptr, gradients);
    Block *inside = &recurrence.getRegion().emplaceBlock();
    func->moveBefore(inside, inside->end());
    // On the CPU, the runtime checks the indices before it launches anything.
    if (func->hasAttr(plan::kIndicesAttribute) && !isForCpu(module))
      createIndexCheck(func, gradients);
  }
};

} // namespace
} // namespace recurc
