// The diagonal kernel. schedule/DiagonalSchedule.h describes its tiles. It reads each input once,
// and computes every value for a whole tile at a time. For a group of states, that takes five
// steps, each of which uses the maps of StateMap.h:
//
//   1. Each thread composes the maps of its run of tokens.
//   2. The runs of a warp are composed by shuffles, which gives the map of the warp's *part* of the
//      tile, and for each thread the map of the runs before its own.
//   3. The parts' maps go to shared memory.
//   4. Every thread applies those in turn to the states at the tile's start. It keeps the states at
//      its own part's start, and those at the tile's end.
//   5. It applies the map of the runs before its own, and then that of each of its tokens.
//
// In a backward pass, the replayed states go forwards through each tile, from the value that was
// saved for it, and their adjoints go backwards.
#include "lowering/emit/Kernels.h"
#include "lowering/emit/ReadAhead.h"
#include "lowering/emit/TileEmitter.h"
#include "lowering/emit/diagonal/StateMap.h"
#include "lowering/schedule/DiagonalSchedule.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {
namespace {

using schedule::DiagonalSchedule;
using tile::Digit;

class DiagonalEmitter : public TileEmitter {
public:
  /// Inputs are read ahead only while the kernel stays within `mostSharedBytes`.
  DiagonalEmitter(KernelBuilder &kernel, const DiagonalSchedule &schedule, int mostSharedBytes)
      : TileEmitter(kernel), schedule(schedule), scan(schedule.scan), work(schedule.work),
        ahead(kernel, mostSharedBytes - schedule.sharedBytes()) {
    kernel.function->setAttr(tile::kStepAddressesAttribute, b.getUnitAttr());
    for (Value result : scan.getOutputs()) {
      auto output = cast<OutputOp>(*result.user_begin());
      (axes.of(output.getDims()).has(kTime) ? perToken : summed).push_back(output);
    }
  }

  void run() {
    std::optional<Axis> divided = schedule.step.divided;
    locateBlock(divided, divided ? schedule.extent(*divided) : 1);
    // The loop carries the states that are not replayed, and then the sums over tokens.
    Code::Values carried;
    for (size_t i = work.replayed; i < scan.getInits().size(); ++i)
      carried.push_back(emit(scan.getInits()[i], layoutFor(axes.of(scan.getFinalStates()[i]))));
    for (OutputOp output : summed)
      carried.push_back(splat(0, summingLayout(layoutOfTokens(output))));
    Value tiles = b.ceilDiv(kernel.sequence.length, schedule.tokens());
    auto iterate = [&](Value number, ValueRange now) { return runIteration(number, tiles, now); };
    carried = work.parallel ? scopedLoop(b.i32(0), tiles, 1, carried, iterate)
                            : loopOverTokens(tiles, schedule.tokens(), carried, iterate);

    for (auto [result, tile] : llvm::zip(scan.getFinalStates().drop_front(work.replayed), carried))
      remember(result, tile);
    SmallVector<std::pair<OutputOp, Value>> sums;
    for (auto [output, sum] : llvm::zip(summed, ArrayRef(carried).take_back(summed.size())))
      sums.emplace_back(output, reduce(tile::Combiner::Sum, sum, kTime));
    writeAfterLoop(sums);
  }

private:
  LayoutAttr layoutFor(AxisSet has) override { return schedule.layout(has); }
  LayoutAttr layoutOfTokens(OutputOp output) {
    return layoutFor(axes.of(output.getDims()) | AxisSet{kTime});
  }
  size_t scopeFor(Value value) override {
    return axes.of(value).has(kTime) ? scopes.size() - 1 : 0;
  }
  bool isPadded(Axis axis) override {
    return axis < kFirstFeature || kernel.sizeOf(axis) % schedule.extent(axis) != 0;
  }
  Value produce(Value value, LayoutAttr layout) override {
    return axes.of(value).has(kTime) ? readAhead(value, layout)
                                     : TileEmitter::produce(value, layout);
  }
  /// A value that changes from tile to tile. If it is an input, it was copied during the last one.
  Value readAhead(Value value, LayoutAttr layout) {
    auto input = value.getDefiningOp<InputOp>();
    if (input && schedule.isStaged(input))
      return stage(read(BoundTensor(input), schedule.rowLayout(input)), input, layout);
    // Threads that take whole tokens have many loads in flight anyway.
    if (!input || schedule.takesWholeTokens())
      return TileEmitter::produce(value, layout);
    // Lanes that load one address share the access, but each would copy it for itself.
    bool isShared = llvm::any_of(layout.getThreads().take_front(tile::kLaneBits),
                                 [](Digit bit) { return !bit.axis; });
    if (kernel.target.has(kAsyncCopy) && !isShared)
      if (Value tile = ahead.receive(value, layout, origins(), iteration))
        return tile;
    prefetched.emplace_back(value, layout);
    return TileEmitter::produce(value, layout);
  }

