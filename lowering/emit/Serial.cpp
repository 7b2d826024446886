// The serial kernel: any step, one token at a time, with its states in registers.
// schedule/SerialSchedule.h describes its groups of tokens, and what is passed in and out of the
// steps.
//
// In a backward pass, the gradients run from the last token to the first, but need the forward
// states at each token. Those are *replayed*: recomputed from the state that was saved at the
// span's start.
#include "dialect/contract/Interface.h"
#include "lowering/emit/Kernels.h"
#include "lowering/emit/ReadAhead.h"
#include "lowering/emit/TileEmitter.h"
#include "lowering/schedule/SerialSchedule.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {
namespace {

using schedule::SerialSchedule;
using tile::kLaneBits;

/// Steps are unrolled, so that the loads and sums of neighbouring tokens overlap. Together they may
/// take this many registers of their largest tile, and there are at most this many of them.
constexpr int64_t kUnrolledRegisters = 32, kMostUnrolled = 8;
/// The most ops in an unrolled loop. A step of hundreds of ops gains nothing from being repeated,
/// and takes long to compile.
constexpr int64_t kUnrolledOps = 2048;
/// With more inputs than this, only those that the steps need are prefetched.
constexpr size_t kMostPrefetched = 6;
/// A decode loads all of a token's inputs at once. Larger blocks have too few registers for that.
constexpr int kMostDecodeThreads = 512;
/// The values of each thread that a decode's sums across warps exchange between two barriers.
constexpr int kDecodeScratchWords = 4;

/// An output, and the value that a step yields for it.
struct Yielded {
  OutputOp output;
  Value value;
  /// Whether it is computed in the steps rather than for a group, and whether it is a sum over
  /// tokens.
  bool isStepwise = false, isSummed = false;
};

class SerialEmitter : public TileEmitter {
public:
  SerialEmitter(KernelBuilder &kernel, const SerialSchedule &schedule, int mostSharedBytes)
      : TileEmitter(kernel), schedule(schedule), scan(schedule.scan), work(schedule.work),
        stateCount(scan.getInits().size()), stepLayout(schedule.stepLayout()),
        ahead(kernel, mostSharedBytes) {
    for (auto [value, result] : llvm::zip(scan.getYieldedOutputs(), scan.getOutputs())) {
      auto output = cast<OutputOp>(*result.user_begin());
      AxisSet has = axes.of(output.getDims());
      yields.push_back(
          {output, value, !schedule.isGrouped || (has & axes.tiled()).size() > 1, !has.has(kTime)});
    }
    // Shared memory holds the scratch words of sums across warps, then the values that are passed
    // in and out, then the operand of a `rec.apply`. ReadAhead appends its own buffers.
    scratchWords = isDecode() ? kDecodeScratchWords : 1;
    int offset = kF32Bytes * scratchWords * schedule.threads();
    for (Value value : llvm::concat<const Value>(schedule.passedIn, schedule.passedOut)) {
      offsets[value] = offset;
      offset += schedule.bufferBytes(value);
    }
    if (ApplyOp op = schedule.applied) {
      offsets[op] = offset;
      offset += kF32Bytes * schedule.extent(axes.axis(op.getAlong())) * schedule.dividedExtent();
    }
    kernel.frame.kernel.sharedBytes = offset;
  }

