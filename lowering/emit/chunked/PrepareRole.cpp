#include "lowering/emit/chunked/PrepareRole.h"

#include "lowering/support/Triangles.h"

#include "lowering/support/Rotations.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {
namespace {

/// The levels of TileEmitter::scopes: outside every loop, in a chunk, and in a sweep's panel.
constexpr size_t kKernelScope = 0, kChunkScope = 1, kPanelScope = 2;

/// For a `rec.reduce` or a `rec.contract`.
Reduction kindOf(Operation *op) {
  return isa<ReduceOp>(op) ? cast<ReduceOp>(op).getKind() : Reduction::Sum;
}

double identityOf(Reduction kind) {
  if (kind == Reduction::Sum)
    return 0;
  return kind == Reduction::Max ? -INFINITY : INFINITY;
}

Value combine(Code &b, Reduction kind, Value x, Value y) {
  if (kind == Reduction::Sum)
    return b.addf(x, y);
  if (kind == Reduction::Max)
    return b.make<arith::MaximumFOp>(x, y);
  return b.make<arith::MinimumFOp>(x, y);
}

} // namespace

PrepareRole::PrepareRole(ChunkedKernel &chunked)
    : Role(chunked), byPanel(fragment(kTime, problem.chunk, key, kPanelKeys)),
      bySource(fragment(kTime, problem.chunk, kSource, problem.chunk)), sweeps(buffers.sweeps) {
  hasSlot = schedule.supply == Supply::Ring;
  byLane = tokensInLanes();
}

void PrepareRole::runOnce(Value chunk, Value warp) {
  ownWarp = warp;
  scoped([&] {
    // enterChunk takes a step of the scan's loop, which in reverse counts from the last chunk.
    enterChunk(problem.work.reverse ? b.sub(b.sub(chunked.chunks, 1), chunk) : chunk);
    prepareChunk();
  });
}

void PrepareRole::run(Value warp) {
  ownWarp = warp;
  enterHead(b.rem(warp, schedule.heads));
  storeInvariants();
  Value first = b.add(b.mul(b.div(warp, schedule.heads), schedule.blocksInCluster()), chunked.rank);
  int stride = schedule.prepareWarps / schedule.heads * schedule.blocksInCluster();
  // Per-token scalars are not in the slot. The warp reads them from device memory one iteration
  // ahead, so that the latency is hidden behind the chunk that it is preparing.
  SmallVector<Value> scalars;
  for (Value value : llvm::make_first_range(sweeps.depths))
    if (value.getDefiningOp<InputOp>() && axes.of(value).has(kTime) && !axes.of(value).has(key))
      scalars.push_back(value);
  auto readScalars = [&](Value chunk) {
    enterChunk(chunk);
    return llvm::map_to_vector(scalars,
                               [&](Value value) { return TileEmitter::produce(value, byLane); });
  };
  // The warp that would have chunk −1 receives chunk 0, so each mbarrier always serves one warp.
  if (schedule.isClustered)
    b.when(b.equal(first, stride - 1), [&] { receiveChunk(b.i32(0)); });
  scopedLoop(first, chunked.chunks, stride, readScalars(first),
             [&](Value chunk, ValueRange current) {
               Code::Values next = readScalars(b.add(chunk, stride));
               for (auto [value, tile] : llvm::zip(scalars, current))
                 remember(value, tile);
               enterChunk(chunk);
               tile::AwaitOp::create(b, chunked.loaded, chunk);
               prepareChunk();
               if (schedule.isClustered)
                 sendChunk(chunk);
               arrive(chunked.prepared, chunk);
               if (schedule.isClustered)
                 receiveChunk(b.add(chunk, 1));
               return next;
             });
}

void PrepareRole::sendChunk(Value chunk) {
  auto views = llvm::map_to_vector(buffers.prepared(), [&](ChunkBuffer x) { return view(x); });
  tile::ShareOp::create(b, views, chunked.prepared, chunk);
}

