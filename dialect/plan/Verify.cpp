// The rules of a plan. A printed plan can be edited and compiled on, so these also keep numbers
// that the passes divide by, shift by or index with inside their ranges.
#include "dialect/chunk/ChunkOps.h"
#include "dialect/contract/Plan.h"
#include "dialect/contract/Signature.h"
#include "dialect/plan/PlanOps.h"
#include "dialect/rec/Extension.h"
#include "dialect/tile/TileOps.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Interfaces/FunctionInterfaces.h"
#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace recurc::plan {
namespace {

using rec::isListOfNames;
using Emit = function_ref<InFlightDiagnostic()>;

constexpr int kMostThreads = 1024, kWarpSize = 32, kMostSpanTokens = 1 << 20;

bool isPowerOfTwoIn(int64_t value, int64_t least, int64_t most) {
  return value >= least && value <= most && llvm::isPowerOf2_64(value);
}

bool isChunkLength(int tokens) { return isPowerOfTwoIn(tokens, 16, 64); }

/// Whether every entry of the dictionary, which may be null, is one of these kinds.
template <class... Kinds>
bool holdsOnly(DictionaryAttr dictionary) {
  return !dictionary ||
         llvm::all_of(dictionary, [](NamedAttribute x) { return isa<Kinds...>(x.getValue()); });
}

bool holdsIndexTypes(DictionaryAttr indices) {
  return !indices || llvm::all_of(indices, [](NamedAttribute x) {
    auto type = dyn_cast<TypeAttr>(x.getValue());
    return type && (type.getValue().isSignlessInteger(32) || type.getValue().isSignlessInteger(64));
  });
}

template <class... Kinds>
bool holdsOnly(Block *body) {
  return llvm::all_of(*body, llvm::IsaPred<Kinds...>);
}

bool holdsOneFunction(Block *body) {
  return llvm::hasSingleElement(*body) && isa<rec::FuncOp>(body->front());
}

LogicalResult requireFeature(rec::FuncOp func, StringAttr name) {
  std::optional<rec::Axis> axis = rec::AxisAnalysis(func).find(name);
  if (!axis || *axis < rec::kFirstFeature)
    return emitError(func.getLoc()) << name << " is not a feature axis of this stage";
  return success();
}

/// Whether one of a scan's first `replayed` states is computed from one of its others.
bool replayNeedsOtherState(rec::FuncOp func, unsigned replayed) {
  auto scan = dyn_cast<rec::ScanOp>(rec::findRecurrence(func));
  if (!scan)
    return false;
  llvm::SetVector<Value> needed;
  needed.insert_range(scan.getNextStates().take_front(replayed));
  for (size_t i = 0; i < needed.size(); ++i)
    if (Operation *op = needed[i].getDefiningOp())
      needed.insert_range(op->getOperands());
  return llvm::any_of(scan.getStates().drop_front(replayed),
                      [&](Value state) { return needed.contains(state); });
}

/// Each tensor of the function is bound, and each that lies in the workspace is one of the stage's
/// buffers. `next` is null, or the stage whose work the function does too.
LogicalResult verifyTensors(rec::FuncOp func, StageOp stage, StageOp next, bool writesOutputs) {
  if (auto repeats = func->getAttrOfType<StringAttr>(kRepeatedAttribute);
      repeats && !findBuffer(stage.getReads(), repeats))
    return emitError(func.getLoc()) << "the stage does not read its buffer of repeats, " << repeats;
  for (Operation &op : *func.getBody()) {
    if (!isa<rec::InputOp, rec::OutputOp>(op))
      continue;
    auto name = op.getAttrOfType<StringAttr>("name");
    auto binding = op.getAttrOfType<rec::BindingAttr>("binding");
    if (!binding)
      return emitError(op.getLoc()) << "the tensor " << name << " of a stage must be bound";
    bool isInput = isa<rec::InputOp>(op);
    if (!isBufferName(name) || (!isInput && !writesOutputs))
      continue;
    BufferOp buffer = findBuffer(isInput ? stage.getReads() : stage.getWrites(), name);
    if (!buffer && next && isInput)
      buffer = findBuffer(next.getReads(), name);
    if (!buffer)
      return emitError(op.getLoc()) << "the stage does not list the buffer " << name
                                    << " among those that it " << (isInput ? "reads" : "writes");
    if (buffer.getElementType() != binding.getDtype())
      return emitError(op.getLoc()) << "the buffer " << name << " holds " << buffer.getElementType()
                                    << ", not " << binding.getDtype();
  }
  return success();
}

/// Each stage reads only the buffers that an earlier one has written.
LogicalResult verifyOrder(Block *body) {
  DenseSet<Value> written;
  for (auto stage : body->getOps<StageOp>()) {
    for (Value buffer : stage.getReads())
      if (!written.contains(buffer))
        return stage.emitOpError("reads the buffer ")
               << buffer.getDefiningOp<BufferOp>().getNameAttr() << " before any stage writes it";
    written.insert_range(stage.getWrites());
  }
  return success();
}

bool isCountOfSubtokens(Attribute value) {
  auto count = dyn_cast<IntegerAttr>(value);
  return count && count.getType().isSignlessInteger(32) && count.getInt() > 1 &&
         count.getInt() <= kMostSubtokens;
}

LogicalResult verifyFunctionAttribute(rec::FuncOp func, StringRef name, Attribute value) {
  if (name == kIndicesAttribute)
    return success(isa<DictionaryAttr>(value) && holdsIndexTypes(cast<DictionaryAttr>(value)));
  if (name == kDecodeAttribute || name == kNarrowAttribute || name == kCancelsAttribute ||
      name == kSegmentsAttribute || name == kListedAttribute || name == kWatchedAttribute ||
      name == kSampledAttribute || name == kPartialAttribute)
    return success(isa<UnitAttr>(value));
  if (name == kSubtokensAttribute)
    return success(isCountOfSubtokens(value));
  return success((name == kRepeatedAttribute && isa<StringAttr>(value)) ||
                 (name == kWorkAttribute && isa<WorkAttr>(value)) ||
                 (name == kPrecisionAttribute && isa<PrecisionAttr>(value)) ||
                 (name == kChunkingAttribute && isa<ChunkingAttr>(value)));
}

/// Outside the index check and the work list, a total has one output. Each part has entries along B
/// and the heads to add up. The stages that clear and judge magnitudes have no tensors at all.
LogicalResult verifyTotal(rec::FuncOp func) {
  ProgramKind kind = func->getParentOfType<ProgramOp>().getKind();
  if (kind == ProgramKind::IndexCheck || kind == ProgramKind::WorkList ||
      !findBuffers(func, kMagnitudesPrefix).empty())
    return success();
  auto outputs = func.getOps<rec::OutputOp>();
  if (!llvm::hasSingleElement(outputs))
    return emitError(func.getLoc(), "a stage with a rec.total has one output");
  rec::AxisAnalysis axes(func);
  const rec::AxisSet summed{rec::kBatch, rec::kHead};
  rec::AxisSet kept = axes.of((*outputs.begin()).getDims()) - summed;
  for (auto part : func.getOps<rec::InputOp>()) {
    auto lists = [&](rec::Axis axis) {
      return llvm::any_of(part.getDims().getAsRange<rec::DimAttr>(),
                          [&](rec::DimAttr dim) { return dim.getAxis() == axes.name(axis); });
    };
    if (!llvm::all_of(summed.list(), lists) || !(axes.of(part.getDims()) - summed).within(kept))
      return emitError(part.getLoc(), "a part of a total has B, the heads, and otherwise only axes "
                                      "of the output");
  }
  return success();
}

/// The function has the shape that kernels are emitted from.
LogicalResult verifyBody(rec::FuncOp func, const Work &work) {
  Operation *recurrence = rec::findRecurrence(func);
  if (isa<rec::TotalOp>(recurrence))
    return verifyTotal(func);
  if (!func.getOps<rec::ConvAdjointOp>().empty() && !work.parallel)
    return emitError(func.getLoc(), "a stage with a rec.conv_adjoint takes spans in parallel");
  for (Operation &op : *func.getBody())
    if (auto dims = op.getAttrOfType<ArrayAttr>("dims");
        work.span == 0 && dims && rec::isPerSpan(dims))
      return emitError(op.getLoc(), "a tensor with an entry for each span needs work with a span");
  if (!rec::isLoop(recurrence))
    return success();
  for (Value output : recurrence->getResults().drop_front(recurrence->getNumOperands()))
    if (!output.hasOneUse() || !isa<rec::OutputOp>(*output.user_begin()))
      return emitError(recurrence->getLoc(),
                       "in a stage, each output of the loop goes straight to one rec.output");
  rec::AxisAnalysis axes(func);
  for (Operation &op : *func.getBody())
    if (&op != recurrence && !isa<rec::InputOp>(op) && op.getNumResults() == 1 &&
        axes.of(op.getResult(0)).has(rec::kTime))
      return emitError(op.getLoc(), "in a stage, an op with the axis T belongs in the loop");
  return success();
}

/// The attributes of a stage's function agree with its body.
LogicalResult verifyStageFunction(rec::FuncOp func) {
  Work work = Work::of(func);
  if (func->hasAttr(kWatchedAttribute) && findBuffers(func, kMagnitudesPrefix).empty())
    return emitError(func.getLoc(), "a watched stage needs a buffer of magnitudes");
  if (scalesOperands(func) && precisionOf(func).getTwoParts())
    return emitError(func.getLoc(), "f16 operands come in two parts only in a watched stage");
  if (work.rows && failed(requireFeature(func, work.rows)))
    return failure();
  ChunkingAttr chunking = chunkingOf(func);
  StringAttr rows = chunking ? chunking.getRows() : nullptr;
  if (rows && failed(requireFeature(func, rows)))
    return failure();
  if (rows && work.rows && rows != work.rows)
    return emitError(func.getLoc(), "this stage's chunking and its work name different rows");
  if (static_cast<unsigned>(work.replayed) > rec::findRecurrence(func)->getNumOperands())
    return emitError(func.getLoc(), "this stage replays more states than it has");
  if (work.replayed != 0 && replayNeedsOtherState(func, work.replayed))
    return emitError(func.getLoc(),
                     "a replayed state runs forwards, so it cannot depend on a state "
                     "that is not replayed");
  if (isChunkMap(func) &&
      (rec::findRecurrence(func)->getNumOperands() != 0 || !work.rows || !isChunkLength(work.span)))
    return emitError(func.getLoc(), "a map over chunks has no states, names its rows, and has "
                                    "spans of 16, 32 or 64 tokens");
  return verifyBody(func, work);
}

LogicalResult verifySchedule(VariantOp variant, rec::FuncOp func) {
  Operation *recurrence = rec::findRecurrence(func);
  Attribute schedule = variant.getScheduleAttr();
  if (isa_and_present<ChunkedAttr>(schedule) &&
      !(isa<chunk::LoopOp>(recurrence) && precisionOf(func) && chunkingOf(func) &&
        chunkingOf(func).getRows()))
    return variant.emitOpError("has a chunked schedule, which needs a chunk.loop with its "
                               "precision and chunking");
  if (isa_and_present<MapAttr>(schedule) != isChunkMap(func) && schedule)
    return variant.emitOpError("has a map's schedule exactly if it is a parallel chunk.loop");
  if (isa_and_present<StreamingAttr>(schedule) && !isa<rec::ConvOp>(recurrence))
    return variant.emitOpError("has a streaming schedule, which needs a rec.conv");
  if (isa_and_present<SerialAttr, DiagonalAttr, PanelsAttr>(schedule) &&
      !isa<rec::ScanOp>(recurrence))
    return variant.emitOpError("has a serial, diagonal or panel schedule, which needs a rec.scan");
  return success();
}

} // namespace