  void run() {
    locateBlock();
    // The loop carries the states that are not replayed, then the sums over tokens that the steps
    // add to, then those that each group adds to.
    Code::Values carried;
    for (size_t i = work.replayed; i < stateCount; ++i)
      carried.push_back(emit(scan.getInits()[i], layoutFor(axes.of(scan.getStates()[i]))));
    for (bool isStepwise : {true, false})
      for (Yielded &yield : yields)
        if (AxisSet has = axes.of(yield.output.getDims());
            yield.isSummed && yield.isStepwise == isStepwise)
          carried.push_back(splat(
              0, isStepwise ? layoutFor(has) : summingLayout(groupLayout(has | AxisSet{kTime}))));
    Value groups = b.ceilDiv(kernel.sequence.length, schedule.group);
    auto step = [&](Value iteration, ValueRange current) {
      return runIteration(iteration, groups, current);
    };
    if (isDecode())
      carried = decode(carried);
    else if (scan.getNumResults() != 0)
      carried = work.parallel ? scopedLoop(b.i32(0), groups, 1, carried, step)
                              : loopOverTokens(groups, schedule.group, carried, step);

    Value *next = carried.begin();
    for (Value result : scan.getFinalStates().drop_front(work.replayed))
      remember(result, *next++);
    SmallVector<std::pair<OutputOp, Value>> written;
    for (bool isStepwise : {true, false})
      for (Yielded &yield : yields)
        if (yield.isSummed && yield.isStepwise == isStepwise)
          written.emplace_back(yield.output,
                               isStepwise ? *next++ : reduce(tile::Combiner::Sum, *next++, kTime));
    for (auto output : kernel.frame.func.getOps<OutputOp>())
      if (!axes.of(output.getValue()).has(kTime) && !isSavedAtEdges(output))
        written.emplace_back(output, emit(output.getValue(), layoutFor(axes.of(output.getDims()))));
    // A final state may overwrite the initial one, which other threads may still have to read.
    gpu::BarrierOp::create(b);
    for (auto [output, tile] : written)
      write(output, tile);
  }

private:
  [[nodiscard]] bool isDecode() const {
    return schedule.isForDecode && !kernel.target.vulkan && work.span == 0 && !work.reverse &&
           !schedule.applied && schedule.threads() <= kMostDecodeThreads;
  }

  void locateBlock() {
    Frame &frame = kernel.frame;
    if (schedule.divided) {
      frame.kernel.gridMultiplier =
          llvm::divideCeil(kernel.sizeOf(*schedule.divided), schedule.extent(*schedule.divided));
      origins()[*schedule.divided] =
          b.mul(kernel.takeBlockIndex(b.i32(frame.kernel.gridMultiplier)),
                schedule.extent(*schedule.divided));
    }
    origins()[kHead] =
        b.mul(kernel.takeBlockIndex(b.ceilDiv(frame.headCount(), schedule.strip)), schedule.strip);
    kernel.sequence = frame.workItem(kernel.lastBlockIndex());
    frame.kernel.grid = {{frame.func.getHeadAxis().str(), schedule.strip}, frame.workItems()};
  }

  bool isSavedAtEdges(OutputOp output) { return !work.parallel && BoundTensor(output).isPerSpan(); }

  /// The first token is peeled off the loop, so that its loads are issued together with the
  /// state's. If the sequence is empty, the result of that step is discarded.
  Code::Values decode(Code::Values carried) {
    Value zero = b.i32(0), length = kernel.sequence.length;
    for (auto [kept, moved] : llvm::zip(carried, fullStep(zero, zero, {}, carried)))
      kept = b.select(splat(b.less(zero, length), tile::layoutOf(kept)), moved, kept);
    return scopedLoop(b.i32(1), length, 1, carried, [&](Value row, ValueRange current) {
      return fullStep(zero, row, {}, current);
    });
  }

  /// Runs `body` at the group of tokens that this iteration of the loop takes.
  void atGroup(Value iteration, Value groups, function_ref<void()> body) {
    Value first =
        b.mul(work.reverse ? b.sub(b.sub(groups, 1), iteration) : iteration, schedule.group);
    Value outer = std::exchange(origins()[kTime], first);
    llvm::SaveAndRestore span(kernel.sequence.span,
                              work.span == 0 || work.parallel
                                  ? kernel.sequence.span
                                  : b.add(kernel.sequence.span, b.div(first, work.span)));
    body();
    origins()[kTime] = outer;
  }

