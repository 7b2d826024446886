#include "lowering/backward/Backward.h"

#include "lowering/plan/Stateless.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {

Backward::Backward(FuncOp func, DictionaryAttr gradients)
    : graph(func), scan(dyn_cast<ScanOp>(findRecurrence(func))), gradients(gradients),
      adjoints(graph) {
  for (auto input : func.getOps<InputOp>())
    if (gradients.contains(gradientName(input.getName())))
      wanted.push_back(input);
  adjoints.activate(wanted);
}

Value Backward::gradientOf(OutputOp output) {
  return graph.read({gradientName(output.getName()), output.getDims(), output.getBindingAttr()});
}

FailureOr<SmallVector<Value>> Backward::seedFinalStates(ValueRange finals) {
  for (auto [result, final] : llvm::zip(findRecurrence(graph.func)->getResults(), finals))
    if (result != final)
      result.replaceAllUsesWith(final);
  adjoints.activate(finals);
  for (auto output : llvm::to_vector(graph.func.getOps<OutputOp>()))
    if (AxisSet has = graph.axes.of(output.getDims()); !has.has(kTime))
      adjoints.add(output.getValue(), gradientOf(output), has);
  if (failed(adjoints.sweep(nullptr, findRecurrence(graph.func))))
    return failure();
  return llvm::map_to_vector(finals,
                             [&](Value final) { return graph.b.orZero(adjoints.onceOf(final)); });
}

void Backward::seedLoop(ValueRange outputs, ValueRange ofInitialStates) {
  for (auto [value, result] : llvm::zip(outputs, scan.getOutputs()))
    for (Operation *user : result.getUsers())
      adjoints.add(value, gradientOf(cast<OutputOp>(user)),
                   graph.axes.of(cast<OutputOp>(user).getDims()));
  for (auto [init, adjoint] : llvm::zip(scan.getInits(), ofInitialStates))
    adjoints.add(init, adjoint, graph.axes.of(adjoint));
}

void Backward::handIn() {
  for (Value value : wanted) {
    auto input = value.getDefiningOp<InputOp>();
    std::string name = gradientName(input.getName());
    Port port{name, input.getDims(), gradients.getAs<BindingAttr>(name)};
    Value perToken = adjoints.of(value), once = adjoints.onceOf(value);
    if (perToken)
      graph.contribute(perToken, port);
    if (once || !perToken)
      graph.contribute(graph.b.orZero(once), port);
  }
}

LogicalResult Backward::convolve() {
  auto conv = cast<ConvOp>(findRecurrence(graph.func));
  graph.span = 128;
  graph.tail = graph.addParallelStage("the gradients");
  adjoints.activate(conv->getResults());
  for (auto output : llvm::to_vector(graph.func.getOps<OutputOp>()))
    if (AxisSet has = graph.axes.of(output.getDims()); has.has(kTime))
      adjoints.add(output.getValue(), gradientOf(output), has);

  FailureOr<SmallVector<Value>> seed = seedFinalStates(conv.getFinalState());
  if (failed(seed))
    return failure();

  Type f32 = graph.b.getF32Type();
  Value ofOutput = graph.b.orZero(adjoints.of(conv.getOutput()));
  auto adjoint =
      ConvAdjointOp::create(graph.b, f32, f32, f32, conv.getOutput(), seed->front(), ofOutput);
  for (auto [operand, term] : llvm::zip(conv->getOperands(), adjoint->getResults()))
    adjoints.add(operand, term, graph.axes.of(term));
  if (failed(adjoints.sweep()))
    return failure();
  handIn();
  return success();
}

LogicalResult Backward::spread() {
  SmallVector<Value> outputs = addTokenStage(graph, "the gradients");

  seedLoop(outputs, {});
  if (failed(adjoints.sweep()))
    return failure();
  handIn();
  return success();
}

LogicalResult Backward::replay() {
  // Small states are saved often enough for a span's values to stay on the chip.
  int span = graph.func.stripHeads() > 1 ? 16 : 32;
  auto count = static_cast<int>(scan.getInits().size());
  int saving = graph.addStage({.span = span}, "the state at each span's start");
  int reversing = graph.tail =
      graph.addStage({.reverse = true, .span = span, .replayed = count}, "the gradients");

  // Returns the copies of the step's outputs.
  auto copyStep = [&](int stage, SmallVector<Carry *> &carries) {
    IRMapping copies;
    for (Value state : scan.getStates()) {
      carries.push_back(&graph.addCarry(stage, graph.axes.of(state).features()));
      copies.map(state, carries.back()->current);
    }
    SmallVector<Value> yielded = graph.copyStep(scan, copies);
    for (auto [carry, next] : llvm::zip(carries, scan.getNextStates()))
      carry->next = copies.lookupOrDefault(next);
    return yielded;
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

  adjoints.activate(each(replayed, &Carry::current));
  for (int i = 0; i < count; ++i) {
    AxisSet has = graph.axes.of(saved[i]->final);
    saved[i]->init = scan.getInits()[i];
    replayed[i]->init = saved[i]->edge;
    carried.push_back(&graph.addCarry(reversing, has.features()));
    carried[i]->init = (*seeds)[i];
    adjoints.add(replayed[i]->next, carried[i]->current, has);
  }
  seedLoop(outputs, each(carried, &Carry::final));
  if (failed(adjoints.sweep()))
    return failure();
  for (int i = 0; i < count; ++i)
    carried[i]->next = graph.b.orZero(adjoints.of(replayed[i]->current));
  handIn();
  return success();
}

} // namespace recurc
