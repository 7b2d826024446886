#ifndef RECURC_TILE_PASSES_TD
#define RECURC_TILE_PASSES_TD

include "mlir/Pass/PassBase.td"

// The passes in the order in which they run. docs/tiles.md follows a kernel through them.

class TilePass<string name> : Pass<name, "::mlir::ModuleOp"> {
  let dependentDialects = ["::mlir::arith::ArithDialect", "::mlir::scf::SCFDialect",
                           "::recurc::tile::TileDialect"];
}

def TileMergeRoles : TilePass<"tile-merge-roles"> {
  let summary = "Give all roles to the same warps, on a target whose warps cannot run apart";
  let description = [{
    A kernel in program order means what it would if its ops ran one after another, so one role can
    run them all. That has the warps of the largest role, and each holds a copy of a smaller role's
    tiles. Rings become plain buffers, and each `tile.fetch` a read and a store.

    A `tile.careful` kernel seldom runs, so its roles are merged on every target.
  }];
}

def TileAssignRoles : TilePass<"tile-assign-roles"> {
  let summary = "Give each op of a kernel in program order the role of its operands";
  let description = [{
    A tile lives in the registers of one role, so a kernel names a role only where the operands imply
    none: on loads, on copies, and on products of two buffers. Scalars that no role made, and tiles
    that are computed from those alone, keep no role: each role that uses them computes them.

    The pass refuses a kernel whose program order the later passes could not keep: one that passes a
    value between roles in registers, branches on one of several roles' values, or reads and writes device memory
    through the same pointer.
  }];
}

def TileAssignLayouts : TilePass<"tile-assign-layouts"> {
  let summary = "Give each tile a layout, and each product an instruction";
  let description = [{
    A product's accumulator and left operand must be fragments. From there, and from the layouts that
    the kernel already has, layouts spread to the tiles that are combined with them. A tile that none
    reaches gets a default. Where an op needs its operand in another layout, it gets a
    `tile.convert_layout`, or a new copy of a tile that is computed from coordinates and scalars.
  }];
}

def TileLowerConversions : TilePass<"tile-lower-conversions"> {
  let summary = "Replace each change of layout by a trip through shared memory";
  let description = [{ A tile that came from shared memory is simply loaded a second time. }];
}

def TileOrderProducts : TilePass<"tile-order-products"> {
  let summary = "Put fences, commits and waits around asynchronous products";
  let description = [{
    A product runs in the background until an op needs its result, writes a buffer that it reads or
    signals other warps, or until its block ends. The wait then leaves later products running. A kernel
    may wait earlier itself, to free the registers of the products' operands. A block that already has
    a `tile.commit` is left as it is.
  }];
}

def TileFormRings : TilePass<"tile-form-rings"> {
  let summary = "Turn the rings of a kernel in program order into slots and mbarriers";
  let description = [{
    The first accesses to a ring's buffers are writes by one role, which fill a slot. All later ones
    use it. The pass counts the executions of the allocs to pick a slot, and adds two rings of
    mbarriers: `full`, which each user awaits before its first access, and `empty`, at which each user
    arrives after its last. The filling role then runs ahead of the users by as many slots as there
    are.
  }];
}

def TileAllocate : TilePass<"tile-allocate"> {
  let summary = "Give buffers and mbarriers their offsets in shared memory";
  let description = [{
    The buffers of a ring are laid out slot by slot. If a kernel in program order would not fit
    otherwise, its largest buffers share memory where their lifetimes are disjoint. Reductions across
    warps share one piece of scratch memory. The total becomes the kernel's attribute
    `tile.shared_bytes`. A kernel that also has offsets of its own says, in that attribute, where they
    end.

    If the kernel names a `tile.overflow_argument` and still does not fit, its smallest buffers fill
    the shared memory, and the rest lie in `tile.overflow_bytes` of device memory for each block.
  }];
}

def TileInsertBarriers : TilePass<"tile-insert-barriers"> {
  let summary = "Order the accesses to shared memory that conflict";
  let description = [{
    Two accesses conflict if their buffers overlap and one is a write. The pass puts the cheapest op
    that orders them before the second: a `tile.sync` if each warp touches only its own part, and
    otherwise a barrier of the roles involved. It adds a proxy fence between a store and a read by TMA
    or `wgmma`, and a `tile.drain` between a TMA store and a write to its buffer. If no two accesses in
    a loop conflict, what they need goes before the loop.

    With explicit roles it orders the accesses within each role, and marks which arrivals publish and
    which awaits reclaim. The rings must order the rest.
  }];
}

def TileSplitRoles : TilePass<"tile-split-roles"> {
  let summary = "Give each role of a kernel in program order its own copy of the control flow";
  let description = [{
    Each region of the new `tile.roles` has one role's ops, with the loops and scalars that they need.
    Where registers are short, the roles that hold no tiles give theirs to those that do, and
    most to a warpgroup that alone runs `wgmma`. The pass sets the kernel's `known_block_size`. Merged
    roles become a kernel without roles.
  }];
}

#endif
