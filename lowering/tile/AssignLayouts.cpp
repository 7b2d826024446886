// Chooses layouts in two steps. First they spread outward from the products, and the first layout
// to reach a tile stays. Then each op that needs an operand in another layout gets a conversion.
#include "lowering/support/Code.h"
#include "lowering/tile/Accesses.h"
#include "lowering/tile/Kernels.h"
#include "lowering/tile/Passes.h"

#include <deque>

using namespace mlir;

namespace recurc::tile {
namespace {

/// A fragment is made of blocks of 16 by 16.
constexpr int kBlock = 16;
/// The most columns of one `wgmma`.
constexpr int kWidestProduct = 256;

SmallVector<StringAttr> axesOf(Value value) {
  return llvm::map_to_vector(shapeOf(value.getType()), [](Extent x) { return x.axis; });
}

/// Of a matrix.
StringAttr otherAxis(Value matrix, StringAttr axis) {
  SmallVector<StringAttr> axes = axesOf(matrix);
  return axes[0] == axis ? axes[1] : axes[0];
}

/// The matrix as a fragment with its rows along `rowAxis`, or null if it is not whole blocks.
LayoutAttr asFragment(Value matrix, StringAttr rowAxis, int warps) {
  Shape shape = shapeOf(matrix.getType());
  StringAttr columnAxis = otherAxis(matrix, rowAxis);
  int rows = sizeAlong(shape, rowAxis), columns = sizeAlong(shape, columnAxis);
  if (rows % (kBlock * warps) != 0 || columns % kBlock != 0)
    return {};
  return LayoutAttr::fragment(rowAxis, rows, columnAxis, columns, warps);
}

LayoutAttr defaultLayout(Value tile, int warps) {
  Shape shape = shapeOf(tile.getType());
  if (LayoutAttr fragment = shape.size() == 2 ? asFragment(tile, shape[0].axis, warps) : nullptr)
    return fragment;
  return LayoutAttr::cyclic(tile.getContext(), shape, warps);
}

/// The layout in which a thread-local op needs an operand, to give its result this one.
LayoutAttr operandLayout(Operation *op, Value operand, LayoutAttr result) {
  SmallVector<StringAttr> axes = axesOf(operand);
  if (isa<RenameOp>(op))
    return result.renamed(axesOf(op->getResult(0)), axes);
  return result.project([&](StringAttr axis) { return llvm::is_contained(axes, axis); });
}

/// For the initial or the next value of what a loop carries: the loop's result. Otherwise null.
Value carriedResult(OpOperand &use) {
  if (auto loop = dyn_cast<scf::ForOp>(use.getOwner()))
    return loop.getTiedLoopResult(&use);
  auto loop = dyn_cast<scf::ForOp>(use.getOwner()->getParentOp());
  return loop && isa<scf::YieldOp>(use.getOwner()) ? loop.getResult(use.getOperandNumber())
                                                   : Value();
}

class LayoutAssignment {
public:
  LayoutAssignment(gpu::GPUFuncOp kernel, const Target &target)
      : kernel(kernel), target(target), b(kernel.getLoc(), kernel.getContext()),
        ops(opsWithin(kernel)) {}

  LogicalResult run() {
    for (Operation *op : ops)
      if (failed(examine(op)))
        return failure();
    spreadLayouts();
    chooseDefaults();
    rewrite();
    return success();
  }

private:
  //===--- Choosing ---===//

  int warpsOf(StringAttr role) { return findRole(kernel, role).getWarps(); }

  LayoutAttr layoutFor(Value tile) { return layoutOf(tile) ? layoutOf(tile) : chosen.lookup(tile); }

  /// Checks an op, and starts the spread from it if it fixes a layout.
  LogicalResult examine(Operation *op) {
    for (Value result : op->getResults())
      if (isTile(result.getType()) && failed(examineResult(op, result)))
        return failure();
    auto product = dyn_cast<ProductOp>(op);
    auto dot = dyn_cast<DotOp>(op);
    if (product) {
      if (!findRole(kernel, roleOf(op)))
        return op->emitOpError("has no role; run tile-assign-roles first");
      StringAttr rowAxis = otherAxis(product.getLeft(), product.getAxisAttr());
      int warps = warpsOf(roleOf(op));
      fixed[op] = asFragment(product, rowAxis, warps);
      if (!fixed[op] || !asFragment(product.getLeft(), rowAxis, warps))
        return refuseShape(op);
      auto isPadded = [](Type type) {
        return isa<BufferType>(type) && !cast<BufferType>(type).isSwizzled();
      };
      if (llvm::any_of(op->getOperandTypes(), isPadded))
        return op->emitOpError("takes buffers without a pitch");
    } else if (dot && lacksLayout(dot.getType())) {
      LayoutAttr operand = asFragment(dot.getLeft(), axesOf(dot)[0], warpsOf(roleOf(op)));
      if (!operand)
        return refuseShape(op);
      fixed[op] = operand.without(dot.getAxisAttr());
    }
    if (fixed.contains(op))
      offer(op->getResult(0), fixed[op]);
    return success();
  }

