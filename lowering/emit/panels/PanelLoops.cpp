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
/// Every warp holds the whole of a product's right operand, in at most this many elements a thread.
constexpr int kRightElements = 64;
/// The columns of an accumulator or a left operand, which then takes 32 elements a thread.
constexpr int kWidestFragment = 64;

} // namespace

//===--- Layouts ---===//

/// Lanes lie along the axis that is contiguous in the largest tensor that the task reads or writes.
/// The other threads lie along one more axis, and a panel has one entry along any others.
LayoutAttr PanelEmitter::layoutOfTask(const Task &task, AxisSet all, AxisSet summed) {
  SmallVector<Digit> held, bits(llvm::Log2_32(schedule.threads));
  if (all.empty())
    return LayoutAttr::of(b.getContext(), held, bits);
  auto byLength = [&](Axis axis) { return std::pair(schedule.padded(axis), axis); };
  Axis column = std::ranges::max(all.list(), {}, byLength);
  int64_t mostElements = 0;
  int vector = kWidestAccessBytes / kF32Bytes;
  auto consider = [&](AxisSet has, std::optional<Axis> contiguous, Type element) {
    if (!contiguous || !all.has(*contiguous) || schedule.elementsOf(has) <= mostElements)
      return;
    mostElements = schedule.elementsOf(has);
    column = *contiguous;
    vector = kWidestAccessBytes / bytesOf(element);
  };
  auto considerTensor = [&](const BoundTensor &tensor) {
    consider(axes.of(tensor.dims), axes.find(tensor.binding.getUnitAxis()),
             tensor.binding.getDtype());
  };
  if (task.output)
    considerTensor(BoundTensor(task.output));
  for (Value source : readsOf(task)) {
    bool isStored = places.contains(source) && (source != task.value || task.copies);
    if (!isStored)
      considerTensor(BoundTensor(source.getDefiningOp()));
    else if (const schedule::Storage *storage = places[source].storage; !storage->order.empty())
      consider(axes.of(source), storage->order.back(), storage->element);
  }
  // The two entries that a `rec.partner` swaps must be in one warp.
  if (auto partner = task.value ? task.value.getDefiningOp<PartnerOp>() : nullptr)
    column = axes.axis(partner.getAlong());

  int width = std::min(schedule.padded(column), kLongestPanel), own = std::min(vector, width);
  // A vector alone takes as many lanes as it can, and a sum of it stays within a warp.
  if (all.size() == 1)
    own = std::max(width / (summed.empty() ? schedule.threads : kWarpSize), 1);
  size_t used = 0;
  auto spread = [&](Axis axis, int first, int extent) {
    for (int stride = first; stride < extent; stride *= 2)
      bits[used++] = {kernel.nameOf(axis), 2, stride};
  };
  held.push_back({kernel.nameOf(column), own, 1});
  spread(column, own, width);
  if (all.size() > 1) {
    // A view has one axis beside its contiguous one. So where a value has three, one of the panel's
    // two must be the longest, which every stored value that has it keeps contiguous.
    Axis row = std::ranges::max((all - AxisSet{column}).list(), {}, byLength);
    int height = std::min(schedule.padded(row), kLongestPanel);
    int atOnce = std::min(height, schedule.threads >> used);
    spread(row, 1, atOnce);
    held.push_back({kernel.nameOf(row), std::min(height / atOnce, kPanelElements / own), atOnce});
  }
  return LayoutAttr::of(b.getContext(), held, bits);
}

