// Matrix products: cooperative matrices for 16-bit operands, and multiply-adds for f32. In a
// fragment, four neighbouring lanes share two rows of each block, and each has every fourth pair of
// columns.
#include "lowering/support/Types.h"
#include "lowering/target/spirv/SpirvThread.h"

using namespace mlir;

namespace recurc::distribute {
namespace {

constexpr int kBlock = 16, kBlockValues = 8, kQuad = 4;

/// A thread's registers of a fragment, by its own rows and its own columns.
struct Grid {
  explicit Grid(Value tile) : Grid(tile::layoutOf(tile)) {}
  explicit Grid(LayoutAttr layout)
      : rows(layout.extent(layout.rowAxis()) / 8),
        columns(layout.extent(layout.columnAxis()) / kQuad) {}

  [[nodiscard]] int at(int row, int column) const {
    return row / 2 * 2 * columns + column / 2 * 4 + row % 2 * 2 + column % 2;
  }

  int rows, columns;
};

/// Which of its own columns the lane that has this column calls it.
Value ownIndex(Code &b, Value column) {
  return b.add(b.mul(b.div(column, 8), 2), b.rem(column, 2));
}
Value ownerOf(Code &b, Value column) { return b.rem(b.div(column, 2), kQuad); }

Type matrixOf(Type element, spirv::CooperativeMatrixUseKHR use) {
  return spirv::CooperativeMatrixType::get(element, kBlock, kBlock, spirv::Scope::Subgroup, use);
}

spirv::MemoryAccessAttr amongThreads(Code &b) {
  return spirv::MemoryAccessAttr::get(b.getContext(), spirv::MemoryAccess::NonPrivatePointer);
}

Value asWordPointer(Code &b, Value pointer) {
  return b.make<UnrealizedConversionCastOp>(
      spirv::PointerType::get(b.getI32Type(), spirv::StorageClass::Workgroup), pointer);
}

/// A driver's conversion may truncate. Half a unit is added as a float, which keeps a NaN.
Value roundedToBf16(Code &b, Value x) {
  auto leading = [&](Value number, int dropped) {
    return b.bitcast(b.bitAnd(b.bitcast(number, b.getI32Type()), -(1 << dropped)), b.getF32Type());
  };
  return leading(b.make<math::FmaOp>(leading(x, 23), b.f32(1.0 / 256), x), 16);
}

int registerOf(int order, int element) { return order >> (3 * element) & 7; }

} // namespace

Registers SpirvThread::ownColumns(Value buffer, Value row, int columns) {
  Value first = addressIn(buffer, row, b.mul(b.rem(thread, kQuad), 2));
  Registers values;
  for (int pair = 0; pair < columns / 2; ++pair)
    values.append(loadRun(displaced(buffer, first, 0, 8 * pair), 2,
                          cast<BufferType>(buffer.getType()).getElementType()));
  return values;
}

/// Each turn adds one column of the left operand times one row of the buffer.
Registers SpirvThread::multiplyByRows(tile::MmaOp op, const Registers &addend) {
  Grid left(op.getLeft()), result(op.getResult());
  Registers operand = registers[op.getLeft()];
  return b.loop(b.i32(0), kQuad * left.columns, 1, addend, [&](Value k, ValueRange current) {
    Registers offered, sums(current), right = ownColumns(op.getRight(), k, result.columns);
    for (int row = 0; row < left.rows; ++row) {
      Value &chosen = offered.emplace_back(operand[left.at(row, 0)]);
      for (int column = 1; column < left.columns; ++column)
        chosen = b.select(b.equal(ownIndex(b, k), column), operand[left.at(row, column)], chosen);
    }
    Registers weights =
        shuffle(offered, b.bitOr(b.bitAnd(lane(), -kQuad), ownerOf(b, k)), kQuad - 1);
    for (int row = 0; row < result.rows; ++row)
      for (int column = 0; column < result.columns; ++column)
        sums[result.at(row, column)] =
            b.make<math::FmaOp>(weights[row], right[column], sums[result.at(row, column)]);
    return sums;
  });
}

/// Each turn finds one column of the result, from one row of the buffer.
Registers SpirvThread::multiplyByColumns(tile::MmaOp op, const Registers &addend) {
  Grid left(op.getLeft()), result(op.getResult());
  Registers operand = registers[op.getLeft()];
  return b.loop(b.i32(0), kQuad * result.columns, 1, addend, [&](Value n, ValueRange current) {
    Registers totals, sums(current), right = ownColumns(op.getRight(), n, left.columns);
    for (int row = 0; row < left.rows; ++row) {
      Value &total = totals.emplace_back(b.mulf(operand[left.at(row, 0)], right[0]));
      for (int column = 1; column < left.columns; ++column)
        total = b.make<math::FmaOp>(operand[left.at(row, column)], right[column], total);
    }
    for (int lanes = 1; lanes < kQuad; lanes *= 2)
      for (auto [total, other] : llvm::zip(totals, shuffleXor(totals, lanes)))
        total = b.addf(total, other);
    Value index = b.select(b.equal(ownerOf(b, n), b.rem(thread, kQuad)), ownIndex(b, n), b.i32(-1));
    for (int row = 0; row < result.rows; ++row) {
      for (int column = 0; column < result.columns; ++column) {
        Value &sum = sums[result.at(row, column)];
        sum = b.select(b.equal(index, column), b.addf(sum, totals[row]), sum);
      }
    }
    return sums;
  });
}

Value SpirvThread::loadMatrix(Value pointer, int pitchBytes, Type element, Use use,
                              bool isColumnMajor) {
  using Order = spirv::CooperativeMatrixLayoutKHR;
  pointer = asWordPointer(b, pointer);
  return b.make<spirv::KHRCooperativeMatrixLoadOp>(
      matrixOf(element, use), pointer, isColumnMajor ? Order::ColumnMajor : Order::RowMajor,
      b.i32(pitchBytes / 4), amongThreads(b), nullptr);
}

Value SpirvThread::passage(int pair, Type element) {
  Value start = b.mul(b.div(thread, kWarpSize), kBlock * kBlock * 4);
  if (pair < 0)
    return sharedPointer(reservedAddress(start));
  Value row = b.add(b.div(lane(), kQuad), pair % 2 * 8),
        column = b.add(b.mul(b.rem(thread, kQuad), 2), pair / 2 * 8);
  return sharedPointer(
      reservedAddress(b.add(start, b.mul(b.add(b.mul(row, kBlock), column), bytesOf(element)))));
}

/// A right operand's fragment has the matrix's columns as its rows.
Value SpirvThread::passThrough(ArrayRef<Value> block, Type element, Use use) {
  for (int pair = 0; pair < kBlockValues / 2; ++pair)
    storeRun(passage(pair, element), block.slice(size_t{2} * pair, 2), element);
  syncWarp();
  Value matrix = loadMatrix(passage(-1, element), kBlock * bytesOf(element), element, use,
                            use == Use::MatrixB);
  syncWarp();
  return matrix;
}

Value SpirvThread::toMatrix(ArrayRef<Value> block, Type element, Use use) {
  const VulkanTraits &traits = *target.vulkan;
  if (traits.result == 0)
    return passThrough(block, element, use);
  int order = use == Use::MatrixA   ? traits.left
              : use == Use::MatrixB ? traits.right
                                    : traits.result;
  Value matrix;
  for (int i = 0; i < kBlockValues; ++i) {
    Value x = block[registerOf(order, i)];
    if (element.isBF16())
      x = roundedToBf16(b, x);
    if (!element.isF32())
      x = b.make<spirv::FConvertOp>(element, x);
    matrix = matrix ? b.make<spirv::CompositeInsertOp>(x, matrix, ArrayRef(i))
                    : b.make<spirv::CompositeConstructOp>(matrixOf(element, use), ValueRange(x));
  }
  return matrix;
}

Registers SpirvThread::fromMatrix(Value matrix) {
  Registers block;
  if (int order = target.vulkan->result; order != 0) {
    block.resize(kBlockValues);
    for (int i = 0; i < kBlockValues; ++i)
      block[registerOf(order, i)] = b.make<spirv::CompositeExtractOp>(matrix, ArrayRef(i));
    return block;
  }
  Value pointer = asWordPointer(b, passage(-1, b.getF32Type()));
  spirv::KHRCooperativeMatrixStoreOp::create(b, pointer, matrix,
                                             spirv::CooperativeMatrixLayoutKHR::RowMajor,
                                             b.i32(kBlock), amongThreads(b), nullptr);
  syncWarp();
  for (int pair = 0; pair < kBlockValues / 2; ++pair)
    block.append(loadRun(passage(pair, b.getF32Type()), 2, b.getF32Type()));
  syncWarp();
  return block;
}

Registers SpirvThread::multiplyCooperatively(tile::MmaOp op, Registers sums) {
  Type element = op.operandType();
  Grid left(op.getLeft()), result(op.getResult());
  int rows = result.rows / 2, columns = result.columns / kQuad, depth = left.columns / kQuad;
  auto blockOf = [](auto &tile, int index) {
    return MutableArrayRef<Value>(tile).slice(static_cast<size_t>(index) * kBlockValues,
                                              kBlockValues);
  };
  auto rightBlock = [&](int column, int k) {
    auto buffer = dyn_cast<BufferType>(op.getRight().getType());
    if (!buffer)
      return toMatrix(blockOf(registers[op.getRight()], column * depth + k), element, Use::MatrixB);
    if (op.getOverRows())
      std::swap(column, k);
    Value corner = addressIn(op.getRight(), b.i32(0), b.i32(0));
    return loadMatrix(displaced(op.getRight(), corner, column * kBlock, k * kBlock),
                      buffer.getPitch() * buffer.elementBytes(), element, Use::MatrixB,
                      !op.getOverRows());
  };
  Registers lefts;
  for (int index = 0; index < rows * depth; ++index)
    lefts.push_back(toMatrix(blockOf(registers[op.getLeft()], index), element, Use::MatrixA));
  for (int column = 0; column < columns; ++column) {
    Registers totals;
    for (int row = 0; row < rows; ++row)
      totals.push_back(
          toMatrix(blockOf(sums, row * columns + column), b.getF32Type(), Use::MatrixAcc));
    for (int k = 0; k < depth; ++k) {
      Value right = rightBlock(column, k);
      for (int row = 0; row < rows; ++row)
        totals[row] =
            b.make<spirv::KHRCooperativeMatrixMulAddOp>(lefts[row * depth + k], right, totals[row]);
    }
    for (int row = 0; row < rows; ++row)
      llvm::copy(fromMatrix(totals[row]), blockOf(sums, row * columns + column).begin());
  }
  return sums;
}

Registers SpirvThread::lower(tile::MmaOp op) {
  if (tile::layoutOf(op.getType()).warps() > 1) {
    op.emitOpError("on Vulkan takes the fragments of one warp");
    isBroken = true;
    return {};
  }
  Registers sums = op.getAddend()
                       ? registers[op.getAddend()]
                       : Registers(tile::layoutOf(op.getType()).registerCount(), b.f32(0));
  auto buffer = dyn_cast<BufferType>(op.getRight().getType());
  Type element = op.operandType();
  if (element.isF32() && buffer)
    return op.getOverRows() ? multiplyByRows(op, sums) : multiplyByColumns(op, sums);
  if (op.getAtom() == tile::Atom::Warp && target.multiplies(element) &&
      !(buffer && buffer.isSwizzled()))
    return multiplyCooperatively(op, sums);
  if (!std::exchange(isBroken, true))
    op.emitOpError("has operands that this Vulkan target cannot multiply");
  return sums;
}

void SpirvThread::probeMatrices(Type element, Value output) {
  Registers block;
  for (int i = 0; i < kBlockValues; ++i) {
    Value row = b.add(b.div(lane(), kQuad), i / 2 % 2 * 8),
          column = b.add(b.mul(b.rem(thread, kQuad), 2), i / 4 * 8 + i % 2);
    block.push_back(b.make<arith::SIToFPOp>(b.getF32Type(), b.add(b.mul(row, kBlock), column)));
  }
  int written = 0;
  for (Use use : {Use::MatrixA, Use::MatrixB, Use::MatrixAcc}) {
    Value matrix = passThrough(block, use == Use::MatrixAcc ? b.getF32Type() : element, use);
    for (int i = 0; i < kBlockValues; ++i) {
      Value x = b.make<spirv::CompositeExtractOp>(matrix, ArrayRef(i));
      Value index = b.add(b.mul(thread, kBlockValues), written + i);
      storeRun(b.element(output, b.getF32Type(), b.widen(index)),
               x.getType().isF32() ? x : b.make<spirv::FConvertOp>(b.getF32Type(), x),
               b.getF32Type());
    }
    written += kWarpSize * kBlockValues;
  }
}

} // namespace recurc::distribute
