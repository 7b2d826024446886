// The outline of a panel kernel: which stored values it computes before its loop, for each token
// and after the loop, and in which order.
#include "lowering/emit/Kernels.h"
#include "lowering/emit/panels/PanelEmitter.h"
#include "lowering/support/Types.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {

using schedule::PanelSchedule;

PanelEmitter::PanelEmitter(KernelBuilder &kernel, const PanelSchedule &schedule)
    : TileEmitter(kernel), schedule(schedule), scan(schedule.scan), work(kernel.frame.work) {
  scratchWords = schedule::kPanelScratchWords;
  // Each stored value has a few addresses, which fit in registers only while the values are few. A
  // carried state leaves half as many registers for them.
  constexpr size_t kMostValuesWithHoisting = 48;
  if (schedule.stored.size() > kMostValuesWithHoisting / (schedule.carried.state ? 2 : 1))
    kernel.function->setAttr(tile::kSaveRegistersAttribute, b.getUnitAttr());
}

void PanelEmitter::run() {
  locateBlock(std::nullopt, 1);
  for (Axis axis : axes.allFeatures().list())
    if (!isPadded(axis))
      kernel.inside = kernel.inside | AxisSet{axis};
  locateStorage();
  initialize();
  runTokens();
  for (auto [final, state] : llvm::zip(scan.getFinalStates(), scan.getStates())) {
    if (state != schedule.carried.state)
      places[final] = Place(places[state]);
    else if (places.contains(final))
      runTasks({{.place = places[final], .loaded = carried}});
  }
  SmallVector<Task> tasks;
  for (auto output : kernel.frame.func.getOps<OutputOp>())
    if (!axes.of(output.getDims()).has(kTime) && !isSavedAtEdges(output))
      tasks.push_back(writing(output, output.getValue()));
  runTasks(tasks, [&](Value x) {
    Operation *op = x.getDefiningOp();
    return op != nullptr && op->getBlock() == scan->getBlock() && scan->isBeforeInBlock(op);
  });
}

void PanelEmitter::locateStorage() {
  if (schedule.scratchBytes != 0)
    scratch = kernel.scratch(schedule.scratchBytes);
  StringAttr none = b.getStringAttr("");
  for (const auto &[value, storage] : schedule.stored) {
    if (!storage.isShared) {
      places[value] = {&storage, scratch, b.i32(storage.offset)};
      continue;
    }
    auto words = static_cast<int>(storage.bytes / kF32Bytes);
    tile::AllocOp buffer =
        kernel.allocate(BufferType::get(b.getContext(), b.getF32Type(), none, 1, none, words, 0));
    // The panels of one loop never overlap, and a barrier follows each level.
    buffer.setDisjointStores(true);
    places[value] = {&storage, buffer, b.i32(0)};
  }
}

/// Computes what all tokens share, and gives the states and the sums over tokens their first
/// values.
void PanelEmitter::initialize() {
  SmallVector<Task> shared, first;
  for (auto &[value, storage] : schedule.stored) {
    Operation *op = value.getDefiningOp();
    if (op != nullptr && op->getBlock() == scan->getBlock() && op->isBeforeInBlock(scan) &&
        !axes.of(value).has(kTime))
      shared.push_back(storing(value));
  }
  runTasks(shared);
  for (auto [init, state] :
       llvm::drop_begin(llvm::zip(scan.getInits(), scan.getStates()), work.replayed))
    first.push_back(state == schedule.carried.state ? carrying(init) : copyOf(init, state));
  for (Value result : scan.getOutputs())
    if (schedule.stored.contains(result))
      first.push_back(
          {Value(), axes.of(cast<OutputOp>(*result.user_begin()).getDims()), places[result]});
  auto start = [&] { runTasks(first); };
  if (kernel.target.vulkan && !work.parallel)
    b.when(b.equal(kernel.frame.size(kSlab), 0), start);
  else
    start();
}

