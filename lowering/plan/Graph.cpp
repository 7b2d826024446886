// Which stage makes each value, and how it gets to the others.
#include "lowering/plan/Graph.h"

#include "lowering/support/Types.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {

bool allowsBf16Intermediates(FuncOp func) {
  auto widths = [&](auto ops) {
    SmallVector<int> found;
    for (Operation *op : ops)
      if (BoundTensor(op).dim(kTimeAxis))
        found.push_back(bytesOf(BoundTensor(op).binding.getDtype()));
    return found;
  };
  SmallVector<int> outputs = widths(func.getOps<OutputOp>());
  return (outputs.empty() ? func->hasAttr(plan::kNarrowAttribute)
                          : *llvm::max_element(outputs) == 2) &&
         llvm::is_contained(widths(func.getOps<InputOp>()), 2);
}

Graph::Graph(FuncOp func)
    : func(func), axes(func), b(findRecurrence(func), axes), strip(func.stripHeads()),
      nextBuffer(nextBufferNumber(func->getParentOfType<ModuleOp>())) {
  bool isDouble = plan::optionsOf(func).getF64();
  real = isDouble ? b.getF64Type() : b.getF32Type();
  tile = !isDouble && allowsBf16Intermediates(func) ? b.getBF16Type() : real;
  b.setInsertionPointToEnd(func.getBody());
}

int Graph::addStage(plan::Work rules, std::string purpose, Access access) {
  stages.push_back({rules, std::move(purpose), access});
  return static_cast<int>(stages.size()) - 1;
}

int Graph::addParallelStage(std::string purpose, Access access, bool isReverse) {
  return addStage({.reverse = isReverse, .span = span, .parallel = true}, std::move(purpose),
                  access);
}

DimAttr Graph::dim(Axis axis, int block) {
  return DimAttr::plain(b.getContext(), axes.name(axis), block);
}

Value Graph::read(const Port &port) {
  OpBuilder top = OpBuilder::atBlockBegin(func.getBody());
  return port.createInput(top, func.getLoc());
}

Value Graph::placeholder(AxisSet has, int stage) {
  auto dims = llvm::map_to_vector(has.list(), [&](Axis axis) -> Attribute { return dim(axis); });
  return pin(read({"", b.getArrayAttr(dims)}), stage);
}

Carry &Graph::addCarry(int stage, AxisSet features) {
  AxisSet has = features | AxisSet{kBatch, kHead};
  return carries.emplace_back(Carry{.stage = stage,
                                    .current = placeholder(has | AxisSet{kTime}, stage),
                                    .final = placeholder(has, stage),
                                    .edge = placeholder(has, stage)});
}

Value Graph::pin(Value value, int stage) {
  owners[value] = stage;
  return value;
}

Value Graph::pinAlone(Value value, int stage) {
  alone.insert(value);
  return pin(value, stage);
}

Value Graph::pinAtEdges(Value value, int stage) {
  atEdges.insert(value);
  return pinAlone(value, stage);
}

Value Graph::pinToFeeder(Value value) {
  for (size_t stage = firstUse(value.getDefiningOp()->getOperands()); stage < stages.size();
       ++stage)
    if (stages[stage].access == Access::Feeder)
      return pin(value, static_cast<int>(stage));
  return pin(value, addParallelStage("what each token computes by itself", Access::Feeder));
}