  Code::Values runIteration(Value iteration, Value groups, ValueRange current) {
    Code::Values next;
    if (schedule.isGrouped && kernel.target.has(kAsyncCopy) &&
        (!work.parallel || work.span > schedule.group))
      readAheadIteration = iteration;
    atGroup(iteration, groups, [&] { next = runGroup(current); });
    readAheadIteration = {};
    // Emitting the group has shown which tiles it reads. Now go back and insert their copies: for
    // the first group before the loop, and for each next group at the top of the loop's body.
    OpBuilder::InsertionGuard guard(b);
    auto request = [&](Value later) {
      b.when(b.less(later, groups),
             [&] { atGroup(later, groups, [&] { ahead.request(origins(), later); }); });
    };
    if (ahead.isUsed()) {
      b.setInsertionPoint(scopes.back().loop);
      request(b.i32(0));
      b.setInsertionPointToStart(iteration.getParentBlock());
      tile::CollectOp::create(b);
      request(b.add(iteration, 1));
    }
    if (schedule.isGrouped && (work.parallel || schedule.isTimeMajor)) {
      b.setInsertionPointToStart(iteration.getParentBlock());
      atGroup(b.add(iteration, 1), groups, [&] { prefetch(); });
    }
    return next;
  }

  Code::Values runGroup(ValueRange current) {
    Value first = origins()[kTime];
    Value count = b.min(b.sub(kernel.sequence.length, first), schedule.group);
    for (auto output : kernel.frame.func.getOps<OutputOp>())
      if (isSavedAtEdges(output))
        b.when(b.equal(b.rem(first, work.span), 0), [&] {
          write(output, current[cast<OpResult>(output.getValue()).getResultNumber()]);
        });
    Code::Values saved;
    for (int i = 0; i < work.replayed; ++i)
      saved.push_back(
          broadcast(readAhead(scan.getInits()[i], layoutFor(axes.of(scan.getInits()[i]))),
                    layoutFor(axes.of(scan.getStates()[i]))));

    inGroupLayout(first, [&] {
      Code::Values tiles;
      for (Value value : schedule.passedIn)
        tiles.push_back(emit(value, groupLayout(axes.of(value))));
      for (auto [value, tile] : llvm::zip(schedule.passedIn, tiles))
        tile::StoreOp::create(b, tile, bufferOf(value, 0), b.i32(0));
    });
    auto groupSums = static_cast<size_t>(
        llvm::count_if(yields, [](Yielded &x) { return x.isSummed && !x.isStepwise; }));
    Code::Values next(current.drop_back(groupSums));
    if (!schedule.stepwise.empty() || !schedule.passedIn.empty() || !schedule.isGrouped ||
        !next.empty()) {
      synchronize();
      // If a step's layout fits in one warp, the other warps would only repeat its work. They run
      // no steps, and help only with the group's phases.
      if (schedule.isGrouped && kernel.target.hasWholeWarps() &&
          llvm::none_of(stepLayout.getThreads().drop_front(kLaneBits),
                        [](tile::Digit x) { return x.axis; }))
        count = b.select(b.less(kernel.threadIndex(), kWarpSize), count, b.i32(0));
      next = work.replayed != 0 ? replay(first, count, saved, next)
                                : advance(first, count, next, /*isReplay=*/false);
      synchronize();
    }
    inGroupLayout(count, [&] { finishGroup(current.take_back(groupSums), next); });
    return next;
  }

  /// A tile that is read once for each group. It comes from ReadAhead if it can.
  Value readAhead(Value value, LayoutAttr layout) {
    Value tile = readAheadIteration && value.getDefiningOp<InputOp>()
                     ? ahead.receive(value, layout, origins(), readAheadIteration)
                     : Value();
    return tile ? tile : TileEmitter::produce(value, layout);
  }

  /// Prefetches into the cache those of the group's inputs that ReadAhead does not copy.
  void prefetch() {
    llvm::SetVector<Value> needed = schedule.passedIn;
    auto inputs = llvm::filter_to_vector(kernel.frame.func.getOps<InputOp>(), [&](InputOp x) {
      return axes.of(x).has(kTime) && (axes.of(x) & axes.tiled()).size() <= 1 && !ahead.covers(x);
    });
    if (inputs.size() <= kMostPrefetched)
      needed.insert_range(inputs);
    for (size_t i = 0; i < needed.size(); ++i) {
      Operation *op = needed[i].getDefiningOp();
      needed.insert_range(op->getOperands());
      if (AxisSet has = axes.of(needed[i]);
          isa<InputOp>(op) && has.has(kTime) && !ahead.covers(needed[i]))
        tile::PrefetchOp::create(b, kernel.window(BoundTensor(op), origins()), groupLayout(has));
    }
  }

  void synchronize() {
    if (schedule.isGrouped)
      gpu::BarrierOp::create(b);
  }

