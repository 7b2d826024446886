#include "lowering/split/StateParts.h"

#include "dialect/contract/Indices.h"
#include "lowering/analysis/StateAnalysis.h"
#include "lowering/chunk/Rewrites.h"
#include "lowering/rec/Rewrites.h"
#include "lowering/support/Algebra.h"
#include "lowering/support/BoundTensor.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {
namespace {

bool readsTensor(Value value) {
  Operation *op = value.getDefiningOp();
  return isa<InputOp>(op) || llvm::any_of(op->getOperands(), readsTensor);
}

/// Finds each state's input and output. Any other tensor with the axis B but not T is an obstacle,
/// since B will count segments, and that tensor has an entry only for each whole sequence.
std::variant<SmallVector<StatePart>, Obstacle> findPlainParts(FuncOp func) {
  AxisAnalysis axes(func);
  Operation *loop = findRecurrence(func);
  ValueRange inits = isa<ConvOp>(loop) ? loop->getOperands().take_back() : loop->getOperands();
  SmallVector<StatePart> parts;
  DenseSet<Operation *> claimed;
  for (auto [index, init] : llvm::enumerate(inits)) {
    Value final = loop->getResult(index);
    StatePart &part = parts.emplace_back(
        StatePart{.index = static_cast<unsigned>(index), .input = init.getDefiningOp<InputOp>()});
    for (Axis axis : axes.of(final).features().list())
      part.axes.push_back(axes.name(axis));
    if (final.hasOneUse())
      part.output = dyn_cast<OutputOp>(*final.user_begin());
    auto isGrouped = [](DimAttr dim) { return !dim.getGroup().empty(); };
    bool hasPlainStart = false;
    if (part.input)
      hasPlainStart = init.hasOneUse() && axes.of(init) == axes.of(final) &&
                      llvm::none_of(part.input.getDims().getAsRange<DimAttr>(), isGrouped);
    else
      hasPlainStart = !readsTensor(init);
    if (!hasPlainStart)
      return Obstacle{init.getLoc(), "a state must start from a constant, or from an input of its "
                                     "own shape that has no other use"};
    bool hasPlainEnd =
        part.output ? axes.of(part.output.getDims()) == axes.of(final) : final.use_empty();
    if (!hasPlainEnd)
      return Obstacle{final.user_begin()->getLoc(), "a final state must be written once, as it is"};
    claimed.insert(part.input);
    claimed.insert(part.output);
  }
  for (Operation &op : *func.getBody()) {
    auto dims = op.getAttrOfType<ArrayAttr>("dims");
    if (dims && axes.of(dims).has(kBatch) && !axes.of(dims).has(kTime) && !claimed.contains(&op))
      return Obstacle{op.getLoc(), "only a state may have the axis B without T"};
  }
  return parts;
}

/// Finds the shape of M from the ops between the state and its next value. An op that sums or
/// permutes along one of the state's axes makes M a matrix along it.
std::optional<Obstacle> analyzeStep(StatePart &part, ScanOp scan, AxisAnalysis &axes) {
  Value state = scan.getStates()[part.index];
  StateAnalysis analysis(state);
  if (Operation *op = analysis.findNonAffineOp())
    return Obstacle{op->getLoc(), "this op is not linear in the state"};
  part.period = analysis.period();
  AxisSet mixed, factors;
  for (Operation *op : analysis.pathToNext()) {
    for (StringRef key : {"axis", "along"})
      if (auto name = op->getAttrOfType<StringAttr>(key))
        mixed = mixed | (axes.of(state) & AxisSet{axes.axis(name)});
    // What is added to the state belongs to N. Of a select, only the condition is a factor.
    if (isa<arith::AddFOp, arith::SubFOp>(op))
      continue;
    for (Value operand : op->getOperands().take_front(isa<arith::SelectOp>(op) ? 1 : 2))
      if (!analysis.reaches(operand))
        factors = factors | (axes.of(operand) & axes.of(state)).features();
  }
  if (!mixed.empty() && (mixed | factors).size() > 1)
    return Obstacle{scan.getLoc(), "a step that mixes a state along one axis must be the same "
                                   "along its others"};
  if (!mixed.empty() && axes.of(state).features().size() > 2)
    return Obstacle{scan.getLoc(), "a state that is mixed may have at most two axes"};
  if (!mixed.empty())
    part.mixed = axes.name(mixed.list()[0]);
  else
    for (Axis axis : factors.list())
      part.factorAxes.push_back(axes.name(axis));
  return std::nullopt;
}

/// Replaces a scan by one with only the `kept` states, and all its outputs. With `extraInit`, it
/// gains a last state, whose next value `extend` builds.
ScanOp rebuild(ScanOp old, ArrayRef<unsigned> kept, Value extraInit, ArrayAttr extraAxes,
               function_ref<Value(Value state, IRMapping &copies, OpBuilder &b)> extend) {
  OpBuilder b(old);
  SmallVector<Value> inits, yielded;
  SmallVector<Attribute> stateAxes;
  for (unsigned index : kept) {
    inits.push_back(old.getInits()[index]);
    stateAxes.push_back(old.getStateAxes()[index]);
    yielded.push_back(old.getNextStates()[index]);
  }
  if (extraInit) {
    inits.push_back(extraInit);
    stateAxes.push_back(extraAxes);
  }
  auto scan = ScanOp::create(
      b, old.getLoc(), SmallVector<Type>(inits.size() + old.getOutputs().size(), b.getF32Type()),
      inits, b.getArrayAttr(stateAxes));
  Block *body = b.createBlock(&scan.getRegion());
  IRMapping copies;
  for (Value state : old.getStates())
    copies.map(state, ConstantOp::create(b, old.getLoc(), b.getF32Type(), b.getF64FloatAttr(0)));
  for (auto [position, index] : llvm::enumerate(kept)) {
    copies.map(old.getStates()[index], body->addArgument(b.getF32Type(), old.getLoc()));
    old.getResult(index).replaceAllUsesWith(scan.getResult(position));
  }
  for (Operation &op : old.getBody()->without_terminator())
    b.clone(op, copies);
  if (extraInit)
    yielded.push_back(extend(body->addArgument(b.getF32Type(), old.getLoc()), copies, b));
  llvm::append_range(yielded, old.getYieldedOutputs());
  for (Value &value : yielded)
    value = copies.lookupOrDefault(value);
  YieldOp::create(b, old.getBody()->back().getLoc(), yielded);
  for (auto [before, after] : llvm::zip(old.getOutputs(), scan.getOutputs()))
    before.replaceAllUsesWith(after);
  old.erase();
  return scan;
}

} // namespace

