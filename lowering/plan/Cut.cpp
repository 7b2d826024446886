// Copies each stage's part of the graph into a function. The last stage goes first: when it meets a
// value of an earlier stage, it asks for a buffer, which adds that value to the earlier stage's
// results.
#include "lowering/plan/Graph.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {
namespace {

SmallVector<StringRef> tensorsOf(FuncOp func) {
  SmallVector<StringRef> names;
  for (Operation &op : *func.getBody())
    if (isa<InputOp, OutputOp>(op))
      names.push_back(op.getAttrOfType<StringAttr>("name"));
  return names;
}

} // namespace

/// Builds one stage's function, by copying the ops that its results need.
class Graph::Extractor {
public:
  Extractor(Graph &graph, StageId stage)
      : graph(graph), stage(stage), func(graph.startFunction(graph.stages[stage].work)),
        b(OpBuilder::atBlockEnd(func.getBody())) {}

  FuncOp run() {
    const std::vector<Result> &results = graph.results[stage];
    if (auto conv = dyn_cast<ConvOp>(findRecurrence(graph.func))) {
      copy(conv.getOutput());
      for (const Result &result : results)
        result.port.createOutput(b, copy(result.value));
      return func;
    }
    for (const Result &result : results)
      findCarries(result.value);
    // A replaying stage keeps even its unused carries, since `Work::replayed` counts them.
    SmallVector<const Carry *> loopCarries;
    for (const Carry &carry : graph.carries)
      if (needed.contains(&carry) ||
          (carry.stage == stage && graph.stages[stage].work.replayed != 0))
        loopCarries.push_back(&carry);
    SmallVector<Value> inits, yielded;
    SmallVector<Attribute> stateAxes;
    for (const Carry *carry : loopCarries) {
      inits.push_back(copy(carry->init));
      stateAxes.push_back(
          b.getStrArrayAttr(llvm::map_to_vector(graph.axes.of(carry->final).features().list(),
                                                [&](Axis axis) { return graph.axes.name(axis); })));
    }
    auto isPerToken = [&](const Result &x) { return graph.axes.of(x.value).has(kTime); };
    Location location = findRecurrence(graph.func)->getLoc();
    SmallVector<Type> types(loopCarries.size() + llvm::count_if(results, isPerToken),
                            b.getF32Type());
    Operation *scan = nullptr;
    if (graph.stages[stage].takesChunks)
      scan = chunk::LoopOp::create(b, location, types, inits, b.getArrayAttr(stateAxes));
    else
      scan = ScanOp::create(b, location, types, inits, b.getArrayAttr(stateAxes));
    Block *body = b.createBlock(&scan->getRegion(0));
    std::map<Pick, IRMapping> outside = copiesAt;
    for (const Carry *carry : loopCarries)
      copies.map(carry->current, body->addArgument(b.getF32Type(), location));
    for (const Carry *carry : loopCarries)
      yielded.push_back(copy(carry->next));
    for (const Result &result : llvm::make_filter_range(results, isPerToken))
      yielded.push_back(copy(result.value));
    YieldOp::create(b, location, yielded);

    // The copies inside the loop are out of scope after it.
    for (auto &[token, mapping] : copiesAt)
      mapping = outside[token];
    b.setInsertionPointAfter(scan);
    for (auto [carry, final] : llvm::zip(loopCarries, scan->getResults()))
      copies.map(SmallVector{carry->final, carry->edge}, SmallVector<Value>(2, final));
    size_t next = loopCarries.size();
    for (const Result &result : results) {
      if (isPerToken(result)) {
        result.port.createOutput(b, scan->getResult(next));
        ++next;
      } else {
        result.port.createOutput(b, copy(result.value));
      }
    }
    return func;
  }

private:
  /// In the map, a chunk's state is the one that its scan has saved.
  Value savedOr(Value value) {
    auto carry = std::ranges::find(graph.carries, value, &Carry::current);
    bool isSaved = stage == graph.mapStage && carry != graph.carries.end() &&
                   graph.stages[carry->stage].takesChunks;
    return isSaved ? carry->edge : value;
  }

