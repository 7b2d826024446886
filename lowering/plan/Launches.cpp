#include "lowering/plan/Launches.h"

#include "dialect/tile/TileOps.h"
#include "lowering/plan/Passes.h"
#include "lowering/plan/Stages.h"
#include "lowering/support/Types.h"
#include "lowering/target/Target.h"

using namespace mlir;

namespace recurc {
namespace {

std::vector<std::string> stringsOf(ArrayAttr list) {
  std::vector<std::string> strings;
  if (list)
    for (StringRef entry : list.getAsValueRange<StringAttr>())
      strings.push_back(entry.str());
  return strings;
}

std::vector<Count> countsOf(ArrayAttr list) {
  std::vector<Count> counts;
  for (auto count : list.getAsRange<plan::CountAttr>())
    counts.push_back({count.getSize().str(), count.getDivisor()});
  return counts;
}

Attribute toAttribute(const Argument &argument, Builder &b) {
  MLIRContext *context = b.getContext();
  switch (argument.kind) {
  case Argument::Kind::Pointer:
    return plan::PointerAttr::get(context, argument.tensor);
  case Argument::Kind::Stride:
    return plan::StrideAttr::get(context, argument.tensor, argument.axis);
  case Argument::Kind::Size:
    return plan::SizeAttr::get(context, argument.axis);
  case Argument::Kind::TensorMap:
    break;
  }
  ArrayAttr axes = b.getStrArrayAttr(llvm::to_vector_of<StringRef>(argument.mapAxes));
  return plan::TensorMapAttr::get(context, argument.tensor, axes, argument.box,
                                  argument.swizzleBytes);
}

Argument toArgument(Attribute attribute) {
  if (auto pointer = dyn_cast<plan::PointerAttr>(attribute))
    return {Argument::Kind::Pointer, pointer.getTensor().str()};
  if (auto stride = dyn_cast<plan::StrideAttr>(attribute))
    return {Argument::Kind::Stride, stride.getTensor().str(), stride.getAxis().str()};
  if (auto size = dyn_cast<plan::SizeAttr>(attribute))
    return {.kind = Argument::Kind::Size, .axis = size.getName().str()};
  auto map = cast<plan::TensorMapAttr>(attribute);
  return {.kind = Argument::Kind::TensorMap,
          .tensor = map.getTensor().str(),
          .mapAxes = stringsOf(map.getAxes()),
          .box = map.getBox().vec(),
          .swizzleBytes = map.getSwizzleBytes()};
}

/// Two kinds of plan gain less from segments than others do:
/// - In a forward pass whose state mixes its entries, finding M takes a whole pass of its own.
/// - A backward pass's map fills the GPU without segments. With few heads, the two scans before it
///   run side by side, and so take the time of one. Segments replace that by five passes in a row:
///   three summaries, and then both scans.
constexpr int kLeastCostlySegments = 6;

class Exporter {
public:
  /// The target is null for the CPU.
  Exporter(ModuleOp module, const Target *target) : module(module), target(target) {}

  Plan run() {
    result.remarks = stringsOf(module->getAttrOfType<ArrayAttr>(plan::kRemarksAttribute));
    for (auto program : module.getOps<plan::ProgramOp>()) {
      if (std::optional<plan::FormKind> form = program.getForm())
        result.form = plan::stringifyFormKind(*form);
      if (program.getKind() == plan::ProgramKind::Segments)
        result.firstSplitStep = static_cast<int>(result.steps.size());
      for (auto stage : program.getOps<plan::StageOp>())
        exportStage(stage, program.getKind());
      // Those passes are N, M and the step itself.
      auto isChunked = [](plan::StageOp stage) { return stage.getChunked(); };
      if (program.getKind() == plan::ProgramKind::Segments &&
          !plan::optionsOf(module).getBackward() &&
          llvm::count_if(program.getOps<plan::StageOp>(), isChunked) >= 3)
        result.leastSegments = kLeastCostlySegments;
      for (auto buffer : program.getOps<plan::BufferOp>())
        exportBuffer(buffer);
    }
    return result;
  }

private:
  void exportStage(plan::StageOp stage, plan::ProgramKind kind) {
    Step step{.purpose = stage.getPurpose().str(), .recomputes = stage.getRecomputes()};
    for (auto variant : stage.getOps<plan::VariantOp>())
      for (auto kernel : variant.getOps<plan::KernelOp>())
        step.variants.push_back(exportVariant(variant, kernel));
    if (step.variants.empty())
      return;
    if (kind == plan::ProgramKind::IndexCheck) {
      result.indexCheck = step;
    } else if (kind == plan::ProgramKind::WorkList) {
      result.workList = step;
    } else {
      steps[stage] = static_cast<int>(result.steps.size());
      result.steps.push_back(step);
    }
  }