  /// Changes the layout of a tensor's tile, through shared memory.
  Value stage(Value tile, Operation *tensor, LayoutAttr layout) {
    BufferType type = schedule.stagingType(tensor);
    Value &buffer = staging[type];
    if (!buffer)
      buffer = kernel.allocate(type);
    tile::StoreOp::create(b, tile, buffer, b.i32(0));
    return b.make<tile::LoadOp>(layout.tileOf(b.getF32Type()), buffer, b.i32(0));
  }

  //===--- The loop over tiles ---===//

  Code::Values runIteration(Value number, Value tiles, ValueRange current) {
    auto atTile = [&](Value later, function_ref<void()> body) {
      Value index = work.reverse ? b.sub(b.sub(tiles, 1), later) : later;
      Value outer = std::exchange(origins()[kTime], b.mul(index, schedule.tokens()));
      llvm::SaveAndRestore span(kernel.sequence.span);
      if (work.replayed != 0)
        kernel.sequence.span = b.add(kernel.sequence.span, index);
      body();
      origins()[kTime] = outer;
    };
    iteration = number;
    Code::Values next;
    atTile(number, [&] { next = runTile(current); });
    ahead.insertRequests(number, [&](Value later) {
      b.when(b.less(later, tiles), [&] { atTile(later, [&] { requestTile(later); }); });
    });
    // What cannot be copied is at least brought into the cache.
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPointToStart(number.getParentBlock());
    Value following = b.add(number, 1);
    b.when(b.less(following, tiles), [&] {
      atTile(following, [&] {
        for (auto [input, layout] : prefetched)
          tile::PrefetchOp::create(b, kernel.window(BoundTensor(input.getDefiningOp()), origins()),
                                   layout);
      });
    });
    return next;
  }

  /// Checking each token against the sequence's end takes more instructions than its copy. So only
  /// a short last tile does that.
  void requestTile(Value number) {
    auto request = [&](AxisSet inside) {
      llvm::SaveAndRestore bounds(kernel.inside, inside);
      ahead.request(ahead.windowsAt(origins()), number);
    };
    Value end = b.add(origins()[kTime], schedule.tokens());
    b.when(b.less(kernel.sequence.length, end), [&] { request({}); }, [&] { request({kTime}); });
  }

