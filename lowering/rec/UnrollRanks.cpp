// Unrolls a small axis M, so that a step with a write of rank M can be chunked. The write S ← S +
// Σ_M k[M, K] v[M, V] becomes S ← S + k₀v₀ᵀ + k₁v₁ᵀ + …, and a read by q[M, K] becomes M reads.
// Each of k₀, k₁, … is a `rec.input` of its own, which picks one entry of the tensor along M.
#include "lowering/rec/Passes.h"
#include "lowering/rec/Rewrites.h"
#include "lowering/support/Algebra.h"
#include "lowering/support/Forms.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {
namespace {

/// Each further axis multiplies the ops of the step, and so the time to compile it.
constexpr size_t kMostUnrolledOps = 4096;
/// As many vectors as a diagonal kernel lets read one another.
constexpr int64_t kMostVectors = 4;

/// The smallest axis that can be unrolled: some value of the step has it, it has at most kMaxRank
/// entries, and some state is a matrix without it. A state with three axes becomes several
/// matrices. With `toVectors`, no state has to stay a matrix, but the axis must be shorter.
std::optional<Axis> findRank(FuncOp func, ScanOp scan, AxisAnalysis &axes, bool toVectors) {
  // Ops such as `rec.rotate` combine neighbouring entries, so their axes have to stay.
  AxisSet paired;
  func.walk([&](Operation *op) {
    if (!isa<IndexOp, ContractOp, ReduceOp>(op))
      paired = paired | axes.namedBy(op);
    if (isa<GatherOp>(op))
      paired = paired | axes.of(op->getResult(0));
  });
  SmallVector<Axis> candidates = (axes.allFeatures() - paired).list();
  std::ranges::sort(candidates, {}, [&](Axis axis) { return std::pair(axes.size(axis), axis); });
  for (Axis rank : candidates) {
    auto staysMatrix = [&](Value state) {
      return (axes.of(state).features() - AxisSet{rank}).size() > 1;
    };
    auto usesRank = [&](Operation &op) {
      return (axes.of(op.getResult(0)) | axes.summedBy(&op)).has(rank);
    };
    bool isShort = toVectors
                       ? axes.size(rank) <= kMostVectors
                       : axes.size(rank) <= kMaxRank && llvm::any_of(scan.getStates(), staysMatrix);
    if (isShort && llvm::any_of(scan.getBody()->without_terminator(), usesRank))
      return rank;
  }
  return std::nullopt;
}

class Unroller {
public:
  Unroller(ScanOp scan, AxisAnalysis &axes, Axis rank)
      : axes(axes), b(scan, axes), rank(rank), name(b.getStringAttr(axes.name(rank))),
        entries(axes.size(rank)) {}

  /// Copies an op once for each entry if it has the axis, and otherwise once for all of them.
  void unroll(Operation *op) {
    b.setLoc(op->getLoc());
    if (auto scan = dyn_cast<ScanOp>(op))
      return unrollLoop(scan);
    if (isa<ContractOp, ReduceOp>(op) && op->getAttr("axis") == name)
      return mapAll(op->getResult(0), unrollReduction(op));
    auto dims = op->getAttrOfType<ArrayAttr>("dims");
    if (!(dims ? axes.of(dims) : axes.of(op->getResult(0))).has(rank)) {
      Operation *copy = b.clone(*op, entries[0]);
      for (auto [value, made] : llvm::zip(op->getResults(), copy->getResults()))
        mapAll(value, made);
      return;
    }
    for (auto [entry, copies] : llvm::enumerate(entries)) {
      if (isa<IndexOp>(op)) {
        copies.map(op->getResult(0), b.number(static_cast<double>(entry)));
        continue;
      }
      Operation *copy = b.clone(*op, copies);
      if (dims)
        copy->setAttr("dims", pick(dims, static_cast<int>(entry)));
    }
  }

  AxisAnalysis &axes;
  Algebra b;

private:
  void mapAll(Value value, Value copy) {
    for (IRMapping &copies : entries)
      copies.map(value, copy);
  }

  ArrayAttr pick(ArrayAttr dims, int entry) {
    return b.getArrayAttr(
        llvm::map_to_vector(dims.getAsRange<DimAttr>(), [&](DimAttr dim) -> Attribute {
          return dim.getAxis() == name ? dim.picking({Anchor::First, entry}) : dim;
        }));
  }