  LogicalResult refuseShape(Operation *op) {
    return op->emitOpError("needs a multiple of ")
           << kBlock * warpsOf(roleOf(op))
           << " rows, 16 for each warp of its role, and multiples of 16 along its other axes";
  }

  LogicalResult examineResult(Operation *op, Value tile) {
    RoleAttr role = findRole(kernel, roleOf(tile));
    if (LayoutAttr layout = layoutOf(tile)) {
      if (role && !loadsForEachWarp(op) &&
          layout.getThreads().size() != kLaneBits + llvm::Log2_32(role.getWarps()))
        return op->emitOpError("has a layout that is not for the ")
               << role.getWarps() << " warps of its role";
      if (auto sum = dyn_cast<ReduceOp>(op);
          sum && layoutOf(sum.getInput()).spansWarps(sum.getAxisAttr()))
        return op->emitOpError("spans warps, so leave its layout to this pass");
      unspread.push_back(tile);
      return success();
    }
    auto isCheapOperand = [&](Value x) { return !isTile(x.getType()) || cheap.contains(x); };
    if (isThreadLocal(op) && llvm::all_of(op->getOperands(), isCheapOperand)) {
      cheap.insert(tile);
      return success();
    }
    if (!isThreadLocal(op) &&
        !isa<scf::ForOp, LoadOp, ReadOp, ReduceOp, ProductOp, DotOp, ConvertLayoutOp>(op))
      return op->emitOpError("cannot give a tile that has no layout");
    if (!role)
      return op->emitOpError("has no role; run tile-assign-roles first");
    tiles.push_back(tile);
    return success();
  }

  /// The tile takes this layout, unless it has one.
  void offer(Value tile, LayoutAttr layout) {
    if (!layout || !lacksLayout(tile.getType()) || cheap.contains(tile) ||
        !chosen.try_emplace(tile, layout).second)
      return;
    unspread.push_back(tile);
    // A loop's argument and its result have one type.
    if (auto loop = tile.getDefiningOp<scf::ForOp>())
      offer(loop.getTiedLoopRegionIterArg(loop.getTiedLoopInit(cast<OpResult>(tile))), layout);
    else if (auto argument = dyn_cast<BlockArgument>(tile))
      if (auto owner = dyn_cast<scf::ForOp>(argument.getOwner()->getParentOp()))
        offer(owner.getTiedLoopResult(argument), layout);
  }

  /// The layout that an op needs of an operand. Null if any will do, or if it is not yet known.
  LayoutAttr neededLayout(OpOperand &use) {
    Operation *op = use.getOwner();
    if (!isTile(use.get().getType()))
      return {};
    if (Value result = carriedResult(use))
      return layoutFor(result);
    if (fixed.contains(op)) {
      bool isAddend = isa<ProductOp>(op) && use.getOperandNumber() > 0;
      StringAttr rowAxis = isa<DotOp>(op) ? axesOf(op->getResult(0))[0] : fixed[op].rowAxis();
      return isAddend ? fixed[op] : asFragment(use.get(), rowAxis, fixed[op].warps());
    }
    if (!isThreadLocal(op) || !lacksLayout(op->getResult(0).getType()))
      return {};
    LayoutAttr result = layoutFor(op->getResult(0));
    return result ? operandLayout(op, use.get(), result) : nullptr;
  }

  void spreadToUser(OpOperand &use, LayoutAttr layout) {
    Operation *op = use.getOwner();
    if (Value result = carriedResult(use)) {
      offer(result, layout);
    } else if (auto sum = dyn_cast<ReduceOp>(op)) {
      // A sum over warps passes through shared memory, and can be loaded in any layout.
      if (!layout.spansWarps(sum.getAxisAttr()))
        offer(sum, layout.without(sum.getAxisAttr()));
    } else if (auto rename = dyn_cast<RenameOp>(op)) {
      offer(rename, layout.renamed(axesOf(rename.getInput()), axesOf(rename)));
    } else if (isa<ConvertLayoutOp>(op) || (isThreadLocal(op) && !isa<BroadcastOp>(op))) {
      offer(op->getResult(0), layout);
    }
  }

