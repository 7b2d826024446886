// Matrix products. A fragment's 16 by 16 block is four quarters in the order (0, 0), (8, 0), (0,
// 8), (8, 8), and a thread holds two neighbouring columns of each.
#include "lowering/target/nvidia/PtxThread.h"

using namespace mlir;
using recurc::tile::Atom;

namespace recurc::distribute {
namespace {

constexpr int kBlock = 16, kBlockValues = 8;

std::string operandName(Type type) {
  return type.isF32() ? "tf32" : type.isBF16() ? "bf16" : "f16";
}

} // namespace

void PtxThread::multiplyBlock(tile::MmaOp op, ArrayRef<Value> left, ArrayRef<Value> right,
                              MutableArrayRef<Value> sums) {
  Type element = op.getLeft().getType().getElementType();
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
      if (op.getAtom() == Atom::SplitTf32)
        partial = issue(high(x), low(y), issue(low(x), high(y), partial));
      partial = issue(high(x), high(y), partial);
    }
    for (auto [sum, part] : llvm::zip(target, partial))
      sum = b.addf(sum, part);
  }
}

Registers PtxThread::lower(tile::MmaOp op) {
  if (op.getAtom() == Atom::Warpgroup)
    return warpgroupProduct(op);
  LayoutAttr left = tile::layoutOf(op.getLeft()), result = tile::layoutOf(op.getType());
  int rows = result.extent(result.rowAxis()) / kBlock;
  int columns = result.extent(result.columnAxis()) / kBlock;
  int depth = left.extent(left.columnAxis()) / kBlock;
  size_t perBlock =
      op.getLeft().getType().getElementType().isF32() ? kBlockValues : kBlockValues / 2;
  auto blockOf = [&](Value tile, int row, int k) {
    return Registers(ArrayRef(registers[tile]).slice((row * depth + k) * perBlock, perBlock));
  };
  Registers sums =
      op.getAddend() ? registers[op.getAddend()] : Registers(result.registerCount(), b.f32(0));
  for (int k = 0; k < depth; ++k) {
    for (int column = 0; column < columns; ++column) {
      Registers right =
          tile::layoutOf(op.getRight())
              ? blockOf(op.getRight(), column, k)
              : loadBlock(op.getRight(), b.i32(0), op.getOverRows(), column * kBlock, k * kBlock);
      for (int row = 0; row < rows; ++row)
        multiplyBlock(
            op, blockOf(op.getLeft(), row, k), right,
            MutableArrayRef(sums).slice(static_cast<size_t>(row * columns + column) * kBlockValues,
                                        kBlockValues));
    }
  }
  return sums;
}

Registers PtxThread::warpgroupProduct(tile::MmaOp op) {
  if (target.instruction(op.getAtom()) == nullptr && !std::exchange(isBroken, true))
    op.emitOpError("needs warpgroup instructions, which ") << target.chip << " lacks";
  auto type = cast<BufferType>(op.getRight().getType());
  bool overRows = op.getOverRows();
  int count = tile::layoutOf(op.getType()).registerCount();
  std::string name = operandName(type.getElementType());

  // A descriptor, in units of 16 bytes: the address, the distance between panels, the distance
  // between groups of eight rows, and the swizzle (1, 2 or 3 for rows of 128, 64 or 32 bytes).
  int64_t swizzle = 8 - std::countr_zero(static_cast<unsigned>(type.panelRowBytes()));
  int64_t upper = (swizzle << 30 | 8 * type.panelRowBytes() / 16) << 32;
  Value start = b.shiftRight(b.bitAnd(registers[op.getRight()][0], 0x3ffff), 4);
  Value lower = b.bitOr(start, (overRows ? type.panelBytes() / 16 : 1) << 16);

  Registers left = registers[op.getLeft()];
  Registers sums = op.getAddend() ? registers[op.getAddend()] : Registers();
  for (int k = 0; k < (overRows ? type.getRows() : type.getColumns()); k += kBlock) {
    int offset = overRows ? k * type.panelRowBytes()
                          : k / type.panelColumns() * type.panelBytes() +
                                k % type.panelColumns() * type.elementBytes();
    Registers inputs(ArrayRef<Value>(left).slice(k / 4, 4));
    inputs.push_back(
        b.bitOr(b.make<arith::ExtUIOp>(b.getI64Type(), b.add(lower, offset / 16)), upper));
    sums = ptx("wgmma.mma_async.sync.aligned.m64n" + Twine(2 * count) + "k16.f32." + name + "." +
                   name + " " + operandList(0, count) + ", " + operandList(count, 4) + ", $" +
                   Twine(count + 4) + (sums.empty() ? ", 0" : ", 1") + ", 1, 1, " +
                   (overRows ? "1;" : "0;"),
               SmallVector<Type>(count, b.getF32Type()), inputs, Effect::Memory, sums);
  }
  return sums;
}

/// Keeps LLVM from moving the arithmetic on these registers across this point.
void PtxThread::pin(ValueRange tiles, ValueRange results) {
  for (auto [tile, result] : llvm::zip(tiles, results)) {
    Registers pinned = ptx("", {}, {}, Effect::Ordered, registers[tile]);
    registers[result] = pinned;
  }
}

void PtxThread::lower(tile::FenceOp op) {
  pin(op.getTiles(), op.getReady());
  ptx("wgmma.fence.sync.aligned;", {}, {}, Effect::Memory);
}

void PtxThread::lower(tile::CommitOp) {
  ptx("wgmma.commit_group.sync.aligned;", {}, {}, Effect::Memory);
}

void PtxThread::lower(tile::WaitOp op) {
  ptx("wgmma.wait_group.sync.aligned 0;", {}, {}, Effect::Memory);
  pin(op.getTiles(), op.getReady());
}

} // namespace recurc::distribute
