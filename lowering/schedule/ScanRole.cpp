// Everything with the row axis. Tiles are transposed, [row, key] and [row, T], so that each result
// is already laid out as the left operand of the next product, and never leaves the registers.
#include "lowering/Types.h"
#include "lowering/schedule/Pipeline.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::schedule {
namespace {

constexpr int kProductsInWave = 3, kKeysBesideParts = 64;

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
    for (auto output : kernel.frame.func.getOps<OutputOp>()) {
      if (AxisSet has = axes.of(output.getDims());
          !has.has(kTime) && axes.of(output.getValue()).has(kTime)) {
        summed.push_back(output);
        states.push_back(splat(0, summingLayout(byToken)));
      }
    }
    Code::Values finals =
        loopOverTokens(pipeline.chunks, schedule.chunk, states,
                       [&](Value chunk, ValueRange current) { return step(chunk, current); });
    if (schedule.supply == Supply::Copied)
      emitChunkCopies(pipeline, finals[0].getDefiningOp<scf::ForOp>());
    for (auto [result, tile] : llvm::zip(loop.getFinalStates(), finals))
      remember(result, tile);
    for (auto [output, tile] : llvm::zip(summed, ArrayRef(finals).take_back(summed.size())))
      write(output, reduce(tile::Combiner::Sum, tile, kTime));
    for (auto output : kernel.frame.func.getOps<OutputOp>())
      if (!axes.of(output.getValue()).has(kTime) && !BoundTensor(output).isPerSpan())
        write(output, emit(output.getValue(), project(byKey, axes.of(output.getDims()))));
  }

