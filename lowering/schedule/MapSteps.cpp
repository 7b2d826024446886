// Follows each result back to the inputs. Wherever a value is not of the role that needs it, or
// goes to the tensor cores through shared memory, that adds a step which stores it.
#include "lowering/schedule/MapSteps.h"

#include "lowering/support/BoundTensor.h"
#include "lowering/support/Rotations.h"

#include <map>

using namespace mlir;
using namespace recurc::rec;

namespace recurc::schedule {

using Kind = MapStep::Kind;

/// The most pieces in a slice of these keys. They have 64 keys each, or 32 in a slice of 96.
static int piecesInSlice(int keys) { return keys > 64 && keys <= 96 ? 3 : 2; }

class MapSteps::Finder {
public:
  Finder(MapSteps &steps, const MapProblem &problem)
      : steps(steps), problem(problem), axes(problem.axes), current(&steps.before) {
    problem.func.getBody()->walk([&](Operation *op) {
      if (op->getNumResults() == 1 && op != problem.loop && !op->use_empty())
        values.push_back(op->getResult(0));
    });
  }

  void run() {
    findKeySums();
    findSweep();
    current = &steps.after;
    // Keys that turn have much to do before the sweep and after it. So they get their matrices
    // first, and do that work beside the pairs' own.
    if (!problem.angles.empty())
      needLaterTerms();
    // A composition takes the most registers, so it waits until other sums no longer need the
    // pairs.
    for (Value value : values)
      if (auto sum = value.getDefiningOp<chunk::MatmulOp>();
          sum && problem.shapeOf(value) == MapShape::Vector && !hasComposition(sum.getMatrix()))
        need(value, MapRole::Sums);
    auto outputs = llvm::filter_to_vector(problem.func.getOps<OutputOp>(), [&](OutputOp x) {
      return !MapProblem::sumsStrip(x) && !axes.of(x.getDims()).has(problem.row);
    });
    auto isOfKeys = [&](OutputOp x) {
      return !axes.of(x.getDims()).features().empty() || problem.sumsWarpsKeys(x);
    };
    for (OutputOp output : outputs)
      if (!isOfKeys(output))
        addOutput(output, steps.after);
    // Otherwise they get them last. Their long products then overlap the pairs' arithmetic for the
    // next head, where they would otherwise hold up the pairs' own products.
    needLaterTerms();
    llvm::erase_if(outputs, std::not_fn(isOfKeys));
    if (!problem.angles.empty())
      sortAroundRotations(outputs);
    for (OutputOp output : outputs)
      addOutput(output, steps.keyOutputs);
    if (problem.dividesKeys())
      needDecayAdjoint(problem.decayAdjoint);
  }

private:
  void refuse(Value value, const Twine &reason) {
    if (!steps.obstacle)
      steps.obstacle = Obstacle{value.getLoc(), ("on a GPU, a map over chunks " + reason).str()};
  }

  void needLaterTerms() {
    for (const KeySum &sum : steps.keySums)
      for (Value term : sum.laterTerms)
        need(term, MapRole::Keys);
  }

  /// Twists come first, and then all outputs of each value together. An accumulator can then be
  /// turned back in its own registers.
  void sortAroundRotations(MutableArrayRef<OutputOp> outputs) const {
    std::ranges::sort(outputs, {}, [&](OutputOp x) {
      Value value = yieldedFor(x);
      return std::tuple(problem.shapeOf(value) != MapShape::ByAngle, llvm::find(values, value),
                        x.getName());
    });
  }

  [[nodiscard]] bool hasComposition(Value matrix) const {
    llvm::SetVector<Value> reached;
    reached.insert(matrix);
    for (size_t i = 0; i < reached.size(); ++i)
      for (Value operand : reached[i].getDefiningOp()->getOperands())
        if (problem.shapeOf(operand) == MapShape::Matrix)
          reached.insert(operand);
    return llvm::any_of(reached, [](Value x) { return x.getDefiningOp<chunk::ComposeOp>(); });
  }

  //===--- Accumulators along the keys ---===//