//===--- Attributes ---===//

LogicalResult PlanDialect::verifyOperationAttribute(Operation *op, NamedAttribute attribute) {
  StringRef name = attribute.getName();
  Attribute value = attribute.getValue();
  bool isValid = false;
  if (isa<ModuleOp>(op))
    isValid = (name == kSignatureAttribute && isa<SignatureAttr>(value)) ||
              (name == kOptionsAttribute && isa<OptionsAttr>(value)) ||
              (name == kRemarksAttribute && isListOfNames(value));
  else if (auto func = dyn_cast<rec::FuncOp>(op))
    isValid = succeeded(verifyFunctionAttribute(func, name, value));
  else if (auto input = dyn_cast<rec::InputOp>(op))
    isValid = (name == kTransposedAttribute && input.getDims().size() >= 2) ||
              (name == kPassedAttribute && isa<StringAttr>(value));
  else if (isa<BufferOp>(op))
    isValid = name == kSubtokensAttribute && isCountOfSubtokens(value);
  else if (isa<rec::OutputOp>(op))
    isValid = name == kAddedAttribute || name == kResultAttribute;
  if (!isValid)
    return op->emitOpError("cannot have the attribute ") << name << " = " << value;
  return success();
}

LogicalResult SignatureAttr::verify(Emit error, DictionaryAttr features, DictionaryAttr options,
                                    DictionaryAttr tensors, DictionaryAttr dropped, DictionaryAttr,
                                    DictionaryAttr indices) {
  if (!holdsOnly<IntegerAttr>(features) || !holdsOnly<BoolAttr, FloatAttr>(options) ||
      !holdsOnly<rec::BindingAttr>(tensors) || !holdsOnly<ArrayAttr>(dropped) ||
      !holdsIndexTypes(indices))
    return error() << "a signature has integer sizes, boolean or float options, bindings, lists of "
                      "dropped axes, and the types i32 or i64 of its indices";
  return success();
}

