// Everything with the row axis. Tiles are transposed, [row, key] and [row, T], so that each result
// is already laid out as the left operand of the next product, and never leaves the registers.
#include "lowering/emit/Role.h"
#include "lowering/support/Types.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {
namespace {

constexpr int kProductsInWave = 3;

/// A product, with the addition that it absorbs: result = addend + left · right.
struct Multiplication {
  Product product;
  Value result, addend;
  /// Products of one wave need nothing from each other but an accumulator, and are issued together.
  int wave = 0;
  /// Whether the addend is the result of a product in the same wave, and is used nowhere else.
  bool isChained = false;
};

class ScanRole : public Role {
public:
  ScanRole(ChunkedKernel &chunked, Value warp)
      : Role(chunked), loop(problem.loop), firstRow(b.mul(warp, kRowsPerWarp)),
        byKey(fragment(row, kRowsPerWarp, key, problem.paddedKeys())),
        byToken(fragment(row, kRowsPerWarp, kTime, problem.chunk)) {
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
    for (auto [value, result] : llvm::zip(loop.getYieldedOutputs(), loop.getOutputs())) {
      auto output = cast<OutputOp>(*result.user_begin());
      if (!llvm::is_contained(summed, output) && !isLate(value) && canDefer(value)) {
        deferred.push_back(output);
        states.push_back(splat(0, byToken));
      }
    }
    Code::Values finals =
        loopOverTokens(chunked.chunks, problem.chunk, states,
                       [&](Value chunk, ValueRange current) { return step(chunk, current); });
    if (schedule.supply == Supply::Copied)
      emitChunkCopies(chunked, finals[0].getDefiningOp<scf::ForOp>());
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
    for (auto [output, tile] : llvm::zip(summed, ArrayRef(finals).take_back(summed.size())))
      write(output, reduce(tile::Combiner::Sum, tile, kTime));
    for (auto output : kernel.frame.func.getOps<OutputOp>())
      if (!axes.of(output.getValue()).has(kTime) && !BoundTensor(output).isPerSpan())
        write(output, emit(output.getValue(), project(byKey, axes.of(output.getDims()))));
  }

private:
  Multiplication *findProduct(Value result) {
    auto *found = std::ranges::find(multiplications, result, &Multiplication::result);
    return found != multiplications.end() ? found : nullptr;
  }

  [[nodiscard]] bool isLate(Value value) const { return problem.epilogue.values.contains(value); }

  /// Whether warps do other work while their products run. Other kernels have no registers for it.
  [[nodiscard]] bool worksWhileWaiting() const {
    return chunked.instruction.isAsynchronous && lastWave > 0 && !problem.hasWideWork &&
           !problem.work.rows;
  }

  /// Whether an output is written during the next chunk. ptxas would wait for the products before
  /// it read an old accumulator.
  bool canDefer(Value value) { return worksWhileWaiting() && findProduct(value) == nullptr; }

  /// Computes what the results of a running wave will be combined with.
  void anticipate(int wave) {
    for (Operation &op : loop.getBody()->without_terminator()) {
      Value result = op.getResult(0);
      if (waves.lookup(result) != wave || !op.hasTrait<OpTrait::Elementwise>() ||
          findProduct(result) != nullptr || !AxisSet{row, kTime}.within(axes.of(result)))
        continue;
      for (Value operand : op.getOperands())
        if (waves.lookup(operand) < wave && operand.getType().isF32() &&
            findProduct(operand) == nullptr)
          emit(operand, project(byToken, axes.of(operand)));
    }
  }

  void postpone(Multiplication &multiplication, int wave) {
    waves[multiplication.result] = multiplication.wave = wave;
    if (multiplication.isChained)
      postpone(*findProduct(multiplication.addend), wave);
  }

