#include "lowering/backward/Phase.h"

#include "lowering/rec/Rewrites.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {
namespace {

/// What happens to a value if the phase grows by δ, and the state turns by δ with it.
enum class Response { Stays, Grows, Turns, Unknown };

class Responses {
public:
  Responses(ScanOp scan, Sides sides, AxisAnalysis &axes) : axes(axes), phase{.sides = sides} {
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

  bool matches(RotateOp rotation) {
    if (!phase.rotation)
      phase.rotation = rotation;
    return axes.axis(rotation.getAlong()) == phase.sides.key &&
           rotation->getAttrDictionary() == phase.rotation->getAttrDictionary() &&
           axes.of(phase.running.getCurrent()).features() ==
               AxisSet{axes.axis(rotation.getAngleAxis())};
  }

  DenseMap<Value, Response> known;
};

} // namespace

std::optional<Phase> Phase::find(ScanOp scan, Sides sides, AxisAnalysis &axes) {
  auto func = cast<FuncOp>(scan->getParentOp());
  for (auto running : func.getOps<RunningOp>()) {
    if (running.getFactor())
      continue;
    Responses responses(scan, sides, axes);
    responses.phase.running = running;
    func.getBody()->walk([&](Operation *op) { responses.visit(op); });
    auto stays = [&](Value x) { return responses.of(x) == Response::Stays; };
    auto isKept = [&](OutputOp x) {
      return stays(x.getValue()) || x.getValue() == scan.getFinalStates()[0];
    };
    // A rotation by any other angle has twists that this rule knows nothing about.
    auto turns = [&](RotateOp x) { return responses.of(x) == Response::Turns; };
    if (responses.of(scan.getNextStates()[0]) == Response::Turns && stays(scan.getInits()[0]) &&
        llvm::all_of(scan.getYieldedOutputs(), stays) && responses.phase.rotation &&
        llvm::all_of(func.getOps<OutputOp>(), isKept) &&
        llvm::all_of(func.getOps<RotateOp>(), turns))
      return responses.phase;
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

Adjoints::KnownSums Phase::sums(Graph &graph, const Carry &state, const Carry &adjoint) const {
  Algebra &b = graph.b;
  // Each twist is the difference of two of these entries. It is null if either matrix is zero.
  auto twistOf = [&](Value matrix, Value gradient) -> Value {
    if (Algebra::isZero(matrix) || Algebra::isZero(gradient))
      return {};
    Value partners = graph.pin(b.make<PartnerOp>(matrix, rotation.getAlong()), ofKeys);
    return graph.pin(b.contract(partners, gradient, sides.row), ofKeys);
  };
  auto difference = [&](Value later, Value earlier) -> Value {
    if (!later && !earlier)
      return {};
    if (rotation.getBack())
      std::swap(later, earlier);
    Value entries = graph.pinAtEdges(b.sub(later, b.orZero(earlier)), ofKeys);
    return graph.pinAtEdges(
        differencesOfPairs(b, entries, rotation.getAlong(), rotation.getAngleAxis()), ofAngles);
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
