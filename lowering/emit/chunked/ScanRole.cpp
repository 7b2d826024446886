#include "lowering/emit/chunked/ScanRole.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {
namespace {

/// The levels of TileEmitter::scopes: outside the loop, and in a chunk.
constexpr size_t kKernelScope = 0, kChunkScope = 1;

} // namespace

ScanRole::ScanRole(ChunkedKernel &chunked, Value warp)
    : Role(chunked), loop(problem.loop),
      byKey(fragment(row, kRowsPerWarp, key, problem.keysOfWarp())),
      byToken(fragment(row, kRowsPerWarp, kTime, problem.chunk)) {
  ownWarp = warp;
  if (schedule.heads > 1) {
    enterHead(b.div(warp, schedule.scanWarpsOfHead()));
    warp = b.rem(warp, schedule.scanWarpsOfHead());
  }
  if (schedule.keyParts > 1) {
    int warpsOfPart = schedule.rows / kRowsPerWarp;
    origins()[key] = b.mul(b.div(warp, warpsOfPart), problem.keysOfWarp());
    warp = b.rem(warp, warpsOfPart);
  }
  firstRow = b.mul(warp, kRowsPerWarp);
  origins()[row] = b.add(origins()[row], firstRow);
}

void ScanRole::run() {
  // The loop carries the states, then the sums over tokens, then the deferred outputs.
  auto states = llvm::map_to_vector(loop.getInits(), [&](Value init) { return emit(init, byKey); });
  for (auto output : kernel.frame.func.getOps<OutputOp>()) {
    if (AxisSet has = axes.of(output.getDims());
        !has.has(kTime) && axes.of(output.getValue()).has(kTime)) {
      summed.push_back(output);
      states.push_back(splat(0, summingLayout(byToken)));
    }
  }
  for (auto [value, result] : llvm::zip(loop.getYieldedOutputs(), loop.getOutputs())) {
    auto output = cast<OutputOp>(*result.user_begin());
    if (!llvm::is_contained(summed, output) && !isInEpilogue(value) &&
        !buffers.stored.contains(output) && canDefer(value)) {
      deferred.push_back(output);
      states.push_back(splat(0, byToken));
    }
  }
  Code::Values finals =
      loopOverTokens(chunked.chunks, problem.chunk, states,
                     [&](Value chunk, ValueRange current) { return step(chunk, current); });
  if (schedule.supply == Supply::Copied)
    emitChunkCopies(chunked, finals[0].getDefiningOp<scf::ForOp>());
  // The last chunk's deferred outputs have no next chunk to be written in.
  if (!deferred.empty()) {
    scoped([&] {
      enterChunk(chunked.chunks);
      unwritten.assign(finals.end() - deferred.size(), finals.end());
      writeDeferred();
    });
    finals.pop_back_n(deferred.size());
  }
  for (auto [result, tile] : llvm::zip(loop.getFinalStates(), finals))
    remember(result, tile);
  // Inside the loop, a sequence of one chunk shows only its initial state, which may be zero. That
  // would count as too small, so the final state is watched too.
  watchStates(finals);
  markHead(ArrayRef(finals).take_front(loop.getInits().size()));
  for (auto [output, tile] : llvm::zip(summed, ArrayRef(finals).take_back(summed.size())))
    writeOnce(output, reduce(tile::Combiner::Sum, tile, kTime));
  for (auto output : kernel.frame.func.getOps<OutputOp>())
    if (!axes.of(output.getValue()).has(kTime) && !BoundTensor(output).isPerSpan())
      writeOnce(output, emit(output.getValue(), project(byKey, axes.of(output.getDims()))));
}

/// Whether an output can be written while the next chunk's products run. One that is itself an
/// accumulator cannot: ptxas would wait for the running products before reading it.
bool ScanRole::canDefer(Value value) {
  return worksWhileWaiting() && batches.find(value) == nullptr;
}

