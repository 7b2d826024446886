#include "lowering/emit/PrepareRole.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {
namespace {

constexpr size_t kChunkScope = 1, kPanelScope = 2;

} // namespace

PrepareRole::PrepareRole(ChunkedKernel &chunked)
    : Role(chunked), byPanel(fragment(kTime, problem.chunk, key, kPanelKeys)),
      bySource(fragment(kTime, problem.chunk, kSource, problem.chunk)), sweeps(buffers.sweeps),
      spareVectors(buffers.spareVectors) {
  hasSlot = schedule.supply == Supply::Ring;
  StringAttr time = kernel.nameOf(kTime);
  SmallVector<tile::Digit> lanes;
  for (int stride = 1; stride < kWarpSize; stride *= 2)
    lanes.push_back(stride < problem.chunk ? tile::Digit{time, 2, stride} : tile::Digit());
  byLane = LayoutAttr::of(b.getContext(), {{time, problem.chunk / kWarpSize, kWarpSize}}, lanes);
}

void PrepareRole::runOnce(Value chunk) {
  scoped([&] {
    enterChunk(problem.work.reverse ? b.sub(b.sub(chunked.chunks, 1), chunk) : chunk);
    prepareChunk();
  });
}

void PrepareRole::run(Value warp) {
  // A token's scalars come straight from device memory, and are read one turn ahead.
  SmallVector<Value> scalars;
  for (Value value : llvm::make_first_range(sweeps.depths))
    if (value.getDefiningOp<InputOp>() && axes.of(value).has(kTime) && !axes.of(value).has(key))
      scalars.push_back(value);
  auto readScalars = [&](Value chunk) {
    enterChunk(chunk);
    return llvm::map_to_vector(scalars,
                               [&](Value value) { return TileEmitter::produce(value, byLane); });
  };
  scopedLoop(warp, chunked.chunks, schedule.prepareWarps, readScalars(warp),
             [&](Value chunk, ValueRange current) {
               Code::Values next = readScalars(b.add(chunk, schedule.prepareWarps));
               for (auto [value, tile] : llvm::zip(scalars, current))
                 remember(value, tile);
               enterChunk(chunk);
               tile::AwaitOp::create(b, chunked.loaded, chunk);
               prepareChunk();
               tile::ArriveOp::create(b, chunked.prepared, chunk, false,
                                      /*publishes=*/kernel.target.hasAsyncProxy());
               return next;
             });
}

void PrepareRole::prepareChunk() {
  int deepest = 0;
  for (int depth : llvm::make_second_range(sweeps.depths))
    deepest = std::max(deepest, depth);
  for (int depth = 0; depth <= deepest; ++depth) {
    supply(depth, false);
    sweep(depth);
  }
}

/// Stores what the scan asked for: in a sweep, what has the key axis, and otherwise the rest.
void PrepareRole::supply(int depth, bool inSweep) {
  SmallVector<std::pair<Value, Placement>> stores;
  for (const auto &[operand, places] : buffers.operands) {
    auto [value, summed] = operand;
    if (sweeps.depths.lookup(value) != depth || (summed != kSource) != inSweep)
      continue;
    Value tile = inSweep ? summand(value, byPanel, summed)
                         : keepTriangle(emit(value, bySource), chunk::Triangle::Lower);
    // ChunkProblem::paddingOf counts on these zeros. In reverse, keepTriangle has made them.
    if (!inSweep && !problem.work.reverse)
      tile = fillPadding(tile, kTime, 0);
    if (!inSweep && buffers.matrixScales.contains(value)) {
      RangeScales scales = rangeScales(tile, kSource);
      tile = scaleRows(tile, scales.narrow);
      MatrixScales vectors = buffers.matrixScales.lookup(value);
      tile::StoreOp::create(b, scales.narrow, view(vectors.narrow), b.i32(0));
      tile::StoreOp::create(b, scales.restore, view(vectors.restore), b.i32(0));
    }
    for (auto [part, place] : llvm::zip(partsOf(tile, true), places)) {
      if (inSweep)
        stores.emplace_back(part, place);
      else
        tile::StoreOp::create(b, part, view(place), b.i32(0));
    }
  }
  for (auto [value, place] : buffers.vectors) {
    if (sweeps.depths.lookup(value) != depth || axes.of(value).has(key) != inSweep)
      continue;
    if (inSweep)
      stores.emplace_back(emit(value, project(byPanel, {key})), place);
    else
      vectorOf(value);
  }
  // These may overwrite the panel's inputs.
  if (hasSlot && !stores.empty())
    tile::SyncOp::create(b);
  for (auto [tile, place] : stores)
    tile::StoreOp::create(b, tile, view(place), origins()[key]);
}

