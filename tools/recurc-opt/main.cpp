// Runs single passes on IR of any level, for tests and for debugging.
#include "dialect/chunk/ChunkOps.h"
#include "lowering/chunk/Rewrites.h"
#include "lowering/pipeline/Backends.h"
#include "lowering/pipeline/Registration.h"
#include "lowering/rec/Rewrites.h"
#include "lowering/target/gpu/Passes.h"

#include "mlir/Pass/Pass.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "mlir/Transforms/Passes.h"

using namespace mlir;
using namespace recurc;

namespace {

using Step = std::function<LogicalResult(ModuleOp)>;

/// `Tag` gives each pass a type of its own.
template <class Tag>
struct StepPass : PassWrapper<StepPass<Tag>, OperationPass<ModuleOp>> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(StepPass)

  StepPass(StringRef argument, StringRef description, Step step)
      : argument(argument), description(description), step(std::move(step)) {}

  [[nodiscard]] StringRef getArgument() const override { return argument; }
  [[nodiscard]] StringRef getDescription() const override { return description; }
  void getDependentDialects(DialectRegistry &registry) const override {
    registerDialects(registry);
  }
  void runOnOperation() override {
    if (failed(step(this->getOperation())))
      this->signalPassFailure();
  }

  StringRef argument, description;
  Step step;
};

template <class Function>
void addStep(StringRef argument, StringRef description, Function step) {
  registerPass([=] { return std::make_unique<StepPass<Function>>(argument, description, step); });
}

/// Adds a pass that changes each function whose recurrence is a `LoopOp`, and normalizes them all.
template <class LoopOp, class Function>
void addRewrite(StringRef argument, StringRef description, Function rewrite) {
  addStep(argument, description, [=](ModuleOp module) {
    return success(llvm::all_of(module.getOps<rec::FuncOp>(), [&](rec::FuncOp func) {
      if (failed(normalize(func)))
        return false;
      if (isa<LoopOp>(rec::findRecurrence(func)))
        rewrite(func);
      return succeeded(normalize(func));
    }));
  });
}

void registerSteps() {
  addRewrite<rec::ScanOp>("rec-normalize", "Bring specs to the normal form", [](rec::FuncOp) {});
  addRewrite<rec::ScanOp>("rec-derive-chunks", "Derive chunked forms", [](rec::FuncOp func) {
    if (std::optional<Obstacle> obstacle = deriveChunks(func))
      emitRemark(obstacle->location, obstacle->reason);
  });
  addRewrite<chunk::LoopOp>("chunk-hoist-scales", "Move scalars out of matrix products",
                            [](rec::FuncOp func) { hoistScales(func); });
  addRewrite<chunk::LoopOp>("chunk-serialize", "Take chunks of one token",
                            [](rec::FuncOp func) { serializeChunks(func); });
  registerGpuPasses();
}

} // namespace

int main(int argc, char **argv) {
  DialectRegistry registry;
  registerDialects(registry);
  registerSteps();
  registerCanonicalizerPass();
  registerCSEPass();
  return asMainReturnCode(MlirOptMain(argc, argv, "recurc pass driver\n", registry));
}
