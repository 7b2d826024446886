// A write of rank M is M outer products, and M queries are M reads. Spelled that way, each has
// tensors of its own, which pick one entry along the axis.
#include "lowering/rec/Passes.h"
#include "lowering/rec/Rewrites.h"
#include "lowering/support/Algebra.h"
#include "lowering/support/Forms.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {
namespace {

constexpr int64_t kHighestRank = 8;

/// A small axis that the loop's one matrix lacks, and that some value has beside one of the
/// matrix's.
std::optional<Axis> findRank(FuncOp func, ScanOp scan, AxisAnalysis &axes) {
  AxisSet paired;
  func.walk([&](Operation *op) {
    for (StringRef key : {"along", "angleAxis"})
      if (auto name = op->getAttrOfType<StringAttr>(key); name && !isa<IndexOp>(op))
        paired = paired | AxisSet{axes.axis(name)};
  });
  SmallVector<Axis> candidates = (axes.allFeatures() - paired).list();
  std::ranges::sort(candidates, {}, [&](Axis axis) { return std::pair(axes.size(axis), axis); });
  for (Axis rank : candidates) {
    auto matrices = llvm::filter_to_vector(scan.getStates(), [&](Value state) {
      return (axes.of(state).features() - AxisSet{rank}).size() > 1;
    });
    if (axes.size(rank) <= kHighestRank && matrices.size() == 1 &&
        !axes.of(matrices[0]).has(rank) &&
        llvm::any_of(scan.getBody()->without_terminator(),
                     [&](Operation &op) { return axes.of(op.getResult(0)).has(rank); }))
      return rank;
  }
  return std::nullopt;
}

class Unroller {
public:
  Unroller(ScanOp scan, AxisAnalysis &axes, Axis rank)
      : axes(axes), b(scan, axes), rank(rank), name(b.getStringAttr(axes.name(rank))),
        entries(axes.size(rank)) {}

  void unroll(Operation *op) {
    b.setLoc(op->getLoc());
    if (auto scan = dyn_cast<ScanOp>(op))
      return unrollLoop(scan);
    if (isa<ContractOp, ReduceOp>(op) && op->getAttr("axis") == name)
      return mapAll(op->getResult(0), combine(op));
    auto dims = op->getAttrOfType<ArrayAttr>("dims");
    if (!(dims ? axes.of(dims) : axes.of(op->getResult(0))).has(rank)) {
      Operation *copy = b.clone(*op, entries[0]);
      for (auto [value, made] : llvm::zip(op->getResults(), copy->getResults()))
        mapAll(value, made);
      return;
    }
    for (auto [entry, copies] : llvm::enumerate(entries)) {
      if (isa<IndexOp>(op))
        copies.map(op->getResult(0), b.number(static_cast<double>(entry)));
      else if (Operation *copy = b.clone(*op, copies); dims)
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

  Value combine(Operation *op) {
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

  /// One copy of each value, or one for each entry where its model has the axis.
  SmallVector<Value> flatten(ValueRange values, ValueRange models) {
    SmallVector<Value> flat;
    for (auto [value, model] : llvm::zip(values, models))
      for (IRMapping &copies : MutableArrayRef(entries).take_front(countOf(model)))
        flat.push_back(copies.lookup(value));
    return flat;
  }
  void deal(ValueRange flat, ValueRange values) {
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
    deal(body->getArguments(), old.getStates());
    for (Operation &op : old.getBody()->without_terminator())
      unroll(&op);
    YieldOp::create(b, flatten(old.getBody()->back().getOperands(), old.getResults()));
    deal(scan.getResults(), old.getResults());
    b.setInsertionPointAfter(scan);
  }

  Axis rank;
  StringAttr name;
  SmallVector<IRMapping> entries;
};

LogicalResult visit(FuncOp func) {
  auto scan = dyn_cast<ScanOp>(findRecurrence(func));
  if (!scan || !isInForm(func, plan::FormKind::Chunked))
    return success();
  AxisAnalysis axes(func);
  std::optional<Axis> rank = findRank(func, scan, axes);
  if (!rank)
    return success();
  auto ops = llvm::to_vector(llvm::make_pointer_range(*func.getBody()));
  Unroller unroller(scan, axes, *rank);
  unroller.b.setInsertionPointToEnd(func.getBody());
  for (Operation *op : ops)
    unroller.unroll(op);
  for (Operation *op : llvm::reverse(ops))
    op->erase();
  // A spec cannot pick entries of a tensor, so this marks the function as a stage.
  plan::Work::of(func).applyTo(func);
  return normalize(func);
}

} // namespace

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
