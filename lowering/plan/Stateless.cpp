#include "lowering/plan/Stateless.h"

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
  return graph.copyStep(scan, copies);
}

SmallVector<StageFunction> cutStateless(FuncOp func) {
  Graph graph(func);
  findRecurrence(func)->replaceAllUsesWith(addTokenStage(graph, "the outputs"));
  graph.contributeOutputs();
  return graph.cut();
}

} // namespace recurc