  Code::Values runTile(ValueRange current) {
    Code::Values states;
    for (auto [init, final] :
         llvm::zip(scan.getInits().take_front(work.replayed), scan.getFinalStates()))
      states.push_back(
          broadcast(readAhead(init, layoutFor(axes.of(init))), layoutFor(axes.of(final))));
    llvm::append_range(states, current.drop_back(summed.size()));
    // No load can move above a barrier, so the latencies of those that were not copied would add
    // up.
    for (auto input : kernel.frame.func.getOps<InputOp>())
      if (AxisSet has = axes.of(input); has.has(kTime) && (has & axes.tiled()).empty())
        emit(input, layoutFor(has));
    for (const DiagonalGroup &group : schedule.step.groups)
      advance(group, states);

    Code::Values next(llvm::drop_begin(states, work.replayed));
    for (auto [output, sum] : llvm::zip(summed, current.take_back(summed.size()))) {
      Value terms = emit(yieldedFor(output), layoutOfTokens(output));
      next.push_back(addOwnTokens(sum, fillPadding(terms, kTime, 0)));
    }
    // An output may overwrite an input, so all are computed before any is written.
    auto tiles = llvm::map_to_vector(perToken, [&](OutputOp x) { return tileOf(x); });
    for (auto [output, tile] : llvm::zip(perToken, tiles))
      write(output,
            schedule.isStaged(output) ? stage(tile, output, schedule.rowLayout(output)) : tile);
    return next;
  }

  /// An output's tile. A sum that only goes to memory takes fewer shuffles if each lane ends up
  /// with different totals.
  Value tileOf(OutputOp output) {
    auto sum = yieldedFor(output).getDefiningOp<ContractOp>();
    if (!sum || !sum->hasOneUse() || !axes.of(sum).has(kTime) || schedule.lanes > kWarpSize ||
        axes.of(output.getDims()).features() != axes.of(sum).features() ||
        kernel.frame.func.stripHeads() > 1)
      return emit(yieldedFor(output), layoutOfTokens(output));
    Axis axis = axes.axis(sum.getAxis());
    return scatteredSum(termsOf(sum, layoutFor({kTime, axis})), axis);
  }

  //===--- One group of states ---===//

  /// Takes the group's `states` through the tile, and records their values at each token.
  void advance(const DiagonalGroup &group, Code::Values &states) {
    Value first = scan.getStates()[group.states.front()];
    LayoutAttr layout = layoutFor(axes.of(first)), ofState = layout.without(kernel.nameOf(kTime));
    bool isReverse = work.reverse && std::cmp_greater_equal(group.states.front(), work.replayed);
    StateMaps maps(b, group);
    StateMap all = maps.ofTokens(
        scan, [&](Value x) { return emit(x, layout); }, layout.tileOf(b.getF32Type()));
    // The tokens past the sequence's end change nothing.
    for (auto [tile, number] : llvm::zip(all, maps.identity()))
      tile = fillPadding(tile, kTime, number);
    SmallVector<StateMap> ofTokens = slice(all, kernel.nameOf(kTime), ofState, isReverse);

    StateMap total = ofTokens.front();
    for (const StateMap &later : llvm::drop_begin(ofTokens))
      total = maps.compose(later, total);
    std::optional<StateMap> before = composeRuns(maps, total, ofState, isReverse);

    auto carried = llvm::map_to_vector(group.states, [&](unsigned index) {
      return renamed(states[index], ofState.getRegisters(), {});
    });
    Code::Values own = carried;
    Value ownPart = b.div(kernel.threadIndex(), schedule.threads / schedule.parts());
    // A running sum's weight is 1 for any tokens, so only its offsets need to be shared.
    StateAnalysis ofGroup(scan, group.states);
    bool isSum =
        group.semiring == Semiring::Sum && group.states.size() == 1 && !group.mayDrop &&
        llvm::all_of(ofGroup.pathToNext(), [&](Operation *x) { return ofGroup.onlyAdds(x); });
    SmallVector<StateMap> ofParts =
        shareParts(isSum ? StateMap{total.front()} : total, ofState, isReverse);
    for (auto [i, map] : llvm::enumerate(ofParts)) {
      if (isSum)
        map.push_back(splat(1, tile::layoutOf(map.front())));
      size_t part = isReverse ? schedule.parts() - 1 - i : i;
      saveAtEdge(group, carried, ofState, static_cast<int>(part) * schedule.partTokens());
      own = choose(b.equal(ownPart, part), carried, own);
      carried = maps.apply(map, carried);
    }

    SmallVector<Code::Values> history{before ? maps.apply(*before, own) : own};
    for (const StateMap &map : ofTokens)
      history.push_back(maps.apply(map, history.back()));
    for (auto [i, index] : llvm::enumerate(group.states)) {
      states[index] = renamed(carried[i], ofState.getRegisters(), ofState.getThreads());
      remember(scan.getStates()[index], join(ArrayRef(history).drop_back(), i, layout, isReverse));
      if (Value next = scan.getNextStates()[index];
          axes.of(next) == axes.of(first) && !recall(next, layout))
        remember(next, join(ArrayRef(history).drop_front(), i, layout, isReverse));
    }
  }

