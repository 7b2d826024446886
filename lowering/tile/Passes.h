// The passes from a tile kernel in program order to one that can be distributed over threads.
// Passes.td describes them.
#pragma once

#include "dialect/tile/TileOps.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Pass/Pass.h"
#include "mlir/Pass/PassManager.h"

namespace recurc {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "lowering/tile/Passes.h.inc"

/// For a pass manager on a module. Barriers come after allocation, because buffers that share
/// memory need them too.
inline void addTilePasses(mlir::OpPassManager &passes) {
  passes.addPass(createTileAssignRoles());
  passes.addPass(createTileAssignLayouts());
  passes.addPass(createTileLowerConversions());
  passes.addPass(createTileOrderProducts());
  passes.addPass(createTileFormRings());
  passes.addPass(createTileAllocate());
  passes.addPass(createTileInsertBarriers());
  passes.addPass(createTileSplitRoles());
}

} // namespace recurc