/// A chunk that the other block of the cluster prepares is ready once this block has loaded what
/// its scan needs, and the other's copies have arrived. The warp that prepared the previous chunk
/// waits for that load, and then arrives at `prepared` with the count of bytes that are to come.
void PrepareRole::receiveChunk(Value chunk) {
  int bytes = 0;
  for (ChunkBuffer buffer : buffers.prepared())
    bytes += tile::ShareOp::bytesOf(buffer.type);
  b.when(b.less(chunk, chunked.chunks), [&] {
    tile::AwaitOp::create(b, chunked.loaded, chunk);
    tile::ArriveOp::create(b, chunked.prepared, chunk).setExpects(bytes);
  });
}

void PrepareRole::storeInvariants() {
  for (auto [value, buffer] : buffers.invariants) {
    scopedLoop(b.i32(0), problem.paddedKeys(), kPanelKeys, {}, [&](Value first, ValueRange) {
      origins()[key] = first;
      tile::StoreOp::create(b, emit(value, project(byPanel, {key})), view(buffer), first);
      return Code::Values();
    });
  }
  hasStoredInvariants = true;
}

void PrepareRole::prepareChunk() {
  int deepest = 0;
  for (int depth : llvm::make_second_range(sweeps.depths))
    deepest = std::max(deepest, depth);
  for (int depth = 0; depth <= deepest; ++depth) {
    storeForScan(depth, /*inSweep=*/false);
    sweep(depth);
  }
  if (buffers.alarm.type)
    storeAlarm();
}

Value PrepareRole::matrixForScan(Value matrix) {
  Value tile =
      keepTriangle(emit(matrix, bySource),
                   blockOfZeros(matrix) > 0 ? chunk::Triangle::Strict : chunk::Triangle::Lower);
  // ChunkProblem::paddingOf counts on these zeros. If mirrored, keepTriangle has made them.
  return problem.work.mirrored ? tile : fillPadding(tile, kTime, 0);
}

/// Stores the operands and vectors that the scan reads, and that are known after `depth` sweeps.
/// Inside a sweep, those are the current panel of the ones with the key axis. Outside, they are the
/// matrices between tokens, the vectors along T and the scalars.
void PrepareRole::storeForScan(int depth, bool inSweep) {
  SmallVector<std::pair<Value, ChunkBuffer>> stores;
  for (const auto &[operand, parts] : buffers.operands) {
    auto [value, summed] = operand;
    if (sweeps.depths.lookup(value) != depth || (summed != kSource) != inSweep)
      continue;
    Value tile = inSweep ? summand(value, byPanel, summed) : matrixForScan(value);
    if (!inSweep && buffers.matrixScales.contains(value)) {
      RangeScales scales = rangeScales(tile, kSource);
      tile = scaleRows(tile, scales.narrow);
      MatrixScales vectors = buffers.matrixScales.lookup(value);
      tile::StoreOp::create(b, scales.narrow, view(vectors.narrow), b.i32(0));
      tile::StoreOp::create(b, scales.restore, view(vectors.restore), b.i32(0));
    }
    Code::Values tiles =
        parts.size() == 2 ? splitInTwo(tile, /*isRounded=*/true) : Code::Values{tile};
    for (auto [part, buffer] : llvm::zip(tiles, parts)) {
      if (inSweep)
        stores.emplace_back(part, buffer);
      else
        tile::StoreOp::create(b, part, view(buffer), b.i32(0));
    }
    if (inSweep)
      roundedInPanel.emplace_back(value, tile);
    else
      watchOperand(value, tile);
  }
  for (auto [value, buffer] : buffers.vectors) {
    if (sweeps.depths.lookup(value) != depth || axes.of(value).has(key) != inSweep)
      continue;
    if (inSweep)
      stores.emplace_back(emit(value, project(byPanel, {key})), buffer);
    else
      vectorOf(value);
  }
  // An operand may share its buffer with an input, so the stores follow all reads of this panel.
  for (auto [tile, buffer] : stores)
    tile::StoreOp::create(b, tile, view(buffer), origins()[key]);
}

/// The operands of pairs need no watch of their own. The scan takes the same readers and writers,
/// and an overflow shows in the pair.
void PrepareRole::watchPanel() {
  auto watchAll = [&] {
    for (auto [value, tile] : roundedInPanel)
      watchOperand(value, tile);
  };
  if (!isSampled())
    watchAll();
  else if (!roundedInPanel.empty())
    b.when(b.equal(origins()[key], 0), watchAll);
  roundedInPanel.clear();
}

