// Cuts a step with several states into *parts*, each of which is a recurrence of its own. Take
// gated slot attention, in which one memory is read by what another gives:
//
//     A ← A ⊙ f + k (1 − f)ᵀ,   B ← f ⊙ B + (1 − f) vᵀ,   out = Bᵀ softmax(Aᵀq).
//
// The first part carries A, and writes p = softmax(Aᵀq) to a buffer. The second carries B, and
// takes p as an input. Each has one matrix, so each can be chunked. A value such as p *crosses*
// from its own part to later ones. What depends on no state, such as f, is computed by every part
// that needs it.
//
// The exception is a *feature*: a key or a reader that is joined from gathers, as Based's are.
// Those are costly, so a first part without states computes them, and they cross too.
//
// A backward pass runs the parts forwards for the values that cross, and then their backward
// passes, last first. The gradient of p is a buffer too, which the first part takes as that of one
// of its outputs. Both parts have a term of f's gradient. So the second *passes* its term to a
// buffer, and the first gets one more output, f itself, whose gradient is that buffer. Its own
// backward pass then adds the two.
#include "lowering/analysis/RunningAngles.h"
#include "lowering/plan/Graph.h"
#include "lowering/rec/Rewrites.h"
#include "lowering/split/ComplexDecays.h"
#include "lowering/split/Parts.h"
#include "lowering/split/Passes.h"
#include "lowering/split/Reads.h"
#include "lowering/split/StateParts.h"
#include "lowering/split/Weights.h"
#include "lowering/support/Forms.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {
namespace {

/// The part of a value that depends on no state.
constexpr int kNoPart = -1;

/// A value that crosses is a residual if it has at most this many elements for each token. Larger
/// ones would hold too much memory from one pass to the other.
constexpr int kMostResidualElements = 1;

/// The step's features. A feature may be multiplied by scalars on its way to the matrix.
SmallVector<Value> findFeatures(ScanOp scan, AxisAnalysis &axes) {
  StateAnalysis ofStates(scan, allStates(scan));
  llvm::SetVector<Value> features;
  auto isScalar = [&](Value x) { return axes.of(x).features().empty(); };
  for (Operation &op : scan.getBody()->without_terminator()) {
    if (axes.touchedBy(&op).features().size() < 2 || isa<GatherOp>(op))
      continue;
    for (Value vector : op.getOperands()) {
      while (auto product = vector.getDefiningOp<arith::MulFOp>()) {
        if (isScalar(product.getLhs()) == isScalar(product.getRhs()))
          break;
        vector = product.getOperand(isScalar(product.getLhs()) ? 1 : 0);
      }
      if (axes.of(vector).has(kTime) && axes.of(vector).features().size() == 1 &&
          vector.getType().isF32() && !ofStates.reaches(vector) &&
          llvm::any_of(neededBy(vector, *scan.getBody()), [&](Value x) {
            return x.getDefiningOp<GatherOp>() && axes.of(x).has(kTime);
          }))
        features.insert(vector);
    }
  }
  return features.takeVector();
}

class Splitter {
public:
  /// `func` is a copy of the recurrence's function.
  /// With `keepsResiduals`, the call's other pass is sure to have the same crossings.
  Splitter(plan::RecurrenceOp whole, FuncOp func, SmallVector<Part> found, bool keepsResiduals)
      : whole(whole), func(func), scan(cast<ScanOp>(findRecurrence(func))), axes(func),
        parts(std::move(found)), features(findFeatures(scan, axes)), keepsResiduals(keepsResiduals),
        isNarrow(allowsBf16Intermediates(func)),
        nextBuffer(nextBufferNumber(whole->getParentOfType<ModuleOp>())) {
    if (!features.empty())
      parts.insert(parts.begin(), Part());
    crossings.resize(parts.size());
    outputs.resize(parts.size());
  }

  /// Returns false, and changes nothing, if the parts cannot run apart.
  bool run() {
    findOwners();
    assignOutputs();
    for (int part : llvm::reverse(llvm::seq(count())))
      findCrossings(part);
    if (overwritesInitialState())
      return false;

    for (const llvm::SetVector<Value> &values : crossings) {
      for (Value value : values) {
        buffers[value] = declare(freshName(), value, typeOfCrossing(value));
        cast<plan::BufferOp>(whole->getPrevNode())
            .setResidual(keepsResiduals && axes.of(value).has(kTime) &&
                         elementsOf(value) <= kMostResidualElements);
      }
    }
    for (int part : llvm::seq(count()))
      if (!whole.getGradients() || !crossings[part].empty())
        addForward(part);
    if (whole.getGradients())
      addBackward();
    return true;
  }

private:
  [[nodiscard]] int count() const { return static_cast<int>(parts.size()); }
  int ownerOf(Value value) { return owners.lookup_or(value, kNoPart); }