Code::Values ScanRole::step(Value chunk, ValueRange current) {
  enterChunk(chunk);
  for (auto [state, tile] : llvm::zip(loop.getStates(), current))
    remember(state, tile);
  unwritten = current.take_back(deferred.size());
  if (!problem.work.mirrored)
    saveSpanStates(current);
  if (schedule.supply == Supply::Ring)
    tile::AwaitOp::create(b, chunked.prepared, chunk);
  loadAlarm();
  issueBatches();
  SmallVector<OutputOp> written;
  for (auto [value, result] : llvm::zip(loop.getYieldedOutputs(), loop.getOutputs()))
    if (auto output = cast<OutputOp>(*result.user_begin());
        !llvm::is_contained(summed, output) && !isInEpilogue(value))
      written.push_back(output);
  Code::Values results = withCare([&] { return resultsOfChunk(written, current); });
  Code::Values next(ArrayRef(results).take_front(loop.getInits().size() + summed.size()));
  auto outputs = llvm::zip(written, ArrayRef(results).drop_front(next.size()));
  for (auto [output, tile] : outputs)
    if (buffers.stored.contains(output))
      tile::StoreOp::create(b, tile, view(buffers.stored.lookup(output)), firstRow);
  for (auto [value, tile] : llvm::zip(problem.epilogue.passed,
                                      ArrayRef(results).take_back(problem.epilogue.passed.size())))
    tile::StoreOp::create(b, tile, view(find(buffers.passed, value)), firstRow);
  if (schedule.supply == Supply::Ring)
    arrive(chunked.scanned, chunk);
  if (problem.hasEpilogue())
    runLaggingEpilogue(chunk);
  for (auto [output, tile] : outputs) {
    if (buffers.stored.contains(output))
      watchStored(output, tile);
    else if (llvm::is_contained(deferred, output))
      next.push_back(tile);
    else if (tile::layoutOf(tile) == byToken)
      writeTokens(output, tile);
    else
      writeOnce(output, tile);
  }
  if (problem.work.mirrored)
    saveSpanStates(next);
  return next;
}

void ScanRole::watchStates(ValueRange tiles) {
  for (auto [state, tile] : llvm::zip(loop.getStates(), tiles))
    watchOperand(state, tile);
}

/// The store warp sends this output by TMA, and so never holds it in registers.
void ScanRole::watchStored(OutputOp output, Value tile) {
  if (!isWatched())
    return;
  for (Axis axis : {kTime, row})
    if (!vanishesOnPadding(yieldedFor(output), axis))
      tile = fillPadding(tile, axis, 0);
  watchOutput(output, tile);
}

/// The next states, the sums over tokens so far, these outputs, and what the epilogue needs.
Code::Values ScanRole::resultsOfChunk(ArrayRef<OutputOp> outputs, ValueRange current) {
  Code::Values tiles;
  for (Value value : loop.getNextStates())
    tiles.push_back(emit(value, byKey));
  for (OutputOp output : summed)
    tiles.push_back(
        addOwnTokens(current[tiles.size()], summand(yieldedFor(output), byToken, kTime)));
  for (OutputOp output : outputs)
    tiles.push_back(outputTile(yieldedFor(output), axes.of(output.getDims())));
  for (Value value : problem.epilogue.passed)
    tiles.push_back(emit(value, byToken));
  return tiles;
}

/// An epilogue needs every scan warp's rows. It runs one chunk behind the scan, so that warps
/// seldom wait for one another. This loop takes the previous chunk, if there is one, and after
/// the last chunk that one too.
void ScanRole::runLaggingEpilogue(Value chunk) {
  Value next = b.add(chunk, 1);
  b.loop(b.max(b.sub(chunk, 1), b.i32(0)), b.select(b.equal(next, chunked.chunks), next, chunk), 1,
         [&](Value step) { emitEpilogue(chunked, step); });
}