/// The keys of the panels in which some rotation has angles.
int PrepareRole::turnedKeys() {
  int angles = 0;
  for (Value value : llvm::make_first_range(sweeps.depths))
    if (auto rotation = value.getDefiningOp<RotateOp>())
      angles = std::max(angles, kernel.sizeOf(axes.axis(rotation.getAngleAxis())));
  return static_cast<int>(llvm::alignTo(2 * angles, kPanelKeys));
}

/// One pass along the key axis. It computes the sums whose operands are known after `depth` sweeps.
void PrepareRole::sweep(int depth) {
  SmallVector<chunk::PairOp> pairs;
  SmallVector<Operation *> reductions;
  for (Operation *op : sweeps.sums) {
    if (sweeps.depths.lookup(op->getResult(0)) != depth + 1)
      continue;
    if (auto pair = dyn_cast<chunk::PairOp>(op))
      pairs.push_back(pair);
    else
      reductions.push_back(op);
  }
  // Σ_k x[i, k] y[i, k] is the diagonal of pair(x, y), which the tensor cores compute anyway. That
  // is exact enough only if x and y are inputs, which are not rounded on their way there.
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

  bool isByLevel = sumsLevelsApart(pairs);
  size_t matrices = pairs.size() * (isByLevel ? 1 + llvm::Log2_32(problem.chunk) : 1);
  Code::Values totals(matrices, splat(0, bySource));
  for (Operation *op : reductions)
    totals.push_back(splat(identityOf(kindOf(op)), project(byPanel, axes.of(op->getResult(0)))));
  auto takePanel = [&](Value first, ValueRange carried) {
    origins()[key] = first;
    ValueRange sums = carried.take_front(matrices);
    Code::Values next = isByLevel ? levelsOfPanel(pairs, sums) : pairsOfPanel(pairs, sums);
    for (auto [op, total] : llvm::zip(reductions, carried.drop_front(matrices))) {
      Value part = emitReduction(op, byPanel);
      next.push_back(combine(b, kindOf(op), total, part));
    }
    storeForScan(depth, /*inSweep=*/true);
    watchPanel();
    scaledPanels.clear();
    storedPanels.clear();
    return next;
  };
  // The keys that no rotation turns get a loop of their own, without sines and cosines.
  int turned = turnedKeys();
  if (turned > 0)
    totals = scopedLoop(b.i32(0), turned, kPanelKeys, totals, takePanel);
  llvm::SaveAndRestore past(isPastAngles, true);
  if (turned < problem.paddedKeys())
    totals = scopedLoop(b.i32(turned), problem.paddedKeys(), kPanelKeys, totals, takePanel);

  Code::Values sums(ArrayRef(totals).take_front(matrices));
  if (isByLevel)
    sums = mergeLevels(pairs, sums);
  for (auto [op, pair] : diagonals) {
    Value i = indexAlong(kTime, bySource), isDiagonal = b.equal(i, indexAlong(kSource, bySource));
    storeVector(op->getResult(0),
                reduce(tile::Combiner::Sum, b.select(isDiagonal, sums[pair], splat(-0.0, bySource)),
                       kSource));
  }
  for (auto [pair, total] : llvm::zip(pairs, sums))
    remember(pair, finishPair(pair, total));
  for (auto [op, total] : llvm::zip(reductions, llvm::drop_begin(totals, matrices)))
    storeVector(op->getResult(0), total);
}

/// Where a value with at most the axis T lies in shared memory. It is stored on first use.
ChunkBuffer PrepareRole::vectorOf(Value value) {
  if (!storedVectors.contains(value))
    inScope(kChunkScope,
            [&] { return storeVector(value, emit(value, project(byLane, axes.of(value)))); });
  return storedVectors[value];
}

Value PrepareRole::storeVector(Value value, Value tile) {
  if (axes.of(value).has(kTime))
    tile = fillPadding(tile, kTime, 0);
  // This role reads the vector back. If the scan's copy is in a slot, that one serves both. An
  // image is in device memory, so there the role keeps a copy of its own.
  bool isWanted = buffers.vectors.contains(value);
  ChunkBuffer buffer = isWanted && hasSlot ? buffers.vectors.lookup(value)
                                           : addVector(/*hasTokens=*/axes.of(value).has(kTime));
  storedVectors[value] = buffer;
  tile::StoreOp::create(b, remember(value, tile), view(buffer), b.i32(0));
  if (isWanted && !hasSlot)
    tile::StoreOp::create(b, tile, view(buffers.vectors.lookup(value)), b.i32(0));
  return tile;
}

