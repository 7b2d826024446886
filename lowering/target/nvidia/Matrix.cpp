// Matrix products. A fragment's 16 by 16 block is four quarters in the order (0, 0), (8, 0), (0,
// 8), (8, 8), and a thread holds two neighbouring columns of each.
#include "lowering/target/nvidia/PtxThread.h"

#include "mlir/IR/Matchers.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using recurc::tile::Atom;

namespace recurc::distribute {
namespace {

constexpr int kBlock = 16, kBlockValues = 8;

std::string operandName(Type type) {
  if (type.isF32())
    return "tf32";
  return type.isBF16() ? "bf16" : "f16";
}

} // namespace

void PtxThread::multiplyBlock(Atom atom, Type element, ArrayRef<Value> left, ArrayRef<Value> right,
                              MutableArrayRef<Value> sums) {
  // LLVM erases this instruction where its result is unused, as above the diagonal of a masked
  // product. It would keep the intrinsic of NVVM's op.
  std::string name = operandName(element);
  auto issue = [&](ArrayRef<Value> x, ArrayRef<Value> y, ArrayRef<Value> addend) {
    return ptx(Twine("mma.sync.aligned.m16n8k") + (element.isF32() ? "8" : "16") + ".row.col.f32." +
                   name + "." + name +
                   ".f32 {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
               SmallVector<Type>(4, b.getF32Type()),
               llvm::to_vector_of<Value>(llvm::concat<const Value>(x, y, addend)), Effect::None);
  };
  // Rounds to the 10 bits of fraction that the tensor core keeps.
  auto high = [&](ArrayRef<Value> values) {
    return llvm::map_to_vector(values, [&](Value x) {
      return b.bitAnd(b.add(b.bitcast(x, b.getI32Type()), 0x1000), -0x2000);
    });
  };
  auto low = [&](ArrayRef<Value> values) {
    Registers rest;
    for (auto [x, rounded] : llvm::zip(values, high(values)))
      rest.push_back(b.bitcast(b.subf(x, b.bitcast(rounded, b.getF32Type())), b.getI32Type()));
    return rest;
  };

  for (int half : {0, 1}) {
    MutableArrayRef<Value> target = sums.slice(4 * half, 4);
    if (!element.isF32()) {
      llvm::copy(issue(left, {right[half], right[half + 2]}, target), target.begin());
      continue;
    }
    // The tensor core truncates as it adds, so a long sum is kept outside it.
    Registers partial(4, b.f32(0));
    for (int k : {0, 4}) {
      // The instruction wants columns t and t + 4. Both sides give 2t and 2t + 1, to the same sum.
      Registers x{left[k], left[k + 2], left[k + 1], left[k + 3]};
      Registers y{right[k + 2 * half], right[k + 2 * half + 1]};
      if (atom == Atom::SplitTf32)
        partial = issue(high(x), low(y), issue(low(x), high(y), partial));
      partial = issue(high(x), high(y), partial);
    }
    // With a rounding mode, the addition is never fused with what made the addend. So it rounds as
    // the accumulator of any other atom does, wherever the product stands.
    for (auto [sum, part] : llvm::zip(target, partial))
      sum = matchPattern(sum, m_AnyZeroFloat())
                ? part
                : ptx("add.rn.f32 $0, $1, $2;", b.getF32Type(), {sum, part}, Effect::None)[0];
  }
}

Registers PtxThread::lower(tile::MmaOp op) {
  if (op.getAtom() == Atom::Warpgroup)
    return warpgroupProduct(op);
  LayoutAttr left = tile::layoutOf(op.getLeft()), result = tile::layoutOf(op.getType());
  int rows = result.rowsPerWarp() / kBlock;
  int columns = result.extent(result.columnAxis()) / kBlock;
  int depth = left.extent(left.columnAxis()) / kBlock;
  size_t perBlock = op.operandType().isF32() ? kBlockValues : kBlockValues / 2;
  auto blockOf = [&](Value tile, int row, int k) {
    return Registers(ArrayRef(registers[tile]).slice((row * depth + k) * perBlock, perBlock));
  };
  Registers sums =
      op.getAddend() ? registers[op.getAddend()] : Registers(result.registerCount(), b.f32(0));
  for (int k = 0; k < depth; ++k) {
    for (int column = 0; column < columns; ++column) {
      Registers right = tile::layoutOf(op.getRight())
                            ? blockOf(op.getRight(), column, k)
                            : loadBlock(op.getRight(), b.i32(0), op.getOverRows(), b.i32(0),
                                        column * kBlock, k * kBlock, /*isRightOperand=*/true);
      for (int row = 0; row < rows; ++row)
        multiplyBlock(
            op.getAtom(), op.operandType(), blockOf(op.getLeft(), row, k), right,
            MutableArrayRef(sums).slice(static_cast<size_t>(row * columns + column) * kBlockValues,
                                        kBlockValues));
    }
  }
  return sums;
}

/// Substitution takes n²/2 instructions for a side of n. So it inverts only the blocks of 16 on the
/// diagonal, two at a time, and the tensor cores find the others, a row of blocks after another:
///
///     W[i, j] = −Σ (W[i, i] L[i, m]) W[m, j]   over j ≤ m < i.
void PtxThread::lower(tile::InvertOp op) {
  Value buffer = op.getBuffer(), zero = b.i32(0);
  int size = op.getBuffer().getType().getRows(), blocks = size / kBlock;
  // Otherwise each lane's column of the identity would be hoisted, and keep 16 registers for good.
  llvm::SaveAndRestore hidden(thread, opaque(thread));
  invertDiagonalBlocks(op, std::min(size, kBlock));
  // The blocks of an upper triangle are counted from the end.
  auto startOf = [&](int block) { return kBlock * (op.getUpper() ? blocks - 1 - block : block); };
  auto rightOperand = [&](int i, int j) {
    return loadBlock(buffer, zero, /*isTransposed=*/true, zero, startOf(j), startOf(i));
  };
  auto leftOperand = [&](int i, int j) {
    return loadBlock(buffer, zero, /*isTransposed=*/false, zero, startOf(i), startOf(j));
  };
  for (int i = 1; i < blocks; ++i) {
    syncWarp();
    Registers diagonal = leftOperand(i, i);
    for (Value &entry : diagonal)
      entry = b.make<arith::NegFOp>(entry);
    SmallVector<Registers> row(i, Registers(kBlockValues, b.f32(0)));
    for (int m = 0; m < i; ++m) {
      // The zeros above the diagonal of W[i, i] would spread a NaN of L to the rows above its own.
      // So the product leaves it out, and x − x, which is otherwise zero, puts it back in its row.
      Registers weights = leftOperand(i, m), finite = rightOperand(i, m);
      for (Value &entry : weights)
        entry = b.subf(entry, entry);
      for (Value &entry : finite) {
        Value isFinite = b.make<arith::CmpFOp>(arith::CmpFPredicate::OLT,
                                               b.make<math::AbsFOp>(entry), b.f32(INFINITY));
        entry = b.select(isFinite, entry, b.f32(0));
      }
      multiplyBlock(Atom::SplitTf32, b.getF32Type(), diagonal, finite, weights);
      for (int j = 0; j <= m; ++j)
        multiplyBlock(Atom::SplitTf32, b.getF32Type(), weights, rightOperand(m, j), row[j]);
    }
    syncWarp();
    for (int j = 0; j < i; ++j) {
      storeBlock(buffer, startOf(i), startOf(j), row[j]);
      storeBlock(buffer, startOf(j), startOf(i), Registers(kBlockValues, b.f32(0)));
    }
  }
}

/// Each warp multiplies its rows of left by the same rows of right, and keeps the diagonal.
void PtxThread::lower(tile::DotOp op) {
  constexpr int kBlockWords = kBlockValues / 2;
  LayoutAttr layout = tile::layoutOf(op.getLeft());
  Registers left = registers[op.getLeft()], right = registers[op.getRight()], totals;
  // Row g of a quarter is in lanes 4g to 4g + 3, two columns each. So lane 4g + g / 2 has the entry
  // on the diagonal, as its second value if g is odd.
  Value isOddRow = b.equal(b.bitAnd(thread, 4), 4);
  Value owner = b.bitOr(b.bitAnd(lane(), ~3), b.shiftRight(lane(), 3));
  size_t first = 0;
  for (int row = 0; row < layout.rowsPerWarp(); row += kBlock) {
    Registers sums(kBlockValues, b.f32(0));
    for (int k = 0; k < layout.extent(layout.columnAxis()); k += kBlock) {
      multiplyBlock(Atom::Warp, op.getLeft().getType().getElementType(),
                    ArrayRef(left).slice(first, kBlockWords),
                    ArrayRef(right).slice(first, kBlockWords), sums);
      first += kBlockWords;
    }
    // The diagonal runs through the first quarter and the last.
    Registers diagonal{b.select(isOddRow, sums[1], sums[0]), b.select(isOddRow, sums[7], sums[6])};
    totals.append(shuffle(diagonal, owner, 3));
  }
  registers[op] = totals;
}

// A descriptor counts in units of 16 bytes. Its low word has the address and, from bit 16, the
// distance between panels. Its high word has the distance between groups of eight rows and, from
// bit 30, the swizzle: 1, 2 or 3 for rows of 128, 64 or 32 bytes.
Value PtxThread::descriptorStart(Value buffer, bool isOverRows) {
  auto type = cast<BufferType>(buffer.getType());
  Value address = b.shiftRight(b.bitAnd(addressOf(buffer), 0x3ffff), 4);
  return b.bitOr(address, (isOverRows ? type.panelBytes() / 16 : 1) << 16);
}

Value PtxThread::descriptor(Value buffer, Value start, bool isOverRows, int k) {
  auto type = cast<BufferType>(buffer.getType());
  int64_t swizzle = 8 - std::countr_zero(static_cast<unsigned>(type.panelRowBytes()));
  int64_t high = swizzle << 30 | 8 * type.panelRowBytes() / 16;
  int offset = isOverRows ? k * type.panelRowBytes()
                          : k / type.panelColumns() * type.panelBytes() +
                                k % type.panelColumns() * type.elementBytes();
  return b.bitOr(b.make<arith::ExtUIOp>(b.getI64Type(), b.add(start, offset / 16)), high << 32);
}

/// NVVM's op for `wgmma` cannot take a left operand in registers, so this writes the instruction.
Registers PtxThread::warpgroupProduct(tile::MmaOp op) {
  require(target.instruction(op.getAtom()) != nullptr, op, "warpgroup instructions");
  auto type = cast<BufferType>(op.getRight().getType());
  bool isLeftShared = isa<BufferType>(op.getLeft().getType());
  int count = tile::layoutOf(op.getType()).registerCount();
  std::string name = operandName(type.getElementType());
  std::string leftOperand = isLeftShared ? "$" + std::to_string(count) : operandList(count, 4);
  // The signs of the two operands, then whether each one in shared memory is transposed.
  std::string flags = ", 1, 1";
  if (isLeftShared)
    flags += op.getLeftOverRows() ? ", 1" : ", 0";
  flags += op.getOverRows() ? ", 1" : ", 0";

  Value rightStart = descriptorStart(op.getRight(), op.getOverRows());
  Value leftStart = isLeftShared ? descriptorStart(op.getLeft(), op.getLeftOverRows()) : Value();
  Registers sums = op.getAddend() ? registers[op.getAddend()] : Registers();
  for (int k = 0; k < (op.getOverRows() ? type.getRows() : type.getColumns()); k += kBlock) {
    Registers inputs;
    if (isLeftShared)
      inputs.push_back(descriptor(op.getLeft(), leftStart, op.getLeftOverRows(), k));
    else
      llvm::append_range(inputs, ArrayRef(registers[op.getLeft()]).slice(k / 4, 4));
    size_t rightOperand = count + inputs.size();
    inputs.push_back(descriptor(op.getRight(), rightStart, op.getOverRows(), k));
    sums = ptx("wgmma.mma_async.sync.aligned.m64n" + Twine(2 * count) + "k16.f32." + name + "." +
                   name + " " + operandList(0, count) + ", " + leftOperand + ", $" +
                   Twine(rightOperand) + (sums.empty() ? ", 0" : ", 1") + flags + ";",
               SmallVector<Type>(count, b.getF32Type()), inputs, Effect::Memory, sums);
  }
  return sums;
}

/// Keeps LLVM from moving the arithmetic on these registers across this point.
void PtxThread::pin(ValueRange tiles, ValueRange results) {
  for (auto [tile, result] : llvm::zip(tiles, results)) {
    Registers kept = ptx("", {}, {}, Effect::Ordered, registers[tile]);
    registers[result] = kept;
  }
}

void PtxThread::lower(tile::FenceOp op) {
  pin(op.getTiles(), op.getReady());
  NVVM::WgmmaFenceAlignedOp::create(b);
}

void PtxThread::lower(tile::CommitOp) { NVVM::WgmmaGroupSyncAlignedOp::create(b); }

void PtxThread::lower(tile::WaitOp op) {
  NVVM::WgmmaWaitGroupSyncOp::create(b, op.getPending().value_or(0));
  pin(op.getTiles(), op.getReady());
}

} // namespace recurc::distribute
