#include "lowering/schedule/MapProblem.h"

#include "dialect/contract/Interface.h"
#include "lowering/support/Algebra.h"
#include "lowering/support/BoundTensor.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::schedule {

static bool multiplySameTiles(ContractOp dot, chunk::PairOp pair) {
  return std::ranges::is_permutation(std::array<Value, 2>{dot.getLhs(), dot.getRhs()},
                                     std::array<Value, 2>{pair.getReader(), pair.getWriter()});
}

MapProblem::MapProblem(FuncOp func, const Target &target)
    : func(func), loop(cast<chunk::LoopOp>(findRecurrence(func))), axes(func) {
  plan::Work work = plan::Work::of(func);
  row = axes.axis(work.rows);
  // The function may declare further axes, and a map that needs no state may use no keys.
  AxisSet others;
  for (auto input : func.getOps<InputOp>())
    if (!input->use_empty())
      others = others | (axes.of(input).features() - AxisSet{row});
  for (Operation &op : *loop.getBody())
    if (auto name = op.getAttrOfType<StringAttr>("angleAxis"))
      angles = angles | AxisSet{axes.axis(name)};
  others = others - angles;
  if (others.empty())
    others = axes.allFeatures() - AxisSet{row};
  key = others.empty() ? row : others.list().front();
  keys = static_cast<int>(axes.size(key));
  rows = static_cast<int>(axes.size(row));
  chunk = work.span;
  operand = plan::precisionOf(func).getOperand();
  allowsTf32 = plan::precisionOf(func).getTf32();
  isCareful = plan::precisionOf(func).getCareful();
  hasRoles = target.has(kWarpRoles) && !isCareful;
  for (auto op : loop.getOps<chunk::DecayAdjointOp>())
    if (axes.of(op.ofFactor()).features() == AxisSet{key})
      decayAdjoint = op;
  if (!angles.empty())
    roleOfKeyOperands = MapRole::Pairs;
  if (dividesKeys())
    dealDecayAdjoint(target);
  else
    balanceRoles();
}

int MapProblem::decayedTiles() const { return static_cast<int>(decayAdjoint.getNumResults()) - 1; }

int MapProblem::decayedMatrices() const {
  return static_cast<int>(
      llvm::count_if(decayAdjoint.getMatrices(), [](Value x) { return !Algebra::isZero(x); }));
}

/// If the pairs take the whole sweep, the two warpgroups never wait for each other in it. That
/// needs 32 registers for each accumulator. With more of those, the keys take their own, and the
/// pairs take the work within blocks.
void MapProblem::dealDecayAdjoint(const Target &target) {
  // A thread has 248 registers if it can take some from other roles, and otherwise 168.
  int mostAccumulators = target.has(kRegisterTrading) ? 5 : 3;
  if (decayedTiles() + decayedMatrices() <= mostAccumulators)
    roleOfKeySums = MapRole::Pairs;
  else
    roleOfKeyOutputs = MapRole::Pairs;
}

void MapProblem::balanceRoles() {
  // Cycles, from profiles on an H100. The first two count for each panel of 64 rows.
  constexpr int kProductOfPairs = 500, kProductOfKeys = 700, kMatmulOfKeys = 400, kMatrixOp = 250,
                kKeyOp = 400, kRotation = 1000;
  int panels = llvm::divideCeilSigned(rows, 64), lead = 0;
  SmallVector<Value> candidates;
  for (Operation &op : loop.getBody()->without_terminator()) {
    Value value = op.getResult(0);
    MapShape shape = shapeOf(value);
    if (shape == MapShape::Matrix)
      lead += kMatrixOp;
    else if (shape == MapShape::ByRow && isProduct(value))
      lead += panels * kProductOfPairs;
    else if (shape == MapShape::ByKey && isProduct(value))
      lead -= sumsRows(value) ? panels * kProductOfKeys : kMatmulOfKeys;
    else if (isa<RotateOp>(op)) // The pairs turn the operands, and the keys turn the results back.
      lead += isLate(value) ? -kRotation : kRotation;
    else if (shape == MapShape::ByKey && !isa<arith::AddFOp>(op))
      lead -= kKeyOp;
    else if (shape == MapShape::Vector && sumsRows(value))
      candidates.push_back(value);
  }
  // Beside their accumulators, the keys have registers for one product. It must be one that the
  // pairs would otherwise not need.
  auto isOwnProduct = [&](Value x) { return stateProductOf(x) && x.hasOneUse(); };
  for (Value sum : candidates) {
    int products = productsIn(sum), cost = panels * kProductOfPairs;
    if (products > 1 ||
        llvm::count_if(sum.getDefiningOp()->getOperands(), isOwnProduct) != products || lead < cost)
      continue;
    rowSumsOfKeys.insert(sum);
    lead -= 2 * cost;
  }
}

