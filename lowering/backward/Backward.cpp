#include "lowering/backward/Backward.h"

#include "lowering/analysis/Diagonal.h"
#include "lowering/chunk/Rewrites.h"
#include "lowering/plan/Feeders.h"
#include "lowering/plan/Selects.h"
#include "lowering/plan/Stateless.h"
#include "lowering/support/Forms.h"
#include "lowering/target/Target.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {

namespace {

/// The tokens in a span of a convolution's backward pass. Each span writes a partial sum of the
/// weight's gradient, so shorter spans give more blocks but more to add up.
constexpr int kConvSpan = 128;

/// The tokens between two saved states of a serial backward pass. Shorter spans need more workspace
/// and less recomputation. States that are small enough for strips are cheap to save, and are saved
/// often enough that a span's values stay on the chip.
constexpr int kReplaySpan = 32, kShortReplaySpan = 16;
/// The vectors of a long span of wider matrices would not fit in shared memory either.
constexpr int64_t kWidestStateOfLongSpan = 64;

/// The gradient of a weight with more elements than this would crowd a replay's registers.
constexpr int64_t kMostElementsSummedInPlace = 4096;
/// Every target's chunked kernels take this many keys, and have room for this many writes.
constexpr int64_t kMostKeysOfWeight = 256;
constexpr size_t kMostTermsOfWeight = 2;

/// A block of a divided replay holds kDividedExtent channels with all their entries. With this many
/// entries, that is 16 registers in each of 256 threads.
constexpr int64_t kMostEntriesOfChannel = 128;

/// An axis along which the entries of a matrix state have nothing to do with each other, such as
/// Mamba's channels. Blocks can divide it in the backward pass too, if a later stage finishes the
/// gradients that are sums along it.
std::optional<Axis> findChannels(FuncOp func, ScanOp scan, AxisAnalysis &axes) {
  AxisSet used, independent = axes.allFeatures();
  bool movesEntries = false;
  func.getBody()->walk([&](Operation *op) {
    used = used | axes.touchedBy(op).features();
    independent = independent - axes.namedBy(op);
    movesEntries |= isa<GatherOp, RotateOp, TwistOp, ApplyOp, PartnerOp>(op);
  });
  for (Value state : scan.getStates())
    independent = independent & axes.of(state);
  if (movesEntries || used.size() != 2 || independent.empty())
    return std::nullopt;
  Axis channels = std::ranges::max(independent.list(), {}, [&](Axis x) { return axes.size(x); });
  Axis entries = (used - AxisSet{channels}).list().front();
  // With a select, these stages may only stand by for a NaN. Long partial sums would then take much
  // of the workspace for nothing.
  int64_t mostEntries = hasSelectOnMatrix(scan, axes) ? kDividedExtent : kMostEntriesOfChannel;
  if (axes.size(channels) <= kDividedExtent || axes.size(entries) > mostEntries)
    return std::nullopt;
  return channels;
}

/// Whether a replay may start from states that were rounded to bf16, which halves its largest
/// buffer. The results must have only that precision themselves, and the whole step must be affine
/// in its states. The error then stays relative to the state, as where a chunked form rounds it for
/// its products. Any other op, such as a comparison or a cosine, could magnify it.
bool toleratesBf16States(ScanOp scan) {
  return llvm::all_of(scan.getStates(), [&](Value state) {
    StateAnalysis analysis(state);
    return llvm::all_of(scan.getBody()->without_terminator(),
                        [&](Operation &op) { return analysis.isAffine(&op); });
  });
}

/// For y = s exp(g), where s is one of the replayed `states` and each of its entries has a decay of
/// its own, adds ds = dy exp(g) and dg = ds · s. The usual dg = dy · y would make a replay keep y
/// in registers beside s, or compute it again. False if the op is not such a product.
bool differentiateDecay(Operation *op, ArrayRef<Value> states, Adjoints &adjoints, Algebra &b) {
  if (!isa<arith::MulFOp>(op) || !adjoints.of(op->getResult(0)) ||
      adjoints.onceOf(op->getResult(0)))
    return false;
  Value state = op->getOperand(0), decay = op->getOperand(1);
  if (!llvm::is_contained(states, state))
    std::swap(state, decay);
  auto power = decay.getDefiningOp<math::ExpOp>();
  AxisSet has = b.axes.of(state);
  if (!llvm::is_contained(states, state) || !power || b.axes.of(decay).features() != has.features())
    return false;
  Value ofState = b.mul(adjoints.of(op->getResult(0)), decay);
  adjoints.add(state, ofState, has);
  adjoints.add(power.getOperand(), b.mul(ofState, state), has);
  return true;
}

} // namespace