LogicalResult OptionsAttr::verify(Emit error, bool, FormRequest, int chunk, SplitRequest, bool,
                                  bool, bool, int strip) {
  if (chunk != 0 && !isChunkLength(chunk))
    return error() << "a chunk has 16, 32 or 64 tokens";
  if (!isPowerOfTwoIn(strip, 1, kWidestStrip))
    return error() << "a strip is a power of two, up to " << kWidestStrip;
  return success();
}

LogicalResult WorkAttr::verify(Emit error, bool, int span, bool parallel, int overSpans, bool,
                               int replayed, StringAttr, bool, bool) {
  for (int tokens : {span, overSpans})
    if (tokens != 0 && !isPowerOfTwoIn(tokens, 16, kMostSpanTokens))
      return error() << "a span's tokens are a power of two, and at least 16";
  if (replayed < 0 || ((parallel || replayed != 0) && span == 0))
    return error() << "parallel and replayed work need a span";
  return success();
}

LogicalResult PrecisionAttr::verify(Emit error, Type operand, bool twoParts, bool, bool careful) {
  if (!operand.isBF16() && !operand.isF16() && !operand.isF32())
    return error() << "products multiply bf16, f16 or f32";
  if (twoParts && operand.isF32())
    return error() << "only 16-bit operands come in two parts";
  if (careful && !operand.isF32())
    return error() << "only products of f32 can be careful";
  return success();
}