  /// A value belongs to the last part whose states it depends on.
  void findOwners() {
    for (auto [number, part] : llvm::enumerate(parts))
      for (unsigned state : part.states)
        owners[scan.getStates()[state]] = owners[scan.getResult(state)] = static_cast<int>(number);
    auto inherit = [&](Operation &op) {
      int last = kNoPart;
      for (Value operand : op.getOperands())
        last = std::max(last, ownerOf(operand));
      for (Value result : op.getResults())
        owners[result] = llvm::is_contained(features, result) ? 0 : last;
    };
    llvm::for_each(*scan.getBody(), inherit);
    for (auto [result, value] : llvm::zip(scan.getOutputs(), scan.getYieldedOutputs()))
      owners[result] = ownerOf(value);
    for (Operation *op = scan->getNextNode(); op != nullptr; op = op->getNextNode())
      inherit(*op);
  }

  /// The outputs that combine the final states of different parts get a last part, with no states.
  void assignOutputs() {
    SmallVector<OutputOp> combined;
    for (auto output : func.getOps<OutputOp>()) {
      int owner = ownerOf(output.getValue());
      DenseSet<Value> needed = neededAfterLoop(output);
      if (llvm::any_of(scan.getFinalStates(),
                       [&](Value x) { return needed.contains(x) && ownerOf(x) != owner; }))
        combined.push_back(output);
      else
        outputs[owner == kNoPart ? count() - 1 : owner].push_back(output);
    }
    if (combined.empty())
      return;
    parts.emplace_back();
    crossings.emplace_back();
    outputs.push_back(combined);
  }

  DenseSet<Value> neededAfterLoop(OutputOp output) {
    DenseSet<Value> needed{output.getValue()};
    for (Operation *op = output->getPrevNode(); op != scan; op = op->getPrevNode())
      if (op->getNumResults() == 1 && needed.contains(op->getResult(0)))
        needed.insert_range(op->getOperands());
    return needed;
  }

  /// The elements that a buffer has for each token of the value. Only numbers can cross, and only
  /// with at most one feature axis.
  double elementsOf(Value value) {
    SmallVector<Axis> features = axes.of(value).features().list();
    if (features.size() > 1 || !value.getType().isF32())
      return INFINITY;
    return features.empty() ? 1 : static_cast<double>(axes.size(features.front()));
  }

  /// The elements that cross if a later part computes the value again from its operands.
  double costOfRepeating(Value value) {
    if (isa<BlockArgument>(value) || llvm::is_contained(features, value))
      return INFINITY;
    if (auto found = costs.find(value); found != costs.end())
      return found->second;
    double cost = 0;
    for (Value operand : value.getDefiningOp()->getOperands())
      if (ownerOf(operand) != kNoPart)
        cost += std::min(elementsOf(operand), costOfRepeating(operand));
    return costs[value] = cost;
  }

  /// Whether a later part should read the value from a buffer, instead of computing it again. A
  /// part without a matrix passes its sums as they are, so that its blocks can divide their terms.
  bool crosses(Value value) {
    // After the loop, only the final states themselves cross.
    if (value.getParentBlock() != scan.getBody())
      return value.getDefiningOp() == scan;
    if (parts[ownerOf(value)].states.empty())
      return llvm::is_contained(features, value);
    if (!std::isfinite(elementsOf(value)) || elementsOf(value) > costOfRepeating(value))
      return false;
    int owner = ownerOf(value);
    auto isOwnSum = [&](Value x) {
      return x != value && ownerOf(x) == owner && x.getDefiningOp<ContractOp>();
    };
    return parts[owner].hasMatrix || value.getDefiningOp<ContractOp>() ||
           llvm::none_of(neededBy(value, *scan.getBody()), isOwnSum);
  }

  /// Follows what the part computes back to the inputs, and to the values that cross to it.
  void findCrossings(int part) {
    llvm::SetVector<Value> &needed = needs[part];
    needed.insert_range(crossings[part]);
    for (unsigned state : parts[part].states)
      needed.insert_range(std::array{scan.getNextStates()[state], scan.getInits()[state]});
    for (OutputOp output : outputs[part])
      needed.insert(yieldedFor(output));
    for (size_t i = 0; i < needed.size(); ++i) {
      Value value = needed[i];
      int owner = ownerOf(value);
      if (owner != kNoPart && owner != part && crosses(value))
        crossings[owner].insert(value);
      else if (Operation *op = value.getDefiningOp(); op != nullptr && op != scan)
        needed.insert_range(op->getOperands());
    }
  }

