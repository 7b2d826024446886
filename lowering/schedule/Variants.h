#pragma once

#include "dialect/plan/PlanOps.h"

namespace recurc::schedule {

/// The fields of a `plan.variant`.
struct VariantFields {
  mlir::Attribute schedule;
  int blocksPerSm = 1;
  double waveCost = 1;
  bool takesNextStage = false;
  llvm::SmallVector<std::string> notes;
};

/// Appends a variant with a copy of `func` to the stage.
inline plan::VariantOp addVariant(plan::StageOp stage, rec::FuncOp func,
                                  const VariantFields &fields) {
  mlir::OpBuilder b = mlir::OpBuilder::atBlockEnd(stage.getBody());
  mlir::ArrayAttr notes;
  if (!fields.notes.empty())
    notes = b.getStrArrayAttr(llvm::to_vector_of<llvm::StringRef>(fields.notes));
  auto variant =
      plan::VariantOp::create(b, stage.getLoc(), fields.schedule, fields.blocksPerSm,
                              llvm::APFloat(fields.waveCost), fields.takesNextStage, notes);
  variant.getRegion().emplaceBlock().push_back(func.clone());
  return variant;
}

} // namespace recurc::schedule
