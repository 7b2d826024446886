#ifndef RECURC_PIPELINE_PASSES_TD
#define RECURC_PIPELINE_PASSES_TD

include "mlir/Pass/PassBase.td"

def CheckCodeSize : Pass<"check-code-size", "::mlir::ModuleOp"> {
  let summary = "Refuse kernels that would take too long to compile";
  let description = [{
    A few ops of a spec can become a million instructions, since each is repeated for every register of its
    value. LLVM would then take minutes and gigabytes. The pass changes nothing.
  }];
}

#endif
