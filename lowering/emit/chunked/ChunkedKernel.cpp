// The outline of a chunked kernel: which rows, head and sequence a block takes, its mbarriers, and
// which warps take which role.
#include "lowering/emit/Kernels.h"
#include "lowering/emit/chunked/Role.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {
namespace {

/// Gives the block its rows, its heads and its sequence.
void locateScanBlock(ChunkedKernel &chunked) {
  KernelBuilder &kernel = chunked.kernel;
  Frame &frame = kernel.frame;
  Code &b = kernel.b;
  int rows = chunked.schedule.rows, heads = chunked.schedule.heads;
  if (chunked.schedule.isStaggered)
    kernel.stagger(chunked.schedule.scanWarps() * kWarpSize);
  frame.kernel.gridMultiplier = llvm::divideCeil(chunked.problem.rows, rows);
  frame.kernel.grid = {{frame.func.getHeadAxis().str(), heads}, {kSequenceCount}};
  frame.kernel.sharingHeads = heads;
  llvm::append_range(frame.kernel.sharedGroups, chunked.buffers.sharedGroups);
  Value part = kernel.takeBlockIndex(b.i32(frame.kernel.gridMultiplier));
  chunked.origins[chunked.problem.row] = b.mul(part, rows);
  chunked.rank = b.rem(part, chunked.schedule.blocksInCluster());
  chunked.origins[kHead] = b.mul(kernel.takeBlockIndex(b.div(frame.headCount(), heads)), heads);
  kernel.sequence = frame.workItem(kernel.lastBlockIndex());
  if (kernel.mayTakeLeader()) {
    Value isTaken = frame.takesPlace(kernel.lastBlockIndex()), &isLive = kernel.sequence.isLive;
    isLive = isLive ? b.bitAnd(isLive, isTaken) : isTaken;
  }
  chunked.chunks = chunked.allChunks = b.ceilDiv(kernel.sequence.length, chunked.problem.chunk);
  if (!kernel.slab)
    return;
  // The slabs divide the sequence's chunks as evenly as they can.
  auto startOf = [&](Value slab) {
    return b.div(b.mul(slab, chunked.allChunks), frame.size(kSlabCount));
  };
  chunked.skipped = startOf(kernel.slab);
  chunked.chunks = b.sub(startOf(b.add(kernel.slab, 1)), chunked.skipped);
}

//===--- One kernel, with a ring ---===//

/// Starts the roles and returns their bodies. The argument of each is its warp's number.
SmallVector<Block *> createRoles(Code &b, Value warp, ArrayRef<StringRef> names,
                                 ArrayRef<int32_t> warps, ArrayRef<int32_t> registers = {}) {
  auto op = tile::RolesOp::create(b, warp, b.getStrArrayAttr(names), b.getDenseI32ArrayAttr(warps),
                                  registers.empty() ? nullptr : b.getDenseI32ArrayAttr(registers),
                                  names.size());
  return llvm::map_to_vector(op.getRoles(), [&](Region &region) {
    return b.createBlock(&region, {}, b.getI32Type(), b.getLoc());
  });
}

/// The registers of each thread after `setmaxnreg`: in the scan, and in the other roles. Empty if
/// they all keep their even share.
SmallVector<int32_t> registerBudgets(const ChunkSchedule &schedule, int blocksPerSm,
                                     const Target &target) {
  constexpr int kGranule = 8; // `setmaxnreg` takes multiples of this
  if (schedule.borrowedRegisters == 0)
    return {};
  int even = target.registersPerSm / blocksPerSm / schedule.threads() / kGranule * kGranule;
  int lent = llvm::divideCeilSigned(schedule.borrowedRegisters * schedule.scanWarps(),
                                    schedule.supplyWarps());
  return {even + schedule.borrowedRegisters, (even - lent) / kGranule * kGranule};
}

void createRings(ChunkedKernel &chunked) {
  Code &b = chunked.kernel.b;
  const ChunkSchedule &schedule = chunked.schedule;
  SmallVector<Attribute> rings;
  auto addRing = [&](StringRef name, int slots, int arrivals) {
    auto ring = tile::RingAttr::get(b.getContext(), name, tile::kNoOffset, slots, arrivals);
    rings.push_back(ring);
    return ring;
  };
  chunked.loaded = addRing("loaded", schedule.loadedBarriers(), 1);
  chunked.prepared = addRing("prepared", schedule.slots, schedule.heads);
  // Each block of a cluster writes to the other's slots, so a slot is free only if it is in both.
  int blocks = schedule.blocksInCluster();
  chunked.freed = chunked.scanned = addRing(
      "scanned", schedule.slots, schedule.scanWarps() * (schedule.hasStoreWarp ? 1 : blocks));
  if (chunked.problem.hasEpilogue())
    chunked.freed = addRing("freed", schedule.slots, schedule.scanWarps());
  else if (schedule.hasStoreWarp)
    chunked.freed = addRing("freed", schedule.slots, blocks);
  tile::InitOp::create(b, b.getArrayAttr(rings), schedule.isClustered);
}

void emitRingKernel(ChunkedKernel &chunked, int blocksPerSm) {
  KernelBuilder &kernel = chunked.kernel;
  const ChunkSchedule &schedule = chunked.schedule;
  Code &b = kernel.b;
  createRings(chunked);
  locateScanBlock(chunked);
  // `setmaxnreg` applies to whole warpgroups. So all warps but the scan's first form one role,
  // "supply", which gives up its registers and is then divided.
  SmallVector<Block *> roles =
      createRoles(b, {}, {"scan", "supply"}, {schedule.scanWarps(), schedule.supplyWarps()},
                  registerBudgets(schedule, blocksPerSm, kernel.target));
  SmallVector<StringRef> names{"prepare", "load"};
  SmallVector<int32_t> warps{schedule.prepareWarps, 1};
  if (schedule.hasStoreWarp) {
    names.push_back("store");
    warps.push_back(1);
  }
  SmallVector<Block *> suppliers = createRoles(b, roles[1]->getArgument(0), names, warps);
  b.setInsertionPointToStart(roles[0]);
  emitScanRole(chunked, roles[0]->getArgument(0));
  b.setInsertionPointToStart(suppliers[0]);
  emitPrepareRole(chunked, suppliers[0]->getArgument(0));
  b.setInsertionPointToStart(suppliers[1]);
  emitLoadRole(chunked);
  if (schedule.hasStoreWarp) {
    b.setInsertionPointToStart(suppliers[2]);
    emitStoreRole(chunked);
  }
}

//===--- Two kernels, with images between them ---===//

/// Points the kernel at the images of its sequence and its head.
void locateImages(ChunkedKernel &chunked) {
  KernelBuilder &kernel = chunked.kernel;
  Code &b = kernel.b;
  int chunk = chunked.problem.chunk;
  Value heads = b.widen(kernel.frame.headCount());
  Value first = b.mul(b.widen(kernel.frame.firstSpan(kernel.sequence.index, chunk)), heads);
  Value start = kernel.addressOf(kernel.findBuffers(schedule::kImagesPrefix).front());
  Value index = b.add(first, b.widen(chunked.origins[kHead]));
  chunked.images = b.element(start, b.getI8Type(), b.mul(index, chunked.imageBytes));
  chunked.chunks = chunked.allChunks = b.ceilDiv(kernel.sequence.length, chunk);
}

/// Each warp prepares one chunk of one head, and a block takes neighbouring heads.
void emitPrepareKernel(ChunkedKernel &chunked) {
  KernelBuilder &kernel = chunked.kernel;
  Frame &frame = kernel.frame;
  Code &b = kernel.b;
  int warps = chunked.schedule.prepareWarps, tokens = chunked.problem.chunk;
  frame.kernel.grid = {{frame.func.getHeadAxis().str(), warps}, {kSpanCount, tokens}};
  // Every warp must reach every barrier, so a warp past the last head repeats that head's work.
  Value warp = b.div(kernel.threadIndex(), kWarpSize), heads = frame.headCount();
  Value head = b.add(b.mul(kernel.takeBlockIndex(b.ceilDiv(heads, warps)), warps), warp);
  chunked.origins[kHead] = b.min(head, b.sub(heads, 1));
  kernel.sequence = frame.sequenceOfSpan(kernel.lastBlockIndex(), tokens);
  Value chunk = b.sub(kernel.lastBlockIndex(), frame.firstSpan(kernel.sequence.index, tokens));
  locateImages(chunked);
  b.when(b.inRange(chunk, chunked.chunks), [&] { emitPreparation(chunked, chunk, warp); });
}

void emitScanKernel(ChunkedKernel &chunked) {
  KernelBuilder &kernel = chunked.kernel;
  Code &b = kernel.b;
  if (int bytes = chunked.buffers.copiedImageBytes(chunked.schedule); bytes != 0)
    chunked.copiedImage = kernel.allocate(schedule::wordsType(b.getContext(), bytes));
  locateScanBlock(chunked);
  locateImages(chunked);
  emitScanRole(chunked, b.div(kernel.threadIndex(), kWarpSize));
}

/// Whether the target can run the schedule. That fails only in a plan that has been edited.
bool canRun(const ChunkProblem &problem, const ChunkSchedule &schedule, const Target &target) {
  bool hasRing = schedule.supply == Supply::Ring;
  bool tradesWholeWarpgroups =
      target.has(kRegisterTrading) && schedule.scanWarps() % kWarpsInWarpgroup == 0;
  return hasRing == target.has(kWarpRoles) && (!schedule.usesTma || target.has(kTma)) &&
         (!schedule.isStaggered || (target.has(kEarlyStart) && problem.hasEqualSequences())) &&
         (schedule.borrowedRegisters == 0 || tradesWholeWarpgroups) &&
         (!schedule.isStacked || (schedule.heads == 1 && problem.findTwoReads())) &&
         (schedule.keyParts == 1 || (hasRing && schedule.heads == 1 && !schedule.isStacked &&
                                     !schedule.hasStoreWarp && !problem.hasEpilogue())) &&
         (!schedule.isClustered || (target.has(kClusters) && !problem.hasEpilogue() &&
                                    llvm::divideCeil(problem.rows, schedule.rows) % 2 == 0)) &&
         schedule.rows >= problem.instructionOn(target).rows() &&
         (!problem.hasEpilogue() ||
          (hasRing && schedule.rows >= problem.rows && schedule.slots > 1 && schedule.heads == 1));
}

} // namespace

