// Which buffers an op reads and writes, from the effects that it declares.
#pragma once

#include "dialect/tile/TileOps.h"

namespace recurc::tile {

struct Access {
  mlir::Operation *op = nullptr;
  mlir::Value buffer;
  /// Null in device memory.
  AllocOp alloc;
  bool isWrite = false;
};

/// The alloc of which a buffer is an alias, a slot or a view. Null in device memory.
AllocOp allocOf(mlir::Value buffer);
/// Whether a buffer is a view, or an alias of one, and so an unknown part of its alloc.
bool isView(mlir::Value buffer);

/// Those of the op itself.
llvm::SmallVector<Access> accessesOf(mlir::Operation *op);
/// Those of the op and of the ops inside it. An asynchronous product reads its buffers until it is
/// waited for, so a `tile.wait` counts as those reads too.
llvm::SmallVector<Access> accessesWithin(mlir::Operation *op);

/// Whether the op loads a tile that is only the right operand of products. Each warp needs all of
/// that, so in a role of several warps, each loads its own copy under a layout of one warp.
bool loadsForEachWarp(mlir::Operation *op);

/// The op as a product that runs in the background, or null.
MmaOp asAsynchronousProduct(mlir::Operation *op);
/// The products that add up to an accumulator which has not been waited for, last first.
llvm::SmallVector<MmaOp> productsInto(mlir::Value accumulator);
/// Where to put an op that must come before `op`. For an asynchronous product that is its
/// `tile.fence`, so that nothing comes between products that are issued together.
mlir::Operation *startOfIssue(mlir::Operation *op);

} // namespace recurc::tile