RunningOp Graph::addRunning(Value init, Value factor, Value term, AxisSet features, bool isReverse,
                            FloatAttr period) {
  auto names = llvm::map_to_vector(features.list(), [&](Axis axis) { return axes.name(axis); });
  auto running = RunningOp::create(b, b.getF32Type(), b.getF32Type(), init, keepPrecise(term),
                                   keepPrecise(factor), b.getStrArrayAttr(names),
                                   isReverse ? b.getUnitAttr() : nullptr);
  firstUse(running->getOperands()); // any stage that they need comes before these
  auto follow = [&](Carry &carry, Value start, Value times, Value plus) -> Carry & {
    carry.init = start;
    // A feeder's steps are left free, for other stages to repeat.
    auto own = [&](Value x) {
      return stages[carry.stage].access == Access::Feeder ? x : pin(x, carry.stage);
    };
    Value kept = times ? own(b.mul(times, carry.current)) : carry.current;
    carry.next = plus ? own(b.add(kept, plus)) : kept;
    if (period)
      carry.next = own(b.make<WrapOp>(carry.next, period));
    return carry;
  };
  int summary =
      addParallelStage("what each span does to a running state", Access::Closed, isReverse);
  int chain = addStage({.reverse = isReverse, .overSpans = span}, "that state at each span's edge",
                       Access::Closed);
  int body = addParallelStage("that state at each token, and what needs it",
                              isReverse ? Access::Open : Access::Feeder, isReverse);
  Value added = follow(addCarry(summary, features), b.number(0), factor, term).final;
  // Without a factor the tokens need no order. A period is then taken once, of a larger number.
  if (!factor && (!period || isNarrow()) && (features | AxisSet{kTime}).within(axes.of(term)))
    spanSums[added] = term;
  Value kept =
      factor ? follow(addCarry(summary, axes.of(factor).features()), b.number(1), factor, {}).final
             : Value();
  Carry &overSpans = addCarry(chain, features), &withinSpan = addCarry(body, features);
  overSpans.final = pin(running.getFinal(), chain);
  withinSpan.current = keepPrecise(pin(running.getCurrent(), body));
  follow(overSpans, init, kept, added);
  follow(withinSpan, overSpans.edge, factor, term);
  return running;
}

Value Graph::keepPrecise(Value value) {
  precise.insert(value);
  return value;
}

std::optional<Axis> Graph::partialAxis(Value value) {
  auto sum = value.getDefiningOp<ContractOp>();
  int stage = stageOf(value);
  if (!sum || stage < 0 || stages[stage].rules.rows != sum.getAxisAttr())
    return std::nullopt;
  return axes.axis(sum.getAxis());
}

int Graph::firstUse(ValueRange values) {
  int first = 0;
  for (Value value : values)
    first = std::max(first, firstUse(value));
  return first;
}

int Graph::firstUse(Value value, bool isShifted) {
  if (int stage = stageOf(value); stage >= 0)
    return stage +
           (isShifted || stages[stage].access == Access::Closed || partialAxis(value) ? 1 : 0);
  if (auto found = firstUses[isShifted].find(value); found != firstUses[isShifted].end())
    return found->second;
  int first = 0;
  for (OpOperand &operand : value.getDefiningOp()->getOpOperands())
    first =
        std::max(first, firstUse(operand.get(), isShifted || (isa<AtOp>(operand.getOwner()) &&
                                                              operand.getOperandNumber() == 0)));
  return firstUses[isShifted][value] = first;
}

int Graph::leftover(int first) {
  if (first <= interlude)
    return interlude;
  for (int stage = std::max(first, tail); stage < static_cast<int>(stages.size()); ++stage)
    if (stages[stage].access == Access::Open)
      return stage;
  return addParallelStage("what needs a neighbouring token");
}

int Graph::infer(Operation *op) {
  int stage = -1;
  for (Value operand : op->getOperands())
    if (int owner = stageOf(operand);
        owner >= 0 && stages[owner].access == Access::Open && !alone.contains(operand))
      stage = std::max(stage, owner);
  if (stage < 0 || isa<AtOp>(op))
    return -1;
  int first = firstUse(op->getOperands());
  if (first > stage ||
      llvm::any_of(op->getOperands(), [&](Value x) { return partialAxis(x).has_value(); }))
    return leftover(first);
  if (!stages[stage].rules.rows)
    return stage;
  // A chunked stage takes elementwise work on a token's rows, and their sums.
  AxisSet touched, rows{axes.axis(stages[stage].rules.rows)};
  for (Value operand : op->getOperands())
    touched = touched | axes.of(operand);
  bool fits = touched.has(kTime) && touched.features() == rows &&
              (isElementwise(op) || isa<ContractOp, TwistOp>(op));
  return fits ? stage : leftover(first);
}

int Graph::stageOf(Value value) {
  if (auto found = owners.find(value); found != owners.end())
    return found->second;
  int stage = infer(value.getDefiningOp());
  return owners[value] = stage;
}

