#include "lowering/stage/Feeders.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {
namespace {

/// The number of the one matrix state, if the rest never read it and some output does.
std::optional<size_t> findFedState(FuncOp func, ScanOp scan) {
  AxisAnalysis axes(func);
  auto matrices = llvm::filter_to_vector(
      scan.getStates(), [&](Value state) { return axes.of(state).features().size() > 1; });
  if (matrices.size() != 1 || scan.getInits().size() == 1)
    return std::nullopt;
  DenseSet<Value> dependent{matrices[0]};
  for (Operation &op : *scan.getBody())
    if (llvm::any_of(op.getOperands(), [&](Value x) { return dependent.contains(x); }))
      dependent.insert_range(op.getResults());
  size_t fed = cast<BlockArgument>(matrices[0]).getArgNumber();
  for (auto [index, next] : llvm::enumerate(scan.getNextStates()))
    if (index != fed && dependent.contains(next))
      return std::nullopt;
  auto isRead = [&](Value output) { return dependent.contains(output); };
  if (llvm::none_of(scan.getYieldedOutputs(), isRead) && scan.getResult(fed).use_empty())
    return std::nullopt;
  return fed;
}

} // namespace

SmallVector<StageFunction> separateFeeders(FuncOp func, const CompileOptions &options, Plan &plan) {
  auto scan = dyn_cast<ScanOp>(findRecurrence(func));
  std::optional<size_t> fed = scan ? findFedState(func, scan) : std::nullopt;
  if (!fed)
    return {{func, "the outputs"}};

  Graph graph(func, options.doublePrecision, plan);
  int feeding = graph.addStage({}, "the states that feed the matrix"),
      main = graph.addStage({}, "the outputs");
  AxisSet sides = graph.axes.of(scan.getStates()[*fed]).features();
  IRMapping copies;
  SmallVector<Carry *> carries;
  for (auto [index, state] : llvm::enumerate(scan.getStates())) {
    carries.push_back(
        &graph.addCarry(index == *fed ? main : feeding, graph.axes.of(state).features()));
    carries.back()->init = scan.getInits()[index];
    copies.map(state, carries.back()->current);
    scan.getResult(index).replaceAllUsesWith(carries.back()->final);
  }
  for (Operation &op : scan.getBody()->without_terminator())
    if (Value copy = graph.b.clone(op, copies)->getResult(0); sides.within(graph.axes.of(copy)))
      graph.pin(copy, main);
  for (auto [carry, next] : llvm::zip(carries, scan.getNextStates()))
    carry->next = copies.lookupOrDefault(next);
  for (auto [result, value] : llvm::zip(scan.getOutputs(), scan.getYieldedOutputs()))
    result.replaceAllUsesWith(copies.lookupOrDefault(value));
  for (auto output : func.getOps<OutputOp>())
    graph.contribute(output.getValue(),
                     {output.getName().str(), output.getDims(), output.getBindingAttr()});
  SmallVector<StageFunction> stages = graph.cut();
  func.erase();
  return stages;
}

} // namespace recurc
