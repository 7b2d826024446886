// How a map writes its results.
#include "lowering/emit/map/MapEmitter.h"
#include "lowering/support/Types.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {

void MapEmitter::writeOutput(OutputOp output, Value value) {
  AxisSet has = axes.of(output.getDims());
  Value tile;
  if (has.features().empty()) {
    enter(MapRole::Sums);
    tile = emit(value, byLane);
    if (!has.has(kTime))
      tile = reduce(tile::Combiner::Sum, fillPadding(tile, kTime, 0), kTime);
  } else {
    enter(has.has(row) ? MapRole::Pairs : MapRole::Keys);
    LayoutAttr layout = has.has(row) ? byPanel : byPiece;
    if (Axis feature = has.features().list().front(); problem.angles.has(feature)) {
      origins()[feature] = b.div(origins()[key], 2);
      if (getConstantIntValue(origins()[feature]).value_or(0) >= kernel.sizeOf(feature))
        return;
      layout = layoutOfPairs(byPiece, kernel.nameOf(feature));
    }
    tile =
        has.has(kTime) ? emit(value, layout) : sumAcrossWarps(summand(value, layout, kTime), kTime);
  }
  // Every slice's block computes what the pairs and the sums do, and the first writes it.
  if (role() == MapRole::Keys || schedule.slices(problem) == 1)
    writeTile(output, tile);
  else
    b.when(b.equal(firstKey, 0), [&] { writeTile(output, tile); });
}

/// In a fragment, a thread has only two neighbouring columns. So a 16-bit tile passes through
/// shared memory, in a part that only its own warp uses, and each lane then stores 16 contiguous
/// bytes.
void MapEmitter::writeTile(OutputOp output, Value tile) {
  if (schedule::MapProblem::addsHeads(output))
    return addToStrip(output, tile);
  BufferType type = schedule.stagingOf(output, problem);
  if (!type)
    return write(output, tile);
  Value &buffer = staging[type];
  if (!buffer)
    buffer = kernel.allocate(type);
  tile::StoreOp::create(b, tile, buffer, b.i32(0));
  LayoutAttr runs = layoutOfRuns(type, tile::layoutOf(tile));
  write(output, b.make<tile::LoadOp>(runs.tileOf(b.getF32Type()), buffer, b.i32(0)));
}

/// ptxas turns each predicated `red.global` into a branch. So only a short last chunk checks its
/// tokens against the sequence's end, and a whole chunk adds without those predicates.
void MapEmitter::addToStrip(OutputOp output, Value tile) {
  auto add = [&](AxisSet inside) {
    llvm::SaveAndRestore bounds(kernel.inside, inside);
    Value window = kernel.window(BoundTensor(output), origins());
    tile::WriteOp::create(b, tile, window, /*adds=*/true);
    watchOutput(output, tile, window);
  };
  AxisSet whole = isPadded(key) ? AxisSet{kTime, kHead} : AxisSet{kTime, kHead, key};
  b.when(b.equal(kernel.sequence.length, problem.chunk), [&] { add(whole); }, [&] { add({}); });
}

LayoutAttr MapEmitter::layoutOfRuns(BufferType type, LayoutAttr stored) {
  StringAttr tokens = type.getRowAxis(), features = type.getColumnAxis();
  bool isTransposed = stored.spansWarps(features);
  int width = kWidestAccessBytes / type.elementBytes();
  int runs = (isTransposed ? kRowsPerWarp : type.getColumns()) / width;
  int across = std::gcd(runs, kWarpSize), down = kWarpSize / across;
  SmallVector<tile::Digit> threads;
  for (int stride = 1; stride < across; stride *= 2)
    threads.push_back({features, 2, stride * width});
  for (int stride = 1; stride < down; stride *= 2)
    threads.push_back({tokens, 2, stride});
  // The swizzle gives two neighbouring tokens the same banks for a warp's 16 features, so those
  // must not be among the eight lanes that load together.
  if (isTransposed)
    std::swap(threads[1], threads[3]);
  llvm::append_range(threads, stored.warpBits());
  return LayoutAttr::of(b.getContext(),
                        {{features, width, 1},
                         {features, runs / across, width * across},
                         {tokens, kRowsPerWarp / down, down}},
                        threads);
}

void MapEmitter::writeKeyOutputs(ArrayRef<Value> keySums) {
  forEachPiece(firstKey, schedule.slice, [&](int distance) {
    enter(MapRole::Keys);
    for (auto [sum, tile] : llvm::zip(steps.keySums, keySums))
      if (!sum.spansStrip)
        remember(sum.value, pieceOf(tile, distance));
    for (const MapStep &step : steps.keyOutputs)
      take(step);
  });
}

/// Each thread clears the very elements that it will add to, which keeps the order of the sum.
void MapEmitter::clearStripSums() {
  for (auto output : problem.func.getOps<OutputOp>())
    if (schedule::MapProblem::addsHeads(output))
      forEachPiece(firstKey, schedule.slice, [&](int) { write(output, splat(0, byPiece)); });
}

void MapEmitter::writeStripSums(ArrayRef<Value> keySums) {
  enter(MapRole::Keys);
  for (auto output : problem.func.getOps<OutputOp>()) {
    if (!schedule::MapProblem::sumsStrip(output))
      continue;
    const auto *sum =
        std::ranges::find(steps.keySums, yieldedFor(output), &schedule::KeySum::value);
    // A gradient has two outputs, and the launch decides which has an entry for each strip.
    Value groups = kernel.frame.size(BoundTensor(output).group);
    Value slice = keySums[sum - steps.keySums.begin()];
    b.when(b.equal(groups, kernel.frame.size(kStripCount)), [&] {
      forEachPiece(firstKey, schedule.slice,
                   [&](int distance) { writeTile(output, pieceOf(slice, distance)); });
    });
  }
}

void MapEmitter::writeEmptySums(Value firstHead, Value heads) {
  enter(MapRole::Sums);
  for (auto output : problem.func.getOps<OutputOp>()) {
    AxisSet has = axes.of(output.getDims());
    if (has.has(kTime))
      continue;
    tile::Shape shape;
    for (Axis axis : has.features().list())
      shape.push_back(
          {kernel.nameOf(axis), static_cast<int>(llvm::alignTo(kernel.sizeOf(axis), kWarpSize))});
    scopedLoop(firstHead, b.add(firstHead, heads), 1, {}, [&](Value head, ValueRange) {
      origins()[kHead] = head;
      write(output, splat(0, LayoutAttr::cyclic(b.getContext(), shape, /*warps=*/1)));
      return Code::Values();
    });
  }
}

} // namespace recurc::emit
