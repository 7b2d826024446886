// How the scan issues its products, and what it does while they run.
#include "lowering/emit/chunked/ScanRole.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {

//===--- Operands ---===//

Value ScanRole::leftTile(const Product &product, Axis along) {
  if (along == key && problem.onlyRoundsOperands() && !problem.hasTwoParts)
    return asOperand(summand(product.left, byKey, key));
  if (along == key || problem.operand.isF32() || !isStoredOperand(product.left, row))
    return summand(product.left, along == key ? byKey : byToken, along);
  Value buffer = view(find(buffers.inputs, product.left));
  return b.make<tile::LoadOp>(byToken.tileOf(problem.operand), buffer, firstRow);
}

ScanRole::Left ScanRole::leftOperand(Value tile, Axis along) {
  if (!getElementTypeOrSelf(tile).isF32())
    return {{tile}};
  if (!problem.scalesOperands)
    return {partsOf(tile, /*isRounded=*/false)};
  RangeScales scales = rangeScales(tile, along);
  return {{scaleRows(tile, scales.narrow)}, scales};
}

/// Where a product's operands are scaled, its accumulator is too. With `narrow`, this
/// multiplies an addend by the operands' scales. With `restore`, it takes them out of the result.
Value ScanRole::rescale(Value tile, const Product &product, const Left &left,
                        Value RangeScales::*which) {
  tile = scaleRows(tile, left.scales.*which);
  if (!problem.scalesOperands || product.axis != kSource)
    return tile;
  MatrixScales scales = find(buffers.matrixScales, product.right);
  ChunkBuffer buffer = which == &RangeScales::narrow ? scales.narrow : scales.restore;
  return scaleRows(tile, load(buffer, {}, project(byToken, {kTime})));
}

Code::Values ScanRole::rightOperand(const Multiplication &multiplication) {
  const Product &product = multiplication.product;
  SmallVector<ChunkBuffer, 2> parts;
  if (multiplication.stackedResult)
    parts = {buffers.stack};
  else if (product.axis != kSource && isStoredOperand(product.right, key))
    parts = {find(buffers.inputs, product.right)};
  else
    parts = find(buffers.operands, std::pair(product.right, product.axis));
  return llvm::map_to_vector(parts, [&](ChunkBuffer part) {
    Value buffer = view(part);
    if (schedule.keyParts == 1 || product.axis == kSource)
      return buffer;
    auto ownKeys = BufferType::get(b.getContext(), problem.operand, kernel.nameOf(kTime),
                                   problem.chunk, kernel.nameOf(key), problem.keysOfWarp(), 0);
    return b.make<tile::ColumnsOp>(ownKeys, buffer, origins()[key]);
  });
}

/// Each of the two warps that share some rows has read half of the keys. They store their halves
/// side by side, and both load the two and add them.
Value ScanRole::addKeyParts(Value read) {
  auto ofAllWarps = [&](tile::Digit partBit) {
    SmallVector<tile::Digit> threads(byToken.getThreads());
    for (int stride = kRowsPerWarp; stride < schedule.rows; stride *= 2)
      threads.push_back({kernel.nameOf(row), 2, stride});
    threads.push_back(partBit);
    return LayoutAttr::get(b.getContext(), byToken.getRegisters(), threads);
  };
  LayoutAttr sideBySide = ofAllWarps({kernel.nameOf(kTime), 2, problem.chunk});
  Value halves = b.make<tile::RenameOp>(sideBySide.tileOf(b.getF32Type()), read);
  tile::StoreOp::create(b, halves, view(buffers.partialReads), b.i32(0));
  Value first = load(buffers.partialReads, b.i32(0), ofAllWarps({}));
  Value second = load(buffers.partialReads, b.i32(problem.chunk), ofAllWarps({}));
  return b.make<tile::RenameOp>(read.getType(), b.addf(first, second));
}

LayoutAttr ScanRole::resultLayout(const Multiplication &x) {
  if (x.stackedResult)
    return fragment(row, kRowsPerWarp, kTime, 2 * problem.chunk);
  return x.product.axis == kTime ? byKey : byToken;
}

//===--- While a batch runs ---===//

bool ScanRole::worksWhileWaiting() const {
  return chunked.instruction.isAsynchronous && batches.count() > 0 && problem.worksWhileWaiting();
}

