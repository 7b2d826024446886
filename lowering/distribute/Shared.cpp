// Shared memory. A buffer becomes its 32-bit address. In a panel, the element at byte offset o is
// kept at o ^ ((o >> 3) & (row bytes − 16)), which spreads a column of pieces over all banks.
#include "lowering/Types.h"
#include "lowering/distribute/Thread.h"

#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;

namespace recurc::distribute {
namespace {

constexpr unsigned kSharedSpace = 3;
constexpr int kWidestAccess = 16;

/// The first register of a fragment's block, counted in f32 elements.
int blockStart(LayoutAttr layout, int row, int column) {
  return layout.find([&](StringAttr axis) { return axis == layout.rowAxis() ? row : column; });
}

void forEachBlock(LayoutAttr layout, function_ref<void(int row, int column)> visit) {
  for (int row = 0; row < layout.extent(layout.rowAxis()); row += 16)
    for (int column = 0; column < layout.extent(layout.columnAxis()); column += 16)
      visit(row, column);
}

int widestRun(BufferType buffer) {
  return std::gcd(kWidestAccess / buffer.elementBytes(), buffer.getPitch());
}

bool movesAsMatrices(BufferType buffer, LayoutAttr layout) {
  return buffer.elementBytes() == 2 && buffer.isSwizzled() && layout.isFragment();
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
  return b.add(shared, offset);
}

Value Thread::sharedPointer(Value address, int displacement) {
  Type type = LLVM::LLVMPointerType::get(b.getContext(), kSharedSpace);
  Value pointer = b.make<LLVM::IntToPtrOp>(type, address, nullptr);
  if (displacement == 0)
    return pointer;
  return b.make<LLVM::GEPOp>(type, b.getI8Type(), pointer, ValueRange(b.i32(displacement)),
                             LLVM::GEPNoWrapFlags::inbounds);
}

Registers Thread::lower(tile::ViewOp op) { return {sharedAddress(op.getOffset())}; }

Value Thread::addressIn(Value buffer, Value row, Value column) {
  auto type = cast<BufferType>(buffer.getType());
  Value base = registers[buffer][0];
  if (!type.isSwizzled())
    return b.add(base, b.mul(b.add(b.mul(row, type.getPitch()), column), type.elementBytes()));
  Value inPanel = b.add(b.mul(row, type.panelRowBytes()),
                        b.mul(b.rem(column, type.panelColumns()), type.elementBytes()));
  Value swizzled = b.bitXor(inPanel, b.bitAnd(b.shiftRight(inPanel, 3), type.panelRowBytes() - 16));
  return b.add(base, b.add(swizzled, b.mul(b.div(column, type.panelColumns()), type.panelBytes())));
}

/// The two positions share no bit, so only the swizzled bits need more than an addition.
Value Thread::displaced(BufferType type, Value address, int rows, int columns) {
  if (!type.isSwizzled())
    return sharedPointer(address, (rows * type.getPitch() + columns) * type.elementBytes());
  int swizzledBits = type.panelRowBytes() - 16;
  int offset = rows * type.panelRowBytes() + columns % type.panelColumns() * type.elementBytes();
  offset ^= offset >> 3 & swizzledBits;
  return sharedPointer(b.bitXor(address, offset & swizzledBits),
                       (offset & ~swizzledBits) +
                           columns / type.panelColumns() * type.panelBytes());
}

Registers Thread::loadShared(Value pointer, int count, Type type) {
  int bytes = count * bytesOf(type);
  if (bytes == 2)
    return fromWords(
        b.make<arith::ExtUIOp>(b.getI32Type(), b.make<LLVM::LoadOp>(b.getI16Type(), pointer, 2)),
        type, 1);
  Value words = b.make<LLVM::LoadOp>(VectorType::get(bytes / 4, b.getI32Type()), pointer, bytes);
  return fromWords(Registers(vector::ToElementsOp::create(b, words).getElements()), type, count);
}

void Thread::storeShared(Value pointer, ArrayRef<Value> values, Type type) {
  Registers words = toWords(values, type);
  int bytes = static_cast<int>(values.size()) * bytesOf(type);
  Value stored =
      bytes == 2
          ? b.make<arith::TruncIOp>(b.getI16Type(), words[0])
          : b.make<vector::FromElementsOp>(VectorType::get(bytes / 4, b.getI32Type()), words);
  LLVM::StoreOp::create(b, stored, pointer, bytes);
}

/// For `ldmatrix` and `stmatrix`, lane l points at row l % 8 of the block's quarter l / 8.
Value Thread::fragmentAddress(Value buffer, Value column, bool isTransposed) {
  Value down = b.bitAnd(thread, 8), across = b.shiftRight(b.bitAnd(thread, 16), 1);
  if (isTransposed)
    std::swap(down, across);
  return addressIn(buffer, b.add(down, b.bitAnd(thread, 7)), b.add(column, across));
}

Registers Thread::loadBlock(Value buffer, Value firstColumn, bool isTransposed, int row,
                            int column) {
  auto type = cast<BufferType>(buffer.getType());
  auto at = [&](Value address, int down, int across) {
    return isTransposed ? displaced(type, address, across, down)
                        : displaced(type, address, down, across);
  };
  if (type.elementBytes() == 2)
    return ptx(Twine("ldmatrix.sync.aligned.m8n8.x4") + (isTransposed ? ".trans" : "") +
                   ".shared.b16 {$0, $1, $2, $3}, [$4];",
               SmallVector<Type>(4, b.getI32Type()),
               at(fragmentAddress(buffer, firstColumn, isTransposed), row, column), Effect::Memory);

  Value down = b.shiftRight(lane(), 2), across = b.mul(b.bitAnd(thread, 3), 2);
  if (isTransposed)
    std::swap(down, across);
  Value address = addressIn(buffer, down, b.add(firstColumn, across));
  int width = isTransposed ? 1 : 2;
  Registers values;
  for (int i = 0; i < 8; i += width)
    values.append(loadShared(at(address, row + i / 2 % 2 * 8, column + i / 4 * 8 + i % 2), width,
                             type.getElementType()));
  return values;
}

Registers Thread::lower(tile::LoadOp op) {
  BufferType type = op.getBuffer().getType();
  LayoutAttr layout = tile::layoutOf(op.getType());
  bool isWidened = op.getType().getElementType().isF32();
  if (movesAsMatrices(type, layout)) {
    Registers words;
    forEachBlock(layout, [&](int row, int column) {
      words.append(loadBlock(op.getBuffer(), op.getColumn(), layout.rowAxis() != type.getRowAxis(),
                             row, column));
    });
    return isWidened ? fromWords(words, type.getElementType(), 2 * words.size()) : words;
  }
  Value first = addressIn(op.getBuffer(), threadCoordinate(layout, type.getRowAxis()),
                          b.add(op.getColumn(), threadCoordinate(layout, type.getColumnAxis())));
  Registers values(layout.registerCount());
  for (const Run &run : runsOf(layout, type.getColumnAxis(), widestRun(type))) {
    Value pointer = displaced(type, first, layout.coordinate(run.members[0], type.getRowAxis()),
                              layout.coordinate(run.members[0], type.getColumnAxis()));
    Registers loaded =
        loadShared(pointer, static_cast<int>(run.members.size()), type.getElementType());
    for (auto [member, value] : llvm::zip(run.members, loaded))
      values[member] = value;
  }
  return isWidened ? values : toWords(values, op.getType().getElementType());
}

void Thread::lower(tile::StoreOp op) {
  BufferType type = op.getBuffer().getType();
  LayoutAttr layout = tile::layoutOf(op.getTile());
  Registers values = registers[op.getTile()];
  if (movesAsMatrices(type, layout) && target.capability >= 90) {
    bool isTransposed = layout.rowAxis() != type.getRowAxis();
    Value first = fragmentAddress(op.getBuffer(), op.getColumn(), isTransposed);
    return forEachBlock(layout, [&](int row, int column) {
      Registers operands{isTransposed ? displaced(type, first, column, row)
                                      : displaced(type, first, row, column)};
      operands.append(toWords(ArrayRef(values).slice(blockStart(layout, row, column), 8),
                              type.getElementType()));
      ptx(Twine("stmatrix.sync.aligned.m8n8.x4") + (isTransposed ? ".trans" : "") +
              ".shared.b16 [$0], {$1, $2, $3, $4};",
          {}, operands, Effect::Memory);
    });
  }
  Value first = addressIn(op.getBuffer(), threadCoordinate(layout, type.getRowAxis()),
                          b.add(op.getColumn(), threadCoordinate(layout, type.getColumnAxis())));
  b.when(isFirstCopy(layout), [&] {
    for (const Run &run : runsOf(layout, type.getColumnAxis(), widestRun(type)))
      storeShared(displaced(type, first, layout.coordinate(run.members[0], type.getRowAxis()),
                            layout.coordinate(run.members[0], type.getColumnAxis())),
                  llvm::map_to_vector(run.members, [&](int member) { return values[member]; }),
                  type.getElementType());
  });
}

/// Each lane solves for a column, by substitution in f32: w[i] = δ[i, j] − Σ L[i, m] w[m], m < i.
void Thread::lower(tile::InvertOp op) {
  BufferType type = op.getBuffer().getType();
  int size = type.getRows();
  Value zero = b.i32(0), corner = addressIn(op.getBuffer(), zero, zero);
  Value own = b.rem(lane(), size);
  // An upper triangle is a lower one with its rows and columns counted from the end.
  int flip = op.getUpper() ? size - 1 : 0;
  // Later columns never read earlier ones of L, so each group of columns may be stored at once.
  for (int first = 0; first < size; first += kWarpSize) {
    Value j = b.add(own, first);
    Registers column(size, b.f32(0));
    for (int i = first; i < size; ++i) {
      column[i] = b.select(b.equal(j, i), b.f32(1), b.f32(0));
      for (int m = first; m < i; m += 4) {
        Registers row = loadShared(displaced(type, corner, i ^ flip, (m ^ flip) & ~3), 4,
                                   type.getElementType());
        for (int k = m; k < std::min(m + 4, i); ++k)
          column[i] = b.subf(column[i], b.mulf(row[(k ^ flip) % 4], column[k]));
      }
    }
    syncWarp();
    Value top = addressIn(op.getBuffer(), zero, b.bitXor(j, flip));
    b.when(b.less(lane(), size), [&] {
      for (int i = 0; i < size; ++i)
        storeShared(displaced(type, top, i ^ flip, 0), column[i], type.getElementType());
    });
  }
}

} // namespace recurc::distribute
