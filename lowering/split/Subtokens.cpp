// Differentiates a step with n successive writes as a step with one write, over n times as many
// *subtokens*. DeltaProduct has such a step, here with n = 2:
//
//     S ← f S,   S ← S + β₀ k₀ (v₀ − Sᵀk₀)ᵀ,   S ← S + β₁ k₁ (v₁ − Sᵀk₁)ᵀ,   y = Sᵀq.
//
// A chunk of it has a pair for every reader and key, which no map over chunks has room for. But it
// is the gated delta rule on these subtokens:
//
//     subtoken   decay   key   β    v    reader   gradient of the read
//     0          f       k₀    β₀   v₀   0        0
//     1          1       k₁    β₁   v₁   q        dy
//
// So the function becomes two. The *inner* one is that delta rule. The *outer* one has no states.
// It writes the table's columns to buffers, and computes the outputs from the last subtoken's
// reads. The backward pass then has these recurrences:
//
//   1. the outer function forwards, which fills the buffers;
//   2. the inner one forwards, which is dropped later unless some gradient needs the reads;
//   3. the outer one backwards, as far as the reads;
//   4. the inner one backwards;
//   5. the outer one backwards, for the gradients of the caller's tensors.
//
// A forward pass is not split, since the copies would take longer than they save.
#include "lowering/chunk/LinearStep.h"
#include "lowering/plan/Graph.h"
#include "lowering/plan/Selects.h"
#include "lowering/rec/Rewrites.h"
#include "lowering/split/Passes.h"
#include "lowering/split/StateParts.h"
#include "lowering/support/Forms.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {
namespace {

class TokenSplitter : public LinearStep {
public:
  /// `outer` is a copy of the recurrence's function.
  TokenSplitter(plan::RecurrenceOp whole, FuncOp outer, Sides sides)
      : LinearStep(outer, sides), whole(whole), outer(outer), inner(outer.clone()),
        innerAxes(*inner), inInner(findRecurrence(*inner), innerAxes),
        isNarrow(allowsBf16Intermediates(outer)),
        nextBuffer(nextBufferNumber(whole->getParentOfType<ModuleOp>())) {
    movesScalarsToKeys = findsSeenWrites = true;
  }

  /// Returns false, and leaves the program as it was, unless the step has successive writes.
  bool run() {
    if (!analyze() || !orderWrites())
      return false;
    Operation *lastBefore = whole->getPrevNode();
    if (buildFunctions()) {
      addRecurrences();
      return true;
    }
    while (whole->getPrevNode() != lastBefore)
      whole->getPrevNode()->erase();
    return false;
  }

private:
  [[nodiscard]] int count() const { return static_cast<int>(writes.size()); }

  /// Whether the writes have an order in which each reads S̄ and all those before it.
  bool orderWrites() {
    std::ranges::sort(writes, {}, [](const Write &x) { return x.seen.size(); });
    for (auto [place, write] : llvm::enumerate(writes))
      if (!write.eraser || write.eraserMoment != Moment::Decayed || write.seen.size() != place)
        return false;
    return count() > 1 && count() <= kMostSubtokens;
  }

  //===--- Buffers ---===//

  /// Declares a buffer with an entry for each subtoken, and one for its gradient.
  Port declare(AxisSet features, bool mayRound) {
    Type type = isNarrow && mayRound && !features.empty() ? Type(b.getBF16Type()) : b.getF32Type();
    SmallVector<DimAttr> dims = bufferDimsOf(features | AxisSet{kTime}, axes, b.getContext());
    std::string name = "~" + std::to_string(nextBuffer++);
    Port port;
    for (const std::string &each : {gradientName(name), name}) {
      port = declareBuffer(whole, axes, each, dims, type);
      whole->getPrevNode()->setAttr(plan::kSubtokensAttribute, b.getI32IntegerAttr(count()));
    }
    return port;
  }

  /// How the outer function accesses one subtoken of each token in the buffer.
  Port atSubtoken(Port port, int subtoken) {
    SmallVector<Attribute> dims(port.dims.getValue());
    auto *time = llvm::find(dims, DimAttr::plain(b.getContext(), kTimeAxis));
    dims.insert(time + 1,
                DimAttr::plain(b.getContext(), kSubtokenAxis).picking({Anchor::First, subtoken}));
    port.dims = b.getArrayAttr(dims);
    port.binding = BindingAttr::get(b.getContext(), port.binding.getDtype(),
                                    cast<DimAttr>(dims.back()).getAxis(),
                                    port.binding.getAlignment(), /*mappable=*/false);
    return port;
  }

  bool isWanted(InputOp input) { return whole.getGradientsAttr().contains(nameOfGradient(input)); }

