#include "lowering/backward/Turns.h"

#include "lowering/rec/Positions.h"

#include <set>

using namespace mlir;
using namespace recurc::rec;

namespace recurc {
namespace {

/// Products of sums multiply out, so an unusual step could otherwise take exponential time.
constexpr size_t kMostTerms = 16;

/// One entry of a value, or a function of that.
struct Atom {
  enum class Kind { Plain, Reciprocal, Cosine, Sine };
  Kind kind = Kind::Plain;
  const void *value = nullptr;
  int entry = 0;

  auto operator<=>(const Atom &) const = default;
};

/// A sum of products, each of which is a sorted list of atoms, with its coefficient.
using Sum = std::map<std::vector<Atom>, int>;

void addTerm(Sum &sum, std::vector<Atom> atoms, int coefficient) {
  std::ranges::sort(atoms);
  if ((sum[atoms] += coefficient) == 0)
    sum.erase(atoms);
}

Sum plus(Sum x, const Sum &y, int sign) {
  for (const auto &[atoms, coefficient] : y)
    addTerm(x, atoms, sign * coefficient);
  return x;
}

Sum times(const Sum &x, const Sum &y) {
  Sum product;
  for (const auto &[left, ofLeft] : x)
    for (const auto &[right, ofRight] : y) {
      std::vector<Atom> atoms = left;
      llvm::append_range(atoms, right);
      addTerm(product, atoms, ofLeft * ofRight);
    }
  return product;
}

/// The derivative by the phase, all of whose entries grow alike. Adds those that it meets to
/// `angles`.
Sum differentiate(const Sum &sum, std::set<int> &angles) {
  Sum derivative;
  for (const auto &[atoms, coefficient] : sum) {
    for (auto [place, atom] : llvm::enumerate(atoms)) {
      if (atom.kind < Atom::Kind::Cosine)
        continue;
      bool isCosine = atom.kind == Atom::Kind::Cosine;
      std::vector<Atom> changed = atoms;
      changed[place].kind = isCosine ? Atom::Kind::Sine : Atom::Kind::Cosine;
      addTerm(derivative, changed, isCosine ? -coefficient : coefficient);
      angles.insert(atom.entry);
    }
  }
  return derivative;
}

class Expander {
public:
  Expander(function_ref<Change(Value)> changeOf, AxisAnalysis &axes)
      : changeOf(changeOf), axes(axes) {}

  /// One entry of a vector or a scalar. Empty if it depends on the phase other than through sines
  /// and cosines.
  std::optional<Sum> expand(Value value, int entry) {
    if (axes.of(value).features().empty())
      entry = 0;
    if (auto found = known.find({value, entry}); found != known.end())
      return found->second;
    std::optional<Sum> sum = expandOp(value, entry);
    if (sum && sum->size() > kMostTerms)
      sum.reset();
    if (!sum && changeOf(value) == Change::None)
      sum = single(Atom::Kind::Plain, value, entry);
    return known[{value, entry}] = sum;
  }

  /// The values whose sines or cosines `expand` has met.
  llvm::SetVector<Value> metAngles;

private:
  Sum single(Atom::Kind kind, Value value, int entry) {
    bool isScalar = axes.of(value).features().empty();
    return {{{Atom{kind, value.getAsOpaquePointer(), isScalar ? 0 : entry}}, 1}};
  }

  /// The entry of a value that is known when compiling, as the positions of a gather are.
  std::optional<int> constantAt(Value value, int entry) {
    SmallVector<Axis> along = axes.of(value).features().list();
    if (!tables.contains(value))
      tables[value] = along.size() == 1 ? tabulate(value, along, axes) : std::nullopt;
    const std::optional<std::vector<float>> &table = tables[value];
    return table ? std::optional(static_cast<int>((*table)[entry])) : std::nullopt;
  }

