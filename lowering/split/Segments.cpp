// A segment takes each state s to M s + N. For each state in turn, N and M are found for all
// segments at once, and a short scan over the segments chains them into the state at each one's
// start. The step itself then runs on every segment from there.
//
// Backwards, the adjoint Λ at a segment's end becomes Mᵀ Λ + N′ at its start, where N′ is what the
// segment's own outputs contribute. Those are chained likewise, from the last state to the first.
#include "lowering/split/Segments.h"

#include "dialect/contract/Indices.h"
#include "lowering/kernel/Frame.h"
#include "lowering/plan/Graph.h"
#include "lowering/rec/Rewrites.h"
#include "lowering/split/StateParts.h"
#include "lowering/support/Algebra.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {
namespace {

std::string gradientOf(StringRef tensor) { return std::string(kGradientPrefix) + tensor.str(); }

/// The temporaries of one state. No name in a spec starts like theirs.
struct Names {
  explicit Names(const StatePart &part)
      : start("~start" + std::to_string(part.index)), end("~end" + std::to_string(part.index)),
        transition("~transition" + std::to_string(part.index)) {}

  std::string start, end, transition;
};

class SegmentPlanner {
public:
  SegmentPlanner(const Problem &whole, FuncOp func, Plan &plan,
                 function_ref<void(const Problem &)> solve)
      : whole(whole), func(func), context(func.getContext()), plan(plan), solve(solve) {}

  void run(MutableArrayRef<StatePart> parts) {
    auto firstStep = static_cast<int>(plan.steps.size());
    for (size_t i = 0; i < parts.size(); ++i) {
      summarize(parts.take_front(i + 1));
      chain(parts[i], /*isReverse=*/false);
    }
    for (size_t i = whole.options.backward ? parts.size() : 0; i-- > 0;) {
      summarizeAdjoint(parts, i);
      chain(parts[i], /*isReverse=*/true);
    }
    finish(parts);
    plan.firstSplitStep = firstStep;
    plan.form = isChunked ? "chunked" : "serial";
    for (Temporary &temporary : plan.temporaries)
      if (bindings.contains(temporary.name))
        temporary.firstStep = firstStep, temporary.lastStep = INT_MAX;
  }

private:
  /// A tensor with an entry for each segment, whose last axis is contiguous.
  void declare(const std::string &name, ArrayRef<StringRef> features) {
    DType dtype = whole.options.doublePrecision ? DType::F64 : DType::F32;
    AxisAnalysis axes(func);
    Temporary temporary{name,
                        bytesOf(dtype),
                        {kWholeCount, kBatchAxis, func.getHeadAxis().str()},
                        {{kWholeCount}, {kSegmentCount}, {func.getHeadAxis().str()}}};
    for (StringRef axis : features) {
      temporary.axes.push_back(axis.str());
      if (!axes.find(axis))
        axis.consume_back(kOldSuffix);
      temporary.shape.push_back({"", axes.size(axes.axis(axis))});
    }
    bindings[name] = {.dtype = dtype,
                      .unitAxis = temporary.axes.back(),
                      .alignment = static_cast<int>(
                          std::gcd(16, bytesOf(dtype) * temporary.shape.back().divisor))};
    plan.temporaries.push_back(temporary);
  }

  /// The tensor as a function sees it whose sequences are segments, or whose tokens are.
  Port port(const std::string &name, ArrayRef<StringRef> features, bool areTokens = false) {
    SmallVector<StringRef> leading{kBatchAxis, kTimeAxis, func.getHeadAxis()};
    if (!areTokens)
      leading.erase(leading.begin() + 1);
    return {name, dimsNamed(context, leading, features),
            bindingAttribute(bindings.at(name), context)};
  }

  static void addOutput(FuncOp own, Value value, const Port &port) {
    OpBuilder b = OpBuilder::atBlockEnd(own.getBody());
    OutputOp::create(b, value.getLoc(), value, port.name, port.dims, nullptr, nullptr, nullptr,
                     nullptr, port.binding);
  }

  static Value addInput(FuncOp own, const Port &port) {
    OpBuilder b = OpBuilder::atBlockBegin(own.getBody());
    return port.createInput(b, own.getLoc());
  }

  /// A copy of the function for segments, without its final states. The `known` states start from
  /// their true values, and the others from zero.
  OwningOpRef<FuncOp> copyForSegments(ArrayRef<StatePart> known, bool keepsTokens) {
    FuncOp own = func.clone();
    own->setAttr(kSegmentedAttribute, UnitAttr::get(context));
    if (isDueSixteenBits(func))
      own->setAttr(kNarrowAttribute, UnitAttr::get(context));
    for (auto output : llvm::to_vector(own.getOps<OutputOp>()))
      if (!keepsTokens || !BoundTensor(output).dim(kTimeAxis))
        output.erase();
    auto scan = cast<ScanOp>(findRecurrence(own));
    AxisAnalysis axes(own);
    Value zero = Algebra(scan, axes).number(0);
    for (OpOperand &init : scan->getOpOperands())
      init.set(zero);
    for (const StatePart &part : known)
      scan->setOperand(part.index, addInput(own, port(Names(part).start, part.axes)));
    return own;
  }

