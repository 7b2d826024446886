// The end of a head in a map that divides its keys: the butterfly, run backwards by both
// warpgroups. MapProblem says which of them takes which half.
//
//     the pairs          store each matrix between tokens as bands of 16 sources
//     one warpgroup      takes the levels across blocks of 16 tokens, and stores the adjoints
//     the other          loops over the blocks: the levels within one, and then its outputs
//
// Meanwhile the first goes on to the next head. Either half alone fits in a thread's registers, and
// the loop keeps the code small enough for the instruction cache.
#include "lowering/emit/map/MapEmitter.h"
#include "lowering/support/Algebra.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace recurc::rec;
using recurc::schedule::kBlocksInChunk;
using recurc::schedule::kBlockTokens;
using recurc::schedule::MapSchedule;

namespace recurc::emit {

/// They come from device memory, so they are read before the role waits, and not in each block.
void MapEmitter::readInvariants(MapRole reader) {
  enter(reader);
  for (Operation &op : problem.loop.getBody()->without_terminator()) {
    if (problem.shapeOf(op.getResult(0)) != MapShape::ByKey)
      continue;
    for (Value operand : op.getOperands())
      if (problem.shapeOf(operand) == MapShape::Invariant)
        emit(operand, project(byBlock, axes.of(operand)));
  }
}

void MapEmitter::takeBlocks(ArrayRef<Value> keySums) {
  SmallVector<ReverseButterfly::Matrix, 0> matrices = storeBands();
  enter(problem.roleOfKeySums);
  ReverseButterfly butterfly(b, byBlock, atom, problem.operand, matrices);
  ReverseButterfly::Tiles adjoints = takeAcrossBlocks(butterfly, keySums), buffers;
  std::string ring = newRing();
  auto store = [&](ArrayRef<Value> tiles, BufferType type) {
    return handOver(tiles, type, problem.roleOfKeyOutputs, ring);
  };
  // These adjoints are rounded as they are handed over, so they may overflow. They may also rightly
  // be zero, in a short sequence. So that this does not count as too small, they are recorded at
  // the same site as the readers and writers, under the factor's adjoint.
  if (!isSampled())
    for (Value tile : llvm::concat<Value>(adjoints.readers, adjoints.writers))
      watchOperand(problem.decayAdjoint.ofFactor(), tile);
  buffers.readers = store(adjoints.readers, MapSchedule::adjointBuffer(problem));
  buffers.writers = store(adjoints.writers, MapSchedule::adjointBuffer(problem));
  buffers.factor = store(adjoints.factor, MapSchedule::totalsBuffer(problem)).front();

  readInvariants(problem.roleOfKeyOutputs);
  takeWithinBlocks(butterfly, buffers);
}

Code::Values MapEmitter::handOver(ArrayRef<Value> tiles, BufferType type, MapRole reader,
                                  StringRef ring) {
  Type element = type.getElementType();
  // A ring waits just before its first store, and the rounding need not wait with it.
  Code::Values rounded = llvm::map_to_vector(tiles, [&](Value tile) {
    return element.isF32() ? tile
                           : b.make<tile::PackOp>(tile::layoutOf(tile).tileOf(element), tile);
  });
  return llvm::map_to_vector(rounded, [&](Value tile) {
    Value buffer = b.make<tile::AllocOp>(type, reader == role() ? "" : ring);
    tile::StoreOp::create(b, tile, buffer, b.i32(0));
    return buffer;
  });
}

Value MapEmitter::bandOf(Value matrix, int firstSource) {
  return b.make<tile::SpliceOp>(byToken(kSource, kBlockTokens).tileOf(b.getF32Type()),
                                ValueRange(matrix), axes.name(kSource), firstSource);
}

Value MapEmitter::ownBand(Value matrix) {
  Value band = bandOf(matrix, 0);
  LayoutAttr layout = tile::layoutOf(band);
  Value block = b.bitAnd(indexAlong(kTime, layout), splat(b.i32(-kBlockTokens), layout));
  for (int first = kBlockTokens; first < problem.chunk; first += kBlockTokens)
    band = b.select(b.equal(block, splat(b.i32(first), layout)), bandOf(matrix, first), band);
  return band;
}

SmallVector<ReverseButterfly::Matrix, 0> MapEmitter::storeBands() {
  enter(MapRole::Pairs);
  BufferType type = MapSchedule::bandBuffer(problem);
  std::string ring = newRing();
  chunk::DecayAdjointOp op = problem.decayAdjoint;
  SmallVector<ReverseButterfly::Matrix, 0> matrices;
  Code::Values ownBands;
  for (auto [index, value] : llvm::enumerate(op.getMatrices())) {
    if (Algebra::isZero(value))
      continue;
    Value whole = summand(value, bySource, kTime);
    watchOperand(value, whole);
    ownBands.push_back(ownBand(whole));
    // No later block reads the last one.
    Code::Values bands;
    for (int first = 0; first + kBlockTokens < problem.chunk; first += kBlockTokens)
      bands.push_back(bandOf(whole, first));
    size_t writers = op.getWriters().size();
    matrices.push_back(
        {index / writers, index % writers, handOver(bands, type, problem.roleOfKeySums, ring)});
  }
  // The four levels of that band stay in use until a head's last block. So the role that uses them
  // makes them itself, from one band that the pairs can hand over early.
  ownBands = handOver(ownBands, type, problem.roleOfKeyOutputs, newRing());
  enter(problem.roleOfKeyOutputs);
  LayoutAttr layout = byToken(kSource, kBlockTokens);
  for (Value &band : ownBands)
    band = b.make<tile::LoadOp>(layout.tileOf(b.getF32Type()), band, b.i32(0));
  for (int bit = 1; bit < kBlockTokens; bit *= 2) {
    Value isKept = isOnLevel(bit), zero = splat(0, layout);
    for (auto [matrix, band] : llvm::zip(matrices, ownBands))
      matrix.byBit.append(handOver(b.select(isKept, band, zero), type, role(), {}));
  }
  return matrices;
}

Value MapEmitter::isOnLevel(int bit) {
  LayoutAttr layout = byToken(kSource, kBlockTokens);
  auto number = [&](int x) { return splat(b.i32(x), layout); };
  // Of the bits from this one up, i and j differ in this one alone, and it is i that has it.
  Value i = indexAlong(kTime, layout), differing = b.bitXor(i, indexAlong(kSource, layout));
  Value isFirst =
      b.equal(b.bitAnd(differing, number(kBlockTokens - std::max(bit, 1))), number(bit));
  return b.bitAnd(isFirst, b.equal(b.bitAnd(i, number(bit)), number(bit)));
}

/// The current scope keeps the factor and what it is made of, which may be a costly activation.
/// Whatever else the outputs need is loaded again, and takes no registers meanwhile.
ReverseButterfly::Tiles MapEmitter::operandsOfBlock(bool withReaders, bool withWriters) {
  chunk::DecayAdjointOp op = problem.decayAdjoint;
  ReverseButterfly::Tiles tiles{paddedFactor(op.getFactor(), byBlock)};
  remember(op.getFactor(), tiles.factor);
  auto tilesOf = [&](ValueRange values) {
    return llvm::map_to_vector(values, [&](Value x) { return summand(x, byBlock, kTime); });
  };
  scoped([&] {
    if (withReaders)
      tiles.readers = tilesOf(op.getReaders());
    if (withWriters)
      tiles.writers = tilesOf(op.getWriters());
  });
  return tiles;
}

ReverseButterfly::Tiles MapEmitter::takeAcrossBlocks(ReverseButterfly &butterfly,
                                                     ArrayRef<Value> keySums) {
  chunk::DecayAdjointOp op = problem.decayAdjoint;
  auto weightsOf = [&](ValueRange values) {
    return llvm::map_to_vector(values, [&](Value x) { return summand(x, byBlock, kTime); });
  };
  for (int block = 0; block < kBlocksInChunk; ++block) {
    scoped([&] {
      origins()[kTime] = b.i32(int64_t{block} * kBlockTokens);
      for (auto [sum, tile] : llvm::zip(steps.keySums, keySums))
        remember(sum.value, b.make<tile::SpliceOp>(byBlock.tileOf(b.getF32Type()), ValueRange(tile),
                                                   axes.name(kTime), block * kBlockTokens));
      // The first block reads no other, and none reads the last.
      ReverseButterfly::Tiles operands = operandsOfBlock(block > 0, block + 1 < kBlocksInChunk);
      // The scans have the same readers and writers, and have seen whether they are small.
      if (!isSampled())
        for (Value tile : llvm::concat<Value>(operands.readers, operands.writers))
          watchOperand(op.ofFactor(), tile);
      Code::Values ofReaders = weightsOf(op.getReaderWeights());
      butterfly.addBlock(operands, ofReaders, weightsOf(op.getWriterWeights()));
    });
  }
  return butterfly.reverseAcrossBlocks(emit(op.getTotalWeight(), project(byBlock, {key})));
}

void MapEmitter::takeWithinBlocks(ReverseButterfly &butterfly,
                                  const ReverseButterfly::Tiles &buffers) {
  chunk::DecayAdjointOp op = problem.decayAdjoint;
  auto isSumOverTokens = [&](MapStep step) { return !axes.of(step.output.getDims()).has(kTime); };
  SmallVector<MapStep> summed = llvm::filter_to_vector(steps.keyOutputs, isSumOverTokens);
  auto takeBlock = [&](Value first, ValueRange sofar) {
    origins()[kTime] = first;
    ReverseButterfly::Tiles adjoints = butterfly.reverseWithinBlock(
        first, operandsOfBlock(/*withReaders=*/true, /*withWriters=*/true), buffers);
    remember(op.ofFactor(), adjoints.factor);
    for (auto [number, tile] : llvm::enumerate(adjoints.readers))
      remember(op.ofReader(number), tile);
    for (auto [number, tile] : llvm::enumerate(adjoints.writers))
      remember(op.ofWriter(number), tile);
    Code::Values sums;
    for (const MapStep &step : steps.keyOutputs) {
      if (isSumOverTokens(step))
        sums.push_back(b.addf(sofar[sums.size()], summand(step.value, byBlock, kTime)));
      else if (problem.sumsWarpsKeys(step.output))
        writeWarpSums(step.output, step.value.getDefiningOp<ContractOp>());
      else
        writeTile(step.output, emit(step.value, byBlock));
    }
    return sums;
  };
  llvm::SaveAndRestore inside(kernel.inside, isPadded(key) ? AxisSet{kHead} : AxisSet{kHead, key});
  Code::Values zeros(summed.size(), splat(0, byBlock));
  Code::Values sums = scopedLoop(b.i32(0), kernel.sequence.length, kBlockTokens, zeros, takeBlock);
  for (auto [step, sum] : llvm::zip(summed, sums))
    write(step.output, reduce(tile::Combiner::Sum, sum, kTime));
}

/// The tensor counts the key axis in warps. So the keys within a warp get an axis of their own, and
/// are summed along it.
void MapEmitter::writeWarpSums(OutputOp output, ContractOp sum) {
  StringAttr keys = kernel.nameOf(key), inWarp = b.getStringAttr("key in warp");
  auto split = [&](ArrayRef<tile::Digit> digits) {
    return llvm::map_to_vector(digits, [&](tile::Digit x) {
      if (x.axis != keys)
        return x;
      return x.stride < kRowsPerWarp ? tile::Digit{inWarp, x.count, x.stride}
                                     : tile::Digit{keys, x.count, x.stride / kRowsPerWarp};
    });
  };
  Value terms =
      renamed(termsOf(sum, byBlock), split(byBlock.getRegisters()), split(byBlock.getThreads()));
  LayoutAttr sums = tile::layoutOf(terms).scattered(inWarp);
  write(output, b.make<tile::ReduceOp>(sums.tileOf(b.getF32Type()), tile::Combiner::Sum, terms,
                                       inWarp.getValue(), /*scratch=*/nullptr));
}

} // namespace recurc::emit
