// Decides which stage computes each value, and which buffers bring it to the others.
#include "lowering/plan/Graph.h"

#include "lowering/analysis/Diagonal.h"
#include "lowering/support/Forms.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {

bool allowsBf16Intermediates(FuncOp func) {
  // The type of a buffer does not say how accurate the caller's results are.
  auto isPassedOn = [](Operation *op) {
    return isa<OutputOp>(op) && plan::isBufferName(BoundTensor(op).name);
  };
  auto elementBits = [&](auto ops) {
    SmallVector<unsigned> found;
    for (Operation *op : ops)
      if (BoundTensor(op).dim(kTimeAxis) && !isPassedOn(op))
        found.push_back(BoundTensor(op).binding.getDtype().getIntOrFloatBitWidth());
    return found;
  };
  SmallVector<unsigned> outputs = elementBits(func.getOps<OutputOp>());
  bool has16BitResults =
      outputs.empty() ? func->hasAttr(plan::kNarrowAttribute) : *llvm::max_element(outputs) == 16;
  return has16BitResults && llvm::is_contained(elementBits(func.getOps<InputOp>()), 16U);
}

Graph::Graph(FuncOp func)
    : func(func), axes(func), b(findRecurrence(func), axes), strip(func.stripHeads()),
      nextBuffer(nextBufferNumber(func->getParentOfType<ModuleOp>())) {
  bool isDouble = plan::optionsOf(func).getF64();
  preciseType = isDouble ? b.getF64Type() : b.getF32Type();
  vectorType = !isDouble && allowsBf16Intermediates(func) ? b.getBF16Type() : preciseType;
  b.setInsertionPointToEnd(func.getBody());
}

StageId Graph::addStage(plan::Work work, std::string purpose, Access access) {
  stages.push_back({work, std::move(purpose), access});
  return static_cast<StageId>(stages.size()) - 1;
}

StageId Graph::addParallelStage(std::string purpose, Access access, bool isReverse) {
  return addStage({.reverse = isReverse, .span = span, .parallel = true}, std::move(purpose),
                  access);
}

StageId Graph::addDividedStage(plan::Work work, Axis divided, std::string purpose) {
  rowsInPart = kDividedExtent;
  work.rows = b.getStringAttr(axes.name(divided));
  StageId stage = addStage(work, std::move(purpose));
  stages[stage].isDiagonal = true;
  return stage;
}

DimAttr Graph::dim(Axis axis, int block) {
  return DimAttr::plain(b.getContext(), axes.name(axis), block);
}

Value Graph::read(const Port &port) {
  OpBuilder top = OpBuilder::atBlockBegin(func.getBody());
  return port.createInput(top, func.getLoc());
}

Value Graph::placeholder(AxisSet has, StageId stage) {
  auto dims = llvm::map_to_vector(has.list(), [&](Axis axis) -> Attribute { return dim(axis); });
  return pin(read({"", b.getArrayAttr(dims)}), stage);
}

Carry &Graph::addCarry(StageId stage, AxisSet features) {
  AxisSet has = features | AxisSet{kBatch, kHead};
  return carries.emplace_back(Carry{.stage = stage,
                                    .current = placeholder(has | AxisSet{kTime}, stage),
                                    .final = placeholder(has, stage),
                                    .edge = placeholder(has, stage)});
}

Value Graph::pin(Value value, StageId stage) {
  owners[value] = stage;
  return value;
}

Value Graph::pinAlone(Value value, StageId stage) {
  alone.insert(value);
  return pin(value, stage);
}

Value Graph::pinAtEdges(Value value, StageId stage) {
  atEdges.insert(value);
  return pinAlone(value, stage);
}

Value Graph::pinToFeeder(Value value) {
  for (size_t stage = firstUse(value.getDefiningOp()->getOperands()); stage < stages.size();
       ++stage)
    if (stages[stage].access == Access::Feeder)
      return pin(value, static_cast<StageId>(stage));
  return pin(value, addParallelStage("what each token computes by itself", Access::Feeder));
}