/// A sum along the rows covers only this warp's, and goes to an output with an entry for each
/// warp.
Value ScanRole::outputTile(Value value, AxisSet has) {
  if (auto op = value.getDefiningOp<TwistOp>())
    return twist(op);
  auto sum = value.getDefiningOp<ContractOp>();
  if (!sum || sum.getAxis() != axes.name(row))
    return emit(value, project(byToken, has));
  return scatteredSum(termsOf(sum, byToken), row);
}

/// x[2r] y[2r + 1] − x[2r + 1] y[2r], along the rows. Rows 2r and 2r + 1 are in different lanes.
/// Each computes one term, and after an exchange both hold the sum. The layout is then renamed
/// from rows to angles r, with the lane bit that told the two apart marked as holding copies.
Value ScanRole::twist(TwistOp op) {
  auto swapped = [&](Value tile) { return b.make<tile::ExchangeOp>(tile, op.getAlong(), 1); };
  Value left = swapped(emit(op.getLhs(), byToken));
  Value terms = negateEvenEntries(b.mulf(left, emit(op.getRhs(), byToken)), row);
  auto halved = [&](ArrayRef<tile::Digit> digits) {
    return llvm::map_to_vector(digits, [&](tile::Digit x) {
      if (x.axis != op.getAlongAttr())
        return x;
      if (x.stride == 1)
        return tile::Digit();
      return tile::Digit{op.getAngleAxisAttr(), x.count, x.stride / 2};
    });
  };
  origins()[axes.axis(op.getAngleAxis())] = b.div(origins()[row], 2);
  auto layout =
      LayoutAttr::of(b.getContext(), halved(byToken.getRegisters()), halved(byToken.getThreads()));
  return b.make<tile::RenameOp>(layout.tileOf(b.getF32Type()), b.addf(terms, swapped(terms)));
}

/// Whether this chunk is the one of its span at which states are saved. That is the first, or in
/// a loop that enters spans from their ends, the last.
Value ScanRole::isAtSpanEdge() {
  int span = problem.work.span;
  if (!problem.work.reverse || problem.work.mirrored)
    return b.equal(b.rem(origins()[kTime], span), 0);
  Value end = b.add(origins()[kTime], problem.chunk);
  return b.bitOr(b.equal(b.rem(end, span), 0), b.atLeast(end, kernel.sequence.length));
}

/// Writes the outputs that have an entry for each span, if this chunk is at the edge of one.
void ScanRole::saveSpanStates(ValueRange states) {
  int span = problem.work.span;
  for (auto output : kernel.frame.func.getOps<OutputOp>()) {
    if (!BoundTensor(output).isPerSpan())
      continue;
    b.when(isAtSpanEdge(), [&] {
      llvm::SaveAndRestore entry(kernel.sequence.span,
                                 b.add(kernel.sequence.span, b.div(origins()[kTime], span)));
      llvm::SaveAndRestore saving(isSavingSpanStates, true);
      scoped([&] {
        for (auto [result, tile] : llvm::zip(loop.getFinalStates(), states))
          remember(result, tile);
        Value tile = emit(output.getValue(), project(byKey, axes.of(output.getDims())));
        if (buffers.sent.contains(output))
          sendState(output, tile);
        else
          writeOnce(output, tile);
        if (BoundTensor(output).binding.getDtype().isF16())
          watchStates(states);
      });
    });
  }
}

/// Each warp stores its rows of the state, and sends them by TMA.
void ScanRole::sendState(OutputOp output, Value tile) {
  ChunkBuffer buffer = buffers.sent.lookup(output);
  auto ofAllWarps = LayoutAttr::fragment(kernel.nameOf(row), schedule.rows, kernel.nameOf(key),
                                         problem.paddedKeys(), schedule.scanWarpsOfHead());
  tile = b.make<tile::RenameOp>(ofAllWarps.tileOf(b.getF32Type()), tile);
  Value memory = view(buffer);
  tile::StoreOp::create(b, tile, memory, b.i32(0));
  Origins corner = chunked.origins;
  corner[kHead] = origins()[kHead];
  auto [map, coordinates] = kernel.box(BoundTensor(output), buffer.type, corner, kRowsPerWarp);
  tile::SendMappedOp::create(b, memory, map, coordinates, kRowsPerWarp);
}

