#include "lowering/schedule/ChunkProblem.h"

#include "lowering/kernel/Frame.h"
#include "lowering/support/Types.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::schedule {
namespace {

constexpr int kMostKeys = 256;

/// A sum along the rows that goes straight to an output with an entry for each warp.
bool isPartialSum(Operation *op, const Stage &stage) {
  if (!isa<ContractOp>(op) || op->getAttr("axis") != stage.rows)
    return false;
  return llvm::all_of(op->getUses(), [&](OpOperand &use) {
    return isa<YieldOp>(use.getOwner()) &&
           llvm::all_of(op->getParentOp()->getResult(use.getOperandNumber()).getUsers(),
                        [&](Operation *user) {
                          return isa<OutputOp>(user) && BoundTensor(user).dim(stage.rows) &&
                                 BoundTensor(user).dim(stage.rows).getBlock() != 0;
                        });
  });
}

/// 16 bits are used only where the results and some tile of inputs have no more.
Type chooseOperandType(FuncOp func, AxisAnalysis &axes) {
  Type f32 = Float32Type::get(func.getContext()), narrow;
  auto typeOfTiles = [&](Operation *op) {
    AxisSet has = axes.of(BoundTensor(op).dims);
    return has.has(kTime) && !has.features().empty() ? BoundTensor(op).binding.getDtype() : Type();
  };
  for (auto input : func.getOps<InputOp>())
    if (Type type = typeOfTiles(input); type && bytesOf(type) == 2 && (!narrow || type.isBF16()))
      narrow = type;
  bool writesTokens = func->hasAttr(kNarrowAttribute);
  for (auto output : func.getOps<OutputOp>()) {
    Type type = typeOfTiles(output);
    writesTokens |= static_cast<bool>(type);
    if (type && bytesOf(type) != 2)
      return f32;
  }
  return narrow && writesTokens ? narrow : f32;
}

} // namespace

std::optional<Product> ChunkProblem::productOf(Operation *op, AxisAnalysis &axes) const {
  if (auto matmul = dyn_cast<chunk::MatmulOp>(op); matmul && axes.of(matmul).has(row))
    return Product{matmul.getTokens(), matmul.getMatrix(), kSource};
  auto sum = dyn_cast<ContractOp>(op);
  if (!sum || !AxisSet{kTime, key, row}.within(axes.of(sum) | AxisSet{axes.axis(sum.getAxis())}))
    return std::nullopt;
  Product product{sum.getLhs(), sum.getRhs(), axes.axis(sum.getAxis())};
  if (!axes.of(product.left).has(row))
    std::swap(product.left, product.right);
  if (axes.of(product.right).has(row) ||
      axes.of(product.left).has(product.axis == key ? kTime : key))
    return std::nullopt;
  return product;
}

Padding ChunkProblem::paddingOf(Value value, AxisAnalysis &axes) const {
  if (auto known = paddings.find(value); known != paddings.end())
    return known->second;
  Operation *op = value.getDefiningOp();
  auto operand = [&](unsigned index) { return paddingOf(op->getOperand(index), axes); };
  Padding found = Padding::Unknown;
  if (!axes.of(value).has(kTime))
    found = Padding::Finite;
  else if (axes.of(value).features().empty()) // vectors are stored with zeros
    found = Padding::Zero;
  else if (isa<InputOp>(op))
    found = BoundTensor(op).token() == Pick() ? Padding::Zero : Padding::Unknown;
  else if (std::optional<Product> product = productOf(op, axes)) // and so are matrices
    found = product->axis == kSource ? Padding::Zero : paddingOf(product->right, axes);
  else if (isa<chunk::DecayOp>(op))
    found = Padding::Finite;
  else if (isa<arith::AddFOp, arith::SubFOp>(op))
    found = std::max(operand(0), operand(1));
  else if (isa<arith::MulFOp>(op) && std::max(operand(0), operand(1)) != Padding::Unknown)
    found = std::min(operand(0), operand(1)); // 0 · x = 0 only for a finite x
  return paddings[value] = found;
}

bool ChunkProblem::hasEqualSequences() const {
  auto indices = func->getAttrOfType<DictionaryAttr>(kIndicesAttribute);
  return (!indices || indices.empty()) && !func->hasAttr(kSegmentedAttribute) &&
         stage.overSpans == 0;
}

void ChunkProblem::widenOperands() {
  operand = Float32Type::get(func.getContext());
  stage.split = false;
}

Obstacle ChunkProblem::lacksMemory(int chunk, int needed, int available) const {
  return {loop.getLoc(), ("a chunk of " + Twine(chunk) + " tokens needs " + Twine(needed) +
                          " bytes of shared memory, and a block has " + Twine(available))
                             .str()};
}

