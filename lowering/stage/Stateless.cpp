#include "lowering/stage/Stateless.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {

bool isStateless(FuncOp func) {
  auto scan = dyn_cast<ScanOp>(findRecurrence(func));
  return scan && scan.getInits().empty() && llvm::all_of(func.getOps<OutputOp>(), [&](OutputOp x) {
           return x.getValue().getDefiningOp() == scan;
         });
}

SmallVector<Value> addTokenStage(Graph &graph, std::string purpose) {
  auto scan = cast<ScanOp>(findRecurrence(graph.func));
  graph.tail = graph.addParallelStage(std::move(purpose));
  IRMapping copies;
  for (Operation &op : scan.getBody()->without_terminator())
    graph.b.clone(op, copies);
  return llvm::map_to_vector(scan.getYieldedOutputs(),
                             [&](Value x) { return copies.lookupOrDefault(x); });
}

SmallVector<StageFunction> spreadTokens(FuncOp func, bool isDouble, Plan &plan) {
  Graph graph(func, isDouble, plan);
  findRecurrence(func)->replaceAllUsesWith(addTokenStage(graph, "the outputs"));
  for (auto output : func.getOps<OutputOp>())
    graph.contribute(output.getValue(),
                     {output.getName().str(), output.getDims(), output.getBindingAttr()});
  return graph.cut();
}

} // namespace recurc
