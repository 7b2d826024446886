// One task of a panel kernel: the layout of its panels, its loops over them, and its accesses to
// the stored values.
#include "lowering/emit/panels/PanelEmitter.h"
#include "lowering/support/Types.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {
namespace {

using schedule::kLongestPanel;
using tile::Digit;

/// The elements of one value that a thread holds in a panel. A few such tiles are live at once.
constexpr int kPanelElements = 64;
/// The bytes that a thread loads at once of a weight that stays in device memory. Such a loop waits
/// for memory once in each iteration, so it has as much in flight as half the registers hold.
constexpr int kStreamedBytes = 512;
/// A larger tile is stored at once, to free its registers.
constexpr int kMostPendingElements = 16;
/// Every warp holds the whole of a product's right operand, in at most this many elements a thread.
constexpr int kRightElements = 64;
/// The columns of an accumulator or a left operand, which then takes 32 elements a thread.
constexpr int kWidestFragment = 64;

} // namespace

//===--- Layouts ---===//

/// The axis that is contiguous in the largest tensor or stored value that the task reads or writes.
PanelEmitter::Contiguity PanelEmitter::findContiguity(const Task &task, AxisSet all) {
  constexpr int kWords = kWidestAccessBytes / kF32Bytes;
  Contiguity found{schedule.byLength(all).back(), kWords, kWords};
  int64_t mostElements = 0;
  auto consider = [&](AxisSet has, Axis axis, Type element, int alignment) {
    if (!all.has(axis) || schedule.elementsOf(has) <= mostElements)
      return;
    mostElements = schedule.elementsOf(has);
    found = {axis, kWidestAccessBytes / bytesOf(element),
             std::max(alignment / bytesOf(element), 1)};
  };
  auto considerTensor = [&](const BoundTensor &tensor) {
    Type element = tensor.binding.getDtype();
    if (std::optional<Axis> unit = axes.find(tensor.binding.getUnitAxis()))
      consider(axes.of(tensor.dims), *unit, element, tensor.binding.getAlignment());
    // Where no stride is 1, as in a complex tensor's real part, the last is usually the least.
    else if (!tensor.dims.empty())
      consider(axes.of(tensor.dims),
               axes.axis(cast<DimAttr>(tensor.dims.getValue().back()).getAxis()), element,
               bytesOf(element));
  };
  if (task.output)
    considerTensor(BoundTensor(task.output));
  for (Value source : readsOf(task)) {
    bool isStored = places.contains(source) && (source != task.value || task.copies);
    if (!isStored)
      considerTensor(BoundTensor(source.getDefiningOp()));
    else if (const schedule::Storage *storage = places[source].storage; !storage->order.empty())
      consider(axes.of(source), storage->order.back(), storage->element, kWidestAccessBytes);
  }
  // The two entries that a `rec.partner` swaps must be in one warp.
  if (auto partner = task.value ? task.value.getDefiningOp<PartnerOp>() : nullptr)
    found.axis = axes.axis(partner.getAlong());
  return found;
}

/// Whether the task multiplies a vector by a weight that it reads from device memory.
bool PanelEmitter::streamsWeight(const Task &task, AxisSet all) {
  auto sum = task.value && !task.copies ? task.value.getDefiningOp<ContractOp>() : nullptr;
  auto isStreamed = [&](Value x) {
    return x.getDefiningOp<InputOp>() && !places.contains(x) && axes.of(x).features() == all;
  };
  return sum && llvm::count_if(sum->getOperands(), isStreamed) == 1;
}