void Graph::contribute(Value value, const Port &port) {
  auto tensor = llvm::find_if(tensors, [&](const Contributions &x) {
    return x.port.name == port.name && x.port.dims == port.dims;
  });
  if (tensor == tensors.end())
    tensor = tensors.insert(tensor, {port});
  tensor->values.push_back(value);
}

void Graph::contributeOutputs() {
  for (auto output : func.getOps<OutputOp>())
    contribute(output.getValue(),
               {output.getName().str(), output.getDims(), output.getBindingAttr()});
}

SmallVector<Value> Graph::copyStep(ScanOp scan, IRMapping &copies) {
  for (Operation &op : scan.getBody()->without_terminator())
    b.clone(op, copies);
  return llvm::map_to_vector(scan.getYieldedOutputs(),
                             [&](Value x) { return copies.lookupOrDefault(x); });
}

Port Graph::makeBuffer(ArrayRef<DimAttr> dims, Type type) {
  bool hasTokens = llvm::any_of(dims, [](DimAttr x) { return x.getAxis() == kTimeAxis; });
  std::vector<std::string> names;
  std::vector<Count> shape;
  for (DimAttr entry : dims) {
    Axis axis = axes.axis(entry.getAxis());
    int block = std::max(entry.getBlock(), 1);
    names.push_back(entry.getAxis().str());
    if (axis >= kFirstFeature)
      shape.push_back({"", llvm::divideCeilSigned(axes.size(axis), block)});
    else if (axis != kBatch)
      shape.push_back({names.back(), block});
    else if (block > 1)
      shape.push_back({kSpanCount, block});
    else
      shape.push_back({hasTokens ? kRowCount : kSequenceCount});
  }
  std::string name = "~" + std::to_string(nextBuffer++);
  OpBuilder beforeStages(func);
  createBuffer(beforeStages, func.getLoc(), name, type, names, shape);

  // Only a feature's size is known, so only then is anything known of the other strides.
  constexpr int kWidestAccess = 16;
  bool endsInFeature = shape.back().size.empty();
  int64_t alignment = bytesOf(type);
  if (endsInFeature)
    alignment = std::gcd(kWidestAccess, bytesOf(type) * shape.back().divisor);
  return {name, b.getArrayAttr(SmallVector<Attribute>(dims)),
          BindingAttr::get(b.getContext(), type, dims.back().getAxis(), static_cast<int>(alignment),
                           /*mappable=*/endsInFeature)};
}

Port Graph::alongSpans(Port port) {
  SmallVector<Attribute> dims(port.dims.getValue());
  dims[0] = dim(kTime, span);
  port.dims = b.getArrayAttr(dims);
  return port;
}

const Port &Graph::transfer(Value value) {
  if (auto found = transfers.find(value); found != transfers.end())
    return found->second;
  int stage = stageOf(value);
  const plan::Work &rules = stages[stage].rules;
  AxisSet has = axes.of(value);
  auto edgeOf = std::ranges::find(carries, value, &Carry::edge);
  bool isPerSpan =
      edgeOf != carries.end() || atEdges.contains(value) || (rules.parallel && !has.has(kTime));
  SmallVector<DimAttr> dims{dim(kBatch, isPerSpan ? std::max(rules.span, rules.overSpans) : 0)};
  for (Axis axis : ((has | AxisSet{kHead}) - AxisSet{kBatch}).list())
    dims.push_back(dim(axis));
  if (std::optional<Axis> summed = partialAxis(value); summed && rowsInPart != 0)
    dims.push_back(dim(*summed, rowsInPart));
  // A block takes one head, so its scalars are neighbours only along T.
  if (has.has(kTime) && has.features().empty())
    std::rotate(dims.begin() + 1, dims.begin() + 2, dims.end());
  bool isTile = has.has(kTime) && !has.features().empty() && !precise.contains(value);
  Port port = makeBuffer(dims, isTile ? tile : real);
  if (Value term = spanSums.lookup(value)) {
    // A stage that has the terms at hand saves the summary from running.
    int maker = stageOf(term);
    bool isAtHand =
        maker >= 0 && stages[maker].rules.parallel && stages[maker].rules.span == rules.span;
    results[isAtHand ? maker : stage].push_back({term, port});
    return transfers[value] = port;
  }
  results[stage].push_back(isPerSpan && rules.overSpans != 0
                               ? Result{edgeOf->current, alongSpans(port)}
                               : Result{value, port});
  return transfers[value] = port;
}

