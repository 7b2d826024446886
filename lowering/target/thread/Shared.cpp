// Buffers. One in shared memory becomes its 32-bit address. In a panel, the element at byte offset
// o is kept at o ^ ((o >> 3) & (row bytes − 16)), which spreads a column of pieces over all banks.
// One in device memory becomes an offset and a pointer.
#include "dialect/contract/Plan.h"
#include "lowering/support/Types.h"
#include "lowering/target/thread/Thread.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;

namespace recurc::distribute {
namespace {

int widestRun(BufferType buffer) {
  return std::gcd(kWidestAccessBytes / buffer.elementBytes(), buffer.getPitch());
}

/// Writes an i32 as x + c, where c gathers the constants of its sums and scaled sums. A null x is
/// 0.
std::pair<Value, int64_t> splitConstant(Code &b, Value value) {
  if (std::optional<int64_t> constant = getConstantIntValue(value))
    return {Value(), *constant};
  if (auto sum = value.getDefiningOp<arith::AddIOp>()) {
    auto [x, c] = splitConstant(b, sum.getLhs());
    auto [y, d] = splitConstant(b, sum.getRhs());
    if (x && y)
      return {b.add(x, y), c + d};
    return {x ? x : y, c + d};
  }
  auto product = value.getDefiningOp<arith::MulIOp>();
  std::optional<int64_t> factor = product ? getConstantIntValue(product.getRhs()) : std::nullopt;
  if (!factor)
    return {value, 0};
  auto [x, c] = splitConstant(b, product.getLhs());
  return {x ? b.mul(x, *factor) : Value(), c * *factor};
}

} // namespace

Value Thread::sharedAddress(Value offset) {
  if (!shared) {
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPointAfterValue(thread);
    Type pointer = LLVM::LLVMPointerType::get(b.getContext(), kSharedSpace);
    shared = b.make<LLVM::PtrToIntOp>(b.getI32Type(),
                                      b.make<LLVM::AddressOfOp>(pointer, kSharedMemorySymbol));
  }
  return b.add(b.add(shared, offset), target.reservedBytes);
}

Value Thread::sharedPointer(Value address, int displacement) {
  Type type = LLVM::LLVMPointerType::get(b.getContext(), kSharedSpace);
  Value pointer = b.make<LLVM::IntToPtrOp>(type, address, nullptr);
  if (displacement == 0)
    return pointer;
  return b.make<LLVM::GEPOp>(type, b.getI8Type(), pointer, ValueRange(b.i32(displacement)),
                             LLVM::GEPNoWrapFlags::inbounds);
}

Value Thread::foldedPointer(Value address, int displacement) {
  if (!kernel->hasAttr(tile::kFoldOffsetsAttribute))
    return sharedPointer(address, displacement);
  auto [varying, constant] = splitConstant(b, address);
  return sharedPointer(varying, displacement + static_cast<int>(constant));
}

Registers Thread::lower(tile::AllocOp op) {
  if (!op.getOffset()) {
    op.emitOpError("has no offset; run tile-allocate first");
    isBroken = true;
  }
  auto offset = static_cast<int64_t>(op.getOffset().value_or(0));
  auto number = [&](StringRef name) {
    auto attribute = kernel->getAttrOfType<IntegerAttr>(name);
    return attribute ? attribute.getInt() : 0;
  };
  int64_t boundary = number(tile::kSharedBytesAttribute);
  if (!overflows() || offset < boundary)
    return {sharedAddress(b.i32(offset))};
  Value block =
      b.make<arith::IndexCastOp>(b.getI32Type(), b.make<gpu::BlockIdOp>(gpu::Dimension::x));
  Value part = b.mul(b.widen(b.rem(block, kOverflowBlocks)), number(tile::kOverflowBytesAttribute));
  Value parts = kernel.getArgument(number(tile::kOverflowArgumentAttribute));
  return {b.i32(offset - boundary), b.element(parts, b.getI8Type(), part)};
}

Registers Thread::lower(tile::SlotOp op) {
  auto alloc = op.getBuffer().getDefiningOp<tile::AllocOp>();
  Value slot = b.rem(op.getStep(), alloc.getSlots());
  return {b.add(registers[alloc][0], b.mul(slot, *alloc.getSlotBytes()))};
}

Registers Thread::lower(tile::ColumnsOp op) {
  BufferType type = op.getType();
  Value panel = b.div(op.getColumn(), type.panelColumns());
  Registers moved = registers[op.getBuffer()];
  moved[0] = b.add(moved[0], b.mul(panel, type.panelBytes()));
  return moved;
}

Registers Thread::lower(tile::ViewOp op) {
  if (!isa<BufferType>(op.getBase().getType()))
    return {op.getOffset(), op.getBase()};
  return {b.add(registers[op.getBase()][0], op.getOffset())};
}

Value Thread::addressIn(Value buffer, Value row, Value column) {
  auto type = cast<BufferType>(buffer.getType());
  Value base = addressOf(buffer);
  if (!type.isSwizzled())
    return b.add(base, b.mul(b.add(b.mul(row, type.getPitch()), column), type.elementBytes()));
  if (!swizzles()) {
    Value within = b.rem(column, kPlainPanelColumns);
    Value panel = b.mul(b.sub(column, within), type.getRows());
    Value element = b.add(panel, b.add(b.mul(row, kPlainPanelColumns), within));
    return b.add(base, b.mul(element, type.elementBytes()));
  }
  Value inPanel = b.add(b.mul(row, type.panelRowBytes()),
                        b.mul(b.rem(column, type.panelColumns()), type.elementBytes()));
  Value swizzled = b.bitXor(inPanel, b.bitAnd(b.shiftRight(inPanel, 3), type.panelRowBytes() - 16));
  return b.add(base, b.add(swizzled, b.mul(b.div(column, type.panelColumns()), type.panelBytes())));
}

/// The coordinates of the first element and the distance have no set bit in common, so the swizzled
/// bits of their sum are an exclusive or, and the rest is a constant offset of the instruction.
Value Thread::displaced(Value buffer, Value address, int rows, int columns) {
  auto type = cast<BufferType>(buffer.getType());
  int distance = (rows * type.getPitch() + columns) * type.elementBytes();
  bool hasPlainPanels = type.isSwizzled() && !swizzles();
  if (hasPlainPanels) {
    int within = columns % kPlainPanelColumns;
    distance = ((columns - within) * type.getRows() + rows * kPlainPanelColumns + within) *
               type.elementBytes();
  }
  if (registers[buffer].size() > 1)
    return b.element(b.element(registers[buffer][1], b.getI8Type(), b.widen(address)),
                     b.getI8Type(), b.i64(distance));
  if (!type.isSwizzled() && buffer.getDefiningOp<tile::ViewOp>())
    return foldedPointer(address, distance);
  if (!type.isSwizzled() || hasPlainPanels)
    return sharedPointer(address, distance);
  int swizzledBits = type.panelRowBytes() - 16;
  int offset = rows * type.panelRowBytes() + columns % type.panelColumns() * type.elementBytes();
  offset ^= offset >> 3 & swizzledBits;
  return sharedPointer(b.bitXor(address, offset & swizzledBits),
                       (offset & ~swizzledBits) +
                           columns / type.panelColumns() * type.panelBytes());
}

Registers Thread::loadRun(Value pointer, int count, Type type) {
  int bytes = count * bytesOf(type);
  if (bytes == 2)
    return fromWords(
        b.make<arith::ExtUIOp>(b.getI32Type(), b.make<LLVM::LoadOp>(b.getI16Type(), pointer, 2)),
        type, 1);
  Value words = b.make<LLVM::LoadOp>(VectorType::get(bytes / 4, b.getI32Type()), pointer, bytes);
  return fromWords(Registers(vector::ToElementsOp::create(b, words).getElements()), type, count);
}

void Thread::storeRun(Value pointer, ArrayRef<Value> values, Type type) {
  Registers words = toWords(values, type);
  int bytes = static_cast<int>(values.size()) * bytesOf(type);
  Value stored =
      bytes == 2
          ? b.make<arith::TruncIOp>(b.getI16Type(), words[0])
          : b.make<vector::FromElementsOp>(VectorType::get(bytes / 4, b.getI32Type()), words);
  LLVM::StoreOp::create(b, stored, pointer, bytes);
}

Registers Thread::lower(tile::LoadOp op) {
  BufferType type = op.getBuffer().getType();
  LayoutAttr layout = tile::layoutOf(op.getType());
  bool isWidened = op.getType().getElementType().isF32();
  Value first = addressIn(op.getBuffer(), threadCoordinate(layout, type.getRowAxis()),
                          b.add(op.getColumn(), threadCoordinate(layout, type.getColumnAxis())));
  Registers values(layout.registerCount());
  for (const Run &run : runsOf(layout, type.getColumnAxis(), widestRun(type))) {
    Value pointer =
        displaced(op.getBuffer(), first, layout.coordinate(run.members[0], type.getRowAxis()),
                  layout.coordinate(run.members[0], type.getColumnAxis()));
    Registers loaded =
        loadRun(pointer, static_cast<int>(run.members.size()), type.getElementType());
    for (auto [member, value] : llvm::zip(run.members, loaded))
      values[member] = value;
  }
  return isWidened ? values : asOperand(values, op.getType().getElementType());
}

Registers Thread::lower(tile::GatherOp op) {
  LayoutAttr layout = tile::layoutOf(op.getType());
  StringAttr rows = op.getBuffer().getType().getRowAxis();
  Value firstRow = threadCoordinate(layout, rows);
  Registers values;
  for (auto [i, column] : llvm::enumerate(Registers(registers[op.getColumns()]))) {
    Value pointer = displaced(op.getBuffer(), addressIn(op.getBuffer(), firstRow, column),
                              layout.coordinate(static_cast<int>(i), rows), 0);
    values.append(loadRun(pointer, 1, b.getF32Type()));
  }
  return values;
}

void Thread::lower(tile::StoreOp op) {
  BufferType type = op.getBuffer().getType();
  LayoutAttr layout = tile::layoutOf(op.getTile());
  Registers values = valuesOf(op.getTile());
  Value first = addressIn(op.getBuffer(), threadCoordinate(layout, type.getRowAxis()),
                          b.add(op.getColumn(), threadCoordinate(layout, type.getColumnAxis())));
  b.when(isFirstCopy(layout), [&] {
    for (const Run &run : runsOf(layout, type.getColumnAxis(), widestRun(type)))
      storeRun(displaced(op.getBuffer(), first,
                         layout.coordinate(run.members[0], type.getRowAxis()),
                         layout.coordinate(run.members[0], type.getColumnAxis())),
               llvm::map_to_vector(run.members, [&](int member) { return values[member]; }),
               type.getElementType());
  });
}

/// Each lane solves for a column, by substitution in f32: w[i] = δ[i, j] − Σ L[i, m] w[m], m < i.
void Thread::invertDiagonalBlocks(tile::InvertOp op, int side) {
  // ptxas would load the whole triangle first, and spill it, if it could load more entries than
  // this.
  constexpr int kLoadedAtOnce = 50;
  Value buffer = op.getBuffer();
  BufferType type = op.getBuffer().getType();
  int size = type.getRows();
  // An upper triangle is a lower one with its rows and columns counted from the end.
  int flip = op.getUpper() ? side - 1 : 0;
  // Later columns never read earlier ones of L, so each group of columns may be stored at once.
  for (int group = 0; group < size; group += kWarpSize) {
    Value own = b.add(b.rem(lane(), size), group), j = b.rem(own, side);
    Value start = side == size ? b.i32(0) : b.sub(own, j), corner = addressIn(buffer, start, start);
    int first = group % side;
    Registers column(side, b.f32(0));
    for (int i = first, loaded = 0; i < side; ++i) {
      // ptxas cannot see that this adds zero, so later rows wait for an earlier result.
      if (loaded += i - first; loaded > kLoadedAtOnce && !target.vulkan) {
        Value earlier = b.bitcast(column[std::max(i - 3, first)], b.getI32Type());
        corner = b.add(corner, b.bitAnd(earlier, b.shiftRight(corner, 31)));
        loaded = i - first;
      }
      column[i] = b.select(b.equal(j, i), b.f32(1), b.f32(0));
      for (int m = first; m < i; m += 4) {
        Registers row =
            loadRun(displaced(buffer, corner, i ^ flip, (m ^ flip) & ~3), 4, type.getElementType());
        for (int k = m; k < std::min(m + 4, i); ++k)
          column[i] = b.subf(column[i], b.mulf(row[(k ^ flip) % 4], column[k]));
      }
    }
    syncWarp();
    Value top = addressIn(buffer, start, b.add(start, b.bitXor(j, flip)));
    b.when(b.less(lane(), size), [&] {
      for (int i = 0; i < side; ++i)
        storeRun(displaced(buffer, top, i ^ flip, 0), column[i], type.getElementType());
    });
  }
}

void Thread::lower(tile::InvertOp op) {
  invertDiagonalBlocks(op, op.getBuffer().getType().getRows());
}

} // namespace recurc::distribute