/// Lanes lie along the contiguous axis. The other threads lie along one more axis, and a panel has
/// one entry along any others.
LayoutAttr PanelEmitter::layoutOfTask(const Task &task, AxisSet all, AxisSet summed) {
  SmallVector<Digit> held, bits(llvm::Log2_32(schedule.threads));
  if (all.empty())
    return LayoutAttr::of(b.getContext(), held, bits);
  auto [column, vector, aligned] = findContiguity(task, all);
  int width = std::min(schedule.padded(column), kLongestPanel), own = std::min(vector, width);
  // A vector alone takes as many lanes as it can, and a sum of it stays within a warp.
  if (all.size() == 1)
    own = std::max(width / (summed.empty() ? schedule.threads : kWarpSize), 1);
  // A thread's neighbouring entries are those of one access, so that a warp's have no gaps.
  int run = std::min(own, aligned), atOnce = width / own * run;
  size_t used = 0;
  auto spread = [&](Axis axis, int first, int extent) {
    for (int stride = first; stride < extent; stride *= 2)
      bits[used++] = {kernel.nameOf(axis), 2, stride};
  };
  spread(column, run, atOnce);
  held.append({{kernel.nameOf(column), run, 1}, {kernel.nameOf(column), own / run, atOnce}});
  if (all.size() > 1) {
    // A view has one axis beside its contiguous one. So where a value has three, one of the panel's
    // two must be the longest, which every stored value that has it keeps contiguous.
    Axis row = schedule.byLength(all - AxisSet{column}).back();
    int height = std::min(schedule.padded(row), kLongestPanel);
    int rowsAtOnce = std::min(height, schedule.threads >> used);
    int rows = std::min(height / rowsAtOnce, kPanelElements / own);
    spread(row, 1, rowsAtOnce);
    // A wider panel has more loads in flight.
    if (run == vector && streamsWeight(task, all))
      held.back().count =
          std::gcd(schedule.padded(column) / width, kStreamedBytes / kWidestAccessBytes / rows);
    held.push_back({kernel.nameOf(row), rows, rowsAtOnce});
  }
  return LayoutAttr::of(b.getContext(), held, bits);
}

/// A thread's columns come in runs of one vector, so that the lanes' accesses to f32 are
/// contiguous.
LayoutAttr PanelEmitter::layoutOfHome(AxisSet has) {
  SmallVector<Digit> held, bits;
  SmallVector<Axis> order = schedule.byLength(has);
  auto spread = [&](Axis axis, int threads, int widestRun) {
    int own = schedule.padded(axis) / threads, run = std::min(own, widestRun);
    for (int thread = 1; thread < threads; thread *= 2)
      bits.push_back({kernel.nameOf(axis), 2, thread * run});
    held.append({{kernel.nameOf(axis), run, 1}, {kernel.nameOf(axis), own / run, threads * run}});
  };
  if (!order.empty()) {
    int rows = order.size() > 1 ? schedule.padded(order.front()) : 1;
    int lanes =
        order.size() > 1 ? std::clamp(schedule.threads / rows, 1, kWarpSize) : schedule.threads;
    lanes = std::min(lanes, schedule.padded(order.back()));
    spread(order.back(), lanes, kWidestAccessBytes / kF32Bytes);
    if (order.size() > 1)
      spread(order.front(), std::min(rows, schedule.threads / lanes), 1);
  }
  bits.resize(llvm::Log2_32(schedule.threads));
  return LayoutAttr::of(b.getContext(), held, bits);
}

/// The whole of a value with at most two axes, in the widest vectors of its type.
LayoutAttr PanelEmitter::layoutOfCopy(const schedule::Storage &storage) {
  std::array<tile::Extent, 2> sides;
  sides.fill({b.getStringAttr(""), 1});
  for (auto [side, axis] : llvm::zip(llvm::reverse(sides), llvm::reverse(storage.order)))
    side = {kernel.nameOf(axis), schedule.padded(axis)};
  int width = std::min(sides[1].size, kWidestAccessBytes / bytesOf(storage.element));
  return LayoutAttr::coalesced(sides[0], sides[1], width, schedule.threads / kWarpSize);
}

LayoutAttr PanelEmitter::layoutOfCarried() {
  auto [state, rows, columns, warps] = schedule.carried;
  return LayoutAttr::fragment(kernel.nameOf(rows), schedule.padded(rows), kernel.nameOf(columns),
                              schedule.padded(columns), warps);
}

