#include "lowering/emit/diagonal/StateMap.h"

#include "dialect/tile/TileOps.h"

using namespace mlir;

namespace recurc::emit {

double StateMaps::zero() const {
  if (group.semiring == Semiring::Sum)
    return 0;
  return group.semiring == Semiring::Max ? -INFINITY : INFINITY;
}

Value StateMaps::filled(double number, Type type) {
  return b.make<tile::SplatOp>(type, b.f32(number));
}

Value StateMaps::plus(Value x, Value y) {
  if (!x || !y)
    return x ? x : y;
  if (group.semiring == Semiring::Sum)
    return b.addf(x, y);
  return group.semiring == Semiring::Max ? b.make<arith::MaximumFOp>(x, y)
                                         : b.make<arith::MinimumFOp>(x, y);
}

//===--- One token ---===//

StateMaps::Row StateMaps::scaled(Row row, function_ref<Value(Value)> change) {
  for (Value &weight : row.weights)
    if (weight)
      weight = change(weight);
  if (row.offset)
    row.offset = change(row.offset);
  return row;
}

StateMaps::Row StateMaps::plus(const Row &x, const Row &y) {
  Row sum{.offset = plus(x.offset, y.offset)};
  for (size_t j = 0; j < count; ++j) {
    sum.weights.push_back(plus(x.weights[j], y.weights[j]));
    if (!x.weights[j] || !y.weights[j])
      sum.kept.push_back(x.weights[j] ? x.kept[j] : y.kept[j]);
    else if (x.kept[j] && y.kept[j])
      sum.kept.push_back(b.make<arith::MaximumFOp>(x.kept[j], y.kept[j]));
    else
      sum.kept.emplace_back();
  }
  return sum;
}

StateMaps::Row StateMaps::selected(Value condition, const Row &x, const Row &y) {
  Type type = tile::layoutOf(condition).tileOf(b.getF32Type());
  auto choose = [&](Value left, Value right) -> Value {
    if (!left && !right)
      return {};
    Value first = left ? left : filled(zero(), type);
    return b.select(condition, first, right ? right : filled(zero(), type));
  };
  auto flagOf = [&](const Row &row, size_t j) {
    return row.kept[j] ? row.kept[j] : filled(row.weights[j] ? 1 : 0, type);
  };
  Row result{.offset = choose(x.offset, y.offset)};
  for (size_t j = 0; j < count; ++j) {
    result.weights.push_back(choose(x.weights[j], y.weights[j]));
    Value first = flagOf(x, j);
    bool isAlwaysKept = x.weights[j] && y.weights[j] && !x.kept[j] && !y.kept[j];
    result.kept.push_back(isAlwaysKept ? Value() : b.select(condition, first, flagOf(y, j)));
  }
  return result;
}

/// An operand that does not vary with the states is a row with only an offset: its tile.
StateMaps::Row StateMaps::rowOf(Operation *op, ArrayRef<Row> operands, ArrayRef<bool> varies) {
  auto negate = [&](Value x) { return b.make<arith::NegFOp>(x); };
  if (isa<arith::SelectOp>(op))
    return selected(operands[0].offset, operands[1], operands[2]);
  if (isa<rec::DetachOp>(op))
    return operands[0];
  if (isa<arith::NegFOp>(op))
    return scaled(operands[0], negate);
  bool isSum = group.semiring == Semiring::Sum;
  if (isa<arith::MaximumFOp, arith::MinimumFOp>(op) || (isSum && isa<arith::AddFOp>(op)))
    return plus(operands[0], operands[1]);
  if (isSum && isa<arith::SubFOp>(op))
    return plus(operands[0], scaled(operands[1], negate));
  // What is left is ⊗ or its inverse, by an operand that does not vary.
  Value other = operands[varies[0] ? 1 : 0].offset;
  return scaled(operands[varies[0] ? 0 : 1],
                [&](Value x) { return b.remake(op, {x, other}, x.getType()); });
}

StateMap StateMaps::ofTokens(rec::ScanOp scan, function_ref<Value(Value)> tileOf, Type type) {
  StateAnalysis analysis(scan, group.states);
  const Row empty{Code::Values(count), Code::Values(count), {}};
  DenseMap<Value, Row> rows;
  for (auto [j, index] : llvm::enumerate(group.states)) {
    Row &row = rows[scan.getStates()[index]] = empty;
    row.weights[j] = filled(one(), type);
  }
  auto find = [&](Value value) {
    if (analysis.reaches(value))
      return rows.at(value);
    Row row = empty;
    row.offset = tileOf(value);
    return row;
  };
  for (Operation *op : analysis.pathToNext()) {
    auto varies =
        llvm::map_to_vector(op->getOperands(), [&](Value x) { return analysis.reaches(x); });
    Row row = rowOf(op, llvm::map_to_vector(op->getOperands(), find), varies);
    rows[op->getResult(0)] = row;
  }

  StateMap map(identity().size());
  for (auto [i, index] : llvm::enumerate(group.states)) {
    Row row = find(scan.getNextStates()[index]);
    map[i] = row.offset ? row.offset : filled(zero(), type);
    for (size_t j = 0; j < count; ++j) {
      map[weightAt(i, j)] = row.weights[j] ? row.weights[j] : filled(zero(), type);
      if (group.mayDrop)
        map[flagAt(i, j)] = row.kept[j] ? row.kept[j] : filled(row.weights[j] ? 1 : 0, type);
    }
  }
  return map;
}

//===--- Several tokens ---===//

SmallVector<double> StateMaps::identity() const {
  SmallVector<double> numbers(count + count * count, zero());
  if (group.mayDrop)
    numbers.append(count * count, 0);
  for (size_t i = 0; i < count; ++i) {
    numbers[weightAt(i, i)] = one();
    if (group.mayDrop)
      numbers[flagAt(i, i)] = 1;
  }
  return numbers;
}

Value StateMaps::weigh(const StateMap &map, size_t i, size_t j, Value x) {
  Value weight = map[weightAt(i, j)];
  Value product = group.semiring == Semiring::Sum ? b.mulf(weight, x) : b.addf(weight, x);
  if (!group.mayDrop)
    return product;
  Value isKept =
      b.make<arith::CmpFOp>(arith::CmpFPredicate::ONE, map[flagAt(i, j)], filled(0, x.getType()));
  return b.select(isKept, product, filled(zero(), x.getType()));
}

Code::Values StateMaps::apply(const StateMap &map, ValueRange states) {
  Code::Values next;
  for (size_t i = 0; i < count; ++i) {
    Value sum = map[i];
    for (size_t j = 0; j < count; ++j)
      sum = plus(weigh(map, i, j, states[j]), sum);
    next.push_back(sum);
  }
  return next;
}

StateMap StateMaps::compose(const StateMap &later, const StateMap &earlier) {
  StateMap map = apply(later, ValueRange(earlier).take_front(count));
  map.resize(later.size());
  for (size_t i = 0; i < count; ++i) {
    for (size_t j = 0; j < count; ++j) {
      for (size_t k = 0; k < count; ++k) {
        Value &weight = map[weightAt(i, j)];
        weight = plus(weigh(later, i, k, earlier[weightAt(k, j)]), weight);
        if (!group.mayDrop)
          continue;
        Value both = b.mulf(later[flagAt(i, k)], earlier[flagAt(k, j)]);
        Value &flag = map[flagAt(i, j)];
        flag = flag ? b.make<arith::MaximumFOp>(flag, both) : both;
      }
    }
  }
  return map;
}

} // namespace recurc::emit