/// While a batch runs, computes the other operands of the elementwise ops that use its results.
void ScanRole::emitWhileWaiting(int batch) {
  for (Operation &op : loop.getBody()->without_terminator()) {
    Value result = op.getResult(0);
    if (batches.knownAfter(result) != batch || !op.hasTrait<OpTrait::Elementwise>() ||
        batches.find(result) != nullptr || !AxisSet{row, kTime}.within(axes.of(result)))
      continue;
    for (Value operand : op.getOperands())
      if (batches.knownAfter(operand) < batch && operand.getType().isF32() &&
          batches.find(operand) == nullptr)
        emit(operand, project(byToken, axes.of(operand)));
  }
}

/// Whether the states are decayed while the batch before the last runs. That takes no registers, if
/// the last batch does not read them.
bool ScanRole::decaysWhileWaiting() const {
  return chunked.instruction.isAsynchronous && !problem.hasTwoParts &&
         llvm::none_of(batches.productsOf(batches.count()),
                       [&](const Multiplication &x) { return x.product.axis == key; });
}

/// With one scan warpgroup, no other hides its waits for products. So it decays the state, its
/// longest task, while the first batch reads that state, and writes the last chunk's outputs during
/// the second batch. With two warpgroups, the opposite order is faster.
bool ScanRole::decaysFirst() const {
  return schedule.scanWarps() == kWarpsInWarpgroup && batches.count() > 2 && !deferred.empty() &&
         !problem.hasManyKeys() &&
         llvm::none_of(batches.productsOf(2),
                       [&](const Multiplication &x) { return x.product.axis == key; });
}

/// The decayed states are what the last batch adds to. Its other addends are computed here too.
void ScanRole::decayWhileWaiting() {
  Code::Values decayed;
  for (const Multiplication &x : batches.productsOf(batches.count()))
    if (x.addend && batches.knownAfter(x.addend) < (decaysFirst() ? 1 : batches.count() - 1))
      decayed.push_back(emit(x.addend, resultLayout(x)));
  if (!decayed.empty())
    pin(decayed);
}

/// Makes the tiles be computed before what is emitted next. Otherwise ptxas moves them down to
/// their first use, below the wait that they were meant to fill. PTX has no instruction that holds
/// arithmetic in place, so the tiles get a use here, in a branch that is never taken: no call has
/// T = -1. The branch must have an effect to survive, and waiting again for this chunk is one that
/// does not make ptxas serialize the products, as a trap would.
void ScanRole::pin(ValueRange tiles) {
  b.when(rarely(b.equal(kernel.frame.size("T"), -1)), [&] {
    b.when(b.make<tile::AnyNotFiniteOp>(b.getI1Type(), tiles),
           [&] { tile::AwaitOp::create(b, chunked.prepared, currentStep); });
  });
}

//===--- Batches ---===//

/// Adds the products of the given parts of each left operand into `sums`. Part 0 is the high
/// part, and part 1 the remainder. The operands come first, so that the products follow one
/// another and `tile-order-products` starts them together.
void ScanRole::issueParts(ArrayRef<Ready> batch, ArrayRef<size_t> parts,
                          MutableArrayRef<Value> sums) {
  IRMapping packed;
  SmallVector<Code::Values> buffers;
  for (const Ready &x : batch)
    for (size_t part : parts)
      if (part < x.left.parts.size() && !packed.contains(x.left.parts[part]))
        packed.map(x.left.parts[part], asOperand(x.left.parts[part]));
  for (const Ready &x : batch)
    buffers.push_back(rightOperand(x.multiplication));

  for (auto [ready, rights] : llvm::zip(batch, buffers)) {
    const auto &[x, tile, accumulator, left] = ready;
    Value &sum = sums[accumulator];
    for (size_t part : parts) {
      if (part >= left.parts.size())
        continue;
      // The high part meets both parts of the right operand, and the remainder only the high one.
      for (Value right : ArrayRef(rights).take_front(2 - part))
        sum =
            b.make<tile::MmaOp>(resultLayout(x).tileOf(b.getF32Type()), chunked.instruction.atom,
                                packed.lookup(left.parts[part]), right, sum, x.product.isOverRows);
    }
    // The careful path can go on from the middle of a chain, unless that is never waited for.
    if (!chunked.instruction.isAsynchronous && batches.startsChain(x))
      remember(x.result, sum);
  }
  // An operand is watched once its products have started, so that they do not wait for that.
  DenseSet<Value> watched;
  for (const Ready &x : batch)
    if (Value left = x.multiplication.product.left;
        parts.front() == 0 && !isStoredOperand(left, row) && watched.insert(left).second)
      watchOperand(left, packed.lookup(x.left.parts.front()));
  int number = batch.front().multiplication.batch;
  if (number == batches.count())
    test(std::exchange(untested, {}));
  if (!chunked.instruction.isAsynchronous)
    return;
  if (worksWhileWaiting() && number < batches.count())
    emitWhileWaiting(number);
  if (parts.back() == (problem.hasTwoParts ? 1U : 0U) && number >= (decaysFirst() ? 2 : 1))
    writeDeferred();
  if (decaysWhileWaiting() && number == (decaysFirst() ? 1 : batches.count() - 1))
    decayWhileWaiting();
  // A later wait would keep this batch's operands in registers beside the next one's.
  llvm::copy(tile::WaitOp::create(b, ValueRange(sums).getTypes(), sums).getResults(), sums.begin());
}

