#include "lowering/plan/Stages.h"

#include "dialect/contract/Interface.h"
#include "lowering/rec/Rewrites.h"
#include "lowering/support/Types.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace recurc {
namespace {

/// Searches the blocks around `user`, from the inside out. Null if there is no such buffer.
plan::BufferOp findBuffer(Operation *user, StringRef name) {
  for (Operation *op = user; op->getBlock() != nullptr; op = op->getParentOp())
    for (auto buffer : op->getBlock()->getOps<plan::BufferOp>())
      if (buffer.getName() == name)
        return buffer;
  return {};
}

template <class TensorOp>
SmallVector<Value> buffersOf(rec::FuncOp func) {
  llvm::SetVector<Value> buffers;
  for (TensorOp tensor : func.getOps<TensorOp>())
    if (plan::isBufferName(tensor.getName()))
      if (plan::BufferOp buffer = findBuffer(func, tensor.getName()))
        buffers.insert(buffer);
  return SmallVector<Value>(buffers.getArrayRef());
}

} // namespace

ArrayAttr countsAttribute(ArrayRef<Count> counts, MLIRContext *context) {
  SmallVector<Attribute> entries;
  for (const Count &count : counts)
    entries.push_back(plan::CountAttr::get(context, count.size, count.divisor));
  return ArrayAttr::get(context, entries);
}

plan::BufferOp createBuffer(OpBuilder &b, Location location, StringRef name, Type element,
                            ArrayRef<std::string> axes, ArrayRef<Count> shape) {
  return plan::BufferOp::create(b, location, b.getType<plan::BufferType>(), name, element,
                                b.getStrArrayAttr(llvm::to_vector_of<StringRef>(axes)),
                                countsAttribute(shape, b.getContext()));
}

Port declareBuffer(Operation *user, rec::AxisAnalysis &axes, const std::string &name,
                   ArrayRef<rec::DimAttr> dims, Type type) {
  bool hasTokens = llvm::any_of(dims, [](rec::DimAttr x) { return x.getAxis() == kTimeAxis; });
  std::vector<std::string> names;
  std::vector<Count> shape;
  for (rec::DimAttr entry : dims) {
    rec::Axis axis = axes.axis(entry.getAxis());
    int block = std::max(entry.getBlock(), 1);
    names.push_back(entry.getAxis().str());
    if (axis >= rec::kFirstFeature)
      shape.push_back({"", llvm::divideCeilSigned(axes.size(axis), block)});
    else if (!entry.getGroup().empty())
      shape.push_back({entry.getGroup().str()});
    else if (axis != rec::kBatch)
      shape.push_back({names.back(), block});
    else if (block > 1)
      shape.push_back({kSpanCount, block});
    else
      shape.push_back({hasTokens ? kRowCount : kSequenceCount});
  }
  OpBuilder b(user);
  plan::BufferOp buffer = createBuffer(b, user->getLoc(), name, type, names, shape);

  // If the last axis is a feature, every other stride is a multiple of its size, which is known
  // now. Otherwise the strides depend on the launch, and only an element's alignment is certain.
  bool endsInFeature = !shape.empty() && shape.back().size.empty();
  int64_t alignment = bytesOf(type);
  if (endsInFeature)
    alignment = std::gcd(kWidestAccessBytes, bytesOf(type) * shape.back().divisor);
  // TMA needs aligned rows. Without it, rows of an odd length are copied an element at a time.
  constexpr int64_t kShortestPaddedRow = 16;
  if (endsInFeature && alignment < kWidestAccessBytes &&
      shape.back().divisor > kShortestPaddedRow) {
    alignment = kWidestAccessBytes;
    buffer.setRowAlignment(kWidestAccessBytes / bytesOf(type));
  }
  return {name, b.getArrayAttr(SmallVector<Attribute>(dims)),
          rec::BindingAttr::get(b.getContext(), type, dims.empty() ? "" : dims.back().getAxis(),
                                static_cast<int>(alignment),
                                /*mappable=*/endsInFeature)};
}

int nextBufferNumber(ModuleOp module) {
  int next = 0;
  module.walk<WalkOrder::PreOrder>([&](Operation *op) {
    auto buffer = dyn_cast<plan::BufferOp>(op);
    int number = 0;
    bool isNumbered =
        buffer && llvm::to_integer(buffer.getName().drop_until(llvm::isDigit), number);
    if (isNumbered)
      next = std::max(next, number + 1);
    return isa<rec::FuncOp>(op) ? WalkResult::skip() : WalkResult::advance();
  });
  return next;
}

plan::StageOp createStage(const StageFunction &function) {
  rec::FuncOp func = function.func;
  OpBuilder b(func);
  SmallVector<Value> reads = buffersOf<rec::InputOp>(func);
  if (auto repeats = func->getAttrOfType<StringAttr>(plan::kRepeatedAttribute))
    reads.push_back(findBuffer(func, repeats));
  auto stage = plan::StageOp::create(b, func.getLoc(), function.purpose, function.isChunked, reads,
                                     buffersOf<rec::OutputOp>(func));
  Block *body = &stage.getRegion().emplaceBlock();
  func->moveBefore(body, body->end());
  return stage;
}

plan::StageOp createBareStage(OpBuilder &b, rec::FuncOp like, StringRef purpose, ValueRange reads,
                              ValueRange writes) {
  auto stage = plan::StageOp::create(b, like.getLoc(), purpose, /*chunked=*/false, reads, writes);
  OpBuilder::InsertionGuard guard(b);
  b.createBlock(&stage.getRegion());
  rec::FuncOp func = b.cloneWithoutRegions(like);
  for (StringRef decision :
       {plan::kWorkAttribute, plan::kChunkingAttribute, plan::kPrecisionAttribute,
        plan::kWatchedAttribute, plan::kSampledAttribute, plan::kRepeatedAttribute})
    func->removeAttr(decision);
  b.createBlock(&func.getRegion());
  rec::TotalOp::create(b, like.getLoc(), b.getF32Type(), ValueRange());
  return stage;
}

LogicalResult createStages(plan::FormOp form, ArrayRef<StageFunction> functions) {
  for (const StageFunction &function : functions) {
    if (failed(normalize(function.func)))
      return failure();
    createStage(function);
  }
  for (auto buffer : llvm::make_early_inc_range(form.getOps<plan::BufferOp>()))
    if (buffer->use_empty())
      buffer.erase();
  return success();
}

SmallVector<plan::StageOp> numberedStages(ModuleOp module) {
  SmallVector<plan::StageOp> stages;
  for (auto program : module.getOps<plan::ProgramOp>())
    if (program.getKind() == plan::ProgramKind::Whole ||
        program.getKind() == plan::ProgramKind::Segments)
      llvm::append_range(stages, program.getOps<plan::StageOp>());
  return stages;
}

} // namespace recurc
