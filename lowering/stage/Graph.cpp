// Which stage makes each value, and how it gets to the others.
#include "lowering/stage/Graph.h"

#include "lowering/Frame.h"
#include "lowering/Types.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {

namespace {

/// The tokens' outputs and some of their inputs have 16 bits.
bool isDueSixteenBits(FuncOp func) {
  auto widths = [&](auto ops) {
    SmallVector<int> found;
    for (Operation *op : ops)
      if (BoundTensor(op).dim(kTimeAxis))
        found.push_back(bytesOf(BoundTensor(op).binding.getDtype()));
    return found;
  };
  SmallVector<int> outputs = widths(func.getOps<OutputOp>());
  return !outputs.empty() && *llvm::max_element(outputs) == 2 &&
         llvm::is_contained(widths(func.getOps<InputOp>()), 2);
}

} // namespace

Value Port::createInput(OpBuilder &b, Location location) const {
  return InputOp::create(b, location, b.getF32Type(), name, dims, nullptr, nullptr, nullptr,
                         nullptr, nullptr, binding);
}

Graph::Graph(FuncOp func, bool isDouble, Plan &plan)
    : func(func), axes(func), b(findRecurrence(func), axes),
      real(isDouble ? b.getF64Type() : b.getF32Type()),
      tile(!isDouble && isDueSixteenBits(func) ? b.getBF16Type() : real), plan(plan),
      strip(Stage::of(func).strip) {
  b.setInsertionPointToEnd(func.getBody());
}

int Graph::addStage(Stage rules, std::string purpose, bool isClosed) {
  rules.strip = strip;
  stages.push_back({rules, std::move(purpose), isClosed});
  return static_cast<int>(stages.size()) - 1;
}

DimAttr Graph::dim(Axis axis, int block) {
  return DimAttr::get(b.getContext(), axes.name(axis), "", false, false, block);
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

int Graph::infer(Operation *op) {
  int stage = -1, last = static_cast<int>(stages.size()) - 1;
  for (Value operand : op->getOperands())
    if (int owner = stageOf(operand); owner >= 0 && !stages[owner].isClosed)
      stage = std::max(stage, partialAxis(operand) ? last : owner);
  if (stage < 0 || !stages[stage].rules.rows)
    return stage;
  // A chunked stage takes elementwise work on a token's rows, and their sum.
  AxisSet touched, rows{axes.axis(stages[stage].rules.rows)};
  for (Value operand : op->getOperands())
    touched = touched | axes.of(operand);
  bool fits = touched.has(kTime) && touched.features() == rows &&
              (isElementwise(op) || isa<ContractOp>(op));
  return fits ? stage : last;
}

int Graph::stageOf(Value value) {
  if (auto found = owners.find(value); found != owners.end())
    return found->second;
  int stage = infer(value.getDefiningOp());
  return owners[value] = stage;
}

void Graph::contribute(Value value, const Port &port) {
  auto tensor =
      llvm::find_if(tensors, [&](const Contributions &x) { return x.port.name == port.name; });
  if (tensor == tensors.end())
    tensor = tensors.insert(tensor, {port});
  tensor->values.push_back(value);
}

Port Graph::makeTemporary(ArrayRef<DimAttr> dims, Type type) {
  // A spec's names cannot start like this.
  Temporary temporary{.name = "~" + std::to_string(plan.temporaries.size()),
                      .elementBytes = bytesOf(type),
                      .firstStep = INT_MAX};
  bool hasTokens = llvm::any_of(dims, [](DimAttr x) { return x.getAxis() == kTimeAxis; });
  for (DimAttr entry : dims) {
    Axis axis = axes.axis(entry.getAxis());
    int block = std::max(entry.getBlock(), 1);
    temporary.axes.push_back(entry.getAxis().str());
    temporary.shape.push_back(axis >= kFirstFeature
                                  ? Count{"", llvm::divideCeilSigned(axes.size(axis), block)}
                              : axis != kBatch ? Count{entry.getAxis().str(), block}
                                               : Count{block > 1   ? kSpanCount
                                                       : hasTokens ? kRowCount
                                                                   : kSequenceCount,
                                                       block});
  }
  bool endsInFeature = temporary.shape.back().size.empty();
  auto alignment = static_cast<int>(std::gcd(16, bytesOf(type) * temporary.shape.back().divisor));
  plan.temporaries.push_back(temporary);
  return {temporary.name, b.getArrayAttr(SmallVector<Attribute>(dims)),
          BindingAttr::get(b.getContext(), type, dims.back().getAxis(),
                           endsInFeature ? alignment : bytesOf(type), endsInFeature)};
}

const Port &Graph::transfer(Value value) {
  if (auto found = transfers.find(value); found != transfers.end())
    return found->second;
  int stage = stageOf(value);
  AxisSet has = axes.of(value);
  auto edgeOf = std::ranges::find(carries, value, &Carry::edge);
  bool isPerSpan = edgeOf != carries.end() || (stages[stage].rules.parallel && !has.has(kTime));
  SmallVector<DimAttr> dims{dim(kBatch, isPerSpan ? stages[stage].rules.span : 0)};
  for (Axis axis : ((has | AxisSet{kHead}) - AxisSet{kBatch}).list())
    dims.push_back(dim(axis));
  if (std::optional<Axis> summed = partialAxis(value); summed && rowsInPart != 0)
    dims.push_back(dim(*summed, rowsInPart));
  bool isTile = has.has(kTime) && !has.features().empty() && !precise.contains(value);
  Port port = makeTemporary(dims, isTile ? tile : real);
  results[stage].push_back({value, port});
  return transfers[value] = port;
}

SmallVector<Port> Graph::route(const Contributions &contributions) {
  const Port &port = contributions.port;
  AxisSet wanted = axes.of(port.dims);
  bool isGrouped = llvm::any_of(port.dims.getAsRange<DimAttr>(),
                                [](DimAttr x) { return !x.getGroup().empty(); });
  SmallVector<Port> parts;
  for (Value value : contributions.values) {
    int stage = stageOf(value);
    bool sumsTokens = axes.of(value).has(kTime) && !wanted.has(kTime);
    if (stage < 0 || stages[stage].isClosed ||
        (stages[stage].rules.rows &&
         (sumsTokens || !wanted.has(axes.axis(stages[stage].rules.rows)))))
      stage = static_cast<int>(stages.size()) - 1;
    const Stage &rules = stages[stage].rules;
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
    parts.push_back(makeTemporary(dims, isTile ? tile : real));
    results[stage].push_back({value, parts.back()});
  }
  return parts;
}

} // namespace recurc