  /// Whether this stage reads the value from a buffer, instead of computing it. A value that had no
  /// stage when this one came to use it may since have been pinned to a later one. It is then
  /// computed in both.
  bool comesFromBuffer(Value value) {
    StageId owner = graph.stageOf(value);
    if (owner == kNoStage || owner >= stage)
      return false;
    const plan::Work &work = graph.stages[stage].work;
    bool rerunsFeeder = graph.stages[owner].access == Access::Feeder &&
                        value.getDefiningOp<RunningOp>() && work.parallel && !work.reverse &&
                        work.span == graph.stages[owner].work.span;
    return !rerunsFeeder;
  }

  /// Adds to `needed` the carries that this stage has to run to compute the value.
  void findCarries(Value value) {
    if (comesFromBuffer(savedOr(value)) || seen.contains(value))
      return;
    seen.insert(value);
    for (const Carry &carry : graph.carries) {
      bool isThisCarry = llvm::is_contained({carry.current, carry.final, carry.edge}, value);
      if (isThisCarry && !needed.contains(&carry)) {
        needed.insert(&carry);
        findCarries(carry.next);
      }
    }
    // The first operand of a `rec.at` is read from memory at another token, so it needs no carry.
    Operation *op = value.getDefiningOp();
    for (Value operand : op->getOperands().drop_front(isa<AtOp>(op) ? 1 : 0))
      findCarries(operand);
  }

  /// The function's one `rec.input` for this tensor at this token.
  Value input(Port port, Pick token) {
    port.dims = b.getArrayAttr(
        llvm::map_to_vector(port.dims.getAsRange<DimAttr>(), [&](DimAttr dim) -> Attribute {
          StringRef picked = token.anchor == Anchor::Span ? kBatchAxis : kTimeAxis;
          return dim.getAxis() == picked ? dim.picking(token) : dim;
        }));
    Value &value = inputs[{port.name, port.dims.getAsOpaquePointer()}];
    OpBuilder top = OpBuilder::atBlockBegin(func.getBody());
    if (!value)
      value = port.createInput(top, func.getLoc());
    return value;
  }

  /// Reads a value from its buffer. A sum that was stored as partial sums is finished here, along a
  /// feature axis that is added to the function for them.
  Value receive(Value value, Pick token) {
    Port port = graph.transfer(value);
    if (graph.stages[stage].work.overSpans != 0 && graph.stageOf(value) == stage - 1)
      port = graph.alongSpans(port);
    std::optional<Axis> summed = graph.partialAxis(value);
    if (!summed || graph.rowsInPart == 0)
      return input(port, token);
    std::string parts = (graph.axes.name(*summed) + kPartsSuffix).str();
    if (!llvm::is_contained(func.getFeatureAxes(), b.getStringAttr(parts))) {
      SmallVector<Attribute> names(func.getFeatureAxes().getValue());
      SmallVector<int64_t> sizes(func.getFeatureSizes());
      names.push_back(b.getStringAttr(parts));
      sizes.push_back(llvm::divideCeilSigned(graph.axes.size(*summed), graph.rowsInPart));
      func.setFeatureAxesAttr(b.getArrayAttr(names));
      func.setFeatureSizes(sizes);
    }
    SmallVector<Attribute> dims(port.dims.getValue());
    std::ranges::replace(dims, graph.dim(*summed, graph.rowsInPart),
                         DimAttr::plain(b.getContext(), parts));
    port.dims = b.getArrayAttr(dims);
    return ReduceOp::create(b, value.getLoc(), b.getF32Type(), Reduction::Sum, input(port, token),
                            parts);
  }