void PanelEmitter::runTokens() {
  if (scan.getNumResults() == 0)
    return;
  // A group is a span, where states are saved or replayed, and otherwise one token.
  int group = work.parallel ? 1 : std::max(work.span, 1);
  Value length = kernel.sequence.length, groups = b.ceilDiv(length, group);
  // Each step loads the next one's inputs, which leaves those of the first. Vulkan's shared memory
  // is lost between slabs, so there each group loads its own.
  if (work.replayed == 0 && !kernel.target.vulkan)
    runTasks(loadInputs(work.reverse ? b.sub(length, 1) : b.i32(0)));
  auto runGroup = [&](Value number, ValueRange current) -> Code::Values {
    Value index = work.reverse ? b.sub(b.sub(groups, 1), number) : number;
    if (!work.parallel && work.span != 0) {
      runSpan(index);
      return {};
    }
    if (kernel.target.vulkan)
      runTasks(loadInputs(index));
    if (carried)
      carried = remember(schedule.carried.state, current.front());
    step(index, 0, scan.getInits().size(), /*hasOutputs=*/true);
    return carried ? Code::Values{carried} : Code::Values();
  };
  if (work.parallel) {
    scopedLoop(b.i32(0), groups, 1, {}, runGroup);
    return;
  }
  if (kernel.target.vulkan) {
    // A driver ends a dispatch that runs too long, and a software device one that loops too often.
    constexpr int64_t kElementsInSlab = int64_t{1} << 23, kLeastElementsOfLoop = 4096;
    int64_t elements = 1;
    for (auto &[value, storage] : schedule.stored)
      if (Operation *op = value.getDefiningOp(); op != nullptr && op != scan)
        elements += std::max(schedule.elementsOf(axes.touchedBy(op)), kLeastElementsOfLoop);
    auto tokens = static_cast<int>(llvm::bit_floor<uint64_t>(kElementsInSlab / elements));
    kernel.frame.kernel.slabTokens = std::max(std::min(tokens, kernel.target.vulkan->slab), group);
  }
  if (carried)
    carried = loopOverTokens(groups, group, Code::Values{carried}, runGroup).front();
  else
    loopOverTokens(groups, group, {}, runGroup);
}

/// The span with this number, in a stage that saves or replays its states.
void PanelEmitter::runSpan(Value index) {
  Value first = b.mul(index, work.span);
  Value count = b.min(b.sub(kernel.sequence.length, first), work.span);
  llvm::SaveAndRestore span(kernel.sequence.span, b.add(kernel.sequence.span, index));
  // A span's edge lies before its first token, which a reverse loop takes last.
  auto saveAtEdge = [&] {
    SmallVector<Task> tasks;
    for (auto output : kernel.frame.func.getOps<OutputOp>())
      if (isSavedAtEdges(output))
        tasks.push_back(
            writing(output, scan.getStates()[cast<OpResult>(output.getValue()).getResultNumber()]));
    runTasks(tasks);
  };
  auto tokenOf = [&](Value done) {
    return b.add(first, work.reverse ? b.sub(b.sub(count, 1), done) : done);
  };
  if (!work.reverse)
    saveAtEdge();
  if (work.replayed != 0) {
    replaySpan(first, count);
  } else {
    if (kernel.target.vulkan)
      runTasks(loadInputs(tokenOf(b.i32(0))));
    scopedLoop(b.i32(0), count, 1, {}, [&](Value done, ValueRange) {
      step(tokenOf(done), 0, scan.getInits().size(), /*hasOutputs=*/true);
      return Code::Values();
    });
  }
  if (work.reverse)
    saveAtEdge();
}

/// Runs the replayed states forwards through the span, and keeps each token's in the history. The
/// other states then go backwards, and read the replayed ones from there.
void PanelEmitter::replaySpan(Value first, Value count) {
  ValueRange replayed = scan.getStates().take_front(work.replayed);
  auto pastOf = [&](size_t i, Value row) {
    const schedule::Storage &storage = schedule.history[i];
    Value offset =
        b.add(b.mul(row, schedule.historyStride), schedule.historyStart + storage.offset);
    return Place{&storage, scratch, offset};
  };
  auto keep = [&](Value row) {
    SmallVector<Task> tasks;
    for (auto [i, state] : llvm::enumerate(replayed))
      tasks.push_back(
          {.value = state, .axes = axes.of(state), .place = pastOf(i, row), .copies = true});
    runTasks(tasks);
  };
  SmallVector<Task> starts = loadInputs(first);
  for (auto [init, state] : llvm::zip(scan.getInits(), replayed))
    starts.push_back(copyOf(init, state));
  runTasks(starts);
  Value last = b.sub(count, 1);
  scopedLoop(b.i32(0), last, 1, {}, [&](Value row, ValueRange) {
    keep(row);
    step(b.add(first, row), 0, replayed.size(), /*hasOutputs=*/false);
    return Code::Values();
  });
  keep(last);

  llvm::SaveAndRestore present(places);
  scopedLoop(b.i32(0), count, 1, {}, [&](Value done, ValueRange) {
    Value row = b.sub(last, done);
    for (auto [i, state] : llvm::enumerate(replayed))
      places[state] = pastOf(i, row);
    step(b.add(first, row), replayed.size(), scan.getInits().size() - replayed.size(),
         /*hasOutputs=*/true);
    return Code::Values();
  });
}

