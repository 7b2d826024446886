#include "dialect/tile/TileOps.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

#include "dialect/tile/TileDialect.cpp.inc"
#include "dialect/tile/TileEnums.cpp.inc"
#define GET_ATTRDEF_CLASSES
#include "dialect/tile/TileAttrs.cpp.inc"
#define GET_TYPEDEF_CLASSES
#include "dialect/tile/TileTypes.cpp.inc"
#define GET_OP_CLASSES
#include "dialect/tile/TileOps.cpp.inc"

namespace recurc::tile {
namespace {

using Effects = SmallVectorImpl<MemoryEffects::EffectInstance>;

/// A product reads those of its operands that are buffers.
void addReadsOfBuffers(Operation *op, Effects &effects) {
  for (OpOperand &operand : op->getOpOperands())
    if (isa<BufferType>(operand.get().getType()))
      effects.emplace_back(MemoryEffects::Read::get(), &operand);
}

struct Aliases : OpAsmDialectInterface {
  using OpAsmDialectInterface::OpAsmDialectInterface;

  AliasResult getAlias(Attribute attribute, raw_ostream &name) const override {
    if (auto ring = dyn_cast<RingAttr>(attribute)) {
      name << ring.getName();
    } else if (auto layout = dyn_cast<LayoutAttr>(attribute)) {
      name << "in";
      for (StringAttr axis : layout.axes())
        name << "_" << (axis == "T'" ? "source" : axis.getValue());
    } else {
      return AliasResult::NoAlias;
    }
    return AliasResult::FinalAlias;
  }
};

} // namespace

void TileDialect::initialize() {
  addAttributes<AxesAttr, LayoutAttr, RingAttr, RoleAttr>();
  addTypes<BufferType, WindowType>();
  addOperations<
#define GET_OP_LIST
#include "dialect/tile/TileOps.cpp.inc"
      >();
  addInterfaces<Aliases>();
}

bool isTile(Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  if (!tensor)
    return false;
  auto axes = dyn_cast_if_present<AxesAttr>(tensor.getEncoding());
  if (!axes)
    return layoutOf(type) != nullptr;
  // No block has registers for a longer axis. One of a single element would vanish in a layout.
  constexpr int64_t kLongestAxis = 65536;
  return std::ssize(axes.getNames()) == tensor.getRank() &&
         llvm::all_of(tensor.getShape(), [](int64_t x) { return x > 1 && x <= kLongestAxis; });
}

Shape shapeOf(Type type) {
  Shape shape;
  if (auto buffer = dyn_cast<BufferType>(type)) {
    shape = {{buffer.getRowAxis(), buffer.getRows()},
             {buffer.getColumnAxis(), buffer.getColumns()}};
    llvm::erase_if(shape, [](Extent x) { return x.axis.empty(); });
  } else if (LayoutAttr layout = layoutOf(type)) {
    for (StringAttr axis : layout.axes())
      shape.push_back({axis, layout.extent(axis)});
  } else {
    auto tensor = cast<RankedTensorType>(type);
    ArrayRef<StringAttr> names = cast<AxesAttr>(tensor.getEncoding()).getNames();
    for (auto [axis, size] : llvm::zip(names, tensor.getShape()))
      shape.push_back({axis, static_cast<int>(size)});
  }
  return shape;
}

int sizeAlong(ArrayRef<Extent> shape, StringAttr axis) {
  const auto *found = std::ranges::find(shape, axis, &Extent::axis);
  return found != shape.end() ? found->size : 0;
}

Type elementOf(Type type) {
  auto buffer = dyn_cast<BufferType>(type);
  return buffer ? buffer.getElementType() : getElementTypeOrSelf(type);
}

void AllocOp::build(OpBuilder &b, OperationState &state, BufferType type, StringRef ring,
                    int slots) {
  state.addTypes(type);
  if (ring.empty())
    return;
  auto &properties = state.getOrAddProperties<Properties>();
  properties.ring = b.getStringAttr(ring);
  properties.slots = b.getI64IntegerAttr(slots);
}

int64_t ReduceOp::scratchBytes() {
  LayoutAttr layout = layoutOf(getInput());
  if (!layout || !layout.spansWarps(getAxisAttr()) || getKind() == Combiner::Any)
    return 0;
  return static_cast<int64_t>(getWords() * sizeof(float)) << layout.getThreads().size();
}

void ProductOp::getEffects(Effects &effects) { addReadsOfBuffers(*this, effects); }

void MmaOp::getEffects(Effects &effects) { addReadsOfBuffers(*this, effects); }

} // namespace recurc::tile