int Graph::firstUser(Value value, function_ref<bool(int)> counts) {
  int first = INT_MAX;
  llvm::SetVector<Value> reached;
  reached.insert(value);
  for (size_t i = 0; i < reached.size(); ++i) {
    if (int stage = stageOf(reached[i]); stage >= 0 && counts(stage))
      first = std::min(first, stage);
    for (Operation *user : reached[i].getUsers())
      if (user->getParentOp() == func) // and not in the loop that the graph was made from
        reached.insert_range(user->getResults());
  }
  return first;
}

void Graph::keepFromScans(ContractOp sum) {
  int user = firstUser(sum, [&](int x) { return stages[x].rules.rows == sum.getAxisAttr(); });
  for (int stage = firstUse(sum); user != INT_MAX && stage < user; ++stage) {
    if (const StagePlan &own = stages[stage];
        own.rules.parallel && !own.rules.reverse && own.access != Access::Closed) {
      pinAlone(sum, stage);
      return;
    }
  }
}

Value Graph::joinScan(Value value) {
  for (auto &[stage, made] : llvm::reverse(results)) {
    StringAttr rows = stages[stage].rules.rows;
    Operation *op = value.getDefiningOp();
    if (!rows || made.empty() || firstUse(value) > stage || !isa<arith::MulFOp, ContractOp>(op))
      continue;
    if (llvm::all_of(op->getOperands(), [&](Value x) {
          return (stageOf(x) >= 0 || x.getDefiningOp<InputOp>()) && axes.of(x).has(kTime) &&
                 axes.of(x).features() == AxisSet{axes.axis(rows)};
        })) {
      Value joined = pin(OpBuilder(op).clone(*op)->getResult(0), stage);
      for (Operation *user : llvm::to_vector(value.getUsers()))
        if (user->getNumResults() == 1 &&
            firstUser(user->getResult(0), [](int) { return true; }) >= tail)
          user->replaceUsesOfWith(value, joined);
      return joined;
    }
  }
  return value;
}

SmallVector<Port> Graph::route(const Contributions &contributions) {
  const Port &port = contributions.port;
  AxisSet wanted = axes.of(port.dims);
  bool isGrouped = llvm::any_of(port.dims.getAsRange<DimAttr>(),
                                [](DimAttr x) { return !x.getGroup().empty(); });
  SmallVector<Port> parts;
  for (Value value : contributions.values) {
    bool sumsTokens = axes.of(value).has(kTime) && !wanted.has(kTime);
    if (sumsTokens && stageOf(value) < 0)
      value = joinScan(value);
    int stage = stageOf(value);
    if (stage < 0 || stages[stage].access != Access::Open ||
        (stages[stage].rules.rows && !wanted.has(axes.axis(stages[stage].rules.rows))))
      stage = leftover(firstUse(value));
    const plan::Work &rules = stages[stage].rules;
    bool isPerSpan = sumsTokens && rules.parallel;
    if (contributions.values.size() == 1 && AxisSet{kBatch, kHead}.within(wanted) && !isGrouped &&
        !isPerSpan) {
      results[stage].push_back({value, port});
      continue;
    }
    SmallVector<DimAttr> dims{dim(kBatch, isPerSpan ? rules.span : 0)};
    for (Axis axis : ((wanted | AxisSet{kHead}) - AxisSet{kBatch}).list())
      dims.push_back(dim(axis, axis == kHead && !wanted.has(kHead) && strip > 1 ? strip : 0));
    bool isTile =
        wanted.has(kTime) && !wanted.features().empty() && bytesOf(port.binding.getDtype()) == 2;
    parts.push_back(makeBuffer(dims, isTile ? tile : real));
    results[stage].push_back({value, parts.back()});
  }
  return parts;
}

} // namespace recurc
