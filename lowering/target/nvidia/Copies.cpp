// Asynchronous copies between device memory and shared memory.
#include "lowering/support/Types.h"
#include "lowering/target/nvidia/PtxThread.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;

namespace recurc::distribute {
namespace {

Value inSpace(Code &b, Value pointer, NVVM::NVVMMemorySpace space) {
  return b.make<LLVM::AddrSpaceCastOp>(
      LLVM::LLVMPointerType::get(b.getContext(), static_cast<unsigned>(space)), pointer);
}

} // namespace

void PtxThread::copyAsync(Value to, Value from, int bytes, Value present) {
  // Only a copy of 16 bytes can bypass the L1 cache.
  auto cache = bytes == 16 ? NVVM::LoadCacheModifierKind::CG : NVVM::LoadCacheModifierKind::CA;
  NVVM::CpAsyncOp::create(b, to, inSpace(b, from, NVVM::NVVMMemorySpace::Global), bytes, cache,
                          present);
}

void PtxThread::lower(tile::FetchOp op) {
  auto window = op.getWindow().getDefiningOp<tile::WindowOp>();
  BufferType type = op.getBuffer().getType();
  if (window.getType().getElementType() != type.getElementType() && !std::exchange(isBroken, true))
    op.emitOpError("on CUDA needs a window and a buffer of one element type");
  bool isVector = window.getVectorAxisAttr() == type.getColumnAxis() && !window.getRagged();
  int width = isVector ? static_cast<int>(window.getWidth()) : 1;
  int bytes = width * type.elementBytes(), runsInRow = type.getColumns() / width;
  auto copyRun = [&](Value run) {
    Value row = b.div(run, runsInRow), column = b.mul(b.rem(run, runsInRow), width);
    Value offset = window.getOffset(), isInside = b.integer(1, b.getI1Type());
    for (auto [axis, origin, size, stride] :
         llvm::zip(window.getAxes(), window.getOrigins(), window.getSizes(), window.getStrides())) {
      Value position = origin;
      if (axis == type.getRowAxis())
        position = b.add(origin, row);
      else if (axis == type.getColumnAxis())
        position = b.add(origin, column);
      offset = b.add(offset, b.mul(b.widen(position), stride));
      isInside = b.bitAnd(isInside, b.inRange(position, size));
    }
    Value from = b.element(window.getPointer(), type.getElementType(), offset);
    Value to = sharedPointer(addressIn(op.getBuffer(), row, column));
    if (bytes == 2) {
      Value word = loadGlobal(from, isInside, bytes)[0];
      LLVM::StoreOp::create(b, b.make<arith::TruncIOp>(b.getI16Type(), word), to, bytes);
      return;
    }
    copyAsync(to, from, bytes, b.select(isInside, b.i32(bytes), b.i32(0)));
  };
  b.loop(lane(), type.getRows() * runsInRow, kWarpSize, copyRun);
}

void PtxThread::lower(tile::FetchMappedOp op) {
  if (!require(target.has(kTma), op, "TMA"))
    return;
  if (!op.getRing()) {
    op.emitOpError("has no ring to complete on; run tile-form-rings first");
    isBroken = true;
    return;
  }
  BufferType type = op.getBuffer().getType();
  Value barrier = sharedPointer(barrierAddress(*op.getRing(), op.getStep()));
  // A block's own shared memory has the same addresses in its cluster's space.
  Type clusterPointer = LLVM::LLVMPointerType::get(
      b.getContext(), static_cast<unsigned>(NVVM::NVVMMemorySpace::SharedCluster));
  b.when(elect(), [&] {
    NVVM::MBarrierExpectTxOp::create(b, barrier, b.i32(type.bytes()));
    for (int panel = 0; panel < type.getColumns() / type.boxColumns(); ++panel) {
      Value start = b.add(registers[op.getBuffer()][0], panel * type.panelBytes());
      Registers coordinates(op.getCoordinates());
      coordinates[0] = b.add(coordinates[0], panel * type.panelColumns());
      NVVM::CpAsyncBulkTensorGlobalToSharedClusterOp::create(
          b, b.make<LLVM::IntToPtrOp>(clusterPointer, start, nullptr), op.getMap(), coordinates,
          barrier,
          /*im2colOffsets=*/ValueRange(), /*multicastMask=*/Value(), /*l2CacheHint=*/Value(),
          NVVM::TMALoadMode::TILE, /*isCTAOnly=*/false, /*group=*/nullptr, /*predicate=*/Value());
    }
  });
}

namespace {

/// Contiguous bytes of shared memory, which begin `skipped` bytes after a buffer's start.
struct Stretch {
  Value buffer;
  int skipped = 0, bytes = 0;
  /// In a ring: its name, the step whose slot this lies in, and where it would start in slot 0.
  StringAttr ring;
  Value step;
  int64_t start = 0;