/// An accumulator of the tensor cores. Warps divide the longer of its two axes.
LayoutAttr PanelEmitter::layoutOfProducts(AxisSet has) {
  SmallVector<Axis> both = has.features().list();
  if (schedule.padded(both[0]) < schedule.padded(both[1]))
    std::swap(both[0], both[1]);
  int rows = std::min(schedule.padded(both[0]), schedule.threads / kWarpSize * kRowsPerWarp);
  return LayoutAttr::fragment(kernel.nameOf(both[0]), rows, kernel.nameOf(both[1]),
                              std::min(schedule.padded(both[1]), kWidestFragment),
                              rows / kRowsPerWarp);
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
  llvm::SaveAndRestore present(computed, task.copies ? Value() : task.value);
  Operation *op = computed ? computed.getDefiningOp() : nullptr;
  bool hasProduct = computed && schedule.takesProduct(computed) &&
                    axes.of(computed).features() == task.axes.features() &&
                    (schedule.isProduct(computed) || axes.summedBy(op).empty());
  AxisSet kept = task.axes.features(), summed;
  if (op != nullptr && !hasProduct)
    summed = axes.summedBy(op);
  panel = hasProduct ? layoutOfProducts(kept) : layoutOfTask(task, kept | summed, summed);
  forEachPanel(kept.list(), panel, [&] {
    Value tile;
    if (!task.value)
      tile = splat(0, panel);
    else
      tile = summed.empty() ? emit(task.value, panel) : emitSum(op, panel);
    // The warps that a small accumulator leaves over have computed copies of it.
    LayoutAttr layout = tile::layoutOf(tile);
    SmallVector<Digit> bits(layout.getThreads());
    bits.resize(llvm::Log2_32(schedule.threads));
    tile = renamed(tile, layout.getRegisters(), bits);
    layout = tile::layoutOf(tile);
    if (task.output)
      return write(task.output, tile);
    if (task.adds)
      tile = b.addf(load(*task.place, layout), tile);
    tile::StoreOp::create(b, tile, viewOf(*task.place, layout), b.i32(0));
  });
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
      return {b.addf(sofar[0], terms)};
    return {isMax ? b.make<arith::MaximumFOp>(sofar[0], terms)
                  : b.make<arith::MinimumFOp>(sofar[0], terms)};
  };
  Value first = splat(neutral, layout);
  return combine(scopedLoop(b.i32(0), schedule.padded(axis), extent, first, addPanel)[0]);
}

/// Both operands are computed as fragments, so neither needs a copy in the type of the product.
Value PanelEmitter::multiply(ContractOp product, LayoutAttr layout) {
  Axis axis = axes.axis(product.getAxis());
  StringAttr rows = layout.rowAxis(), columns = layout.columnAxis();
  Value left = product.getLhs(), right = product.getRhs();
  if (!axes.of(left).has(axes.axis(rows)))
    std::swap(left, right);
  int depth = std::min({schedule.padded(axis), kRightElements * kWarpSize / layout.extent(columns),
                        kWidestFragment});
  auto operandOf = [&](Value value, StringAttr own, int warps) {
    Value tile = summand(
        value, LayoutAttr::fragment(own, layout.extent(own), kernel.nameOf(axis), depth, warps),
        axis);
    if (schedule.operand.isF32())
      return tile;
    return b.make<tile::PackOp>(tile::layoutOf(tile).tileOf(schedule.operand), tile);
  };
  tile::Atom atom = tile::Atom::Warp;
  if (schedule.operand.isF32())
    atom = schedule.allowsTf32 ? tile::Atom::Tf32 : tile::Atom::SplitTf32;
  auto addPanel = [&](Value origin, ValueRange sofar) -> Code::Values {
    origins()[axis] = origin;
    Value first = operandOf(left, rows, layout.warps());
    return {b.make<tile::MmaOp>(sofar[0].getType(), atom, first, operandOf(right, columns, 1),
                                sofar[0], /*over_rows=*/false)};
  };
  Value zero = splat(0, layout);
  return scopedLoop(b.i32(0), schedule.padded(axis), depth, zero, addPanel)[0];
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

Value PanelEmitter::load(const Place &place, LayoutAttr layout) {
  return b.make<tile::LoadOp>(layout.tileOf(b.getF32Type()), viewOf(place, layout), b.i32(0));
}

Value PanelEmitter::produce(Value value, LayoutAttr layout) {
  if (value != computed && places.contains(value))
    return load(places[value], layout);
  if (schedule.isProduct(value))
    return multiply(value.getDefiningOp<ContractOp>(), layout);
  if (auto op = value.getDefiningOp<GatherOp>())
    return gatherFrom(viewOf(places[op.getInput()], layout, /*takesWholeRows=*/true), op, layout);
  return TileEmitter::produce(value, layout);
}

} // namespace recurc::emit