  /// Runs `body` in a group's layout, in a scope of its own so that its tiles are not kept in
  /// registers during the steps.
  ///
  /// A replay has no registers to spare even for the addresses that `body` computes, which LLVM
  /// would hoist out of the loop and ptxas would spill. To prevent that, the head's index has the
  /// sign bit of `nonNegative` added to it. That is always zero, but it varies with the loop as far
  /// as LLVM can tell.
  void inGroupLayout(Value nonNegative, function_ref<void()> body) {
    llvm::SaveAndRestore phase(isInGroup, true);
    scoped([&] {
      if (work.replayed != 0)
        origins()[kHead] = b.add(origins()[kHead], b.shiftRight(nonNegative, 31));
      body();
    });
  }

  /// Computes and writes the outputs that follow the steps, and appends the updated `sums` to
  /// `next`.
  void finishGroup(ValueRange sums, Code::Values &next) {
    SmallVector<std::pair<OutputOp, Value>> written;
    for (Yielded &yield : yields) {
      if (yield.isStepwise)
        continue;
      AxisSet has = axes.of(yield.output.getDims()) | AxisSet{kTime};
      // An output that comes straight from a buffer can be loaded in any layout, so it takes the
      // one that coalesces its own stores.
      bool isByRows = !yield.isSummed && schedule.passedOut.contains(yield.value) &&
                      BoundTensor(yield.output).binding.getUnitAxis() != kTimeAxis;
      Value tile =
          emit(yield.value, isByRows ? project(schedule.rowLayout(has), has) : groupLayout(has));
      if (!yield.isSummed) {
        written.emplace_back(yield.output, tile);
        continue;
      }
      next.push_back(addOwnTokens(sums.front(), fillPadding(tile, kTime, 0)));
      sums = sums.drop_front();
    }
    for (auto [output, tile] : written)
      write(output, tile);
  }

  /// How many steps are unrolled. It is a power of two.
  [[nodiscard]] int unrolling() const {
    int64_t held = std::max<int64_t>(1, schedule.registers) * std::max(work.replayed, 1);
    if (!schedule.isGrouped && work.replayed == 0)
      return 1;
    auto ops = static_cast<int64_t>(ScanOp(scan).getBody()->getOperations().size());
    int64_t tokens = std::min(
        {kUnrolledRegisters / held, kUnrolledOps / ops, kMostUnrolled, int64_t{schedule.group}});
    return static_cast<int>(llvm::bit_floor<uint64_t>(std::max<int64_t>(tokens, 1)));
  }

  /// Runs the first `count` steps of the group that starts at token `first`: an unrolled loop, and
  /// then one for the remainder. With `isReplay`, only the replayed states are updated, and `count`
  /// is a multiple of the unrolling.
  Code::Values advance(Value first, Value count, Code::Values carried, bool isReplay) {
    int tokens = unrolling();
    Value rounded = b.bitAnd(count, -tokens);
    auto run = [&](Value from, Value to, int step) {
      carried = scopedLoop(from, to, step, carried, [&](Value row, ValueRange current) {
        Code::Values moved(current);
        for (int i = 0; i < step; ++i) {
          if (isReplay) {
            moved = replayStep(first, b.add(row, i), moved);
          } else {
            Value at = work.reverse ? b.sub(b.sub(count, row), i + 1) : b.add(row, i);
            moved = fullStep(first, at, /*replayed=*/{}, moved, step);
          }
        }
        flushStores();
        return moved;
      });
    };
    run(b.i32(0), rounded, tokens);
    if (tokens > 1 && !isReplay)
      run(rounded, count, 1);
    return carried;
  }

