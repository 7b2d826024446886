#include "lowering/backward/Phase.h"

#include "lowering/rec/Positions.h"
#include "lowering/target/Target.h"

#include <set>

using namespace mlir;
using namespace recurc::rec;

namespace recurc {
namespace {

/// What happens to a value if the phase grows by δ, and the state turns by δ with it. One that
/// *waves* is computed from the phase's sine or cosine, and may become part of one that turns.
enum class Response { Stays, Grows, Waves, Turns, Unknown };

/// The distance between the two keys of every pair, or 0 if they have no common one.
int distanceOf(const TurnedPairs &pairs) {
  std::set<int> distances;
  for (auto [first, second] : llvm::zip(pairs.first, pairs.second))
    if (first != kNoPosition)
      distances.insert(std::abs(second - first));
  return distances.size() == 1 ? *distances.begin() : 0;
}

/// Whether `rec.shift` can take the value along this axis.
bool canShift(Value value, Axis along, AxisAnalysis &axes) {
  llvm::SetVector<Value> reached;
  reached.insert(value);
  for (size_t i = 0; i < reached.size(); ++i) {
    Operation *op = reached[i].getDefiningOp();
    if (!axes.of(reached[i]).has(along))
      continue;
    if (!isElementwise(op) && !isa<InputOp>(op))
      return false;
    reached.insert_range(op->getOperands());
  }
  return true;
}

class Responses {
public:
  Responses(ScanOp scan, Sides sides, AxisAnalysis &axes) : axes(axes) {
    phase.sides = sides;
    known[scan.getStates()[0]] = known[scan.getFinalStates()[0]] = Response::Turns;
    for (Value output : scan.getOutputs())
      known[output] = Response::Stays;
  }

  /// Goes through the ops in order, so each one's operands are known.
  void visit(Operation *op) {
    if (op->getNumResults() > 0 && !known.contains(op->getResult(0)))
      known[op->getResult(0)] = respond(op);
  }
  [[nodiscard]] Response of(Value value) const { return known.lookup(value); }

  AxisAnalysis &axes;
  Phase phase;

private:
  Response respond(Operation *op) {
    using enum Response;
    SmallVector<Response> operands =
        llvm::map_to_vector(op->getOperands(), [&](Value x) { return of(x); });
    auto count = [&](Response wanted) {
      return static_cast<size_t>(llvm::count(operands, wanted));
    };
    if (count(Stays) == operands.size())
      return op == phase.running ? Grows : Stays;
    if (count(Unknown) > 0)
      return Unknown;
    if (auto rotation = dyn_cast<RotateOp>(op))
      return operands[0] == Stays && operands[1] == Grows && matches(rotation) ? Turns : Unknown;
    if (count(Waves) > 0 || (count(Grows) > 0 && isa<math::SinOp, math::CosOp>(op))) {
      if (count(Turns) > 0)
        return Unknown;
      return turns(op->getResult(0)) ? Turns : Waves;
    }
    if (count(Grows) > 0)
      return isa<arith::AddFOp, WrapOp>(op) && count(Stays) + 1 == operands.size() ? Grows
                                                                                   : Unknown;
    Axis key = phase.sides.key;
    if (axes.summedBy(op).has(key))
      return isa<ContractOp>(op) && count(Turns) == 2 ? Stays : Unknown;
    if (isa<arith::AddFOp, arith::SubFOp, arith::NegFOp>(op))
      return count(Turns) == operands.size() ? Turns : Unknown;
    // A factor that lacks the key axis commutes with the rotation.
    bool isScaling =
        isa<arith::MulFOp, ContractOp>(op) || (isa<arith::DivFOp>(op) && operands[0] == Turns);
    if (!isScaling || count(Turns) != 1)
      return Unknown;
    Value factor = op->getOperand(operands[0] == Turns ? 1 : 0);
    return axes.of(factor).has(key) ? Unknown : Turns;
  }