  /// The steps that `own` becomes get this purpose, unless it is empty.
  void add(FuncOp own, Signature signature, bool isBackward, const std::string &purpose) {
    if (!isBackward)
      own.walk([](DetachOp op) { op.replaceAllUsesWith(op.getInput()); });
    std::ignore = normalize(own);
    for (auto input : llvm::to_vector(own.getOps<InputOp>()))
      if (input->use_empty() &&
          !(isBackward && signature.tensors.contains(gradientOf(input.getName()))))
        input.erase();
    CompileOptions options = whole.options;
    options.backward = isBackward;
    if (own.getStage() || interfaceOf(own).takesStrips)
      options.form = Form::Serial, options.chunk = 0;
    size_t first = plan.steps.size();
    solve({own, std::move(signature), options});
    isChunked |= plan.form == "chunked";
    for (Step &step :
         MutableArrayRef(plan.steps).drop_front(purpose.empty() ? plan.steps.size() : first))
      step.purpose = purpose;
  }

  /// Finds N and M of the last of these states.
  void summarize(ArrayRef<StatePart> parts) {
    const StatePart &part = parts.back();
    Names names(part);
    declare(names.start, part.axes);
    declare(names.end, part.axes);
    OwningOpRef<FuncOp> offset = copyForSegments(parts.drop_back(), false);
    addOutput(*offset, findRecurrence(*offset)->getResult(part.index), port(names.end, part.axes));
    dropUnusedStates(*offset);
    add(*offset, whole.signature, false, "what each segment adds to a state");

    std::string old = (part.mixed + kOldSuffix).str();
    declare(names.transition,
            part.mixed.empty() ? part.factorAxes : SmallVector<StringRef>{old, part.mixed});
    OwningOpRef<FuncOp> transition = copyForSegments(parts.drop_back(), false);
    makeTransition(*transition, part, names.transition)
        .setBindingAttr(bindingAttribute(bindings.at(names.transition), context));
    add(*transition, whole.signature, false, "what each segment keeps of that state");
  }

  /// The backward pass of segments, given the adjoints at their ends of the `seeded` states.
  OwningOpRef<FuncOp> copyForAdjoints(ArrayRef<StatePart> parts, ArrayRef<StatePart> seeded) {
    OwningOpRef<FuncOp> own = copyForSegments(parts, true);
    for (const StatePart &part : seeded) {
      Port seed = port(gradientOf(Names(part).end), part.axes);
      seed.name = Names(part).end;
      addOutput(*own, findRecurrence(*own)->getResult(part.index), seed);
    }
    return own;
  }

  /// Finds N′.
  void summarizeAdjoint(ArrayRef<StatePart> parts, size_t which) {
    Names names(parts[which]);
    declare(gradientOf(names.end), parts[which].axes);
    OwningOpRef<FuncOp> own = copyForAdjoints(parts, parts.drop_front(which + 1));
    if (own->getOps<OutputOp>().empty())
      return;
    declare(gradientOf(names.start), parts[which].axes);
    Signature signature = whole.signature;
    signature.tensors = {*bindings.find(gradientOf(names.start))};
    add(*own, signature, true, "what each segment adds to a state's gradient");
  }

