// Everything with the row axis. Tiles are transposed, [row, key] and [row, T], so that each result
// is already laid out as the left operand of the next product, and never leaves the registers.
#include "lowering/Types.h"
#include "lowering/schedule/Pipeline.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::schedule {
namespace {

/// A product, with the addition that it absorbs: result = addend + left · right.
struct Multiplication {
  Product product;
  Value result, addend;
  /// Products of one wave need nothing from each other, and are issued together.
  int wave = 0;
};

class ScanRole : public Role {
public:
  ScanRole(Pipeline &pipeline, Value warp)
      : Role(pipeline), loop(problem.loop), firstRow(b.mul(warp, kRowsPerWarp)),
        byKey(fragment(row, kRowsPerWarp, key, problem.paddedKeys())),
        byToken(fragment(row, kRowsPerWarp, kTime, schedule.chunk)) {
    origins()[row] = b.add(origins()[row], firstRow);
  }

  void run() {
    planWaves();
    auto states =
        llvm::map_to_vector(loop.getInits(), [&](Value init) { return emit(init, byKey); });
    Code::Values finals =
        scopedLoop(b.i32(0), pipeline.chunks, 1, states,
                   [&](Value chunk, ValueRange current) { return step(chunk, current); });
    for (auto [result, tile] : llvm::zip(loop.getFinalStates(), finals))
      remember(result, tile);
    for (auto output : kernel.frame.func.getOps<OutputOp>())
      if (AxisSet has = axes.of(output.getDims()); !has.has(kTime))
        write(output, emit(output.getValue(), project(byKey, has)));
  }

private:
  void planWaves() {
    DenseMap<Value, int> waves;
    auto openProduct = [&](Value value) {
      auto *found = std::ranges::find(multiplications, value, &Multiplication::result);
      return found != multiplications.end() && !found->addend && value.hasOneUse() ? found
                                                                                   : nullptr;
    };
    for (Operation &op : loop.getBody()->without_terminator()) {
      Value result = op.getResult(0);
      int wave = 0;
      for (Value operand : op.getOperands())
        wave = std::max(wave, waves.lookup(operand));
      if (std::optional<Product> product = problem.productOf(&op, axes)) {
        multiplications.push_back({*product, result, {}, ++wave});
      } else if (isa<arith::AddFOp>(op)) {
        Value early = op.getOperand(0), late = op.getOperand(1);
        if (!openProduct(late) || (openProduct(early) && waves[early] > waves[late]))
          std::swap(early, late);
        if (Multiplication *sum = openProduct(late); sum && axes.of(late) == axes.of(result)) {
          wave = std::max(sum->wave, waves.lookup(early) + 1);
          *sum = {sum->product, result, early, wave};
        }
      }
      waves[result] = wave;
      lastWave = std::max(lastWave, wave);
    }
    // The state's update waits for the last wave, when its packed copy no longer takes registers.
    for (Multiplication &multiplication : multiplications)
      if (llvm::all_of(multiplication.result.getUsers(), llvm::IsaPred<YieldOp>))
        multiplication.wave = lastWave;
  }

  Code::Values step(Value chunk, ValueRange current) {
    enterChunk(chunk);
    for (auto [state, tile] : llvm::zip(loop.getStates(), current))
      remember(state, tile);
    tile::AwaitOp::create(b, pipeline.prepared, chunk);
    for (int wave = 1; wave <= lastWave; ++wave)
      issue(llvm::filter_to_vector(multiplications, [&](auto &x) { return x.wave == wave; }));
    Code::Values next, outputs;
    for (Value value : loop.getNextStates())
      next.push_back(emit(value, byKey));
    for (Value value : loop.getYieldedOutputs())
      outputs.push_back(emit(value, byToken));
    tile::ArriveOp::create(b, pipeline.scanned, chunk, false, false);
    for (auto [tile, result] : llvm::zip(outputs, loop.getOutputs()))
      for (Operation *user : result.getUsers())
        writeTokens(cast<OutputOp>(user), tile);
    return next;
  }

  /// Powers of two, one for each row, that bring a tile within the range of f16 and back.
  std::pair<Value, Value> rangeScales(Value tile, Axis along) {
    Value largest = reduce(tile::Combiner::Max, b.make<math::AbsFOp>(tile), along);
    LayoutAttr rows = tile::layoutOf(largest);
    auto word = [&](int32_t bits) { return splat(b.i32(bits), rows); };
    constexpr int32_t kUnit = 1 << 23, kOne = 127 * kUnit;
    Value exponent = b.bitAnd(b.bitcast(largest, rows.tileOf(b.getI32Type())), word(255 * kUnit));
    Value excess = b.max(b.sub(exponent, word(kOne + 14 * kUnit)), word(0));
    Value one = word(kOne);
    return {b.bitcast(b.sub(one, excess), largest.getType()),
            b.bitcast(b.add(one, excess), largest.getType())};
  }

  struct Left {
    Value tile, shrink, restore;
  };