  /// Whether these are the same pairs as all that have been met before.
  bool agrees(const TurnedPairs &pairs) {
    if (phase.pairs.first.empty())
      phase.pairs = pairs;
    return phase.pairs == pairs;
  }

  bool matches(RotateOp rotation) {
    TurnedPairs pairs;
    for (int angle : llvm::seq(static_cast<int>(axes.size(phase.angles)))) {
      pairs.first.push_back(2 * angle);
      pairs.second.push_back(2 * angle + 1);
    }
    if (rotation.getBack())
      std::swap(pairs.first, pairs.second);
    phase.isRotation = true;
    return axes.axis(rotation.getAlong()) == phase.sides.key &&
           axes.axis(rotation.getAngleAxis()) == phase.angles && agrees(pairs);
  }

  /// For a value that would otherwise wave.
  bool turns(Value value) {
    if (axes.of(value).features() != AxisSet{phase.sides.key})
      return false;
    auto changeOf = [&](Value x) {
      if (x != value && of(x) == Response::Stays)
        return Change::None;
      return of(x) == Response::Grows && axes.of(x).features() == AxisSet{phase.angles}
                 ? Change::WithPhase
                 : Change::Other;
    };
    std::optional<Turn> turn = findTurn(value, phase.angles, changeOf, axes);
    if (!turn || distanceOf(turn->pairs) == 0 || !agrees(turn->pairs))
      return false;
    phase.anglesOfTurned[value] = turn->angle;
    return true;
  }