  Variant exportVariant(plan::VariantOp op, plan::KernelOp launch) {
    Variant variant{.kernel = exportKernel(launch),
                    .waveCost = op.getWaveCost().convertToDouble(),
                    .blocksPerProcessor = static_cast<int>(op.getBlocksPerSm()),
                    .takesNextStep = op.getTakesNextStage(),
                    .notes = stringsOf(op.getNotesAttr())};
    // The count of blocks for each SM also caps a thread's registers. Do not ask for more blocks
    // than the SM's shared memory holds, or the kernel would give up registers for nothing.
    if (target != nullptr)
      variant.blocksPerProcessor = std::clamp(target->blocksThatFit(variant.kernel.sharedBytes), 1,
                                              variant.blocksPerProcessor);
    if (isa_and_present<plan::MapAttr>(op.getScheduleAttr()))
      result.leastSegments = kLeastCostlySegments;
    auto program = op->getParentOfType<plan::ProgramOp>();
    if (isa_and_present<plan::DiagonalAttr>(op.getScheduleAttr()) &&
        program.getKind() == plan::ProgramKind::Whole &&
        program.getForm() == plan::FormKind::Streaming && variant.kernel.grid.front().divisor == 1)
      result.blocksForHead = static_cast<int>(variant.kernel.gridMultiplier);
    // A cluster may take longer chunks than the stage's other variants.
    auto chunked = dyn_cast_if_present<plan::ChunkedAttr>(op.getScheduleAttr());
    if (launch.getChunk() != 0 && !(chunked && chunked.getClustered() && result.chunk != 0))
      result.chunk = static_cast<int>(launch.getChunk());
    return variant;
  }

  Kernel exportKernel(plan::KernelOp op) {
    Kernel kernel{.name = op.getFunction().str(),
                  .grid = countsOf(op.getGrid()),
                  .gridMultiplier = static_cast<int64_t>(op.getGridMultiplier()),
                  .gridDivisor = static_cast<int64_t>(op.getGridDivisor()),
                  .sharedBytes = static_cast<int64_t>(op.getScratchBytes()),
                  .slabTokens = static_cast<int>(op.getSlabTokens()),
                  .isTotal = op.getIsTotal(),
                  .waitsAtStart = op.getWaitsAtStart(),
                  .written = stringsOf(op.getWrittenAttr()),
                  .waitsToWrite = op.getWaitsToWrite(),
                  .savedBytes = static_cast<int64_t>(op.getSavedBytes()),
                  .sharingHeads = static_cast<int>(op.getSharingHeads()),
                  .sharedGroups = stringsOf(op.getSharedGroupsAttr()),
                  .subtokens = static_cast<int>(op.getSubtokens())};
    for (Attribute argument : op.getArguments())
      kernel.arguments.push_back(toArgument(argument));
    auto function = dyn_cast<gpu::GPUFuncOp>(op.findFunction());
    if (function && target != nullptr) {
      auto used = function->getAttrOfType<IntegerAttr>(tile::kSharedBytesAttribute);
      if (auto overflow = function->getAttrOfType<IntegerAttr>(tile::kOverflowBytesAttribute))
        kernel.overflowBytes = overflow.getInt();
      kernel.threads = function.getKnownBlockSizeAttr()[0];
      kernel.sharedBytes = (used ? used.getValue().getSExtValue() : 0) + target->reservedBytes;
    }
    return kernel;
  }

