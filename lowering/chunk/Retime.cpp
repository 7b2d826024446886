// In  S ← f ⊙ (S + c k′u′ᵀ) + …,  where k′ and u′ are the previous token's, carry  Ŝ = S + c⁺ k uᵀ
// instead, with the next token's c⁺. That write then joins any other with the key k, and a read is
// Sᵀr = Ŝᵀr − c⁺ (r·k) u. After the last token c⁺ is zero, so the final state is unchanged.
#include "lowering/chunk/LinearStep.h"
#include "lowering/chunk/Rewrites.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {
namespace {

AtOp delayOf(const Factor *factor) {
  auto at = factor->kind == Factor::Kind::Value ? factor->value.getDefiningOp<AtOp>() : nullptr;
  return at && at.getPick() == kPrevious ? at : nullptr;
}

class Retiming : public LinearStep {
public:
  using LinearStep::LinearStep;

  void run() {
    if (!analyze() || llvm::any_of(writes, [](const Write &x) { return x.eraser; }))
      return;
    Value init = scan.getInits()[0];
    for (Write &write : writes) {
      std::erase_if(write.given, [&](const Term &term) { return bringForward(write, term, init); });
      write.update = sumOfProducts(write.given);
    }
    if (early.empty())
      return;

    auto loop = b.startLoop<ScanOp>(scan, scan.getNumResults());
    loop.getInitsMutable().assign(init);
    next = b.mul(decay, loop.getStates()[0]);
    for (const Write &write : llvm::concat<Write>(writes, early))
      if (write.update)
        next = b.add(next, b.mul(write.key, write.update));
    SmallVector<Value> yielded{next};
    yielded.append(lowerOutputs());
    YieldOp::create(b, yielded);
    // The scan that is left unused must not be the first in the function.
    if (obstacle || readsEarlier)
      return loop->moveAfter(scan);
    scan.replaceAllUsesWith(loop);
  }

private:
  bool bringForward(const Write &write, Term term, Value &init) {
    term.factors = merge(term.factors, write.keyFactors);
    if (!takeDecayFrom(term))
      return false;
    auto [keys, others] = splitBy(term.factors, key);
    if (keys.empty() || !llvm::all_of(keys, delayOf))
      return false;
    Factors current;
    llvm::copy_if(others, std::back_inserter(current), [](const Factor *x) { return !delayOf(x); });
    Value weight = b.orOne(product(current));
    if (term.isNegative)
      weight = b.sub({}, weight);
    Write &moved = early.emplace_back(Write{.update = b.at(kNext, weight, {})});
    Value carriedKey, carriedUpdate = b.at(kFirst, weight, {});
    bool isCarried = true;
    for (const Factor *factor : term.factors) {
      AtOp delay = delayOf(factor);
      if (!delay)
        continue;
      bool isKey = factor->axes.has(key);
      Value &now = isKey ? moved.key : moved.update, &carried = isKey ? carriedKey : carriedUpdate;
      now = b.mul(now, delay.getInput());
      carried = b.mul(carried, delay.getFallback());
      isCarried &= !Algebra::isZero(delay.getFallback());
    }
    if (isCarried)
      init = b.add(init, b.mul(carriedKey, carriedUpdate));
    return true;
  }

  Value read(Value reader, Moment moment) override {
    readsEarlier |= moment != Moment::Next;
    Value result = b.contract(reader, next, key);
    for (const Write &write : early)
      result = b.sub(result, b.mul(b.contract(reader, write.key, key), write.update));
    return result;
  }

  std::vector<Write> early;
  Value next;
  bool readsEarlier = false;
};

} // namespace

void retimeWrites(FuncOp func) {
  auto found = findSides(func);
  if (auto *ways = std::get_if<0>(&found))
    Retiming(func, ways->front()).run();
}

} // namespace recurc