  /// A call may update its states in place. So once a part has written a final state, no later one
  /// may read the tensor that it started from.
  bool overwritesInitialState() {
    for (auto [final, init] : llvm::zip(scan.getFinalStates(), scan.getInits()))
      for (int later = ownerOf(final) + 1; later < count(); ++later)
        if (!final.use_empty() && init.getDefiningOp<InputOp>() && needs[later].contains(init))
          return true;
    return false;
  }

  //===--- Buffers ---===//

  std::string freshName() { return "~" + std::to_string(nextBuffer++); }
  Port declare(const std::string &name, Value value, Type type) {
    return declareBuffer(whole, axes, name, bufferDimsOf(value, axes), type);
  }

  /// bf16 for a token's vector, if the results have only that accuracy. It has fewer bits than f16.
  Type typeOf(Value value, bool mayRound) {
    Builder b(func.getContext());
    auto isF16 = [](InputOp x) { return x.getBindingAttr().getDtype().isF16(); };
    if (plan::optionsOf(whole).getF64())
      return b.getF64Type();
    bool isVector = axes.of(value).has(kTime) && !axes.of(value).features().empty();
    return mayRound && isVector && isNarrow && !func->hasAttr(plan::kCancelsAttribute) &&
                   llvm::none_of(func.getOps<InputOp>(), isF16)
               ? Type(b.getBF16Type())
               : b.getF32Type();
  }

  /// What a matrix gives has been through products of 16 bits already, and a feature goes into
  /// them. Either may be rounded, unless it goes into a decay, whose error would grow from token to
  /// token.
  Type typeOfCrossing(Value value) {
    SmallVector<Value> decays;
    for (Value state : scan.getStates())
      if (ownerOf(state) > ownerOf(value))
        for (Value scaled : matricesFrom(state, axes))
          for (Operation *user : scaled.getUsers())
            if (isa<arith::MulFOp, arith::DivFOp>(user))
              llvm::copy_if(user->getOperands(), std::back_inserter(decays),
                            [&](Value x) { return x != scaled; });
    bool meetsProducts = parts[ownerOf(value)].hasMatrix || llvm::is_contained(features, value);
    return typeOf(value, meetsProducts && !neededBy(decays, *scan.getBody()).contains(value));
  }

  //===--- Recurrences ---===//

  /// A copy of the function that takes the earlier parts' values from their buffers. It has the
  /// part's own outputs if `hasOutputs`, and no others.
  OwningOpRef<FuncOp> copyFor(int part, bool hasOutputs, IRMapping &copies) {
    auto own = cast<FuncOp>(func->clone(copies));
    if (isNarrow)
      own->setAttr(plan::kNarrowAttribute, UnitAttr::get(func.getContext()));
    for (auto output : func.getOps<OutputOp>())
      if (!hasOutputs || !llvm::is_contained(outputs[part], output))
        copies.lookup(output.getOperation())->erase();
    OpBuilder top = OpBuilder::atBlockBegin(own.getBody());
    for (Value value : needs[part]) {
      if (ownerOf(value) == part || !buffers.contains(value))
        continue;
      Value input = buffers[value].createInput(top, value.getLoc());
      copies.lookup(value).replaceAllUsesWith(input);
      copies.map(value, input);
    }
    return own;
  }

  /// Normalizing then makes the value a result of the loop, if it is computed inside it.
  static void addOutput(FuncOp own, Value value, const Port &port) {
    OpBuilder b = OpBuilder::atBlockEnd(own.getBody());
    port.createOutput(b, value);
  }

  /// Appends a recurrence. With `wanted`, it is the function's backward pass for those gradients.
  void add(int part, OwningOpRef<FuncOp> own, DictionaryAttr wanted = {}) {
    addPiece(whole, std::move(own), /*isMinor=*/!parts[part].hasMatrix, wanted);
  }

  void addForward(int part) {
    IRMapping copies;
    OwningOpRef<FuncOp> own = copyFor(part, /*hasOutputs=*/!whole.getGradients(), copies);
    for (Value value : crossings[part])
      addOutput(*own, copies.lookup(value), buffers[value]);
    add(part, std::move(own));
  }

  /// For each value whose gradient is wanted, the parts that have a term of that, in order. They
  /// are the caller's inputs, and the values that cross from a part that has such a term itself.
  llvm::MapVector<Value, SmallVector<int>> findTerms() {
    llvm::MapVector<Value, SmallVector<int>> terms;
    for (auto input : func.getOps<InputOp>())
      if (whole.getGradientsAttr().contains(nameOfGradient(input)))
        terms[input];
    for (int part : llvm::seq(count())) {
      bool isActive = false;
      for (auto &[value, users] : terms) {
        if (needs[part].contains(value)) {
          users.push_back(part);
          isActive = true;
        }
      }
      if (isActive)
        for (Value value : crossings[part])
          terms[value];
    }
    // The gradient of an input that nothing reads is zero, which some part has to write.
    for (auto &[value, users] : terms)
      if (users.empty())
        users.push_back(count() - 1);
    return terms;
  }

