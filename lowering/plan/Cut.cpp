// Copies each stage's part of the graph into a function. The last stage goes first, since it tells
// the earlier ones what to write.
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

class Graph::Extractor {
public:
  Extractor(Graph &graph, int stage)
      : graph(graph), stage(stage), func(graph.startFunction(graph.stages[stage].rules)),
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
    SmallVector<const Carry *> own;
    for (const Carry &carry : graph.carries)
      if (needed.contains(&carry) ||
          (carry.stage == stage && graph.stages[stage].rules.replayed != 0))
        own.push_back(&carry);
    SmallVector<Value> inits, yielded;
    SmallVector<Attribute> stateAxes;
    for (const Carry *carry : own) {
      inits.push_back(copy(carry->init));
      stateAxes.push_back(
          b.getStrArrayAttr(llvm::map_to_vector(graph.axes.of(carry->final).features().list(),
                                                [&](Axis axis) { return graph.axes.name(axis); })));
    }
    auto isOfTokens = [&](const Result &x) { return graph.axes.of(x.value).has(kTime); };
    Location location = findRecurrence(graph.func)->getLoc();
    auto scan = ScanOp::create(
        b, location,
        SmallVector<Type>(own.size() + llvm::count_if(results, isOfTokens), b.getF32Type()), inits,
        b.getArrayAttr(stateAxes));
    Block *body = b.createBlock(&scan.getRegion());
    std::map<Pick, IRMapping> outside = copiesAt;
    for (const Carry *carry : own)
      copies.map(carry->current, body->addArgument(b.getF32Type(), location));
    for (const Carry *carry : own)
      yielded.push_back(copy(carry->next));
    for (const Result &result : llvm::make_filter_range(results, isOfTokens))
      yielded.push_back(copy(result.value));
    YieldOp::create(b, location, yielded);

    for (auto &[token, mapping] : copiesAt)
      mapping = outside[token];
    b.setInsertionPointAfter(scan);
    for (auto [carry, final] : llvm::zip(own, scan.getResults()))
      copies.map(SmallVector{carry->final, carry->edge}, SmallVector<Value>(2, final));
    size_t next = own.size();
    for (const Result &result : results)
      result.port.createOutput(b, isOfTokens(result) ? scan.getResult(next++) : copy(result.value));
    return func;
  }