  [[nodiscard]] bool isSweptProduct(Value value) const {
    return problem.stateProductOf(value) && problem.sumsRows(value);
  }

  void addTerms(Value value, KeySum &sum, bool isAbsorbed) {
    if (isAbsorbed && value.getDefiningOp<arith::AddFOp>()) {
      for (Value term : value.getDefiningOp()->getOperands())
        addTerms(term, sum, term.hasOneUse());
    } else if (isAbsorbed && isSweptProduct(value)) {
      sum.sweptTerms.push_back(value);
      absorbed.insert(value);
    } else {
      sum.laterTerms.push_back(value);
    }
  }

  void findKeySums() {
    llvm::MapVector<Value, unsigned> stripOutputs;
    for (auto output : problem.func.getOps<OutputOp>())
      if (MapProblem::sumsStrip(output))
        ++stripOutputs[yieldedFor(output)];
    for (auto [value, count] : stripOutputs) {
      if (problem.shapeOf(value) != MapShape::ByKey || problem.dividesKeys())
        refuse(value, "sums over heads only tiles along its keys, and without a decay for each");
      steps.keySums.push_back({value, /*spansStrip=*/true});
      addTerms(value, steps.keySums.back(), value.getNumUses() == count);
    }
    for (Value value : values) {
      if (!isSweptProduct(value) || absorbed.contains(value))
        continue;
      // Where the keys are divided, a term that is no product exists only for 16 tokens at a time.
      while (!problem.dividesKeys() && value.hasOneUse() && isa<arith::AddFOp>(*value.user_begin()))
        value = value.user_begin()->getResult(0);
      keySumValues.insert(value);
    }
    for (Value value : llvm::reverse(values)) {
      if (!keySumValues.contains(value))
        continue;
      steps.keySums.push_back({value});
      addTerms(value, steps.keySums.back(), /*isAbsorbed=*/true);
    }
  }

  //===--- The sweep ---===//

  void findSweep() {
    // Pairs go first, since they then run in the background while the other sums are computed.
    for (Value value : values) {
      if (!value.getDefiningOp<chunk::PairOp>() || !problem.sumsRows(value))
        continue;
      needPairOperands(value.getDefiningOp<chunk::PairOp>());
      steps.sweep.push_back({Kind::Accumulate, value});
    }
    for (const KeySum &sum : steps.keySums)
      for (Value term : sum.sweptTerms)
        needStateProduct(term, problem.roleOfKeySums);
    // A sum that needs fewer products comes first, so that those leave the registers sooner.
    std::multimap<int, Value> sums;
    for (Value value : values)
      if (problem.sumsRows(value) && problem.shapeOf(value) == MapShape::Vector)
        sums.emplace(problem.productsIn(value), value);
    for (auto [products, sum] : sums)
      addRowSum(sum);
    for (auto output : problem.func.getOps<OutputOp>())
      if (axes.of(output.getDims()).has(problem.row))
        addOutput(output, steps.sweep);
  }

  void addRowSum(Value sum) {
    if (ContractOp dot = problem.stateDotOf(sum)) {
      steps.inputs.insert_range(dot->getOperands());
      steps.sumsAcrossWarps += problem.dividesKeys() ? 0 : 1;
    } else if (axes.of(sum).has(kTime)) {
      needOperands(sum, problem.roleOfVector(sum));
    } else {
      refuse(sum, "sums along its rows only for each token");
    }
    if (!problem.pairWithDiagonal(sum))
      steps.sweep.push_back({Kind::Accumulate, sum});
    steps.vectors.insert(sum);
    steps.after.push_back({Kind::Vector, sum});
  }