  void addBackward() {
    llvm::MapVector<Value, SmallVector<int>> terms = findTerms();
    // For a value, the output whose gradient is the sum of the terms of the later parts.
    llvm::MapVector<Value, Port> passed;
    for (int part : llvm::reverse(llvm::seq(count()))) {
      IRMapping copies;
      OwningOpRef<FuncOp> own = copyFor(part, /*hasOutputs=*/true, copies);
      NamedAttrList wanted;
      for (auto &[value, users] : terms) {
        bool isUser = llvm::is_contained(users, part);
        auto input = copies.lookup(value).getDefiningOp<InputOp>();
        if (passed.contains(value) && (isUser || ownerOf(value) == part))
          addOutput(*own, copies.lookup(value), passed[value]);
        if (!isUser) {
          // Other entries of the same tensor may have their gradients here.
          if (input)
            input->setAttr(plan::kPassedAttribute, StringAttr::get(func.getContext(), "~none"));
        } else if (part == users.front() && ownerOf(value) == kNoPart) {
          wanted.set(nameOfGradient(input), whole.getGradientsAttr().get(nameOfGradient(input)));
        } else {
          std::string name = freshName();
          bool mayRound = input.getBindingAttr().getDtype().isBF16();
          Port port = declare(gradientName(name), value, typeOf(value, mayRound));
          input->setAttr(plan::kPassedAttribute, StringAttr::get(func.getContext(), port.name));
          wanted.set(port.name, port.binding);
          passed[value] = {name, port.dims, port.binding};
        }
      }
      if (!wanted.empty())
        add(part, std::move(own), wanted.getDictionary(func.getContext()));
    }
  }

  plan::RecurrenceOp whole;
  FuncOp func;
  ScanOp scan;
  AxisAnalysis axes;
  SmallVector<Part> parts;
  /// If there are any, the first part computes them.
  SmallVector<Value> features;
  bool keepsResiduals;
  DenseMap<Value, int> owners;
  DenseMap<Value, double> costs;
  /// For each part: the values that cross from it, its outputs, and all values that it needs.
  SmallVector<llvm::SetVector<Value>> crossings;
  SmallVector<SmallVector<OutputOp>> outputs;
  std::map<int, llvm::SetVector<Value>> needs;
  DenseMap<Value, Port> buffers;
  bool isNarrow;
  int nextBuffer;
};

/// The two passes of a call know nothing of each other but the size of their residuals. They are
/// sure to be cut alike if both have every output of tokens, and those need every state. Then it
/// does not matter which final states they have. A forward pass has lost its `rec.detach` ops.
bool isCutAlikeInBothPasses(FuncOp func) {
  if (!isWholeSpec(func) || func->hasAttr(plan::kPartialAttribute) ||
      func.walk([](DetachOp) { return WalkResult::interrupt(); }).wasInterrupted())
    return false;
  OwningOpRef<FuncOp> copy = func.clone();
  for (auto output : llvm::to_vector(copy->getOps<OutputOp>()))
    if (!BoundTensor(output).dim(kTimeAxis))
      output.erase();
  dropUnusedStates(*copy);
  return findRecurrence(*copy)->getNumOperands() == findRecurrence(func)->getNumOperands();
}

LogicalResult splitStates(FuncOp func) {
  auto whole = dyn_cast<plan::RecurrenceOp>(func->getParentOp());
  plan::FormRequest request = plan::optionsOf(func).getForm();
  if (!whole || !isa<ScanOp>(findRecurrence(func)) || plan::Work::of(func).overSegments ||
      request == plan::FormRequest::Serial || request == plan::FormRequest::Decode)
    return success();
  OwningOpRef<FuncOp> copy = func.clone();
  factorOutPhases(*copy);
  if (whole.getGradients())
    markRunningAngle(*copy, whole.getGradientsAttr());
  unrollRanks(*copy);
  carryWeights(*copy);
  distributeReads(*copy);
  copyStatesForReads(*copy);
  dropUnusedStates(*copy);
  SmallVector<Part> parts = findParts(*copy);
  bool mayCancel = copy.get()->hasAttr(plan::kCancelsAttribute);
  if (!parts.empty() &&
      Splitter(whole, *copy, parts, !mayCancel && isCutAlikeInBothPasses(func)).run())
    whole.erase();
  return success();
}

} // namespace

#define GEN_PASS_DEF_PLANSPLITSTATES
#include "lowering/split/Passes.h.inc"

namespace {

struct PlanSplitStates : impl::PlanSplitStatesBase<PlanSplitStates> {
  void runOnOperation() override {
    if (failed(forEachFunction(getOperation(), splitStates)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
