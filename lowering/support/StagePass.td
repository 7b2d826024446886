#ifndef RECURC_STAGE_PASS_TD
#define RECURC_STAGE_PASS_TD

include "mlir/Pass/PassBase.td"

// A pass over a spec or a plan. MLIR loads only the dialects that the input uses and those that a
// pass names, and any of these passes may make the first op or attribute of `plan` or `chunk`.
class StagePass<string name, list<string> moreDialects = []> : Pass<name, "::mlir::ModuleOp"> {
  let dependentDialects =
      ["::recurc::chunk::ChunkDialect", "::recurc::plan::PlanDialect"] # moreDialects;
}

#endif