  [[nodiscard]] bool isFollowedBy(const Stretch &next) const {
    return step && ring == next.ring && step == next.step && start + bytes == next.start;
  }
};

Stretch stretchOf(Value buffer, int skipped, int bytes) {
  Stretch stretch{buffer, skipped, bytes};
  std::optional<int64_t> offset = 0;
  if (auto view = buffer.getDefiningOp<tile::ViewOp>()) {
    offset = getConstantIntValue(view.getOffset());
    buffer = view.getBase();
  }
  auto slot = buffer.getDefiningOp<tile::SlotOp>();
  if (!slot || !offset)
    return stretch;
  auto alloc = slot.getBuffer().getDefiningOp<tile::AllocOp>();
  stretch.ring = alloc.getRingAttr();
  stretch.step = slot.getStep();
  stretch.start = static_cast<int64_t>(alloc.getOffset().value_or(0)) + *offset + skipped;
  return stretch;
}

/// The other block's scan waits for the last of the copies, and each takes time to start. So they
/// are as few as the buffers' places allow.
SmallVector<Stretch> joinStretches(ValueRange buffers) {
  SmallVector<Stretch> stretches, joined;
  for (Value buffer : buffers) {
    auto type = cast<BufferType>(buffer.getType());
    // Some rows of a taller matrix are contiguous only within a panel.
    int pieces = type.reachBytes() > type.bytes() ? type.getColumns() / type.panelColumns() : 1;
    for (int piece = 0; piece < pieces; ++piece)
      stretches.push_back(
          stretchOf(buffer, piece * type.panelBytes(), tile::ShareOp::bytesOf(type) / pieces));
  }
  llvm::sort(stretches, [](const Stretch &x, const Stretch &y) { return x.start < y.start; });
  for (const Stretch &stretch : stretches) {
    if (!joined.empty() && joined.back().isFollowedBy(stretch))
      joined.back().bytes += stretch.bytes;
    else
      joined.push_back(stretch);
  }
  return joined;
}

} // namespace

void PtxThread::lower(tile::ShareOp op) {
  if (!require(target.has(kClusters), op, "clusters"))
    return;
  Value barrier = inOtherBlock(barrierAddress(op.getRing(), op.getStep()));
  b.when(elect(), [&] {
    for (const Stretch &stretch : joinStretches(op.getBuffers())) {
      Value start = b.add(addressOf(stretch.buffer), stretch.skipped);
      ptx("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [$0], [$1], " +
              Twine(stretch.bytes) + ", [$2];",
          {}, {inOtherBlock(start), start, barrier}, Effect::Memory);
    }
  });
}

void PtxThread::lower(tile::SendMappedOp op) {
  if (!require(target.has(kTma), op, "TMA"))
    return;
  BufferType type = op.getBuffer().getType();
  // The shuffle shows ptxas that the row is the same in every lane, as TMA's operands must be.
  Value warp = shuffle(b.div(thread, kWarpSize), b.i32(0), kWarpSize - 1)[0];
  Value row = b.mul(b.rem(warp, op.warps()), op.getRows());
  Value start = b.add(addressOf(op.getBuffer()), b.mul(row, type.panelRowBytes()));
  b.when(elect(), [&] {
    for (int panel = 0; panel < type.getColumns() / type.boxColumns(); ++panel) {
      Registers coordinates(op.getCoordinates());
      coordinates[0] = b.add(coordinates[0], panel * type.panelColumns());
      coordinates[1] = b.add(coordinates[1], row);
      NVVM::CpAsyncBulkTensorSharedCTAToGlobalOp::create(
          b, op.getMap(), sharedPointer(start, panel * type.panelBytes()), coordinates,
          /*l2CacheHint=*/Value(), NVVM::TMAStoreMode::TILE, /*predicate=*/Value());
    }
    NVVM::CpAsyncBulkCommitGroupOp::create(b);
  });
}

/// Only the lane that was elected has anything to wait for.
void PtxThread::lower(tile::DrainOp op) {
  if (require(target.has(kTma), op, "TMA"))
    NVVM::CpAsyncBulkWaitGroupOp::create(b, b.getI32IntegerAttr(0), /*read=*/b.getUnitAttr());
}

Value PtxThread::ownRun(Value buffer, size_t run, int bytes) {
  return foldedPointer(b.add(registers[buffer][0], b.mul(thread, bytes)),
                       static_cast<int>(run) * bytes * (*kernel.getKnownBlockSize())[0]);
}

void PtxThread::lower(tile::RequestOp op) {
  auto window = op.getWindow().getDefiningOp<tile::WindowOp>();
  LayoutAttr layout = op.getLayout();
  StringAttr axis = window.getVectorAxisAttr();
  int width = layout.runLength(axis, static_cast<int>(window.getWidth()));
  int element = bytesOf(window.getType().getElementType());
  size_t index = 0;
  forEachRun(window, layout, width, [&](const Run &run, Value address, Value isInside) {
    Value count = b.i32(width);
    if (window.getRagged() && width > 1)
      count =
          b.min(count, b.sub(remaining(window, layout), layout.coordinate(run.members[0], axis)));
    copyAsync(ownRun(op.getBuffer(), index++, width * element), address, width * element,
              b.select(isInside, b.mul(count, element), b.i32(0)));
  });
}

void PtxThread::lower(tile::CollectOp) { ptx("cp.async.wait_all;", {}, {}, Effect::Memory); }

void PtxThread::lower(tile::ReceiveOp op) {
  auto window = op.getWindow().getDefiningOp<tile::WindowOp>();
  LayoutAttr layout = tile::layoutOf(op.getType());
  Type element = window.getType().getElementType();
  Registers values(layout.registerCount());
  for (auto [index, run] :
       llvm::enumerate(runsOf(layout, window.getVectorAxisAttr(), window.getWidth()))) {
    auto width = static_cast<int>(run.members.size());
    Value pointer = ownRun(op.getBuffer(), index, width * bytesOf(element));
    for (auto [member, value] : llvm::zip(run.members, loadRun(pointer, width, element)))
      values[member] = value;
  }
  registers[op] = values;
}

} // namespace recurc::distribute
