// Cuts long sequences into segments that are scanned in parallel. A scan has only a few blocks for
// each head of each sequence, so a few long sequences would leave most SMs idle.
//
// If the step is affine in a state s, a whole segment takes s to M s + N, where M and N do not
// depend on s. That gives four recurrences:
//
// 1. N, on all segments in parallel: the step, started from zero.
// 2. M, on all segments in parallel: the step's linear part, started from the identity.
// 3. The *chain*, a short serial scan with one step s ← M s + N for each segment. It gives the
//    state at each segment's start, and the final state.
// 4. The step itself, on all segments in parallel, started from those states. It gives the outputs.
//
// For example, take s ← s / 2 + x from s = 8, with x = (2, 1, 8, 4). One token at a time, s is 6,
// 4, 10, 9. In two segments:
//
//     segment   x        N   M     start           s at its tokens
//     0         (2, 1)   2   1/4   8               6, 4
//     1         (8, 4)   8   1/4   8/4 + 2 = 4     10, 9
//
// With several states, 1 to 3 are repeated for each in turn, since its M and N may depend on the
// true values of the states before it.
//
// A backward pass first finds the same starts. The adjoint Λ at a segment's end becomes Mᵀ Λ + N′
// at its start, where N′ is what the segment's own outputs contribute. Those are chained likewise,
// from the last segment to the first, and from the last state to the first.
#include "dialect/contract/Indices.h"
#include "lowering/plan/Graph.h"
#include "lowering/plan/Stateless.h"
#include "lowering/rec/Rewrites.h"
#include "lowering/split/Passes.h"
#include "lowering/split/StateParts.h"
#include "lowering/support/Algebra.h"
#include "lowering/support/Forms.h"
#include "lowering/support/Types.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {
namespace {

/// The buffers of one state, each with an entry for each segment: `start` is the state at its
/// start, `end` is N, and `transition` is M. The gradient of `start` is N′, and
/// that of `end` is Λ at the segment's end. No name in a spec has a `~`.
struct Names {
  explicit Names(const StatePart &part)
      : start("~start" + std::to_string(part.index)), end("~end" + std::to_string(part.index)),
        transition("~transition" + std::to_string(part.index)) {}

  std::string start, end, transition;
};

/// Appends the buffers and the recurrences for segments to a program.
class SegmentProgram {
public:
  /// `func` is a copy of the whole call's function. `gradients` is null in a forward pass.
  SegmentProgram(plan::ProgramOp program, FuncOp func, DictionaryAttr gradients)
      : func(func), gradients(gradients), context(func.getContext()),
        atEnd(OpBuilder::atBlockEnd(program.getBody())),
        elementType(plan::optionsOf(program).getF64() ? atEnd.getF64Type() : atEnd.getF32Type()) {}

  void build(MutableArrayRef<StatePart> parts) {
    for (size_t i = 0; i < parts.size(); ++i) {
      summarize(parts.take_front(i + 1));
      chain(parts[i], /*isReverse=*/false);
    }
    if (gradients) {
      for (size_t i : llvm::reverse(llvm::seq(parts.size()))) {
        summarizeAdjoint(parts, i);
        chain(parts[i], /*isReverse=*/true);
      }
    }
    finish(parts);
  }

private:
  /// A buffer with an entry for each segment, whose last axis is contiguous.
  plan::BufferOp declare(const std::string &name, ArrayRef<StringRef> features) {
    AxisAnalysis axes(func);
    std::vector<std::string> names{kWholeCount, kBatchAxis, func.getHeadAxis().str()};
    std::vector<Count> shape{{kWholeCount}, {kSegmentCount}, {func.getHeadAxis().str()}};
    for (StringRef axis : features) {
      names.push_back(axis.str());
      // The axis of M's columns, such as "K.old", is not in `func`. It has the size of "K".
      if (!axes.find(axis))
        axis.consume_back(kOldSuffix);
      shape.push_back({"", axes.size(axes.axis(axis))});
    }
    auto alignment =
        static_cast<int>(std::gcd(kWidestAccessBytes, bytesOf(elementType) * shape.back().divisor));
    bindings[name] =
        BindingAttr::get(context, elementType, names.back(), alignment, /*mappable=*/true);
    return createBuffer(atEnd, func.getLoc(), name, elementType, names, shape);
  }