/// Takes some consecutive states through one token.
void PanelEmitter::step(Value token, size_t firstState, size_t states, bool hasOutputs) {
  Value nextToken = b.add(token, work.reverse && hasOutputs ? -1 : 1);
  SmallVector<Task> tasks = loadInputs(nextToken);
  prefetch(nextToken);
  origins()[kTime] = token;
  for (size_t i = firstState; i < firstState + states; ++i) {
    Value state = scan.getStates()[i], next = scan.getNextStates()[i];
    if (next == state)
      continue;
    if (state == schedule.carried.state) {
      tasks.push_back(carrying(next));
      continue;
    }
    tasks.push_back(copyOf(next, state));
    tasks.back().overwrites = state;
  }
  for (auto [value, result] : llvm::zip(scan.getYieldedOutputs(), scan.getOutputs())) {
    if (!hasOutputs)
      break;
    tasks.push_back(writing(cast<OutputOp>(*result.user_begin()), value));
    if (schedule.stored.contains(result)) {
      tasks.back().place = places[result];
      tasks.back().output = {};
      tasks.back().adds = true;
    }
  }
  llvm::SaveAndRestore present(places);
  runTasks(tasks, [&](Value x) {
    if (isa<BlockArgument>(x))
      return x == schedule.carried.state;
    return axes.of(x).has(kTime) && x.getDefiningOp() != scan &&
           !llvm::is_contained(schedule.loadedAhead, x);
  });
}

/// Starts to load a token's inputs into registers. Returns the tasks that store them, which come
/// after all that read the present token's. So a step has its whole length to hide their latency.
SmallVector<PanelEmitter::Task> PanelEmitter::loadInputs(Value token) {
  SmallVector<Task> tasks;
  llvm::SaveAndRestore present(origins()[kTime], token);
  for (Value input : schedule.loadedAhead) {
    Value tile = TileEmitter::produce(input, layoutOfCopy(*places[input].storage));
    tasks.push_back({.place = places[input], .overwrites = input, .loaded = tile});
  }
  return tasks;
}

/// Brings a token's other inputs into the cache, since each task waits for its own loads.
void PanelEmitter::prefetch(Value token) {
  constexpr int64_t kMostElements = 8192;
  origins()[kTime] = token;
  for (auto input : kernel.frame.func.getOps<InputOp>()) {
    AxisSet has = axes.of(input);
    if (!has.has(kTime) || has.features().size() > 2 || schedule.elementsOf(has) > kMostElements ||
        llvm::is_contained(schedule.loadedAhead, input.getResult()))
      continue;
    LayoutAttr layout = layoutOfTask({.value = input, .axes = has}, has.features(), {});
    forEachPanel(has.features().list(), layout, [&] {
      tile::PrefetchOp::create(b, kernel.window(BoundTensor(input), origins()), layout);
    });
  }
}

//===--- Tasks ---===//

PanelEmitter::Task PanelEmitter::storing(Value value) {
  return {.value = value, .axes = axes.of(value), .place = places[value], .stores = true};
}

PanelEmitter::Task PanelEmitter::carrying(Value next) {
  Value state = schedule.carried.state;
  return {.value = next,
          .axes = axes.of(state),
          .copies = places.contains(next) && !schedule.isHeld(next, schedule.homeOf(state))};
}

PanelEmitter::Task PanelEmitter::copyOf(Value value, Value destination) {
  return {.value = value,
          .axes = axes.of(destination),
          .place = places[destination],
          .copies = places.contains(value)};
}

PanelEmitter::Task PanelEmitter::writing(OutputOp output, Value value) {
  Task task{.value = value, .axes = axes.of(output.getDims()), .output = output};
  task.copies = places.contains(value) && (!homeOf(task) || schedule.heldOperandOf(value));
  return task;
}

/// The home from whose registers the task may take values.
schedule::Home PanelEmitter::homeOf(const Task &task) {
  if (task.copies || !task.value)
    return std::nullopt;
  if ((!task.place && !task.output) || schedule.heldOperandOf(task.value))
    return schedule.homeOf(schedule.carried.state);
  schedule::Home own = schedule.homeOf(task.value);
  return own && task.axes.features().within(*own) ? own : std::nullopt;
}

/// The stored values and the inputs that the task reads.
SmallVector<Value> PanelEmitter::readsOf(const Task &task) {
  if (!task.value)
    return {};
  if (task.copies)
    return {task.value};
  return schedule.sourcesOf(task.value, homeOf(task));
}

