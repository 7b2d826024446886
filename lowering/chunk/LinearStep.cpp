#include "lowering/chunk/LinearStep.h"

#include "dialect/plan/PlanOps.h"

using namespace mlir;

namespace recurc {
namespace {

bool hasOnly(const Factors &factors, rec::Axis axis) {
  return llvm::all_of(factors, [&](const Factor *x) { return x->axes.features().within({axis}); });
}

/// What is wrong with the states, unless they are one or two matrices of one shape, and affine.
std::optional<Obstacle> checkStates(rec::ScanOp scan, rec::AxisAnalysis &axes) {
  auto sidesOf = [&](Value state) { return axes.of(state).features(); };
  auto isMatrix = [&](Value state) { return axes.isMatrix(state); };
  if (llvm::none_of(scan.getStates(), isMatrix))
    return Obstacle{scan.getLoc(), "the state is not a matrix, so there are no matrix products"};
  // Whatever else stands in the way, no rewrite helps a step that is not linear.
  SmallVector<StateGroup> groups = groupStates(scan);
  for (const StateGroup &group : llvm::reverse(groups))
    if (Operation *op = StateAnalysis(scan, group).findNonAffineOp())
      return Obstacle{op->getLoc(), whyNotAffine(op)};
  for (auto [state, next] : llvm::zip(scan.getStates(), scan.getNextStates())) {
    if (sidesOf(state).size() > 2)
      return Obstacle{next.getLoc(), "this state has the axes " + axes.describe(sidesOf(state)) +
                                         "; flatten it into a matrix"};
    if (sidesOf(state) != sidesOf(scan.getStates()[0]))
      return Obstacle{next.getLoc(),
                      "this state and one of another shape read each other; join them into one "
                      "matrix, as a bias is joined to its weights by a key entry of 1"};
  }
  if (scan.getInits().size() > 2)
    return Obstacle{scan.getLoc(), "more than two matrix states read one another"};
  return std::nullopt;
}

} // namespace

std::variant<SmallVector<Sides>, Obstacle> findSides(rec::FuncOp func) {
  auto scan = cast<rec::ScanOp>(rec::findRecurrence(func));
  rec::AxisAnalysis axes(func);
  if (std::optional<Obstacle> obstacle = checkStates(scan, axes))
    return *obstacle;
  SmallVector<rec::Axis> both = axes.of(scan.getStates()[0]).features().list();
  SmallVector<Sides> ways{{both[0], both[1]}, {both[1], both[0]}};
  if (StringAttr rows = plan::Work::of(func).rows)
    return SmallVector<Sides>{ways[axes.axis(rows) == both[1] ? 0 : 1]};
  StateAnalysis state(scan, allStates(scan));
  for (auto sum : scan.getOps<rec::ContractOp>())
    for (Sides way : ways)
      if (state.reaches(sum) && axes.axis(sum.getAxis()) == way.key)
        return SmallVector<Sides>{way};
  return ways;
}

LinearStep::LinearStep(rec::FuncOp func, Sides sides)
    : scan(cast<rec::ScanOp>(rec::findRecurrence(func))), axes(func), b(scan, axes), key(sides.key),
      row(sides.row), forms(scan, axes, key) {}

bool LinearStep::block(Operation *op, const Twine &reason) {
  if (!obstacle)
    obstacle = Obstacle{op->getLoc(), reason.str()};
  return false;
}

std::optional<Terms> LinearStep::findWrites(unsigned index, bool isForMomentum) {
  std::optional<Terms> terms = forms.expand(scan.getNextStates()[index]);
  if (!terms) {
    obstacle = forms.obstacle;
    return std::nullopt;
  }
  Terms ofStates;
  for (Term term : *terms) {
    if (term.base != Term::Base::One && !term.isRead) {
      ofStates.push_back(term);
      continue;
    }
    auto [keyFactors, others] = splitBy(term.factors, key);
    if (!hasOnly(keyFactors, key) || !hasOnly(others, row))
      block(term.origin, "this write is not an outer product of two vectors");
    if (term.base == Term::Base::Next)
      block(term.origin, "this read of the momentum is fed back after the token has changed it");
    auto write = llvm::find_if(writes, [&](const Write &x) {
      return x.keyFactors == keyFactors && x.isForMomentum == isForMomentum;
    });
    if (write == writes.end())
      write = writes.insert(write, {.keyFactors = keyFactors, .isForMomentum = isForMomentum});
    term.factors = others;
    (term.isRead ? write->feedbackTerms : write->inputTerms).push_back(term);
  }
  auto isOwn = [&](const Term &term) { return term.state == index; };
  if (llvm::none_of(ofStates, isOwn))
    block(&scan.getBody()->back(), "the next state does not carry the last one over");
  return obstacle ? std::nullopt : std::optional(ofStates);
}

/// The momentum is the state into which the other does not flow.
bool LinearStep::findMomentum() {
  auto takesOther = [&](unsigned index) {
    return llvm::any_of(
        forms.expand(scan.getNextStates()[index]).value_or(Terms()),
        [&](const Term &x) { return x.base != Term::Base::One && !x.isRead && x.state != index; });
  };
  stateIndex = takesOther(0) ? 0 : 1;
  unsigned index = 1 - stateIndex;
  if (takesOther(index))
    return block(scan.getNextStates()[index].getDefiningOp()
                     ? scan.getNextStates()[index].getDefiningOp()
                     : scan,
                 "each of two matrix states flows into the other");
  std::optional<Terms> kept = findWrites(index, /*isForMomentum=*/true);
  if (!kept)
    return false;
  momentum = Momentum{index, scalarSum(*kept)};
  forms.stopAtNextStates(index);
  return !obstacle;
}

Value LinearStep::scalarSum(const Terms &terms) {
  return sum(terms, [&](const Term &term) {
    if (!llvm::all_of(term.factors, [](const Factor *x) { return x->axes.features().empty(); }))
      block(term.origin, "with a momentum, each state is multiplied only by scalars");
    return b.orOne(product(term.factors));
  });
}

bool LinearStep::classifyTerms() {
  if (scan.getInits().size() > 1 && !findMomentum())
    return false;
  std::optional<Terms> terms = findWrites(stateIndex, /*isForMomentum=*/false);
  if (!terms)
    return false;
  if (!momentum)
    return splitDecay(*terms);
  auto weightOf = [&](unsigned index, Term::Base base) {
    Terms chosen = *terms;
    std::erase_if(chosen, [&](const Term &x) { return x.state != index || x.base != base; });
    return scalarSum(chosen);
  };
  // What flows in between the decay and the writes leaves no S̄ for a read to see.
  isDecayASum = true;
  decay = keyDecay = weightOf(stateIndex, Term::Base::Previous);
  momentum->weightOfNext = weightOf(momentum->index, Term::Base::Next);
  momentum->weightOfPrevious = weightOf(momentum->index, Term::Base::Previous);
  return !obstacle;
}

bool LinearStep::splitDecay(const Terms &terms) {
  isDecayASum = terms.size() > 1 || terms[0].isNegative;
  Factors all;
  for (const Term &term : terms) {
    all = merge(all, term.factors);
    auto [ofRows, others] = splitBy(term.factors, row);
    bool isOuterProduct = !isDecayASum && hasOnly(ofRows, row) && hasOnly(others, key);
    if (!isOuterProduct && !hasOnly(all, key) && !hasOnly(all, row))
      return block(term.origin, "the decay varies along both axes of the state, and is not a "
                                "product of a vector along each");
  }
  decayFactors = terms[0].factors;
  if (hasOnly(all, key) || hasOnly(all, row)) {
    decay = isDecayASum
                ? sum(terms, [&](const Term &term) { return b.orOne(product(term.factors)); })
                : product(decayFactors);
    (hasOnly(all, key) ? keyDecay : rowDecay) = decay;
    if (rowDecay)
      rowDecayFactors = decayFactors;
    return true;
  }
  auto [ofRows, others] = splitBy(decayFactors, row);
  rowDecayFactors = ofRows;
  rowDecay = product(ofRows);
  keyDecay = product(others);
  decay = b.mul(keyDecay, rowDecay);
  return true;
}

bool LinearStep::take(const Factors &factors, Term &term) const {
  if (isDecayASum)
    return false;
  Term rest = term;
  for (const Factor *factor : factors) {
    Factors &from = term.isRead && factor->axes.has(key) ? rest.reader : rest.factors;
    auto found = llvm::find(from, factor);
    if (found == from.end())
      return false;
    from.erase(found);
  }
  term = rest;
  return true;
}

Factors LinearStep::Write::unmovedKeyFactors() const {
  Factors rest = keyFactors;
  for (const Factor *factor : movedFactors)
    rest.erase(llvm::find(rest, factor));
  return rest;
}

void LinearStep::moveScalarsToKey(Write &write) {
  if (write.inputTerms.empty() || write.feedbackTerms.empty())
    return;
  auto terms = llvm::concat<Term>(write.inputTerms, write.feedbackTerms);
  for (const Factor *factor : Factors(write.inputTerms[0].factors)) {
    auto hasFactor = [&](const Term &term) { return llvm::is_contained(term.factors, factor); };
    if (!factor->axes.features().empty() || !llvm::all_of(terms, hasFactor))
      continue;
    for (Term &term : terms)
      term.factors.erase(llvm::find(term.factors, factor));
    write.keyFactors = merge(write.keyFactors, {factor});
    write.movedFactors = merge(write.movedFactors, {factor});
  }
}

/// A read c Σ_key (a S̄) that also sees the write k_v u_vᵀ has been multiplied out into itself, and
/// c (a · k_v) times each term of u_v. So each of the write's reads is tried as that one.
void LinearStep::findSeenWrites(size_t index, ArrayRef<Write> whole) {
  for (Term ownRead : whole[index].feedbackTerms) {
    if (!takeDecayFrom(ownRead))
      continue;
    Write rest = whole[index];
    for (auto [number, source] : llvm::enumerate(whole)) {
      if (number == index || source.feedbackTerms.empty())
        continue;
      Factors weight =
          merge(ownRead.factors, {forms.dot(merge(ownRead.reader, source.keyFactors))});
      Write tried = rest;
      auto remove = [&](Term term) {
        term.isNegative ^= ownRead.isNegative;
        term.factors = merge(term.factors, weight);
        Terms &terms = term.isRead ? tried.feedbackTerms : tried.inputTerms;
        auto found = llvm::find(terms, term);
        if (found == terms.end())
          return false;
        terms.erase(found);
        return true;
      };
      if (llvm::all_of(source.inputTerms, remove) && llvm::all_of(source.feedbackTerms, remove)) {
        rest = tried;
        rest.seen.push_back(number);
      }
    }
    // No removed term can have been the read itself, since each has one more dot product.
    if (!rest.seen.empty() && rest.feedbackTerms.size() == 1) {
      writes[index] = rest;
      return;
    }
  }
}

bool LinearStep::analyze() {
  if (!classifyTerms())
    return false;
  if (findsSeenWrites && !momentum) {
    std::vector<Write> whole = writes;
    for (size_t index : llvm::seq(writes.size()))
      findSeenWrites(index, whole);
  }
  for (Write &write : writes) {
    // An output that equals a write's update needs no read of its own. So scalars also move where
    // that leaves an update which is an output, as x − Sᵀa is in the first of four scans.
    Write moved = write;
    moveScalarsToKey(moved);
    auto isItsUpdate = [&](Value output) { return isUpdate(output, moved); };
    if (movesScalarsToKeys || llvm::any_of(scan.getYieldedOutputs(), isItsUpdate))
      write = moved;
    write.key = b.orOne(product(write.keyFactors));
    write.update = sumOfProducts(write.inputTerms);
    if (!write.feedbackTerms.empty() && !findEraser(write))
      return false;
  }
  return true;
}

bool LinearStep::findEraser(Write &write) {
  // The eraser reads S̄ if every one of its terms includes the decay, and otherwise S.
  Terms reads;
  auto allInclude = [&](const Factors &factors) {
    reads = write.feedbackTerms;
    return llvm::all_of(reads, [&](Term &term) { return take(factors, term); });
  };
  if (!allInclude(decayFactors)) {
    write.eraserMoment = rowDecay ? Moment::RowsDecayed : Moment::Previous;
    if (!rowDecay)
      reads = write.feedbackTerms;
    // Each row would have an inverse of its own.
    else if (!allInclude(rowDecayFactors))
      return block(write.feedbackTerms[0].origin,
                   "this read is fed back from before a decay that varies along " + axes.name(row) +
                       "; read the state after it has been multiplied by that decay");
  }
  for (Term &term : reads) {
    if (!hasOnly(term.factors, key))
      return block(term.origin,
                   "what this reads is fed back with a weight that varies along " + axes.name(row));
    // The terms are added to u, but the eraser's read is subtracted.
    term.isNegative = !term.isNegative;
  }
  auto eraserOf = [&](unsigned index) {
    Terms own = reads;
    std::erase_if(own, [&](const Term &term) { return term.state != index; });
    return sum(own, [&](const Term &term) {
      Value reader = product(term.reader);
      return b.orOne(b.mul(product(term.factors), reader));
    });
  };
  write.eraser = eraserOf(stateIndex);
  if (momentum)
    write.momentumEraser = eraserOf(momentum->index);
  return true;
}

Value LinearStep::sumOfProducts(const Terms &terms) {
  Terms distinct;
  std::map<Factors, Terms> scales;
  for (const Term &term : terms) {
    Factors rowFactors = splitBy(term.factors, row).first;
    if (!scales.contains(rowFactors))
      distinct.push_back(term);
    scales[rowFactors].push_back(term);
  }
  return sum(distinct, [&](const Term &first) {
    Factors rowFactors = splitBy(first.factors, row).first;
    Terms alike = scales[rowFactors];
    if (alike.size() == 1)
      return b.orOne(product(first.factors));
    for (Term &term : alike)
      term.isNegative ^= first.isNegative;
    Value scale = sum(alike, [&](const Term &term) {
      return b.orOne(product(splitBy(term.factors, row).second));
    });
    return b.mul(scale, product(rowFactors));
  });
}

Value LinearStep::sum(const Terms &terms, function_ref<Value(const Term &)> magnitude) {
  Value total;
  for (const Term &term : terms)
    total = term.isNegative ? b.sub(total, magnitude(term)) : b.add(total, magnitude(term));
  return total;
}

Value LinearStep::product(Factors factors) {
  // Factors with fewer axes go first, which keeps the partial products small.
  std::ranges::sort(factors, {},
                    [](const Factor *x) { return std::pair(x->axes.size(), x->hash); });
  Value result;
  for (const Factor *factor : factors)
    result = b.mul(result, valueOf(*factor));
  return result;
}

Value LinearStep::valueOf(const Factor &factor) {
  if (factor.kind == Factor::Kind::Dot)
    return b.contract(product(factor.summed), Value(), key);
  Value value = copy(factor.value);
  if (factor.kind == Factor::Kind::Value)
    return value;
  Value one = b.number(1);
  if (factor.kind == Factor::Kind::Reciprocal)
    return b.div(one, value);
  Value mask = b.make<arith::UIToFPOp>(value);
  return factor.kind == Factor::Kind::Holds ? mask : b.sub(one, mask);
}

Value LinearStep::copy(Value value) {
  if (value.getParentBlock() != scan.getBody())
    return value;
  if (Value known = lowered.lookupOrNull(value))
    return known;
  Operation *op = value.getDefiningOp();
  for (Value operand : op->getOperands())
    lowered.map(operand, lower(operand));
  return b.clone(*op, lowered)->getResult(0);
}

Value LinearStep::lower(Value value) {
  if (!forms.dependsOnState(value) || lowered.contains(value))
    return copy(value);
  // Only an op on the matrix itself is multiplied out. Ops on the results of reads, such as a gate
  // or a norm, are copied as they are, and need not be linear.
  auto isMatrix = [&](Value x) {
    return forms.dependsOnState(x) && rec::AxisSet{key, row}.within(axes.of(x));
  };
  Operation *op = value.getDefiningOp();
  // The exception is a read that is only scaled by a token's number, as by a normalizer. If that
  // moves to the reader, its gradient does not need the read.
  auto isScaledRead = [&](Value read, Value scale) {
    auto sum = read.getDefiningOp<rec::ContractOp>();
    return sum && sum->hasOneUse() && llvm::any_of(sum->getOperands(), isMatrix) &&
           !forms.dependsOnState(scale) && axes.of(scale).has(rec::kTime) &&
           axes.of(scale).features().empty();
  };
  bool movesScale =
      movesScalarsToKeys && isa_and_present<arith::MulFOp, arith::DivFOp>(op) &&
      (isScaledRead(op->getOperand(0), op->getOperand(1)) ||
       (isa<arith::MulFOp>(op) && isScaledRead(op->getOperand(1), op->getOperand(0))));
  if (op != nullptr && llvm::none_of(op->getOperands(), isMatrix) && !movesScale)
    return copy(value);
  std::optional<Terms> terms = forms.expand(value);
  if (!terms) {
    if (!obstacle)
      obstacle = forms.obstacle;
    return value;
  }
  Value result = sum(*terms, [&](Term term) {
    if (term.base == Term::Base::One)
      return b.orOne(product(term.factors));
    if (!term.isRead)
      block(term.origin, "an output needs the whole state at each token");
    Moment moment = Moment::Next;
    if (term.base == Term::Base::Previous) {
      bool hadDecay = takeDecayFrom(term);
      moment = hadDecay ? Moment::Decayed : Moment::Previous;
    }
    if (movesScalarsToKeys) {
      auto isScalar = [](const Factor *x) { return x->axes.features().empty(); };
      llvm::copy_if(term.factors, std::back_inserter(term.reader), isScalar);
      std::erase_if(term.factors, isScalar);
    }
    Value reader = b.orOne(product(term.reader));
    Value found = term.state == stateIndex ? read(reader, moment) : readMomentum(reader, moment);
    return b.mul(product(term.factors), found);
  });
  lowered.map(value, result);
  return result;
}

/// Reading the state again would cost more products, and would round differently from the update
/// that the state has received. A later scan that adds up such updates has no feedback, so its
/// state would then drift from this one.
bool LinearStep::isUpdate(Value output, const Write &write) {
  auto isOuterProduct = [&](Operation *user) {
    return isa<arith::MulFOp>(user) && axes.of(user->getResult(0)).has(key);
  };
  if (!forms.dependsOnState(output) || !write.seen.empty() ||
      llvm::none_of(output.getUsers(), isOuterProduct))
    return false;
  std::optional<Terms> terms = forms.expand(output);
  Terms own = write.inputTerms;
  llvm::append_range(own, write.feedbackTerms);
  return terms && std::ranges::is_permutation(*terms, own);
}

void LinearStep::reuseUpdates() {
  for (Value output : scan.getYieldedOutputs())
    for (const Write &write : writes)
      if (isUpdate(output, write))
        lowered.map(output, write.update);
}

SmallVector<Value> LinearStep::lowerOutputs() {
  if (!movesScalarsToKeys)
    reuseUpdates();
  forms.stopAtNextStates(allStates(scan));
  return llvm::map_to_vector(scan.getYieldedOutputs(), [&](Value output) { return lower(output); });
}

} // namespace recurc