  /// Saves the group's states for a backward pass, if a span starts at this token of the tile.
  void saveAtEdge(const DiagonalGroup &group, ValueRange states, LayoutAttr ofState, int token) {
    if (work.span == 0 || work.parallel || work.replayed != 0 || token % work.span != 0)
      return;
    Value first = b.add(origins()[kTime], token);
    Value isEdge =
        b.bitAnd(b.less(first, kernel.sequence.length), b.equal(b.rem(first, work.span), 0));
    b.when(isEdge, [&] {
      llvm::SaveAndRestore span(kernel.sequence.span,
                                b.add(kernel.sequence.span, b.div(first, work.span)));
      for (auto [index, tile] : llvm::zip(group.states, states))
        for (Operation *user : scan.getResult(index).getUsers())
          if (auto output = dyn_cast<OutputOp>(user); output && isSavedAtEdges(output))
            write(output, renamed(tile, ofState.getRegisters(), ofState.getThreads()));
    });
  }

  /// A butterfly over the runs of a warp. `total` starts as the map of the thread's run, and ends
  /// as that of all of them. Returns the map of the runs that come before the thread's, if any can.
  std::optional<StateMap> composeRuns(StateMaps &maps, StateMap &total, LayoutAttr ofState,
                                      bool isReverse) {
    StringAttr lane = b.getStringAttr("lane");
    SmallVector<Digit> lanes;
    for (int bit = 1; bit < kWarpSize; bit *= 2)
      lanes.push_back({lane, 2, bit});
    LayoutAttr ofThread = tile::layoutOf(total.front());
    auto identity =
        llvm::map_to_vector(maps.identity(), [&](double x) { return splat(x, ofThread); });
    std::optional<StateMap> before;
    for (int distance = schedule.lanes; distance < kWarpSize; distance *= 2) {
      StateMap other = llvm::map_to_vector(total, [&](Value tile) {
        Value moved = b.make<tile::ExchangeOp>(renamed(tile, ofState.getRegisters(), lanes),
                                               lane.getValue(), distance);
        return renamed(moved, ofState.getRegisters(), {});
      });
      Value isSecond = b.equal(b.bitAnd(kernel.threadIndex(), distance), isReverse ? 0 : distance);
      before = before ? choose(isSecond, maps.compose(*before, other), *before)
                      : choose(isSecond, other, identity);
      StateMap later = choose(isSecond, total, other);
      total = maps.compose(later, choose(isSecond, other, total));
    }
    return before;
  }

  /// Gives every thread the maps of all parts, in the order in which the states pass through them.
  SmallVector<StateMap> shareParts(const StateMap &total, LayoutAttr ofState, bool isReverse) {
    int parts = schedule.parts();
    if (parts == 1)
      return {total};
    StringAttr part = b.getStringAttr("part");
    SmallVector<Digit> writers(ofState.getThreads()), held(ofState.getRegisters());
    for (int bit = 0; 1 << bit < parts; ++bit)
      writers[llvm::Log2_32(schedule.threads / parts) + bit] = {part, 2, 1 << bit};
    held.push_back({part, parts, 1});
    SmallVector<StringAttr> channels = ofState.axes();
    StringAttr columns = channels.empty() ? b.getStringAttr("") : channels.front();
    int width = ofState.extent(columns);
    auto type = BufferType::get(b.getContext(), b.getF32Type(), part, parts, columns, width, width);

    Code::Values buffers;
    for (Value tile : total) {
      buffers.push_back(kernel.allocate(type));
      tile::StoreOp::create(b, renamed(tile, ofState.getRegisters(), writers), buffers.back(),
                            b.i32(0));
    }
    Type loaded = LayoutAttr::of(b.getContext(), held, ofState.getThreads()).tileOf(b.getF32Type());
    StateMap all = llvm::map_to_vector(
        buffers, [&](Value buffer) { return b.make<tile::LoadOp>(loaded, buffer, b.i32(0)); });
    return slice(all, part, ofState, isReverse);
  }