/// Runs the tasks, and before them computes those of the stored values that they need for which
/// `isDue` holds. All others are ready. It ends with a barrier.
void PanelEmitter::runTasks(SmallVector<Task> tasks, function_ref<bool(Value)> isDue) {
  DenseSet<Value> made;
  for (const Task &task : tasks)
    if (task.stores)
      made.insert(task.value);
  for (size_t i = 0; i < tasks.size(); ++i) {
    tasks[i].reads = readsOf(tasks[i]);
    for (Value source : SmallVector<Value>(tasks[i].reads))
      if (places.contains(source) && isDue && isDue(source) && made.insert(source).second)
        tasks.push_back(storing(source));
  }
  updateInPlace(tasks);
  assignLevels(tasks);
  // A store of what has been loaded ahead waits for that load, so it comes as late as it can.
  int lastLevel = 0;
  for (const Task &task : tasks)
    lastLevel = std::max(lastLevel, task.level);
  for (Task &task : tasks)
    if (task.loaded)
      task.level = lastLevel;
  levelBlock = b.getInsertionBlock();
  for (int level = 0; !tasks.empty(); ++level) {
    for (const Task &task : tasks)
      if (task.level == level)
        runTask(task);
    llvm::erase_if(tasks, [&](const Task &task) { return task.level == level; });
    flushStores();
    gpu::BarrierOp::create(b);
  }
}

/// A task comes after those that compute what it reads, and after those that read what it
/// overwrites. Returns false if no order does that.
bool PanelEmitter::assignLevels(MutableArrayRef<Task> tasks) {
  SmallVector<std::pair<const Task *, Task *>> orders;
  for (Task &later : llvm::reverse(tasks)) {
    later.level = 0;
    for (const Task &earlier : tasks)
      if (&earlier != &later &&
          ((earlier.stores && llvm::is_contained(later.reads, earlier.value)) ||
           llvm::is_contained(earlier.reads, later.overwrites)))
        orders.emplace_back(&earlier, &later);
  }
  // Each round settles one more link of every chain, and no chain is longer than the list.
  for (size_t round = 0; round <= tasks.size(); ++round) {
    bool isSettled = true;
    for (auto [earlier, later] : orders) {
      isSettled &= later->level > earlier->level;
      later->level = std::max(later->level, earlier->level + 1);
    }
    if (isSettled)
      return true;
  }
  return false;
}

/// A next state is computed in storage of its own, and then copied to the state's. A matrix goes
/// straight there instead, if every task that reads the old one can come first.
void PanelEmitter::updateInPlace(SmallVector<Task> &tasks) {
  for (size_t i = tasks.size(); i-- > 0;) {
    const Task copy = tasks[i];
    if (!copy.overwrites || !copy.copies || copy.axes.features().size() < 2)
      continue;
    SmallVector<Task> shorter = tasks;
    shorter.erase(shorter.begin() + i);
    auto *maker = llvm::find_if(shorter, [&](const Task &x) {
      return x.value == copy.value && x.stores && !x.overwrites &&
             x.axes.features() == copy.axes.features();
    });
    if (maker == shorter.end())
      continue;
    maker->overwrites = copy.overwrites;
    maker->place = copy.place;
    if (assignLevels(shorter)) {
      places[copy.value] = *copy.place;
      tasks = shorter;
    }
  }
}

/// Two states that took each other's values would each have to be copied first.
static bool takesOtherState(ScanOp scan) {
  return llvm::any_of(llvm::zip(scan.getStates(), scan.getNextStates()), [](auto pair) {
    return isa<BlockArgument>(std::get<1>(pair)) && std::get<0>(pair) != std::get<1>(pair);
  });
}

LogicalResult emitPanels(plan::VariantOp variant, plan::PanelsAttr attribute,
                         const Target &target) {
  FuncOp func = variant.getFunction();
  PanelSchedule schedule(func, attribute.getSharedBytes(), target);
  WalkResult found = func.walk([](Operation *op) {
    return isa<RotateOp, TwistOp, ApplyOp>(op) ? WalkResult::interrupt() : WalkResult::advance();
  });
  if (found.wasInterrupted() || takesOtherState(schedule.scan) || func.stripHeads() > 1 ||
      plan::Work::of(func).rows || schedule.scratchBytes >= INT32_MAX ||
      (schedule.operand && !target.multiplies(schedule.operand)))
    return variant.emitOpError("has a schedule that does not suit its step and the target");
  KernelBuilder kernel(variant, kernelName(variant, "panels"), schedule.threads, target);
  PanelEmitter(kernel, schedule).run();
  return kernel.finish();
}

} // namespace recurc::emit
