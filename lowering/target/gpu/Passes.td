#ifndef RECURC_TARGET_GPU_PASSES_TD
#define RECURC_TARGET_GPU_PASSES_TD

include "mlir/Pass/PassBase.td"

def TileDistribute : Pass<"tile-distribute", "::mlir::ModuleOp"> {
  let summary = "Replace each tile by the registers that one thread holds of it";
  let description = [{
    A tile's layout says which thread holds each element. This pass keeps one thread's share of each
    op, as scalars of `arith` and `math`, and as single instructions of the module's target.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect", "::mlir::LLVM::LLVMDialect",
                           "::mlir::math::MathDialect", "::mlir::NVVM::NVVMDialect",
                           "::mlir::scf::SCFDialect", "::mlir::spirv::SPIRVDialect",
                           "::mlir::vector::VectorDialect"];
}

def GpuExpandMath : Pass<"gpu-expand-math", "::mlir::ModuleOp"> {
  let summary = "Rewrite f32 math as branch-free arithmetic on what the target has";
  let description = [{
    On NVIDIA's chips that is the special-function unit, through NVVM's intrinsics. On Vulkan it is
    a few `math` ops that every device has.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect", "::mlir::LLVM::LLVMDialect",
                           "::mlir::math::MathDialect", "::mlir::spirv::SPIRVDialect"];
}

#endif
