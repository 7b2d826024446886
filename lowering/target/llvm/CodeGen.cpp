#include "lowering/target/llvm/CodeGen.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/IR/DiagnosticInfo.h"
#include "llvm/IR/DiagnosticPrinter.h"
#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/IR/Operator.h"
#include "llvm/IR/Verifier.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Passes/PassBuilder.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"
#include "llvm/TargetParser/Host.h"

#include <mutex>

using namespace llvm;

namespace {

struct Job {
  std::unique_ptr<recurc::LlvmProgram> program;
  recurc::Machine machine;
  std::string error;
  SmallString<0> code;
};

void onDiagnostic(const DiagnosticInfo *info, void *job) {
  if (info->getSeverity() != DS_Error)
    return;
  raw_string_ostream stream(static_cast<Job *>(job)->error);
  DiagnosticPrinterRawOStream printer(stream);
  info->print(printer);
}

void initializeBackEnds() {
  InitializeNativeTarget();
  InitializeNativeTargetAsmPrinter();
  LLVMInitializeNVPTXTargetInfo();
  LLVMInitializeNVPTXTarget();
  LLVMInitializeNVPTXTargetMC();
  LLVMInitializeNVPTXAsmPrinter();

  // Use 32-bit pointers to shared memory, which take one register instead of two. LLVM offers this
  // only as a command-line flag.
  cl::Option *shortPointers = cl::getRegisteredOptions().lookup("nvptx-short-ptr");
  shortPointers->addOccurrence(0, shortPointers->ArgStr, "true");
}

/// Tells LLVM what it may do with GPU code. Multiplications and additions may fuse into FMAs.
/// Inline assembly without side effects may be merged or removed. A `.sync` instruction is
/// convergent: all of a warp's lanes must reach it together, so it must not be moved under a new
/// branch.
void annotate(Function &function) {
  for (Instruction &instruction : instructions(function)) {
    if (isa<BinaryOperator>(instruction) && isa<FPMathOperator>(instruction))
      instruction.setHasAllowContract(true);
    auto *call = dyn_cast<CallInst>(&instruction);
    if (call == nullptr || !call->isInlineAsm())
      continue;
    const auto *assembly = cast<InlineAsm>(call->getCalledOperand());
    call->setDoesNotThrow();
    if (assembly->getAsmString().contains(".sync"))
      call->setConvergent();
    if (!assembly->hasSideEffects()) {
      call->setDoesNotAccessMemory();
      call->addFnAttr(Attribute::WillReturn);
    }
  }
}

void optimize(Module &module, TargetMachine &machine) {
  LoopAnalysisManager loops;
  FunctionAnalysisManager functions;
  CGSCCAnalysisManager callGraph;
  ModuleAnalysisManager modules;
  // GPU code arrives with its loops and vectors already sized to the registers. CPU code uses
  // vectors that are several hardware vectors wide, so unrolling its loops gains a few percent at
  // best, and doubles the compile time. Its loops that read and write tensors are scalar, and rely
  // on LLVM's vectorizer.
  PipelineTuningOptions tuning;
  tuning.LoopUnrolling = tuning.LoopInterleaving = false;
  tuning.LoopVectorization = !machine.getTargetTriple().isNVPTX();
  PassBuilder builder(&machine, tuning);
  builder.registerModuleAnalyses(modules);
  builder.registerCGSCCAnalyses(callGraph);
  builder.registerFunctionAnalyses(functions);
  builder.registerLoopAnalyses(loops);
  builder.crossRegisterProxies(loops, functions, callGraph, modules);
  builder.buildPerModuleDefaultPipeline(OptimizationLevel::O2).run(module, modules);
}

void compile(Job &job) {
  Module &module = *job.program->module;
  Triple triple(job.machine.triple);
  const Target *target = TargetRegistry::lookupTarget(triple, job.error);
  if (target == nullptr)
    return;
  TargetOptions options;
  options.AllowFPOpFusion = FPOpFusion::Fast;
  std::unique_ptr<TargetMachine> machine(target->createTargetMachine(
      triple, job.machine.processor, job.machine.features, options, Reloc::PIC_));
  module.setTargetTriple(triple);
  module.setDataLayout(machine->createDataLayout());
  raw_string_ostream problems(job.error);
  if (verifyModule(module, &problems))
    return;
  if (triple.isNVPTX())
    for (Function &function : module)
      annotate(function);
  optimize(module, *machine);

  raw_svector_ostream output(job.code);
  legacy::PassManager passes;
  machine->addPassesToEmitFile(passes, output, nullptr,
                               triple.isNVPTX() ? CodeGenFileType::AssemblyFile
                                                : CodeGenFileType::ObjectFile);
  passes.run(module);
}

} // namespace

const recurc::Machine &recurc::hostMachine() {
  static const Machine host = [] {
    std::vector<std::string> features;
    for (const auto &[name, isPresent] : sys::getHostCPUFeatures())
      features.push_back((isPresent ? "+" : "-") + name.str());
    sort(features);
    return Machine{sys::getProcessTriple(), sys::getHostCPUName().str(), join(features, ",")};
  }();
  return host;
}

void recurc::initializeLlvm() {
  static std::once_flag initialized;
  std::call_once(initialized, initializeBackEnds);
}

Expected<std::string> recurc::generateCode(std::unique_ptr<LlvmProgram> program,
                                           const Machine &machine) {
  initializeLlvm();
  Job job{std::move(program), machine};
  job.program->context.setDiagnosticHandlerCallBack(onDiagnostic, &job);
  compile(job);
  if (!job.error.empty())
    return createStringError(StringRef(job.error).trim());
  return job.code.str().str();
}