private:
  void planWaves() {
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
        // A wave's results all take registers at once.
        for (++wave;
             std::ranges::count(multiplications, wave, &Multiplication::wave) >= kProductsInWave;)
          ++wave;
        multiplications.push_back({*product, result, {}, wave});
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
        waves[multiplication.result] = multiplication.wave = lastWave;
  }

  Code::Values step(Value chunk, ValueRange current) {
    enterChunk(chunk);
    for (auto [state, tile] : llvm::zip(loop.getStates(), current))
      remember(state, tile);
    if (!problem.stage.reverse)
      saveAtEdge(current);
    if (schedule.supply == Supply::Ring)
      tile::AwaitOp::create(b, pipeline.prepared, chunk);
    for (int wave = 1; wave <= lastWave; ++wave) {
      issue(llvm::filter_to_vector(multiplications, [&](auto &x) { return x.wave == wave; }));
      // Sums are taken at once, which frees the registers of their terms.
      for (auto sum : loop.getOps<arith::AddFOp>())
        if (waves[sum] == wave && axes.of(sum).has(kTime))
          emit(sum, byToken);
    }
    Code::Values next;
    SmallVector<std::pair<OutputOp, Value>> outputs;
    for (Value value : loop.getNextStates())
      next.push_back(emit(value, byKey));
    for (auto [value, result] : llvm::zip(loop.getYieldedOutputs(), loop.getOutputs())) {
      auto output = cast<OutputOp>(*result.user_begin());
      if (!llvm::is_contained(summed, output))
        outputs.emplace_back(output, outputTile(value, axes.of(output.getDims())));
    }
    for (OutputOp output : summed) {
      Value value =
          loop.getBody()->back().getOperand(cast<OpResult>(output.getValue()).getResultNumber());
      next.push_back(addOwnTokens(current[next.size()], summand(value, byToken, kTime)));
    }
    if (schedule.supply == Supply::Ring)
      tile::ArriveOp::create(b, pipeline.scanned, chunk, false, false);
    for (auto [output, tile] : outputs)
      tile::layoutOf(tile) == byToken ? writeTokens(output, tile) : write(output, tile);
    if (problem.stage.reverse)
      saveAtEdge(next);
    return next;
  }

  Value outputTile(Value value, AxisSet has) {
    if (auto op = value.getDefiningOp<TwistOp>())
      return twist(op);
    auto sum = value.getDefiningOp<ContractOp>();
    if (!sum || sum.getAxis() != axes.name(row))
      return emit(value, project(byToken, has));
    return scatteredSum(termsOf(sum, byToken), row);
  }

  /// The two rows of a pair are in neighbouring lanes, and both get its result.
  Value twist(TwistOp op) {
    auto swapped = [&](Value tile) { return b.make<tile::ExchangeOp>(tile, op.getAlong(), 1); };
    Value left = swapped(emit(op.getLhs(), byToken));
    Value terms = negateEvenEntries(b.mulf(left, emit(op.getRhs(), byToken)), row);
    auto halved = [&](ArrayRef<tile::Digit> digits) {
      return llvm::map_to_vector(digits, [&](tile::Digit x) {
        return x.axis != op.getAlongAttr() ? x
               : x.stride == 1 ? tile::Digit()
                               : tile::Digit{op.getAngleAxisAttr(), x.count, x.stride / 2};
      });
    };
    origins()[axes.axis(op.getAngleAxis())] = b.div(origins()[row], 2);
    auto layout = LayoutAttr::of(b.getContext(), halved(byToken.getRegisters()),
                                 halved(byToken.getThreads()));
    return b.make<tile::RenameOp>(layout.tileOf(b.getF32Type()), b.addf(terms, swapped(terms)));
  }

  /// Writes the outputs that have a state for each span, if this chunk is the first of one.
  void saveAtEdge(ValueRange states) {
    int span = problem.stage.span;
    for (auto output : kernel.frame.func.getOps<OutputOp>()) {
      if (!BoundTensor(output).isPerSpan())
        continue;
      b.when(b.equal(b.rem(origins()[kTime], span), 0), [&] {
        llvm::SaveAndRestore entry(kernel.sequence.span,
                                   b.add(kernel.sequence.span, b.div(origins()[kTime], span)));
        write(output, states[cast<OpResult>(output.getValue()).getResultNumber()]);
      });
    }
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
    Code::Values parts;
    Value shrink, restore;
  };

  Left leftOperand(const Product &product) {
    Axis along = product.axis == key ? key : kTime;
    if (along == kTime && !problem.operand.isF32() && isStoredOperand(product.left, row)) {
      Value buffer = view(inputSlot(product.left));
      return {{b.make<tile::LoadOp>(byToken.tileOf(problem.operand), buffer, firstRow)}};
    }
    Value tile = summand(product.left, along == key ? byKey : byToken, along);
    if (!problem.operand.isF16())
      return {partsOf(tile, false)};
    auto [shrink, restore] = rangeScales(tile, along);
    return {{scaleRows(tile, shrink)}, shrink, restore};
  }

  Value scaleRows(Value tile, Value scales) {
    return scales ? b.mulf(tile, broadcast(scales, tile::layoutOf(tile))) : tile;
  }

  SmallVector<Slot, 2> rightOperand(const Product &product) {
    if (product.axis != kSource && isStoredOperand(product.right, key))
      return {inputSlot(product.right)};
    SmallVector<Slot, 2> &slots = pipeline.operands[{product.right, product.axis}];
    while (slots.size() < (problem.stage.split ? 2U : 1U))
      slots.push_back(pipeline.stage.allocate(
          product.axis == kSource ? matrixType(problem.operand, kSource, schedule.chunk)
                                  : matrixType(problem.operand, key, problem.paddedKeys())));
    return slots;
  }

  LayoutAttr resultLayout(const Multiplication &x) {
    return x.product.axis == kTime ? byKey : byToken;
  }

  /// One group of instructions. It adds the given parts of each left operand into `sums`.
  void issueParts(ArrayRef<Multiplication> wave, ArrayRef<Left> lefts, ArrayRef<size_t> parts,
                  MutableArrayRef<Value> sums) {
    IRMapping packed, fenced;
    llvm::SetVector<Value> operands;
    for (auto [left, sum] : llvm::zip(lefts, sums)) {
      for (size_t part : parts) {
        if (part >= left.parts.size())
          continue;
        if (!packed.contains(left.parts[part]))
          packed.map(left.parts[part], asOperand(left.parts[part]));
        operands.insert(packed.lookup(left.parts[part]));
      }
      if (sum)
        operands.insert(sum);
    }
    SmallVector<Code::Values> buffers;
    for (const Multiplication &x : wave)
      buffers.push_back(
          llvm::map_to_vector(rightOperand(x.product), [&](Slot slot) { return view(slot); }));

    bool isAsynchronous = schedule.atom == tile::Atom::Warpgroup;
    if (isAsynchronous) {
      ValueRange tiles = operands.getArrayRef();
      fenced.map(tiles, tile::FenceOp::create(b, tiles.getTypes(), tiles).getResults());
    }
    for (auto [x, left, rights, sum] : llvm::zip(wave, lefts, buffers, sums))
      for (size_t part : parts)
        for (Value right : ArrayRef(rights).take_front(part < left.parts.size() ? 2 - part : 0))
          sum = b.make<tile::MmaOp>(resultLayout(x).tileOf(b.getF32Type()), schedule.atom,
                                    fenced.lookupOrDefault(packed.lookup(left.parts[part])), right,
                                    fenced.lookupOrDefault(sum), x.product.axis == kTime);
    if (isAsynchronous)
      llvm::copy(tile::WaitOp::create(b, ValueRange(sums).getTypes(), sums).getResults(),
                 sums.begin());
  }

  void issue(ArrayRef<Multiplication> wave) {
    if (wave.empty())
      return;
    DenseMap<std::pair<Value, Axis>, Left> known;
    SmallVector<Left> lefts;
    Code::Values sums;
    for (const Multiplication &x : wave) {
      Left &left = known[{x.product.left, x.product.axis == key ? key : kTime}];
      if (left.parts.empty())
        left = leftOperand(x.product);
      lefts.push_back(left);
      sums.push_back(x.addend ? scaleRows(emit(x.addend, resultLayout(x)), left.shrink) : Value());
    }
    if (!problem.stage.split) {
      issueParts(wave, lefts, {0}, sums);
    } else if (problem.paddedKeys() <= kKeysBesideParts ||
               llvm::none_of(wave, [&](auto &x) { return x.product.axis == key; })) {
      issueParts(wave, lefts, {0, 1}, sums);
    } else { // Both parts of a state would not fit in the registers beside it.
      issueParts(wave, lefts, {0}, sums);
      issueParts(wave, lefts, {1}, sums);
    }
    for (auto [x, left, tile] : llvm::zip(wave, lefts, sums))
      remember(x.result, scaleRows(tile, left.restore));
  }

  /// A transposed tile has a token's elements in different lanes. A trip through shared memory, in
  /// columns that only this warp uses, gives each lane 16 contiguous bytes.
  void writeTokens(OutputOp output, Value tile) {
    Type element = BoundTensor(output).binding.getDtype();
    // Vulkan has no 16-bit stores to shared memory, so its outputs share one f32 buffer.
    bool isShared = schedule.supply != Supply::Ring;
    if (!isShared || !transposing)
      transposing = commonSlot(matrixType(isShared ? b.getF32Type() : element, row, schedule.rows));
    Value buffer = view(*transposing);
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
    if (isShared)
      tile::SyncOp::create(b);
  }

  Value produce(Value value, LayoutAttr layout) override {
    if (problem.isInvariant(value, axes))
      return TileEmitter::produce(value, layout);
    auto sum = value.getDefiningOp<ContractOp>();
    if (auto decay = value.getDefiningOp<chunk::DecayOp>(); decay && axes.of(value).has(row))
      return produceDecay(decay, byToken);
    if (!axes.of(value).has(row) && value.getType().isF32() &&
        !(sum && sum.getAxis() == axes.name(row)))
      return load(vectorSlot(value), {}, layout);
    if (value.getDefiningOp<InputOp>())
      return inputTile(value, firstRow, layout);
    return TileEmitter::produce(value, layout);
  }

  LayoutAttr layoutFor(AxisSet has) override {
    return project(has.has(kTime) ? byToken : byKey, has);
  }
  size_t scopeFor(Value value) override { return problem.isInvariant(value, axes) ? 0 : 1; }

  chunk::LoopOp loop;
  Value firstRow;
  LayoutAttr byKey, byToken;
  std::optional<Slot> transposing;
  /// The outputs that are sums over tokens.
  SmallVector<OutputOp> summed;
  SmallVector<Multiplication> multiplications;
  /// After which wave each value is known.
  DenseMap<Value, int> waves;
  int lastWave = 0;
};

} // namespace

void emitScanRole(Pipeline &pipeline, Value warp) { ScanRole(pipeline, warp).run(); }

} // namespace recurc::schedule