/// One pass along the key axis, for all that needs `depth` passes before it.
void PrepareRole::sweep(int depth) {
  SmallVector<chunk::PairOp> pairs;
  SmallVector<Operation *> reductions;
  for (Operation *op : sweeps.sums)
    if (sweeps.depths.lookup(op->getResult(0)) == depth + 1)
      isa<chunk::PairOp>(op) ? pairs.push_back(cast<chunk::PairOp>(op)) : reductions.push_back(op);
  // A token's own product is on the diagonal of a pair that has the same operands.
  SmallVector<std::pair<Operation *, size_t>> diagonals;
  llvm::erase_if(reductions, [&](Operation *op) {
    auto *pair = llvm::find_if(pairs, [&](chunk::PairOp x) {
      return isa<ContractOp>(op) && (!x.getFactor() || !axes.of(x.getFactor()).has(key)) &&
             llvm::all_of(op->getOperands(), [&](Value y) { return isStoredOperand(y, key); }) &&
             std::ranges::is_permutation(llvm::to_vector(op->getOperands()),
                                         llvm::to_vector(x->getOperands().take_front(2)));
    });
    if (pair != pairs.end())
      diagonals.emplace_back(op, pair - pairs.begin());
    return pair != pairs.end();
  });
  auto kindOf = [](Operation *op) {
    return isa<ReduceOp>(op) ? cast<ReduceOp>(op).getKind() : Reduction::Sum;
  };

  Code::Values totals(pairs.size(), splat(0, bySource));
  for (Operation *op : reductions)
    totals.push_back(splat(kindOf(op) == Reduction::Sum   ? 0
                           : kindOf(op) == Reduction::Max ? -INFINITY
                                                          : INFINITY,
                           project(byPanel, axes.of(op->getResult(0)))));
  totals = scopedLoop(
      b.i32(0), problem.paddedKeys(), kPanelKeys, totals, [&](Value first, ValueRange carried) {
        origins()[key] = first;
        Code::Values next = pairsOfPanel(pairs, carried.take_front(pairs.size()));
        for (auto [op, total] : llvm::zip(reductions, carried.drop_front(pairs.size()))) {
          Value part = emitReduction(op, byPanel);
          next.push_back(kindOf(op) == Reduction::Sum   ? b.addf(total, part)
                         : kindOf(op) == Reduction::Max ? b.make<arith::MaximumFOp>(total, part)
                                                        : b.make<arith::MinimumFOp>(total, part));
        }
        supply(depth, true);
        scaledPanels.clear();
        return next;
      });

  for (auto [op, pair] : diagonals) {
    Value i = indexAlong(kTime, bySource), isDiagonal = b.equal(i, indexAlong(kSource, bySource));
    storeVector(op->getResult(0),
                reduce(tile::Combiner::Sum,
                       b.select(isDiagonal, totals[pair], splat(-0.0, bySource)), kSource));
  }
  for (auto [pair, total] : llvm::zip(pairs, totals))
    remember(pair, finishPair(pair, total));
  for (auto [op, total] : llvm::zip(reductions, llvm::drop_begin(totals, pairs.size())))
    storeVector(op->getResult(0), total);
}

/// The stage's copy of a value that has at most the axis T.
Placement PrepareRole::vectorOf(Value value) {
  if (!storedVectors.contains(value))
    inScope(kChunkScope,
            [&] { return storeVector(value, emit(value, project(byLane, axes.of(value)))); });
  return storedVectors[value];
}

Value PrepareRole::storeVector(Value value, Value tile) {
  if (axes.of(value).has(kTime))
    tile = fillPadding(tile, kTime, 0);
  // The role reads the vector back. It can do that in a slot, but not in an image.
  bool isWanted = buffers.vectors.contains(value);
  Placement place = storedVectors[value] = isWanted && hasSlot
                                               ? buffers.vectors.lookup(value)
                                               : takeSpareVector(axes.of(value).has(kTime));
  tile::StoreOp::create(b, remember(value, tile), view(place), b.i32(0));
  if (isWanted && !hasSlot)
    tile::StoreOp::create(b, tile, view(buffers.vectors.lookup(value)), b.i32(0));
  tile::SyncOp::create(b);
  return tile;
}

Placement PrepareRole::takeSpareVector(bool hasTokens) {
  Placement place;
  if (spareVectors.empty())
    missBuffer();
  else
    place = spareVectors.consume_front();
  StringAttr none = b.getStringAttr("");
  place.type =
      BufferType::get(b.getContext(), b.getF32Type(), none, 1,
                      hasTokens ? kernel.nameOf(kTime) : none, hasTokens ? problem.chunk : 1, 0);
  return place;
}

/// Stores a tile along T in a vector of its own.
Placement PrepareRole::stash(Value tile) {
  Placement place = takeSpareVector(/*hasTokens=*/true);
  tile::StoreOp::create(b, tile, view(place), b.i32(0));
  tile::SyncOp::create(b);
  return place;
}