RunningOp Graph::addRunning(Value init, Value factor, Value term, AxisSet features, bool isReverse,
                            FloatAttr period) {
  auto names = llvm::map_to_vector(features.list(), [&](Axis axis) { return axes.name(axis); });
  auto running = RunningOp::create(b, b.getF32Type(), b.getF32Type(), init, keepPrecise(term),
                                   keepPrecise(factor), b.getStrArrayAttr(names),
                                   isReverse ? b.getUnitAttr() : nullptr);
  // Placing the operands may add stages, which have to come before the three below.
  firstUse(running->getOperands());
  // Makes the carry run s ← times ⊙ s + plus from `start`.
  auto defineStep = [&](Carry &carry, Value start, Value times, Value plus) -> Carry & {
    carry.init = start;
    // The ops of a feeder stage's step are not pinned, so that other stages can repeat them.
    auto own = [&](Value x) {
      return stages[carry.stage].access == Access::Feeder ? x : pin(x, carry.stage);
    };
    Value kept = times ? own(b.mul(times, carry.current)) : carry.current;
    carry.next = plus ? own(b.add(kept, plus)) : kept;
    if (period)
      carry.next = own(b.make<WrapOp>(carry.next, period));
    return carry;
  };
  StageId summary =
      addParallelStage("what each span does to a running state", Access::Closed, isReverse);
  StageId chain = addStage({.reverse = isReverse, .overSpans = span},
                           "that state at each span's edge", Access::Closed);
  StageId body = addParallelStage("that state at each token, and what needs it",
                                  isReverse ? Access::Open : Access::Feeder, isReverse);
  // N is the recurrence run from 0, and M is the product of the factors.
  Value added = defineStep(addCarry(summary, features), b.number(0), factor, term).final;
  // Without a factor, N is a plain sum, which needs no loop. It is then wrapped only once, when it
  // has grown larger and lost some bits, so with a period this is only for 16-bit results.
  if (!factor && (!period || hasBf16Buffers()) && (features | AxisSet{kTime}).within(axes.of(term)))
    spanSums[added] = term;
  Value kept;
  if (factor)
    kept = defineStep(addCarry(summary, axes.of(factor).features()), b.number(1), factor, {}).final;
  Carry &overSpans = addCarry(chain, features), &withinSpan = addCarry(body, features);
  overSpans.final = pin(running.getFinal(), chain);
  withinSpan.current = keepPrecise(pin(running.getCurrent(), body));
  defineStep(overSpans, init, kept, added);
  defineStep(withinSpan, overSpans.edge, factor, term);
  return running;
}

Value Graph::addRestartedSum(Value atSpanEnd, Value term, AxisSet features) {
  // Placing the operands may add stages, which have to come before this one.
  StageId stage = tail;
  if (firstUse(ValueRange{atSpanEnd, keepPrecise(term)}) > tail || !stages[tail].work.reverse)
    stage = addParallelStage("a running sum, and what needs it", Access::Open, /*isReverse=*/true);
  Carry &sum = addCarry(stage, features);
  sum.init = atSpanEnd;
  sum.next = pin(b.add(keepPrecise(sum.current), term), sum.stage);
  return sum.current;
}

Value Graph::runOnlyIfNotFinite(Value ofSpan, ArrayRef<StageId> rareStages) {
  // Some spans of packed sequences are empty, and their values may never have been written.
  Value unlessEmpty = pinAtEdges(b.at({Anchor::Span, 0}, ofSpan, {}), stageOf(ofSpan));
  rare = Rare{unlessEmpty, llvm::to_vector(rareStages), makeBuffer({dim(kBatch)}, preciseType)};
  return b.isNotFinite(read(rare->sums));
}

Value Graph::keepPrecise(Value value) {
  precise.insert(value);
  return value;
}

std::optional<Axis> Graph::partialAxis(Value value) {
  auto sum = value.getDefiningOp<ContractOp>();
  StageId stage = stageOf(value);
  if (!sum || stage == kNoStage)
    return std::nullopt;
  Axis axis = axes.axis(sum.getAxis());
  bool isDivided = stage == mapStage ? mapDividesKeys && axis == mapKey &&
                                           axes.of(sum).has(kTime) && !axes.of(sum).has(mapRow)
                                     : stages[stage].work.rows == sum.getAxisAttr();
  return isDivided ? std::optional(axis) : std::nullopt;
}

StageId Graph::firstUse(ValueRange values) {
  StageId first = 0;
  for (Value value : values)
    first = std::max(first, firstUse(value));
  return first;
}