LogicalResult ChunkingAttr::verify(Emit error, int tokens, StringAttr) {
  if (!isChunkLength(tokens))
    return error() << "a chunk has 16, 32 or 64 tokens";
  return success();
}

LogicalResult ChunkedAttr::verify(Emit error, int rows, int heads, Supply supply, bool prepares,
                                  int slots, int prepareWarps, int borrowedRegisters, bool tma,
                                  bool storeWarp, bool stacked, bool staggered, bool clustered) {
  constexpr int kMostSlots = 16, kMostPrepareWarps = 15, kMostBorrowed = 128;
  if (!isPowerOfTwoIn(rows, 16, 256))
    return error() << "a block's rows are a power of two, from 16 to 256";
  if (slots < 1 || slots > kMostSlots || prepareWarps < 1 || prepareWarps > kMostPrepareWarps)
    return error() << "a ring has 1 to " << kMostSlots << " slots, and 1 to " << kMostPrepareWarps
                   << " prepare warps";
  if (heads < 1 || heads * rows > 256 || prepareWarps % heads != 0 ||
      (heads > 1 && supply != Supply::Ring))
    return error() << "a block's heads need a ring, as many prepare warps each, and at most 256 "
                      "rows in all";
  if (clustered && (!tma || heads > 1 || slots < 2))
    return error() << "a cluster needs TMA, two slots and one head";
  if (storeWarp && !tma)
    return error() << "a store warp needs TMA";
  if (borrowedRegisters < 0 || borrowedRegisters > kMostBorrowed || borrowedRegisters % 8 != 0)
    return error() << "registers are borrowed in multiples of 8, up to " << kMostBorrowed;
  if (supply == Supply::Ring ? prepares : slots != 1 || tma || stacked || staggered)
    return error() << "slots, TMA, stacking and staggering need a ring, whose kernel prepares its "
                      "own chunks";
  return success();
}