/// Reads a vector of tokens along T or T', and repeats it along the layout's other axis.
Value PrepareRole::loadAlong(Axis axis, Placement vector, LayoutAttr layout) {
  BufferType type = vector.type;
  bool isScalar = type.getColumns() == 1;
  if (!isScalar)
    vector.type = BufferType::get(b.getContext(), type.getElementType(), type.getRowAxis(), 1,
                                  kernel.nameOf(axis), type.getColumns(), 0);
  return broadcast(load(vector, {}, project(layout, isScalar ? AxisSet() : AxisSet{axis})), layout);
}

Value PrepareRole::produceMatrix(Operation *op, LayoutAttr layout) {
  if (auto source = dyn_cast<chunk::SourceOp>(op)) {
    Value input = source.getInput();
    return axes.of(input).has(kTime) ? loadAlong(kSource, vectorOf(input), layout)
                                     : emit(input, layout);
  }
  Placement scratch = find(buffers.scratch, op);
  if (auto product = dyn_cast<chunk::ComposeOp>(op)) {
    auto operand = [&](Value x) {
      return fillPadding(keepTriangle(emit(x, bySource), chunk::Triangle::Lower), kTime, 0);
    };
    Value left = operand(product.getLhs()), right = operand(product.getRhs()),
          buffer = view(scratch);
    tile::StoreOp::create(b, right, buffer, b.i32(0));
    tile::SyncOp::create(b);
    return b.make<tile::MmaOp>(left.getType(), tile::Atom::SplitTf32, left, buffer, Value(), true);
  }
  Value matrix = emit(cast<chunk::InverseOp>(op).getMatrix(), bySource), buffer = view(scratch);
  if (problem.work.reverse)
    matrix = keepTriangle(matrix, chunk::Triangle::Strict);
  tile::StoreOp::create(b, matrix, buffer, b.i32(0));
  tile::SyncOp::create(b);
  tile::InvertOp::create(b, buffer, problem.work.reverse);
  tile::SyncOp::create(b);
  return load(scratch, {}, bySource);
}

Value PrepareRole::multiplyTokens(chunk::MatmulOp op) {
  Value matrix = keepTriangle(emit(op.getMatrix(), bySource), chunk::Triangle::Lower);
  if (!axes.of(op).has(key)) {
    Value tokens = loadAlong(kSource, stash(summand(op.getTokens(), byLane, kTime)), bySource);
    return load(stash(reduce(tile::Combiner::Sum, b.mulf(matrix, tokens), kSource)), {}, byLane);
  }
  // The right operand is summed over its rows, so it is transposed on its way through the stage.
  Value tokens = summand(op.getTokens(), byPanel, kTime);
  Value buffer = view(find(buffers.scratch, op.getOperation()));
  tile::StoreOp::create(b, tokens, buffer, b.i32(0));
  tile::SyncOp::create(b);
  RangeScales scales = problem.operand.isF16() ? rangeScales(matrix, kSource) : RangeScales();
  Value product = multiply(asOperand(scaleRows(matrix, scales.narrow)), buffer, {}, byPanel);
  tile::SyncOp::create(b);
  return scaleRows(product, scales.restore);
}

Value PrepareRole::produce(Value value, LayoutAttr layout) {
  Operation *op = value.getDefiningOp();
  AxisSet has = axes.of(value);
  if (problem.isInvariant(value, axes) || !value.getType().isF32())
    return TileEmitter::produce(value, layout);
  bool isVector = !has.has(key) && !has.has(kSource);
  if (isVector && (layout != project(byLane, has) || storedVectors.contains(value)))
    return load(vectorOf(value), {}, layout);
  if (isa<InputOp>(op) && has.has(key))
    return inputTile(value, origins()[key], layout);
  if (isa<chunk::SourceOp, chunk::InverseOp, chunk::ComposeOp>(op))
    return produceMatrix(op, layout);
  if (auto matmul = dyn_cast<chunk::MatmulOp>(op))
    return multiplyTokens(matmul);
  if (auto level = dyn_cast<chunk::LevelOp>(op))
    return produceLevel(level);
  if (Value scaled = isa<arith::MulFOp>(op) && has.has(key) ? continueScaling(op) : Value())
    return broadcast(scaled, layout);
  if (auto decay = dyn_cast<chunk::DecayOp>(op))
    return produceDecay(decay, has.has(key) ? byPanel : byLane);
  return TileEmitter::produce(value, layout);
}

LayoutAttr PrepareRole::layoutFor(AxisSet has) {
  if (!has.has(key))
    return project(byLane, has);
  // Outside a sweep, a sum over keys is the same for every chunk, and takes them all at once.
  return project(
      origins()[key] ? byPanel : fragment(kTime, problem.chunk, key, problem.paddedKeys()), has);
}

size_t PrepareRole::scopeFor(Value value) {
  return axes.of(value).has(key) ? kPanelScope : problem.isInvariant(value, axes) ? 0 : kChunkScope;
}

void emitPreparation(ChunkedKernel &chunked, Value chunk) { PrepareRole(chunked).runOnce(chunk); }

void emitPrepareRole(ChunkedKernel &chunked, Value warp) { PrepareRole(chunked).run(warp); }

} // namespace recurc::emit