  /// Takes a span from its end, n = unrolling() tokens at a time. For each n tokens, it replays the
  /// forward states from `saved` up to them, keeps the states of those n in registers, and runs
  /// their steps in reverse. A span of L tokens thus costs about L² / 2n replayed steps, and no
  /// memory. Tokens past the last multiple of n come first, one at a time.
  Code::Values replay(Value first, Value count, const Code::Values &saved, Code::Values carried) {
    int tokens = unrolling();
    auto run = [&](Value from, Value to, int step) {
      carried = scopedLoop(from, to, step, carried, [&](Value index, ValueRange current) {
        Value row = b.sub(b.sub(b.add(from, to), index), step), aligned = b.bitAnd(row, -tokens);
        SmallVector<Code::Values> history{advance(first, aligned, saved, /*isReplay=*/true)};
        if (step < tokens)
          history[0] = scopedLoop(aligned, row, 1, history[0], [&](Value at, ValueRange states) {
            return replayStep(first, at, states);
          });
        for (int i = 1; i < step; ++i)
          history.push_back(replayStep(first, b.add(row, i - 1), history.back()));
        Code::Values moved(current);
        for (int i = step - 1; i >= 0; --i) {
          moved = fullStep(first, b.add(row, i), history[i], moved, step);
          flushStores();
        }
        return moved;
      });
    };
    Value rounded = b.bitAnd(count, -tokens);
    if (tokens > 1)
      run(rounded, count, 1);
    run(b.i32(0), rounded, tokens);
    return carried;
  }

  void atToken(Value first, Value row, ValueRange states, function_ref<void()> body) {
    scoped([&] {
      origins()[kTime] = b.add(first, row);
      tokenRow = row;
      for (auto [state, tile] : llvm::zip(scan.getStates(), states))
        remember(state, tile);
      body();
    });
  }

  Code::Values replayStep(Value first, Value row, ValueRange states) {
    Code::Values next;
    atToken(first, row, states, [&] {
      for (auto [value, tile] : llvm::zip(scan.getNextStates(), states))
        next.push_back(emit(value, tile::layoutOf(tile)));
    });
    return next;
  }

  /// The step at token `first + row`, with its outputs. It is one of `tokens` steps that are
  /// unrolled.
  Code::Values fullStep(Value first, Value row, ValueRange replayed, ValueRange carried,
                        int tokens = 1) {
    Code::Values states(replayed), next;
    llvm::append_range(states, carried);
    atToken(first, row, states, [&] {
      // Load every input first. The compiler cannot move a load above the barrier of a sum across
      // warps, so their latencies would otherwise add up.
      for (auto input : kernel.frame.func.getOps<InputOp>())
        if (isDecode() && axes.of(input).has(kTime))
          emit(input, layoutFor(axes.of(input)));
      for (size_t i = replayed.size(); i < stateCount; ++i)
        next.push_back(emit(scan.getNextStates()[i], tile::layoutOf(states[i])));
      for (Yielded &yield : yields) {
        if (!yield.isStepwise)
          continue;
        Value tile = emit(yield.value, layoutFor(axes.of(yield.output.getDims())));
        if (yield.isSummed)
          next.push_back(b.addf(carried[next.size()], tile));
        else
          write(yield.output, tile);
      }
      for (Value value : schedule.passedOut)
        passOut(value, tokens);
    });
    return next;
  }

  /// Queues the store of a value that the step passes out.
  ///
  /// A sum that the step itself does not need is made more cheaply than by a full reduction. Each
  /// thread adds its own terms, and the lanes then do a reduce-scatter, which leaves different
  /// totals in different lanes and takes fewer shuffles. If one token has fewer totals than there
  /// are lanes, the partial sums of a few unrolled tokens are collected and scattered together.
  /// Warps do not combine their sums at all; see SerialSchedule::partsOf.
  void passOut(Value value, int tokens) {
    auto sum = value.getDefiningOp<ContractOp>();
    Value tile = recall(value, layoutFor(axes.of(value))), part = b.i32(0);
    if (tile || !sum) {
      pendingStores.emplace_back(emit(value, layoutFor(axes.of(value))),
                                 rowsOf(value, tokenRow, 1));
      return;
    }
    Axis axis = axes.axis(sum.getAxis());
    StringAttr name = kernel.nameOf(axis);
    LayoutAttr layout = layoutFor(axes.of(value) | AxisSet{axis});
    ArrayRef<tile::Digit> threads = layout.getThreads();
    if (schedule.partsOf(value) > 1) {
      threads = threads.take_front(kLaneBits);
      part = b.shiftRight(kernel.threadIndex(), kLaneBits);
    }
    SmallVector<tile::Digit> registers(layout.without(name).getRegisters());
    Code::Values &held = unsummed[value];
    held.insert(work.reverse ? held.begin() : held.end(),
                renamed(sumOwn(termsOf(sum, layout), axis), registers, threads));
    int lanes = 1 << llvm::count_if(threads.take_front(kLaneBits),
                                    [&](tile::Digit x) { return x.axis == name; });
    auto count = static_cast<int>(held.size());
    if (count < std::min(tokens, lanes / std::gcd(lanes, layout.without(name).registerCount())))
      return;
    registers.push_back({kernel.nameOf(kTime), count, 1});
    tile = b.make<tile::SpliceOp>(
        LayoutAttr::of(b.getContext(), registers, threads).tileOf(b.getF32Type()),
        std::exchange(held, {}), axes.name(kTime), 0);
    Value row = work.reverse ? tokenRow : b.sub(tokenRow, count - 1);
    pendingStores.emplace_back(scatteredSum(tile, axis),
                               rowsOf(value, b.add(b.mul(part, schedule.group), row), count));
  }