  void addOutput(OutputOp output, SmallVector<MapStep> &list) {
    Value value = yieldedFor(output);
    AxisSet wanted = axes.of(output.getDims());
    if (!axes.of(value).has(kTime) || axes.of(value).features() != wanted.features())
      return refuse(value, "writes only values that have tokens, and all of a tensor's features");
    MapRole role = wanted.has(problem.row) ? MapRole::Pairs : problem.roleOfKeyOutputs;
    if (!problem.sumsWarpsKeys(output))
      need(value, wanted.features().empty() ? MapRole::Sums : role);
    else if (problem.dividesKeys() && value.getDefiningOp<ContractOp>())
      needOperands(value, role);
    else
      refuse(value, "writes a sum in parts only where its warps divide the keys");
    bool warpsDivideTokens = wanted.has(problem.row) || !problem.dividesKeys();
    if (!wanted.has(kTime) && !wanted.features().empty() && warpsDivideTokens)
      steps.sumsAcrossWarps += role == MapRole::Keys ? piecesInSlice(problem.keys) : 1;
    list.push_back({Kind::Output, value, output});
  }

  //===--- What a role needs ---===//

  void needOperands(Value value, MapRole role) {
    for (Value operand : value.getDefiningOp()->getOperands())
      need(operand, role);
  }

  static bool isThreadLocal(Operation *op) {
    return isElementwise(op) || isa<ConstantOp, IndexOp, HasTokenOp, WrapOp, PartnerOp>(op);
  }

  /// Whether the gates, which run a head ahead, read an invariant for this role. From device
  /// memory, a warpgroup would wait for it in every panel, or for each piece of the keys.
  [[nodiscard]] bool passesThroughGates(Value value, MapRole role) const {
    // The gates hold all of a vector in their few registers at once.
    constexpr int kMostRows = 256;
    if (role == MapRole::Gates || problem.dividesKeys())
      return false;
    AxisSet has = axes.of(value);
    return has.has(problem.key) ||
           (has.has(kHead) && role != MapRole::Sums && value.getType().isF32() &&
            (!has.has(problem.row) || problem.rows <= kMostRows));
  }

  /// Adds the steps after which the role can have the value in its registers.
  void need(Value value, MapRole role) {
    if (steps.obstacle || !seen.insert({value, role}).second)
      return;
    Operation *op = value.getDefiningOp();
    if (current == &steps.before && problem.isLate(value))
      return refuse(value, "uses a sum along its rows only once it has passed them all");
    switch (problem.shapeOf(value)) {
    case MapShape::Invariant:
      if (!isThreadLocal(op) && !isa<InputOp>(op))
        refuse(value, "sums nothing that is the same for every chunk");
      if (passesThroughGates(value, role) && steps.invariants.insert(value))
        steps.gates.push_back({Kind::Invariant, value});
      return needOperands(value, steps.invariants.contains(value) ? MapRole::Gates : role);
    case MapShape::Vector:
      return needVector(value, role);
    case MapShape::Matrix:
      return needMatrix(value);
    case MapShape::ByRow:
    case MapShape::ByKey:
      return needTile(value, role);
    case MapShape::ByAngle:
      return needTwists(value);
    case MapShape::State:
    case MapShape::Other:
      return refuse(value, "cannot hold a value with the axes " + axes.describe(axes.of(value)));
    }
  }

  void needVector(Value vector, MapRole role) {
    Operation *op = vector.getDefiningOp();
    MapRole own = problem.roleOfVector(vector);
    // The sums repeat the gates' arithmetic, which takes less room than storing every step of it.
    bool isRepeated = role == MapRole::Sums && own == MapRole::Gates && isElementwise(op);
    if (problem.isTileSum(vector) || (own != role && !isRepeated && vector.getType().isF32()))
      return storeVector(vector);
    if (!isThreadLocal(op) && !isa<InputOp, chunk::DecayOp, chunk::AccumulateOp>(op))
      refuse(vector, "cannot compute this along its tokens");
    needOperands(vector, role);
  }

  void storeVector(Value vector) {
    // findSweep adds the steps of the sums along the rows.
    if (problem.sumsRows(vector) || !steps.vectors.insert(vector))
      return;
    MapRole role = problem.roleOfVector(vector);
    SmallVector<MapStep> *list = role == MapRole::Gates ? &steps.gates : current;
    if (axes.summedBy(vector.getDefiningOp()).has(problem.key)) {
      if (problem.dividesKeys())
        return refuse(vector, "cannot use a sum along keys that its warps divide");
      if (problem.isLate(vector) || !axes.of(vector).has(kTime))
        refuse(vector, "sums along its keys only what each token has before the sweep");
      inList(steps.before, [&] { needKeySum(vector); });
      list = &steps.before;
    } else if (auto sum = vector.getDefiningOp<chunk::MatmulOp>()) {
      needOperands(vector, role);
      if (problem.shapeOf(sum.getTokens()) != MapShape::Invariant && !sum.getTransposed())
        storeVector(sum.getTokens());
      steps.sumsAcrossWarps += sum.getTransposed() ? 1 : 0;
    } else {
      need(vector, role);
    }
    list->push_back({Kind::Vector, vector});
  }