ChunkBuffer PrepareRole::addVector(bool hasTokens) {
  StringAttr none = b.getStringAttr("");
  auto type =
      BufferType::get(b.getContext(), b.getF32Type(), none, 1,
                      hasTokens ? kernel.nameOf(kTime) : none, hasTokens ? problem.chunk : 1, 0);
  return {type, buffers.spareArea, chunked.bufferCount++};
}

/// Stores a tile along T in a vector of its own.
ChunkBuffer PrepareRole::stash(Value tile) {
  ChunkBuffer buffer = addVector(/*hasTokens=*/true);
  tile::StoreOp::create(b, tile, view(buffer), b.i32(0));
  return buffer;
}

/// Reads a vector of tokens along T or T', and repeats it along the layout's other axis.
Value PrepareRole::loadAlong(Axis axis, ChunkBuffer vector, LayoutAttr layout) {
  BufferType type = vector.type;
  bool isScalar = type.getColumns() == 1;
  if (!isScalar)
    vector.type = BufferType::get(b.getContext(), type.getElementType(), type.getRowAxis(), 1,
                                  kernel.nameOf(axis), type.getColumns(), 0);
  return broadcast(load(vector, {}, project(layout, isScalar ? AxisSet() : AxisSet{axis})), layout);
}

/// The product of two matrices between tokens goes into an inverse, so it needs more bits than an
/// operand has. Each side is taken in two parts, of bf16 where 16 bits in all are enough, and
/// otherwise of tf32. The first take half the instructions.
Value PrepareRole::compose(chunk::ComposeOp op) {
  auto operand = [&](Value x) {
    return fillPadding(keepTriangle(emit(x, bySource), chunk::Triangle::Lower), kTime, 0);
  };
  auto stored = [&](Value tile, ChunkBuffer scratch) {
    Value buffer = view(scratch);
    tile::StoreOp::create(b, tile, buffer, b.i32(0));
    return buffer;
  };
  Value left = operand(op.getLhs());
  ChunkBuffer scratch = find(buffers.scratch, op.getOperation());
  return guarded(op.getLhs(), operand(op.getRhs()), [&](Value right) -> Value {
    if (!buffers.lowScratch.contains(op))
      return b.make<tile::MmaOp>(left.getType(), tile::Atom::SplitTf32, left,
                                 stored(right, scratch), Value(), /*over_rows=*/true);
    Value high = stored(right, scratch);
    Value low = stored(b.subf(right, rounded(right)), buffers.lowScratch.lookup(op));
    Value sum = multiply(asOperand(b.subf(left, rounded(left))), high, {}, bySource);
    sum = multiply(asOperand(left), low, sum, bySource);
    return multiply(asOperand(left), high, sum, bySource);
  });
}

/// A `chunk.source`, `chunk.compose` or `chunk.inverse`.
Value PrepareRole::produceMatrix(Operation *op, LayoutAttr layout) {
  if (auto source = dyn_cast<chunk::SourceOp>(op)) {
    Value input = source.getInput();
    return axes.of(input).has(kTime) ? loadAlong(kSource, vectorOf(input), layout)
                                     : emit(input, layout);
  }
  if (auto product = dyn_cast<chunk::ComposeOp>(op))
    return compose(product);
  ChunkBuffer scratch = find(buffers.scratch, op);
  Value matrix = emit(cast<chunk::InverseOp>(op).getMatrix(), bySource), buffer = view(scratch);
  if (problem.work.mirrored) {
    matrix = keepTriangle(matrix, chunk::Triangle::Strict);
  } else if (problem.work.reverse) {
    // This scan multiplies by Wᵀ. Substitution takes a NaN on to all the rows that it solves later,
    // so it has to run in the scan's direction, on Lᵀ.
    BufferType type = scratch.type;
    auto transposed =
        BufferType::get(b.getContext(), type.getElementType(), type.getColumnAxis(), type.getRows(),
                        type.getRowAxis(), type.getColumns(), type.getPitch());
    buffer = b.make<tile::AliasOp>(transposed, buffer);
    matrix = fillPadding(matrix, kTime, 0);
  }
  tile::StoreOp::create(b, matrix, buffer, b.i32(0));
  tile::InvertOp::create(b, buffer, /*upper=*/problem.work.reverse);
  return b.make<tile::LoadOp>(matrix.getType(), buffer, b.i32(0));
}