  DenseMap<Value, Response> known;
};

} // namespace

std::optional<Phase> Phase::find(ScanOp scan, Sides sides, AxisAnalysis &axes) {
  auto func = cast<FuncOp>(scan->getParentOp());
  for (auto running : func.getOps<RunningOp>()) {
    SmallVector<Axis> features = axes.of(running.getCurrent()).features().list();
    if (running.getFactor() || features.size() != 1 || features.front() == sides.key)
      continue;
    Responses responses(scan, sides, axes);
    Phase &phase = responses.phase;
    phase.running = running;
    phase.angles = features.front();
    func.getBody()->walk([&](Operation *op) { responses.visit(op); });
    auto stays = [&](Value x) { return responses.of(x) == Response::Stays; };
    auto isKept = [&](OutputOp x) {
      return stays(x.getValue()) || x.getValue() == scan.getFinalStates()[0];
    };
    // A rotation by any other angle has twists that this rule knows nothing about.
    auto turns = [&](RotateOp x) { return responses.of(x) == Response::Turns; };
    if (responses.of(scan.getNextStates()[0]) != Response::Turns || !stays(scan.getInits()[0]) ||
        !llvm::all_of(scan.getYieldedOutputs(), stays) || phase.pairs.first.empty() ||
        !llvm::all_of(func.getOps<OutputOp>(), isKept) ||
        !llvm::all_of(func.getOps<RotateOp>(), turns))
      continue;
    // Only the kernels of a GPU read a tensor at shifted entries.
    if (!phase.isRotation && (isForCpu(func) || !canShift(scan.getInits()[0], sides.key, axes)))
      continue;
    phase.isOnlyAngle = llvm::all_of(*func.getBody(), [&](Operation &op) {
      return !isa<math::SinOp, math::CosOp>(op) ||
             responses.of(op.getOperand(0)) == Response::Grows;
    });
    return phase;
  }
  return std::nullopt;
}

void Phase::addStages(Graph &graph) {
  // Each restart reads two states, and a longer span lets more rounding error build up.
  constexpr int kRestartSpan = 512;
  graph.span = kRestartSpan;
  ofKeys = graph.addParallelStage("the twists of the states at each span's end", Access::Closed);
  ofAngles = graph.addParallelStage("the phase's gradient at each span's end", Access::Closed);
}

Value Phase::gather(Algebra &b, Value vector, ArrayRef<int> keys) const {
  return b.make<GatherOp>(vector, b.axes.name(sides.key), buildPositions(b, keys, angles));
}

/// The chain rule would give the same twist from the entries before they were turned. But the
/// products have taken the turned vector, rounded. Only with that, and with an adjoint that is not
/// rounded, do the terms of a chunk's keys and readers cancel exactly.
bool Phase::addTwist(Graph &graph, Adjoints &adjoints, Value value) const {
  if (isa<math::SinOp, math::CosOp>(value.getDefiningOp()) &&
      llvm::is_contained(llvm::make_second_range(anglesOfTurned),
                         value.getDefiningOp()->getOperand(0))) {
    adjoints.take(value);
    return true;
  }
  Value angle = anglesOfTurned.lookup(value), adjoint = adjoints.of(value);
  if (!angle || !adjoint || !adjoints.isActive(angle))
    return false;
  graph.keepPrecise(adjoint);
  Algebra &b = graph.b;
  auto term = [&](ArrayRef<int> ofValue, ArrayRef<int> ofAdjoint) {
    Value entries = gather(b, value, ofValue);
    return b.mul(entries, gather(b, adjoint, ofAdjoint));
  };
  Value forwards = term(pairs.first, pairs.second);
  Value twist = graph.keepPrecise(b.sub(forwards, term(pairs.second, pairs.first)));
  adjoints.add(angle, twist, b.axes.of(twist));
  return false;
}

Value Phase::swapPairs(Graph &graph, Value matrix) const {
  Algebra &b = graph.b;
  StringRef key = b.axes.name(sides.key);
  if (isRotation)
    return graph.pin(b.make<PartnerOp>(matrix, key), ofKeys);
  // It is 1 for the keys whose partners come after them.
  SmallVector<int> isLower(b.axes.size(sides.key));
  for (auto [first, second] : llvm::zip(pairs.first, pairs.second))
    if (first != kNoPosition)
      isLower[std::min(first, second)] = 1;
  auto shifted = [&](int distance) {
    return graph.pin(b.make<ShiftOp>(matrix, key, distance), ofKeys);
  };
  Value takesLater =
      b.compare(arith::CmpFPredicate::OGT, buildPositions(b, isLower, sides.key), b.number(0));
  Value later = shifted(distanceOf(pairs)), earlier = shifted(-distanceOf(pairs));
  return graph.pin(b.make<arith::SelectOp>(takesLater, later, earlier), ofKeys);
}

Adjoints::KnownSums Phase::sums(Graph &graph, const Carry &state, const Carry &adjoint) const {
  Algebra &b = graph.b;
  // Each twist is the difference of two of these entries. It is null if either matrix is zero.
  auto twistOf = [&](Value matrix, Value gradient) -> Value {
    if (Algebra::isZero(matrix) || Algebra::isZero(gradient))
      return {};
    return graph.pin(b.contract(swapPairs(graph, matrix), gradient, sides.row), ofKeys);
  };
  auto difference = [&](Value later, Value earlier) -> Value {
    if (!later && !earlier)
      return {};
    Value entries = graph.pinAtEdges(b.sub(later, b.orZero(earlier)), ofKeys);
    Value second = graph.pin(gather(b, entries, pairs.second), ofAngles);
    Value first = graph.pin(gather(b, entries, pairs.first), ofAngles);
    return graph.pinAtEdges(b.sub(second, first), ofAngles);
  };
  // The state is saved before the next span's first token, and its adjoint after this span's last.
  // Without a next span, both twists are zero.
  Pick next{Anchor::Span, graph.span}, last{Anchor::Span, graph.span - 1};
  Value atEnd = twistOf(b.at(next, state.edge, {}), b.at(last, adjoint.edge, {}));
  Value atFinal = twistOf(state.final, adjoint.init);
  return {difference(atFinal ? b.at(next, atFinal, {}) : Value(), atEnd),
          difference(atFinal, twistOf(state.init, adjoint.final))};
}

} // namespace recurc
