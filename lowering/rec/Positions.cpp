#include "lowering/rec/Positions.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {
namespace {

using Table = std::vector<float>;

/// Each value of a mask is kept as a table, so this bounds the compiler's memory.
constexpr int64_t kMostEntries = int64_t{1} << 21;
/// An entry that more results than this have taken is summed over a mask, instead of gathering
/// each.
constexpr size_t kMostTakers = 16;

/// The op on one entry of each operand, or empty if it is not one that masks are made of.
std::optional<float> compute(Operation *op, ArrayRef<float> x) {
  auto truth = [](bool holds) { return holds ? 1.0F : 0.0F; };
  return TypeSwitch<Operation *, std::optional<float>>(op)
      .Case([&](arith::AddFOp) { return x[0] + x[1]; })
      .Case([&](arith::SubFOp) { return x[0] - x[1]; })
      .Case<arith::MulFOp, arith::AndIOp>([&](auto) { return x[0] * x[1]; })
      .Case([&](arith::DivFOp) { return x[0] / x[1]; })
      .Case([&](arith::NegFOp) { return -x[0]; })
      .Case([&](math::FloorOp) { return std::floor(x[0]); })
      .Case([&](arith::OrIOp) { return std::max(x[0], x[1]); })
      .Case([&](arith::XOrIOp) { return truth(x[0] != x[1]); })
      .Case([&](arith::UIToFPOp) { return x[0]; })
      .Case([&](arith::SelectOp) { return x[0] != 0 ? x[1] : x[2]; })
      .Case([&](arith::CmpFOp compare) {
        return truth(
            arith::applyCmpPredicate(compare.getPredicate(), APFloat(x[0]), APFloat(x[1])));
      })
      .Default(std::nullopt);
}

class Tabulator {
public:
  Tabulator(ArrayRef<Axis> along, AxisAnalysis &axes) : axes(axes) {
    for (Axis axis : llvm::reverse(along)) {
      strides[axis] = entries;
      entries = std::min(entries * axes.size(axis), kMostEntries + 1);
    }
  }

  /// Null if the value is not known.
  const Table *find(Value value) {
    Operation *op = value.getDefiningOp();
    if (op == nullptr || entries > kMostEntries || axes.of(value).features() != axes.of(value))
      return nullptr;
    if (!tables.contains(op))
      tables[op] = make(op);
    return tables[op].empty() ? nullptr : &tables[op];
  }

private:
  Table make(Operation *op) {
    if (auto constant = dyn_cast<ConstantOp>(op))
      return Table(entries, static_cast<float>(constant.getValueAttr().getValueAsDouble()));
    SmallVector<const Table *> operands;
    for (Value operand : op->getOperands())
      if (operands.emplace_back(find(operand)) == nullptr)
        return {};
    auto index = dyn_cast<IndexOp>(op);
    Axis axis = index ? axes.axis(index.getAlong()) : kBatch;
    if (index && !strides.contains(axis))
      return {};
    Table table(entries);
    SmallVector<float> given(operands.size());
    for (int64_t i = 0; i < entries; ++i) {
      for (auto [number, operand] : llvm::zip(given, operands))
        number = (*operand)[i];
      std::optional<float> result =
          index ? static_cast<float>(i / strides[axis] % axes.size(axis)) : compute(op, given);
      if (!result)
        return {};
      table[i] = *result;
    }
    return table;
  }