bool MapProblem::dependsOn(Value value, DenseMap<Value, bool> &known,
                           function_ref<bool(Value)> test) {
  if (auto found = known.find(value); found != known.end())
    return found->second;
  bool depends = test(value) || llvm::any_of(value.getDefiningOp()->getOperands(),
                                             [&](Value x) { return dependsOn(x, known, test); });
  return known[value] = depends;
}

MapShape MapProblem::shapeOf(Value value) const {
  bool varies = dependsOn(value, varying, [&](Value x) {
    Operation *op = x.getDefiningOp();
    return axes.of(x).has(kTime) || isa<chunk::ChunkDialect>(op->getDialect()) ||
           (isa<InputOp>(op) && BoundTensor(op).isPerSpan());
  });
  AxisSet has = axes.of(value), features = has.features();
  if (features.size() == 1 && features.within(angles) && has.has(kTime))
    return MapShape::ByAngle;
  if (!features.within({key, row}) || (features.size() == 2 && (!varies || has.has(kTime))))
    return MapShape::Other;
  if (!varies)
    return MapShape::Invariant;
  if (features.empty())
    return has.has(kSource) ? MapShape::Matrix : MapShape::Vector;
  if (features.size() == 2)
    return value.getDefiningOp<InputOp>() ? MapShape::State : MapShape::Other;
  if (!has.has(kTime))
    return stateDotOf(value) ? MapShape::Vector : MapShape::Other;
  return has.has(row) ? MapShape::ByRow : MapShape::ByKey;
}

MapPeriod MapProblem::periodOf(Value input) const {
  if (axes.of(input).has(row))
    return MapPeriod::Panel;
  bool isShared = !axes.of(input).has(kHead) || !BoundTensor(input.getDefiningOp()).group.empty();
  // A map that divides its keys sums nothing over a strip, so there all its inputs share one ring.
  return isShared && !dividesKeys() ? MapPeriod::Strip : MapPeriod::Head;
}

bool MapProblem::isTileSum(Value vector) const {
  Operation *op = vector.getDefiningOp();
  return isa<chunk::MatmulOp>(op) || !axes.summedBy(op).features().empty();
}

MapRole MapProblem::roleOfVector(Value vector) const {
  if (!isTileSum(vector))
    return dependsOn(vector, summed, [&](Value x) { return isTileSum(x); }) ? MapRole::Sums
                                                                            : MapRole::Gates;
  if (stateDotOf(vector))
    return roleOfKeySums;
  if (axes.summedBy(vector.getDefiningOp()).has(key))
    return roleOfKeyOperands;
  return rowSumsOfKeys.contains(vector) ? MapRole::Keys : MapRole::Pairs;
}

bool MapProblem::sumsRows(Value value) const {
  auto axis = value.getDefiningOp()->getAttrOfType<StringAttr>("axis");
  return (axis && axes.axis(axis) == row) || stateDotOf(value);
}

bool MapProblem::isLate(Value value) const {
  return dependsOn(value, late, [&](Value x) { return sumsRows(x); });
}

std::optional<StateProduct> MapProblem::stateProductOf(Value value) const {
  auto sum = value.getDefiningOp<ContractOp>();
  if (!sum)
    return std::nullopt;
  StateProduct product{sum.getLhs(), sum.getRhs()};
  if (shapeOf(product.tokens) == MapShape::State)
    std::swap(product.tokens, product.state);
  MapShape expected = axes.axis(sum.getAxis()) == row ? MapShape::ByRow : MapShape::ByKey;
  if (shapeOf(product.state) != MapShape::State || shapeOf(product.tokens) != expected ||
      sum.getAxis() == kTimeAxis)
    return std::nullopt;
  return product;
}

ContractOp MapProblem::stateDotOf(Value value) const {
  auto outer = value.getDefiningOp<ContractOp>();
  if (!outer)
    return {};
  auto sumsStates = [&](ContractOp sum) {
    return llvm::all_of(sum->getOperands(), [&](Value x) { return shapeOf(x) == MapShape::State; });
  };
  if (dividesKeys())
    return axes.summedBy(outer).has(row) && sumsStates(outer) ? outer : ContractOp();
  auto inner = outer.getLhs().getDefiningOp<ContractOp>();
  auto one = outer.getRhs().getDefiningOp<ConstantOp>();
  bool isDot = inner && one && one.getValue().isExactlyValue(1) && sumsStates(inner);
  return isDot ? inner : ContractOp();
}

bool MapProblem::isProduct(Value value) const {
  return stateProductOf(value) ||
         (value.getDefiningOp<chunk::MatmulOp>() && !axes.of(value).features().empty());
}

