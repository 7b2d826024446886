#ifndef RECURC_EMIT_PASSES_TD
#define RECURC_EMIT_PASSES_TD

include "mlir/Pass/PassBase.td"

def TileFromStages : Pass<"tile-from-stages", "::mlir::ModuleOp"> {
  let summary = "Emit each variant's kernel as tiles";
  let description = [{
    Adds a `gpu.func` for each variant, as its schedule says, and replaces the variant's function by a
    `plan.kernel` that lists the arguments and the grid.
  }];
  let dependentDialects = ["::mlir::gpu::GPUDialect", "::mlir::LLVM::LLVMDialect",
                           "::mlir::scf::SCFDialect", "::mlir::vector::VectorDialect",
                           "::recurc::tile::TileDialect"];
}

#endif
