#include "lowering/target/nvidia/EmitPtx.h"

#include "dialect/contract/Frequencies.h"
#include "lowering/target/llvm/CodeGen.h"

#include "mlir/Conversion/GPUToNVVM/GPUToNVVMPass.h"
#include "mlir/Conversion/ReconcileUnrealizedCasts/ReconcileUnrealizedCasts.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/IntrinsicInst.h"

using namespace mlir;

namespace recurc {
namespace {

constexpr unsigned kTensorMapBytes = 128, kTensorMapAlignment = 64;
/// PTX 8.1, of CUDA 12.1, raised the limit on a kernel's parameters.
constexpr uint64_t kUsualParameterBytes = 4096, kMostParameterBytes = 32764;
constexpr int kPtxWithMoreParameters = 81;

/// What `gpu.func` cannot say: launch bounds, and tensor maps that are passed by value.
void applyLaunchRules(llvm::Function &function, const Kernel &kernel, int blocksPerProcessor) {
  llvm::LLVMContext &context = function.getContext();
  function.addFnAttr("nvvm.maxntid", std::to_string(kernel.threads));
  function.addFnAttr("nvvm.minctasm", std::to_string(blocksPerProcessor));
  for (auto [parameter, argument] : llvm::zip(function.args(), kernel.arguments)) {
    if (argument.kind != Argument::Kind::TensorMap)
      continue;
    llvm::Type *bytes = llvm::ArrayType::get(llvm::Type::getInt8Ty(context), kTensorMapBytes);
    parameter.addAttr(llvm::Attribute::getWithByValType(context, bytes));
    parameter.addAttr(llvm::Attribute::getWithAlignment(context, llvm::Align(kTensorMapAlignment)));
    parameter.addAttr(llvm::Attribute::get(context, "nvvm.grid_constant"));
  }
}

/// Adds the instructions of programmatic dependent launch. `launch_dependents` lets the next kernel
/// start once every block of this one has issued it, and `wait` blocks until the previous kernel
/// has ended.
///
/// A kernel that does not wait at its start runs beside the previous one. It must still not end
/// before that one, because a later kernel waits only for its immediate predecessor. So its last
/// block waits before it returns.
void allowOverlap(llvm::Function &function, bool waitsAtStart, bool precedesIndexCheck) {
  // Insert before the first memory access, so that the arithmetic ahead of it need not wait.
  llvm::IRBuilder<> b(&*llvm::find_if(function.getEntryBlock(), [](llvm::Instruction &x) {
    return x.isTerminator() || (x.mayReadOrWriteMemory() && !isa<llvm::IntrinsicInst>(x));
  }));
  auto issue = [&](const char *text, const char *constraints) {
    b.CreateCall(llvm::InlineAsm::get(llvm::FunctionType::get(b.getVoidTy(), false), text,
                                      constraints, /*hasSideEffects=*/true));
  };
  auto awaitEarlierKernel = [&] { issue("griddepcontrol.wait;", "~{memory}"); };
  auto letNextKernelStart = [&] { issue("griddepcontrol.launch_dependents;", ""); };
  if (waitsAtStart && precedesIndexCheck) {
    // The index check reads as soon as it starts, so whatever wrote the indices must have ended.
    awaitEarlierKernel();
    letNextKernelStart();
    return;
  }
  letNextKernelStart();
  if (waitsAtStart) {
    awaitEarlierKernel();
    return;
  }
  for (llvm::BasicBlock &block : function) {
    if (!isa<llvm::ReturnInst>(block.getTerminator()))
      continue;
    b.SetInsertPoint(block.getTerminator());
    issue(
        "{ .reg .pred last; .reg .b32 next, count; mov.u32 next, %ctaid.x; add.u32 next, next, 1; "
        "mov.u32 count, %nctaid.x; setp.eq.u32 last, next, count; @last griddepcontrol.wait; }",
        "");
  }
}

/// Two scans that run side by side take half as long again with rare branches in their loops, which
/// points to the instruction cache. So does a kernel with many such branches, which is large
/// enough to miss that cache by itself. Other kernels gain nothing from frequencies, and may lose:
/// with any of them, ptxas 13.0 unrolls no loop, and serializes the products of a kernel that
/// trades registers.
bool gainsFromFrequencies(gpu::GPUFuncOp kernel, const Plan &plan) {
  if (kernel.walk([](NVVM::SetMaxRegisterOp) { return WalkResult::interrupt(); }).wasInterrupted())
    return false;
  constexpr int kManyRareBranches = 8;
  int rareBranches = 0;
  kernel.walk([&](scf::IfOp branch) {
    rareBranches += branch.getCondition().getDefiningOp<LLVM::ExpectOp>() ? 1 : 0;
  });
  if (rareBranches >= kManyRareBranches)
    return true;
  auto isMarks = [](const Argument &x) { return x.tensor.starts_with(kMarksPrefix); };
  for (const Step &step : ArrayRef(plan.steps).take_front(plan.firstSplitStep))
    for (const Variant &variant : step.variants)
      if (variant.kernel.name == kernel.getName())
        return !variant.kernel.written.empty() && llvm::any_of(variant.kernel.arguments, isMarks);
  return false;
}

/// Notes how often each rare branch runs, and the code after it, as Frequencies.h describes.
void noteFrequencies(gpu::GPUFuncOp kernel) {
  // ptxas moves a branch only if it is some hundred times rarer than what follows.
  constexpr int kRare = 1, kUsual = 10000;
  kernel.walk<WalkOrder::PreOrder>([](scf::IfOp branch) {
    if (!branch.getCondition().getDefiningOp<LLVM::ExpectOp>())
      return WalkResult::advance();
    auto b = ImplicitLocOpBuilder::atBlockBegin(branch.getLoc(), branch.thenBlock());
    auto note = [&](int frequency) {
      std::string text = std::string(kFrequencyComment) + std::to_string(frequency) + "\";";
      LLVM::InlineAsmOp::create(b, Type(), ValueRange(), text, "", /*has_side_effects=*/true,
                                /*is_align_stack=*/false, LLVM::TailCallKind::None, nullptr,
                                nullptr);
    };
    note(kRare);
    b.setInsertionPointAfter(branch);
    note(kUsual);
    return WalkResult::skip();
  });
}

/// The size of the longest parameter list among the plan's kernels.
uint64_t parameterBytes(const Plan &plan) {
  uint64_t most = 0;
  for (const Variant *variant : plan.variants()) {
    uint64_t bytes = 0;
    for (const Argument &argument : variant->kernel.arguments)
      bytes = argument.kind == Argument::Kind::TensorMap
                  ? llvm::alignTo(bytes, kTensorMapAlignment) + kTensorMapBytes
                  : bytes + sizeof(int64_t);
    most = std::max(most, bytes);
  }
  return most;
}

/// The oldest PTX version that has the instructions, and room for the parameters, so that older
/// drivers can load the code.
int choosePtxVersion(ModuleOp module, const Target &target, const Plan &plan) {
  int version = target.ptxVersion;
  if (parameterBytes(plan) > kUsualParameterBytes)
    version = std::max(version, kPtxWithMoreParameters);
  module.walk([&](gpu::GPUFuncOp kernel) {
    if (auto least = kernel->getAttrOfType<IntegerAttr>(kLeastPtxAttribute))
      version = std::max(version, static_cast<int>(least.getInt()));
  });
  return version;
}

} // namespace

LogicalResult checkParameters(Location spec, const Plan &plan) {
  if (uint64_t bytes = parameterBytes(plan); bytes > kMostParameterBytes)
    return emitError(spec, "a kernel of this spec has ")
           << bytes << " bytes of addresses and strides, and CUDA takes " << kMostParameterBytes
           << "; join some tensors along a feature axis, or use the CPU";
  return success();
}

FailureOr<std::string> emitPtx(ModuleOp module, const Target &target, const Plan &plan) {
  module.walk([&](gpu::GPUFuncOp kernel) {
    if (gainsFromFrequencies(kernel, plan))
      noteFrequencies(kernel);
  });
  int version = choosePtxVersion(module, target, plan);
  PassManager passes(module.getContext());
  passes.enableVerifier(false);
  passes.addPass(createSCFToControlFlowPass());
  passes.addNestedPass<gpu::GPUModuleOp>(createConvertGpuOpsToNVVMOps());
  passes.addPass(createReconcileUnrealizedCastsPass());
  if (failed(passes.run(module)))
    return failure();

  auto program = std::make_unique<LlvmProgram>();
  program->module =
      translateModuleToLLVMIR(*module.getOps<gpu::GPUModuleOp>().begin(), program->context);
  if (!program->module)
    return failure();
  for (const Variant *variant : plan.variants()) {
    const Kernel &kernel = variant->kernel;
    llvm::Function *function = program->module->getFunction(kernel.name);
    if (function == nullptr || function->arg_size() != kernel.arguments.size())
      return emitError(module.getLoc(), "the plan does not match the kernel '")
             << kernel.name << "'; start again from the spec";
    applyLaunchRules(*function, kernel, variant->blocksPerProcessor);
    bool hasNeighbours = plan.steps.size() > 1 || !plan.workList.variants.empty();
    if (kernel.waitsAtStart || (hasNeighbours && !kernel.written.empty()))
      allowOverlap(*function, kernel.waitsAtStart, !plan.indexCheck.variants.empty());
  }
  llvm::Expected<std::string> ptx = generateCode(
      std::move(program), {"nvptx64-nvidia-cuda", target.chip, "+ptx" + std::to_string(version)});
  if (!ptx)
    return emitError(module.getLoc(), llvm::toString(ptx.takeError()));
  return *ptx;
}

} // namespace recurc
