#include "lowering/schedule/ChunkProblem.h"

#include "lowering/support/BoundTensor.h"
#include "lowering/support/Rotations.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::schedule {
namespace {

/// A warp's registers hold 16 rows of the state for 256 keys, and two warps may share those rows.
constexpr int kMostKeys = 512;

/// Whether the op is a sum along the rows that goes straight to an output with an entry for each
/// warp. Each warp then sums only its own rows, and a later stage adds the entries up.
bool isPartialSum(Operation *op, const plan::Work &work) {
  if (!isa<ContractOp>(op) || op->getAttr("axis") != work.rows)
    return false;
  return llvm::all_of(op->getUses(), [&](OpOperand &use) {
    return isa<YieldOp>(use.getOwner()) &&
           llvm::all_of(op->getParentOp()->getResult(use.getOperandNumber()).getUsers(),
                        [&](Operation *user) {
                          return isa<OutputOp>(user) && BoundTensor(user).dim(work.rows) &&
                                 BoundTensor(user).dim(work.rows).getBlock() != 0;
                        });
  });
}

/// Whether the value goes only into the angles of rotations, perhaps through a wrap.
bool isOnlyAnAngle(Value value) {
  return !value.use_empty() && llvm::all_of(value.getUsers(), [&](Operation *user) {
    if (auto rotation = dyn_cast<RotateOp>(user))
      return rotation.getInput() != value;
    return isa<WrapOp>(user) && isOnlyAnAngle(user->getResult(0));
  });
}

Obstacle refusal(Operation *op, const Twine &reason) {
  return {op->getLoc(), "on a GPU, a chunked form " + reason.str()};
}

/// The two axes that all of the loop's states have, or none if they differ.
AxisSet sidesOf(chunk::LoopOp loop, AxisAnalysis &axes) {
  ValueRange states = loop.getStates();
  AxisSet sides = states.empty() ? AxisSet() : axes.of(states[0]).features();
  bool areAlike = llvm::all_of(states, [&](Value x) { return axes.of(x).features() == sides; });
  return sides.size() == 2 && areAlike ? sides : AxisSet();
}

/// The row axis is the one that nothing sums over, since warps divide it.
std::variant<Axis, Obstacle> findRowAxis(FuncOp func) {
  auto loop = cast<chunk::LoopOp>(findRecurrence(func));
  plan::Work work = plan::Work::of(func);
  AxisAnalysis axes(func);
  AxisSet sides = sidesOf(loop, axes), summed;
  if (sides.empty() || (work.rows && !sides.has(axes.axis(work.rows))))
    return Obstacle{loop.getLoc(),
                    "on a GPU, the states of a chunked form are matrices over the same two axes"};
  Operation *crossSum = nullptr;
  func.walk([&](Operation *op) {
    if (auto name = op->getAttrOfType<StringAttr>("axis"); name && !isPartialSum(op, work))
      summed = (summed | AxisSet{axes.axis(name)}).features();
    if (crossSum == nullptr && (!summed.within(sides) || summed == sides))
      crossSum = op;
  });
  if (crossSum != nullptr)
    return refusal(crossSum, "sums along only one axis of its state, since warps split the other");
  if (work.rows) {
    if (summed.has(axes.axis(work.rows)))
      return refusal(loop, "cannot sum along " + work.rows.getValue() + ", which its warps split");
    return axes.axis(work.rows);
  }
  // If neither axis is summed over, prefer a row axis along which no decay varies.
  Axis row = (sides - summed).list().back();
  auto variesAlongRows = [&](chunk::DecayOp decay) { return axes.of(decay).has(row); };
  if (summed.empty() && llvm::any_of(loop.getOps<chunk::DecayOp>(), variesAlongRows))
    return sides.list().front();
  return row;
}

} // namespace