private:
  /// Whether the value reaches this stage through a buffer. A value that needs no state may be
  /// pinned to a stage after this one has been given a use of it. This stage then computes it for
  /// itself.
  bool isForeign(Value value) {
    int owner = graph.stageOf(value);
    const plan::Work &rules = graph.stages[stage].rules;
    return owner >= 0 && owner < stage &&
           !(graph.stages[owner].access == Access::Feeder && value.getDefiningOp<RunningOp>() &&
             rules.parallel && !rules.reverse);
  }

  void findCarries(Value value) {
    if (isForeign(value) || !seen.insert(value).second)
      return;
    for (const Carry &carry : graph.carries)
      if (llvm::is_contained({carry.current, carry.final, carry.edge}, value) &&
          needed.insert(&carry).second)
        findCarries(carry.next);
    // Another token's value comes through memory.
    Operation *op = value.getDefiningOp();
    for (Value operand : op->getOperands().drop_front(isa<AtOp>(op) ? 1 : 0))
      findCarries(operand);
  }

  Value input(Port port, Pick token) {
    port.dims = b.getArrayAttr(
        llvm::map_to_vector(port.dims.getAsRange<DimAttr>(), [&](DimAttr dim) -> Attribute {
          return dim.getAxis() == kTimeAxis ? dim.picking(token) : dim;
        }));
    Value &value = inputs[{port.name, port.dims.getAsOpaquePointer()}];
    OpBuilder top = OpBuilder::atBlockBegin(func.getBody());
    if (!value)
      value = port.createInput(top, func.getLoc());
    return value;
  }

  /// The parts of a partial sum lie along an axis that this function gains for them.
  Value receive(Value value, Pick token) {
    Port port = graph.transfer(value);
    if (graph.stages[stage].rules.overSpans != 0 && graph.stageOf(value) == stage - 1)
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

  Value copyAt(AtOp op, Pick token) {
    Location location = op.getLoc();
    Value exists = HasTokenOp::create(b, location, b.getF32Type(), token.anchor, token.distance);
    Value zero = ConstantOp::create(b, location, b.getF32Type(), b.getF64FloatAttr(0));
    Value condition = arith::CmpFOp::create(b, location, arith::CmpFPredicate::OGT, exists, zero);
    Value found = copy(op.getInput(), token);
    return arith::SelectOp::create(b, location, condition, found, copy(op.getFallback()));
  }

  /// A value at another token is computed from tensors that are read there.
  Value copy(Value value, Pick token = {}) {
    if (!graph.axes.of(value).has(kTime))
      token = {};
    IRMapping &known = copiesAt[token];
    if (known.contains(value))
      return known.lookup(value);
    Operation *op = value.getDefiningOp();
    Value result;
    bool isInBuffer = graph.stageOf(value) >= 0 && graph.stageOf(value) <= stage;
    if (token == Pick() ? isForeign(value) : isInBuffer) {
      result = receive(value, token);
    } else if (auto tensor = dyn_cast<InputOp>(op)) {
      result = input({tensor.getName().str(), tensor.getDims(), tensor.getBindingAttr()}, token);
    } else if (auto at = dyn_cast<AtOp>(op)) {
      result = copyAt(at, token.then(at.getPick()));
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
  int stage;
  FuncOp func;
  OpBuilder b;
  std::map<Pick, IRMapping> copiesAt;
  IRMapping &copies = copiesAt[{}];
  std::map<std::pair<std::string, const void *>, Value> inputs;
  DenseSet<Value> seen;
  DenseSet<const Carry *> needed;
};

FuncOp Graph::startFunction(plan::Work rules) {
  OpBuilder outside(func);
  auto copy = cast<FuncOp>(outside.cloneWithoutRegions(*func));
  copy.getRegion().emplaceBlock();
  rules.applyTo(copy);
  // A scan's own outputs are buffers, whose types do not say how accurate the call has to be.
  if (rules.rows && isNarrow())
    copy->setAttr(plan::kNarrowAttribute, outside.getUnitAttr());
  else if (rules.rows)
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

SmallVector<StageFunction> Graph::cut() {
  SmallVector<StageFunction> totals, functions;
  // Tensors with tokens go first, since they decide which scans run.
  auto routeTensors = [&](bool hasTokens) {
    for (const Contributions &tensor : tensors)
      if (axes.of(tensor.port.dims).has(kTime) == hasTokens)
        if (SmallVector<Port> parts = route(tensor); !parts.empty())
          totals.push_back(makeTotal(tensor.port, parts));
  };
  for (ContractOp sum : func.getOps<ContractOp>())
    if (stageOf(sum) < 0 && axes.of(sum).has(kTime))
      keepFromScans(sum);
  routeTensors(true);
  for (ContractOp sum : llvm::to_vector(func.getOps<ContractOp>()))
    if (stageOf(sum) < 0)
      joinScan(sum);
  routeTensors(false);
  for (int stage = static_cast<int>(stages.size()) - 1; stage >= 0; --stage) {
    if (results[stage].empty())
      continue;
    // A sum follows its last part at once, which frees that memory for the next stage.
    for (StageFunction &total : totals) {
      if (total.func && llvm::any_of(results[stage], [&](const Result &x) {
            return llvm::is_contained(tensorsOf(total.func), x.port.name);
          }))
        functions.push_back(std::exchange(total, {}));
    }
    functions.push_back({Extractor(*this, stage).run(), stages[stage].purpose,
                         stage == matrixStage || stages[stage].rules.rows});
  }
  std::ranges::reverse(functions);
  for (StageFunction &function : functions)
    function.func->moveBefore(func);
  return functions;
}

} // namespace recurc