bool isScaledTensor(Value value, AxisAnalysis &axes) {
  Operation *op = value.getDefiningOp();
  auto wide = llvm::filter_to_vector(op->getOperands(),
                                     [&](Value x) { return !axes.of(x).features().empty(); });
  return wide.empty() || (isa<arith::MulFOp, arith::DivFOp, arith::NegFOp>(op) &&
                          wide.size() == 1 && isScaledTensor(wide[0], axes));
}

Backward::Backward(FuncOp func, DictionaryAttr gradients)
    : graph(func), scan(dyn_cast<ScanOp>(findRecurrence(func))), gradients(gradients),
      adjoints(graph) {
  for (auto input : func.getOps<InputOp>())
    if (gradients.contains(nameOfGradient(input)))
      wanted.push_back(input);
  adjoints.activate(wanted);
}

std::optional<Sides> Backward::isolateMatrix() {
  if (hoistFeeders(graph))
    retimeWrites(graph.func);
  scan = cast<ScanOp>(findRecurrence(graph.func));
  auto found = findSides(graph.func);
  if (auto *reason = std::get_if<Obstacle>(&found)) {
    ownObstacle = *reason;
    return std::nullopt;
  }
  return std::get<0>(found).front();
}

void Backward::pinSums(StageId readsStage, function_ref<bool(Operation *)> moves) {
  llvm::SaveAndRestore<std::optional<StageId>> early(graph.preScanStage, readsStage);
  for (Operation &op : *graph.func.getBody())
    if (isa<ContractOp, ReduceOp>(op) && graph.axes.of(op.getResult(0)).has(kTime) && moves(&op) &&
        !graph.hasStage(op.getResult(0)))
      graph.pinToFeeder(op.getResult(0));
}

std::optional<Obstacle> Backward::checkReadyBy(StageId scanStage, Value value) {
  if (graph.stageOf(value) <= scanStage)
    return std::nullopt;
  return Obstacle{value.getLoc(),
                  "gradients are chunked only where the step mixes no entries of what it "
                  "reads back into the state, and outputs take the final state as it is"};
}

Value Backward::gradientOf(OutputOp output) {
  return graph.read({gradientName(output.getName()), output.getDims(), output.getBindingAttr()});
}

FailureOr<SmallVector<Value>> Backward::seedFinalStates(ValueRange finals) {
  for (auto [result, final] : llvm::zip(findRecurrence(graph.func)->getResults(), finals))
    if (result != final)
      result.replaceAllUsesWith(final);
  adjoints.activate(finals);
  for (auto output : llvm::to_vector(graph.func.getOps<OutputOp>()))
    if (!graph.axes.of(output.getDims()).has(kTime))
      adjoints.add(output.getValue(), gradientOf(output), graph.axes.of(output.getDims()));
  if (failed(adjoints.sweep(nullptr, findRecurrence(graph.func))))
    return failure();
  return llvm::map_to_vector(finals,
                             [&](Value final) { return graph.b.orZero(adjoints.onceOf(final)); });
}

void Backward::seedLoop(ValueRange outputs, ValueRange ofInitialStates) {
  for (auto [value, result] : llvm::zip(outputs, scan.getOutputs()))
    for (Operation *user : result.getUsers())
      adjoints.add(value, gradientOf(cast<OutputOp>(user)),
                   graph.axes.of(cast<OutputOp>(user).getDims()));
  for (auto [init, adjoint] : llvm::zip(scan.getInits(), ofInitialStates))
    adjoints.add(init, adjoint, graph.axes.of(adjoint));
}

void Backward::contributeGradients() {
  for (Value value : wanted) {
    auto input = value.getDefiningOp<InputOp>();
    std::string name = nameOfGradient(input);
    Port port{name, input.getDims(), gradients.getAs<BindingAttr>(name)};
    if (input->hasAttr(plan::kPassedAttribute))
      port.dims =
          graph.b.getArrayAttr(llvm::to_vector_of<Attribute>(bufferDimsOf(input, graph.axes)));
    Value perToken = adjoints.of(value), once = adjoints.onceOf(value);
    if (perToken)
      graph.contribute(perToken, port);
    if (once || !perToken)
      graph.contribute(graph.b.orZero(once), port);
  }
}