  /// ptxas moves no load from shared memory above a store to it. Stores are therefore held back
  /// until the last of the unrolled steps, so that those steps can overlap.
  void flushStores() {
    for (auto [tile, buffer] : std::exchange(pendingStores, {}))
      tile::StoreOp::create(b, tile, buffer, b.i32(0));
  }

  /// A view of `rows` rows of the value's buffer. A row is a token, and part p of a sum starts at
  /// row p · group.
  Value rowsOf(Value value, Value first, int rows) {
    SmallVector<Axis> inner = (axes.of(value) & axes.tiled()).list();
    StringAttr none = b.getStringAttr("");
    int pitch = schedule.pitch(axes.of(value));
    auto type = BufferType::get(
        b.getContext(), b.getF32Type(), rows == 1 ? none : kernel.nameOf(kTime), rows,
        inner.empty() ? none : kernel.nameOf(inner[0]), schedule.columns(axes.of(value)), pitch);
    return b.make<tile::ViewOp>(type, b.add(b.mul(first, kF32Bytes * pitch), offsets[value]));
  }
  Value bufferOf(Value value, int part) {
    return rowsOf(value, b.i32(int64_t{part} * schedule.group), schedule.group);
  }

  LayoutAttr groupLayout(AxisSet has) { return project(schedule.groupLayout(has), has); }

  /// y[i] = Σ_j matrix[i, j] x[j]. A thread has one i and needs every x[j], so x goes through
  /// shared memory.
  Value apply(ApplyOp op, LayoutAttr layout) {
    // The loads of matrix entries that each thread has in flight.
    constexpr int kColumnsAtOnce = 64;
    Axis rows = axes.axis(op.getAlong()), columns = axes.axis(op.getAxis());
    StringAttr none = b.getStringAttr(""),
               other = schedule.divided ? kernel.nameOf(*schedule.divided) : none;
    int width = schedule.dividedExtent(), start = offsets[op];
    auto view = [&](StringAttr axis, int count, Value offset) {
      return b.make<tile::ViewOp>(
          BufferType::get(b.getContext(), b.getF32Type(), axis, count, other, width, width),
          offset);
    };
    Value operand = emit(op.getInput(), layout);
    gpu::BarrierOp::create(b);
    tile::StoreOp::create(b, operand,
                          view(kernel.nameOf(rows), schedule.extent(rows), b.i32(start)), b.i32(0));
    gpu::BarrierOp::create(b);

    LayoutAttr ofColumn = project(layout, {rows}), ofRow = layout.without(kernel.nameOf(rows));
    int step = std::gcd(kernel.sizeOf(columns), kColumnsAtOnce);
    auto addColumns = [&](Value first, ValueRange sums) {
      Code::Values entries;
      for (int i = 0; i < step; ++i) {
        origins()[columns] = b.add(first, i);
        Value window = kernel.window(BoundTensor(op.getMatrix().getDefiningOp()), origins(),
                                     /*isAligned=*/false);
        entries.push_back(b.make<tile::ReadOp>(ofColumn.tileOf(b.getF32Type()), window));
      }
      Value sum = sums[0];
      for (int i = 0; i < step; ++i) {
        Value buffer = view(none, 1, b.add(b.mul(b.add(first, i), kF32Bytes * width), start));
        Value row = b.make<tile::LoadOp>(ofRow.tileOf(b.getF32Type()), buffer, b.i32(0));
        Value entry = broadcast(entries[i], layout);
        sum = b.addf(sum, b.mulf(entry, broadcast(row, layout)));
      }
      return Code::Values{sum};
    };
    return scopedLoop(b.i32(0), kernel.sizeOf(columns), step, splat(0, layout), addColumns)[0];
  }

