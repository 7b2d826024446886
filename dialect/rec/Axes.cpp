#include "dialect/rec/Axes.h"

#include "dialect/contract/Interface.h"
#include "dialect/rec/Extension.h"

using namespace mlir;

namespace recurc::rec {

AxisAnalysis::AxisAnalysis(FuncOp func)
    : names{kBatchAxis, kTimeAxis, "T'", func.getHeadAxis()}, sizes(func.getFeatureSizes()),
      strip(func.stripHeads()) {
  llvm::append_range(names, func.getFeatureAxes().getAsValueRange<StringAttr>());
}

std::optional<Axis> AxisAnalysis::find(StringRef name) const {
  const auto *found = llvm::find(names, name);
  return found == names.end() ? std::nullopt : std::optional<Axis>(found - names.begin());
}

Axis AxisAnalysis::axis(StringRef name) const {
  return static_cast<Axis>(llvm::find(names, name) - names.begin());
}

AxisSet AxisAnalysis::namedBy(Operation *op) const {
  AxisSet named;
  for (StringRef key : {"axis", "along", "angleAxis"})
    if (auto name = op->getAttrOfType<StringAttr>(key))
      named = named | AxisSet{axis(name)};
  return named;
}

AxisSet AxisAnalysis::touchedBy(Operation *op) {
  AxisSet touched;
  for (Value value : llvm::concat<Value>(op->getOperands(), op->getResults()))
    touched = touched | of(value);
  if (auto output = dyn_cast<OutputOp>(op))
    touched = touched | of(output.getDims());
  return touched;
}

AxisSet AxisAnalysis::summedBy(Operation *op) const {
  return isa<ContractOp, ReduceOp>(op) ? AxisSet{axis(op->getAttrOfType<StringAttr>("axis"))}
                                       : AxisSet();
}

AxisSet AxisAnalysis::allFeatures() const {
  AxisSet axes;
  for (Axis axis = kFirstFeature; axis < static_cast<Axis>(names.size()); ++axis)
    axes = axes | AxisSet{axis};
  return axes;
}

std::string AxisAnalysis::describe(AxisSet axes) const {
  auto listed = llvm::map_to_vector(axes.list(), [&](Axis axis) { return name(axis); });
  return "[" + llvm::join(listed, ", ") + "]";
}

AxisSet AxisAnalysis::of(ArrayAttr dimsOrNames) const {
  AxisSet axes;
  for (Attribute entry : dimsOrNames) {
    auto dim = dyn_cast<DimAttr>(entry);
    // What a span picks along B still differs from span to span.
    bool isOneEntry = dim && dim.getPick().isFixed() && dim.getPick().anchor != Anchor::Span;
    if (dim && (isOneEntry || (strip > 1 && !dim.getGroup().empty()) ||
                (dim.getBlock() != 0 && axis(dim.getAxis()) >= kHead)))
      continue;
    axes = axes | AxisSet{axis(dim ? dim.getAxis() : cast<StringAttr>(entry).getValue())};
  }
  return axes;
}

AxisSet AxisAnalysis::of(Value value) {
  if (auto found = known.find(value); found != known.end())
    return found->second;
  AxisSet axes = infer(value);
  return known[value] = axes;
}

AxisSet AxisAnalysis::infer(Value value) {
  const AxisSet time{kTime}, perHead{kBatch, kHead};
  auto ofState = [&](Operation *loop, unsigned index) {
    return perHead | of(cast<ArrayAttr>(loop->getAttrOfType<ArrayAttr>("stateAxes")[index]));
  };
  if (auto state = dyn_cast<BlockArgument>(value)) {
    Operation *loop = state.getOwner()->getParentOp();
    return ofState(loop, state.getArgNumber()) | (isa<ScanOp>(loop) ? time : AxisSet{});
  }

  Operation *op = value.getDefiningOp();
  unsigned index = cast<OpResult>(value).getResultNumber();
  if (isLoop(op))
    return index < op->getNumOperands()
               ? ofState(op, index)
               : of(op->getRegion(0).front().back().getOperand(index)) | time;

  AxisSet all;
  for (Value operand : op->getOperands())
    all = all | of(operand);
  if (const LanguageExtension *extension = LanguageExtension::of(op))
    return extension->inferAxes(op, all, *this);
  return TypeSwitch<Operation *, AxisSet>(op)
      .Case([&](InputOp input) { return of(input.getDims()); })
      .Case<GivenOp, TotalOp>([&](auto) { return AxisSet{}; })
      .Case([&](IndexOp index) { return AxisSet{axis(index.getAlong())}; })
      .Case([&](RotateOp rotate) {
        return (all - AxisSet{axis(rotate.getAngleAxis())}) | AxisSet{axis(rotate.getAlong())};
      })
      .Case([&](GatherOp gather) { return all - AxisSet{axis(gather.getAlong())}; })
      .Case([&](TwistOp twist) {
        return (all - AxisSet{axis(twist.getAlong())}) | AxisSet{axis(twist.getAngleAxis())};
      })
      .Case<AtOp, HasTokenOp>([&](auto token) {
        return (all - time) | AxisSet{kBatch} | (token.getPick().isFixed() ? AxisSet() : time);
      })
      .Case([&](RunningOp running) {
        return perHead | of(running.getStateAxes()) | (index == 0 ? time : AxisSet());
      })
      .Case<ContractOp, ReduceOp, ApplyOp>(
          [&](auto sum) { return all - AxisSet{axis(sum.getAxis())}; })
      .Case([&](ConvOp conv) {
        return perHead | (index == 0 ? AxisSet{axis(conv.getHistoryAxis())} : time);
      })
      .Case([&](ConvAdjointOp adjoint) {
        auto conv = adjoint.getOutput().getDefiningOp<ConvOp>();
        return index == 2
                   ? of(conv.getFinalState())
                   : perHead | time | (index == 1 ? AxisSet{axis(conv.getTapAxis())} : AxisSet());
      })
      .Default(all);
}

} // namespace recurc::rec