  /// A dot product of tiles that are operands anyway takes them as the tensor cores do.
  void needKeySum(Value sum) {
    Operation *op = sum.getDefiningOp();
    if (!problem.dotsOperands(sum))
      return needOperands(sum, problem.roleOfKeyOperands);
    for (Value operand : op->getOperands())
      needInSharedMemory(operand, problem.roleOfKeyOperands);
  }

  void inList(SmallVector<MapStep> &list, function_ref<void()> find) {
    SmallVector<MapStep> *outer = std::exchange(current, &list);
    find();
    current = outer;
  }

  void needMatrix(Value matrix) {
    Operation *op = matrix.getDefiningOp();
    if (auto pair = dyn_cast<chunk::PairOp>(op)) {
      if (!problem.sumsRows(matrix))
        needPairOperands(pair);
    } else if (auto decay = dyn_cast<chunk::BetweenOp>(op)) {
      needDecay(decay);
    } else if (auto product = dyn_cast<chunk::ComposeOp>(op)) {
      need(product.getLhs(), MapRole::Pairs);
      needInSharedMemory(product.getRhs(), MapRole::Pairs);
    } else if (isElementwise(op) || isa<chunk::SourceOp, chunk::BelowOp>(op)) {
      needOperands(matrix, MapRole::Pairs);
    } else {
      refuse(matrix, "cannot compute '" + op->getName().getStringRef() + "'");
    }
  }

  void needDecay(chunk::BetweenOp decay) {
    Value factor = decay.getFactor();
    if (problem.shapeOf(factor) == MapShape::Vector &&
        problem.roleOfVector(factor) != MapRole::Gates)
      return refuse(factor, "takes no decay that depends on a sum along its features");
    if (steps.decays.insert(factor)) {
      need(factor, MapRole::Gates);
      steps.gates.push_back({Kind::Decay, factor});
    }
    if (decay.getEarly())
      return;
    // This decay is made from the early one. If a product needs that too, it is stored now, and so
    // leaves the registers.
    need(factor, MapRole::Pairs);
    for (Operation *user : factor.getUsers())
      if (auto early = dyn_cast<chunk::BetweenOp>(user);
          early && early.getEarly() &&
          llvm::any_of(early->getUsers(), llvm::IsaPred<chunk::ComposeOp>))
        needInSharedMemory(early, MapRole::Pairs);
  }

  void needPairOperands(chunk::PairOp pair) {
    if (pair.getFactor())
      return refuse(pair, "takes no decay inside a pair");
    MapShape shape = problem.sumsRows(pair) ? MapShape::ByRow : MapShape::ByKey;
    for (Value operand : {pair.getReader(), pair.getWriter()}) {
      if (problem.shapeOf(operand) != shape)
        return refuse(pair, "pairs only tiles that vary with the token and along the summed axis");
      needInSharedMemory(operand, MapRole::Pairs);
    }
  }

  void needStateProduct(Value value, MapRole role) {
    std::optional<StateProduct> product = problem.stateProductOf(value);
    if (!product || !problem.isStoredOperand(product->state))
      return refuse(value, "multiplies a state only as it is stored");
    steps.inputs.insert(product->state);
    // The keys compute a left operand along the rows for themselves, if that takes no product.
    bool isInRegisters = problem.sumsRows(value) && !problem.isStoredOperand(product->tokens) &&
                         problem.productsIn(product->tokens) == 0 && !problem.dividesKeys();
    if (isInRegisters)
      need(product->tokens, role);
    else
      needInSharedMemory(product->tokens, role);
  }