bool ChunkProblem::isInvariant(Value value, AxisAnalysis &axes) const {
  return value.getParentBlock() != loop.getBody() && !axes.of(value).has(kTime);
}

std::variant<ChunkProblem, Obstacle> ChunkProblem::analyze(FuncOp func) {
  ChunkProblem problem{func, cast<chunk::LoopOp>(findRecurrence(func))};
  problem.stage = Stage::of(func);
  AxisAnalysis axes(func);
  ValueRange states = problem.loop.getStates();
  AxisSet sides = states.empty() ? AxisSet() : axes.of(states[0]).features(), summed;
  if (sides.size() != 2 ||
      llvm::any_of(states, [&](Value state) { return axes.of(state).features() != sides; }))
    return Obstacle{problem.loop.getLoc(), "on a GPU, the states of a chunked form are matrices "
                                           "over the same two axes"};
  std::optional<Obstacle> obstacle;
  auto block = [&](Operation *op, const Twine &reason) {
    if (!obstacle)
      obstacle = Obstacle{op->getLoc(), "on a GPU, a chunked form " + reason.str()};
  };
  func.walk([&](Operation *op) {
    if (auto name = op->getAttrOfType<StringAttr>("axis"); name && !isPartialSum(op, problem.stage))
      summed = (summed | AxisSet{axes.axis(name)}).features();
    if (!summed.within(sides) || summed == sides)
      block(op, "sums along only one axis of its state, since warps split the other");
  });
  if (obstacle)
    return *obstacle;
  // With no sum to tell, the keys are the axis that a decay varies along, if one does.
  problem.row = (sides - summed).list().back();
  for (auto decay : problem.loop.getOps<chunk::DecayOp>())
    if (summed.empty() && axes.of(decay).has(problem.row))
      problem.row = sides.list().front();
  if (problem.stage.rows)
    problem.row = axes.axis(problem.stage.rows);
  if (summed.has(problem.row))
    block(problem.loop, "cannot sum along " + axes.name(problem.row) + ", which its warps split");
  problem.key = (sides - AxisSet{problem.row}).list().front();
  problem.keys = static_cast<int>(axes.size(problem.key));
  problem.rows = static_cast<int>(axes.size(problem.row));
  problem.operand = !problem.stage.rows    ? chooseOperandType(func, axes)
                    : problem.stage.narrow ? Type(BFloat16Type::get(func.getContext()))
                                           : Float32Type::get(func.getContext());
  if (problem.keys > kMostKeys)
    block(problem.loop, "needs " + axes.name(problem.key) + " to be at most " + Twine(kMostKeys));

  const AxisSet cube{kTime, problem.key, problem.row};
  func.getBody()->walk([&](Operation *op) {
    if (op == problem.loop || isa<YieldOp>(op) || (isa<InputOp>(op) && op->use_empty()))
      return;
    auto output = dyn_cast<OutputOp>(op);
    AxisSet has = output ? axes.of(output.getDims()) : axes.of(op->getResult(0)), touched = has;
    for (Value operand : op->getOperands())
      touched = touched | axes.of(operand);
    Value made = output ? Value(output.getValue()) : op->getResult(0);
    if (output && made.getDefiningOp() == problem.loop)
      made = problem.loop.getBody()->back().getOperand(cast<OpResult>(made).getResultNumber());
    if (made.getDefiningOp<TwistOp>()) // the graph sends it straight to a later stage
      return;
    if (!has.features().within(sides))
      block(op, "has no feature axes but those of its state");
    else if (cube.within(touched) && !problem.productOf(op, axes))
      block(op, "has no value with all of " + axes.describe(cube));
    else if (output && !BoundTensor(op).dim(axes.name(problem.row)))
      block(op, "needs the axis " + axes.name(problem.row) + " in each output");
    else if (auto matmul = dyn_cast<chunk::MatmulOp>(op);
             matmul && matmul.getFactor() && !axes.of(matmul.getFactor()).has(problem.row))
      block(op, "takes a matmul's decay only along " + axes.name(problem.row));
    problem.pairs += isa<chunk::PairOp>(op) ? 1 : 0;
    problem.hasInverse |= isa<chunk::InverseOp>(op);
    problem.decaysRows |= isa<chunk::DecayOp>(op) && has.has(problem.row);
    problem.hasWideWork |=
        !isa<InputOp>(op) && AxisSet{kTime, problem.key}.within(has) && !op->use_empty();
  });
  if (obstacle)
    return *obstacle;
  return problem;
}

} // namespace recurc::schedule
