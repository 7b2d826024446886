// The product of a state with a matrix that every token shares, and that stays in device memory.
#include "lowering/emit/serial/SerialEmitter.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {

/// y[i] = Σ_j matrix[i, j] x[j]. A thread has one i and needs every x[j], so x goes through
/// shared memory.
Value SerialEmitter::apply(ApplyOp op, LayoutAttr layout) {
  // The loads of matrix entries that each thread has in flight.
  constexpr int kColumnsAtOnce = 128;
  Axis rows = axes.axis(op.getAlong()), columns = axes.axis(op.getAxis());
  StringAttr none = b.getStringAttr(""),
             other = schedule.divided ? kernel.nameOf(*schedule.divided) : none;
  int width = schedule.dividedExtent();
  auto rowsOfOperand = [&](StringAttr axis, int count) {
    return BufferType::get(b.getContext(), b.getF32Type(), axis, count, other, width, width);
  };
  if (!appliedBuffer)
    appliedBuffer = kernel.allocate(rowsOfOperand(kernel.nameOf(rows), schedule.extent(rows)));
  Value operand = emit(op.getInput(), layout);
  LayoutAttr ofColumn = project(layout, {rows}), ofRow = layout.without(kernel.nameOf(rows));
  int step = std::gcd(kernel.sizeOf(columns), kColumnsAtOnce);
  auto readColumns = [&](Value first) {
    Code::Values entries;
    for (int i = 0; i < step; ++i) {
      origins()[columns] = b.add(first, i);
      Value window = kernel.window(BoundTensor(op.getMatrix().getDefiningOp()), origins(),
                                   /*isAligned=*/false);
      entries.push_back(b.make<tile::ReadOp>(ofColumn.tileOf(b.getF32Type()), window));
    }
    return entries;
  };
  // If one step takes all columns, their loads can be in flight during the barrier of the store.
  Code::Values all = step == kernel.sizeOf(columns) ? readColumns(b.i32(0)) : Code::Values();
  tile::StoreOp::create(b, operand, appliedBuffer, b.i32(0));
  auto addColumns = [&](Value first, ValueRange sums) {
    Code::Values entries = all.empty() ? readColumns(first) : all;
    Value sum = sums[0];
    for (int i = 0; i < step; ++i) {
      Value offset = b.mul(b.add(first, i), kF32Bytes * width);
      Value buffer = b.make<tile::ViewOp>(rowsOfOperand(none, 1), appliedBuffer, offset);
      Value row = b.make<tile::LoadOp>(ofRow.tileOf(b.getF32Type()), buffer, b.i32(0));
      Value entry = broadcast(entries[i], layout);
      sum = b.addf(sum, b.mulf(entry, broadcast(row, layout)));
    }
    return Code::Values{sum};
  };
  return scopedLoop(b.i32(0), kernel.sizeOf(columns), step, splat(0, layout), addColumns)[0];
}

} // namespace recurc::emit