  void spreadLayouts() {
    for (; !unspread.empty(); unspread.pop_front()) {
      Value tile = unspread.front();
      LayoutAttr layout = layoutFor(tile);
      for (OpOperand &use : tile.getUses())
        spreadToUser(use, layout);
      for (Value source : sourcesOf(tile))
        offer(source, layout);
      Operation *op = tile.getDefiningOp();
      if (op == nullptr)
        continue;
      if (isa<ConvertLayoutOp>(op))
        offer(op->getOperand(0), layout);
      for (OpOperand &use : op->getOpOperands())
        offer(use.get(), neededLayout(use));
    }
  }

  /// Tiles with more axes go first, since their layouts then decide those of their rows and sums.
  void chooseDefaults() {
    sortDescending(tiles, [](Value x) { return axesOf(x).size(); });
    for (Value tile : tiles) {
      offer(tile, defaultLayout(tile, warpsOf(roleOf(tile))));
      spreadLayouts();
    }
  }

  //===--- Rewriting ---===//

  void rewrite() {
    // What an op needs follows from the types that the tiles have now, so this comes first.
    SmallVector<std::pair<OpOperand *, LayoutAttr>> needs;
    for (Operation *op : ops)
      if (op->getNumResults() == 0 || !cheap.contains(op->getResult(0)))
        for (OpOperand &use : op->getOpOperands())
          if (isTile(use.get().getType()))
            needs.emplace_back(&use, neededLayout(use));
    for (auto [tile, layout] : chosen)
      tile.setType(layout.tileOf(getElementTypeOrSelf(tile)));
    for (auto [use, layout] : needs)
      supply(*use, layout);
    for (Operation *op : llvm::reverse(ops)) {
      b.setInsertionPoint(op);
      b.setLoc(op->getLoc());
      if (op->getNumResults() == 1 && cheap.contains(op->getResult(0)))
        op->erase();
      else if (auto product = dyn_cast<ProductOp>(op))
        replace(op, multiply(product));
      else if (auto sum = dyn_cast<ReduceOp>(op); sum && chosen.contains(sum))
        replace(op, reduce(sum));
      else if (isa<ConvertLayoutOp>(op))
        replace(op, op->getOperand(0));
    }
  }

  /// Gives an op its operand in the layout that it needs, if any.
  void supply(OpOperand &use, LayoutAttr layout) {
    Operation *op = use.getOwner();
    Value carried = carriedResult(use);
    StringAttr role = carried ? roleOf(carried) : roleOf(op);
    b.setInsertionPoint(op);
    b.setLoc(op->getLoc());
    if (!cheap.contains(use.get())) {
      if (layout)
        use.set(convert(use.get(), layout, role));
      return;
    }
    if (!layout && isa<ConvertLayoutOp>(op))
      layout = layoutOf(op->getResult(0));
    if (!layout) {
      RoleAttr user = findRole(kernel, role);
      layout = defaultLayout(use.get(), user ? user.getWarps() : 1);
    }
    DenseMap<std::pair<Value, LayoutAttr>, Value> made;
    use.set(recompute(use.get(), layout, role, made));
  }

  Value recompute(Value tile, LayoutAttr layout, StringAttr role,
                  DenseMap<std::pair<Value, LayoutAttr>, Value> &made) {
    if (Value known = made.lookup({tile, layout}))
      return known;
    Operation *op = tile.getDefiningOp();
    SmallVector<Value> operands(op->getOperands());
    for (Value &operand : operands)
      if (isTile(operand.getType()))
        operand = recompute(operand, operandLayout(op, operand, layout), role, made);
    Value copy = b.remake(op, operands, layout.tileOf(getElementTypeOrSelf(tile)));
    inRole(role, copy.getDefiningOp());
    return made[{tile, layout}] = copy;
  }

  Value convert(Value tile, LayoutAttr layout, StringAttr role) {
    if (layoutOf(tile) == layout)
      return tile;
    return inRole(role,
                  ConvertLayoutOp::create(b, layout.tileOf(getElementTypeOrSelf(tile)), tile));
  }

  void replace(Operation *op, Value tile) {
    Value result = op->getResult(0);
    result.replaceAllUsesWith(convert(tile, layoutOf(result), roleOf(op)));
    op->erase();
  }