  /// A `rec.at` becomes: the sequence has that token ? the input there : the fallback.
  Value copyAt(AtOp op, Pick token) {
    Location location = op.getLoc();
    Value exists = HasTokenOp::create(b, location, b.getF32Type(), token.anchor, token.distance);
    Value zero = ConstantOp::create(b, location, b.getF32Type(), b.getF64FloatAttr(0));
    Value condition = arith::CmpFOp::create(b, location, arith::CmpFPredicate::OGT, exists, zero);
    Value found = copy(op.getInput(), token);
    return arith::SelectOp::create(b, location, condition, found, copy(op.getFallback()));
  }

  /// For a `rec.shift`: repeats the ops that compute a value of the new function, on inputs that
  /// are read at other entries.
  Value shift(Value value, ShiftOp how, IRMapping &shifted) {
    if (shifted.contains(value))
      return shifted.lookup(value);
    Operation *op = value.getDefiningOp();
    if (AxisAnalysis axes(func); !axes.of(value).has(axes.axis(how.getAlong())))
      return value;
    if (isa<InputOp>(op)) {
      BoundTensor tensor(op);
      SmallVector<Attribute> dims(tensor.dims.getValue());
      DimAttr dim = tensor.dim(how.getAlong());
      std::ranges::replace(dims, dim, dim.picking({Anchor::Current, how.getDistance()}));
      OpBuilder top = OpBuilder::atBlockBegin(func.getBody());
      return Port{tensor.name, b.getArrayAttr(dims), tensor.binding}.createInput(top, op->getLoc());
    }
    for (Value operand : op->getOperands())
      shifted.map(operand, shift(operand, how, shifted));
    return b.clone(*op, shifted)->getResult(0);
  }

  /// Copies the ops that compute a value at a token. For a token other than the current one, it
  /// repeats those ops on tensors and buffers that are read at that token.
  Value copy(Value value, Pick token = {}) {
    bool isEdge = std::ranges::find(graph.carries, value, &Carry::edge) != graph.carries.end();
    if (!graph.axes.of(value).has(kTime) && !isEdge)
      token = {};
    IRMapping &known = copiesAt[token];
    if (known.contains(value))
      return known.lookup(value);
    Operation *op = value.getDefiningOp();
    Value result;
    bool isInBuffer = graph.hasStage(value) && graph.stageOf(value) <= stage;
    if (token == Pick() ? comesFromBuffer(savedOr(value)) : isInBuffer) {
      result = receive(savedOr(value), token);
    } else if (auto tensor = dyn_cast<InputOp>(op)) {
      result = input({tensor.getName().str(), tensor.getDims(), tensor.getBindingAttr()}, token);
    } else if (auto at = dyn_cast<AtOp>(op)) {
      result = copyAt(at, token.then(at.getPick()));
    } else if (auto moved = dyn_cast<ShiftOp>(op)) {
      IRMapping shifted;
      result = shift(copy(moved.getInput(), token), moved, shifted);
    } else if (isa<DetachOp>(op)) {
      result = copy(op->getOperand(0), token);
    } else {
      for (Value operand : op->getOperands())
        known.map(operand, copy(operand, token));
      result = b.clone(*op, known)->getResult(cast<OpResult>(value).getResultNumber());
    }
    known.map(value, result);
    return result;
  }

  Graph &graph;
  StageId stage;
  FuncOp func;
  OpBuilder b;
  std::map<Pick, IRMapping> copiesAt;
  IRMapping &copies = copiesAt[{}];
  std::map<std::pair<std::string, const void *>, Value> inputs;
  DenseSet<Value> seen;
  DenseSet<const Carry *> needed;
};

FuncOp Graph::startFunction(plan::Work work) {
  OpBuilder outside(func);
  auto copy = cast<FuncOp>(outside.cloneWithoutRegions(*func));
  copy.getRegion().emplaceBlock();
  work.applyTo(copy);
  // A chunked stage writes buffers, whose types do not say how accurate the caller's results are.
  // This attribute tells `plan-assign-precision` whether 16-bit operands are enough.
  if (work.rows && hasBf16Buffers())
    copy->setAttr(plan::kNarrowAttribute, outside.getUnitAttr());
  else if (work.rows)
    copy->removeAttr(plan::kNarrowAttribute);
  return copy;
}

