// A change of layout is a store and a load. Later passes find room for its buffer, and put a
// barrier between the two.
#include "lowering/support/Code.h"
#include "lowering/tile/Kernels.h"
#include "lowering/tile/Passes.h"

using namespace mlir;

namespace recurc::tile {
namespace {

/// Rows are this many elements longer than a multiple of it. They then stay aligned to 16 bytes,
/// and the rows of a fragment start in different banks.
constexpr int kPadding = 8;

BufferType bufferFor(RankedTensorType tile) {
  MLIRContext *context = tile.getContext();
  Shape shape = shapeOf(tile);
  // Columns run along the axis on which a thread's first two registers lie, for wider stores.
  ArrayRef<Digit> registers = layoutOf(tile).getRegisters();
  if (shape.size() == 2 && !registers.empty() && registers[0].axis == shape[0].axis)
    std::swap(shape[0], shape[1]);
  while (shape.size() < 2)
    shape.insert(shape.begin(), {StringAttr::get(context), 1});
  auto [rows, columns] = std::pair(shape[0], shape[1]);
  int pitch = rows.size > 1 ? llvm::alignTo(columns.size, kPadding) + kPadding : 0;
  return BufferType::get(context, tile.getElementType(), rows.axis, rows.size, columns.axis,
                         columns.size, pitch);
}

/// To f32 and back, since a buffer holds no integers. An i32 keeps its bits, and an i1 is 0 or 1.
Value withElement(Code &b, Value tile, Type element, StringAttr role) {
  Type from = getElementTypeOrSelf(tile), type = layoutOf(tile).tileOf(element);
  if (from == element)
    return tile;
  if (from.isInteger(1))
    return inRole(role, arith::UIToFPOp::create(b, type, tile));
  if (element.isInteger(1))
    return inRole(role, arith::FPToUIOp::create(b, type, tile));
  return inRole(role, arith::BitcastOp::create(b, type, tile));
}

LogicalResult lowerConversion(ConvertLayoutOp op) {
  Value input = op.getInput();
  if (!layoutOf(input) || !layoutOf(op.getType()))
    return op.emitOpError("has no layout; run tile-assign-layouts first");
  Code b(op.getLoc(), op);
  // The second load stands beside the first, since the buffer may have changed by the conversion.
  if (auto load = input.getDefiningOp<LoadOp>()) {
    b.setInsertionPoint(load);
    op.replaceAllUsesWith(b.remake(load, load->getOperands(), op.getType()));
    op.erase();
    if (load.use_empty())
      load.erase();
    return success();
  }
  Type element = op.getType().getElementType();
  bool isInteger = element.isSignlessInteger(1) || element.isSignlessInteger(32);
  if ((!isInteger && !isa<Float32Type, BFloat16Type, Float16Type>(element)) ||
      shapeOf(op.getType()).size() > 2)
    return op.emitOpError(
        "goes through a buffer, which holds f32, bf16, f16, i32 or i1 along two axes at most");
  StringAttr role = roleOf(op.getOperation());
  if (!role)
    return op.emitOpError("needs a role in a kernel in program order; otherwise store and load it");

  Type stored = isInteger ? b.getF32Type() : element;
  input = withElement(b, input, stored, role);
  Value buffer = AllocOp::create(b, bufferFor(cast<RankedTensorType>(input.getType())));
  Value column = b.i32(0);
  inRole(role, StoreOp::create(b, input, buffer, column));
  Value loaded =
      inRole(role, LoadOp::create(b, layoutOf(op.getType()).tileOf(stored), buffer, column));
  op.replaceAllUsesWith(withElement(b, loaded, element, role));
  op.erase();
  return success();
}

LogicalResult lowerConversions(gpu::GPUFuncOp kernel, const Target &) {
  for (auto op : opsWithin<ConvertLayoutOp>(kernel))
    if (failed(lowerConversion(op)))
      return failure();
  return success();
}

} // namespace
} // namespace recurc::tile

namespace recurc {

#define GEN_PASS_DEF_TILELOWERCONVERSIONS
#include "lowering/tile/Passes.h.inc"

namespace {

struct TileLowerConversions : impl::TileLowerConversionsBase<TileLowerConversions> {
  void runOnOperation() override {
    if (failed(tile::forEachKernel(getOperation(), tile::lowerConversions)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
