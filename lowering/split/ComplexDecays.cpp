#include "lowering/split/ComplexDecays.h"

#include "lowering/analysis/LinearForm.h"
#include "lowering/rec/Rewrites.h"
#include "lowering/split/StateParts.h"
#include "lowering/support/Algebra.h"

#include "mlir/Analysis/TopologicalSortUtils.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {
namespace {

struct Complex {
  Value real, imaginary;
};

Complex times(Algebra &b, Complex x, Complex y) {
  return {b.sub(b.mul(x.real, y.real), b.mul(x.imaginary, y.imaginary)),
          b.add(b.mul(x.imaginary, y.real), b.mul(x.real, y.imaginary))};
}

/// A term ± r f(θ) S of a next state, where f is the cosine or the sine.
struct TurnTerm {
  bool isNegative = false;
  Factors size;
  Value function;

  bool operator==(const TurnTerm &) const = default;
};

/// The next state's only term with this state, if it has that form for the function `Op`.
template <class Op>
std::optional<TurnTerm> findTerm(const Terms &terms, unsigned state) {
  auto found = llvm::filter_to_vector(
      terms, [&](const Term &x) { return x.base != Term::Base::One && x.state == state; });
  if (found.size() != 1 || found[0].isRead ||
      llvm::any_of(found[0].factors, [](auto *x) { return x->kind != Factor::Kind::Value; }))
    return std::nullopt;
  Factors size = found[0].factors;
  auto function = llvm::find_if(size, [](const Factor *x) { return x->value.getDefiningOp<Op>(); });
  if (function == size.end() || (*function)->axes.features().size() > 1)
    return std::nullopt;
  Value value = (*function)->value;
  size.erase(function);
  return TurnTerm{found[0].isNegative, size, value};
}

/// The decay r exp(iθ), and the numbers of the two states that it turns.
struct ComplexDecay {
  SmallVector<Value> size;
  Complex turn;
  unsigned real = 0, imaginary = 0;
};

std::optional<ComplexDecay> findComplexDecay(ScanOp scan, const StateGroup &pair,
                                             AxisAnalysis &axes) {
  AxisSet sides = axes.of(scan.getStates()[pair.front()]).features();
  if (pair.size() != 2 || sides.size() != 2 ||
      axes.of(scan.getStates()[pair.back()]).features() != sides)
    return std::nullopt;
  // Reads are not allowed here, so it does not matter which axis counts as the keys.
  LinearForms forms(scan, axes, sides.list().front());
  // For each of the two states, the term that keeps it, and the one that brings in the other.
  SmallVector<TurnTerm> kept, crossed;
  for (auto [state, partner] : llvm::zip(pair, llvm::reverse(pair))) {
    Terms terms = forms.expand(scan.getNextStates()[state]).value_or(Terms());
    std::optional<TurnTerm> own = findTerm<math::CosOp>(terms, state);
    std::optional<TurnTerm> other = findTerm<math::SinOp>(terms, partner);
    if (!own || !other || own->isNegative || own->size != other->size)
      return std::nullopt;
    kept.push_back(*own);
    crossed.push_back(*other);
  }
  Complex turn{kept[0].function, crossed[0].function};
  if (kept[0] != kept[1] || crossed[1].function != turn.imaginary ||
      crossed[0].isNegative == crossed[1].isNegative ||
      turn.real.getDefiningOp()->getOperand(0) != turn.imaginary.getDefiningOp()->getOperand(0))
    return std::nullopt;
  unsigned real = crossed[0].isNegative ? 0 : 1;
  return ComplexDecay{llvm::map_to_vector(kept[0].size, [](const Factor *x) { return x->value; }),
                      turn, pair[real], pair[1 - real]};
}

/// W, which is the next state where both states are zero. A part that is zero is null.
Complex findWrite(Algebra &b, ScanOp scan, const StateGroup &pair, Complex next) {
  DenseMap<Value, Value> parts;
  for (unsigned state : pair)
    parts[scan.getStates()[state]] = {};
  auto partOf = [&](Value x) { return parts.lookup_or(x, x); };
  for (Operation *op : StateAnalysis(scan, pair).pathToNext()) {
    Value x = partOf(op->getOperand(0)), y = partOf(op->getOperands().back());
    Value part;
    if (isa<arith::AddFOp>(op)) {
      part = b.add(x, y);
    } else if (isa<arith::SubFOp>(op)) {
      part = y ? b.sub(x, y) : x;
    } else if ((x && y) || isa<arith::SelectOp>(op)) {
      IRMapping operands;
      for (Value operand : op->getOperands())
        operands.map(operand, b.orZero(partOf(operand)));
      part = b.clone(*op, operands)->getResult(0);
    }
    parts[op->getResult(0)] = part;
  }
  return {partOf(next.real), partOf(next.imaginary)};
}

/// X ← r X + W / P, for the phase after the token.
Complex advance(Algebra &b, Complex state, Value size, Complex write, Complex phase) {
  Value square = b.add(b.mul(phase.real, phase.real), b.mul(phase.imaginary, phase.imaginary));
  Value cosine = b.div(phase.real, square), sine = b.div(phase.imaginary, square);
  Complex next{b.mul(size, state.real), b.mul(size, state.imaginary)};
  if (write.real)
    next = {b.add(next.real, b.mul(cosine, write.real)),
            b.sub(next.imaginary, b.mul(sine, write.real))};
  if (write.imaginary)
    next = {b.add(next.real, b.mul(sine, write.imaginary)),
            b.add(next.imaginary, b.mul(cosine, write.imaginary))};
  return next;
}

/// Makes the present users of `old` take P ⊙ X instead.
void replaceByProduct(Algebra &b, Complex old, Complex phase, Complex matrix) {
  auto usesOf = [](Value x) { return llvm::to_vector(llvm::make_pointer_range(x.getUses())); };
  SmallVector<OpOperand *> ofReal = usesOf(old.real), ofImaginary = usesOf(old.imaginary);
  Complex product = times(b, phase, matrix);
  for (OpOperand *use : ofReal)
    use->set(product.real);
  for (OpOperand *use : ofImaginary)
    use->set(product.imaginary);
}

/// The scan's other states keep their numbers.
void factorOutPhase(FuncOp func, const StateGroup &pair) {
  auto scan = cast<ScanOp>(findRecurrence(func));
  AxisAnalysis axes(func);
  std::optional<ComplexDecay> decay = findComplexDecay(scan, pair, axes);
  if (!decay)
    return;
  auto matrixOf = [&](ValueRange all) { return Complex{all[decay->real], all[decay->imaginary]}; };
  unsigned first = scan.getInits().size();
  auto phaseOf = [&](ValueRange all) { return Complex{all[first], all[first + 1]}; };

  Algebra b(scan, axes);
  Value one = b.number(1), zero = b.number(0);
  b.setInsertionPoint(&scan.getBody()->back());
  Complex write = findWrite(b, scan, pair, matrixOf(scan.getNextStates()));
  ArrayAttr phaseAxes = b.getStrArrayAttr(llvm::map_to_vector(
      axes.of(decay->turn.real).features().list(), [&](Axis x) { return axes.name(x); }));
  scan = appendState(appendState(scan, one, phaseAxes), zero, phaseAxes);

  b.setInsertionPointAfter(scan);
  replaceByProduct(b, matrixOf(scan.getResults()), phaseOf(scan.getResults()),
                   matrixOf(scan.getResults()));
  b.setInsertionPointToStart(scan.getBody());
  Complex state = matrixOf(scan.getStates());
  replaceByProduct(b, state, phaseOf(scan.getStates()), state);

  Operation *yield = &scan.getBody()->back();
  b.setInsertionPoint(yield);
  Complex phase = times(b, phaseOf(scan.getStates()), decay->turn);
  Complex next = advance(b, state, b.product(decay->size), write, phase);
  replaceByProduct(b, matrixOf(scan.getNextStates()), phase, next);
  yield->setOperand(decay->real, next.real);
  yield->setOperand(decay->imaginary, next.imaginary);
  yield->setOperands(first, 2, {phase.real, phase.imaginary});
  // The reads of the next state now stand before it.
  sortTopologically(scan.getBody());
  // This cannot fail, since no output with the axis T has changed.
  std::ignore = normalize(func);
}

} // namespace

void factorOutPhases(FuncOp func) {
  for (const StateGroup &group : groupStates(cast<ScanOp>(findRecurrence(func))))
    factorOutPhase(func, group);
}

} // namespace recurc