  void needDecayAdjoint(chunk::DecayAdjointOp op) {
    for (Value operand : op->getOperands().drop_back(op.getMatrices().size()))
      need(operand, problem.roleOfKeySums);
    need(op.getFactor(), problem.roleOfKeyOutputs);
    for (Value tokens : llvm::concat<Value>(op.getReaders(), op.getWriters()))
      need(tokens, problem.roleOfKeyOutputs);
    for (Value matrix : op.getMatrices())
      need(matrix, MapRole::Pairs);
  }

  /// Along the angles, the kernel only adds up the twists of keys.
  void needTwists(Value value) {
    Operation *op = value.getDefiningOp();
    auto twist = dyn_cast<TwistOp>(op);
    bool isOfKeys = twist && axes.axis(twist.getAlong()) == problem.key && !problem.dividesKeys();
    if (!isOfKeys && !isa<arith::AddFOp, arith::NegFOp>(op))
      return refuse(value, "computes nothing along angles but their gradients");
    needOperands(value, MapRole::Keys);
  }

  void needTile(Value tile, MapRole role) {
    Operation *op = tile.getDefiningOp();
    if (keySumValues.contains(tile) && role != problem.roleOfKeySums)
      return refuse(tile, "takes a product with a state only into its decay's adjoint");
    if (keySumValues.contains(tile) || op == problem.decayAdjoint)
      return;
    if (isa<InputOp>(op)) {
      steps.inputs.insert(tile);
    } else if (problem.stateProductOf(tile)) {
      needStateProduct(tile, role);
    } else if (auto product = dyn_cast<chunk::MatmulOp>(op)) {
      if (product.getFactor() || problem.shapeOf(product.getTokens()) != problem.shapeOf(tile))
        return refuse(tile, "multiplies a matrix only by a tile, and without a decay");
      needInSharedMemory(product.getMatrix(), role);
      needInSharedMemory(product.getTokens(), role);
    } else if (auto rotation = dyn_cast<RotateOp>(op);
               rotation && turnsKeys(rotation, problem.key, axes) && !problem.dividesKeys()) {
      steps.inputs.insert(storedAngleOf(rotation));
      need(rotation.getInput(), role);
    } else if (isThreadLocal(op)) {
      needOperands(tile, role);
    } else {
      refuse(tile, "cannot compute '" + op->getName().getStringRef() + "'");
    }
  }

  /// Adds the steps after which the role's products can read the value from shared memory.
  void needInSharedMemory(Value value, MapRole reader) {
    MapShape shape = problem.shapeOf(value);
    if (shape == MapShape::ByKey && problem.dividesKeys())
      return refuse(value, "multiplies keys that its warps divide only for a decay's adjoint");
    if (problem.isStoredOperand(value)) {
      steps.inputs.insert(value);
      return;
    }
    MapRole writer = shape == MapShape::ByKey ? problem.roleOfKeyOperands : MapRole::Pairs;
    if (!steps.operands.contains(value)) {
      // An operand along the keys has them all, whichever slice the block takes.
      SmallVector<MapStep> &list = shape == MapShape::ByKey ? steps.before : *current;
      if (shape == MapShape::ByKey && problem.isLate(value))
        return refuse(value, "multiplies only keys that it has before the sweep");
      inList(list, [&] { need(value, writer); });
      if (steps.operands.insert({value, {writer}}).second)
        (shape == MapShape::ByRow ? steps.sweep : list).push_back({Kind::Operand, value});
    }
    steps.operands[value].isShared |= reader != writer;
  }

  MapSteps &steps;
  const MapProblem &problem;
  AxisAnalysis &axes;
  /// Where steps go that could run both before the sweep and after it.
  SmallVector<MapStep> *current;
  SmallVector<Value> values;
  DenseSet<std::pair<Value, MapRole>> seen;
  /// The products that are terms of a KeySum, and the values of those that do not span a strip.
  DenseSet<Value> absorbed, keySumValues;
};

MapSteps::MapSteps(const MapProblem &problem) { Finder(*this, problem).run(); }

} // namespace recurc::schedule
