// Builds the buffers and the stages of a plan.
#pragma once

#include "dialect/contract/Plan.h"
#include "dialect/plan/PlanOps.h"
#include "lowering/support/BoundTensor.h"

namespace recurc {

plan::BufferOp createBuffer(mlir::OpBuilder &b, mlir::Location location, llvm::StringRef name,
                            mlir::Type element, llvm::ArrayRef<std::string> axes,
                            llvm::ArrayRef<Count> shape);
/// Creates a buffer with these dimensions before `user`, and returns how to access it.
Port declareBuffer(mlir::Operation *user, rec::AxisAnalysis &axes, const std::string &name,
                   llvm::ArrayRef<rec::DimAttr> dims, mlir::Type type);
mlir::ArrayAttr countsAttribute(llvm::ArrayRef<Count> counts, mlir::MLIRContext *context);
/// One more than the highest number that ends the name of one of the module's buffers, or 0 if
/// there are none.
int nextBufferNumber(mlir::ModuleOp module);

/// A function that is about to become a stage.
struct StageFunction {
  rec::FuncOp func;
  /// What it computes, for `explain`.
  std::string purpose;
  /// Whether its scan is to become a `chunk.loop`.
  bool isChunked = false;
};

/// Puts a stage around the function, where it stands, with the buffers that the function names.
plan::StageOp createStage(const StageFunction &function);
/// A stage that computes nothing of the spec's. Its function has the sequences of `like`, no
/// tensors, and a `rec.total` of no parts.
plan::StageOp createBareStage(mlir::OpBuilder &b, rec::FuncOp like, llvm::StringRef purpose,
                              mlir::ValueRange reads, mlir::ValueRange writes);
/// Normalizes the functions of a form, makes each a stage, and erases the buffers that none uses.
mlir::LogicalResult createStages(plan::FormOp form, llvm::ArrayRef<StageFunction> functions);

/// The stages of the programs for whole sequences and for segments, in order. The runtime numbers
/// its steps in the same way.
llvm::SmallVector<plan::StageOp> numberedStages(mlir::ModuleOp module);

} // namespace recurc
