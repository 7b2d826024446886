// The verifiers of the tile dialect.
#include "dialect/tile/TileOps.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "mlir/Interfaces/FunctionInterfaces.h"

using namespace mlir;

namespace recurc::tile {
namespace {

using ErrorEmitter = function_ref<InFlightDiagnostic()>;

constexpr int kMostWarps = 32;
/// More than any chip's shared memory, and small enough that a buffer's bytes fit an int.
constexpr int64_t kMostBufferElements = 1 << 24;
/// One thread initializes each mbarrier of a ring, and a block has at most this many.
constexpr unsigned kMostSlots = 1024;
/// TMA's limits: the axes of a tensor map, and the elements of its box along one.
constexpr size_t kMostMapAxes = 5;
constexpr int kLongestBox = 256;
/// The rows after which the swizzle repeats.
constexpr int kSwizzleRows = 8;

bool haveSameExtents(ArrayRef<Extent> x, ArrayRef<Extent> y) {
  return std::ranges::is_permutation(x, y);
}

Shape shapeWithout(Type type, StringAttr axis) {
  Shape shape = shapeOf(type);
  llvm::erase_if(shape, [&](Extent x) { return x.axis == axis; });
  return shape;
}

/// Either both tiles have layouts, or neither has.
LogicalResult verifySameLevel(Operation *op, Type input, Type result) {
  if ((layoutOf(input) == nullptr) != (layoutOf(result) == nullptr))
    return op->emitOpError("mixes tiles with and without layouts; use tile.convert_layout");
  return success();
}

LogicalResult verifySameElement(Operation *op, Type input, Type result) {
  if (elementOf(input) != elementOf(result))
    return op->emitOpError("must keep the element type");
  return success();
}

LogicalResult verifyPacking(Operation *op, RankedTensorType input, RankedTensorType result) {
  if (input.getEncoding() != result.getEncoding() || input.getShape() != result.getShape())
    return op->emitOpError("must change only the element type");
  if (LayoutAttr layout = layoutOf(input); layout && !layout.isFragment())
    return op->emitOpError("needs the layout of a fragment");
  return success();
}

LogicalResult verifyAccess(Operation *op, Type tile, BufferType buffer, Value column) {
  if (!elementOf(tile).isF32() && elementOf(tile) != buffer.getElementType())
    return op->emitOpError("needs a tile of f32, or of the buffer's type");
  // A layout may cover one warp's part of the buffer, or repeat a vector along another axis.
  if (layoutOf(tile))
    return success();
  Shape shape = shapeOf(tile);
  for (Extent extent : shape)
    if (sizeAlong(shapeOf(buffer), extent.axis) == 0)
      return op->emitOpError("has a tile with the axis ")
             << extent.axis << ", which the buffer lacks";
  int rows = std::max(sizeAlong(shape, buffer.getRowAxis()), 1);
  int width = std::max(sizeAlong(shape, buffer.getColumnAxis()), 1);
  if (rows != buffer.getRows() || buffer.getColumns() % width != 0)
    return op->emitOpError("needs a tile with the buffer's rows, whose width divides its columns");
  // A swizzled address is found by exclusive or, for which the first column shares no bit with the
  // columns of the tile.
  if (buffer.isSwizzled() && width != buffer.getColumns() && !llvm::isPowerOf2_32(width))
    return op->emitOpError("takes part of a swizzled buffer, so its width must be a power of two");
  std::optional<int64_t> first = getConstantIntValue(column);
  if (first && (*first < 0 || *first % width != 0 || *first >= buffer.getColumns()))
    return op->emitOpError("needs a first column in the buffer that is a multiple of ") << width;
  return success();
}

/// A tile may lack axes of its window, and then stays at their origins.
LogicalResult verifyWindowed(Operation *op, Value window, Type tile = {}) {
  auto placed = window.getDefiningOp<WindowOp>();
  if (!placed)
    return op->emitOpError("needs a window that tile.window made");
  if (!tile || layoutOf(tile))
    return success();
  for (Extent extent : shapeOf(tile))
    if (!llvm::is_contained(placed.getAxes(), extent.axis))
      return op->emitOpError("has a tile with the axis ")
             << extent.axis << ", which the window lacks";
  return success();
}

LogicalResult verifyRequest(Operation *op, TypedValue<WindowType> window, LayoutAttr layout,
                            BufferType buffer) {
  int64_t elements = int64_t{layout.registerCount()} << layout.getThreads().size();
  if (buffer.getElementType() != window.getType().getElementType() || buffer.getRows() != 1 ||
      buffer.getColumns() < elements)
    return op->emitOpError("needs a buffer of one row, with ")
           << elements << " elements of the window's type";
  return verifyWindowed(op, window);
}

LogicalResult verifyBox(Operation *op, BufferType buffer, int rows, size_t coordinates) {
  if (coordinates < 1 || coordinates > kMostMapAxes)
    return op->emitOpError("needs 1 to 5 coordinates");
  if (buffer.getPitch() != 0 || rows > kLongestBox || buffer.boxColumns() > kLongestBox ||
      buffer.boxColumns() * buffer.elementBytes() % 16 != 0)
    return op->emitOpError("needs a buffer without a pitch, and a box of up to 256 by 256 whose "
                           "rows are multiples of 16 bytes");
  return success();
}

LogicalResult verifyOrdered(Operation *op, ValueRange tiles) {
  if (!llvm::all_of(tiles, [](Value tile) { return layoutOf(tile).isFragment(); }))
    return op->emitOpError("takes the fragments of products");
  return success();
}

LogicalResult verifyStep(Operation *op, Value step) {
  if (getConstantIntValue(step).value_or(0) < 0)
    return op->emitOpError("has a negative step");
  return success();
}

LogicalResult verifySlots(Operation *op, ValueRange buffers) {
  if (!llvm::all_of(buffers, [](Value x) { return x.getDefiningOp<SlotOp>(); }))
    return op->emitOpError("orders the slots of a ring's buffers");
  return success();
}

/// The rows and the depth of a product's operand.
std::pair<int, int> operandShape(Value operand, bool isOverRows) {
  if (LayoutAttr layout = layoutOf(operand))
    return {layout.extent(layout.rowAxis()), layout.extent(layout.columnAxis())};
  auto buffer = cast<BufferType>(operand.getType());
  if (isOverRows)
    return {buffer.getColumns(), buffer.getRows()};
  return {buffer.getRows(), buffer.getColumns()};
}

} // namespace

//===--- Attributes and types ---===//

LogicalResult TileDialect::verifyOperationAttribute(Operation *op, NamedAttribute attribute) {
  StringRef name = attribute.getName();
  Attribute value = attribute.getValue();
  if (name == kRoleAttribute) {
    if (!isa<StringAttr>(value))
      return op->emitOpError("needs a role's name in ") << name;
  } else if (name == kRolesAttribute) {
    auto roles = dyn_cast<ArrayAttr>(value);
    if (!roles || roles.empty() || !llvm::all_of(roles, llvm::IsaPred<RoleAttr>))
      return op->emitOpError("needs a list of #tile.role in ") << name;
    DenseSet<StringAttr> names;
    int warps = 0;
    for (auto role : roles.getAsRange<RoleAttr>()) {
      warps += role.getWarps();
      if (!names.insert(role.getName()).second)
        return op->emitOpError("has two roles named ") << role.getName();
    }
    if (warps > kMostWarps)
      return op->emitOpError("has roles of ") << warps << " warps, and a block has at most 32";
  } else if (name == kOverflowArgumentAttribute) {
    auto function = dyn_cast<FunctionOpInterface>(op);
    auto number = dyn_cast<IntegerAttr>(value);
    if (!function || !number || number.getValue().uge(function.getNumArguments()) ||
        !isa<LLVM::LLVMPointerType>(function.getArgumentTypes()[number.getValue().getZExtValue()]))
      return op->emitOpError("needs the number of an argument that is a pointer in ") << name;
  } else if (name == kSharedBytesAttribute || name == kOverflowBytesAttribute) {
    auto bytes = dyn_cast<IntegerAttr>(value);
    if (!bytes || !bytes.getType().isSignlessInteger(64) || !llvm::isUInt<31>(bytes.getInt()))
      return op->emitOpError("needs a number of bytes, as an i64, in ") << name;
  } else if (name != kSaveRegistersAttribute && name != kFoldOffsetsAttribute &&
             name != kCarefulAttribute && name != kStepAddressesAttribute) {
    return op->emitOpError("has the unknown attribute ") << name;
  }
  return success();
}

LogicalResult AxesAttr::verify(ErrorEmitter error, ArrayRef<StringAttr> names) {
  for (StringAttr name : names)
    if (name.empty() || llvm::count(names, name) > 1)
      return error() << "each axis of a tile needs a name of its own";
  return success();
}

LogicalResult RoleAttr::verify(ErrorEmitter error, StringAttr, int warps) {
  if (warps > kMostWarps || warps < 1 || !llvm::isPowerOf2_32(warps))
    return error() << "a role has 1, 2, 4, 8, 16 or 32 warps";
  return success();
}

LogicalResult RingAttr::verify(ErrorEmitter error, StringRef, int offset, unsigned slots,
                               unsigned arrivals) {
  if (slots < 1 || slots > kMostSlots || arrivals < 1 || arrivals > kMostWarps)
    return error() << "a ring has 1 to 1024 slots, and 1 to 32 warps arrive at each";
  if (offset != kNoOffset && (offset < 0 || offset % kMbarrierBytes != 0))
    return error() << "a ring's offset is a multiple of 8 bytes";
  return success();
}

LogicalResult BufferType::verify(ErrorEmitter error, Type element, StringAttr, int rows, StringAttr,
                                 int columns, int pitch, int panelRows) {
  if (!element.isF32() && !element.isBF16() && !element.isF16())
    return error() << "a buffer holds f32, bf16 or f16";
  if (rows < 1 || columns < 1 ||
      (rows > 1 && pitch < columns && (rows % 16 != 0 || columns % 16 != 0)))
    return error() << "a buffer is one row, has a pitch, or is whole blocks of 16 by 16";
  if (pitch < 0 || int64_t{rows} * std::max(columns, pitch) > kMostBufferElements)
    return error() << "a buffer is too large, or has a negative pitch";
  if (panelRows != 0 && (rows == 1 || pitch != 0 || panelRows <= rows || panelRows % 16 != 0 ||
                         int64_t{panelRows} * columns > kMostBufferElements))
    return error() << "a buffer can be some rows only of a taller, swizzled matrix";
  return success();
}

LogicalResult WindowType::verify(ErrorEmitter error, Type element) {
  if (!element.isF32() && !element.isBF16() && !element.isF16())
    return error() << "a window holds f32, bf16 or f16";
  return success();
}

//===--- Registers ---===//

LogicalResult SplatOp::verify() {
  return verifySameElement(*this, getScalar().getType(), getType());
}

LogicalResult ScalarOp::verify() {
  if (!shapeOf(getTile().getType()).empty())
    return emitOpError("needs a tile without axes; reduce it first");
  return success();
}

LogicalResult AnyNotFiniteOp::verify() {
  if (getTiles().empty() ||
      !llvm::all_of(getTiles().getTypes(), [](Type x) { return isa<FloatType>(elementOf(x)); }))
    return emitOpError("needs one or more tiles of floats");
  return success();
}

LogicalResult IndexOp::verify() {
  if (!getType().getElementType().isSignlessInteger(32))
    return emitOpError("gives a tile of i32");
  return success();
}

LogicalResult BroadcastOp::verify() {
  Type input = getInput().getType();
  if (failed(verifySameLevel(*this, input, getType())) ||
      failed(verifySameElement(*this, input, getType())))
    return failure();
  if (getType().getElementType().isF16() || getType().getElementType().isBF16())
    return emitOpError("cannot repeat packed elements; unpack them first");
  Shape kept = shapeOf(input);
  auto isKept = [&](StringAttr axis) { return sizeAlong(kept, axis) != 0; };
  if (layoutOf(input) && layoutOf(getType()).project(isKept) != layoutOf(input))
    return emitOpError("would move data between threads");
  for (Extent extent : kept)
    if (sizeAlong(shapeOf(getType()), extent.axis) != extent.size)
      return emitOpError("must keep the axis ") << extent.axis << " and its size";
  return success();
}

LogicalResult RenameOp::verify() {
  RankedTensorType input = getInput().getType();
  if (failed(verifySameLevel(*this, input, getType())) ||
      failed(verifySameElement(*this, input, getType())))
    return failure();
  if (!layoutOf(input) && input.getShape() != getType().getShape())
    return emitOpError("must keep the shape");
  if (layoutOf(input) && layoutOf(input).registerCount() != layoutOf(getType()).registerCount())
    return emitOpError("must keep the number of registers");
  return success();
}

LogicalResult PackOp::verify() { return verifyPacking(*this, getInput().getType(), getType()); }

LogicalResult UnpackOp::verify() { return verifyPacking(*this, getInput().getType(), getType()); }

LogicalResult ConvertLayoutOp::verify() {
  if (!haveSameExtents(shapeOf(getInput().getType()), shapeOf(getType())))
    return emitOpError("must keep the axes and their sizes");
  return verifySameElement(*this, getInput().getType(), getType());
}

LogicalResult SpliceOp::verify() {
  int64_t available = 0;
  for (Value part : getParts())
    available += layoutOf(part).extent(getAxisAttr());
  int64_t start = getStartAttr().getInt();
  if (start < 0 || start + layoutOf(getType()).extent(getAxisAttr()) > available)
    return emitOpError("reaches past its parts");
  return success();
}

LogicalResult ExchangeOp::verify() {
  if (getDistanceAttr().getInt() < 1)
    return emitOpError("needs a positive distance");
  return success();
}

LogicalResult SpreadOp::verify() {
  LayoutAttr from = layoutOf(getInput()), to = layoutOf(getType());
  if (from.without(getFromAttr()).getRegisters() != to.without(getToAttr()).getRegisters())
    return emitOpError("must keep the layout of the other axes");
  return success();
}

LogicalResult ReduceOp::verify() {
  Type input = getInput().getType();
  if (failed(verifySameLevel(*this, input, getType())))
    return failure();
  if (LayoutAttr from = layoutOf(input)) {
    LayoutAttr to = layoutOf(getType());
    if (from.without(getAxisAttr()) != to && from.scattered(getAxisAttr()) != to)
      return emitOpError("must keep the layout of the other axes");
    return success();
  }
  if (sizeAlong(shapeOf(input), getAxisAttr()) == 0 ||
      !haveSameExtents(shapeWithout(input, getAxisAttr()), shapeOf(getType())))
    return emitOpError("must remove the axis ") << getAxisAttr() << " and keep the others";
  return success();
}

//===--- Matrices ---===//

LogicalResult ProductOp::verify() {
  Type left = getLeft().getType(), right = getRight().getType();
  StringAttr axis = getAxisAttr();
  int depth = sizeAlong(shapeOf(left), axis);
  Shape rows = shapeWithout(left, axis), columns = shapeWithout(right, axis);
  if (depth == 0 || depth != sizeAlong(shapeOf(right), axis) || rows.size() != 1 ||
      columns.size() != 1)
    return emitOpError("needs two matrices with the same size along ") << axis;
  if (rows[0].axis == columns[0].axis)
    return emitOpError("has the axis ")
           << rows[0].axis << " in both operands; rename it in one with tile.alias";
  if (!haveSameExtents({rows[0], columns[0]}, shapeOf(getType())))
    return emitOpError("must give the other axis of each operand");
  if (getAddend() && getAddend().getType() != getType())
    return emitOpError("needs an addend of its result's type");
  if (elementOf(left) != elementOf(right))
    return emitOpError("needs operands of one element type");
  return success();
}

LogicalResult MmaOp::verify() {
  LayoutAttr left = layoutOf(getLeft()), right = layoutOf(getRight()), result = layoutOf(getType());
  if ((left && !left.isFragment()) || !result.isFragment() || (right && !right.isFragment()))
    return emitOpError("needs the layout of fragments");
  if ((left && left.warps() != result.warps()) || (right && right.warps() != 1))
    return emitOpError("needs each warp to hold its own rows of left, and all of right");
  auto [rows, depth] = operandShape(getLeft(), getLeftOverRows());
  auto [columns, rightDepth] = operandShape(getRight(), getOverRows());
  if (depth != rightDepth || operandShape(getResult(), false) != std::pair(rows, columns) ||
      (getAddend() && getAddend().getType() != getType()))
    return emitOpError("has shapes that do not multiply");
  if (operandType() != elementOf(getRight().getType()) ||
      operandType().isF32() != (getAtom() == Atom::Tf32 || getAtom() == Atom::SplitTf32))
    return emitOpError("has operand types that its atom does not take");
  if (getAtom() != Atom::Warpgroup) {
    if (!left)
      return emitOpError("takes a buffer on the left only on a warpgroup");
    return success();
  }
  // A layout of one warp describes that warp's 16 rows of the warpgroup's 64.
  bool isWarpgroup = result.warps() == 4 || (result.warps() == 1 && left);
  if (right || !isWarpgroup || result.rowsPerWarp() != 16 || columns > 256)
    return emitOpError("on a warpgroup takes 16 rows a warp, and a buffer of up to 256 columns");
  for (Type type : getOperandTypes())
    if (auto buffer = dyn_cast<BufferType>(type); buffer && !buffer.isSwizzled())
      return emitOpError("on a warpgroup takes buffers without a pitch");
  return success();
}

LogicalResult DotOp::verify() {
  Type operand = getLeft().getType();
  if (failed(verifySameLevel(*this, operand, getType())))
    return failure();
  if (shapeOf(operand).size() != 2 || shapeOf(getType()).size() != 1 ||
      shapeWithout(operand, getAxisAttr()) != shapeOf(getType()))
    return emitOpError("takes two matrices, and gives their axis other than ") << getAxisAttr();
  LayoutAttr layout = layoutOf(operand);
  if (layout && (!layout.isFragment() || layout.columnAxis() != getAxisAttr() ||
                 layout.without(getAxisAttr()) != layoutOf(getType())))
    return emitOpError("sums the columns of fragments, and keeps the layout of their rows");
  return success();
}

LogicalResult FenceOp::verify() { return verifyOrdered(*this, getTiles()); }

LogicalResult WaitOp::verify() { return verifyOrdered(*this, getTiles()); }

LogicalResult InvertOp::verify() {
  BufferType type = getBuffer().getType();
  if (type.getRows() != type.getColumns() || !llvm::isPowerOf2_32(type.getRows()) ||
      type.getRows() < 4 || !type.getElementType().isF32())
    return emitOpError("needs a square buffer of f32, whose side is 4, 8, 16 and so on");
  return success();
}

//===--- Shared memory ---===//

LogicalResult AllocOp::verify() {
  if (getType().getPanelRows() != 0)
    return emitOpError("makes a whole matrix; take some of its rows with tile.view");
  if (!getRing() && (getSlots() != 1 || getSlotBytes()))
    return emitOpError("has slots, so it needs the name of a ring");
  if (getSlots() > kMostSlots)
    return emitOpError("has more than 1024 slots");
  if (getRing() && getOffset().has_value() != getSlotBytes().has_value())
    return emitOpError("needs both an offset and slot_bytes, or neither");
  uint64_t alignment = getType().alignment();
  if (getOffset().value_or(0) % alignment != 0 || getSlotBytes().value_or(0) % alignment != 0)
    return emitOpError("must be aligned to ") << alignment << " bytes";
  return success();
}

LogicalResult SlotOp::verify() {
  auto alloc = getBuffer().getDefiningOp<AllocOp>();
  if (!alloc || !alloc.getRing())
    return emitOpError("needs the tile.alloc of a ring's buffer");
  return verifyStep(*this, getStep());
}

LogicalResult AliasOp::verify() {
  BufferType from = getBuffer().getType(), to = getType();
  if (from.getRows() != to.getRows() || from.getColumns() != to.getColumns() ||
      from.getPitch() != to.getPitch() || from.getElementType() != to.getElementType())
    return emitOpError("must change only the names of the axes");
  return success();
}

LogicalResult ColumnsOp::verify() {
  BufferType from = getBuffer().getType(), to = getType();
  if (!from.isSwizzled() || !to.isSwizzled() || from.getRows() != to.getRows() ||
      from.getElementType() != to.getElementType() || from.getColumns() < to.getColumns() ||
      from.panelColumns() != to.panelColumns())
    return emitOpError("must take whole panels of a swizzled matrix");
  return success();
}

LogicalResult ViewOp::verify() {
  auto base = dyn_cast<BufferType>(getBase().getType());
  if (!base) {
    if (getType().isSwizzled())
      return emitOpError("in device memory needs a buffer with a pitch");
    return success();
  }
  if (base.isSwizzled() || getBase().getDefiningOp<ViewOp>())
    return emitOpError("cannot take a part of a swizzled buffer, or of another view");
  int64_t start = getConstantIntValue(getOffset()).value_or(0);
  if (start < 0 || start + getType().reachBytes() > base.bytes())
    return emitOpError("reaches outside its base, which has ") << base.bytes() << " bytes";
  if (getType().isSwizzled() && start % getType().alignment() != 0)
    return emitOpError("must be aligned to ") << getType().alignment() << " bytes";
  return success();
}

LogicalResult LoadOp::verify() {
  return verifyAccess(*this, getType(), getBuffer().getType(), getColumn());
}

LogicalResult GatherOp::verify() {
  BufferType buffer = getBuffer().getType();
  LayoutAttr layout = layoutOf(getType());
  if (!buffer.getElementType().isF32() || buffer.isSwizzled() ||
      getColumns().getType() != layout.tileOf(IntegerType::get(getContext(), 32)) ||
      layout.extent(buffer.getRowAxis()) != buffer.getRows())
    return emitOpError("needs a plain buffer of f32 with the result's rows, and columns of i32 in "
                       "the result's layout");
  return success();
}

LogicalResult StoreOp::verify() {
  return verifyAccess(*this, getTile().getType(), getBuffer().getType(), getColumn());
}

LogicalResult BarrierOp::verify() {
  if (getId() < 1 || getId() > kLastBarrierId || getWarps() < 1 || getWarps() > kMostWarps)
    return emitOpError("needs an id from 1 to 15, and 1 to 32 warps");
  return success();
}

//===--- Device memory ---===//

LogicalResult WindowOp::verify() {
  if (getOrigins().size() != getAxes().size())
    return emitOpError("needs an origin, a size and a stride for each axis");
  if (getRagged() && getWidth() > 1 && !llvm::is_contained(getAxes(), getVectorAxisAttr()))
    return emitOpError("is ragged along an axis that it lacks");
  return success();
}

LogicalResult ReadOp::verify() { return verifyWindowed(*this, getWindow(), getType()); }

LogicalResult WriteOp::verify() {
  if (getAdds() && !getWindow().getType().getElementType().isF32())
    return emitOpError("adds only to a window of f32");
  return verifyWindowed(*this, getWindow(), getTile().getType());
}

LogicalResult WatchOp::verify() {
  Type element = elementOf(getTile().getType());
  if (!element.isF32() && !element.isF16())
    return emitOpError("needs a tile of f32 or f16");
  if (getWindow() && getFirst())
    return emitOpError("takes either the elements in a window or its first ones");
  return getWindow() ? verifyWindowed(*this, getWindow(), getTile().getType()) : success();
}

LogicalResult PrefetchOp::verify() { return verifyWindowed(*this, getWindow()); }

LogicalResult RequestOp::verify() {
  return verifyRequest(*this, getWindow(), getLayout(), getBuffer().getType());
}

LogicalResult ReceiveOp::verify() {
  return verifyRequest(*this, getWindow(), layoutOf(getType()), getBuffer().getType());
}

LogicalResult FetchOp::verify() {
  Type element = getBuffer().getType().getElementType();
  if (getWindow().getType().getElementType() != element && !element.isF32())
    return emitOpError("needs a buffer of f32, or of the window's type");
  return verifyWindowed(*this, getWindow());
}

LogicalResult FetchMappedOp::verify() {
  if (getRing().has_value() != static_cast<bool>(getStep()))
    return emitOpError("needs both a ring and a step, or neither");
  BufferType type = getBuffer().getType();
  return verifyBox(*this, type, type.getRows(), getCoordinates().size());
}

LogicalResult ShareOp::verify() { return verifyStep(*this, getStep()); }

LogicalResult SendMappedOp::verify() {
  BufferType type = getBuffer().getType();
  auto rows = static_cast<int>(getRows());
  if (getCoordinates().size() < 2)
    return emitOpError("needs the coordinates of a column and a row");
  if (type.getRows() % rows != 0 || !llvm::isPowerOf2_32(warps()) ||
      (type.isSwizzled() && rows % kSwizzleRows != 0))
    return emitOpError("must give a multiple of 8 rows to each of 1, 2, 4 or more warps");
  return verifyBox(*this, type, rows, getCoordinates().size());
}

//===--- Roles and rings ---===//

LogicalResult RolesOp::verify() {
  size_t count = getRoles().size();
  auto takesWarp = [](Region &role) {
    return role.getNumArguments() == 1 && role.getArgument(0).getType().isSignlessInteger(32);
  };
  if (count == 0 || getNames().size() != count || getWarps().size() != count ||
      (getRegisters() && getRegisters()->size() != count) || !llvm::all_of(getRoles(), takesWarp))
    return emitOpError(
        "needs a name, a number of warps and a region of one argument for each role");
  if (llvm::any_of(getWarps(), [](int warps) { return warps < 1 || warps > kMostWarps; }))
    return emitOpError("needs 1 to 32 warps for each role");
  if (!getRegisters())
    return success();
  for (auto [warps, registers] : llvm::zip(getWarps(), *getRegisters()))
    if (warps % 4 != 0 || registers % 8 != 0 || registers < 24 || registers > 256)
      return emitOpError("trades registers between whole warpgroups, in multiples of 8 from 24 to "
                         "256 a thread");
  return success();
}

LogicalResult InitOp::verify() {
  if ((*this)->getParentOfType<RolesOp>())
    return emitOpError("needs the whole block, so it stands before the roles");
  return success();
}

LogicalResult ArriveOp::verify() {
  return success(succeeded(verifyStep(*this, getStep())) &&
                 succeeded(verifySlots(*this, getOrders())));
}

// Its step may be a negative constant, in a branch that is never taken.
LogicalResult AwaitOp::verify() { return verifySlots(*this, getOrders()); }

} // namespace recurc::tile
