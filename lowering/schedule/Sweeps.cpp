#include "lowering/schedule/Sweeps.h"

using namespace mlir;

namespace recurc::schedule {

/// Pairs and operands share the products of their decays if one sweep makes them all. So where one
/// pair has to wait for an earlier sweep, as for the largest entry of its reader, the others wait
/// too.
Sweeps::Sweeps(const ChunkProblem &problem, ArrayRef<Value> wanted) {
  rec::AxisAnalysis axes(problem.func);
  // A first visit finds the latest sweep that any pair needs, and a second puts all pairs there.
  for (Value value : wanted)
    visit(value, problem, axes);
  for (Operation *op : std::exchange(sums, {}))
    if (isa<chunk::PairOp>(op))
      pairSweep = std::max(pairSweep, depths[op->getResult(0)] - 1);
  depths.clear();
  for (Value value : wanted)
    visit(value, problem, axes);
  for (Value value : wanted)
    if (axes.of(value).has(problem.key))
      depths[value] = std::max(depths[value], pairSweep);
}

void Sweeps::visit(Value value, const ChunkProblem &problem, rec::AxisAnalysis &axes) {
  if (depths.contains(value))
    return;
  int depth = 0;
  if (!problem.isInvariant(value, axes)) {
    Operation *op = value.getDefiningOp();
    // A rotation reads its angles for itself.
    for (Value operand : op->getOperands().drop_back(isa<rec::RotateOp>(op) ? 1 : 0)) {
      visit(operand, problem, axes);
      depth = std::max(depth, depths[operand]);
    }
    if (auto axis = op->getAttrOfType<StringAttr>("axis"); axis && axis == axes.name(problem.key)) {
      sums.push_back(op);
      depth = std::max(depth, isa<chunk::PairOp>(op) ? pairSweep : 0) + 1;
    }
  }
  depths[value] = depth;
}

} // namespace recurc::schedule