StageId Graph::firstUse(Value value, bool isShifted) {
  StageId stage = stageOf(value);
  if (stage != kNoStage) {
    bool needsBuffer = isShifted || stages[stage].access == Access::Closed || partialAxis(value);
    return needsBuffer ? stage + 1 : stage;
  }
  if (auto found = firstUses[isShifted].find(value); found != firstUses[isShifted].end())
    return found->second;
  // The value is recomputed where it is used, so it is ready as soon as its operands are.
  StageId first = 0;
  for (OpOperand &operand : value.getDefiningOp()->getOpOperands()) {
    bool isAtOtherToken = isa<AtOp>(operand.getOwner()) && operand.getOperandNumber() == 0;
    first = std::max(first, firstUse(operand.get(), isShifted || isAtOtherToken));
  }
  firstUses[isShifted][value] = first;
  return first;
}

StageId Graph::fallbackStage(StageId first) {
  if (preScanStage && first <= *preScanStage)
    return *preScanStage;
  for (StageId stage = std::max(first, tail); stage < static_cast<StageId>(stages.size()); ++stage)
    if (stages[stage].access == Access::Open)
      return stage;
  return addParallelStage("what needs a neighbouring token");
}

StageId Graph::inferStage(Operation *op) {
  if (mapStage && !isa<AtOp>(op) && needsChunk(op))
    return *mapStage;
  StageId stage = kNoStage;
  for (Value operand : op->getOperands()) {
    StageId owner = mapStage && forMap.contains(operand) ? *mapStage : stageOf(operand);
    if (owner != kNoStage && stages[owner].access == Access::Open && !alone.contains(operand))
      stage = std::max(stage, owner);
  }
  // A `rec.at` becomes a load at another token, in whichever stage uses it.
  if (stage == kNoStage || isa<AtOp>(op))
    return kNoStage;
  StageId first = firstUse(op->getOperands());
  if (first > stage ||
      llvm::any_of(op->getOperands(), [&](Value x) { return partialAxis(x).has_value(); }))
    return fallbackStage(first);
  if (!stages[stage].work.rows)
    return stage;
  if (stage == mapStage)
    return fitsMap(op) ? stage : fallbackStage(first);
  // Beside its matrix products, a chunked kernel can only work on per-token vectors along the
  // state's rows: elementwise, or by summing them.
  AxisSet touched, rows{axes.axis(stages[stage].work.rows)};
  for (Value operand : op->getOperands())
    touched = touched | axes.of(operand);
  // A block of a serial kernel holds its rows of every matrix.
  if (stages[stage].isDiagonal && isInForm(func, plan::FormKind::Serial) &&
      touched.features().size() > 1)
    return stage;
  bool fits = touched.has(kTime) && touched.features() == rows &&
              (isElementwise(op) || isa<ContractOp, TwistOp>(op));
  return fits ? stage : fallbackStage(first);
}

StageId Graph::stageOf(Value value) {
  if (auto found = owners.find(value); found != owners.end())
    return found->second;
  StageId stage = inferStage(value.getDefiningOp());
  if (suitsMatrixTail(value.getDefiningOp(), stage))
    return owners[pinAlone(value, *matrixTail)];
  owners[value] = stage;
  return stage;
}