  std::optional<Sum> expandOp(Value value, int entry) {
    Operation *op = value.getDefiningOp();
    if (Algebra::isZero(value))
      return Sum();
    if (op == nullptr || axes.isMatrix(value))
      return std::nullopt;
    if (isa<math::CosOp, math::SinOp>(op) && changeOf(op->getOperand(0)) == Change::WithPhase) {
      metAngles.insert(op->getOperand(0));
      return single(isa<math::CosOp>(op) ? Atom::Kind::Cosine : Atom::Kind::Sine, op->getOperand(0),
                    entry);
    }
    if (auto gather = dyn_cast<GatherOp>(op)) {
      std::optional<int> position = constantAt(gather.getPosition(), entry);
      if (!position)
        return std::nullopt;
      bool exists = *position >= 0 && *position < axes.size(axes.axis(gather.getAlong()));
      return exists ? expand(gather.getInput(), *position) : Sum();
    }
    if (auto select = dyn_cast<arith::SelectOp>(op)) {
      std::optional<int> holds = constantAt(select.getCondition(), entry);
      return holds ? expand(select->getOperand(*holds != 0 ? 1 : 2), entry) : std::nullopt;
    }
    return expandArithmetic(op, entry);
  }

  std::optional<Sum> expandArithmetic(Operation *op, int entry) {
    if (!isa<arith::AddFOp, arith::SubFOp, arith::NegFOp, arith::MulFOp, arith::DivFOp>(op))
      return std::nullopt;
    Value last = op->getOperands().back();
    std::optional<Sum> x = expand(op->getOperand(0), entry), y = expand(last, entry);
    if (!x || !y || (isa<arith::DivFOp>(op) && changeOf(last) != Change::None))
      return std::nullopt;
    if (isa<arith::NegFOp>(op))
      return plus({}, *x, -1);
    if (isa<arith::DivFOp>(op))
      return times(*x, single(Atom::Kind::Reciprocal, last, entry));
    if (isa<arith::MulFOp>(op))
      return times(*x, *y);
    return plus(*x, *y, isa<arith::SubFOp>(op) ? -1 : 1);
  }

  function_ref<Change(Value)> changeOf;
  AxisAnalysis &axes;
  DenseMap<std::pair<Value, int>, std::optional<Sum>> known;
  DenseMap<Value, std::optional<std::vector<float>>> tables;
};

} // namespace

std::optional<Turn> findTurn(Value vector, Axis angles, function_ref<Change(Value)> changeOf,
                             AxisAnalysis &axes) {
  struct Entry {
    int position = 0;
    Sum value, derivative;
  };
  Expander expander(changeOf, axes);
  // For each entry of the phase, the vector's entries that change with it.
  SmallVector<SmallVector<Entry, 2>> turned(axes.size(angles));
  auto size = static_cast<int>(axes.size(axes.of(vector).features().list().front()));
  for (int position : llvm::seq(size)) {
    std::optional<Sum> sum = expander.expand(vector, position);
    std::set<int> met;
    Sum derivative = differentiate(sum.value_or(Sum()), met);
    if (!sum || met.size() > 1)
      return std::nullopt;
    if (!met.empty())
      turned[*met.begin()].push_back({position, *sum, derivative});
  }

  if (expander.metAngles.size() != 1)
    return std::nullopt;
  TurnedPairs pairs;
  auto turnsInto = [](const Entry &x, const Entry &y) {
    return x.derivative == plus({}, y.value, -1) && y.derivative == x.value;
  };
  for (SmallVector<Entry, 2> &entries : turned) {
    if (entries.size() == 2 && turnsInto(entries[1], entries[0]))
      std::swap(entries[0], entries[1]);
    if (!entries.empty() && (entries.size() != 2 || !turnsInto(entries[0], entries[1])))
      return std::nullopt;
    pairs.first.push_back(entries.empty() ? kNoPosition : entries[0].position);
    pairs.second.push_back(entries.empty() ? kNoPosition : entries[1].position);
  }
  return Turn{pairs, expander.metAngles.front()};
}

} // namespace recurc