/// An accumulator of the tensor cores. Warps divide the longer of its two axes, unless they already
/// hold their rows of an operand.
LayoutAttr PanelEmitter::layoutOfProducts(Value value) {
  if (schedule.heldOperandOf(value)) {
    auto [state, rows, summed, warps] = schedule.carried;
    Axis columns = (axes.of(value).features() - AxisSet{rows}).list().front();
    int width = std::min({schedule.padded(columns), kWidestFragment,
                          kRightElements * kWarpSize / schedule.padded(summed)});
    return LayoutAttr::fragment(kernel.nameOf(rows), schedule.padded(rows), kernel.nameOf(columns),
                                width, warps);
  }
  SmallVector<Axis> both = axes.of(value).features().list();
  if (schedule.padded(both[0]) < schedule.padded(both[1]))
    std::swap(both[0], both[1]);
  int rows = std::min(schedule.padded(both[0]), schedule.threads / kWarpSize * kRowsPerWarp);
  return LayoutAttr::fragment(kernel.nameOf(both[0]), rows, kernel.nameOf(both[1]),
                              std::min(schedule.padded(both[1]), kWidestFragment),
                              rows / kRowsPerWarp);
}

/// For a sum down the columns of a small matrix, each thread holds the whole of its columns.
LayoutAttr PanelEmitter::layoutFor(AxisSet has) {
  LayoutAttr layout = project(panel, has);
  SmallVector<Digit> held(layout.getRegisters());
  for (Axis axis : home ? (has.features() - *home).list() : SmallVector<Axis>())
    held.push_back({kernel.nameOf(axis), schedule.padded(axis), 1});
  return LayoutAttr::of(b.getContext(), held, layout.getThreads());
}

//===--- Loops ---===//

void PanelEmitter::forEachPanel(ArrayRef<Axis> along, LayoutAttr layout,
                                function_ref<void()> body) {
  if (along.empty())
    return scoped(body);
  Axis axis = along.front();
  int extent = layout.extent(kernel.nameOf(axis));
  if (extent == schedule.padded(axis))
    return forEachPanel(along.drop_front(), layout, body);
  scopedLoop(b.i32(0), schedule.padded(axis), extent, {}, [&](Value origin, ValueRange) {
    origins()[axis] = origin;
    forEachPanel(along.drop_front(), layout, body);
    return Code::Values();
  });
}

void PanelEmitter::runTask(const Task &task) {
  if (task.loaded)
    return store(task.loaded, *task.place);
  llvm::SaveAndRestore present(computed, task.copies ? Value() : task.value);
  llvm::SaveAndRestore presentHome(home, homeOf(task));
  if (!task.place && !task.output) {
    panel = layoutOfCarried();
    carried = emit(task.value, panel);
    return;
  }
  AxisSet kept = task.axes.features(), summed;
  auto runPanel = [&] {
    Value tile;
    if (!task.value)
      tile = splat(0, panel);
    else if (summed.empty())
      tile = emit(task.value, project(panel, kept));
    else
      tile = emitSum(computed.getDefiningOp(), panel);
    if (task.output)
      return write(task.output, inAllWarps(tile));
    if (task.adds)
      tile = b.addf(load(*task.place, tile::layoutOf(tile)), tile);
    store(tile, *task.place);
  };
  // What is emitted outside a loop over panels stays in the step's scope, where the later tasks
  // with this home find it.
  if (schedule.isHeld(computed, home)) {
    panel =
        home == schedule.homeOf(schedule.carried.state) ? layoutOfCarried() : layoutOfHome(*home);
    return runPanel();
  }
  if (Value operand = computed ? schedule.heldOperandOf(computed) : Value())
    emit(operand, layoutOfCarried());

  Operation *op = computed ? computed.getDefiningOp() : nullptr;
  bool hasProduct = computed && schedule.takesProduct(computed) &&
                    axes.of(computed).features() == kept &&
                    (schedule.isProduct(computed) || axes.summedBy(op).empty());
  if (op != nullptr && !hasProduct)
    summed = axes.summedBy(op);
  panel = hasProduct ? layoutOfProducts(computed) : layoutOfTask(task, kept | summed, summed);
  forEachPanel(kept.list(), panel, runPanel);
}