  /// The fastest instruction that takes these operands, and is exact for f32.
  Atom chooseAtom(Type element, LayoutAttr result) {
    for (const MatrixInstruction &instruction : target.matrixInstructions) {
      bool fits = instruction.warps == 1 ||
                  (result.warps() == instruction.warps && result.rowsPerWarp() == kRowsPerWarp &&
                   result.extent(result.columnAxis()) <= kWidestProduct);
      if (fits && instruction.takes(element) && !instruction.roundsToTf32)
        return instruction.atom;
    }
    return Atom::Warp;
  }

  Value multiply(ProductOp op) {
    LayoutAttr result = fixed[op];
    StringAttr axis = op.getAxisAttr(), role = roleOf(op.getOperation());
    BufferType right = op.getRight().getType();
    Atom atom = chooseAtom(right.getElementType(), result);
    Value left = op.getLeft();
    auto buffer = dyn_cast<BufferType>(left.getType());
    bool isLeftOverRows = buffer && buffer.getRowAxis() == axis;
    if (buffer && atom != Atom::Warpgroup) {
      LayoutAttr layout = asFragment(left, result.rowAxis(), result.warps());
      left = inRole(role, LoadOp::create(b, layout.tileOf(right.getElementType()), left, b.i32(0)));
      isLeftOverRows = false;
    }
    return inRole(role, MmaOp::create(b, result.tileOf(b.getF32Type()), atom, left, op.getRight(),
                                      op.getAddend(), right.getRowAxis() == axis, isLeftOverRows));
  }

  /// Where the axis spans warps, each warp first sums its own part. The warps' numbers become a new
  /// axis, which a conversion brings into registers for a second sum.
  Value reduce(ReduceOp op) {
    StringAttr axis = op.getAxisAttr(), role = roleOf(op.getOperation());
    auto sum = [&](Value tile, StringAttr along, LayoutAttr result) -> Value {
      return inRole(role, ReduceOp::create(b, result.tileOf(b.getF32Type()), op.getKind(), tile,
                                           along.getValue(), /*scratch=*/nullptr));
    };
    LayoutAttr input = layoutOf(op.getInput()), result = layoutOf(op.getType());
    if (!input.spansWarps(axis))
      return sum(op.getInput(), axis, input.without(axis));

    StringAttr warpAxis = b.getStringAttr(axis.getValue() + ".warp");
    SmallVector<Digit> threads(input.getThreads());
    int parts = 1;
    for (Digit &bit : llvm::drop_begin(threads, kLaneBits))
      if (bit.axis == axis)
        bit = {warpAxis, 2, std::exchange(parts, 2 * parts)};
    auto byWarp = LayoutAttr::of(b.getContext(), input.getRegisters(), threads);
    Value terms = inRole(role, RenameOp::create(b, byWarp.tileOf(b.getF32Type()), op.getInput()));
    // Scattering halves the shuffles at each bit. `any` has no shuffles, and so cannot scatter.
    Value partial = sum(
        terms, axis, op.getKind() == Combiner::Any ? byWarp.without(axis) : byWarp.scattered(axis));

    SmallVector<Digit> registers(result.getRegisters());
    registers.push_back({warpAxis, parts, 1});
    auto gathered = LayoutAttr::of(b.getContext(), registers, result.getThreads());
    return sum(convert(partial, gathered, role), warpAxis, result);
  }

  gpu::GPUFuncOp kernel;
  const Target &target;
  Code b;
  SmallVector<Operation *> ops;
  /// Tiles that are computed from coordinates and scalars alone. They take no part in the spread,
  /// since each user can compute them in its own layout.
  DenseSet<Value> cheap;
  /// The other tiles that need a layout.
  SmallVector<Value> tiles;
  /// The layouts that the tensor cores give to the results of products and dots.
  DenseMap<Operation *, LayoutAttr> fixed;
  DenseMap<Value, LayoutAttr> chosen;
  /// Tiles whose layouts have not yet been offered to their neighbours.
  std::deque<Value> unspread;
};

LogicalResult assignLayouts(gpu::GPUFuncOp kernel, const Target &target) {
  if (!isInProgramOrder(kernel))
    return success();
  if (llvm::any_of(kernel.getArgumentTypes(), isTile))
    return kernel.emitOpError("cannot take a tile as an argument");
  return LayoutAssignment(kernel, target).run();
}

} // namespace
} // namespace recurc::tile

namespace recurc {

#define GEN_PASS_DEF_TILEASSIGNLAYOUTS
#include "lowering/tile/Passes.h.inc"

namespace {

struct TileAssignLayouts : impl::TileAssignLayoutsBase<TileAssignLayouts> {
  void runOnOperation() override {
    if (failed(tile::forEachKernel(getOperation(), tile::assignLayouts)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