std::variant<SmallVector<StatePart>, Obstacle> findAffineParts(FuncOp func) {
  Operation *loop = findRecurrence(func);
  if (isa<ConvOp>(loop))
    return Obstacle{loop->getLoc(), "a convolution is parallel in time as it is"};
  if (isa<chunk::LoopOp>(loop)) {
    serializeChunks(func);
    if (failed(normalize(func)))
      return Obstacle{func.getLoc(), "the loop has no serial form"};
  }
  auto found = findPlainParts(func);
  if (std::holds_alternative<Obstacle>(found))
    return found;
  auto scan = cast<ScanOp>(findRecurrence(func));
  AxisAnalysis axes(func);
  SmallVector<StatePart> ordered;
  for (const StateGroup &group : groupStates(scan)) {
    if (group.size() > 1)
      return Obstacle{scan.getLoc(), "two states each need the other; join them into one"};
    ordered.push_back(std::get<0>(found)[group.front()]);
    if (std::optional<Obstacle> obstacle = analyzeStep(ordered.back(), scan, axes))
      return *obstacle;
  }
  return ordered;
}

std::optional<Obstacle> findUnpooledState(FuncOp func) {
  auto found = findPlainParts(func);
  if (auto *obstacle = std::get_if<Obstacle>(&found))
    return *obstacle;
  for (StatePart &part : std::get<0>(found))
    if (!part.input || !part.output || !isInitialState(part.input.getName()) ||
        part.output.getName() != ("final_" + part.input.getName()).str())
      return Obstacle{findRecurrence(func)->getLoc(),
                      "each state must be given as 'state' or 'state.PART', and wanted as "
                      "'final_state' or 'final_state.PART'"};
  return std::nullopt;
}

StringAttr addAxis(FuncOp func, const Twine &name, int64_t size) {
  Builder b(func.getContext());
  SmallVector<Attribute> names(func.getFeatureAxes().getValue());
  SmallVector<int64_t> sizes(func.getFeatureSizes());
  names.push_back(b.getStringAttr(name));
  sizes.push_back(size);
  func.setFeatureAxesAttr(b.getArrayAttr(names));
  func.setFeatureSizes(sizes);
  return cast<StringAttr>(names.back());
}

StringAttr addOldAxis(FuncOp func, StringRef model) {
  AxisAnalysis axes(func);
  return addAxis(func, model + kOldSuffix, axes.size(axes.axis(model)));
}

ArrayAttr dimsNamed(MLIRContext *context, ArrayRef<StringRef> leading,
                    ArrayRef<StringRef> features) {
  SmallVector<Attribute> dims;
  for (StringRef name : llvm::concat<const StringRef>(leading, features))
    dims.push_back(DimAttr::plain(context, name));
  return ArrayAttr::get(context, dims);
}

