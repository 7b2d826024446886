#include "lowering/split/Reads.h"

#include "lowering/analysis/StateAnalysis.h"
#include "lowering/rec/Rewrites.h"
#include "lowering/split/StateParts.h"
#include "lowering/support/Algebra.h"

#include "mlir/IR/IRMapping.h"

#include <map>

using namespace mlir;
using namespace recurc::rec;

namespace recurc {
namespace {

class Distributor {
public:
  explicit Distributor(FuncOp func)
      : scan(cast<ScanOp>(findRecurrence(func))), axes(func), b(scan, axes) {
    for (Value state : scan.getStates())
      if (axes.isMatrix(state))
        for (Value matrix : matricesFrom(state, axes))
          ++stateCounts[matrix];
  }

  void run() {
    for (ContractOp sum : llvm::to_vector(scan.getOps<ContractOp>())) {
      Value reader = sum.getLhs(), matrix = sum.getRhs();
      if (axes.isMatrix(reader))
        std::swap(reader, matrix);
      if (axes.isMatrix(reader) || !joinsStates(matrix))
        continue;
      b.setInsertionPoint(sum);
      b.setLoc(sum.getLoc());
      sum.replaceAllUsesWith(read(reader, matrix, axes.axis(sum.getAxis())));
    }
  }

private:
  bool joinsStates(Value matrix) {
    return stateCounts.lookup(matrix) > 1 && !llvm::is_contained(scan.getNextStates(), matrix);
  }

  Value read(Value reader, Value matrix, Axis axis) {
    Operation *op = matrix.getDefiningOp();
    if (!joinsStates(matrix) || ++visits > kMostVisits)
      return b.contract(reader, matrix, axis);
    if (isa<arith::AddFOp, arith::SubFOp, arith::NegFOp>(op)) {
      IRMapping reads;
      for (Value term : op->getOperands())
        reads.map(term, read(reader, term, axis));
      return b.clone(*op, reads)->getResult(0);
    }
    if (!isa<arith::MulFOp, arith::DivFOp>(op))
      return b.contract(reader, matrix, axis);
    Value inner = op->getOperand(0), scale = op->getOperand(1);
    if (isa<arith::MulFOp>(op) && axes.isMatrix(scale))
      std::swap(inner, scale);
    if (axes.isMatrix(scale))
      return b.contract(reader, matrix, axis);
    auto scaled = [&](Value x) {
      return isa<arith::MulFOp>(op) ? b.mul(x, scale) : b.div(x, scale);
    };
    return axes.of(scale).has(axis) ? read(scaled(reader), inner, axis)
                                    : scaled(read(reader, inner, axis));
  }

  /// A step that reuses its matrices can have exponentially many paths from a read to the states.
  static constexpr int kMostVisits = 256;

  ScanOp scan;
  AxisAnalysis axes;
  Algebra b;
  /// How many states each matrix is computed from.
  DenseMap<Value, int> stateCounts;
  int visits = 0;
};

/// The reads that one kernel can take together: they have the same count of reads that their
/// readers wait for, and the same axis.
using Way = std::pair<int, Axis>;

/// The reads of a state that cannot be in the kernel that carries it, by their ways.
std::map<Way, SmallVector<ContractOp>>
findOtherReads(ScanOp scan, Value state, const DenseSet<Value> &matrices, AxisAnalysis &axes) {
  SmallVector<Operation *> path = StateAnalysis(state).pathToNext();
  std::map<Way, SmallVector<ContractOp>> reads;
  std::optional<Way> ofFeedback;
  // The most reads, one after another, that each value waits for.
  DenseMap<Value, int> depths;
  for (Operation &op : scan.getBody()->without_terminator()) {
    int depth = 0;
    for (Value operand : op.getOperands())
      if (!matrices.contains(operand))
        depth = std::max(depth, depths.lookup(operand));
    auto sum = dyn_cast<ContractOp>(op);
    bool isRead = sum && !axes.isMatrix(sum) &&
                  matrices.contains(sum.getLhs()) != matrices.contains(sum.getRhs());
    depths[op.getResult(0)] = isRead ? depth + 1 : depth;
    if (isRead && llvm::is_contained(path, &op))
      ofFeedback = Way{0, axes.axis(sum.getAxis())};
    else if (isRead)
      reads[{depth, axes.axis(sum.getAxis())}].push_back(sum);
  }
  if (!reads.empty())
    reads.erase(ofFeedback.value_or(reads.begin()->first));
  return reads;
}

/// Appends a copy of the state to the scan, for these reads. Returns the scan that replaces it.
ScanOp addCopy(ScanOp scan, BlockArgument state, const DenseSet<Value> &matrices,
               ArrayRef<ContractOp> reads) {
  unsigned index = state.getArgNumber(), count = scan.getInits().size();
  scan = appendState(scan, scan.getInits()[index], scan.getStateAxes()[index]);
  Block *body = scan.getBody();
  IRMapping copies;
  copies.map(state, scan.getStates()[count]);
  for (Operation &op : llvm::make_early_inc_range(body->without_terminator()))
    if (matrices.contains(op.getResult(0)))
      OpBuilder(&op).clone(op, copies);
  for (ContractOp read : reads)
    for (OpOperand &operand : read->getOpOperands())
      operand.set(copies.lookupOrDefault(operand.get()));
  body->back().setOperand(count, copies.lookupOrDefault(scan.getNextStates()[index]));
  return scan;
}

} // namespace

DenseSet<Value> matricesFrom(Value state, AxisAnalysis &axes) {
  DenseSet<Value> matrices{state};
  for (Operation &op : state.getParentBlock()->without_terminator())
    if (llvm::any_of(op.getOperands(), [&](Value x) { return matrices.contains(x); }) &&
        axes.isMatrix(op.getResult(0)))
      matrices.insert(op.getResult(0));
  return matrices;
}

void distributeReads(FuncOp func) {
  Distributor(func).run();
  // This cannot fail, since no output has changed.
  std::ignore = normalize(func);
}

void copyStatesForReads(FuncOp func) {
  auto scan = cast<ScanOp>(findRecurrence(func));
  for (const StateGroup &group : groupStates(scan)) {
    AxisAnalysis axes(func);
    auto state = cast<BlockArgument>(scan.getStates()[group.front()]);
    if (group.size() > 1 || axes.of(state).features().size() != 2 ||
        StateAnalysis(state).findNonAffineOp() != nullptr)
      continue;
    DenseSet<Value> matrices = matricesFrom(state, axes);
    // The last copy gives the final state, since a call may write that over the initial one.
    unsigned holderOfFinal = group.front();
    for (auto &[way, reads] : findOtherReads(scan, state, matrices, axes)) {
      scan = addCopy(scan, state, matrices, reads);
      unsigned copy = scan.getInits().size() - 1;
      scan.getResult(std::exchange(holderOfFinal, copy)).replaceAllUsesWith(scan.getResult(copy));
    }
  }
  std::ignore = normalize(func);
}

} // namespace recurc
