#include "lowering/backward/Backward.h"

#include "lowering/rec/Passes.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {
namespace {

std::string gradientName(StringRef tensor) { return std::string(kGradientPrefix) + tensor.str(); }

} // namespace

Backward::Backward(FuncOp func, const Signature &signature, const CompileOptions &options,
                   Plan &plan)
    : graph(func, options.doublePrecision, plan), scan(dyn_cast<ScanOp>(findRecurrence(func))),
      signature(signature) {
  for (auto input : func.getOps<InputOp>())
    if (signature.tensors.contains(gradientName(input.getName())))
      wanted.push_back(input);
}

Value Backward::gradientOf(OutputOp output) {
  return graph.read({gradientName(output.getName()), output.getDims(), output.getBindingAttr()});
}

FailureOr<SmallVector<Value>> Backward::seedFinalStates(ValueRange finals) {
  for (auto [result, final] : llvm::zip(findRecurrence(graph.func)->getResults(), finals))
    if (result != final)
      result.replaceAllUsesWith(final);
  Adjoints &adjoints = outside.emplace_back(
      graph, llvm::to_vector_of<Value>(llvm::concat<Value>(wanted, llvm::to_vector(finals))));
  for (auto output : llvm::to_vector(graph.func.getOps<OutputOp>()))
    if (AxisSet has = graph.axes.of(output.getDims()); !has.has(kTime))
      adjoints.add(output.getValue(), gradientOf(output), has);
  if (failed(adjoints.sweep()))
    return failure();
  return llvm::map_to_vector(finals,
                             [&](Value final) { return graph.b.orZero(adjoints.of(final)); });
}

Adjoints Backward::seedTokens(ValueRange outputs, ValueRange states) {
  SmallVector<Value> sources = wanted;
  llvm::append_range(sources, states);
  Adjoints adjoints(graph, sources);
  for (auto [value, result] : llvm::zip(outputs, scan.getOutputs()))
    for (Operation *user : result.getUsers())
      adjoints.add(value, gradientOf(cast<OutputOp>(user)),
                   graph.axes.of(cast<OutputOp>(user).getDims()));
  return adjoints;
}

LogicalResult Backward::finish(const Adjoints &ofTokens, ValueRange ofInitialStates) {
  Adjoints &adjoints = outside.emplace_back(graph, wanted);
  for (auto [init, adjoint] : llvm::zip(scan.getInits(), ofInitialStates))
    adjoints.add(init, adjoint, graph.axes.of(adjoint));
  if (failed(adjoints.sweep()))
    return failure();
  handIn(ofTokens);
  return success();
}

void Backward::handIn(const Adjoints &ofTokens) {
  for (Value value : wanted) {
    auto input = value.getDefiningOp<InputOp>();
    std::string name = gradientName(input.getName());
    Port port{name, input.getDims(),
              bindingAttribute(signature.tensors.at(name), value.getContext())};
    Value perToken = ofTokens.of(value), once;
    for (const Adjoints &sweep : outside)
      if (Value term = sweep.of(value)) {
        Value &sum = graph.axes.of(term).has(kTime) ? perToken : once;
        sum = graph.b.add(sum, term);
      }
    if (perToken)
      graph.contribute(perToken, port);
    if (once || !perToken)
      graph.contribute(graph.b.orZero(once), port);
  }
}

LogicalResult Backward::convolve() {
  constexpr int kSpan = 128;
  auto conv = cast<ConvOp>(findRecurrence(graph.func));
  graph.addStage({.span = kSpan, .parallel = true}, "the gradients");
  FailureOr<SmallVector<Value>> seed = seedFinalStates(conv.getFinalState());
  SmallVector<Value> sources = wanted;
  sources.push_back(conv.getOutput());
  Adjoints ofTokens(graph, sources);
  for (auto output : llvm::to_vector(graph.func.getOps<OutputOp>()))
    if (AxisSet has = graph.axes.of(output.getDims()); has.has(kTime))
      ofTokens.add(output.getValue(), gradientOf(output), has);
  if (failed(seed) || failed(ofTokens.sweep()))
    return failure();

  Type f32 = graph.b.getF32Type();
  Value ofOutput = graph.b.orZero(ofTokens.of(conv.getOutput()));
  auto adjoint =
      ConvAdjointOp::create(graph.b, f32, f32, f32, conv.getOutput(), seed->front(), ofOutput);
  for (auto [operand, term] : llvm::zip(conv->getOperands(), adjoint->getResults())) {
    Adjoints &adjoints = outside.emplace_back(graph, wanted);
    adjoints.add(operand, term, graph.axes.of(term));
    if (failed(adjoints.sweep()))
      return failure();
  }
  handIn(ofTokens);
  return success();
}

LogicalResult Backward::replay() {
  // Small states are saved often enough for a span's values to stay on the chip.
  int span = Stage::of(graph.func).strip > 1 ? 16 : 32;
  auto count = static_cast<int>(scan.getInits().size());
  int saving = graph.addStage({.span = span}, "the state at each span's start");
  int reversing =
      graph.addStage({.reverse = true, .span = span, .replayed = count}, "the gradients");

  // Returns the copies of the step's outputs.
  auto copyStep = [&](int stage, SmallVector<Carry *> &carries) {
    IRMapping copies;
    for (Value state : scan.getStates()) {
      carries.push_back(&graph.addCarry(stage, graph.axes.of(state).features()));
      copies.map(state, carries.back()->current);
    }
    for (Operation &op : scan.getBody()->without_terminator())
      graph.b.clone(op, copies);
    for (auto [carry, next] : llvm::zip(carries, scan.getNextStates()))
      carry->next = copies.lookupOrDefault(next);
    return llvm::map_to_vector(scan.getYieldedOutputs(),
                               [&](Value x) { return copies.lookupOrDefault(x); });
  };
  auto each = [](ArrayRef<Carry *> carries, Value Carry::*field) {
    return llvm::map_to_vector(carries, [&](Carry *carry) { return carry->*field; });
  };
  SmallVector<Carry *> saved, replayed, carried;
  copyStep(saving, saved);
  SmallVector<Value> outputs = copyStep(reversing, replayed);
  FailureOr<SmallVector<Value>> seeds = seedFinalStates(each(saved, &Carry::final));
  if (failed(seeds))
    return failure();

  Adjoints adjoints = seedTokens(outputs, each(replayed, &Carry::current));
  for (int i = 0; i < count; ++i) {
    AxisSet has = graph.axes.of(saved[i]->final);
    saved[i]->init = scan.getInits()[i];
    replayed[i]->init = saved[i]->edge;
    carried.push_back(&graph.addCarry(reversing, has.features()));
    carried[i]->init = (*seeds)[i];
    adjoints.add(replayed[i]->next, carried[i]->current, has);
  }
  if (failed(adjoints.sweep()))
    return failure();
  for (int i = 0; i < count; ++i)
    carried[i]->next = graph.b.orZero(adjoints.of(replayed[i]->current));
  return finish(adjoints, each(carried, &Carry::final));
}

} // namespace recurc