  /// Has the outer function write a value for each subtoken, and returns the inner one's input for
  /// them. A null value stands for `neutral`. If all are null, so is the result.
  Value pass(ArrayRef<Value> values, double neutral, bool mayRound = true) {
    auto given = llvm::filter_to_vector(values, [](Value x) { return static_cast<bool>(x); });
    if (given.empty())
      return {};
    AxisSet features;
    bool hasGradient = false;
    for (Value value : given) {
      features = features | axes.of(value).features();
      hasGradient |= llvm::any_of(inputsOf(value), [&](InputOp x) { return isWanted(x); });
    }
    Port port = declare(features, mayRound);
    if (hasGradient)
      wantedOfInner.set(gradientName(port.name), port.binding);
    for (auto [subtoken, value] : llvm::enumerate(values))
      passed.emplace_back(atSubtoken(port, static_cast<int>(subtoken)),
                          value ? value : b.number(neutral));
    return port.createInput(inInner, scan.getLoc());
  }

  Value passEach(function_ref<Value(const Write &)> part, double neutral) {
    return pass(llvm::map_to_vector(writes, part), neutral);
  }

  /// The first subtoken takes the decay. Four scans need to know that one is an exponential.
  Value passDecay(Value factor) {
    SmallVector<Value> values(count());
    auto power = factor ? factor.getDefiningOp<math::ExpOp>() : nullptr;
    values.front() = power ? power.getOperand() : factor;
    Value input = pass(values, /*neutral=*/power ? 0 : 1, /*mayRound=*/false);
    return power ? inInner.make<math::ExpOp>(input) : input;
  }

  /// Where every eraser is a multiple of its key, only those multiples need a buffer.
  Value passErasers(Value keys) {
    SmallVector<Value> scales;
    for (const Write &write : writes) {
      Term term = write.feedbackTerms.front();
      takeDecayFrom(term);
      if (write.feedbackTerms.size() > 1 || term.reader != write.unmovedKeyFactors())
        return passEach([](const Write &x) { return x.eraser; }, 0);
      // The term is added to the update, but the eraser's read is subtracted.
      Value scale = product(term.factors);
      scales.push_back(term.isNegative ? scale : b.sub({}, b.orOne(scale)));
    }
    return inInner.mul(pass(scales, 1), keys);
  }

  //===--- The two functions ---===//

  /// The last subtoken takes the reader. The outer function has an input for every subtoken's read,
  /// so that it writes zeros for the gradients of the others.
  Value read(Value reader, Moment moment) override {
    readsBeforeWrites |= moment != Moment::Next;
    SmallVector<Value> values(count());
    values.back() = reader;
    Port port = declare({row}, /*mayRound=*/true);
    reads.emplace_back(port, pass(values, 0));
    wantedOfReads.set(gradientName(port.name), port.binding);
    Value last;
    for (int subtoken : llvm::seq(count()))
      last = atSubtoken(port, subtoken).createInput(b, reader.getLoc());
    return last;
  }

  bool buildFunctions() {
    // Each op of the inner step is made before the loop, and normalizing moves it in.
    Value decays = inInner.mul(passDecay(keyDecay), passDecay(rowDecay));
    Value keys =
        passEach([&](const Write &x) { return b.orOne(product(x.unmovedKeyFactors())); }, 1);
    Value rates = passEach([&](const Write &x) { return product(x.movedFactors); }, 1);
    Value targets = passEach([](const Write &x) { return x.update; }, 0);
    Value erasers = passErasers(keys);
    SmallVector<Value> outputs = lowerOutputs();
    if (obstacle || readsBeforeWrites)
      return false;
    finishOuter(outputs);

    auto loop = cast<ScanOp>(findRecurrence(*inner));
    Operation *yield = &loop.getBody()->back();
    inInner.setInsertionPoint(yield);
    Value decayed = inInner.mul(decays, loop.getStates()[0]);
    Value update = inInner.sub(targets, inInner.contract(erasers, decayed, key));
    Value next = inInner.add(decayed, inInner.mul(keys, inInner.mul(rates, update)));
    yield->setOperand(0, next);
    return finishInner(next);
  }

  void finishOuter(ValueRange outputs) {
    for (auto [result, value] : llvm::zip(scan.getOutputs(), outputs))
      result.replaceAllUsesWith(value);
    for (auto output : llvm::to_vector(outer.getOps<OutputOp>()))
      if (!axes.of(output.getDims()).has(kTime))
        output.erase();
    OpBuilder atEnd = OpBuilder::atBlockEnd(outer.getBody());
    for (const auto &[port, value] : passed)
      port.createOutput(atEnd, value);
    addAxis(outer, kSubtokenAxis, count());
    plan::Work::of(outer).applyTo(outer); // The verifier lets only a stage pick entries.
    dropUnusedStates(outer);
  }