  Left leftOperand(const Product &product) {
    Axis along = product.axis == key ? key : kTime;
    Value tile = summand(product.left, along == key ? byKey : byToken, along);
    if (!problem.operand.isF16())
      return {asOperand(tile)};
    auto [shrink, restore] = rangeScales(tile, along);
    return {asOperand(scaleRows(tile, shrink)), shrink, restore};
  }

  Value scaleRows(Value tile, Value scales) {
    return scales ? b.mulf(tile, broadcast(scales, tile::layoutOf(tile))) : tile;
  }

  Slot rightOperand(const Product &product) {
    if (product.axis != kSource && isStoredOperand(product.right))
      return inputSlot(product.right);
    Slot &slot = pipeline.operands[{product.right, product.axis}];
    if (!slot.type)
      slot = pipeline.stage.allocate(product.axis == kSource
                                         ? matrixType(problem.operand, kSource, schedule.chunk)
                                         : matrixType(problem.operand, key, problem.paddedKeys()));
    return slot;
  }

  void issue(ArrayRef<Multiplication> wave) {
    auto resultLayout = [&](const Multiplication &x) {
      return x.product.axis == kTime ? byKey : byToken;
    };
    DenseMap<std::pair<Value, Axis>, Left> lefts;
    auto leftOf = [&](const Multiplication &x) -> Left & {
      return lefts[{x.product.left, x.product.axis == key ? key : kTime}];
    };
    llvm::SetVector<Value> operands;
    Code::Values addends, buffers, results;
    for (const Multiplication &x : wave) {
      if (!leftOf(x).tile)
        leftOf(x) = leftOperand(x.product);
      operands.insert(leftOf(x).tile);
      addends.push_back(x.addend ? scaleRows(emit(x.addend, resultLayout(x)), leftOf(x).shrink)
                                 : Value());
      if (x.addend)
        operands.insert(addends.back());
      buffers.push_back(view(rightOperand(x.product)));
    }

    bool isAsynchronous = schedule.atom == tile::Atom::Warpgroup;
    IRMapping fenced;
    if (isAsynchronous) {
      ValueRange tiles = operands.getArrayRef();
      fenced.map(tiles, tile::FenceOp::create(b, tiles.getTypes(), tiles).getResults());
    }
    for (auto [x, buffer, addend] : llvm::zip(wave, buffers, addends))
      results.push_back(b.make<tile::MmaOp>(resultLayout(x).tileOf(b.getF32Type()), schedule.atom,
                                            fenced.lookupOrDefault(leftOf(x).tile), buffer,
                                            fenced.lookupOrDefault(addend),
                                            x.product.axis == kTime));
    if (isAsynchronous)
      results = tile::WaitOp::create(b, ValueRange(results).getTypes(), results).getResults();
    for (auto [x, tile] : llvm::zip(wave, results))
      remember(x.result, scaleRows(tile, leftOf(x).restore));
  }

  /// A transposed tile has a token's elements in different lanes. A trip through shared memory, in
  /// columns that only this warp uses, gives each lane 16 contiguous bytes.
  void writeTokens(OutputOp output, Value tile) {
    Type element = BoundTensor(output).binding.getDtype();
    Slot slot = pipeline.common.allocate(matrixType(element, row, schedule.rows));
    Value buffer = b.make<tile::ViewOp>(slot.type, b.i32(slot.offset));
    tile::StoreOp::create(b, tile, buffer, firstRow);
    tile::SyncOp::create(b);
    StringAttr rows = kernel.nameOf(row), time = kernel.nameOf(kTime);
    int width = 16 / bytesOf(element), tokens = kWarpSize * width / kRowsPerWarp;
    SmallVector<tile::Digit> lanes;
    for (int stride = width; stride < kRowsPerWarp; stride *= 2)
      lanes.push_back({rows, 2, stride});
    for (int stride = 1; stride < tokens; stride *= 2)
      lanes.push_back({time, 2, stride});
    auto layout = LayoutAttr::of(
        b.getContext(), {{rows, width, 1}, {time, schedule.chunk / tokens, tokens}}, lanes);
    write(output, b.make<tile::LoadOp>(layout.tileOf(b.getF32Type()), buffer, firstRow));
  }

  Value produce(Value value, LayoutAttr layout) override {
    if (problem.isInvariant(value, axes))
      return TileEmitter::produce(value, layout);
    if (!axes.of(value).has(row) && value.getType().isF32())
      return load(vectorSlot(value), {}, layout);
    if (value.getDefiningOp<InputOp>())
      return load(inputSlot(value), firstRow, layout);
    return TileEmitter::produce(value, layout);
  }

  LayoutAttr layoutFor(AxisSet has) override {
    return project(has.has(kTime) ? byToken : byKey, has);
  }
  size_t scopeFor(Value value) override { return problem.isInvariant(value, axes) ? 0 : 1; }

  chunk::LoopOp loop;
  Value firstRow;
  LayoutAttr byKey, byToken;
  SmallVector<Multiplication> multiplications;
  int lastWave = 0;
};

} // namespace

void emitScanRole(Pipeline &pipeline, Value warp) { ScanRole(pipeline, warp).run(); }

} // namespace recurc::schedule