  /// A view of a declared buffer. Most functions treat each segment as a sequence, along B. A chain
  /// treats each as a token, along T, which `areTokens` asks for.
  Port port(const std::string &name, ArrayRef<StringRef> features, bool areTokens = false) {
    SmallVector<StringRef> leading{kBatchAxis, kTimeAxis, func.getHeadAxis()};
    if (!areTokens)
      leading.erase(leading.begin() + 1);
    return {name, dimsNamed(context, leading, features), bindings.at(name)};
  }

  static void addOutput(FuncOp own, Value value, const Port &port) {
    OpBuilder b = OpBuilder::atBlockEnd(own.getBody());
    port.createOutput(b, value);
  }

  /// A backward pass with a running angle needs more precise states than the forward pass finds.
  bool sharesResiduals() { return !func->hasAttr(plan::kCancelsAttribute); }

  static Value addInput(FuncOp own, const Port &port) {
    OpBuilder b = OpBuilder::atBlockBegin(own.getBody());
    return port.createInput(b, own.getLoc());
  }

  /// A copy of the function that runs on every segment. It has no outputs but, with `keepsTokens`,
  /// those with the axis T. The `known` states start from their true values, and the others from
  /// zero.
  OwningOpRef<FuncOp> copyForSegments(ArrayRef<StatePart> known, bool keepsTokens) {
    FuncOp own = func.clone();
    own->setAttr(plan::kSegmentsAttribute, UnitAttr::get(context));
    if (allowsBf16Intermediates(func))
      own->setAttr(plan::kNarrowAttribute, UnitAttr::get(context));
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

  /// Appends a recurrence. With `wanted`, it is the function's backward pass for those gradients.
  void add(OwningOpRef<FuncOp> own, StringRef purpose, DictionaryAttr wanted = {}) {
    if (!wanted)
      own->walk([](DetachOp op) { op.replaceAllUsesWith(op.getInput()); });
    // This cannot fail, since the outputs of tokens are those of a function that was normalized.
    std::ignore = normalize(*own);
    for (auto input : llvm::to_vector(own->getOps<InputOp>()))
      if (input->use_empty() && !(wanted && wanted.contains(gradientName(input.getName()))))
        input.erase();
    // Do not try the chunked form for a chain, which has few steps, or for a function without a
    // matrix state, which has none.
    bool isMinor = plan::Work::of(*own).overSegments || interfaceOf(*own).takesStrips;
    StringAttr text = purpose.empty() ? StringAttr() : atEnd.getStringAttr(purpose);
    auto recurrence = plan::RecurrenceOp::create(atEnd, func.getLoc(), text, wanted, isMinor);
    recurrence.getRegion().emplaceBlock().push_back(own.release());
  }

  /// The N of a wrapped state starts from minus its period, which the first token's wrap takes to
  /// where zero would have led. No wrap gives that number, so it marks a segment without tokens.
  static double markOfEmptySegment(const StatePart &part) {
    return -part.period.getValueAsDouble();
  }

  /// Finds N and M of the last of these states.
  void summarize(ArrayRef<StatePart> parts) {
    const StatePart &part = parts.back();
    Names names(part);
    // The starts and M are all that a backward pass needs of these stages.
    declare(names.start, part.axes).setResidual(sharesResiduals());
    declare(names.end, part.axes);
    OwningOpRef<FuncOp> offset = copyForSegments(parts.drop_back(), false);
    Operation *scan = findRecurrence(*offset);
    if (part.period) {
      AxisAnalysis axes(*offset);
      scan->setOperand(part.index, Algebra(scan, axes).number(markOfEmptySegment(part)));
    }
    addOutput(*offset, scan->getResult(part.index), port(names.end, part.axes));
    dropUnusedStates(*offset);
    add(std::move(offset), "what each segment adds to a state");

    std::string old = (part.mixed + kOldSuffix).str();
    declare(names.transition,
            part.mixed.empty() ? part.factorAxes : SmallVector<StringRef>{old, part.mixed})
        .setResidual(sharesResiduals());
    OwningOpRef<FuncOp> transition = copyForSegments(parts.drop_back(), false);
    OutputOp matrix = makeTransition(*transition, part, names.transition);
    matrix.setBindingAttr(bindings.at(names.transition));
    add(std::move(transition), "what each segment keeps of that state");
  }

  /// A copy of the function whose backward pass runs on every segment. The `seeded` states become
  /// outputs, so that their adjoints start from what their chains have found at each segment's end.
  OwningOpRef<FuncOp> copyForAdjoints(ArrayRef<StatePart> parts, ArrayRef<StatePart> seeded) {
    OwningOpRef<FuncOp> own = copyForSegments(parts, true);
    for (const StatePart &part : seeded) {
      Port seed = port(gradientName(Names(part).end), part.axes);
      seed.name = Names(part).end;
      addOutput(*own, findRecurrence(*own)->getResult(part.index), seed);
    }
    return own;
  }

  /// Finds N′ of one state: the gradient of its start, if its adjoint at the segment's end is zero.
  /// Where no gradient can reach the state, N′ is zero and gets no buffer.
  void summarizeAdjoint(ArrayRef<StatePart> parts, size_t which) {
    Names names(parts[which]);
    declare(gradientName(names.end), parts[which].axes);
    OwningOpRef<FuncOp> own = copyForAdjoints(parts, parts.drop_front(which + 1));
    if (own->getOps<OutputOp>().empty())
      return;
    declare(gradientName(names.start), parts[which].axes);
    std::string name = gradientName(names.start);
    add(std::move(own), "what each segment adds to a state's gradient",
        atEnd.getDictionaryAttr(atEnd.getNamedAttr(name, bindings.at(name))));
  }

  /// Forwards s ← M s + N, or backwards Λ ← Mᵀ Λ + N′, with a token for each segment.
  void chain(StatePart &part, bool isReverse) {
    Names names(part);
    OwningOpRef<FuncOp> own = func.clone();
    own->removePackedAttr();
    own.get()->removeAttr(plan::kDecodeAttribute);
    if (allowsBf16Intermediates(func))
      own.get()->setAttr(plan::kNarrowAttribute, UnitAttr::get(context));
    plan::Work{.reverse = isReverse, .overSegments = true}.applyTo(*own);
    SmallVector<StringRef> features = part.factorAxes;
    if (!part.mixed.empty())
      features = {addOldAxis(*own, part.mixed), part.mixed};
    auto old = cast<ScanOp>(findRecurrence(*own));
    AxisAnalysis axes(*own);
    Algebra b(old, axes);
    Value init = old.getInits()[part.index];
    if (isReverse)
      init = part.output ? addInput(*own, {gradientName(part.output.getName()),
                                           part.output.getDims(), part.output.getBindingAttr()})
                         : b.number(0);
    std::string added = isReverse ? gradientName(names.start) : names.end;
    Value term = bindings.contains(added) ? addInput(*own, port(added, part.axes, true)) : Value();
    bool isTransposed = isReverse && !part.mixed.empty();
    Port matrix = port(names.transition, features, true);
    // Mᵀ is M with the strides of its two axes swapped, so its other axis is the contiguous one.
    if (isTransposed)
      matrix.binding =
          BindingAttr::get(context, matrix.binding.getDtype(), features[0],
                           matrix.binding.getAlignment(), matrix.binding.getMappable());
    Value factor = addInput(*own, matrix);
    if (isTransposed)
      factor.getDefiningOp()->setAttr(plan::kTransposedAttribute, b.getUnitAttr());

    auto scan = ScanOp::create(b, SmallVector<Type>(2, b.getF32Type()), init,
                               b.getArrayAttr(old.getStateAxes()[part.index]));
    Value state = b.createBlock(&scan.getRegion(), {}, b.getF32Type(), b.getLoc())->getArgument(0);
    Value kept = part.mixed.empty() ? b.mul(factor, state)
                                    : b.make<ApplyOp>(factor, state, features[1], features[0]);
    Value next = b.add(kept, term);
    if (part.period && !isReverse) {
      // An empty sequence returns its state as it was given, even from outside the period.
      Value mark = b.number(markOfEmptySegment(part));
      Value isEmpty = arith::CmpFOp::create(b, arith::CmpFPredicate::OEQ, term, mark);
      next = arith::SelectOp::create(b, isEmpty, state, b.make<WrapOp>(next, part.period));
    }
    YieldOp::create(b, ValueRange{next, state});
    // Erase the old scan and the old outputs, all of which come after the new scan.
    while (&own->getBody()->back() != scan)
      own->getBody()->back().erase();
    addOutput(*own, scan.getResult(1),
              port(isReverse ? gradientName(names.end) : names.start, part.axes, true));
    if (std::optional<Port> last = resultOf(part, isReverse))
      addOutput(*own, scan.getResult(0), *last);
    add(std::move(own),
        isReverse ? "that gradient at each segment's end" : "that state at each segment's start");
  }

  /// The caller's tensor for a chain's last value, if it is wanted: the final state, or the
  /// gradient of the initial state.
  std::optional<Port> resultOf(StatePart &part, bool isReverse) {
    if (!gradients && part.output)
      return Port{part.output.getName().str(), part.output.getDims(), part.output.getBindingAttr()};
    if (!isReverse || !part.input)
      return std::nullopt;
    std::string name = gradientName(part.input.getName());
    auto binding = gradients.getAs<BindingAttr>(name);
    if (!binding)
      return std::nullopt;
    return Port{name, part.input.getDims(), binding};
  }

  /// Adds the step itself, or its backward pass, on every segment. It writes all the results that
  /// the chains have not.
  void finish(ArrayRef<StatePart> parts) {
    if (!gradients) {
      OwningOpRef<FuncOp> own = copyForSegments(parts, /*keepsTokens=*/true);
      if (!own->getOps<OutputOp>().empty())
        add(std::move(own), "");
      return;
    }
    NamedAttrList wanted(gradients);
    for (StatePart part : parts)
      if (part.input)
        wanted.erase(gradientName(part.input.getName()));
    if (!wanted.empty())
      add(copyForAdjoints(parts, parts), "", wanted.getDictionary(context));
  }

  FuncOp func;
  DictionaryAttr gradients;
  MLIRContext *context;
  OpBuilder atEnd;
  Type elementType;
  std::map<std::string, BindingAttr> bindings;
};

bool hasCheckpoints(FuncOp func) {
  auto indices = func->getAttrOfType<DictionaryAttr>(plan::kIndicesAttribute);
  return indices && indices.contains(kCheckpointSlots);
}

/// Adds the program for segments after the one for whole sequences, or says why there is none.
std::optional<Obstacle> addSegments(plan::RecurrenceOp whole, FuncOp func) {
  if (hasCheckpoints(func))
    return Obstacle{func.getLoc(), "checkpoints are written in order; ask for one segment"};
  OwningOpRef<FuncOp> copy = func.clone();
  auto found = findAffineParts(*copy);
  if (auto *obstacle = std::get_if<Obstacle>(&found))
    return *obstacle;
  OpBuilder b(func.getContext());
  b.setInsertionPointAfter(whole->getParentOp());
  auto program = plan::ProgramOp::create(b, func.getLoc(), plan::ProgramKind::Segments, nullptr);
  program.getRegion().emplaceBlock();
  SegmentProgram(program, *copy, whole.getGradientsAttr()).build(std::get<0>(found));
  return std::nullopt;
}

LogicalResult splitTime(FuncOp func) {
  auto whole = dyn_cast<plan::RecurrenceOp>(func->getParentOp());
  if (!whole || cast<plan::ProgramOp>(whole->getParentOp()).getKind() != plan::ProgramKind::Whole)
    return success();
  if (hasCheckpoints(func))
    if (std::optional<Obstacle> obstacle = findUnpooledState(func))
      return emitError(obstacle->location, "there are no checkpoints: ") << obstacle->reason;

  plan::SplitRequest request = plan::optionsOf(func).getSplit();
  bool isRequired = request == plan::SplitRequest::Always;
  if (request == plan::SplitRequest::Never || (!isRequired && isStateless(func)))
    return success();
  std::optional<Obstacle> obstacle = addSegments(whole, func);
  if (isRequired && obstacle)
    return emitError(obstacle->location, "time cannot be split: ") << obstacle->reason;
  if (isRequired)
    whole->getParentOp()->erase();
  return success();
}

} // namespace

#define GEN_PASS_DEF_PLANSPLITTIME
#include "lowering/split/Passes.h.inc"

namespace {

struct PlanSplitTime : impl::PlanSplitTimeBase<PlanSplitTime> {
  void runOnOperation() override {
    if (failed(forEachFunction(getOperation(), splitTime)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
