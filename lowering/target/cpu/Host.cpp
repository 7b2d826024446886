// From a CPU kernel to an object file.

#include "lowering/target/cpu/Host.h"

#include "lowering/target/llvm/CodeGen.h"

#include "mlir/Conversion/ConvertToLLVM/ToLLVMPass.h"
#include "mlir/Conversion/MathToLibm/MathToLibm.h"
#include "mlir/Conversion/ReconcileUnrealizedCasts/ReconcileUnrealizedCasts.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Conversion/VectorToLLVM/ConvertVectorToLLVMPass.h"
#include "mlir/Dialect/Math/Transforms/Passes.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

using namespace mlir;

namespace recurc {
namespace {

/// In f32, MLIR's polynomial approximations replace the functions listed here: they vectorize, and
/// are accurate for every argument. In f64, libm computes everything but rsqrt, which it lacks.
LogicalResult rewriteMath(ModuleOp module, bool isDouble) {
  RewritePatternSet expansions(module.getContext()), patterns(module.getContext());
  math::populateExpansionPatterns(expansions, {"rsqrt"});
  if (failed(applyPatternsGreedily(module, std::move(expansions))))
    return failure();
  if (isDouble)
    populateMathToLibmConversionPatterns(patterns);
  populateMathPolynomialApproximationPatterns(patterns, [&](StringRef name) {
    static constexpr StringLiteral kNames[] = {"math.exp", "math.erf",   "math.expm1",
                                               "math.log", "math.log1p", "math.tanh"};
    return !isDouble && llvm::is_contained(kNames, name);
  });
  return applyPatternsGreedily(module, std::move(patterns));
}

} // namespace

FailureOr<std::string> emitHostObject(ModuleOp module, HostOptions options) {
  if (failed(rewriteMath(module, options.isDouble)))
    return emitError(module.getLoc(), "cannot lower the math ops for the CPU");
  PassManager passes(module.getContext());

  passes.addPass(createSCFToControlFlowPass());
  passes.addPass(createConvertVectorToLLVMPass());
  passes.addPass(createConvertToLLVMPass());
  passes.addPass(createReconcileUnrealizedCastsPass());
  if (failed(passes.run(module)))
    return failure();
  auto program = std::make_unique<LlvmProgram>();
  program->module = translateModuleToLLVMIR(module, program->context);
  if (!program->module)
    return failure();
  llvm::Expected<std::string> object =
      generateCode(std::move(program),
                   options.isPortable ? Machine{hostMachine().triple, "x86-64-v3"} : hostMachine());
  if (!object)
    return emitError(module.getLoc(), llvm::toString(object.takeError()));
  return *object;
}

} // namespace recurc
