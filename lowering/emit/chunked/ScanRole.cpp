// The scan role computes every value that has the row axis, and carries the state from chunk to
// chunk. Each warp has 16 rows.
//
// Its tiles are transposed, [row, key] and [row, T]. Every product then has registers on the left
// and a prepared buffer on the right, and its accumulator already has the layout of the next
// product's left operand, so results stay in registers. ProductBatches.h says which products are
// issued together.
#include "lowering/emit/chunked/Role.h"
#include "lowering/schedule/ProductBatches.h"
#include "lowering/support/Types.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {
namespace {

using schedule::Multiplication;

/// The levels of TileEmitter::scopes: outside the loop, and in a chunk.
constexpr size_t kKernelScope = 0, kChunkScope = 1;

class ScanRole : public Role {
public:
  ScanRole(ChunkedKernel &chunked, Value warp)
      : Role(chunked), loop(problem.loop), firstRow(b.mul(warp, kRowsPerWarp)),
        byKey(fragment(row, kRowsPerWarp, key, problem.paddedKeys())),
        byToken(fragment(row, kRowsPerWarp, kTime, problem.chunk)) {
    origins()[row] = b.add(origins()[row], firstRow);
  }

  void run() {
    // The loop carries the states, then the sums over tokens, then the deferred outputs.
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
      if (!llvm::is_contained(summed, output) && !isInEpilogue(value) && canDefer(value)) {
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
    for (auto [output, tile] : llvm::zip(summed, ArrayRef(finals).take_back(summed.size())))
      write(output, reduce(tile::Combiner::Sum, tile, kTime));
    for (auto output : kernel.frame.func.getOps<OutputOp>())
      if (!axes.of(output.getValue()).has(kTime) && !BoundTensor(output).isPerSpan())
        write(output, emit(output.getValue(), project(byKey, axes.of(output.getDims()))));
  }

private:
  [[nodiscard]] bool isInEpilogue(Value value) const {
    return problem.epilogue.values.contains(value);
  }

  /// Whether warps do other work between issuing a batch and waiting for it. That work needs
  /// registers, which kernels with elementwise work on [T, key] tiles, and those of a backward
  /// pass, cannot spare.
  [[nodiscard]] bool worksWhileWaiting() const {
    return chunked.instruction.isAsynchronous && batches.count() > 0 && !problem.hasWideWork &&
           !problem.work.rows;
  }

  /// Whether an output can be written while the next chunk's products run. One that is itself an
  /// accumulator cannot: ptxas would wait for the running products before reading it.
  bool canDefer(Value value) { return worksWhileWaiting() && batches.find(value) == nullptr; }

  /// While a batch runs, computes the other operands of the elementwise ops that use its results.
  void emitWhileWaiting(int batch) {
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

  Code::Values step(Value chunk, ValueRange current) {
    enterChunk(chunk);
    for (auto [state, tile] : llvm::zip(loop.getStates(), current))
      remember(state, tile);
    unwritten = current.take_back(deferred.size());
    if (!problem.work.mirrored)
      saveSpanStates(current);
    if (schedule.supply == Supply::Ring)
      tile::AwaitOp::create(b, chunked.prepared, chunk);
    for (int batch = 1; batch <= batches.count(); ++batch) {
      issue(batches.productsOf(batch));
      // Emit additions as soon as their terms are known, which frees the terms' registers.
      for (auto sum : loop.getOps<arith::AddFOp>())
        if (batches.knownAfter(sum) == batch && axes.of(sum).has(kTime) &&
            batches.find(sum) == nullptr)
          emit(sum, byToken);
    }
    Code::Values next;
    SmallVector<std::pair<OutputOp, Value>> outputs;
    for (Value value : loop.getNextStates())
      next.push_back(emit(value, byKey));
    for (auto [value, result] : llvm::zip(loop.getYieldedOutputs(), loop.getOutputs())) {
      auto output = cast<OutputOp>(*result.user_begin());
      if (!llvm::is_contained(summed, output) && !isInEpilogue(value))
        outputs.emplace_back(output, outputTile(value, axes.of(output.getDims())));
    }
    for (OutputOp output : summed) {
      Value value =
          loop.getBody()->back().getOperand(cast<OpResult>(output.getValue()).getResultNumber());
      next.push_back(addOwnTokens(current[next.size()], summand(value, byToken, kTime)));
    }
    for (Value value : problem.epilogue.passed)
      passToEpilogue(value);
    if (schedule.supply == Supply::Ring)
      tile::ArriveOp::create(b, chunked.scanned, chunk);
    if (problem.hasEpilogue())
      runLaggingEpilogue(chunk);
    for (auto [output, tile] : outputs) {
      if (llvm::is_contained(deferred, output))
        next.push_back(tile);
      else if (tile::layoutOf(tile) == byToken)
        writeTokens(output, tile);
      else
        write(output, tile);
    }
    if (problem.work.mirrored)
      saveSpanStates(next);
    return next;
  }

  /// Leaves a value in the slot, for the epilogue.
  void passToEpilogue(Value value) {
    Value tile = emit(value, byToken);
    tile::StoreOp::create(b, tile, view(find(buffers.passed, value)), firstRow);
  }

  /// An epilogue needs every scan warp's rows. It runs one chunk behind the scan, so that warps
  /// seldom wait for one another. This loop takes the previous chunk, if there is one, and after
  /// the last chunk that one too.
  void runLaggingEpilogue(Value chunk) {
    Value next = b.add(chunk, 1);
    b.loop(b.max(b.sub(chunk, 1), b.i32(0)), b.select(b.equal(next, chunked.chunks), next, chunk),
           1, [&](Value step) { emitEpilogue(chunked, step); });
  }

  /// A sum along the rows covers only this warp's, and goes to an output with an entry for each
  /// warp.
  Value outputTile(Value value, AxisSet has) {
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
  Value twist(TwistOp op) {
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
    auto layout = LayoutAttr::of(b.getContext(), halved(byToken.getRegisters()),
                                 halved(byToken.getThreads()));
    return b.make<tile::RenameOp>(layout.tileOf(b.getF32Type()), b.addf(terms, swapped(terms)));
  }

  /// Whether this chunk is the one of its span at which states are saved. That is the first, or in
  /// a loop that enters spans from their ends, the last.
  Value isAtSpanEdge() {
    int span = problem.work.span;
    if (!problem.work.reverse || problem.work.mirrored)
      return b.equal(b.rem(origins()[kTime], span), 0);
    Value end = b.add(origins()[kTime], problem.chunk);
    return b.bitOr(b.equal(b.rem(end, span), 0), b.atLeast(end, kernel.sequence.length));
  }

  /// Writes the outputs that have an entry for each span, if this chunk is at the edge of one.
  void saveSpanStates(ValueRange states) {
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
            write(output, tile);
        });
      });
    }
  }

  /// Each warp stores its rows of the state, and sends them by TMA.
  void sendState(OutputOp output, Value tile) {
    ChunkBuffer buffer = buffers.sent.lookup(output);
    auto ofAllWarps = LayoutAttr::fragment(kernel.nameOf(row), schedule.rows, kernel.nameOf(key),
                                           problem.paddedKeys(), schedule.scanWarps());
    tile = b.make<tile::RenameOp>(ofAllWarps.tileOf(b.getF32Type()), tile);
    Value memory = view(buffer);
    tile::StoreOp::create(b, tile, memory, b.i32(0));
    auto [map, coordinates] =
        kernel.box(BoundTensor(output), buffer.type, chunked.origins, kRowsPerWarp);
    tile::SendMappedOp::create(b, memory, map, coordinates, kRowsPerWarp);
  }

  /// A product's left operand: one tile or its two parts, and in f16 the scales of its rows.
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
      return {partsOf(tile, /*isRounded=*/false)};
    RangeScales scales = rangeScales(tile, along);
    return {{scaleRows(tile, scales.narrow)}, scales};
  }

  /// In f16 a product's operands are scaled, so its accumulator is too. With `narrow`, this
  /// multiplies an addend by the operands' scales. With `restore`, it takes them out of the result.
  Value rescale(Value tile, const Product &product, const Left &left, Value RangeScales::*which) {
    tile = scaleRows(tile, left.scales.*which);
    if (!problem.operand.isF16() || product.axis != kSource)
      return tile;
    MatrixScales scales = find(buffers.matrixScales, product.right);
    ChunkBuffer buffer = which == &RangeScales::narrow ? scales.narrow : scales.restore;
    return scaleRows(tile, load(buffer, {}, project(byToken, {kTime})));
  }

  SmallVector<ChunkBuffer, 2> rightOperand(const Product &product) {
    if (product.axis != kSource && isStoredOperand(product.right, key))
      return {find(buffers.inputs, product.right)};
    return find(buffers.operands, std::pair(product.right, product.axis));
  }

  LayoutAttr resultLayout(const Multiplication &x) {
    return x.product.axis == kTime ? byKey : byToken;
  }

  /// Writes the previous chunk's outputs, unless that has been done. In the first step their tokens
  /// lie outside the sequence, so the window's bounds drop the stores.
  void writeDeferred() {
    llvm::SaveAndRestore previous(
        origins()[kTime],
        b.add(origins()[kTime], problem.work.reverse ? problem.chunk : -problem.chunk));
    for (auto [output, tile] : llvm::zip(deferred, std::exchange(unwritten, {})))
      writeTokens(output, tile);
  }

  /// A product that is ready to be issued, and which of the batch's accumulators it adds to.
  struct Ready {
    Multiplication multiplication;
    Left left;
    size_t accumulator = 0;
  };

  /// Adds the products of the given parts of each left operand into `sums`. Part 0 is the high
  /// part, and part 1 the remainder. The operands come first, so that the products follow one
  /// another and `tile-order-products` starts them together.
  void issueParts(ArrayRef<Ready> batch, ArrayRef<size_t> parts, MutableArrayRef<Value> sums) {
    IRMapping packed;
    SmallVector<Code::Values> buffers;
    for (const Ready &x : batch)
      for (size_t part : parts)
        if (part < x.left.parts.size() && !packed.contains(x.left.parts[part]))
          packed.map(x.left.parts[part], asOperand(x.left.parts[part]));
    for (const Ready &x : batch)
      buffers.push_back(llvm::map_to_vector(rightOperand(x.multiplication.product),
                                            [&](ChunkBuffer buffer) { return view(buffer); }));

    for (auto [ready, rights] : llvm::zip(batch, buffers)) {
      const auto &[x, left, accumulator] = ready;
      Value &sum = sums[accumulator];
      for (size_t part : parts) {
        if (part >= left.parts.size())
          continue;
        // The high part meets both parts of the right operand, and the remainder only the high one.
        for (Value right : ArrayRef(rights).take_front(2 - part))
          sum = b.make<tile::MmaOp>(resultLayout(x).tileOf(b.getF32Type()),
                                    chunked.instruction.atom, packed.lookup(left.parts[part]),
                                    right, sum, x.product.isOverRows);
      }
    }
    if (!chunked.instruction.isAsynchronous)
      return;
    if (parts.back() == (problem.hasTwoParts ? 1U : 0U))
      writeDeferred();
    if (int number = batch.front().multiplication.batch;
        worksWhileWaiting() && number < batches.count())
      emitWhileWaiting(number);
    // A later wait would keep this batch's operands in registers beside the next one's.
    llvm::copy(tile::WaitOp::create(b, ValueRange(sums).getTypes(), sums).getResults(),
               sums.begin());
  }

  void issue(ArrayRef<Multiplication> products) {
    if (products.empty())
      return;
    DenseMap<std::pair<Value, Axis>, Left> known;
    DenseMap<Value, size_t> accumulators;
    SmallVector<Ready> batch;
    Code::Values sums;
    for (const Multiplication &x : products) {
      Left &left = known[{x.product.left, x.product.axis == key ? key : kTime}];
      if (left.parts.empty())
        left = leftOperand(x.product);
      batch.push_back({x, left, x.isChained ? accumulators[x.addend] : sums.size()});
      accumulators[x.result] = batch.back().accumulator;
      if (!x.isChained)
        sums.push_back(x.addend ? rescale(emit(x.addend, resultLayout(x)), x.product, left,
                                          &RangeScales::narrow)
                                : Value());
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
    // Every product of a chain is recorded with the chain's final sum. That is right only for the
    // last, but nothing else uses the results of the others.
    for (const auto &[x, left, accumulator] : batch)
      remember(x.result, rescale(sums[accumulator], x.product, left, &RangeScales::restore));
  }

  /// Writes a [row, T] tile to an output. In a fragment, one token's rows are spread over lanes,
  /// which would make narrow stores. So the tile is transposed through shared memory, in columns
  /// that only this warp uses, and each lane then stores 16 contiguous bytes.
  void writeTokens(OutputOp output, Value tile) {
    Type element = BoundTensor(output).binding.getDtype();
    Value buffer = view(find(buffers.transposed, output.getOperation()));
    tile::StoreOp::create(b, tile, buffer, firstRow);
    StringAttr rows = kernel.nameOf(row), time = kernel.nameOf(kTime);
    int width = kWidestAccessBytes / bytesOf(element), tokens = kWarpSize * width / kRowsPerWarp;
    SmallVector<tile::Digit> lanes;
    for (int stride = width; stride < kRowsPerWarp; stride *= 2)
      lanes.push_back({rows, 2, stride});
    for (int stride = 1; stride < tokens; stride *= 2)
      lanes.push_back({time, 2, stride});
    auto layout = LayoutAttr::of(b.getContext(),
                                 {{rows, width, 1}, {time, problem.chunk / tokens, tokens}}, lanes);
    write(output, b.make<tile::LoadOp>(layout.tileOf(b.getF32Type()), buffer, firstRow));
  }

  Value produce(Value value, LayoutAttr layout) override {
    if (problem.isInvariant(value, axes))
      return TileEmitter::produce(value, layout);
    auto sum = value.getDefiningOp<ContractOp>();
    if (auto decay = value.getDefiningOp<chunk::DecayOp>(); decay && axes.of(value).has(row))
      return produceDecay(decay, byToken);
    // What lacks the row axis has been computed by the prepare role, unless it is a sum along it.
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
    if (isSavingSpanStates)
      return scopes.size() - 1;
    return problem.isInvariant(value, axes) ? kKernelScope : kChunkScope;
  }

  chunk::LoopOp loop;
  Value firstRow;
  /// The tensor-core fragments [row, key] and [row, T].
  LayoutAttr byKey, byToken;
  /// The outputs that are sums over tokens.
  SmallVector<OutputOp> summed;
  /// The outputs that are written while the next chunk's products run, and their tiles until then.
  SmallVector<OutputOp> deferred;
  Code::Values unwritten;
  const schedule::ProductBatches batches{problem};
  bool isSavingSpanStates = false;
};

} // namespace

void emitScanRole(ChunkedKernel &chunked, Value warp) { ScanRole(chunked, warp).run(); }

} // namespace recurc::emit
