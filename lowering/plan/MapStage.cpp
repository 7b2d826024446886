// Which ops of a graph run in its map over chunks, and how their results leave it.
//
// The map holds a chunk's tokens along the keys, and takes the rows a panel at a time, in one pass.
// So beside the ops of the chunk itself, it can run elementwise ops and sums on a token's vectors
// along either axis, with two exceptions, which go on to the tail:
// - A vector along the rows cannot depend on a sum along them, which is known only after the pass.
// - A vector along the keys that depends on such a sum cannot be summed, since several blocks may
//   divide its keys among them.
//
// It also rotates keys, and adds up the twists that are their angles' gradients.
//
// With a decay for each key, its warps divide the keys. It then rotates nothing, and sums along the
// keys only what it alone has. Each warp writes its part of such a sum, and the tail adds them up.
#include "lowering/plan/Graph.h"
#include "lowering/support/Rotations.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {

StageId Graph::addChunkStage(plan::Work work, std::string purpose) {
  StageId stage = addStage(work, std::move(purpose));
  stages[stage].takesChunks = true;
  return stage;
}

void Graph::addMapStage(Axis key, Axis row, std::string purpose) {
  mapKey = key;
  mapRow = row;
  mapStage =
      addChunkStage({.span = kMapTokens, .parallel = true, .rows = b.getStringAttr(axes.name(row))},
                    std::move(purpose));
}

Carry &Graph::addChunkCarry(StageId stage) {
  AxisSet has{kBatch, kHead, mapKey, mapRow};
  return carries.emplace_back(Carry{.stage = stage,
                                    .current = placeholder(has, mapStage.value_or(stage)),
                                    .final = placeholder(has, stage),
                                    .edge = placeholder(has, stage)});
}

void Graph::pinForMap(Value value, StageId stage) { forMap.insert(pin(value, stage)); }

bool Graph::needsChunk(Operation *op) {
  if (!mapStage)
    return false;
  // What the map has without T is a matrix's row of sources, or belongs to the whole chunk.
  auto isOfChunk = [&](Value x) {
    return axes.of(x).has(kSource) || (!axes.of(x).has(kTime) && stageOf(x) == mapStage);
  };
  return isa<chunk::ChunkDialect>(op->getDialect()) || axes.summedBy(op).has(kTime) ||
         llvm::any_of(op->getOperands(), isOfChunk);
}

bool Graph::followsRowSum(Value value) {
  if (hasStage(value) && stageOf(value) != mapStage)
    return false;
  if (auto found = followers.find(value); found != followers.end())
    return found->second;
  Operation *op = value.getDefiningOp();
  auto summed = op->getAttrOfType<StringAttr>("axis");
  bool follows = (summed && axes.axis(summed) == mapRow) ||
                 llvm::any_of(op->getOperands(), [&](Value x) { return followsRowSum(x); });
  return followers[value] = follows;
}

bool Graph::isTwistInMap(Operation *op) {
  if (mapDividesKeys)
    return false;
  if (auto twist = dyn_cast<TwistOp>(op)) {
    auto isKeyOfMap = [&](Value x) {
      return axes.of(x).features() == AxisSet{mapKey} &&
             (hasStage(x) || fitsMap(x.getDefiningOp()));
    };
    return axes.axis(twist.getAlong()) == mapKey && llvm::all_of(op->getOperands(), isKeyOfMap);
  }
  return isa<arith::AddFOp, arith::NegFOp>(op) && llvm::all_of(op->getOperands(), [&](Value x) {
           return stageOf(x) == mapStage && isTwistInMap(x.getDefiningOp());
         });
}

