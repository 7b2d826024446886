// Matrix products of 16-bit operands, by cooperative matrices.
#include "lowering/support/Types.h"
#include "lowering/target/spirv/SpirvThread.h"

using namespace mlir;

namespace recurc::distribute {
namespace {

constexpr int kBlock = 16, kBlockValues = 8;

Type matrixOf(Type element, spirv::CooperativeMatrixUseKHR use) {
  return spirv::CooperativeMatrixType::get(element, kBlock, kBlock, spirv::Scope::Subgroup, use);
}

bool isShared(Value pointer) {
  return cast<LLVM::LLVMPointerType>(pointer.getType()).getAddressSpace() == kSharedSpace;
}

spirv::MemoryAccessAttr amongThreads(Code &b) {
  return spirv::MemoryAccessAttr::get(b.getContext(), spirv::MemoryAccess::NonPrivatePointer);
}

Value asWordPointer(Code &b, Value pointer) {
  using enum spirv::StorageClass;
  return b.make<UnrealizedConversionCastOp>(
      spirv::PointerType::get(b.getI32Type(),
                              isShared(pointer) ? Workgroup : PhysicalStorageBuffer),
      pointer);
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

Value SpirvThread::loadMatrix(Value pointer, int pitchBytes, Type element, Use use,
                              bool isColumnMajor) {
  using Order = spirv::CooperativeMatrixLayoutKHR;
  spirv::MemoryAccessAttr access = amongThreads(b);
  IntegerAttr alignment;
  // Every access through a device address must state its alignment.
  if (!isShared(pointer)) {
    access = spirv::MemoryAccessAttr::get(b.getContext(),
                                          access.getValue() | spirv::MemoryAccess::Aligned);
    alignment = b.getI32IntegerAttr(kWidestAccessBytes);
  }
  pointer = asWordPointer(b, pointer);
  return b.make<spirv::KHRCooperativeMatrixLoadOp>(
      matrixOf(element, use), pointer, isColumnMajor ? Order::ColumnMajor : Order::RowMajor,
      b.i32(pitchBytes / 4), access, alignment);
}

Value SpirvThread::loadBlock(const Stored &operand, Value kept, int summed, Use use) {
  auto type = cast<BufferType>(operand.buffer.getType());
  Value pointer;
  if (operand.isOverRows) {
    Value top = addressIn(operand.buffer, b.i32(0), b.add(operand.column, kept));
    pointer = displaced(operand.buffer, top, summed, 0);
  } else {
    pointer = displaced(operand.buffer, addressIn(operand.buffer, kept, operand.column), 0, summed);
  }
  int pitch = type.isSwizzled() ? kPlainPanelColumns : type.getPitch();
  // A product sums over the columns of a left matrix, and over the rows of a right one.
  return loadMatrix(pointer, pitch * type.elementBytes(), type.getElementType(), use,
                    /*isColumnMajor=*/operand.isOverRows == (use == Use::MatrixA));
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
  std::optional<Stored> storedLeft = findStored(op, op.getLeft());
  std::optional<Stored> storedRight = findStored(op, op.getRight());
  auto leftBlock = [&](int row, int k) {
    if (!storedLeft)
      return toMatrix(blockOf(registers[op.getLeft()], row * depth + k), element, Use::MatrixA);
    int warps = tile::layoutOf(op.getLeft()).warps();
    Value block = b.add(b.rem(b.div(thread, kWarpSize), warps), row * warps);
    return loadBlock(*storedLeft, b.mul(block, kBlock), k * kBlock, Use::MatrixA);
  };
  auto rightBlock = [&](int column, int k) {
    if (!storedRight)
      return toMatrix(blockOf(registers[op.getRight()], column * depth + k), element, Use::MatrixB);
    return loadBlock(*storedRight, b.i32(int64_t{column} * kBlock), k * kBlock, Use::MatrixB);
  };
  Registers lefts;
  for (int index = 0; index < rows * depth; ++index)
    lefts.push_back(leftBlock(index / depth, index % depth));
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
  if (op.operandType().isF32())
    return multiplyInLoops(op);
  if (op.getAtom() == tile::Atom::Warp && target.multiplies(op.operandType()))
    return multiplyCooperatively(op, addendOf(op));
  if (!std::exchange(isBroken, true))
    op.emitOpError("has operands that this Vulkan target cannot multiply");
  return addendOf(op);
}

Registers SpirvThread::lower(tile::DotOp dot) {
  Grid grid(dot.getLeft());
  Registers left = valuesOf(dot.getLeft()), right = valuesOf(dot.getRight());
  Registers sums(grid.rows, b.f32(0));
  for (int row = 0; row < grid.rows; ++row)
    for (int column = 0; column < grid.columns; ++column)
      sums[row] =
          b.make<math::FmaOp>(left[grid.at(row, column)], right[grid.at(row, column)], sums[row]);
  addAcrossQuad(sums);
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
