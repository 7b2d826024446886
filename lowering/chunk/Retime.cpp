// Moves a write that uses the previous token's key back to that token. Mamba-3's trapezoidal rule
// has such a write:
//
//     S_t = f_t ⊙ (S_{t−1} + c_t k_{t−1} u_{t−1}ᵀ) + d_t k_t u_tᵀ.
//
// Chunked as it stands, it has two keys, and so two of each matrix product. Carry instead the state
// with the next token's extra write already made, Ŝ_t = S_t + c_{t+1} k_t u_tᵀ. Then
//
//     Ŝ_t = f_t ⊙ Ŝ_{t−1} + (d_t + c_{t+1}) k_t u_tᵀ
//
// has one key, and a read is S_tᵀr = (f_t ⊙ Ŝ_{t−1})ᵀr + d_t (r·k_t) u_t. That does not involve
// c_{t+1}, so a NaN there stays out of token t. The first token's extra write, whose k and u the
// caller gives, goes into the initial state. Past the last token c is zero, so the final Ŝ is the
// final S.
#include "lowering/chunk/LinearStep.h"
#include "lowering/chunk/Rewrites.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {
namespace {

/// The op that reads this factor at the previous token, or null if it is not such a delay.
AtOp delayOf(const Factor *factor) {
  auto at = factor->kind == Factor::Kind::Value ? factor->value.getDefiningOp<AtOp>() : nullptr;
  return at && at.getPick() == kPrevious ? at : nullptr;
}

class Retiming : public LinearStep {
public:
  using LinearStep::LinearStep;

  void run() {
    if (!analyze() || momentum || llvm::any_of(writes, [](const Write &x) { return x.eraser; }))
      return;
    Value init = scan.getInits()[0];
    for (Write &write : writes) {
      Terms remaining;
      for (const Term &term : write.inputTerms) {
        bool hasMoved = moveToPreviousToken(write, term, init);
        if (!hasMoved)
          remaining.push_back(term);
      }
      write.inputTerms = remaining;
      write.update = sumOfProducts(write.inputTerms);
    }
    if (movedWrites.empty())
      return;

    auto loop = b.startLoop<ScanOp>(scan, scan.getNumResults());
    loop.getInitsMutable().assign(init);
    decayed = b.mul(decay, loop.getStates()[0]);
    Value next = decayed;
    for (const Write &write : llvm::concat<Write>(writes, movedWrites))
      if (write.update)
        next = b.add(next, b.mul(write.key, write.update));
    SmallVector<Value> yielded{next};
    yielded.append(lowerOutputs());
    YieldOp::create(b, yielded);
    // `read` is right only for reads after the writes. Otherwise keep the old scan. Passes take the
    // function's first scan as its recurrence, so the unused one has to come second.
    if (obstacle || readsBeforeWrites) {
      loop->moveAfter(scan);
      return;
    }
    scan.replaceAllUsesWith(loop);
  }

private:
  /// If the term is f ⊙ c_t k_{t−1} u_{t−1}ᵀ, adds c_{t+1} k_t u_tᵀ to `movedWrites`, adds the
  /// first token's write to `init`, and returns true.
  bool moveToPreviousToken(const Write &write, Term term, Value &init) {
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
    Write &moved = movedWrites.emplace_back(Write{.update = b.at(kNext, weight, {})});
    Value initialKey, initialUpdate = b.at(kFirst, weight, {});
    bool hasInitialWrite = true;
    for (const Factor *factor : term.factors) {
      AtOp delay = delayOf(factor);
      if (!delay)
        continue;
      if (factor->axes.has(key)) {
        moved.key = b.mul(moved.key, delay.getInput());
        initialKey = b.mul(initialKey, delay.getFallback());
      } else {
        moved.update = b.mul(moved.update, delay.getInput());
        initialUpdate = b.mul(initialUpdate, delay.getFallback());
      }
      hasInitialWrite &= !Algebra::isZero(delay.getFallback());
    }
    if (hasInitialWrite)
      init = b.add(init, b.mul(initialKey, initialUpdate));
    return true;
  }

  Value read(Value reader, Moment moment) override {
    readsBeforeWrites |= moment != Moment::Next;
    Value result = b.contract(reader, decayed, key);
    for (const Write &write : writes)
      if (write.update)
        result = b.add(result, b.mul(b.contract(reader, write.key, key), write.update));
    return result;
  }

  std::vector<Write> movedWrites;
  Value decayed;
  bool readsBeforeWrites = false;
};

} // namespace

void retimeWrites(FuncOp func) {
  auto found = findSides(func);
  if (auto *ways = std::get_if<0>(&found))
    Retiming(func, ways->front()).run();
}

} // namespace recurc