bool Graph::fitsMap(Operation *op) {
  if (auto found = fitting.find(op); found != fitting.end())
    return found->second;
  auto isReady = [&](Value x) {
    return hasStage(x) ? !partialAxis(x) : fitsMap(x.getDefiningOp());
  };
  if (auto rotation = dyn_cast<RotateOp>(op)) {
    Value angle = storedAngleOf(rotation);
    bool isStored = hasStage(angle) || angle.getDefiningOp<InputOp>();
    bool fits = !mapDividesKeys && isRotationOfKeys(rotation, mapKey, axes) && isStored &&
                isReady(rotation.getInput());
    return fitting[op] = fits;
  }
  if (isTwistInMap(op))
    return fitting[op] = true;
  AxisSet touched = axes.of(op->getResult(0));
  bool isLate = false,
       fits = isElementwise(op) ||
              isa<InputOp, ConstantOp, DetachOp, IndexOp, AtOp, ContractOp, ReduceOp>(op);
  for (Value operand : op->getOperands()) {
    touched = touched | axes.of(operand);
    isLate |= followsRowSum(operand);
    fits &= isReady(operand);
  }
  fits &= touched.features().within({mapKey}) || touched.features().within({mapRow});
  fits &= !isLate || !touched.has(mapRow);
  if (axes.summedBy(op).has(mapKey))
    fits &= mapDividesKeys ? isLate && isa<ContractOp>(op) : !isLate;
  return fitting[op] = fits;
}

bool Graph::mapWrites(Value value, AxisSet wanted) {
  if (!mapStage || !axes.of(value).has(kTime) || axes.of(value).features() != wanted.features())
    return false;
  if (hasStage(value))
    return stageOf(value) == mapStage && !partialAxis(value);
  // A value without a stage joins a map that runs anyway, which may save the tail its launch.
  return !results[*mapStage].empty() && firstUse(value) <= *mapStage &&
         fitsMap(value.getDefiningOp());
}

bool Graph::sumsInPlace(Value value) {
  auto isProduct = [](Value x) { return isa<ContractOp, chunk::MatmulOp>(x.getDefiningOp()); };
  if (value.getDefiningOp<arith::AddFOp>())
    return llvm::all_of(value.getDefiningOp()->getOperands(),
                        [&](Value term) { return sumsInPlace(term); });
  llvm::SetVector<Value> reached;
  reached.insert(value);
  for (size_t i = 0; i < reached.size() && !isProduct(reached[i]); ++i)
    for (Value operand : reached[i].getDefiningOp()->getOperands())
      if (axes.of(operand).has(mapKey) && stageOf(operand) == mapStage)
        reached.insert(operand);
  return llvm::none_of(llvm::drop_begin(reached), isProduct);
}

Port Graph::sumStrips(Value value, const Contributions &contributions) {
  const Port &port = contributions.port;
  // Where a strip is a whole group, its sum is the gradient, unless that has other terms. The
  // launch decides: the map writes whichever of the two tensors has an entry for each strip.
  std::string parts = kStripCount;
  bool isInPlace = sumsInPlace(value);
  if (isInPlace && contributions.values.size() == 1) {
    parts = kPartsPrefix;
    for (auto entry : port.dims.getAsRange<DimAttr>())
      parts += entry.getGroup();
    results[stageOf(value)].push_back({value, port});
  }
  auto strips = DimAttr::get(b.getContext(), axes.name(kHead), parts, /*optional=*/false,
                             /*variadic=*/false, /*block=*/0, Pick());
  Port buffer = makeBuffer({dim(kBatch), dim(kTime), strips, dim(mapKey)}, preciseType);
  buffer.isAddedTo = !isInPlace;
  results[stageOf(value)].push_back({value, buffer});
  return buffer;
}

bool Graph::servesAsBuffer(const Port &port, Value value) {
  // A scan writes its tiles along its rows, and the later stages load them so.
  StringAttr rows = hasStage(value) ? stages[stageOf(value)].work.rows : nullptr;
  return rows && (!mapStage || forMap.contains(value)) && axes.of(value).has(kTime) &&
         !precise.contains(value) && port.binding.getDtype() == vectorType &&
         axes.of(port.dims) == axes.of(value) && port.binding.getUnitAxis() == rows;
}

} // namespace recurc