std::optional<Product> ChunkProblem::productOf(Operation *op, AxisAnalysis &axes) const {
  if (auto matmul = dyn_cast<chunk::MatmulOp>(op); matmul && axes.of(matmul).has(row))
    return Product{matmul.getTokens(), matmul.getMatrix(), kSource, matmul.getTransposed()};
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

std::optional<std::array<Value, 2>> ChunkProblem::findTwoReads() const {
  AxisAnalysis axes(func);
  SmallVector<std::pair<Value, Product>> reads;
  for (auto sum : loop.getOps<ContractOp>()) {
    std::optional<Product> read = productOf(sum, axes);
    if (hasTwoParts || !read || read->axis != key ||
        !llvm::is_contained(loop.getStates(), read->left))
      continue;
    for (auto [result, earlier] : reads)
      if (earlier.left == read->left && earlier.right != read->right)
        return std::array<Value, 2>{result, sum};
    reads.emplace_back(sum, *read);
  }
  return std::nullopt;
}

Padding ChunkProblem::paddingOf(Value value, AxisAnalysis &axes) const {
  if (auto known = paddings.find(value); known != paddings.end())
    return known->second;
  Operation *op = value.getDefiningOp();
  auto operand = [&](unsigned index) { return paddingOf(op->getOperand(index), axes); };
  Padding found = Padding::Unknown;
  if (!axes.of(value).has(kTime))
    found = Padding::Finite;
  else if (axes.of(value).features().empty()) // the prepare role pads its vectors with zeros
    found = Padding::Zero;
  else if (isa<InputOp>(op))
    found = BoundTensor(op).token() == Pick() ? Padding::Zero : Padding::Unknown;
  else if (std::optional<Product> product = productOf(op, axes)) // and its matrices too
    found = product->axis == kSource ? Padding::Zero : paddingOf(product->right, axes);
  else if (isa<chunk::DecayOp>(op))
    found = Padding::Finite;
  else if (isa<arith::AddFOp, arith::SubFOp>(op))
    found = std::max(operand(0), operand(1));
  else if (isa<arith::MulFOp>(op) && std::max(operand(0), operand(1)) != Padding::Unknown)
    found = std::min(operand(0), operand(1)); // 0 · x = 0 only for a finite x
  return paddings[value] = found;
}

const MatrixInstruction &ChunkProblem::instructionOn(const Target &target) const {
  const MatrixInstruction &best = *target.instructionFor(operand, allowsTf32);
  // An SM has the registers for only four scan warps of 256 keys beside the other roles. In two
  // parts they have 32 rows, and a warpgroup's instruction needs 64.
  return keyParts() > 1 && best.warps > 1 ? *target.instruction(tile::Atom::Warp) : best;
}

bool ChunkProblem::hasEqualSequences() const {
  return !func->hasAttr(plan::kIndicesAttribute) && !func->hasAttr(plan::kSegmentsAttribute) &&
         work.overSpans == 0 && !func->hasAttr(plan::kRepeatedAttribute);
}

bool ChunkProblem::isInvariant(Value value, AxisAnalysis &axes) const {
  return value.getParentBlock() != loop.getBody() && !axes.of(value).has(kTime);
}

bool ChunkProblem::isStoredOperand(Value value, Axis axis, AxisAnalysis &axes) const {
  auto input = value.getDefiningOp<InputOp>();
  return input && AxisSet{kTime, axis}.within(axes.of(value)) &&
         input.getBindingAttr().getDtype() == operand;
}

bool ChunkProblem::findEpilogue() {
  epilogue = Epilogue::find(func, row).value_or(Epilogue());
  return hasEpilogue();
}

ChunkProblem::ChunkProblem(FuncOp func, Axis row)
    : func(func), loop(cast<chunk::LoopOp>(findRecurrence(func))), work(plan::Work::of(func)),
      row(row) {
  AxisAnalysis axes(func);
  key = (sidesOf(loop, axes) - AxisSet{row}).list().front();
  keys = static_cast<int>(axes.size(key));
  rows = static_cast<int>(axes.size(row));
  plan::PrecisionAttr precision = plan::precisionOf(func);
  operand = precision.getOperand();
  hasTwoParts = precision.getTwoParts();
  allowsTf32 = precision.getTf32();
  scalesOperands = plan::scalesOperands(func);
  for (Operation &op : loop.getBody()->without_terminator()) {
    AxisSet has = axes.of(op.getResult(0));
    pairs += isa<chunk::PairOp>(op) ? 1 : 0;
    hasInverse |= isa<chunk::InverseOp>(op);
    decaysRows |= isa<chunk::DecayOp>(op) && has.has(row);
    decaysKeys |= isa<chunk::DecayOp>(op) && has.has(key);
    hasWideWork |= AxisSet{kTime, key}.within(has);
  }
}

std::optional<Obstacle> ChunkProblem::findUnsupportedOp() const {
  AxisAnalysis axes(func);
  const AxisSet sides{key, row}, cube{kTime, key, row};
  auto check = [&](Operation *op) -> std::optional<Obstacle> {
    auto output = dyn_cast<OutputOp>(op);
    Value made = output ? yieldedFor(output) : op->getResult(0);
    if (auto rotation = dyn_cast<RotateOp>(op); rotation && !turnsKeys(rotation, key, axes))
      return refusal(op, "rotates only along " + axes.name(key) + ", by angles that it reads");
    if (!output && isOnlyAnAngle(made))
      return std::nullopt;
    if (made.getDefiningOp<TwistOp>()) // It goes straight to a later stage, along its own axis.
      return std::nullopt;
    AxisSet has = output ? axes.of(output.getDims()) : axes.of(made);
    if (!has.features().within(sides))
      return refusal(op, "has no feature axes but those of its state");
    if (cube.within(axes.touchedBy(op)) && !productOf(op, axes))
      return refusal(op, "has no value with all of " + axes.describe(cube));
    if (keyParts() > 1 && has.has(row) && axes.summedBy(op).has(key) && !productOf(op, axes))
      return refusal(op,
                     "with more than 256 keys sums its state along them only in a token's read");
    if (output && !BoundTensor(op).dim(axes.name(row)))
      return refusal(op, "needs the axis " + axes.name(row) + " in each output");
    if (auto matmul = dyn_cast<chunk::MatmulOp>(op);
        matmul && matmul.getFactor() && !axes.of(matmul.getFactor()).has(row))
      return refusal(op, "takes a matmul's decay only along " + axes.name(row));
    if (auto matmul = dyn_cast<chunk::MatmulOp>(op);
        matmul && matmul.getTransposed() && !has.has(row))
      return refusal(op, "transposes a matrix only for tokens along " + axes.name(row));
    return std::nullopt;
  };
  std::optional<Obstacle> obstacle;
  if (keys > kMostKeys)
    obstacle = refusal(loop, "needs " + axes.name(key) + " to be at most " + Twine(kMostKeys));
  func.getBody()->walk([&](Operation *op) {
    bool isComputed = op != loop && !isa<YieldOp>(op) && !(isa<InputOp>(op) && op->use_empty());
    if (!obstacle && isComputed)
      obstacle = check(op);
  });
  return obstacle;
}

std::variant<ChunkProblem, Obstacle> ChunkProblem::analyze(FuncOp func) {
  std::variant<Axis, Obstacle> row = findRowAxis(func);
  if (auto *obstacle = std::get_if<Obstacle>(&row))
    return *obstacle;
  ChunkProblem problem(func, std::get<Axis>(row));
  if (std::optional<Obstacle> obstacle = problem.findUnsupportedOp())
    return *obstacle;
  return problem;
}

ChunkProblem ChunkProblem::of(FuncOp func, plan::Supply supply) {
  plan::ChunkingAttr chunking = plan::chunkingOf(func);
  ChunkProblem problem(func, AxisAnalysis(func).axis(chunking.getRows()));
  problem.chunk = chunking.getTokens();
  if (supply == plan::Supply::Direct) {
    problem.operand = Float32Type::get(func.getContext());
    problem.hasTwoParts = problem.scalesOperands = false;
  }
  problem.guardsTokens = problem.hasTokenOutputs() && !func->hasAttr(plan::kWatchedAttribute);
  problem.correctsRounding = problem.hasInverse && problem.operand.isBF16() && !problem.hasTwoParts;
  return problem;
}

std::optional<Obstacle> ChunkProblem::checkDecisions(FuncOp func, const Target &target) {
  plan::PrecisionAttr precision = plan::precisionOf(func);
  plan::ChunkingAttr chunking = plan::chunkingOf(func);
  if (!precision || !target.multiplies(precision.getOperand()))
    return Obstacle{func.getLoc(), "this chunk loop has no precision that the target multiplies"};
  AxisAnalysis axes(func);
  AxisSet sides = sidesOf(cast<chunk::LoopOp>(findRecurrence(func)), axes);
  if (!chunking || !chunking.getRows() || !sides.has(axes.axis(chunking.getRows())))
    return Obstacle{func.getLoc(), "this chunk loop has no chunking along an axis of its states"};
  for (auto pair : cast<chunk::LoopOp>(findRecurrence(func)).getOps<chunk::PairOp>())
    if (pair.getAxisAttr() == chunking.getRows())
      return Obstacle{pair.getLoc(), "this sums along the rows; chunk along the other axis"};
  return std::nullopt;
}

} // namespace recurc::schedule