/// Writes the previous chunk's outputs, unless that has been done. In the first step their tokens
/// lie outside the sequence, so the window's bounds drop the stores.
void ScanRole::writeDeferred() {
  llvm::SaveAndRestore previous(
      origins()[kTime],
      b.add(origins()[kTime], problem.work.reverse ? problem.chunk : -problem.chunk));
  for (auto [output, tile] : llvm::zip(deferred, std::exchange(unwritten, {})))
    writeTokens(output, tile);
}

/// Writes a [row, T] tile to an output. In a fragment, one token's rows are spread over lanes,
/// which would make narrow stores. So the tile is transposed through shared memory that only this
/// warp uses.
void ScanRole::writeTokens(OutputOp output, Value tile) {
  ChunkBuffer transposed = find(buffers.transposed, output.getOperation());
  Value buffer = view(transposed), column = transposed.area == Area::Scan ? b.i32(0) : firstRow;
  tile::StoreOp::create(b, tile, buffer, column);
  // Two scan warpgroups beside prepare warps that both invert and decay each key have only 144
  // registers. They would spill the output's address if it were hoisted out of the loop.
  llvm::SaveAndRestore ownRow(origins()[row]);
  if (problem.hasWideWork && problem.hasInverse && schedule.scanWarps() > kWarpsInWarpgroup)
    origins()[row] = plusHiddenZero(origins()[row], origins()[kTime]);
  inFirstPart([&] { copyToOutput(output, buffer, column); });
}

/// The warps that share some rows all compute what lacks the key axis, and the first writes it.
void ScanRole::inFirstPart(function_ref<void()> body) {
  if (schedule.keyParts == 1)
    body();
  else
    b.when(b.equal(origins()[key], 0), body);
}

void ScanRole::writeOnce(OutputOp output, Value tile) {
  if (axes.of(output.getDims()).has(key))
    write(output, tile);
  else
    inFirstPart([&] { write(output, tile); });
}

Value ScanRole::produce(Value value, LayoutAttr layout) {
  if (problem.isInvariant(value, axes))
    return TileEmitter::produce(value, layout);
  // The batches have left their products' results in the scope, so this is the careful path.
  if (const Multiplication *product = batches.find(value))
    return multiplyWithCare(*product);
  auto sum = value.getDefiningOp<ContractOp>();
  if (auto decay = value.getDefiningOp<chunk::DecayOp>(); decay && axes.of(value).has(row))
    return produceDecay(decay, byToken);
  // What lacks the row axis has been computed by the prepare role, unless it is a sum along it.
  if (!axes.of(value).has(row) && value.getType().isF32() &&
      !(sum && sum.getAxis() == axes.name(row)))
    return load(find(buffers.vectors, value), axes.of(value).has(key) ? origins()[key] : Value(),
                layout);
  if (value.getDefiningOp<InputOp>())
    return inputTile(value, firstRow, layout);
  if (Value fused = fuseProduct(value, layout))
    return fused;
  return TileEmitter::produce(value, layout);
}

bool ScanRole::vanishesOnPadding(Value value, Axis axis) {
  return Role::vanishesOnPadding(value, axis) ||
         (axis == kTime && problem.paddingOf(value, axes) == Padding::Zero);
}

LayoutAttr ScanRole::layoutFor(AxisSet has) {
  return project(has.has(kTime) ? byToken : byKey, has);
}

size_t ScanRole::scopeFor(Value value) {
  if (isSavingSpanStates)
    return scopes.size() - 1;
  return problem.isInvariant(value, axes) ? kKernelScope : kChunkScope;
}

void emitScanRole(ChunkedKernel &chunked, Value warp) { ScanRole(chunked, warp).run(); }

} // namespace recurc::emit