  void planWaves() {
    auto openProduct = [&](Value value) {
      Multiplication *found = findProduct(value);
      return found != nullptr && !found->addend && value.hasOneUse() ? found : nullptr;
    };
    auto decayedMatmuls = static_cast<int>(llvm::count_if(
        loop.getOps<chunk::LevelOp>(), [](chunk::LevelOp x) { return x.getBit() == 1; }));
    int levelsInWave = std::max(2 / std::max(decayedMatmuls, 1), 1);
    for (Operation &op : loop.getBody()->without_terminator()) {
      Value result = op.getResult(0);
      if (isLate(result))
        continue;
      int wave = 0;
      for (Value operand : op.getOperands())
        wave = std::max(wave, waves.lookup(operand));
      if (std::optional<Product> product = problem.productOf(&op, axes)) {
        // The decays of one level are needed only during its wave.
        if (auto level = product->right.getDefiningOp<chunk::LevelOp>())
          wave = std::max(wave, 1 + static_cast<int>(llvm::Log2_32(std::max(level.getBit(), 1U))) /
                                        levelsInWave);
        // A wave's results all take registers at once.
        for (++wave;
             std::ranges::count(multiplications, wave, &Multiplication::wave) >= kProductsInWave;)
          ++wave;
        multiplications.push_back({*product, result, {}, wave});
      } else if (isa<arith::AddFOp>(op)) {
        Value early = op.getOperand(0), late = op.getOperand(1);
        if (!openProduct(late) || (openProduct(early) && waves[early] > waves[late]))
          std::swap(early, late);
        if (Multiplication *sum = openProduct(late);
            sum && axes.of(late) == axes.of(result) &&
            !(axes.of(result).has(kTime) && problem.decaysRows)) {
          // In f16, each product has a scale of its own.
          bool isChained = findProduct(early) != nullptr && early.hasOneUse() &&
                           axes.of(early) == axes.of(result) && !problem.operand.isF16();
          wave = std::max(sum->wave, waves.lookup(early) + (isChained ? 0 : 1));
          Multiplication absorbed{sum->product, result, early, wave, isChained};
          // A chain is issued in the order of this list.
          multiplications.erase(sum);
          postpone(multiplications.emplace_back(absorbed), wave);
        }
      }
      waves[result] = wave;
      lastWave = std::max(lastWave, wave);
    }
    // The state's update waits for the last wave, when its packed copy no longer takes registers.
    for (Multiplication &multiplication : multiplications)
      if (llvm::all_of(multiplication.result.getUsers(), llvm::IsaPred<YieldOp>))
        postpone(multiplication, lastWave);
  }

  Code::Values step(Value chunk, ValueRange current) {
    enterChunk(chunk);
    for (auto [state, tile] : llvm::zip(loop.getStates(), current))
      remember(state, tile);
    unwritten = current.take_back(deferred.size());
    if (!problem.work.reverse)
      saveAtEdge(current);
    if (schedule.supply == Supply::Ring)
      tile::AwaitOp::create(b, chunked.prepared, chunk);
    for (int wave = 1; wave <= lastWave; ++wave) {
      issue(llvm::filter_to_vector(multiplications, [&](auto &x) { return x.wave == wave; }));
      // Sums are taken at once, which frees the registers of their terms.
      for (auto sum : loop.getOps<arith::AddFOp>())
        if (waves[sum] == wave && axes.of(sum).has(kTime) && findProduct(sum) == nullptr)
          emit(sum, byToken);
    }
    Code::Values next;
    SmallVector<std::pair<OutputOp, Value>> outputs;
    for (Value value : loop.getNextStates())
      next.push_back(emit(value, byKey));
    for (auto [value, result] : llvm::zip(loop.getYieldedOutputs(), loop.getOutputs())) {
      auto output = cast<OutputOp>(*result.user_begin());
      if (!llvm::is_contained(summed, output) && !isLate(value))
        outputs.emplace_back(output, outputTile(value, axes.of(output.getDims())));
    }
    for (OutputOp output : summed) {
      Value value =
          loop.getBody()->back().getOperand(cast<OpResult>(output.getValue()).getResultNumber());
      next.push_back(addOwnTokens(current[next.size()], summand(value, byToken, kTime)));
    }
    for (Value value : problem.epilogue.passed)
      pass(value);
    if (schedule.supply == Supply::Ring)
      tile::ArriveOp::create(b, chunked.scanned, chunk, false, false);
    if (problem.hasEpilogue())
      finishBehind(chunk);
    for (auto [output, tile] : outputs)
      if (llvm::is_contained(deferred, output))
        next.push_back(tile);
      else
        tile::layoutOf(tile) == byToken ? writeTokens(output, tile) : write(output, tile);
    if (problem.work.reverse)
      saveAtEdge(next);
    return next;
  }

  /// Leaves a value in the slot, for the epilogue.
  void pass(Value value) {
    Value tile = emit(value, byToken);
    tile::StoreOp::create(b, tile, view(find(buffers.passed, value)), firstRow);
  }