/// Each thread combines its own terms of all panels along the axis, and only then do the threads
/// combine theirs.
Value PanelEmitter::emitSum(Operation *op, LayoutAttr layout) {
  Axis axis = axes.summedBy(op).list().front();
  auto reduction = dyn_cast<ReduceOp>(op);
  bool isMax = reduction && reduction.getKind() == Reduction::Max;
  tile::Combiner kind = tile::Combiner::Sum;
  double neutral = 0;
  if (reduction) {
    kind = isMax ? tile::Combiner::Max : tile::Combiner::Min;
    neutral = isMax ? -INFINITY : INFINITY;
  }
  auto termsOfPanel = [&] {
    return reduction ? fillPadding(emit(reduction.getInput(), layout), axis, neutral)
                     : termsOf(cast<ContractOp>(op), layout);
  };
  // A sum only goes to memory, so its lanes can each end up with different totals.
  auto combine = [&](Value terms) {
    return reduction ? reduce(kind, terms, axis) : scatteredSum(terms, axis);
  };
  int extent = layout.extent(kernel.nameOf(axis));
  if (extent == schedule.padded(axis))
    return combine(termsOfPanel());
  auto addPanel = [&](Value origin, ValueRange sofar) -> Code::Values {
    origins()[axis] = origin;
    Value terms = termsOfPanel();
    if (!reduction)
      return {b.addf(sofar[0], b.make<tile::RenameOp>(sofar[0].getType(), sumOwn(terms, axis)))};
    return {isMax ? b.make<arith::MaximumFOp>(sofar[0], terms)
                  : b.make<arith::MinimumFOp>(sofar[0], terms)};
  };
  auto ofOwnSums = LayoutAttr::get(
      b.getContext(), layout.without(kernel.nameOf(axis)).getRegisters(), layout.getThreads());
  Value first = splat(neutral, reduction ? layout : ofOwnSums);
  return combine(scopedLoop(b.i32(0), schedule.padded(axis), extent, first, addPanel)[0]);
}

/// addend ± product, in the layout of the addend. Both operands are computed as fragments.
Value PanelEmitter::multiply(ContractOp product, Value addend, bool subtracts) {
  LayoutAttr layout = tile::layoutOf(addend);
  Axis axis = axes.axis(product.getAxis());
  StringAttr rows = layout.rowAxis(), columns = layout.columnAxis();
  Value left = product.getLhs(), right = product.getRhs();
  if (!axes.of(left).has(axes.axis(rows)))
    std::swap(left, right);
  int depth = std::min({schedule.padded(axis), kRightElements * kWarpSize / layout.extent(columns),
                        kWidestFragment});
  if (schedule.heldOperandOf(product))
    depth = schedule.padded(axis);
  auto operandOf = [&](Value value, StringAttr own, int warps, bool negates) {
    auto fragment =
        LayoutAttr::fragment(own, layout.extent(own), kernel.nameOf(axis), depth, warps);
    // What is stored as the product takes it goes there by `ldmatrix`, with no moves between.
    if (places.contains(value) && !schedule.isHeld(value, home) && !negates && !isPadded(axis) &&
        places[value].storage->element == schedule.operand && places[value].storage->isShared)
      return b.make<tile::LoadOp>(fragment.tileOf(schedule.operand),
                                  viewOf(places[value], fragment), b.i32(0));
    Value tile = summand(value, fragment, axis);
    if (negates)
      tile = b.make<arith::NegFOp>(tile);
    if (schedule.operand.isF32())
      return tile;
    return b.make<tile::PackOp>(tile::layoutOf(tile).tileOf(schedule.operand), tile);
  };
  tile::Atom atom = tile::Atom::Warp;
  if (schedule.operand.isF32())
    atom = schedule.allowsTf32 ? tile::Atom::Tf32 : tile::Atom::SplitTf32;
  auto addPanel = [&](Value origin, ValueRange sofar) -> Code::Values {
    origins()[axis] = origin;
    Value first = operandOf(left, rows, layout.warps(), subtracts);
    return {b.make<tile::MmaOp>(sofar[0].getType(), atom, first,
                                operandOf(right, columns, 1, false), sofar[0],
                                /*over_rows=*/false)};
  };
  if (depth < schedule.padded(axis))
    return scopedLoop(b.i32(0), schedule.padded(axis), depth, addend, addPanel)[0];
  Value sum;
  scoped([&] { sum = addPanel(Value(), addend)[0]; });
  return sum;
}

