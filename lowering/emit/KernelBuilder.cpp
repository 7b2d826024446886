#include "lowering/emit/KernelBuilder.h"

#include "dialect/chunk/ChunkOps.h"
#include "lowering/plan/Stages.h"
#include "lowering/support/Types.h"

using namespace mlir;

namespace recurc::emit {
namespace {

gpu::GPUFuncOp createKernel(plan::VariantOp variant, StringRef name, int threads) {
  Block *top = variant->getParentOfType<ModuleOp>().getBody();
  OpBuilder b = OpBuilder::atBlockEnd(top);
  auto module = dyn_cast<gpu::GPUModuleOp>(top->back());
  if (!module)
    module = gpu::GPUModuleOp::create(b, variant.getLoc(), "kernels");
  b.setInsertionPointToEnd(module.getBody());
  auto function = gpu::GPUFuncOp::create(b, module.getLoc(), name, b.getFunctionType({}, {}));
  function->setAttr(gpu::GPUDialect::getKernelFuncAttrName(), b.getUnitAttr());
  function.setKnownBlockSizeAttr(b.getDenseI32ArrayAttr({threads, 1, 1}));
  return function;
}

Value appendParameter(gpu::GPUFuncOp function, const Argument &argument) {
  Builder b(function.getContext());
  bool isNumber = argument.kind == Argument::Kind::Size || argument.kind == Argument::Kind::Stride;
  Type type = isNumber ? Type(b.getI64Type()) : LLVM::LLVMPointerType::get(b.getContext());
  Block &entry = function.getBody().front();
  Value parameter = entry.addArgument(type, function.getLoc());
  function.setFunctionType(b.getFunctionType(entry.getArgumentTypes(), {}));
  return parameter;
}

} // namespace

KernelBuilder::KernelBuilder(plan::VariantOp variant, const std::string &name, int threads,
                             const Target &target)
    : target(target), function(createKernel(variant, name, threads)),
      b(variant.getLoc(), &function.getBody()), frame(variant.getFunction(), b,
                                                      [this](const Argument &argument, unsigned) {
                                                        return appendParameter(function, argument);
                                                      }),
      axes(frame.axes), variant(variant) {
  frame.kernel.name = name;
  frame.kernel.threads = threads;
  savingThreads = threads;
  block = wholeBlock =
      b.make<arith::IndexCastOp>(b.getI32Type(), b.make<gpu::BlockIdOp>(gpu::Dimension::x));
}

Value KernelBuilder::threadIndex() {
  return b.make<arith::IndexCastOp>(b.getI32Type(), b.make<gpu::ThreadIdOp>(gpu::Dimension::x));
}

Value KernelBuilder::takeBlockIndex(Value count) {
  Value index = b.rem(block, count);
  block = b.div(block, count);
  return index;
}

Value KernelBuilder::endOf(Axis axis) {
  if (axis == rec::kTime || axis == rec::kSource)
    return sequence.length;
  if (axis == rec::kHead)
    return frame.headCount();
  return b.i32(sizeOf(axis));
}

Value KernelBuilder::window(const BoundTensor &tensor, const Origins &origins, bool isAligned,
                            bool mayOverrun) {
  SmallVector<Attribute> names;
  SmallVector<Value> starts, sizes, strides;
  for (auto dim : tensor.dims.getAsRange<rec::DimAttr>()) {
    Axis axis = axes.axis(dim.getAxis());
    if (axis == rec::kBatch || (axis != rec::kTime && dim.getPick().isFixed()))
      continue;
    int block = axis == rec::kTime ? 1 : std::max(dim.getBlock(), 1);
    Value origin = origins[axis] ? origins[axis] : b.i32(0);
    names.push_back(nameOf(axis));
    strides.push_back(frame.stride(tensor, axis));
    if (dim.getPick() != rec::Pick() && axis != rec::kTime) {
      starts.push_back(b.add(origin, dim.getPick().distance));
      sizes.push_back(endOf(axis));
      continue;
    }
    if (dim.getPick() != rec::Pick()) {
      starts.push_back(frame.pickToken(dim.getPick(), sequence, origin));
      sizes.push_back(sequence.wholeLength);
      continue;
    }
    starts.push_back(axis == rec::kHead ? frame.headEntry(tensor, origin) : b.div(origin, block));
    Value end =
        axis == rec::kHead && !tensor.group.empty() ? frame.size(tensor.group) : endOf(axis);
    sizes.push_back(inside.has(axis) ? b.i32(tile::kUnbounded) : b.ceilDiv(end, block));
  }

  Type element = tensor.binding.getDtype();
  std::optional<Axis> unit = axes.find(tensor.binding.getUnitAxis());
  bool isFeature = unit && *unit >= rec::kFirstFeature;
  int width = std::max(tensor.binding.getAlignment() / bytesOf(element), 1);
  if (isFeature && !(mayOverrun && overrunAxis(tensor)))
    width = std::gcd(width, sizeOf(*unit));
  // Vector accesses need a contiguous axis along which the tile starts at an aligned element. That
  // is not so for a picked entry, nor along T where a sequence may start at any token.
  rec::DimAttr along = unit ? tensor.dim(axes.name(*unit)) : rec::DimAttr();
  if (!along || along.getPick().isFixed() || (unit == rec::kTime && frame.isRagged()) ||
      (unit != rec::kHead && !isAligned))
    width = 1;
  else if (int distance = along.getPick().distance; distance != 0)
    width = isFeature ? std::gcd(width, distance) : 1;
  Value pointer = frame.pointer(tensor), offset = frame.offset(tensor, sequence, {});
  return b.make<tile::WindowOp>(tile::WindowType::get(b.getContext(), element), pointer, offset,
                                b.getArrayAttr(names), starts, sizes, strides,
                                tensor.binding.getUnitAxis(), width,
                                /*ragged=*/unit && !isFeature && !inside.has(*unit));
}

std::optional<Axis> KernelBuilder::overrunAxis(const BoundTensor &tensor) {
  std::optional<Axis> unit = axes.find(tensor.binding.getUnitAxis());
  int width = kWidestAccessBytes / bytesOf(tensor.binding.getDtype());
  bool overruns = unit && axes.of(tensor.dims).features().has(*unit) && tensor.hasPaddedRows() &&
                  sizeOf(*unit) % width != 0;
  return overruns ? unit : std::nullopt;
}

KernelBuilder::Box KernelBuilder::box(const BoundTensor &tensor, BufferType type,
                                      const Origins &origins, int rows) {
  Argument map{.kind = Argument::Kind::TensorMap,
               .tensor = tensor.name,
               .swizzleBytes = type.panelRowBytes()};
  Code::Values coordinates;
  // A tensor map lists its axes from the innermost.
  auto addAxis = [&](Axis axis, int extent, Value coordinate) {
    map.mapAxes.push_back(frame.storedAxis(tensor, axis));
    map.box.push_back(extent);
    coordinates.push_back(coordinate ? coordinate : b.i32(0));
  };
  Axis columnAxis = axes.axis(type.getColumnAxis()), rowAxis = axes.axis(type.getRowAxis());
  addAxis(columnAxis, type.panelColumns(), origins[columnAxis]);
  if (rowAxis != rec::kTime)
    addAxis(rowAxis, rows, origins[rowAxis]);
  if (axes.of(tensor.dims).has(rec::kHead))
    addAxis(rec::kHead, 1, frame.headEntry(tensor, origins[rec::kHead]));
  for (auto dim : tensor.dims.getAsRange<rec::DimAttr>())
    if (dim.getPick().isFixed())
      addAxis(axes.axis(dim.getAxis()), 1, b.i32(dim.getPick().distance));
  if (axes.of(tensor.dims).has(rec::kTime))
    addAxis(rec::kTime, rowAxis == rec::kTime ? rows : 1,
            b.add(b.add(sequence.start, origins[rec::kTime]), tensor.token().distance));
  addAxis(rec::kBatch, 1, tensor.isPerSpan() ? sequence.span : sequence.batch);
  return {frame.argument(map), coordinates};
}

Value KernelBuilder::wordWindow(Value pointer, Value offset, Value size, int width) {
  Value origin = b.i32(0), stride = b.i64(1);
  return b.make<tile::WindowOp>(tile::WindowType::get(b.getContext(), b.getF32Type()), pointer,
                                offset, b.getStrArrayAttr({"word"}), origin, size, stride, "word",
                                width, /*ragged=*/false);
}

tile::AllocOp KernelBuilder::allocate(BufferType type, StringRef ring, int slots) {
  OpBuilder::InsertionGuard guard(b);
  Block &entry = function.getBody().front();
  b.setInsertionPoint(&entry, llvm::find_if_not(entry, llvm::IsaPred<tile::AllocOp>));
  return tile::AllocOp::create(b, type, ring, slots);
}

Value KernelBuilder::scratch(int64_t bytes) {
  scratchBytes = static_cast<int64_t>(llvm::alignTo(bytes, kWidestAccessBytes));
  Value all = frame.argument({Argument::Kind::Pointer, kScratchPrefix + frame.kernel.name});
  return b.element(all, b.getI8Type(), b.mul(b.widen(wholeBlock), scratchBytes));
}

void KernelBuilder::reserveForBlocks(const std::string &name, ArrayRef<Count> counts) {
  std::vector<Count> shape = frame.kernel.grid;
  llvm::append_range(shape, counts);
  shape.back().divisor *= frame.kernel.gridMultiplier;
  auto stage = cast<plan::StageOp>(variant->getParentOp());
  OpBuilder beforeStage(stage);
  Value buffer = createBuffer(beforeStage, stage.getLoc(), name, b.getF32Type(),
                              std::vector<std::string>(shape.size()), shape);
  stage.getWritesMutable().append(buffer);
}

bool KernelBuilder::mayTakeLeader() const {
  return frame.func->hasAttr(plan::kListedAttribute) && target.has(kEarlyStart) &&
         !frame.func->hasAttr(plan::kDecodeAttribute) &&
         !frame.func->hasAttr(plan::kRepeatedAttribute) &&
         !llvm::hasSingleElement(variant->getBlock()->getOps<plan::VariantOp>());
}

void KernelBuilder::fail(const Twine &reason) {
  if (!hasFailed)
    emitError(variant.getLoc(), reason);
  hasFailed = true;
}

/// Whether this is a forward pass's chain of segments, or the scan after it. Each needs all that
/// the kernel before it writes, so only the latency of its launch can be hidden.
static bool followsSummaries(const Frame &frame) {
  return !plan::optionsOf(frame.func).getBackward() &&
         (frame.work.overSegments ||
          (frame.isSegmented() && plan::writesCallersTensor(frame.func)));
}

LogicalResult KernelBuilder::finish() {
  Kernel &made = frame.kernel;
  // From sm_90 a kernel may start before the one ahead of it ends. The index check then waits
  // before its first store, and a decode before its first access. Any other kernel lists what it
  // writes, so that the runtime overlaps it only with kernels that it does not depend on.
  bool mayStartEarly = target.has(kEarlyStart) && !made.waitsToWrite;
  made.waitsAtStart |= frame.func->hasAttr(plan::kDecodeAttribute) || followsSummaries(frame);
  // A forward pass's parallel stage that reads a buffer needs an earlier kernel's results, so it
  // too can hide only the latency of its launch.
  made.waitsAtStart |= !plan::optionsOf(frame.func).getBackward() && frame.work.parallel &&
                       !cast<plan::StageOp>(variant->getParentOp()).getReads().empty();
  // A repeat usually has nothing to do, so the latency of its launch is all that it costs.
  made.waitsAtStart |= frame.func->hasAttr(plan::kRepeatedAttribute);
  made.waitsAtStart &= mayStartEarly;
  // A chunked kernel lists nothing, and so is never overlapped. Its long-running blocks would pile
  // up on the SMs that happen to come free first, instead of spreading evenly. There are three
  // exceptions. The two scans that save states for a map do not need each other, so where one
  // leaves SMs idle, they run side by side. So do two variants that share packed sequences. And the
  // blocks of segments are one wave of equal lengths.
  bool savesForMap = frame.work.span == kMapTokens && !frame.work.parallel;
  bool isChunked = !frame.func.getOps<chunk::LoopOp>().empty() && !savesForMap &&
                   !mayTakeLeader() && !frame.isSegmented();
  for (auto output : frame.func.getOps<rec::OutputOp>())
    if (mayStartEarly && !made.waitsAtStart && !isChunked)
      made.written.push_back(output.getName().str());
  reserveSavedWords();
  if (scratchBytes != 0) {
    reserveForBlocks(kScratchPrefix + made.name, {{"", scratchBytes / kF32Bytes}});
    if (!made.written.empty())
      made.written.push_back(kScratchPrefix + made.name);
  }
  frame.skipUnlessLive(sequence);
  b.setInsertionPointToEnd(&function.getBody().front());
  gpu::ReturnOp::create(b);
  eraseUnused(function);
  replaceByKernel(variant, made);
  return failure(hasFailed);
}

} // namespace recurc::emit