LogicalResult ChainAttr::verify(Emit error, int columns) {
  if (!isPowerOfTwoIn(columns, 16, 64))
    return error() << "a block of a chain takes 16, 32 or 64 columns";
  return success();
}

LogicalResult MapAttr::verify(Emit error, int panel, int slice, int panelSlots, int keySlots,
                              bool) {
  constexpr int kMostSlots = 8;
  if (!isPowerOfTwoIn(panel, 16, 64) || slice < 16 || slice > 128 || slice % 16 != 0)
    return error() << "a panel has 16, 32 or 64 rows, and a slice a multiple of 16 keys, up to 128";
  if (std::min(panelSlots, keySlots) < 1 || std::max(panelSlots, keySlots) > kMostSlots)
    return error() << "a ring has 1 to " << kMostSlots << " slots";
  return success();
}

LogicalResult SerialAttr::verify(Emit error, int threads, ArrayAttr axes, ArrayAttr threadsAlong,
                                 StringAttr, int dividedRun, int group, bool, bool,
                                 int innerLanes) {
  if (!isListOfNames(axes) || axes.size() != threadsAlong.size())
    return error() << "each axis needs a name and a count of threads";
  int64_t used = 1;
  for (Attribute entry : threadsAlong) {
    auto count = dyn_cast<IntegerAttr>(entry);
    if (!count || !count.getType().isInteger(64) || !isPowerOfTwoIn(count.getInt(), 1, threads) ||
        (used *= count.getInt()) > threads)
      return error() << "the threads along the axes are powers of two that fit in the block";
  }
  if (!isPowerOfTwoIn(threads, kWarpSize, kMostThreads) || !isPowerOfTwoIn(dividedRun, 1, 16) ||
      !isPowerOfTwoIn(group, 4, kMostThreads) || !isPowerOfTwoIn(innerLanes, 1, kWarpSize))
    return error() << "threads, runs, groups and lanes are powers of two that a block can have";
  return success();
}

LogicalResult DiagonalAttr::verify(Emit error, int threads, int lanes, int run) {
  if (!isPowerOfTwoIn(threads, kWarpSize, kMostThreads) || !isPowerOfTwoIn(lanes, 1, threads) ||
      !isPowerOfTwoIn(run, 1, 64))
    return error() << "threads, lanes and runs are powers of two that a block can have";
  return success();
}

LogicalResult StreamingAttr::verify(Emit error, int channels, int tokens, int run, bool) {
  if (!isPowerOfTwoIn(channels, 1, 8) || !isPowerOfTwoIn(tokens, 4, 32) || run < tokens ||
      run > kMostSpanTokens || run % tokens != 0)
    return error() << "a thread has up to 8 channels, reads 4 to 32 tokens at once, and takes a "
                      "multiple of those";
  return success();
}

LogicalResult CountAttr::verify(Emit error, StringRef size, int64_t divisor) {
  if (divisor < (size.empty() ? 0 : 1))
    return error() << "a count is not negative, and a divisor is positive";
  return success();
}

LogicalResult TensorMapAttr::verify(Emit error, StringRef, ArrayAttr axes, ArrayRef<int> box,
                                    int swizzleBytes) {
  constexpr size_t kMostAxes = 5;
  if (!isListOfNames(axes) || axes.size() != box.size() || box.size() > kMostAxes ||
      !isPowerOfTwoIn(swizzleBytes, 32, 128))
    return error() << "a tensor map has up to " << kMostAxes
                   << " axes, an extent for each, and a swizzle of 32, 64 or 128 bytes";
  return success();
}

//===--- Ops ---===//

LogicalResult ProgramOp::verifyRegions() {
  if (!holdsOnly<BufferOp, StageOp, RecurrenceOp>(getBody()))
    return emitOpError("holds only buffers, stages and recurrences");
  for (Operation *earlier = (*this)->getPrevNode(); earlier != nullptr;
       earlier = earlier->getPrevNode())
    if (auto other = dyn_cast<ProgramOp>(earlier); other && other.getKind() >= getKind())
      return emitOpError("is out of order: whole, segments and index_check each come once");
  // What a recurrence writes is not known until it has been cut into stages.
  if (!getOps<RecurrenceOp>().empty())
    return success();
  return verifyOrder(getBody());
}