int MapProblem::productsIn(Value value) const {
  llvm::SetVector<Value> reached;
  reached.insert(value);
  for (size_t i = 0; i < reached.size(); ++i)
    for (Value source : reached[i].getDefiningOp()->getOperands())
      if (shapeOf(source) == MapShape::ByRow)
        reached.insert(source);
  return static_cast<int>(llvm::count_if(reached, [&](Value x) { return isProduct(x); }));
}

/// Merged roles copy an input through registers, so they can convert it to f32 on the way. Products
/// of f32 then read that buffer directly, and need no second one.
Type MapProblem::elementOf(Value input) const {
  return !hasRoles && operand.isF32() ? operand
                                      : BoundTensor(input.getDefiningOp()).binding.getDtype();
}

bool MapProblem::isStoredOperand(Value value) const {
  auto input = value.getDefiningOp<InputOp>();
  return input && shapeOf(value) != MapShape::Invariant && elementOf(value) == operand &&
         BoundTensor(input).token() == Pick();
}

bool MapProblem::dotsOperands(Value sum) const {
  auto dot = sum.getDefiningOp<ContractOp>();
  if (!dot || operand.isF32() || shapeOf(dot.getLhs()) != shapeOf(dot.getRhs()))
    return false;
  if (isStoredOperand(dot.getLhs()) && isStoredOperand(dot.getRhs()))
    return true;
  return !sumsRows(sum) && llvm::any_of(loop.getOps<chunk::PairOp>(), [&](chunk::PairOp pair) {
    return multiplySameTiles(dot, pair);
  });
}

chunk::PairOp MapProblem::pairWithDiagonal(Value sum) const {
  auto dot = sum.getDefiningOp<ContractOp>();
  if (!dot || !sumsRows(sum) || roleOfVector(sum) != MapRole::Pairs)
    return {};
  for (auto pair : loop.getOps<chunk::PairOp>())
    if (pair.getAxis() == dot.getAxis() && multiplySameTiles(dot, pair))
      return pair;
  return {};
}

bool MapProblem::isZeroAbove(Value matrix) const {
  Operation *op = matrix.getDefiningOp();
  auto isZero = [&](Value x) { return shapeOf(x) == MapShape::Matrix && isZeroAbove(x); };
  if (auto pair = dyn_cast<chunk::PairOp>(op))
    return pair.getTriangle() != chunk::Triangle::Lower;
  if (isa<arith::MulFOp, arith::NegFOp>(op))
    return llvm::any_of(op->getOperands(), isZero);
  if (isa<arith::AddFOp, arith::SubFOp>(op))
    return llvm::all_of(op->getOperands(), isZero);
  return isa<chunk::BetweenOp, chunk::BelowOp>(op);
}

Padding MapProblem::paddingOf(Value value, Axis axis) const {
  if (auto known = paddings.find({value, axis}); known != paddings.end())
    return known->second;
  Operation *op = value.getDefiningOp();
  auto ofOperand = [&](unsigned index) { return paddingOf(op->getOperand(index), axis); };
  // Vectors are stored with zeros on padding, and so are the operands of every product.
  bool isClean = shapeOf(value) == MapShape::Vector || isProduct(value) || isa<chunk::PairOp>(op);
  Padding found = Padding::Unknown;
  // The factor is padded with ones, which leave the products of it alone.
  bool isFactor = axis == kTime && dividesKeys() && value == decayAdjoint.getFactor();
  if (!axes.of(value).has(axis) || isa<chunk::BetweenOp>(op) || isFactor)
    found = Padding::Finite;
  else if (isClean || isa<chunk::ComposeOp>(op))
    found = Padding::Zero;
  else if (isa<InputOp>(op))
    found = axis != kTime || BoundTensor(op).token() == Pick() ? Padding::Zero : Padding::Unknown;
  else if (isa<arith::NegFOp, chunk::BelowOp>(op) || (isa<RotateOp>(op) && axis == kTime))
    found = ofOperand(0);
  else if (isa<arith::AddFOp, arith::SubFOp>(op))
    found = std::max(ofOperand(0), ofOperand(1));
  else if (isa<arith::MulFOp>(op) && std::max(ofOperand(0), ofOperand(1)) != Padding::Unknown)
    found = std::min(ofOperand(0), ofOperand(1)); // 0 · x = 0 only for a finite x
  return paddings[{value, axis}] = found;
}

bool MapProblem::sumsStrip(OutputOp output) {
  return !BoundTensor(output).group.empty() && !addsHeads(output);
}

bool MapProblem::addsHeads(OutputOp output) { return output->hasAttr(plan::kAddedAttribute); }

bool MapProblem::sumsWarpsKeys(OutputOp output) const {
  DimAttr dim = BoundTensor(output).dim(axes.name(key));
  return dim && dim.getBlock() != 0;
}

} // namespace recurc::schedule
