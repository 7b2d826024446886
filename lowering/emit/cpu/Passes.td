#ifndef RECURC_EMIT_CPU_PASSES_TD
#define RECURC_EMIT_CPU_PASSES_TD

include "mlir/Pass/PassBase.td"

def CpuFromStages : Pass<"cpu-from-stages", "::mlir::ModuleOp"> {
  let summary = "Emit each variant's kernel as vector loops";
  let description = [{
    Adds a `func.func` for each variant, which takes one sequence through one head or one strip of heads.
    Each value is a dense array in the thread's scratch memory. The variant's function is replaced by a
    `plan.kernel`.
  }];
  let dependentDialects = ["::mlir::func::FuncDialect", "::mlir::LLVM::LLVMDialect",
                           "::mlir::memref::MemRefDialect", "::mlir::scf::SCFDialect",
                           "::mlir::vector::VectorDialect"];
}

#endif