  AxisAnalysis &axes;
  int64_t entries = 1;
  std::map<Axis, int64_t> strides;
  std::map<Operation *, Table> tables;
};

/// A stretch of positions in which the entry at distance i from its start is
///
///     first + inner · (i mod period) + outer · ⌊i / period⌋.
///
/// A slice is one such piece, and so is a reshape or a repeat. A join has one for each of its
/// parts.
struct Piece {
  int length = 0, first = 0, period = 1, inner = 0, outer = 0;
};

/// The longest piece at the start of these positions.
Piece fitPiece(ArrayRef<int> positions) {
  auto count = static_cast<int>(positions.size());
  Piece best{.length = 1, .first = positions[0]};
  for (int period = 1; period < count && best.length < count; ++period) {
    Piece piece{0, positions[0], period, positions[1] - positions[0],
                positions[period] - positions[0]};
    auto at = [&](int i) {
      return piece.first + piece.inner * (i % period) + piece.outer * (i / period);
    };
    while (piece.length < count && positions[piece.length] == at(piece.length))
      ++piece.length;
    // A period that does not repeat would only add the first entry of the next piece.
    if (piece.length > best.length && (period == 1 || piece.length > period + 1))
      best = piece;
  }
  return best;
}

Value buildPiece(Algebra &b, const Piece &piece, Value distance) {
  auto times = [&](Value x, int factor) { return b.mul(x, b.number(factor)); };
  if (piece.period == 1)
    return b.add(b.number(piece.first), times(distance, piece.outer));
  // The half keeps a quotient that is rounded on the right side of a whole number.
  Value quotient = b.div(b.add(distance, b.number(0.5)), b.number(piece.period));
  Value rounds = b.make<math::FloorOp>(quotient);
  Value position = b.add(b.number(piece.first), times(distance, piece.inner));
  return b.add(position, times(rounds, piece.outer - piece.inner * piece.period));
}

/// Whether each entry of the result takes each entry of the input.
Value maskOf(GatherOp gather, Algebra &b) {
  Value index = b.make<IndexOp>(gather.getAlong());
  return b.compare(arith::CmpFPredicate::OEQ, index, gather.getPosition());
}

} // namespace

std::optional<std::vector<float>> tabulate(Value value, ArrayRef<Axis> along, AxisAnalysis &axes) {
  Tabulator tabulator(along, axes);
  const Table *table = tabulator.find(value);
  return table != nullptr ? std::optional(*table) : std::nullopt;
}

Value buildPositions(Algebra &b, ArrayRef<int> positions, Axis along) {
  Value index = b.make<IndexOp>(b.axes.name(along)), result;
  for (size_t start = 0; start < positions.size();) {
    Piece piece = fitPiece(positions.drop_front(start));
    Value first = b.number(static_cast<double>(start));
    Value own = buildPiece(b, piece, b.sub(index, first));
    result = start == 0 ? own
                        : b.make<arith::SelectOp>(
                              b.compare(arith::CmpFPredicate::OGE, index, first), own, result);
    start += piece.length;
  }
  return result;
}

Value expandGather(GatherOp gather, Algebra &b) {
  Value mask = maskOf(gather, b);
  Value taken = b.make<arith::SelectOp>(mask, gather.getInput(), b.number(0));
  return b.contract(taken, {}, b.axes.axis(gather.getAlong()));
}

Value transposeGather(GatherOp gather, Value adjoint, Algebra &b) {
  Axis from = b.axes.axis(gather.getAlong()), to = b.axes.of(gather.getPosition()).list().front();
  std::optional<Table> positions = tabulate(gather.getPosition(), to, b.axes);
  // takers[n][i] is the n-th entry of the result that has taken entry i of the input.
  SmallVector<SmallVector<int>> takers;
  SmallVector<size_t> counts(b.axes.size(from));
  for (auto [taker, position] : llvm::enumerate(positions.value_or(Table()))) {
    if (position < 0 || position >= static_cast<float>(counts.size()))
      continue;
    auto source = static_cast<size_t>(position);
    if (counts[source] == takers.size())
      takers.emplace_back(counts.size(), kNoPosition);
    takers[counts[source]++][source] = static_cast<int>(taker);
  }
  if (!positions || takers.size() > kMostTakers || !b.axes.of(adjoint).has(to)) {
    Value mask = maskOf(gather, b);
    return b.contract(b.make<arith::SelectOp>(mask, adjoint, b.number(0)), {}, to);
  }
  Value sum;
  for (ArrayRef<int> list : takers)
    sum = b.add(sum, b.make<GatherOp>(adjoint, b.axes.name(to), buildPositions(b, list, from)));
  return sum;
}

} // namespace recurc