  /// An epilogue lags by one chunk, so that warps seldom wait for one another.
  void finishBehind(Value chunk) {
    Value next = b.add(chunk, 1);
    b.loop(b.max(b.sub(chunk, 1), b.i32(0)), b.select(b.equal(next, chunked.chunks), next, chunk),
           1, [&](Value step) { emitEpilogue(chunked, step); });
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

  /// Writes the outputs that have an entry for each span, if this chunk is the first of one.
  void saveAtEdge(ValueRange states) {
    int span = problem.work.span;
    for (auto output : kernel.frame.func.getOps<OutputOp>()) {
      if (!BoundTensor(output).isPerSpan())
        continue;
      b.when(b.equal(b.rem(origins()[kTime], span), 0), [&] {
        llvm::SaveAndRestore entry(kernel.sequence.span,
                                   b.add(kernel.sequence.span, b.div(origins()[kTime], span)));
        llvm::SaveAndRestore place(isAtEdge, true);
        scoped([&] {
          for (auto [result, tile] : llvm::zip(loop.getFinalStates(), states))
            remember(result, tile);
          write(output, emit(output.getValue(), project(byKey, axes.of(output.getDims()))));
        });
      });
    }
  }

  struct Left {
    Code::Values parts;
    RangeScales scales;
  };

  Left leftOperand(const Product &product) {
    Axis along = product.axis == key ? key : kTime;
    if (along == kTime && !problem.operand.isF32() && isStoredOperand(product.left, row)) {
      Value buffer = view(find(buffers.inputs, product.left));
      return {{b.make<tile::LoadOp>(byToken.tileOf(problem.operand), buffer, firstRow)}};
    }
    Value tile = summand(product.left, along == key ? byKey : byToken, along);
    if (!problem.operand.isF16())
      return {partsOf(tile, false)};
    RangeScales scales = rangeScales(tile, along);
    return {{scaleRows(tile, scales.narrow)}, scales};
  }

  /// Takes an addend to the size of a product's scaled operands, or with `restore`, a sum back.
  Value rescale(Value tile, const Product &product, const Left &left, Value RangeScales::*which) {
    tile = scaleRows(tile, left.scales.*which);
    if (!problem.operand.isF16() || product.axis != kSource)
      return tile;
    MatrixScales scales = find(buffers.matrixScales, product.right);
    Placement place = which == &RangeScales::narrow ? scales.narrow : scales.restore;
    return scaleRows(tile, load(place, {}, project(byToken, {kTime})));
  }

  SmallVector<Placement, 2> rightOperand(const Product &product) {
    if (product.axis != kSource && isStoredOperand(product.right, key))
      return {find(buffers.inputs, product.right)};
    return find(buffers.operands, std::pair(product.right, product.axis));
  }

  LayoutAttr resultLayout(const Multiplication &x) {
    return x.product.axis == kTime ? byKey : byToken;
  }

  /// A warp would only wait for its products, so it writes the last chunk's outputs. Before the
  /// first chunk, those tokens lie outside the sequence.
  void writeDeferred() {
    llvm::SaveAndRestore previous(
        origins()[kTime],
        b.add(origins()[kTime], problem.work.reverse ? problem.chunk : -problem.chunk));
    for (auto [output, tile] : llvm::zip(deferred, std::exchange(unwritten, {})))
      writeTokens(output, tile);
  }

  /// A product that is ready to be issued, and which of the wave's accumulators it adds to.
  struct Ready {
    Multiplication multiplication;
    Left left;
    size_t accumulator = 0;
  };

  /// One group of instructions. It adds the given parts of each left operand into `sums`.
  void issueParts(ArrayRef<Ready> wave, ArrayRef<size_t> parts, MutableArrayRef<Value> sums) {
    IRMapping packed, fenced;
    llvm::SetVector<Value> operands;
    SmallVector<Code::Values> buffers;
    for (const auto &[x, left, accumulator] : wave) {
      for (size_t part : parts) {
        if (part >= left.parts.size())
          continue;
        if (!packed.contains(left.parts[part]))
          packed.map(left.parts[part], asOperand(left.parts[part]));
        operands.insert(packed.lookup(left.parts[part]));
      }
      if (sums[accumulator])
        operands.insert(sums[accumulator]);
    }
    for (const Ready &x : wave)
      buffers.push_back(llvm::map_to_vector(rightOperand(x.multiplication.product),
                                            [&](Placement place) { return view(place); }));

    bool isAsynchronous = chunked.instruction.isAsynchronous;
    if (isAsynchronous) {
      ValueRange tiles = operands.getArrayRef();
      fenced.map(tiles, tile::FenceOp::create(b, tiles.getTypes(), tiles).getResults());
    }
    for (auto [ready, rights] : llvm::zip(wave, buffers)) {
      const auto &[x, left, accumulator] = ready;
      Value &sum = sums[accumulator];
      for (size_t part : parts)
        for (Value right : ArrayRef(rights).take_front(part < left.parts.size() ? 2 - part : 0))
          sum =
              b.make<tile::MmaOp>(resultLayout(x).tileOf(b.getF32Type()), chunked.instruction.atom,
                                  fenced.lookupOrDefault(packed.lookup(left.parts[part])), right,
                                  fenced.lookupOrDefault(sum), x.product.axis == kTime);
    }
    if (!isAsynchronous)
      return;
    tile::CommitOp::create(b);
    if (parts.back() == (problem.hasTwoParts ? 1U : 0U))
      writeDeferred();
    if (int number = wave.front().multiplication.wave; worksWhileWaiting() && number < lastWave)
      anticipate(number);
    llvm::copy(tile::WaitOp::create(b, ValueRange(sums).getTypes(), sums).getResults(),
               sums.begin());
  }

  void issue(ArrayRef<Multiplication> products) {
    if (products.empty())
      return;
    DenseMap<std::pair<Value, Axis>, Left> known;
    DenseMap<Value, size_t> accumulators;
    SmallVector<Ready> wave;
    Code::Values sums;
    for (const Multiplication &x : products) {
      Left &left = known[{x.product.left, x.product.axis == key ? key : kTime}];
      if (left.parts.empty())
        left = leftOperand(x.product);
      wave.push_back({x, left, x.isChained ? accumulators[x.addend] : sums.size()});
      accumulators[x.result] = wave.back().accumulator;
      if (!x.isChained)
        sums.push_back(x.addend ? rescale(emit(x.addend, resultLayout(x)), x.product, left,
                                          &RangeScales::narrow)
                                : Value());
    }
    if (!problem.hasTwoParts) {
      issueParts(wave, {0}, sums);
    } else if (!problem.isCrowded() ||
               llvm::none_of(products, [&](auto &x) { return x.product.axis == key; })) {
      issueParts(wave, {0, 1}, sums);
    } else { // Both parts of a state would not fit in the registers beside it.
      issueParts(wave, {0}, sums);
      issueParts(wave, {1}, sums);
    }
    // Of a chain, only the last result is ever asked for.
    for (const auto &[x, left, accumulator] : wave)
      remember(x.result, rescale(sums[accumulator], x.product, left, &RangeScales::restore));
  }

  /// A transposed tile has a token's elements in different lanes. A trip through shared memory, in
  /// columns that only this warp uses, gives each lane 16 contiguous bytes.
  void writeTokens(OutputOp output, Value tile) {
    Type element = BoundTensor(output).binding.getDtype();
    Value buffer = view(find(buffers.transposed, output.getOperation()));
    tile::StoreOp::create(b, tile, buffer, firstRow);
    tile::SyncOp::create(b);
    StringAttr rows = kernel.nameOf(row), time = kernel.nameOf(kTime);
    int width = 16 / bytesOf(element), tokens = kWarpSize * width / kRowsPerWarp;
    SmallVector<tile::Digit> lanes;
    for (int stride = width; stride < kRowsPerWarp; stride *= 2)
      lanes.push_back({rows, 2, stride});
    for (int stride = 1; stride < tokens; stride *= 2)
      lanes.push_back({time, 2, stride});
    auto layout = LayoutAttr::of(b.getContext(),
                                 {{rows, width, 1}, {time, problem.chunk / tokens, tokens}}, lanes);
    write(output, b.make<tile::LoadOp>(layout.tileOf(b.getF32Type()), buffer, firstRow));
    // Without a ring, the next output passes through the same buffer.
    if (schedule.supply != Supply::Ring)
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
      return load(find(buffers.vectors, value), {}, layout);
    if (value.getDefiningOp<InputOp>())
      return inputTile(value, firstRow, layout);
    return TileEmitter::produce(value, layout);
  }

  bool vanishesOnPadding(Value value, Axis axis) override {
    return Role::vanishesOnPadding(value, axis) ||
           (axis == kTime && problem.paddingOf(value, axes) == Padding::Zero);
  }

  LayoutAttr layoutFor(AxisSet has) override {
    return project(has.has(kTime) ? byToken : byKey, has);
  }
  size_t scopeFor(Value value) override {
    return isAtEdge ? scopes.size() - 1 : problem.isInvariant(value, axes) ? 0 : 1;
  }

  chunk::LoopOp loop;
  Value firstRow;
  LayoutAttr byKey, byToken;
  /// The outputs that are sums over tokens.
  SmallVector<OutputOp> summed;
  /// Those that are written during the next chunk, and the last chunk's tiles until then.
  SmallVector<OutputOp> deferred;
  Code::Values unwritten;
  SmallVector<Multiplication> multiplications;
  /// After which wave each value is known.
  DenseMap<Value, int> waves;
  int lastWave = 0;
  bool isAtEdge = false;
};

} // namespace

void emitScanRole(ChunkedKernel &chunked, Value warp) { ScanRole(chunked, warp).run(); }

} // namespace recurc::emit