  void exportBuffer(plan::BufferOp buffer) {
    SmallVector<int> uses;
    auto declared = buffer->getAttrOfType<IntegerAttr>(plan::kSubtokensAttribute);
    int subtokens = declared ? static_cast<int>(declared.getInt()) : 1;
    for (Operation *user : buffer->getUsers()) {
      if (!steps.contains(user))
        continue;
      uses.push_back(steps[user]);
      subtokens = std::max(subtokens, result.steps[steps[user]].variants.front().kernel.subtokens);
    }
    if (!uses.empty())
      result.temporaries.push_back({.name = buffer.getName().str(),
                                    .elementBytes = bytesOf(buffer.getElementType()),
                                    .axes = stringsOf(buffer.getAxes()),
                                    .shape = countsOf(buffer.getShape()),
                                    .firstStep = *llvm::min_element(uses),
                                    .lastStep = *llvm::max_element(uses),
                                    .isResidual = buffer.getResidual(),
                                    .rowAlignment = static_cast<int>(buffer.getRowAlignment()),
                                    .subtokens = subtokens});
  }

  ModuleOp module;
  const Target *target;
  Plan result;
  /// Each stage's place among the plan's steps.
  DenseMap<Operation *, int> steps;
};

} // namespace

std::string kernelName(plan::VariantOp variant, const Twine &kind) {
  SmallVector<plan::StageOp> stages = numberedStages(variant->getParentOfType<ModuleOp>());
  auto number =
      llvm::find(stages, cast<plan::StageOp>(variant->getParentOp())) - stages.begin() + 1;
  return number == 1 ? ("recurc_" + kind).str() : ("recurc_" + Twine(number) + "_" + kind).str();
}

void replaceByKernel(plan::VariantOp variant, const Kernel &kernel) {
  rec::FuncOp func = variant.getFunction();
  OpBuilder b(func);
  auto arguments =
      llvm::map_to_vector(kernel.arguments, [&](const Argument &x) { return toAttribute(x, b); });
  // The plan reports the chunks of its scans, which the caller may have asked for.
  plan::ChunkingAttr chunking = plan::isChunkMap(func) ? nullptr : plan::chunkingOf(func);
  int64_t scratchBytes = isForCpu(func) ? kernel.sharedBytes : 0;
  auto unlessEmpty = [&](ArrayRef<std::string> names) {
    return names.empty() ? nullptr : b.getStrArrayAttr(llvm::to_vector_of<StringRef>(names));
  };
  plan::KernelOp::create(
      b, func.getLoc(), kernel.name, countsAttribute(kernel.grid, b.getContext()),
      b.getArrayAttr(arguments), kernel.gridMultiplier, kernel.gridDivisor,
      chunking ? chunking.getTokens() : 0, scratchBytes, kernel.slabTokens, kernel.savedBytes,
      unlessEmpty(kernel.written), kernel.isTotal, kernel.waitsAtStart, kernel.waitsToWrite,
      kernel.sharingHeads, unlessEmpty(kernel.sharedGroups), plan::subtokensOf(func));
  func.erase();
}

FailureOr<Plan> exportPlan(ModuleOp module) {
  if (isForCpu(module))
    return Exporter(module, nullptr).run();
  FailureOr<Target> target = Target::of(module);
  if (failed(target))
    return failure();
  return Exporter(module, &*target).run();
}

#define GEN_PASS_DEF_PLANEXPORT
#include "lowering/plan/Passes.h.inc"

namespace {

struct PlanExport : impl::PlanExportBase<PlanExport> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    WalkResult unfinished = module.walk<WalkOrder::PreOrder>([](Operation *op) {
      if (!isa<rec::FuncOp>(op))
        return isa<FunctionOpInterface>(op) ? WalkResult::skip() : WalkResult::advance();
      emitError(op->getLoc(), "this function has not become a kernel; start again from the spec");
      return WalkResult::interrupt();
    });
    if (unfinished.wasInterrupted())
      return signalPassFailure();
    FailureOr<Plan> exported = exportPlan(module);
    if (failed(exported))
      return signalPassFailure();
    module->setAttr(kExportedPlanAttribute, StringAttr::get(&getContext(), toJson(*exported)));
    module->removeAttr(plan::kOptionsAttribute);
    module->removeAttr(plan::kRemarksAttribute);
    for (auto program : llvm::make_early_inc_range(module.getOps<plan::ProgramOp>()))
      program.erase();
  }
};

} // namespace
} // namespace recurc
