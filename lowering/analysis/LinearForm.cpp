#include "lowering/analysis/LinearForm.h"

#include "lowering/support/Algebra.h"

#include "llvm/ADT/StableHashing.h"

using namespace mlir;

namespace recurc {
namespace {

/// Products of sums multiply out, so an unusual step could otherwise take exponential time.
constexpr size_t kMaxTerms = 64, kMaxFactors = 64;

Terms negated(Terms terms) {
  for (Term &term : terms)
    term.isNegative = !term.isNegative;
  return terms;
}

bool hasState(const Terms &terms) {
  return llvm::any_of(terms, [](const Term &term) { return term.base != Term::Base::One; });
}

} // namespace

Factors merge(const Factors &x, const Factors &y) {
  Factors both;
  std::ranges::merge(x, y, std::back_inserter(both), {}, &Factor::hash, &Factor::hash);
  return both;
}

std::pair<Factors, Factors> splitBy(const Factors &factors, rec::Axis axis) {
  std::pair<Factors, Factors> parts;
  for (const Factor *factor : factors)
    (factor->axes.has(axis) ? parts.first : parts.second).push_back(factor);
  return parts;
}

LinearForms::LinearForms(rec::ScanOp scan, rec::AxisAnalysis &axes, rec::Axis key)
    : scan(scan), axes(axes), key(key), state(scan, allStates(scan)) {
  stopAtNextStates({});
}

void LinearForms::stopAtNextStates(ArrayRef<unsigned> which) {
  expanded.clear();
  for (unsigned index : allStates(scan))
    expanded[scan.getStates()[index]] = {
        Term{.base = Term::Base::Previous, .state = index, .origin = scan}};
  for (unsigned index : which)
    if (Value next = scan.getNextStates()[index]; dependsOnState(next) && !isa<BlockArgument>(next))
      expanded[next] = {Term{.base = Term::Base::Next, .state = index, .origin = scan}};
}

std::nullopt_t LinearForms::block(Operation *op, const Twine &reason) {
  obstacle = Obstacle{op->getLoc(), reason.str()};
  return std::nullopt;
}

uint64_t LinearForms::hashOf(Value value) {
  if (auto found = hashes.find(value); found != hashes.end())
    return found->second;
  Operation *op = value.getDefiningOp();
  SmallVector<llvm::stable_hash> parts;
  for (Value operand : op->getOperands())
    parts.push_back(hashOf(operand));
  if (op->hasTrait<OpTrait::IsCommutative>() || isa<rec::ContractOp>(op))
    llvm::sort(parts);
  std::string text;
  llvm::raw_string_ostream(text) << op->getName() << op->getAttrDictionary();
  parts.push_back(llvm::xxh3_64bits(text));
  return hashes[value] = llvm::stable_hash_combine(parts);
}

Term LinearForms::leaf(Factor factor) {
  SmallVector<llvm::stable_hash> parts{static_cast<uint64_t>(factor.kind)};
  if (factor.value) {
    parts.push_back(hashOf(factor.value));
    factor.axes = axes.of(factor.value);
  }
  for (const Factor *summed : factor.summed) {
    parts.push_back(summed->hash);
    factor.axes = factor.axes | (summed->axes - rec::AxisSet{key});
  }
  factor.hash = llvm::stable_hash_combine(parts);
  auto found = std::ranges::find(factors, factor.hash, &Factor::hash);
  return {.factors = {found != factors.end() ? &*found : &factors.emplace_back(std::move(factor))}};
}

std::optional<Terms> LinearForms::multiply(Operation *op, const Terms &x, const Terms &y) {
  if (x.size() * y.size() > kMaxTerms)
    return block(op, "the step multiplies out into too many terms");
  // Multiplying (a − b)² out into a² − 2ab + b² would cancel catastrophically where a and b are
  // close, although the step as it is written does not.
  if (x.size() > 1 && y.size() > 1 && !hasState(x) && !hasState(y))
    return block(op, "this multiplies two sums, which would lose precision if multiplied out");
  if (!state.isAffine(op))
    return block(op, whyNotAffine(op));
  Terms product;
  for (const Term &left : x) {
    for (const Term &right : y) {
      Term &term = product.emplace_back(left.base != Term::Base::One ? left : right);
      term.isNegative = left.isNegative != right.isNegative;
      term.factors = merge(left.factors, right.factors);
      if (term.factors.size() > kMaxFactors)
        return block(op, "the step multiplies out into a product of too many factors");
      if (!term.isRead)
        term.origin = op;
    }
  }
  return product;
}

std::optional<Terms> LinearForms::sumOverKeys(Operation *op, Terms terms) {
  for (Term &term : terms) {
    auto [summed, others] = splitBy(term.factors, key);
    if (llvm::any_of(summed, [](const Factor *x) { return x->axes.features().size() > 1; }))
      return block(op, "this reads the state through a factor that has more than one feature axis");
    // Without a state that still has the key axis, the sum is only a dot product of the factors.
    if (term.base == Term::Base::One || term.isRead) {
      term.factors = merge(others, {dot(summed)});
      continue;
    }
    term = {.isNegative = term.isNegative,
            .factors = others,
            .base = term.base,
            .state = term.state,
            .isRead = true,
            .reader = summed,
            .origin = op};
  }
  return terms;
}

/// c ? x : y is [c] x + [not c] y. A term that both sides have needs no mask, so a write that is
/// skipped leaves the decay alone.
std::optional<Terms> LinearForms::expandSelect(arith::SelectOp select) {
  std::array<Terms, 2> sides;
  for (auto [terms, value] : llvm::zip(sides, select->getOperands().drop_front())) {
    std::optional<Terms> found = Algebra::isZero(value) ? Terms() : expand(value);
    if (!found)
      return std::nullopt;
    terms = *found;
  }
  Terms result;
  auto addMasked = [&](Term term, Factor::Kind kind) {
    term.factors =
        merge(term.factors, leaf({.kind = kind, .value = select.getCondition()}).factors);
    term.origin = term.isRead ? term.origin : select;
    result.push_back(term);
  };
  for (const Term &term : sides[0]) {
    if (auto twin = llvm::find(sides[1], term); twin != sides[1].end()) {
      result.push_back(term);
      sides[1].erase(twin);
    } else {
      addMasked(term, Factor::Kind::Holds);
    }
  }
  for (const Term &term : sides[1])
    addMasked(term, Factor::Kind::Fails);
  if (result.size() > kMaxTerms)
    return block(select, "the step multiplies out into too many terms");
  return result;
}

std::optional<Terms> LinearForms::expandOp(Operation *op) {
  Value result = op->getResult(0);
  // A sum that does not depend on the state stays one factor, unless it adds matrices: k₁v₁ᵀ +
  // k₂v₂ᵀ is two writes, and must become two terms. A difference of vectors, a[K] − b[V], stays
  // whole although its result is a matrix. As two writes, each would add a large number to the
  // state where the step adds only their small difference.
  auto isMatrix = [&](Value x) { return axes.isMatrix(x); };
  bool isExpandedSum = isa<arith::AddFOp, arith::SubFOp>(op) &&
                       (dependsOnState(result) || llvm::any_of(op->getOperands(), isMatrix));
  if (auto select = dyn_cast<arith::SelectOp>(op);
      select && state.isAffine(op) && (dependsOnState(result) || isMatrix(result)))
    return expandSelect(select);
  auto contraction = dyn_cast<rec::ContractOp>(op);
  bool isRead = contraction && dependsOnState(result);
  if (isRead && axes.axis(contraction.getAxis()) != key)
    return block(op, "the state is summed along both of its axes");
  if (isa<arith::DivFOp>(op) && !state.isAffine(op))
    return block(op, whyNotAffine(op));
  if (!isRead && !isExpandedSum && !isa<arith::MulFOp, arith::NegFOp, arith::DivFOp>(op)) {
    if (dependsOnState(result))
      return block(op, whyNotAffine(op));
    auto constant = dyn_cast<rec::ConstantOp>(op);
    Term term =
        constant && constant.getValue().isExactlyValue(1) ? Term{} : leaf({.value = result});
    term.origin = op;
    return Terms{term};
  }

  std::optional<Terms> x = expand(op->getOperand(0));
  if (!x)
    return std::nullopt;
  if (isa<arith::NegFOp>(op))
    return negated(*x);
  if (isa<arith::DivFOp>(op))
    return multiply(op, *x, {leaf({.kind = Factor::Kind::Reciprocal, .value = op->getOperand(1)})});
  std::optional<Terms> y = expand(op->getOperand(1));
  if (!y)
    return std::nullopt;
  if (isa<arith::AddFOp, arith::SubFOp>(op)) {
    llvm::append_range(*x, isa<arith::SubFOp>(op) ? negated(*y) : *y);
    if (x->size() > kMaxTerms)
      return block(op, "the step multiplies out into too many terms");
    return x;
  }
  std::optional<Terms> product = multiply(op, *x, *y);
  return product && isRead ? sumOverKeys(op, *product) : product;
}

std::optional<Terms> LinearForms::expand(Value value) {
  if (auto found = expanded.find(value); found != expanded.end())
    return found->second;
  std::optional<Terms> terms = expandOp(value.getDefiningOp());
  if (!terms)
    return terms;
  // Sort the terms too, so that their order in the spec does not matter. Positive ones come first,
  // so that a sum seldom starts with a negation.
  auto order = [](const Term &term) {
    std::vector<uint64_t> hashes;
    for (const Factor *factor : merge(term.factors, term.reader))
      hashes.push_back(factor->hash);
    return std::tuple(term.isNegative, term.base, term.state, hashes);
  };
  std::ranges::sort(*terms, {}, order);
  return expanded[value] = *terms;
}

} // namespace recurc