LogicalResult emitChunked(plan::VariantOp variant, plan::ChunkedAttr attribute,
                          const Target &target) {
  FuncOp func = variant.getFunction();
  if (std::optional<Obstacle> obstacle = ChunkProblem::checkDecisions(func, target))
    return emitError(obstacle->location, obstacle->reason);
  ChunkSchedule schedule = ChunkSchedule::of(attribute);
  ChunkProblem problem = ChunkProblem::of(func, schedule.supply);
  schedule.keyParts = problem.keyParts();
  if (variant.getTakesNextStage() && !problem.findEpilogue())
    return variant.emitOpError("takes the next stage, but its loop has no epilogue");
  bool hasRing = schedule.supply == Supply::Ring;
  if (!canRun(problem, schedule, target))
    return variant.emitOpError("has a schedule that does not suit its loop and the target");

  std::string kind = "chunked_" + std::to_string(schedule.rows);
  if (schedule.heads > 1)
    kind += "x" + std::to_string(schedule.heads);
  int threads = schedule.threads();
  if (!hasRing) {
    kind = schedule.prepares ? "prepare" : "chunked";
    threads = kWarpSize * (schedule.prepares ? schedule.prepareWarps : schedule.scanWarps());
  }
  ChunkBuffers buffers(problem, schedule);
  if (schedule.hasStoreWarp && buffers.stored.empty())
    return variant.emitOpError("has a store warp, but no output that TMA can send from a slot");
  if (schedule.heads > 1 && buffers.sharedGroups.empty())
    return variant.emitOpError("takes several heads in a block, but they have no keys to share");
  KernelBuilder kernel(variant, kernelName(variant, kind), threads, target);
  if (!hasRing && kernel.findBuffers(schedule::kImagesPrefix).empty())
    return variant.emitOpError("has no buffer of images; run plan-separate-preparation first");
  ChunkedKernel chunked{kernel, problem, schedule, buffers, problem.instructionOn(target)};
  if (hasRing)
    emitRingKernel(chunked, static_cast<int>(variant.getBlocksPerSm()));
  else if (schedule.prepares)
    emitPrepareKernel(chunked);
  else
    emitScanKernel(chunked);
  return kernel.finish();
}

} // namespace recurc::emit