LogicalResult RecurrenceOp::verifyRegions() {
  if (!holdsOnly<rec::BindingAttr>(getGradientsAttr()))
    return emitOpError("needs a #rec.binding for each gradient");
  if (!holdsOneFunction(getBody()) && (getBody()->empty() || !holdsOnly<FormOp>(getBody())))
    return emitOpError("holds one function, or its forms");
  return success();
}

LogicalResult FormOp::verifyRegions() {
  if (getObstacle().has_value() != getObstacleLocation().has_value() ||
      getObstacle().has_value() != getBody()->empty())
    return emitOpError("is empty exactly if it has an obstacle and its location");
  if (!holdsOneFunction(getBody()) && !holdsOnly<BufferOp, StageOp>(getBody()))
    return emitOpError("holds one function, or buffers and stages");
  return success();
}

LogicalResult BufferOp::verify() {
  if (!isBufferName(getName()))
    return emitOpError("needs a name with a '~'");
  if (getAxes().size() != getShape().size())
    return emitOpError("needs a count for each axis");
  if (getName().starts_with(kMagnitudesPrefix) && getShape().size() != kMagnitudesRank)
    return emitOpError("holds magnitudes, so it needs the axes sequence, site, copy and level");
  if (!isa<BFloat16Type, Float16Type, Float32Type, Float64Type>(getElementType()))
    return emitOpError("holds bf16, f16, f32 or f64");
  return success();
}

LogicalResult StageOp::verifyRegions() {
  if (!llvm::all_of(getOperands(), [](Value x) { return x.getDefiningOp<BufferOp>(); }))
    return emitOpError("takes the results of plan.buffer");
  for (Value written : getWrites())
    if (auto buffer = written.getDefiningOp<BufferOp>(); buffer.getResidual() && needsGradients())
      return emitOpError("depends on a gradient, so it cannot write the residual ")
             << buffer.getNameAttr();
  if (holdsOneFunction(getBody()))
    return success(succeeded(verifyStageFunction(getFunction())) &&
                   succeeded(verifyTensors(getFunction(), *this, {}, /*writesOutputs=*/true)));
  if (getBody()->empty() || !holdsOnly<VariantOp>(getBody()))
    return emitOpError("holds one function, or its variants");
  return success();
}

LogicalResult VariantOp::verifyRegions() {
  auto stage = cast<StageOp>((*this)->getParentOp());
  if (getTakesNextStage() && !stage.getNextStage())
    return emitOpError("takes the next stage, but there is none");
  if (!holdsOneFunction(getBody())) {
    if (!llvm::hasSingleElement(*getBody()) || !isa<KernelOp>(getBody()->front()))
      return emitOpError("holds one function, or one kernel");
    return success();
  }
  auto chunked = dyn_cast_if_present<ChunkedAttr>(getScheduleAttr());
  bool writesOutputs = !chunked || !chunked.getPrepares();
  StageOp next = getTakesNextStage() ? stage.getNextStage() : StageOp();
  return success(succeeded(verifyStageFunction(getFunction())) &&
                 succeeded(verifySchedule(*this, getFunction())) &&
                 succeeded(verifyTensors(getFunction(), stage, next, writesOutputs)));
}

LogicalResult KernelOp::verify() {
  auto function = dyn_cast_if_present<FunctionOpInterface>(findFunction());
  if (!function)
    return emitOpError("names no function of the module");
  // A function for the CPU takes its arguments as one array.
  auto kernel = dyn_cast<gpu::GPUFuncOp>(function.getOperation());
  if (kernel && kernel.getNumArguments() != getArguments().size())
    return emitOpError("lists ") << getArguments().size() << " arguments, but its function takes "
                                 << kernel.getNumArguments();
  if (kernel && !kernel.getKnownBlockSize() && !kernel->hasAttr(tile::kRolesAttribute))
    return emitOpError("needs a function with known_block_size, or with roles");
  return success();
}

} // namespace recurc::plan