  //===--- A thread's own elements, as tiles without threads ---===//

  /// The map at each of the thread's positions along an axis.
  SmallVector<StateMap> slice(const StateMap &map, StringAttr axis, LayoutAttr ofState,
                              bool isReverse) {
    auto ofThread = [&](LayoutAttr x) {
      return LayoutAttr::get(x.getContext(), x.getRegisters(), {});
    };
    LayoutAttr whole = ofThread(tile::layoutOf(map.front()));
    SmallVector<StateMap> slices(whole.extent(axis));
    for (Value tile : map) {
      Value own = renamed(tile, whole.getRegisters(), {});
      for (auto [position, slice] : llvm::enumerate(slices))
        slice.push_back(b.make<tile::SpliceOp>(ofThread(ofState).tileOf(b.getF32Type()), own,
                                               axis.getValue(), position));
    }
    if (isReverse)
      std::ranges::reverse(slices);
    return slices;
  }

  /// The inverse along T, for one of the states in each entry of `history`.
  Value join(ArrayRef<Code::Values> history, size_t which, LayoutAttr layout, bool isReverse) {
    auto slices = llvm::map_to_vector(history, [&](const Code::Values &x) { return x[which]; });
    if (isReverse)
      std::ranges::reverse(slices);
    Type own = LayoutAttr::get(b.getContext(), layout.getRegisters(), {}).tileOf(b.getF32Type());
    return renamed(b.make<tile::SpliceOp>(own, slices, kTimeAxis, 0), layout.getRegisters(),
                   layout.getThreads());
  }

  Code::Values choose(Value condition, const Code::Values &first, const Code::Values &second) {
    Value mask = splat(condition, tile::layoutOf(first.front()));
    Code::Values chosen;
    for (auto [x, y] : llvm::zip(first, second))
      chosen.push_back(b.select(mask, x, y));
    return chosen;
  }

  const DiagonalSchedule &schedule;
  ScanOp scan;
  const plan::Work &work;
  /// The outputs that have an entry for each token, and those that are sums over the tokens.
  SmallVector<OutputOp> perToken, summed;
  ReadAhead ahead;
  /// The inputs that `ahead` does not copy.
  SmallVector<std::pair<Value, LayoutAttr>> prefetched;
  /// The buffers of `stage`. Tensors of one shape take turns in one.
  DenseMap<Type, Value> staging;
  /// The loop's induction variable.
  Value iteration;
};

} // namespace

LogicalResult emitDiagonal(plan::VariantOp variant, plan::DiagonalAttr attribute,
                           const Target &target) {
  std::optional<DiagonalSchedule> schedule =
      DiagonalSchedule::of(variant.getFunction(), attribute, target);
  if (!schedule)
    return variant.emitOpError("has a schedule that does not suit its step and the target");
  KernelBuilder kernel(variant, kernelName(variant, "diagonal"), schedule->threads, target);
  int mostBytes = std::min(target.sharedBytes,
                           target.sharedBytesFor(static_cast<int>(variant.getBlocksPerSm())));
  DiagonalEmitter(kernel, *schedule, mostBytes).run();
  return kernel.finish();
}

} // namespace recurc::emit
