#include "lowering/emit/TileEmitter.h"

#include "lowering/rec/Positions.h"
#include "lowering/rec/Rewrites.h"
#include "lowering/schedule/Gathers.h"

using namespace mlir;

namespace recurc::emit {

TileEmitter::TileEmitter(KernelBuilder &kernel)
    : kernel(kernel), b(kernel.b), axes(kernel.axes), scopes(1) {}

Value TileEmitter::remember(Value value, Value tile, int tag) {
  return scopes.back().tiles[{value, tile::layoutOf(tile), tag, currentRole}] = tile;
}

Value TileEmitter::recall(Value value, LayoutAttr layout, int tag) {
  for (Scope &scope : llvm::reverse(scopes))
    if (Value tile = scope.tiles.lookup({value, layout, tag, currentRole}))
      return tile;
  return {};
}

void TileEmitter::scoped(function_ref<void()> body) {
  scopes.push_back(Scope{origins(), nullptr, decltype(Scope::tiles)()});
  body();
  scopes.pop_back();
}

Code::Values TileEmitter::scopedLoop(Value from, Code::Operand to, int step, ValueRange carried,
                                     function_ref<Code::Values(Value, ValueRange)> body) {
  return b.loop(from, to, step, carried, [&](Value index, ValueRange current) {
    Code::Values next;
    scoped([&] {
      scopes.back().loop = index.getParentBlock()->getParentOp();
      next = body(index, current);
    });
    return next;
  });
}

Value TileEmitter::inScope(size_t level, function_ref<Value()> body) {
  if (level + 1 >= scopes.size())
    return body();
  auto firstInner = scopes.begin() + static_cast<ptrdiff_t>(level) + 1;
  std::vector<Scope> inner(std::make_move_iterator(firstInner),
                           std::make_move_iterator(scopes.end()));
  scopes.resize(level + 1);
  OpBuilder::InsertionGuard guard(b);
  if (auto first = llvm::find_if(inner, [](const Scope &x) { return x.loop != nullptr; });
      first != inner.end())
    b.setInsertionPoint(first->loop);
  Value result = body();
  std::ranges::move(inner, std::back_inserter(scopes));
  return result;
}

LayoutAttr TileEmitter::project(LayoutAttr layout, AxisSet kept) {
  return layout.project([&](StringAttr name) { return kept.has(axes.axis(name)); });
}

Value TileEmitter::splat(Value scalar, LayoutAttr layout) {
  return b.make<tile::SplatOp>(layout.tileOf(scalar.getType()), scalar);
}

Value TileEmitter::broadcast(Value tile, LayoutAttr layout) {
  if (tile::layoutOf(tile) == layout)
    return tile;
  return b.make<tile::BroadcastOp>(layout.tileOf(getElementTypeOrSelf(tile)), tile);
}

Value TileEmitter::indexAlong(Axis axis, LayoutAttr layout) {
  return b.make<tile::IndexOp>(layout.tileOf(b.getI32Type()), kernel.nameOf(axis));
}

Value TileEmitter::fillPadding(Value tile, Axis axis, double filler) {
  if (!isPadded(axis))
    return tile;
  LayoutAttr layout = tile::layoutOf(tile), line = project(layout, {axis});
  Value end = kernel.endOf(axis), origin = origins()[axis == rec::kSource ? rec::kTime : axis];
  Value count = origin ? b.sub(end, origin) : end;
  Value index = indexAlong(axis, line);
  Value isInside = broadcast(b.less(index, splat(count, line)), layout);
  return b.select(isInside, tile, splat(filler, layout));
}

bool TileEmitter::vanishesOnPadding(Value value, Axis axis) {
  // Inputs are read as zero on padding. A product of them is zero there too, unless another factor
  // is infinite or NaN. So every factor must vanish or be known to be finite, and at least one must
  // vanish.
  llvm::SetVector<Value> mustVanish;
  mustVanish.insert(value);
  for (size_t i = 0; i < mustVanish.size(); ++i) {
    Operation *op = mustVanish[i].getDefiningOp();
    if (!isa_and_present<arith::MulFOp, rec::InputOp>(op) || !axes.of(mustVanish[i]).has(axis))
      return false;
    auto factors = llvm::filter_to_vector(op->getOperands(),
                                          [&](Value x) { return !isFiniteOnPadding(x, axis); });
    if (isa<arith::MulFOp>(op) && factors.empty())
      return false;
    mustVanish.insert_range(factors);
  }
  return true;
}

Value TileEmitter::summand(Value value, LayoutAttr layout, Axis axis) {
  Value tile = emit(value, layout);
  return vanishesOnPadding(value, axis) ? tile : fillPadding(tile, axis, 0);
}

Value TileEmitter::reduce(tile::Combiner kind, Value tile, Axis axis) {
  LayoutAttr result = tile::layoutOf(tile).without(kernel.nameOf(axis));
  return b.make<tile::ReduceOp>(result.tileOf(b.getF32Type()), kind, tile, axes.name(axis),
                                /*scratch=*/nullptr, scratchWords);
}

LayoutAttr TileEmitter::summingLayout(LayoutAttr layout) {
  return LayoutAttr::get(b.getContext(), layout.without(kernel.nameOf(rec::kTime)).getRegisters(),
                         layout.getThreads());
}

Value TileEmitter::renamed(Value tile, ArrayRef<tile::Digit> registers,
                           ArrayRef<tile::Digit> threads) {
  return b.make<tile::RenameOp>(
      LayoutAttr::get(b.getContext(), registers, threads).tileOf(b.getF32Type()), tile);
}

Value TileEmitter::sumOwn(Value tile, Axis axis) {
  return reduce(tile::Combiner::Sum, renamed(tile, tile::layoutOf(tile).getRegisters(), {}), axis);
}

Value TileEmitter::addOwnTokens(Value sum, Value tile) {
  return b.addf(sum, b.make<tile::RenameOp>(sum.getType(), sumOwn(tile, rec::kTime)));
}

Value TileEmitter::scatteredSum(Value tile, Axis axis) {
  LayoutAttr result = tile::layoutOf(tile).scattered(kernel.nameOf(axis));
  return b.make<tile::ReduceOp>(result.tileOf(b.getF32Type()), tile::Combiner::Sum, tile,
                                axes.name(axis), /*scratch=*/nullptr, scratchWords);
}

Value TileEmitter::termsOf(rec::ContractOp sum, LayoutAttr layout) {
  Axis axis = axes.axis(sum.getAxis());
  Value left = summand(sum.getLhs(), layout, axis);
  return b.mulf(left, summand(sum.getRhs(), layout, axis));
}

Value TileEmitter::emitReduction(Operation *op, LayoutAttr layout) {
  Axis axis = axes.axis(op->getAttrOfType<StringAttr>("axis"));
  layout = project(layout, axes.of(op->getResult(0)) | AxisSet{axis});
  auto reduction = dyn_cast<rec::ReduceOp>(op);
  if (!reduction)
    return reduce(tile::Combiner::Sum, termsOf(cast<rec::ContractOp>(op), layout), axis);
  bool isMax = reduction.getKind() == rec::Reduction::Max;
  Value tile = fillPadding(emit(reduction.getInput(), layout), axis, isMax ? -INFINITY : INFINITY);
  return reduce(isMax ? tile::Combiner::Max : tile::Combiner::Min, tile, axis);
}

Value TileEmitter::gather(rec::GatherOp op, LayoutAttr layout) {
  Value input = emit(op.getInput(), layoutFor(axes.of(op.getInput())));
  SmallVector<Axis> to = axes.of(op.getPosition()).list();
  auto isInThread = [&](LayoutAttr x) {
    return llvm::all_of(x.getThreads(), [&](tile::Digit bit) {
      return !bit.axis || bit.axis == kernel.nameOf(rec::kTime);
    });
  };
  if (isInThread(layout) && isInThread(tile::layoutOf(input)) && !origins()[to.front()] &&
      project(layout, {rec::kTime}) == project(tile::layoutOf(input), {rec::kTime}))
    if (std::optional<std::vector<float>> positions = tabulate(op.getPosition(), to, axes))
      return gatherRegisters(input, op, layout, *positions);
  Value &buffer = gatheredBuffers[input];
  if (!buffer) {
    LayoutAttr whole = tile::layoutOf(input);
    int rows = whole.extent(kernel.nameOf(rec::kTime)), columns = whole.extent(op.getAlongAttr());
    buffer = kernel.allocate(BufferType::get(b.getContext(), b.getF32Type(),
                                             kernel.nameOf(rec::kTime), rows, op.getAlongAttr(),
                                             columns, schedule::gatherPitch(columns)));
    tile::StoreOp::create(b, input, buffer, b.i32(0));
  }
  return gatherFrom(buffer, op, layout);
}

Value TileEmitter::gatherRegisters(Value input, rec::GatherOp op, LayoutAttr layout,
                                   ArrayRef<float> positions) {
  StringAttr to = kernel.nameOf(axes.of(op.getPosition()).list().front());
  LayoutAttr ofEntry = layout.without(to);
  Code::Values entries(layout.extent(to), splat(0, ofEntry));
  for (auto [entry, position] : llvm::zip(entries, positions))
    if (position >= 0 && position < static_cast<float>(kernel.sizeOf(axes.axis(op.getAlong()))))
      entry = b.make<tile::SpliceOp>(ofEntry.tileOf(b.getF32Type()), input, op.getAlong(),
                                     static_cast<int>(position));
  return b.make<tile::SpliceOp>(layout.tileOf(b.getF32Type()), entries, to.getValue(), 0);
}

Value TileEmitter::gatherFrom(Value buffer, rec::GatherOp op, LayoutAttr layout) {
  Axis from = axes.axis(op.getAlong());
  Value position = emit(op.getPosition(), layout);
  Value column = b.make<arith::FPToSIOp>(layout.tileOf(b.getI32Type()), position);
  Value exists = b.inRange(column, splat(b.i32(kernel.sizeOf(from)), layout));
  Value found = b.make<tile::GatherOp>(layout.tileOf(b.getF32Type()), buffer,
                                       b.select(exists, column, splat(b.i32(0), layout)));
  return b.select(exists, found, splat(0, layout));
}

Value TileEmitter::produce(Value value, LayoutAttr layout) {
  Operation *op = value.getDefiningOp();
  if (auto constant = dyn_cast<rec::ConstantOp>(op))
    return splat(constant.getValueAttr().getValueAsDouble(), layout);
  if (isa<arith::ConstantOp>(op))
    return splat(b.clone(*op)->getResult(0), layout);
  if (isa<rec::InputOp>(op))
    return read(BoundTensor(op), layout);
  if (auto index = dyn_cast<rec::IndexOp>(op)) {
    Axis axis = axes.axis(index.getAlong());
    Value position = indexAlong(axis, layout);
    if (origins()[axis])
      position = b.add(position, splat(origins()[axis], layout));
    return b.make<arith::SIToFPOp>(layout.tileOf(b.getF32Type()), position);
  }
  if (auto query = dyn_cast<rec::HasTokenOp>(op)) {
    Value token = splat(
        kernel.frame.pickToken(query.getPick(), kernel.sequence, origins()[rec::kTime]), layout);
    if (!query.getPick().isFixed())
      token = b.add(token, indexAlong(rec::kTime, layout));
    Value exists = b.inRange(token, splat(kernel.sequence.wholeLength, layout));
    return b.make<arith::UIToFPOp>(layout.tileOf(b.getF32Type()), exists);
  }
  if (auto wrap = dyn_cast<rec::WrapOp>(op)) {
    Value x = emit(wrap.getInput(), layout);
    return wrapped(b, x, splat(wrap.getPeriodAttr().getValueAsDouble(), layout));
  }
  if (auto rotation = dyn_cast<rec::RotateOp>(op))
    return rotate(rotation, layout);
  if (auto moved = dyn_cast<rec::GatherOp>(op))
    return gather(moved, layout);
  if (auto partner = dyn_cast<rec::PartnerOp>(op))
    return b.make<tile::ExchangeOp>(emit(partner.getInput(), layout), partner.getAlong(), 1);
  if (isa<rec::ContractOp, rec::ReduceOp>(op))
    return emitReduction(op, layoutFor(axes.of(value) | axes.summedBy(op)));
  auto operands = llvm::map_to_vector(op->getOperands(), [&](Value x) { return emit(x, layout); });
  return b.remake(op, operands, layout.tileOf(value.getType()));
}

Value TileEmitter::emit(Value value, LayoutAttr layout) {
  LayoutAttr own = project(layout, axes.of(value));
  Value tile = recall(value, own);
  if (!tile)
    tile = inScope(scopeFor(value), [&] { return remember(value, produce(value, own)); });
  return broadcast(tile, layout);
}

Value TileEmitter::read(const BoundTensor &tensor, LayoutAttr layout) {
  Value window = kernel.window(tensor, origins(), /*isAligned=*/true, /*mayOverrun=*/true);
  Value tile = b.make<tile::ReadOp>(layout.tileOf(b.getF32Type()), window);
  std::optional<Axis> overrun = kernel.overrunAxis(tensor);
  return overrun ? fillPadding(tile, *overrun, 0) : tile;
}

void TileEmitter::write(rec::OutputOp output, Value tile) {
  // What is written to the padding must not count among the magnitudes.
  Value window = kernel.window(BoundTensor(output), origins(), /*isAligned=*/true,
                               /*mayOverrun=*/!isWatched());
  tile::WriteOp::create(b, tile, window);
  watchOutput(output, tile, window);
}

void TileEmitter::locateBlock(std::optional<Axis> divided, int extent) {
  Frame &frame = kernel.frame;
  int strip = frame.func.stripHeads();
  if (divided) {
    frame.kernel.gridMultiplier = llvm::divideCeil(kernel.sizeOf(*divided), extent);
    origins()[*divided] = b.mul(kernel.takeBlockIndex(b.i32(frame.kernel.gridMultiplier)), extent);
  }
  origins()[rec::kHead] = b.mul(kernel.takeBlockIndex(b.ceilDiv(frame.headCount(), strip)), strip);
  kernel.sequence = frame.workItem(kernel.lastBlockIndex());
  frame.kernel.grid = {{frame.func.getHeadAxis().str(), strip}, frame.workItems()};
}

bool TileEmitter::isSavedAtEdges(rec::OutputOp output) {
  return !kernel.frame.work.parallel && BoundTensor(output).isPerSpan();
}

void TileEmitter::writeAfterLoop(SmallVector<std::pair<rec::OutputOp, Value>> written) {
  for (auto output : kernel.frame.func.getOps<rec::OutputOp>())
    if (!axes.of(output.getValue()).has(rec::kTime) && !isSavedAtEdges(output))
      written.emplace_back(output, emit(output.getValue(), layoutFor(axes.of(output.getDims()))));
  // A final state may overwrite the initial one, which other threads may still have to read.
  gpu::BarrierOp::create(b);
  for (auto [output, tile] : written)
    write(output, tile);
}

} // namespace recurc::emit
