#include "lowering/target/Target.h"

#include "dialect/contract/Error.h"

using namespace mlir;

namespace recurc {
namespace {

constexpr int kKiB = 1024;
constexpr unsigned kSixteenBits = MatrixInstruction::kBf16 | MatrixInstruction::kF16;

constexpr MatrixInstruction kWgmma{tile::Atom::Warpgroup, "wgmma", kSixteenBits, kWarpsInWarpgroup,
                                   /*isAsynchronous=*/true};
constexpr MatrixInstruction kMmaSync{tile::Atom::Warp, "mma.sync", kSixteenBits};
constexpr MatrixInstruction kTf32{.atom = tile::Atom::Tf32,
                                  .name = "mma.sync in tf32",
                                  .operands = MatrixInstruction::kF32,
                                  .roundsToTf32 = true};
constexpr MatrixInstruction kSplitTf32{tile::Atom::SplitTf32, "mma.sync in three tf32 parts",
                                       MatrixInstruction::kF32};

constexpr unsigned kSinceAmpere = kWarpRoles | kAsyncCopy;
constexpr unsigned kSinceHopper =
    kSinceAmpere | kMatrixStore | kElect | kSuspendingWait | kEarlyStart | kVectorAdds;

Target nvidiaChip(const char *name, int computeCapability, int ptxVersion, int sharedKiB,
                  unsigned features, ArrayRef<MatrixInstruction> ownInstructions = {}) {
  Target target{.chip = name,
                .computeCapability = computeCapability,
                .ptxVersion = ptxVersion,
                .isExclusive = !ownInstructions.empty(),
                .sharedBytes = sharedKiB * kKiB,
                .features = features};
  llvm::append_range(target.matrixInstructions, ownInstructions);
  target.matrixInstructions.append({kMmaSync, kTf32, kSplitTf32});
  return target;
}

Target vulkanDevice(const std::string &name, const VulkanTraits &traits) {
  // Values pass through this memory between the subgroups of a warp, and into cooperative matrices
  // whose layout in registers is unknown.
  constexpr int kPassageBytes = 4096;
  unsigned cooperative = (traits.bf16 != 0 ? MatrixInstruction::kBf16 : 0U) |
                         (traits.f16 != 0 ? MatrixInstruction::kF16 : 0U);
  bool needsPassage = traits.lanes < kWarpSize || (cooperative != 0 && traits.result == 0);
  int reserved = needsPassage ? kPassageBytes : 0;
  return {.chip = name,
          .lanes = traits.lanes,
          .leastThreads = 2 * kWarpSize,
          .mostThreads = traits.threads,
          .sharedBytes = traits.shared - reserved,
          .reservedBytes = reserved,
          .matrixInstructions = {{tile::Atom::Warp, "cooperative matrices", cooperative},
                                 {tile::Atom::SplitTf32, "multiply-adds", MatrixInstruction::kF32}},
          .vulkan = traits};
}

ModuleOp moduleOf(Operation *op) {
  return isa<ModuleOp>(op) ? cast<ModuleOp>(op) : op->getParentOfType<ModuleOp>();
}

} // namespace

ArrayRef<Target> Target::all() {
  // Name, compute capability, PTX version, KiB of shared memory, features, and the matrix
  // instructions that no other chip has.
  static const std::array kChips{
      nvidiaChip("sm_80", 80, 78, 163, kSinceAmpere),
      nvidiaChip("sm_86", 86, 78, 99, kSinceAmpere),
      nvidiaChip("sm_87", 87, 78, 163, kSinceAmpere),
      nvidiaChip("sm_89", 89, 78, 99, kSinceAmpere),
      nvidiaChip("sm_90", 90, 80, 227, kSinceHopper | kTma),
      nvidiaChip("sm_90a", 90, 80, 227, kSinceHopper | kTma | kClusters | kRegisterTrading, kWgmma),
      nvidiaChip("sm_100", 100, 86, 227, kSinceHopper),
      nvidiaChip("sm_103", 103, 88, 227, kSinceHopper),
      nvidiaChip("sm_110", 110, 90, 227, kSinceHopper),
      nvidiaChip("sm_120", 120, 87, 99, kSinceHopper),
      nvidiaChip("sm_121", 121, 88, 99, kSinceHopper),
  };
  return kChips;
}

std::optional<Target> Target::find(const std::string &name) {
  if (std::optional<VulkanTraits> traits = VulkanTraits::parse(name))
    return vulkanDevice(name, *traits);
  const auto *found = std::ranges::find(all().begin(), all().end(), name, &Target::chip);
  return found == all().end() ? std::nullopt : std::optional(*found);
}

FailureOr<Target> Target::of(Operation *op) {
  ModuleOp module = moduleOf(op);
  auto name = module->getAttrOfType<StringAttr>(kTargetAttribute);
  std::optional<Target> target;
  // Passes call this, and an exception must not cross the pass manager's frames.
  try {
    target = name ? find(name.str()) : std::nullopt;
  } catch (const Error &error) {
    return emitError(module.getLoc(), error.what());
  }
  if (!target)
    return emitError(module.getLoc(),
                     "this pass needs a GPU; give the module an attribute such as ")
           << kTargetAttribute << " = \"sm_90a\"";
  if (auto limit = module->getAttrOfType<IntegerAttr>(kSharedMemoryLimitAttribute)) {
    int64_t available = limit.getValue().getSExtValue() - target->reservedBytes;
    target->sharedBytes = static_cast<int>(std::min<int64_t>(target->sharedBytes, available));
  }
  return *target;
}

bool isForCpu(Operation *op) {
  auto name = moduleOf(op)->getAttrOfType<StringAttr>(kTargetAttribute);
  return name && name == "cpu";
}

bool MatrixInstruction::takes(Type element) const {
  return (element.isBF16() && (operands & kBf16) != 0) ||
         (element.isF16() && (operands & kF16) != 0) || (element.isF32() && (operands & kF32) != 0);
}

const MatrixInstruction *Target::instruction(tile::Atom atom) const {
  const auto *found = std::ranges::find(matrixInstructions, atom, &MatrixInstruction::atom);
  return found != matrixInstructions.end() ? found : nullptr;
}

const MatrixInstruction *Target::instructionFor(Type element, bool allowsTf32) const {
  for (const MatrixInstruction &candidate : matrixInstructions)
    if (candidate.takes(element) && (allowsTf32 || !candidate.roundsToTf32))
      return &candidate;
  return nullptr;
}

bool Target::hasAsyncProxy() const {
  return has(kTma) || llvm::any_of(matrixInstructions,
                                   [](const MatrixInstruction &x) { return x.isAsynchronous; });
}

} // namespace recurc