/// A `chunk.matmul` whose tokens lack the row axis.
Value PrepareRole::multiplyTokens(chunk::MatmulOp op) {
  Value matrix = keepTriangle(emit(op.getMatrix(), bySource), chunk::Triangle::Lower);
  if (!axes.of(op).has(key)) {
    Value tokens = loadAlong(kSource, stash(summand(op.getTokens(), byLane, kTime)), bySource);
    Value terms = keepTriangle(b.mulf(matrix, tokens), chunk::Triangle::Lower);
    return load(stash(reduce(tile::Combiner::Sum, terms, kSource)), {}, byLane);
  }
  // The product sums over the rows of its right operand. A fragment in registers cannot be used
  // that way, so it goes through shared memory and is loaded transposed.
  return guarded(op.getMatrix(), summand(op.getTokens(), byPanel, kTime), [&](Value tokens) {
    Value buffer = view(find(buffers.scratch, op.getOperation()));
    tile::StoreOp::create(b, tokens, buffer, b.i32(0));
    RangeScales scales = problem.scalesOperands ? rangeScales(matrix, kSource) : RangeScales();
    Value product = multiply(asOperand(scaleRows(matrix, scales.narrow)), buffer, {}, byPanel);
    roundedInPanel.append({{op.getTokens(), tokens}, {op.getMatrix(), matrix}});
    return scaleRows(product, scales.restore);
  });
}

Value PrepareRole::produce(Value value, LayoutAttr layout) {
  Operation *op = value.getDefiningOp();
  AxisSet has = axes.of(value);
  if (hasStoredInvariants && buffers.invariants.contains(value) && origins()[key])
    return load(buffers.invariants.lookup(value), origins()[key], layout);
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
  if (auto decay = dyn_cast<chunk::BetweenOp>(op)) {
    // Its entries above the diagonal may be infinite. Whatever takes a matrix selects those away.
    Value tile = decayBetweenTokens(decay.getFactor(), decay.getEarly());
    return decay.getEarly() ? keepTriangle(tile, chunk::Triangle::Strict) : tile;
  }
  if (auto rotation = dyn_cast<RotateOp>(op)) {
    if (isPastAngles)
      return emit(rotation.getInput(), layout);
    Value angles = storedAngleOf(rotation);
    return rotateFragment(rotation, layout, [&](LayoutAttr pairs) {
      return hasSlot ? loadAngles(view(find(buffers.inputs, angles)), pairs)
                     : TileEmitter::produce(angles, pairs);
    });
  }
  if (auto level = dyn_cast<chunk::LevelOp>(op))
    return produceLevel(level);
  if (isa<arith::MulFOp>(op) && has.has(key)) {
    if (Value scaled = continueScaling(op))
      return broadcast(scaled, layout);
  }
  if (auto sum = dyn_cast<chunk::AccumulateOp>(op))
    return produceAccumulation(sum, layout);
  if (auto decay = dyn_cast<chunk::DecayOp>(op))
    return produceDecay(decay, has.has(key) ? byPanel : byLane);
  return TileEmitter::produce(value, layout);
}

LayoutAttr PrepareRole::layoutFor(AxisSet has) {
  if (!has.has(key))
    return project(byLane, has);
  // The key axis has an origin only inside a sweep. The only sums over keys outside one are those
  // that are the same for every chunk, and they take all the keys in one tile.
  return project(
      origins()[key] ? byPanel : fragment(kTime, problem.chunk, key, problem.paddedKeys()), has);
}

size_t PrepareRole::scopeFor(Value value) {
  if (axes.of(value).has(key))
    return kPanelScope;
  return problem.isInvariant(value, axes) ? kKernelScope : kChunkScope;
}

void emitPreparation(ChunkedKernel &chunked, Value chunk, Value warp) {
  PrepareRole(chunked).runOnce(chunk, warp);
}

void emitPrepareRole(ChunkedKernel &chunked, Value warp) { PrepareRole(chunked).run(warp); }

} // namespace recurc::emit