StageFunction Graph::makeTotal(const Port &port, ArrayRef<Port> parts) {
  FuncOp total = startFunction({});
  total.removeStripAttr();
  OpBuilder inside = OpBuilder::atBlockEnd(total.getBody());
  auto inputs = llvm::map_to_vector(
      parts, [&](const Port &part) -> Value { return part.createInput(inside, func.getLoc()); });
  port.createOutput(inside, TotalOp::create(inside, func.getLoc(), inside.getF32Type(), inputs));
  return {total, "the sum of " + port.name};
}

/// Finding a phase takes three launches, and the angles are no larger than the keys. The two passes
/// know nothing of each other but the size of their residuals. So there must be only one such
/// buffer, in a function that is the caller's whole spec.
void Graph::keepAngles() {
  if (storedAngles.size() != 1 || !transfers.contains(storedAngles.front()) || !isWholeSpec(func))
    return;
  for (auto buffer : func->getBlock()->getOps<plan::BufferOp>())
    if (buffer.getName() == transfers[storedAngles.front()].name)
      buffer.setResidual(true);
}

SmallVector<StageFunction> Graph::cut() {
  SmallVector<StageFunction> totals, functions;
  auto routeTensors = [&](bool hasTokens) {
    for (const Contributions &tensor : tensors) {
      if (axes.of(tensor.port.dims).has(kTime) != hasTokens)
        continue;
      SmallVector<Port> parts = route(tensor);
      if (!parts.empty())
        totals.push_back(makeTotal(tensor.port, parts));
    }
  };
  for (Operation &op : *func.getBody())
    if (isa<ContractOp, GatherOp>(op) && !hasStage(op.getResult(0)) &&
        axes.of(op.getResult(0)).has(kTime))
      pinBeforeScans(&op);
  // The tensors with the axis T decide which scans run, and `joinScan` has to know that.
  routeTensors(/*hasTokens=*/true);
  for (ContractOp sum : llvm::to_vector(func.getOps<ContractOp>()))
    if (!hasStage(sum))
      joinScan(sum);
  routeTensors(/*hasTokens=*/false);
  // A total runs right after the last stage that writes one of its parts, if a later stage could
  // reuse those buffers' memory for vectors of tokens. Otherwise it runs at the end, beside the
  // last stage. The lists are built backwards.
  SmallVector<StageFunction> lastTotals;
  bool isMemoryWanted = false, hasRareStage = false;
  for (StageId stage = static_cast<StageId>(stages.size()) - 1; stage >= 0; --stage) {
    if (hasRareStage && stage == stageOf(rare->ofSpan))
      functions.push_back(
          {makeTotal(rare->sums, transfer(rare->ofSpan)).func, "the sequences that have a NaN"});
    if (results[stage].empty())
      continue;
    for (StageFunction &total : totals) {
      if (total.func && llvm::any_of(results[stage], [&](const Result &x) {
            return llvm::is_contained(tensorsOf(total.func), x.port.name);
          }))
        (isMemoryWanted ? functions : lastTotals).push_back(std::exchange(total, {}));
    }
    isMemoryWanted |= llvm::any_of(results[stage], [&](const Result &x) {
      AxisSet has = axes.of(x.port.dims);
      return plan::isBufferName(x.port.name) && has.has(kTime) && !has.features().empty();
    });
    bool isChunked = stage == matrixStage || (stages[stage].work.rows && !stages[stage].isDiagonal);
    functions.push_back({Extractor(*this, stage).run(), stages[stage].purpose, isChunked});
    if (rare && llvm::is_contained(rare->stages, stage)) {
      functions.back().func->setAttr(plan::kRepeatedAttribute, b.getStringAttr(rare->sums.name));
      hasRareStage = true;
    }
  }
  keepAngles();
  std::ranges::reverse(functions);
  llvm::append_range(functions, llvm::reverse(lastTotals));
  for (StageFunction &function : functions)
    function.func->moveBefore(func);
  return functions;
}

} // namespace recurc
