// A map's products on the tensor cores, and its other sums.
#include "lowering/emit/map/MapEmitter.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {
namespace {

/// The keys that a dot product of two states takes at once: on the tensor cores, where they are the
/// rows of a warpgroup's fragment, and otherwise.
constexpr int kDotKeys = 64, kPlainDotKeys = 16;

/// The type of a tile with this shape and no layout.
RankedTensorType withoutLayout(ArrayRef<tile::Extent> shape, Builder &b) {
  auto sizes = llvm::map_to_vector(shape, [](tile::Extent x) { return int64_t{x.size}; });
  auto names = llvm::map_to_vector(shape, [](tile::Extent x) { return x.axis; });
  return RankedTensorType::get(sizes, b.getF32Type(), tile::AxesAttr::get(b.getContext(), names));
}

} // namespace

//===--- Operands ---===//

void MapEmitter::forEachPiece(Value first, int keys, function_ref<void(int)> visit) {
  for (int distance = 0; distance < keys; distance += schedule.piece()) {
    scoped([&] {
      origins()[key] = b.add(first, distance);
      visit(distance);
    });
  }
}

Value MapEmitter::pieceOf(Value slice, int distance) {
  return b.make<tile::SpliceOp>(byPiece.tileOf(b.getF32Type()), ValueRange(slice), axes.name(key),
                                distance);
}

Value MapEmitter::allocateOperand(Value value, StringRef ring) {
  BufferType type = schedule.bufferOf(value, problem.operand, problem);
  if (!steps.operands.lookup(value).isShared)
    return b.make<tile::AllocOp>(type);
  return b.make<tile::AllocOp>(type, ring, schedule::MapSchedule::slotsOfOperand(value, problem));
}

void MapEmitter::storeKeyOperands(ArrayRef<Value> values) {
  enter(problem.roleOfKeyOperands);
  std::string ring = newRing();
  Code::Values buffers =
      llvm::map_to_vector(values, [&](Value x) { return allocateOperand(x, ring); });
  forEachPiece(b.i32(0), schedule.paddedKeys(problem), [&](int distance) {
    for (auto [value, buffer] : llvm::zip(values, buffers)) {
      Value tile = clean(value, byPiece);
      tile::StoreOp::create(b, tile, buffer, origins()[key]);
      if (distance == 0 || !isSampled())
        watchOperand(value, tile);
    }
  });
  for (auto [value, buffer] : llvm::zip(values, buffers))
    operands[value] = buffer;
}

void MapEmitter::storeOperand(Value value) {
  enter(MapRole::Pairs);
  // The rows of a composition's right operand become columns, whose padding need only be finite.
  bool isForComposition = value.getDefiningOp<chunk::BetweenOp>() &&
                          llvm::none_of(value.getUsers(), llvm::IsaPred<chunk::MatmulOp>);
  Value tile;
  if (problem.shapeOf(value) == MapShape::ByRow)
    tile = clean(value, byPanel);
  else
    tile = isForComposition ? emit(value, bySource) : triangle(value);
  Value buffer = allocateOperand(value, newRing());
  tile::StoreOp::create(b, tile, buffer, b.i32(0));
  watchOperand(value, tile);
  operands[value] = buffer;
}

Value MapEmitter::operandOf(Value value) {
  return problem.isStoredOperand(value) ? inputs.lookup(value) : operands.lookup(value);
}

Value MapEmitter::columnsOf(Value buffer, LayoutAttr layout, Value first) {
  auto type = cast<BufferType>(buffer.getType());
  int columns = layout.extent(type.getColumnAxis());
  if (type.getColumns() == columns)
    return buffer;
  auto part = BufferType::get(b.getContext(), type.getElementType(), type.getRowAxis(),
                              type.getRows(), type.getColumnAxis(), columns, 0);
  return b.make<tile::ColumnsOp>(part, buffer, first);
}

//===--- Products ---===//