//===--- Stored values ---===//

/// The part of a stored value that a tile takes at the current origins. With `takesWholeRows`, it
/// has every entry along the contiguous axis.
Value PanelEmitter::viewOf(const Place &place, LayoutAttr layout, bool takesWholeRows) {
  const schedule::Storage &storage = *place.storage;
  StringAttr none = b.getStringAttr(""), rowAxis = none, columnAxis = none;
  int rows = 1, columns = 1, pitch = storage.pitch;
  int64_t stride = 1;
  Value start = b.i32(0);
  for (Axis axis : llvm::reverse(storage.order)) {
    bool isContiguous = axis == storage.order.back();
    int extent = layout.extent(kernel.nameOf(axis));
    if (origins()[axis] && !takesWholeRows)
      start = b.add(start, b.mul(origins()[axis], stride));
    if (isContiguous) {
      columnAxis = kernel.nameOf(axis);
      columns = takesWholeRows ? schedule.padded(axis) : extent;
    } else if (extent > 1) {
      rowAxis = kernel.nameOf(axis);
      rows = extent;
      pitch = static_cast<int>(stride);
    }
    stride *= isContiguous ? storage.pitch : schedule.padded(axis);
  }
  auto type =
      BufferType::get(b.getContext(), storage.element, rowAxis, rows, columnAxis, columns, pitch);
  return b.make<tile::ViewOp>(type, place.memory,
                              b.add(place.offset, b.mul(start, bytesOf(storage.element))));
}

/// The warps that a small accumulator leaves over have computed copies of it.
Value PanelEmitter::inAllWarps(Value tile) {
  LayoutAttr layout = tile::layoutOf(tile);
  SmallVector<Digit> bits(layout.getThreads());
  bits.resize(llvm::Log2_32(schedule.threads));
  return renamed(tile, layout.getRegisters(), bits);
}

/// ptxas moves no load from shared memory above a store to it. So the small tiles of a level are
/// stored at its end, and its tasks can overlap until then.
void PanelEmitter::store(Value tile, const Place &place) {
  tile = inAllWarps(tile);
  LayoutAttr layout = tile::layoutOf(tile);
  Value view = viewOf(place, layout);
  if (b.getInsertionBlock() == levelBlock && layout.registerCount() <= kMostPendingElements)
    pendingStores.emplace_back(tile, view);
  else
    tile::StoreOp::create(b, tile, view, b.i32(0));
}

void PanelEmitter::flushStores() {
  for (auto [tile, view] : std::exchange(pendingStores, {}))
    tile::StoreOp::create(b, tile, view, b.i32(0));
}

Value PanelEmitter::load(const Place &place, LayoutAttr layout) {
  return b.make<tile::LoadOp>(layout.tileOf(b.getF32Type()), viewOf(place, layout), b.i32(0));
}

Value PanelEmitter::produce(Value value, LayoutAttr layout) {
  if (value != computed && places.contains(value) && !schedule.isHeld(value, home))
    return load(places[value], layout);
  if (schedule.isProduct(value))
    return multiply(value.getDefiningOp<ContractOp>(), splat(0, layout), /*subtracts=*/false);
  // A product adds to its accumulator, which saves the registers of a second one.
  auto isTerm = [&](Value x) {
    return schedule.isProduct(x) && x.hasOneUse() && !places.contains(x);
  };
  if (Operation *op = value.getDefiningOp(); isa<arith::AddFOp, arith::SubFOp>(op)) {
    Value addend = op->getOperand(0), term = op->getOperand(1);
    if (isa<arith::AddFOp>(op) && !isTerm(term))
      std::swap(addend, term);
    if (isTerm(term))
      return multiply(term.getDefiningOp<ContractOp>(), emit(addend, layout),
                      isa<arith::SubFOp>(op));
  }
  if (auto op = value.getDefiningOp<GatherOp>())
    return gatherFrom(viewOf(places[op.getInput()], layout, /*takesWholeRows=*/true), op, layout);
  return TileEmitter::produce(value, layout);
}

} // namespace recurc::emit