bool Graph::suitsMatrixTail(Operation *op, StageId inferred) {
  if (!matrixTail || op->getNumRegions() != 0)
    return false;
  AxisSet touched = axes.touchedBy(op);
  auto isThere = [&](Value x) { return stageOf(x) == matrixTail; };
  return !touched.has(kTime) && touched.features().size() > 1 &&
         (inferred >= tail || (inferred == kNoStage && llvm::any_of(op->getOperands(), isThere))) &&
         firstUse(op->getOperands()) <= *matrixTail;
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

SmallVector<Value> Graph::copyStep(ScanOp scan, StageId stage, SmallVectorImpl<Carry *> &added) {
  IRMapping copies;
  for (Value state : scan.getStates()) {
    added.push_back(&addCarry(stage, axes.of(state).features()));
    copies.map(state, added.back()->current);
  }
  SmallVector<Value> yielded = copyStep(scan, copies);
  for (auto [carry, next] : llvm::zip(added, scan.getNextStates()))
    carry->next = copies.lookupOrDefault(next);
  return yielded;
}

Port Graph::makeBuffer(ArrayRef<DimAttr> dims, Type type) {
  return declareBuffer(func, axes, freshName(), dims, type);
}

Port Graph::alongSpans(Port port) {
  SmallVector<Attribute> dims(port.dims.getValue());
  dims[0] = dim(kTime, span);
  port.dims = b.getArrayAttr(dims);
  return port;
}

/// Between −π and π, f16 is off by 4e-4 on average, which is a third of what bf16 takes from the
/// turned keys anyway. Every chunked kernel reads the angles for each head, so that is worth
/// having.
Value Graph::centeredAngle(Value value) {
  constexpr double kLongestPeriod = 6.3; // just above 2π; longer ones would round more coarsely
  auto isF16 = [](InputOp x) {
    return x.getBindingAttr() && x.getBindingAttr().getDtype().isF16();
  };
  if (!storedAngles.contains(value) || !hasBf16Buffers() ||
      llvm::any_of(func.getOps<InputOp>(), isF16))
    return {};
  FloatAttr period;
  for (Operation *user : value.getUsers()) {
    auto wrap = dyn_cast<WrapOp>(user);
    if (!wrap || (period && wrap.getPeriodAttr() != period) ||
        !llvm::all_of(wrap->getUsers(), llvm::IsaPred<RotateOp>))
      return {};
    period = wrap.getPeriodAttr();
  }
  if (!period || period.getValueAsDouble() > kLongestPeriod)
    return {};
  Value half = b.number(period.getValueAsDouble() / 2);
  return b.sub(b.make<WrapOp>(b.add(value, half), period), half);
}

const Port &Graph::transfer(Value value) {
  if (auto found = transfers.find(value); found != transfers.end())
    return found->second;
  StageId stage = stageOf(value);
  const plan::Work &work = stages[stage].work;
  AxisSet has = axes.of(value);
  auto edgeOf = std::ranges::find(carries, value, &Carry::edge);
  bool isPerSpan =
      edgeOf != carries.end() || atEdges.contains(value) || (work.parallel && !has.has(kTime));
  SmallVector<DimAttr> dims = bufferDimsOf(value, axes);
  dims.front() = dim(kBatch, isPerSpan ? std::max(work.span, work.overSpans) : 0);
  // A scan holds its state as [row, key], and stores it so for the map.
  bool isChunkState = edgeOf != carries.end() && stages[stage].takesChunks;
  if (isChunkState && mapKey < mapRow)
    std::swap(dims.back(), dims[dims.size() - 2]);
  // A token's matrix has its longer axis contiguous, as a panel kernel's lanes do.
  if (SmallVector<Axis> sides = has.features().list(); has.has(kTime) && !work.rows &&
                                                       sides.size() == 2 &&
                                                       axes.size(sides[0]) > axes.size(sides[1]))
    std::swap(dims.back(), dims[dims.size() - 2]);
  std::optional<Axis> summed = partialAxis(value);
  // The parts of a scalar come before its tokens, which are contiguous.
  bool endsInTokens = dims.back().getAxis() == kTimeAxis;
  if (summed && rowsInPart != 0)
    dims.insert(endsInTokens ? dims.end() - 1 : dims.end(), dim(*summed, rowsInPart));
  bool mayRound =
      has.has(kTime) && !has.features().empty() && !precise.contains(value) && !cancels();
  mayRound |= isChunkState || (edgeOf != carries.end() && edgeOf->mayRoundEdge);
  Type element = mayRound ? vectorType : preciseType;
  Value centered = centeredAngle(value);
  Port port = makeBuffer(dims, centered ? b.getF16Type() : element);
  if (centered) {
    results[stage].push_back({centered, port});
  } else if (Value term = spanSums.lookup(value)) {
    // An output without T sums its value over the span. If the stage that computes the terms has
    // the same spans, it writes that sum itself, and the first stage of `addRunning` need not run.
    StageId producer = stageOf(term);
    bool hasSameSpans = producer != kNoStage && stages[producer].work.parallel &&
                        stages[producer].work.span == work.span;
    results[hasSameSpans ? producer : stage].push_back({term, port});
  } else if (isPerSpan && work.overSpans != 0) {
    // In a loop over spans, the state at a span's edge is the state before that step.
    results[stage].push_back({edgeOf->current, alongSpans(port)});
  } else {
    results[stage].push_back({value, port});
  }
  transfers[value] = port;
  return transfers[value];
}

StageId Graph::firstUser(Value value, function_ref<bool(StageId)> counts) {
  StageId first = INT_MAX;
  llvm::SetVector<Value> reached;
  reached.insert(value);
  for (size_t i = 0; i < reached.size(); ++i) {
    StageId stage = stageOf(reached[i]);
    if (stage != kNoStage && counts(stage))
      first = std::min(first, stage);
    for (Operation *user : reached[i].getUsers())
      if (user->getParentOp() == func) // and not in the loop that the graph was made from
        reached.insert_range(user->getResults());
  }
  return first;
}

void Graph::pinBeforeScans(Operation *op) {
  Value sum = op->getResult(0);
  StageId user = firstUser(sum, [&](StageId x) {
    StringAttr rows = stages[x].work.rows;
    if (isa<GatherOp>(op))
      return rows && !stages[x].isDiagonal;
    return x != mapStage && rows == cast<ContractOp>(op).getAxisAttr();
  });
  for (StageId stage = firstUse(sum); user != INT_MAX && stage < user; ++stage) {
    const StagePlan &candidate = stages[stage];
    if (candidate.work.parallel && !candidate.work.reverse && candidate.access != Access::Closed) {
      pinAlone(sum, stage);
      return;
    }
  }
}

Value Graph::joinScan(Value value) {
  for (auto &[stage, made] : llvm::reverse(results)) {
    StringAttr rows = stages[stage].work.rows;
    Operation *op = value.getDefiningOp();
    if (!rows || made.empty() || firstUse(value) > stage || !isa<arith::MulFOp, ContractOp>(op))
      continue;
    if (llvm::all_of(op->getOperands(), [&](Value x) {
          return (hasStage(x) || x.getDefiningOp<InputOp>()) && axes.of(x).has(kTime) &&
                 axes.of(x).features() == AxisSet{axes.axis(rows)};
        })) {
      Value joined = pin(OpBuilder(op).clone(*op)->getResult(0), stage);
      // Only users that no stage before the tail needs are certain to run after the copy.
      for (Operation *user : llvm::to_vector(value.getUsers()))
        if (user->getNumResults() == 1 &&
            firstUser(user->getResult(0), [](StageId) { return true; }) >= tail)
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
    if (sumsTokens && !hasStage(value))
      value = joinScan(value);
    // A chunked stage can write only tensors that have its row axis, since its warps divide that.
    StageId stage = stageOf(value);
    bool canWrite = stage != kNoStage && stages[stage].access == Access::Open &&
                    (!stages[stage].work.rows || wanted.has(axes.axis(stages[stage].work.rows)));
    if (mapStage && mapWrites(value, wanted))
      stage = *mapStage;
    else if (!canWrite || stage == mapStage)
      stage = fallbackStage(firstUse(value));
    const plan::Work &work = stages[stage].work;
    bool isPerSpan = sumsTokens && work.parallel;
    if (contributions.values.size() == 1 && AxisSet{kBatch, kHead}.within(wanted) && !isGrouped &&
        !isPerSpan) {
      results[stage].push_back({value, port});
      if (servesAsBuffer(port, value))
        transfers[value] = port;
      continue;
    }
    // On the CPU, a call takes one head.
    if (stage == mapStage && isGrouped && rowsInPart != 0 &&
        AxisSet{kTime, mapKey}.within(wanted) && !mapDividesKeys) {
      parts.push_back(sumStrips(pin(value, stage), contributions));
      continue;
    }
    // Each block writes its own partial sum: one for each sequence or span, and each head or strip.
    SmallVector<DimAttr> dims{dim(kBatch, isPerSpan ? work.span : 0)};
    for (Axis axis : ((wanted | AxisSet{kHead}) - AxisSet{kBatch}).list())
      dims.push_back(dim(axis, axis == kHead && !wanted.has(kHead) && strip > 1 ? strip : 0));
    bool mayRound =
        wanted.has(kTime) && !wanted.features().empty() && port.binding.getDtype().isBF16();
    parts.push_back(makeBuffer(dims, mayRound && !cancels() ? vectorType : preciseType));
    results[stage].push_back({value, parts.back()});
  }
  return parts;
}

} // namespace recurc