void ScanRole::issue(ArrayRef<Multiplication> products) {
  if (products.empty())
    return;
  auto summedAlong = [&](const Product &product) { return product.axis == key ? key : kTime; };
  DenseMap<std::pair<Value, Axis>, Value> tiles;
  DenseMap<Value, size_t> accumulators;
  SmallVector<Ready> batch;
  Code::Values sums;
  for (const Multiplication &x : products) {
    Value &tile = tiles[{x.product.left, summedAlong(x.product)}];
    if (!tile)
      tile = leftTile(x.product, summedAlong(x.product));
    batch.push_back({x, tile, x.isChained ? accumulators[x.addend] : sums.size()});
    accumulators[x.result] = batch.back().accumulator;
    if (!x.isChained)
      sums.push_back(x.addend ? emit(x.addend, resultLayout(x)) : Value());
  }
  testOperands(batch, sums);
  DenseMap<Value, Left> lefts;
  for (auto &[x, tile, accumulator, left] : batch) {
    if (!lefts.contains(tile))
      lefts[tile] = leftOperand(tile, summedAlong(x.product));
    left = lefts[tile];
    if (!x.isChained && sums[accumulator])
      sums[accumulator] = rescale(sums[accumulator], x.product, left, &RangeScales::narrow);
  }
  if (!problem.hasTwoParts) {
    issueParts(batch, {0}, sums);
  } else if (!problem.isCrowded() ||
             llvm::none_of(products, [&](auto &x) { return x.product.axis == key; })) {
    issueParts(batch, {0, 1}, sums);
  } else { // The state and both of its packed parts would not fit in the registers at once.
    issueParts(batch, {0}, sums);
    issueParts(batch, {1}, sums);
  }
  for (const auto &[x, tile, accumulator, left] : batch) {
    Value sum = rescale(sums[accumulator], x.product, left, &RangeScales::restore);
    if (schedule.keyParts > 1 && x.product.axis == key)
      sum = addKeyParts(sum);
    issued[x.result] = {left, sum};
    if (batches.startsChain(x))
      continue;
    if (!x.stackedResult) {
      remember(x.result, sum);
      continue;
    }
    for (auto [result, first] : {std::pair(x.result, 0), {x.stackedResult, problem.chunk}})
      remember(result, b.make<tile::SpliceOp>(byToken.tileOf(b.getF32Type()), ValueRange(sum),
                                              axes.name(kTime), first));
  }
}

void ScanRole::issueBatches() {
  // No product is running here. But unless ptxas has seen a wait since the loop's start, it adds
  // one wherever a state is touched while a product runs.
  if (decaysWhileWaiting() && (batches.count() == 2 || decaysFirst()))
    tile::WaitOp::create(b, TypeRange(), ValueRange());
  for (int batch = 1; batch <= batches.count(); ++batch) {
    issue(batches.productsOf(batch));
    // Emit additions as soon as their terms are known, which frees the terms' registers.
    for (auto sum : loop.getOps<arith::AddFOp>())
      if (batches.knownAfter(sum) == batch && axes.of(sum).has(kTime) &&
          batches.find(sum) == nullptr)
        emit(sum, byToken);
  }
}

} // namespace recurc::emit