LogicalResult Backward::convolve() {
  auto conv = cast<ConvOp>(findRecurrence(graph.func));
  graph.span = kConvSpan;
  graph.tail = graph.addParallelStage("the gradients");
  adjoints.activate(conv->getResults());
  for (auto output : llvm::to_vector(graph.func.getOps<OutputOp>()))
    if (graph.axes.of(output.getDims()).has(kTime))
      adjoints.add(output.getValue(), gradientOf(output), graph.axes.of(output.getDims()));

  FailureOr<SmallVector<Value>> seed = seedFinalStates(conv.getFinalState());
  if (failed(seed))
    return failure();

  Type f32 = graph.b.getF32Type();
  Value ofOutput = graph.b.orZero(adjoints.of(conv.getOutput()));
  auto adjoint =
      ConvAdjointOp::create(graph.b, f32, f32, f32, conv.getOutput(), seed->front(), ofOutput);
  for (auto [operand, term] : llvm::zip(conv->getOperands(), adjoint->getResults()))
    adjoints.add(operand, term, graph.axes.of(term));
  if (failed(adjoints.sweep()))
    return failure();
  contributeGradients();
  return success();
}

LogicalResult Backward::differentiateStateless() {
  SmallVector<Value> outputs = addTokenStage(graph, "the gradients");

  seedLoop(outputs, {});
  if (failed(adjoints.sweep()))
    return failure();
  contributeGradients();
  return success();
}

void Backward::deferOuterProducts(Value weight, StageId reversing) {
  AxisAnalysis &axes = graph.axes;
  SmallVector<Axis> sides = axes.of(weight).features().list();
  if (sides.size() != 2 || axes.of(weight).has(kTime) || !adjoints.of(weight) ||
      axes.size(sides[0]) * axes.size(sides[1]) <= kMostElementsSummedInPlace)
    return;
  SmallVector<Value> terms{adjoints.of(weight)};
  for (size_t i = 0; i < terms.size(); ++i)
    while (auto sum = terms[i].getDefiningOp<arith::AddFOp>()) {
      terms[i] = sum.getLhs();
      terms.push_back(sum.getRhs());
    }
  auto isTokenVector = [&](Value x) {
    return axes.of(x).has(kTime) && axes.of(x).features().size() == 1;
  };
  if (!llvm::all_of(terms, [&](Value term) {
        auto product = term.getDefiningOp<arith::MulFOp>();
        return product && axes.of(term).features().size() == 2 &&
               llvm::all_of(product->getOperands(), isTokenVector);
      }))
    return;

  if (axes.size(sides[0]) > axes.size(sides[1]))
    std::swap(sides[0], sides[1]);
  plan::Work work;
  if (axes.size(sides[0]) <= kMostKeysOfWeight && terms.size() <= kMostTermsOfWeight)
    work.rows = graph.b.getStringAttr(axes.name(sides[1]));
  StageId stage = graph.addStage(work, "the gradient of a weight");
  Carry &sum = graph.addCarry(stage, {sides[0], sides[1]});
  sum.init = graph.b.number(0);
  sum.next = sum.current;
  for (Value term : terms) {
    SmallVector<Value> vectors(term.getDefiningOp()->getOperands());
    for (Value vector : vectors)
      if (!vector.getDefiningOp<InputOp>())
        graph.pin(vector, std::max(reversing, graph.stageOf(vector)));
    Value product = graph.pin(graph.b.product(vectors), stage);
    sum.next = graph.pin(graph.b.add(sum.next, product), stage);
  }
  adjoints.replaceByTotal(weight, sum.final);
}

void Backward::sumOverTokens(Operation *op, StageId reversing) {
  Value value = op->getResult(0), term = adjoints.of(value);
  AxisSet has = graph.axes.of(value);
  if (!term || has.has(kTime) || has.features().size() < 2 || graph.stageOf(term) != reversing)
    return;
  Carry &sum = graph.addCarry(reversing, has.features());
  sum.init = graph.b.number(0);
  sum.next = graph.b.add(sum.current, term);
  adjoints.replaceByTotal(value, sum.final);
}

