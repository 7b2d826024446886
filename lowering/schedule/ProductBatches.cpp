#include "lowering/schedule/ProductBatches.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::schedule {
namespace {

/// All the accumulators of a batch are live at once, so a larger one would need more registers.
constexpr int kProductsInBatch = 3;
/// A matmul with a decay along the rows has been split into a product for each `chunk.level`, each
/// with its own decayed operand. A batch takes about this many, counting all such matmuls.
constexpr int kLevelProductsInBatch = 2;

} // namespace

ProductBatches::ProductBatches(const ChunkProblem &problem, bool isStacked) {
  AxisAnalysis axes(problem.func);
  chunk::LoopOp loop = problem.loop;
  // Each matmul that has been split has exactly one level for bit 1.
  auto decayedMatmuls = static_cast<int>(llvm::count_if(
      loop.getOps<chunk::LevelOp>(), [](chunk::LevelOp x) { return x.getBit() == 1; }));
  int levelsInBatch = std::max(kLevelProductsInBatch / std::max(decayedMatmuls, 1), 1);
  auto stacked = isStacked ? problem.findTwoReads() : std::nullopt;
  for (Operation &op : loop.getBody()->without_terminator()) {
    Value result = op.getResult(0);
    if (problem.epilogue.values.contains(result))
      continue;
    int batch = 0;
    for (Value operand : op.getOperands())
      batch = std::max(batch, knownAfter(operand));
    if (stacked && result == stacked->back())
      batch = knownAfter(stacked->front());
    else if (std::optional<Product> product = problem.productOf(&op, axes))
      batch = addProduct(*product, result, batch, levelsInBatch);
    else if (isa<arith::AddFOp>(op))
      batch = absorbAddition(&op, batch, problem, axes);
    if (stacked && result == stacked->front())
      multiplications.back().stackedResult = stacked->back();
    batches[result] = batch;
    lastBatch = std::max(lastBatch, batch);
  }
  // A product that only the loop yields, such as the state's update, goes in the last batch. By
  // then the 16-bit copy of the state that earlier products read no longer takes registers.
  for (Multiplication &multiplication : multiplications)
    if (!multiplication.stackedResult &&
        llvm::all_of(multiplication.result.getUsers(), llvm::IsaPred<YieldOp>))
      postpone(multiplication, lastBatch);
}

/// Returns the product's batch, which comes after `earliest`.
int ProductBatches::addProduct(const Product &product, Value result, int earliest,
                               int levelsInBatch) {
  // Spread the levels over successive batches, so that only a few levels' decayed operands are in
  // registers at a time.
  if (auto level = product.right.getDefiningOp<chunk::LevelOp>()) {
    auto bitNumber = static_cast<int>(llvm::Log2_32(std::max(level.getBit(), 1U)));
    earliest = std::max(earliest, 1 + bitNumber / levelsInBatch);
  }
  int batch = earliest + 1;
  while (std::ranges::count(multiplications, batch, &Multiplication::batch) >= kProductsInBatch)
    ++batch;
  multiplications.push_back({product, result, {}, batch});
  return batch;
}

/// Returns the batch after which the sum is known. That is `batch` if no product absorbs it.
int ProductBatches::absorbAddition(Operation *addition, int batch, const ChunkProblem &problem,
                                   AxisAnalysis &axes) {
  // ptxas serializes every `wgmma` if a part of one's accumulator becomes another's.
  if (llvm::any_of(addition->getOperands(),
                   [&](Value x) { return find(x) != nullptr && find(x)->stackedResult; }))
    return batch;
  // With keys in parts, a read is complete only once the warps have added theirs up.
  auto isWhole = [&](const Multiplication &x) {
    return problem.keyParts() == 1 || x.product.axis != problem.key;
  };
  auto productWithoutAddend = [&](Value value) {
    Multiplication *found = findProduct(value);
    return found != nullptr && !found->addend && value.hasOneUse() && isWhole(*found) ? found
                                                                                      : nullptr;
  };
  // `late` is to absorb the addition. If both operands can, it is the one that is known later.
  Value early = addition->getOperand(0), late = addition->getOperand(1);
  if (productWithoutAddend(late) == nullptr ||
      (productWithoutAddend(early) != nullptr && knownAfter(early) > knownAfter(late)))
    std::swap(early, late);
  Value result = addition->getResult(0);
  AxisSet has = axes.of(result);
  Multiplication *sum = productWithoutAddend(late);
  if (sum == nullptr || axes.of(late) != has || (has.has(kTime) && problem.decaysRows))
    return batch;
  // Each product of scaled operands scales its accumulator differently, so two cannot share one.
  bool isChained = findProduct(early) != nullptr && isWhole(*findProduct(early)) &&
                   early.hasOneUse() && axes.of(early) == has && !problem.scalesOperands;
  batch = std::max(sum->batch, knownAfter(early) + (isChained ? 0 : 1));
  Multiplication absorbed{sum->product, result, early, batch, isChained};
  // Products are issued in the order of the list, and this one must follow its addend's.
  multiplications.erase(sum);
  postpone(multiplications.emplace_back(absorbed), batch);
  return batch;
}

/// Moves a product to this batch, together with those that it is chained to.
void ProductBatches::postpone(Multiplication &multiplication, int batch) {
  batches[multiplication.result] = multiplication.batch = batch;
  if (multiplication.isChained)
    postpone(*findProduct(multiplication.addend), batch);
}

SmallVector<Multiplication> ProductBatches::productsOf(int batch) const {
  return llvm::filter_to_vector(multiplications, [&](auto &x) { return x.batch == batch; });
}

const Multiplication *ProductBatches::find(Value result) const {
  const auto *found = llvm::find_if(multiplications, [&](const Multiplication &x) {
    return x.result == result || x.stackedResult == result;
  });
  return found != multiplications.end() ? found : nullptr;
}

const Multiplication *ProductBatches::findAdding(Value addend) const {
  const auto *found = std::ranges::find(multiplications, addend, &Multiplication::addend);
  return found != multiplications.end() ? found : nullptr;
}

Multiplication *ProductBatches::findProduct(Value result) {
  return const_cast<Multiplication *>(find(result));
}

} // namespace recurc::schedule