/// M is a state of its own, which starts as the identity and takes the step's linear part.
OutputOp makeTransition(FuncOp func, const StatePart &part, StringRef name) {
  for (auto output : llvm::to_vector(func.getOps<OutputOp>()))
    output.erase();
  SmallVector<StringRef> features = part.factorAxes;
  if (!part.mixed.empty())
    features = {part.mixed, addOldAxis(func, part.mixed)};
  auto old = cast<ScanOp>(findRecurrence(func));
  AxisAnalysis axes(func);
  Algebra before(old, axes);
  Value identity = before.number(1);
  if (!part.mixed.empty()) {
    Value row = before.make<IndexOp>(features[0]);
    identity = before.isEqual(row, before.make<IndexOp>(features[1]));
  }

  // Repeats the ops from the state to its next value on M instead, without whatever they add that
  // does not depend on the state, which belongs to N. A null tangent stands for zero.
  auto linearPart = [&](Value state, IRMapping &copies, OpBuilder &b) {
    auto zero = [&] {
      return ConstantOp::create(b, old.getLoc(), b.getF32Type(), b.getF64FloatAttr(0));
    };
    IRMapping tangents;
    tangents.map(old.getStates()[part.index], state);
    for (Operation *op : StateAnalysis(old.getStates()[part.index]).pathToNext()) {
      auto operands =
          llvm::map_to_vector(op->getOperands(), [&](Value x) { return tangents.lookupOrNull(x); });
      if (isa<WrapOp>(op) ||
          (isa<arith::AddFOp, arith::SubFOp>(op) && !(operands[0] && operands[1]))) {
        Value only = operands[0] ? operands[0] : operands[1];
        bool isNegated = isa<arith::SubFOp>(op) && !operands[0];
        tangents.map(op->getResult(0),
                     isNegated ? arith::NegFOp::create(b, op->getLoc(), only) : only);
        continue;
      }
      for (auto [index, operand] : llvm::enumerate(operands))
        if (!operand)
          operand = isa<arith::SelectOp>(op) && index > 0
                        ? zero()
                        : copies.lookupOrDefault(op->getOperand(index));
      Operation *copy = b.clone(*op);
      copy->setOperands(operands);
      tangents.map(op->getResult(0), copy->getResult(0));
    }
    Value next = tangents.lookupOrNull(old.getNextStates()[part.index]);
    return next ? next : zero();
  };
  auto all = llvm::to_vector(llvm::seq<unsigned>(old.getInits().size()));
  ScanOp scan = rebuild(old, all, identity, before.getStrArrayAttr(features), linearPart);

  OpBuilder b = OpBuilder::atBlockEnd(func.getBody());
  auto output =
      OutputOp::create(b, scan.getLoc(), scan.getResult(all.size()), name,
                       dimsNamed(b.getContext(), {kBatchAxis, func.getHeadAxis()}, features),
                       nullptr, nullptr, nullptr, nullptr, nullptr);
  dropUnusedStates(func);
  return output;
}

ScanOp appendState(ScanOp scan, Value init, Attribute stateAxes) {
  OpBuilder b(scan);
  unsigned count = scan.getInits().size();
  Block *body = scan.getBody();
  body->back().insertOperands(count, {body->addArgument(b.getF32Type(), scan.getLoc())});
  SmallVector<Value> inits(scan.getInits());
  SmallVector<Attribute> allAxes(scan.getStateAxes().getValue());
  inits.push_back(init);
  allAxes.push_back(stateAxes);
  auto longer =
      ScanOp::create(b, scan.getLoc(), SmallVector<Type>(scan.getNumResults() + 1, b.getF32Type()),
                     inits, b.getArrayAttr(allAxes));
  longer.getRegion().takeBody(scan.getRegion());
  for (OpResult result : scan->getResults()) {
    unsigned number = result.getResultNumber();
    result.replaceAllUsesWith(longer.getResult(number < count ? number : number + 1));
  }
  scan.erase();
  return longer;
}

void dropUnusedStates(FuncOp func) {
  // Neither call can fail, since no output has changed since the last.
  std::ignore = normalize(func);
  auto scan = cast<ScanOp>(findRecurrence(func));
  SmallVector<unsigned> kept;
  SmallVector<Value> roots(scan.getYieldedOutputs());
  // Keep the states that the outputs need, then those that these need, and so on.
  bool hasGrown = true;
  while (hasGrown) {
    hasGrown = false;
    DenseSet<Value> needed = neededBy(roots, *scan.getBody());
    for (auto [index, state] : llvm::enumerate(scan.getStates()))
      if (!llvm::is_contained(kept, index) &&
          (needed.contains(state) || !scan.getResult(index).use_empty())) {
        kept.push_back(index);
        roots.push_back(scan.getNextStates()[index]);
        hasGrown = true;
      }
  }
  llvm::sort(kept);
  rebuild(scan, kept, {}, {}, nullptr);
  std::ignore = normalize(func);
}

plan::RecurrenceOp addPiece(plan::RecurrenceOp whole, OwningOpRef<FuncOp> func, bool isMinor,
                            DictionaryAttr wanted) {
  if (!wanted)
    func->walk([](DetachOp op) { op.replaceAllUsesWith(op.getInput()); });
  dropUnusedStates(*func);
  for (auto input : llvm::to_vector(func->getOps<InputOp>()))
    if (input->use_empty() && !(wanted && wanted.contains(nameOfGradient(input))))
      input.erase();
  OpBuilder b(whole);
  auto piece = plan::RecurrenceOp::create(b, whole.getLoc(), whole.getPurposeAttr(), wanted,
                                          whole.getMinor() || isMinor);
  piece.getRegion().emplaceBlock().push_back(func.release());
  return piece;
}

} // namespace recurc