  Value produce(Value value, LayoutAttr layout) override {
    if (auto op = value.getDefiningOp<ApplyOp>())
      return apply(op, layout);
    auto load = [&](Value buffer, LayoutAttr as) {
      return b.make<tile::LoadOp>(as.tileOf(b.getF32Type()), buffer, b.i32(0));
    };
    if (!isInGroup && schedule.passedIn.contains(value))
      return load(rowsOf(value, tokenRow, 1), layout);
    if (isInGroup && axes.of(value).has(kTime) && value.getDefiningOp<InputOp>() &&
        !schedule.passedOut.contains(value))
      return readAhead(value, layout);
    if (!isInGroup || !schedule.passedOut.contains(value))
      return TileEmitter::produce(value, layout);
    Value total = load(bufferOf(value, 0), layout);
    for (int part = 1; part < schedule.partsOf(value); ++part)
      total = b.addf(total, load(bufferOf(value, part), layout));
    return total;
  }

  LayoutAttr layoutFor(AxisSet has) override {
    return isInGroup ? groupLayout(has) : project(stepLayout, has);
  }
  size_t scopeFor(Value value) override {
    bool varies = axes.of(value).has(kTime) || (isInGroup && !isHoistable(value));
    return varies ? scopes.size() - 1 : 0;
  }
  /// Whether a value without T can be computed before the loop. One that depends on what the steps
  /// pass out cannot.
  bool isHoistable(Value value) {
    if (auto found = hoistable.find(value); found != hoistable.end())
      return found->second;
    bool result =
        !schedule.passedOut.contains(value) &&
        llvm::all_of(value.getDefiningOp()->getOperands(), [&](Value x) { return isHoistable(x); });
    return hoistable[value] = result;
  }
  bool isPadded(Axis axis) override {
    if (axis == kHead && schedule.hasWholeStrips)
      return false;
    return axis < kFirstFeature ||
           (isInGroup ? schedule.columns({axis}) : schedule.extent(axis)) != kernel.sizeOf(axis);
  }

  const SerialSchedule &schedule;
  ScanOp scan;
  const plan::Work &work;
  size_t stateCount;
  LayoutAttr stepLayout;
  SmallVector<Yielded> yields;
  /// Where each buffer starts in shared memory, in bytes.
  DenseMap<Value, int> offsets;
  DenseMap<Value, bool> hoistable;
  /// Whether tiles are now being emitted for a whole group, rather than for a step.
  bool isInGroup = false;
  /// The current step's place in its group.
  Value tokenRow;
  /// Each tile with its buffer, until flushStores.
  SmallVector<std::pair<Value, Value>> pendingStores;
  /// For each sum that is passed out, a thread's partial sums at the last few tokens, in token
  /// order.
  DenseMap<Value, Code::Values> unsummed;
  ReadAhead ahead;
  /// The loop's induction variable if inputs are read ahead, and otherwise null.
  Value readAheadIteration;
};

} // namespace

LogicalResult emitSerial(plan::VariantOp variant, plan::SerialAttr attribute,
                         const Target &target) {
  std::optional<SerialSchedule> schedule = SerialSchedule::of(variant.getFunction(), attribute);
  if (!schedule || schedule->threads() > target.mostThreads)
    return variant.emitOpError("has a schedule that does not suit its step and the target");
  KernelBuilder kernel(variant, kernelName(variant, "serial"), schedule->threads(), target);
  int mostBytes =
      SerialSchedule::mostSharedBytes(static_cast<int>(variant.getBlocksPerSm()), target);
  SerialEmitter(kernel, *schedule, mostBytes).run();
  return kernel.finish();
}

} // namespace recurc::emit