  /// False if both functions have a term of some input's gradient.
  bool finishInner(Value next) {
    for (auto output : llvm::to_vector(inner->getOps<OutputOp>()))
      if (innerAxes.of(output.getDims()).has(kTime))
        output.erase();
    OpBuilder atEnd = OpBuilder::atBlockEnd(inner->getBody());
    for (const auto &[port, reader] : reads)
      port.createOutput(atEnd, inInner.contract(reader, next, key));
    inner.get()->setAttr(plan::kSubtokensAttribute, b.getI32IntegerAttr(count()));
    if (isNarrow)
      inner.get()->setAttr(plan::kNarrowAttribute, b.getUnitAttr());
    dropUnusedStates(*inner);

    wantedOfOuter = whole.getGradientsAttr();
    for (auto input : inner->getOps<InputOp>()) {
      std::string name = nameOfGradient(input);
      if (input->use_empty() || !isWanted(input))
        continue;
      if (llvm::any_of(outer.getOps<InputOp>(),
                       [&](InputOp x) { return !x->use_empty() && nameOfGradient(x) == name; }))
        return false;
      wantedOfInner.set(name, whole.getGradientsAttr().get(name));
      wantedOfOuter.erase(name);
    }
    return true;
  }

  /// Adds a recurrence for a copy of one of the two functions, with the outputs that `keeps` picks.
  /// With `wanted`, it is a backward pass, and is left out if that is empty.
  void add(FuncOp func, function_ref<bool(OutputOp)> keeps, NamedAttrList *wanted = nullptr) {
    OwningOpRef<FuncOp> copy = func.clone();
    for (auto output : llvm::to_vector(copy->getOps<OutputOp>()))
      if (!keeps(output))
        output.erase();
    if (wanted != nullptr ? wanted->empty() : copy->getOps<OutputOp>().empty())
      return;
    addPiece(whole, std::move(copy), /*isMinor=*/func == outer,
             wanted != nullptr ? wanted->getDictionary(b.getContext()) : DictionaryAttr());
  }

  void addRecurrences() {
    auto isPassed = [](OutputOp x) { return static_cast<bool>(BoundTensor(x).dim(kSubtokenAxis)); };
    auto isRead = [](OutputOp x) { return static_cast<bool>(BoundTensor(x).dim(kTimeAxis)); };
    auto hasGradient = [&](OutputOp x) {
      return !isPassed(x) || wantedOfInner.get(gradientName(x.getName()));
    };
    add(outer, isPassed);
    add(*inner, isRead);
    add(outer, std::not_fn(isPassed), &wantedOfReads);
    add(*inner, [](OutputOp) { return true; }, &wantedOfInner);
    add(outer, hasGradient, &wantedOfOuter);
  }

  plan::RecurrenceOp whole;
  FuncOp outer;
  OwningOpRef<FuncOp> inner;
  AxisAnalysis innerAxes;
  /// Builds the inner function, as `b` does the outer one.
  Algebra inInner;
  bool isNarrow;
  int nextBuffer;
  /// What the outer function writes, and for each read its buffer and the inner function's reader.
  SmallVector<std::pair<Port, Value>> passed, reads;
  /// The gradients that recurrences 3, 4 and 5 write.
  NamedAttrList wantedOfReads, wantedOfInner, wantedOfOuter;
  bool readsBeforeWrites = false;
};

LogicalResult splitTokens(FuncOp func) {
  auto whole = dyn_cast<plan::RecurrenceOp>(func->getParentOp());
  plan::OptionsAttr options = plan::optionsOf(func);
  if (!whole || !whole.getGradients() || !isa<ScanOp>(findRecurrence(func)) || options.getF64() ||
      options.getForm() == plan::FormRequest::Serial ||
      options.getForm() == plan::FormRequest::Decode)
    return success();
  // Buffers of bf16 would lose some bits of f16, and of the terms of a sum that cancels.
  auto isF16 = [](InputOp x) { return x.getBindingAttr().getDtype().isF16(); };
  if (llvm::any_of(func.getOps<InputOp>(), isF16) || func->hasAttr(plan::kCancelsAttribute))
    return success();
  OwningOpRef<FuncOp> copy = func.clone();
  unrollRanks(*copy);
  auto scan = cast<ScanOp>(findRecurrence(*copy));
  AxisAnalysis axes(*copy);
  auto found = findSides(*copy);
  const auto *ways = std::get_if<0>(&found);
  if (ways != nullptr && scan.getInits().size() == 1 && !hasSelectOnMatrix(scan, axes) &&
      copy->getFeatureAxes().size() < kMaxFeatures &&
      TokenSplitter(whole, *copy, ways->front()).run())
    whole.erase();
  return success();
}

} // namespace

#define GEN_PASS_DEF_PLANSPLITTOKENS
#include "lowering/split/Passes.h.inc"

namespace {

struct PlanSplitTokens : impl::PlanSplitTokensBase<PlanSplitTokens> {
  void runOnOperation() override {
    if (failed(forEachFunction(getOperation(), splitTokens)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