  /// A sum, maximum or minimum along the axis, as a chain of elementwise ops on the entries.
  Value unrollReduction(Operation *op) {
    Value total;
    for (IRMapping &copies : entries) {
      Value x = copies.lookup(op->getOperand(0));
      if (isa<ContractOp>(op))
        total = b.add(total, b.mul(x, copies.lookup(op->getOperand(1))));
      else if (!total)
        total = x;
      else
        total = cast<ReduceOp>(op).getKind() == Reduction::Max
                    ? b.make<arith::MaximumFOp>(total, x)
                    : b.make<arith::MinimumFOp>(total, x);
    }
    return total;
  }

  /// Lists the copies of `values`, for a loop's operands: one for each entry if the corresponding
  /// value of `models` has the axis, and otherwise only one.
  SmallVector<Value> flatten(ValueRange values, ValueRange models) {
    SmallVector<Value> flat;
    for (auto [value, model] : llvm::zip(values, models))
      for (IRMapping &copies : MutableArrayRef(entries).take_front(countOf(model)))
        flat.push_back(copies.lookup(value));
    return flat;
  }
  /// The inverse: records a loop's flat list of arguments or results as the copies of `values`.
  void unflatten(ValueRange flat, ValueRange values) {
    for (Value value : values) {
      for (auto [entry, copies] : llvm::enumerate(entries))
        copies.map(value, flat[entry % countOf(value)]);
      flat = flat.drop_front(countOf(value));
    }
  }
  size_t countOf(Value value) { return axes.of(value).has(rank) ? entries.size() : 1; }

  void unrollLoop(ScanOp old) {
    SmallVector<Attribute> stateAxes;
    for (auto [state, names] :
         llvm::zip(old.getStates(), old.getStateAxes().getAsRange<ArrayAttr>()))
      stateAxes.append(countOf(state), b.getArrayAttr(llvm::filter_to_vector(
                                           names, [&](Attribute x) { return x != name; })));
    size_t results = 0;
    for (Value result : old.getResults())
      results += countOf(result);
    SmallVector<Value> inits = flatten(old.getInits(), old.getStates());
    auto scan = ScanOp::create(b, SmallVector<Type>(results, b.getF32Type()), inits,
                               b.getArrayAttr(stateAxes));
    Block *body = b.createBlock(&scan.getRegion(), {}, ValueRange(inits).getTypes(),
                                SmallVector<Location>(inits.size(), old.getLoc()));
    unflatten(body->getArguments(), old.getStates());
    for (Operation &op : old.getBody()->without_terminator())
      unroll(&op);
    YieldOp::create(b, flatten(old.getBody()->back().getOperands(), old.getResults()));
    unflatten(scan.getResults(), old.getResults());
    b.setInsertionPointAfter(scan);
  }

  Axis rank;
  StringAttr name;
  /// For each entry along the axis, the copy of each old value.
  SmallVector<IRMapping> entries;
};

LogicalResult visit(FuncOp func) {
  if (isa<ScanOp>(findRecurrence(func)) && isInForm(func, plan::FormKind::Chunked))
    unrollRanks(func);
  return success();
}

} // namespace

void unrollRanks(FuncOp func, bool toVectors) {
  while (true) {
    auto scan = cast<ScanOp>(findRecurrence(func));
    AxisAnalysis axes(func);
    std::optional<Axis> rank = findRank(func, scan, axes, toVectors);
    if (!rank || scan.getBody()->getOperations().size() * axes.size(*rank) > kMostUnrolledOps)
      return;
    auto ops = llvm::to_vector(llvm::make_pointer_range(*func.getBody()));
    Unroller unroller(scan, axes, *rank);
    unroller.b.setInsertionPointToEnd(func.getBody());
    for (Operation *op : ops)
      unroller.unroll(op);
    for (Operation *op : llvm::reverse(ops))
      op->erase();
    // The verifier lets only a stage pick entries of a tensor. This attribute marks it as one.
    plan::Work::of(func).applyTo(func);
    // This cannot fail, since the outputs depend on what they did before.
    std::ignore = normalize(func);
  }
}

#define GEN_PASS_DEF_RECUNROLLRANKS
#include "lowering/rec/Passes.h.inc"

namespace {

struct RecUnrollRanks : impl::RecUnrollRanksBase<RecUnrollRanks> {
  void runOnOperation() override {
    if (failed(forEachFunction(getOperation(), visit)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
