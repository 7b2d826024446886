// Products of f32 without tensor cores, as loops of multiply-adds. In a fragment, four neighbouring
// lanes share two rows of each block, and each has every fourth pair of columns.
#include "lowering/target/thread/Thread.h"

using namespace mlir;

namespace recurc::distribute {
namespace {

/// Which of its own columns the lane that has this column calls it.
Value ownIndex(Code &b, Value column) {
  return b.add(b.mul(b.div(column, 8), 2), b.rem(column, 2));
}
Value ownerOf(Code &b, Value column) { return b.rem(b.div(column, 2), kQuad); }

Value isEitherZero(Code &b, Value x, Value y) {
  // A driver may assume that no comparison meets a NaN, so this looks at the bits beside the sign.
  auto isZero = [&](Value number) {
    return b.equal(b.shiftLeft(b.bitcast(number, b.getI32Type()), 1), 0);
  };
  return b.bitOr(isZero(x), isZero(y));
}

} // namespace

Value Thread::multiplyAdd(Value x, Value y, Value addend) {
  Value sum = b.make<math::FmaOp>(x, y, addend);
  return isCareful() ? b.select(isEitherZero(b, x, y), addend, sum) : sum;
}

/// Reading a tile's buffer again costs less than moving the tile between lanes, or into a matrix.
std::optional<Thread::Stored> Thread::findStored(tile::MmaOp op, Value operand) {
  if (isa<BufferType>(operand.getType()))
    return Stored{operand, b.i32(0), op.getOverRows()};
  auto load = operand.getDefiningOp<tile::LoadOp>();
  if (!load || load->getBlock() != op->getBlock())
    return std::nullopt;
  BufferType type = load.getBuffer().getType();
  if (!type.isSwizzled() || type.getElementType() != op.operandType())
    return std::nullopt;
  for (Operation *between = load; between != op; between = between->getNextNode())
    if (!isMemoryEffectFree(between) && !hasSingleEffect<MemoryEffects::Read>(between))
      return std::nullopt;
  return Stored{load.getBuffer(), load.getColumn(),
                tile::layoutOf(operand).columnAxis() == type.getRowAxis()};
}

Registers Thread::ownColumns(const Stored &operand, Value row, int columns) {
  Value buffer = operand.buffer;
  Value first = addressIn(buffer, row, b.add(operand.column, b.mul(b.rem(thread, kQuad), 2)));
  Registers values;
  for (int pair = 0; pair < columns / 2; ++pair)
    values.append(loadRun(displaced(buffer, first, 0, 8 * pair), 2,
                          cast<BufferType>(buffer.getType()).getElementType()));
  return values;
}

void Thread::addAcrossQuad(MutableArrayRef<Value> sums) {
  for (int lanes = 1; lanes < kQuad; lanes *= 2)
    for (auto [sum, other] : llvm::zip(sums, shuffleXor(sums, lanes)))
      sum = b.addf(sum, other);
}

/// Each turn adds one column of the left operand times one row of the buffer.
Registers Thread::multiplyByRows(tile::MmaOp op, const Stored &stored, const Registers &addend) {
  Grid left(op.getLeft()), result(op.getResult());
  Registers operand = registers[op.getLeft()];
  return b.loop(b.i32(0), kQuad * left.columns, 1, addend, [&](Value k, ValueRange current) {
    Registers offered, sums(current), right = ownColumns(stored, k, result.columns);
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
            multiplyAdd(weights[row], right[column], sums[result.at(row, column)]);
    return sums;
  });
}

/// Each turn finds one column of the result, from one row of the buffer.
Registers Thread::multiplyByColumns(tile::MmaOp op, const Stored &stored, const Registers &addend) {
  Grid left(op.getLeft()), result(op.getResult());
  Registers operand = registers[op.getLeft()];
  return b.loop(b.i32(0), kQuad * result.columns, 1, addend, [&](Value n, ValueRange current) {
    Registers totals, sums(current), right = ownColumns(stored, n, left.columns);
    for (int row = 0; row < left.rows; ++row) {
      Value &total = totals.emplace_back(b.f32(0));
      for (int column = 0; column < left.columns; ++column)
        total = multiplyAdd(operand[left.at(row, column)], right[column], total);
    }
    addAcrossQuad(totals);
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

/// Each turn adds one outer product. No operand takes registers, and the loop's code is short.
Registers Thread::multiplyBuffers(tile::MmaOp op, const Stored &left, const Stored &right) {
  LayoutAttr layout = tile::layoutOf(op.getType()), ofLeft = tile::layoutOf(op.getLeft());
  auto addOuterProduct = [&](Value k, ValueRange current) {
    // The operand's entry for each of the result's registers. Repeated loads are merged later.
    auto entriesOf = [&](const Stored &operand, StringAttr axis) {
      Value own = threadCoordinate(layout, axis);
      Value first = operand.isOverRows ? addressIn(operand.buffer, k, b.add(operand.column, own))
                                       : addressIn(operand.buffer, own, b.add(operand.column, k));
      return llvm::map_to_vector(llvm::seq(layout.registerCount()), [&](int i) {
        int distance = layout.coordinate(i, axis);
        Value pointer = operand.isOverRows ? displaced(operand.buffer, first, 0, distance)
                                           : displaced(operand.buffer, first, distance, 0);
        return loadRun(pointer, 1, b.getF32Type()).front();
      });
    };
    Registers lefts = entriesOf(left, layout.rowAxis());
    Registers rights = entriesOf(right, layout.columnAxis()), sums;
    for (auto [x, y, sum] : llvm::zip(lefts, rights, current))
      sums.push_back(multiplyAdd(x, y, sum));
    return sums;
  };
  // A thread reads whole rows of the left operand, where the tile's load would have read only the
  // thread's own entries, and so may have needed no sync.
  syncWarp();
  Registers sums =
      b.loop(b.i32(0), ofLeft.extent(ofLeft.columnAxis()), 1, addendOf(op), addOuterProduct);
  syncWarp();
  return sums;
}

Registers Thread::addendOf(tile::MmaOp op) {
  return op.getAddend() ? registers[op.getAddend()]
                        : Registers(tile::layoutOf(op.getType()).registerCount(), b.f32(0));
}

Registers Thread::multiplyInLoops(tile::MmaOp op) {
  std::optional<Stored> right = findStored(op, op.getRight());
  if (!right || !op.operandType().isF32()) {
    if (!std::exchange(isBroken, true))
      op.emitOpError("without tensor cores takes f32, and a right operand in a buffer");
    return addendOf(op);
  }
  if (std::optional<Stored> left = findStored(op, op.getLeft()))
    return multiplyBuffers(op, *left, *right);
  return right->isOverRows ? multiplyByRows(op, *right, addendOf(op))
                           : multiplyByColumns(op, *right, addendOf(op));
}

} // namespace recurc::distribute