  /// Forwards s ← M s + N, or backwards Λ ← Mᵀ Λ + N′, with a token for each segment.
  void chain(StatePart &part, bool isReverse) {
    Names names(part);
    OwningOpRef<FuncOp> own = func.clone();
    own->removePackedAttr();
    own.get()->removeAttr(kDecodeAttribute);
    Stage{.reverse = isReverse}.applyTo(*own);
    SmallVector<StringRef> features = part.factorAxes;
    if (!part.mixed.empty())
      features = {addOldAxis(*own, part.mixed), part.mixed};
    auto old = cast<ScanOp>(findRecurrence(*own));
    AxisAnalysis axes(*own);
    Algebra b(old, axes);
    Value init = old.getInits()[part.index];
    if (isReverse)
      init = part.output ? addInput(*own, {gradientOf(part.output.getName()), part.output.getDims(),
                                           part.output.getBindingAttr()})
                         : b.number(0);
    std::string added = isReverse ? gradientOf(names.start) : names.end;
    Value term = bindings.contains(added) ? addInput(*own, port(added, part.axes, true)) : Value();
    Port matrix = port(names.transition, features, true);
    bool isTransposed = isReverse && !part.mixed.empty();
    if (isTransposed)
      matrix.binding = BindingAttr::get(context, matrix.binding.getDtype(), features[0],
                                        matrix.binding.getAlignment(), false);
    Value factor = addInput(*own, matrix);

    auto scan = ScanOp::create(b, SmallVector<Type>(2, b.getF32Type()), init,
                               b.getArrayAttr(old.getStateAxes()[part.index]));
    Value state = b.createBlock(&scan.getRegion(), {}, b.getF32Type(), b.getLoc())->getArgument(0);
    Value next =
        b.add(part.mixed.empty() ? b.mul(factor, state)
                                 : b.make<ApplyOp>(factor, state, features[1], features[0]),
              term);
    YieldOp::create(
        b, ValueRange{part.period && !isReverse ? b.make<WrapOp>(next, part.period) : next, state});
    while (&own->getBody()->back() != scan)
      own->getBody()->back().erase();
    addOutput(*own, scan.getResult(1),
              port(isReverse ? gradientOf(names.end) : names.start, part.axes, true));
    if (std::optional<Port> last = resultOf(part, isReverse))
      addOutput(*own, scan.getResult(0), *last);

    size_t first = plan.steps.size();
    add(*own, whole.signature, false,
        isReverse ? "that gradient at each segment's end" : "that state at each segment's start");
    for (Step &step : MutableArrayRef(plan.steps).drop_front(first))
      stepOverSegments(step.variants[0].kernel, isTransposed ? matrix.name : "", features);
  }

  /// The caller's tensor that takes the end of a chain, if there is one.
  std::optional<Port> resultOf(StatePart &part, bool isReverse) {
    if (!whole.options.backward && part.output)
      return Port{part.output.getName().str(), part.output.getDims(), part.output.getBindingAttr()};
    if (!isReverse || !part.input)
      return std::nullopt;
    auto wanted = whole.signature.tensors.find(gradientOf(part.input.getName()));
    if (wanted == whole.signature.tensors.end())
      return std::nullopt;
    return Port{wanted->first, part.input.getDims(), bindingAttribute(wanted->second, context)};
  }

  /// Gives a chain's kernel the whole sequences as its batch, and their segments as its tokens.
  void stepOverSegments(Kernel &kernel, const std::string &transposed, ArrayRef<StringRef> sides) {
    for (Count &count : kernel.grid)
      if (count.size == kSequenceCount)
        count.size = kWholeCount;
    for (Argument &argument : kernel.arguments) {
      std::string &axis = argument.axis;
      if (argument.kind == Argument::Kind::Size)
        axis = axis == kTimeAxis ? kSegmentCount : axis == kSequenceCount ? kWholeCount : axis;
      else if (argument.tensor == transposed && llvm::is_contained(sides, axis))
        axis = sides[axis == sides[0] ? 1 : 0];
      else if (bindings.contains(argument.tensor))
        axis = axis == kBatchAxis ? kWholeCount : axis == kTimeAxis ? kBatchAxis : axis;
    }
  }

  /// Whatever is wanted beside what the chains write.
  void finish(ArrayRef<StatePart> parts) {
    bool isBackward = whole.options.backward;
    OwningOpRef<FuncOp> own =
        isBackward ? copyForAdjoints(parts, parts) : copyForSegments(parts, true);
    Signature signature = whole.signature;
    for (StatePart part : parts)
      if (part.input)
        signature.tensors.erase(gradientOf(part.input.getName()));
    auto isWanted = [&](InputOp x) { return signature.tensors.contains(gradientOf(x.getName())); };
    if (isBackward ? llvm::any_of(own->getOps<InputOp>(), isWanted)
                   : !own->getOps<OutputOp>().empty())
      add(*own, signature, isBackward, "");
  }

  const Problem &whole;
  FuncOp func;
  MLIRContext *context;
  Plan &plan;
  function_ref<void(const Problem &)> solve;
  std::map<std::string, TensorBinding> bindings;
  bool isChunked = false;
};

} // namespace

std::optional<Obstacle> planSegments(const Problem &whole, Plan &plan,
                                     function_ref<void(const Problem &)> solve) {
  OwningOpRef<FuncOp> func = FuncOp(whole.func).clone();
  if (whole.signature.indices.contains(kCheckpointSlots))
    return Obstacle{func->getLoc(), "checkpoints are written in order; ask for one segment"};
  auto found = findAffineParts(*func);
  if (auto *obstacle = std::get_if<Obstacle>(&found))
    return *obstacle;
  SegmentPlanner(whole, *func, plan, solve).run(std::get<0>(found));
  return std::nullopt;
}

} // namespace recurc