Value MapEmitter::multiply(Factor left, Factor right, Value addend, LayoutAttr layout) {
  auto buffer = dyn_cast<BufferType>(left.value.getType());
  if (!buffer && !problem.operand.isF32()) {
    left.value =
        b.make<tile::PackOp>(tile::layoutOf(left.value).tileOf(problem.operand), left.value);
  } else if (buffer && atom != tile::Atom::Warpgroup) {
    // Only a warpgroup's instruction reads its left operand from shared memory.
    auto [rows, columns] = std::pair(buffer.getRowAxis(), buffer.getColumnAxis());
    if (left.isOverRows)
      std::swap(rows, columns);
    int depth = left.isOverRows ? buffer.getRows() : buffer.getColumns();
    auto fragment = LayoutAttr::fragment(rows, layout.extent(layout.rowAxis()), columns, depth,
                                         kWarpsInWarpgroup);
    left = {b.make<tile::LoadOp>(fragment.tileOf(problem.operand), left.value, b.i32(0))};
  }
  return b.make<tile::MmaOp>(layout.tileOf(b.getF32Type()), atom, left.value, right.value, addend,
                             right.isOverRows, left.isOverRows);
}

Value MapEmitter::addTerm(Value sum, Value term, LayoutAttr layout) {
  // A product that is a KeySum by itself has been computed by the time that it is a term.
  bool isKnown = origins()[row] == nullptr && problem.sumsRows(term);
  if (!problem.isProduct(term) || isKnown) {
    Value tile = emit(term, layout);
    return sum ? b.addf(sum, tile) : tile;
  }
  bool isByKey = problem.shapeOf(term) == MapShape::ByKey;
  if (std::optional<schedule::StateProduct> product = problem.stateProductOf(term)) {
    Value state = inputs.lookup(product->state), tokens = product->tokens;
    if (!isByKey)
      return multiply({operandOf(tokens)}, {state}, sum, layout);
    if (problem.dividesKeys())
      return multiply({state, /*isOverRows=*/true}, {operandOf(tokens)}, sum, layout);
    bool isInRegisters = !problem.isStoredOperand(tokens) && problem.productsIn(tokens) == 0;
    Value left = isInRegisters ? clean(tokens, byPanel) : operandOf(tokens);
    if (isInRegisters)
      watchOperand(tokens, left);
    return multiply({left}, {columnsOf(state, layout, origins()[key]), /*isOverRows=*/true}, sum,
                    layout);
  }
  auto matmul = term.getDefiningOp<chunk::MatmulOp>();
  Value tokens = operandOf(matmul.getTokens());
  return multiply(
      {operandOf(matmul.getMatrix()), matmul.getTransposed()},
      {isByKey ? columnsOf(tokens, layout, origins()[key]) : tokens, /*isOverRows=*/true}, sum,
      layout);
}

Value MapEmitter::finishKeySum(const schedule::KeySum &keySum, Value sum) {
  // Products go first, so that they follow one another on one accumulator.
  for (bool takesProducts : {true, false})
    for (Value term : keySum.laterTerms)
      if (problem.isProduct(term) == takesProducts)
        sum = addTerm(sum, term, bySlice);
  return sum;
}

//===--- Sums along the rows ---===//

bool MapEmitter::dotsStatesOnTensorCores() const {
  // Where the map divides its keys, the role may have `wgmma` running. Each `mma.sync` would then
  // wait for one of those.
  if (problem.dividesKeys() && atom == tile::Atom::Warpgroup)
    return false;
  return !problem.operand.isF32() && schedule.heldKeys(problem) % kDotKeys == 0;
}

LayoutAttr MapEmitter::byState() {
  return LayoutAttr::fragment(kernel.nameOf(key), kDotKeys, kernel.nameOf(row), schedule.panel,
                              kWarpsInWarpgroup);
}