LogicalResult Backward::replay() {
  bool hasStrips = graph.func.stripHeads() > 1;
  if (!isForCpu(graph.func) && !hasStrips) {
    if (std::optional<LogicalResult> recorded = record())
      return *recorded;
    if (std::optional<Axis> channels = findChannels(graph.func, scan, graph.axes))
      return replaySpans(kShortReplaySpan, toleratesBf16States(scan), channels);
  }
  auto isWide = [&](Value state) {
    SmallVector<Axis> features = graph.axes.of(state).features().list();
    return features.size() > 1 && graph.axes.size(features.back()) > kWidestStateOfLongSpan;
  };
  bool isShort = hasStrips || llvm::any_of(scan.getStates(), isWide);
  // Rounding the saved states pays only where they outweigh the caller's tensors. That is so for a
  // divided replay, above, and for strips of heads.
  return replaySpans(isShort ? kShortReplaySpan : kReplaySpan,
                     /*mayRound=*/hasStrips && toleratesBf16States(scan), std::nullopt);
}

LogicalResult Backward::stream() {
  std::variant<DiagonalStep, Obstacle> found = DiagonalStep::analyze(graph.func);
  if (auto *reason = std::get_if<Obstacle>(&found)) {
    ownObstacle = *reason;
    return failure();
  }
  // The gradient of an input that lacks an axis is a sum along it.
  auto &step = std::get<DiagonalStep>(found);
  bool hasSums = !step.divided || llvm::any_of(wanted, [&](Value x) {
    return !graph.axes.of(x).has(*step.divided);
  });
  std::optional<Axis> dividedBySums;
  if (hasSums)
    step.divided = dividedBySums = isForCpu(graph.func) ? std::nullopt : step.dividedBySums;
  return replaySpans(std::max(step.tileTokens(graph.axes, /*isReplay=*/true), 1),
                     /*mayRound=*/false, dividedBySums);
}

LogicalResult Backward::replaySpans(int span, bool mayRound, std::optional<Axis> dividedBySums) {
  auto count = static_cast<int>(scan.getInits().size());
  auto addStage = [&](plan::Work work, const char *purpose) {
    return dividedBySums ? graph.addDividedStage(work, *dividedBySums, purpose)
                         : graph.addStage(work, purpose);
  };
  StageId saving = addStage({.span = span}, "the state at each span's start");
  StageId reversing = addStage({.reverse = true, .span = span, .replayed = count}, "the gradients");
  graph.tail = dividedBySums ? graph.addParallelStage("the remaining gradients") : reversing;

  // Each state has three carries: in the first stage, replayed in the second, and its adjoint.
  SmallVector<Carry *> saved, replayed, ofStates;
  graph.copyStep(scan, saving, saved);
  SmallVector<Value> outputs = graph.copyStep(scan, reversing, replayed);
  FailureOr<SmallVector<Value>> seeds = seedFinalStates(each(saved, &Carry::final));
  if (failed(seeds))
    return failure();

  adjoints.activate(each(replayed, &Carry::current));
  for (int i = 0; i < count; ++i) {
    AxisSet has = graph.axes.of(saved[i]->final);
    saved[i]->init = scan.getInits()[i];
    replayed[i]->init = saved[i]->edge;
    saved[i]->mayRoundEdge = mayRound && !has.features().empty();
    ofStates.push_back(&graph.addCarry(reversing, has.features()));
    ofStates[i]->init = (*seeds)[i];
    adjoints.add(replayed[i]->next, ofStates[i]->current, has);
  }
  seedLoop(outputs, each(ofStates, &Carry::final));
  SmallVector<Value> states = each(replayed, &Carry::current);
  bool takesOneHead = !isForCpu(graph.func) && graph.func.stripHeads() == 1;
  auto intercept = [&](Operation *op) {
    if (takesOneHead && isInForm(graph.func, plan::FormKind::Serial))
      sumOverTokens(op, reversing);
    return differentiateDecay(op, states, adjoints, graph.b);
  };
  if (failed(adjoints.sweep(intercept)))
    return failure();
  for (int i = 0; i < count; ++i)
    ofStates[i]->next = graph.b.orZero(adjoints.of(replayed[i]->current));
  if (takesOneHead && !dividedBySums)
    for (Value input : wanted)
      deferOuterProducts(input, reversing);
  contributeGradients();
  return success();
}

} // namespace recurc