Value MapEmitter::startRowSum(Value sum) {
  if (problem.shapeOf(sum) == MapShape::Matrix) {
    enter(MapRole::Pairs);
    return splat(0, bySource);
  }
  enter(problem.roleOfVector(sum));
  if (!problem.stateDotOf(sum)) {
    auto extreme = sum.getDefiningOp<ReduceOp>();
    double sign = extreme && extreme.getKind() == Reduction::Max ? -1 : 1;
    return splat(extreme ? sign * INFINITY : 0, project(byPanel, {kTime}));
  }
  StringAttr rows = kernel.nameOf(row), keys = kernel.nameOf(key);
  if (dotsStatesOnTensorCores() || problem.dividesKeys())
    return splat(0, byState().without(rows));
  return splat(0,
               LayoutAttr::cyclic(b.getContext(), {{rows, schedule.panel}, {keys, kPlainDotKeys}},
                                  kWarpsInWarpgroup));
}

Value MapEmitter::addPanel(Value sum, Value sofar) {
  if (auto pair = sum.getDefiningOp<chunk::PairOp>()) {
    enter(MapRole::Pairs);
    return multiply({operandOf(pair.getReader())}, {operandOf(pair.getWriter())}, sofar, bySource);
  }
  enter(problem.roleOfVector(sum));
  if (ContractOp dot = problem.stateDotOf(sum))
    return addStateDot(dot, sofar);
  return addColumns(sum.getDefiningOp(), byPanel, sofar);
}

/// Every piece of the keys adds to the same entries of `sofar`, whose total is all that matters. A
/// map that divides its keys holds one piece, and so has each key's own sum.
Value MapEmitter::addStateDot(ContractOp dot, Value sofar) {
  bool usesTensorCores = dotsStatesOnTensorCores();
  auto piece = cast<RankedTensorType>(sofar.getType());
  if (usesTensorCores || problem.dividesKeys())
    piece = byState().tileOf(usesTensorCores ? problem.operand : b.getF32Type());
  int width = tile::layoutOf(piece).extent(kernel.nameOf(key));
  for (int first = 0; first < schedule.heldKeys(problem); first += width) {
    Value left = b.make<tile::LoadOp>(piece, inputs.lookup(dot.getLhs()), b.i32(first));
    Value right = b.make<tile::LoadOp>(piece, inputs.lookup(dot.getRhs()), b.i32(first));
    Value terms = usesTensorCores
                      ? b.make<tile::DotOp>(sofar.getType(), left, right, axes.name(row))
                      : b.mulf(left, right);
    if (terms.getType() != sofar.getType())
      terms = reduce(tile::Combiner::Sum, terms, row);
    sofar = b.addf(sofar, terms);
  }
  return sofar;
}

Value MapEmitter::addColumns(Operation *sum, LayoutAttr layout, Value sofar) {
  Value part;
  if (problem.dotsOperands(sum->getResult(0))) {
    // The operands stay packed, and the tensor cores multiply them exactly.
    Axis axis = axes.axis(layout.columnAxis());
    Value column = axis == key ? origins()[key] : b.i32(0);
    auto tiles = llvm::map_to_vector(sum->getOperands(), [&](Value x) {
      return b.make<tile::LoadOp>(layout.tileOf(problem.operand), operandOf(x), column);
    });
    part = b.make<tile::DotOp>(project(layout, {kTime}).tileOf(b.getF32Type()), tiles[0], tiles[1],
                               axes.name(axis));
  } else {
    part = emitReduction(sum, layout);
  }
  auto extreme = dyn_cast<ReduceOp>(sum);
  if (!sofar || !extreme)
    return sofar ? b.addf(sofar, part) : part;
  return extreme.getKind() == Reduction::Max ? b.make<arith::MaximumFOp>(sofar, part)
                                             : b.make<arith::MinimumFOp>(sofar, part);
}

/// `tile-assign-layouts` lowers such a sum, if it may choose the layout of the result.
Value MapEmitter::sumAcrossWarps(Value tile, Axis axis) {
  tile::Shape shape = tile::shapeOf(tile.getType());
  Value terms = b.make<tile::ConvertLayoutOp>(withoutLayout(shape, b), tile);
  llvm::erase_if(shape, [&](tile::Extent x) { return x.axis == kernel.nameOf(axis); });
  return b.make<tile::ReduceOp>(withoutLayout(shape, b), tile::Combiner::Sum, terms,
                                axes.name(axis), /*scratch=*/nullptr);
}

} // namespace recurc::emit
