// The last kernel of a GPU call that has `cu_seqlens` or slots. The host cannot read those tensors
// without waiting for the GPU, so the other kernels only keep them from reaching out of bounds, and
// this one finishes the job:
//   - it writes zeros for tokens outside every sequence, and for sequences that are padding;
//   - for an index that breaks a rule, it sets one of kErrorFlags, and writes NaN over the results
//     that the index concerns. Bad offsets concern the whole call, and a bad slot its sequence.
// It never writes to a pool. runtime/call/HostIndices.cpp has the same rules for the CPU.
//
// All threads of a block check the same thing together, and then agree on what they found. With
// sound indices and no padding, no thread stores anything.
#include "dialect/contract/Indices.h"
#include "lowering/emit/Kernels.h"
#include "lowering/emit/TilePieces.h"

#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;

namespace recurc::emit {
namespace {

/// Every Vulkan device has workgroups of this size.
constexpr int kThreads = 128;

/// A *use* is one of the ways in which a sequence accesses a state slot. They are numbered: the
/// slot that it reads, the one for its final state, and then those of its checkpoints.
constexpr int kReadUse = 0, kFinalUse = 1, kFirstCheckpointUse = 2;

/// The iterations first, first + step, ... of a loop that several blocks divide among them.
struct Share {
  Value first, step;
};

class IndexCheck {
public:
  IndexCheck(KernelBuilder &kernel, ArrayRef<BoundTensor> results)
      : kernel(kernel), frame(kernel.frame), b(kernel.b), results(results),
        thread(kernel.threadIndex()), grid{kernel.lastBlockIndex(), frame.size(kCheckBlocks)},
        sequences(frame.size(kSequenceCount)) {}

  void run() {
    Value hasBadOffsets = b.integer(0, b.getI1Type());
    if (frame.func.getPacked()) {
      hasBadOffsets = inAnyThread(checkOffsets());
      fillOutsideSequences(hasBadOffsets);
    }
    if (isPooled())
      b.when(b.equal(hasBadOffsets, 0), [&] { checkSequences(); });
    // A later kernel waits only for this one, so this one must not end before the one ahead of it.
    b.when(b.equal(grid.first, 0), [&] { awaitEarlierKernels(); });
  }

private:
  bool isPooled() { return static_cast<bool>(frame.indexType(kReadSlots)); }
  bool hasCheckpoints() { return static_cast<bool>(frame.indexType(kCheckpointSlots)); }
  bool isInPool(const BoundTensor &result) { return isPooled() && isFinalState(result.name); }
  /// An i64.
  Value wideSize(const char *name) { return frame.argument({Argument::Kind::Size, "", name}); }

  void awaitEarlierKernels() {
    if (frame.kernel.waitsToWrite)
      tile::FollowOp::create(b);
  }

  //===--- The rules ---===//

  /// Sets a flag where the condition holds.
  void report(Value condition, IndexRule rule, StringRef tensor, Value row) {
    b.when(condition, [&] {
      Value flags = frame.argument({Argument::Kind::Pointer, kErrorFlags});
      Value flag = b.i64(static_cast<int64_t>(errorFlagOf(rule, tensor)));
      Value word = b.make<vector::FromElementsOp>(VectorType::get(1, b.getI32Type()),
                                                  ValueRange(b.add(row, 1)));
      LLVM::StoreOp::create(b, word, b.element(flags, b.getI32Type(), flag), sizeof(int32_t));
    });
  }

  /// Whether `isBad` holds for any of first, first + step, ... below `end`.
  Value anyOf(Value first, Value end, int step, function_ref<Value(Value)> isBad) {
    Code::Values found = b.loop(first, end, step, b.i32(0), [&](Value index, ValueRange before) {
      return Code::Values{b.select(isBad(index), b.i32(1), before[0])};
    });
    return b.equal(found[0], 1);
  }

  /// Whether the condition holds in any thread of the block. All of them must get here.
  Value inAnyThread(Value condition) {
    StringAttr axis = b.getStringAttr("thread");
    SmallVector<tile::Digit> threads;
    for (int stride = 1; stride < kThreads; stride *= 2)
      threads.push_back({axis, 2, stride});
    auto layout = LayoutAttr::of(b.getContext(), {}, threads);
    Value zero = b.f32(0);
    Value votes =
        b.make<tile::SplatOp>(layout.tileOf(b.getF32Type()), b.select(condition, b.f32(1), zero));
    Value count =
        b.make<tile::ReduceOp>(layout.without(axis).tileOf(b.getF32Type()), tile::Combiner::Sum,
                               votes, axis.getValue(), /*scratch=*/nullptr, /*words=*/1);
    return b.make<arith::CmpFOp>(arith::CmpFPredicate::OGT, b.make<tile::ScalarOp>(count), zero);
  }

  /// Every block checks all the offsets, since each has a share of the results to fill.
  Value checkOffsets() {
    return anyOf(thread, b.add(sequences, 1), kThreads, [&](Value row) {
      Value offset = frame.loadOffset(row);
      Value least = b.max(frame.loadOffset(b.max(b.sub(row, 1), 0)), 0);
      Value isBad = b.bitOr(b.less(offset, least), b.less(wideSize(kTimeAxis), offset));
      report(b.bitAnd(isBad, b.equal(grid.first, 0)), IndexRule::InRange, kSequenceOffsets, row);
      return isBad;
    });
  }

  /// Checks the slots in one row of an index tensor. For a tensor with one axis, `columns` is null.
  Value checkSlotRange(const char *tensor, Value row, Value columns) {
    return anyOf(thread, columns ? columns : b.i32(1), kThreads, [&](Value column) {
      Value slot = frame.loadIndex(tensor, row, columns ? column : Value());
      Value isPadding = b.equal(slot, wideSize(kPadSlot));
      Value isBad = b.bitAnd(b.atLeast(slot, wideSize(kSlotCount)), b.equal(isPadding, 0));
      report(isBad, IndexRule::InRange, tensor, row);
      return isBad;
    });
  }

  Value checkRanges(Value row) {
    Value candidates = frame.indexType(kAccepted) ? frame.size(kCandidateCount) : Value();
    Value isBad = checkSlotRange(kReadSlots, row, candidates);
    if (frame.indexType(kWriteSlots))
      isBad = b.bitOr(isBad, checkSlotRange(kWriteSlots, row, {}));
    if (hasCheckpoints())
      isBad = b.bitOr(isBad, checkSlotRange(kCheckpointSlots, row, frame.size(kCheckpointCount)));
    if (candidates) {
      Value count = frame.loadIndex(kAccepted, row);
      Value isOutside = b.bitOr(b.less(count, 0), b.less(b.widen(candidates), count));
      report(b.bitAnd(isOutside, b.equal(thread, 0)), IndexRule::InRange, kAccepted, row);
      isBad = b.bitOr(isBad, isOutside);
    }
    return isBad;
  }

  /// The state slot of one use, or a negative number if there is none. A slot that is read counts
  /// only if states are updated in place, since otherwise no write can reach it.
  Value slotOfUse(const Sequence &sequence, Value use) {
    Value none = b.i32(-1), row = sequence.index;
    Value final = sequence.writeSlot, checkpoint = none;
    if (hasCheckpoints()) {
      Value reached = frame.reachedCheckpoints(sequence);
      Value column = b.sub(use, kFirstCheckpointUse);
      Value slot = frame.loadSlot(kCheckpointSlots, row, b.max(column, 0));
      checkpoint = b.select(b.less(column, reached), slot, none);
      if (!frame.hasFinalSlot())
        final = frame.lastCheckpoint(sequence, row, reached).slot;
    }
    Value read = b.select(frame.isInPlace(), sequence.readSlot, none);
    Value written = b.select(b.equal(use, kFinalUse), final, checkpoint);
    return b.select(sequence.isLive, b.select(b.equal(use, kReadUse), read, written), none);
  }

  /// Whether another sequence uses one of this sequence's slots, and at least one of the two writes
  /// it. The block's threads divide the other sequences' uses among them.
  Value checkSharing(const Sequence &own) {
    Value uses = b.i32(kFirstCheckpointUse);
    if (hasCheckpoints())
      uses = b.add(uses, frame.size(kCheckpointCount));
    const char *finals = kCheckpointSlots;
    if (frame.indexType(kWriteSlots))
      finals = kWriteSlots;
    else if (frame.hasFinalSlot())
      finals = kReadSlots;
    Value wideUses = b.widen(uses);
    return anyOf(b.widen(thread), b.mul(b.widen(sequences), wideUses), kThreads, [&](Value entry) {
      Sequence other = frame.wholeSequence(b.narrow(b.div(entry, wideUses)));
      Value otherUse = b.narrow(b.rem(entry, wideUses));
      Value slot = b.select(b.equal(other.index, own.index), b.i32(-1), slotOfUse(other, otherUse));
      return anyOf(b.i32(0), uses, 1, [&](Value use) {
        Value isSame = b.bitAnd(b.atLeast(slot, 0), b.equal(slot, slotOfUse(own, use)));
        // The error names the tensor through which the slot is written.
        report(b.bitAnd(isSame, b.equal(use, kFinalUse)), IndexRule::Unshared, finals, own.index);
        if (hasCheckpoints())
          report(b.bitAnd(isSame, b.atLeast(use, kFirstCheckpointUse)), IndexRule::Unshared,
                 kCheckpointSlots, own.index);
        Value isWritten = b.atLeast(b.max(use, otherUse), kFinalUse);
        return b.bitAnd(isSame, isWritten);
      });
    });
  }

  /// With more blocks than sequences, several check the same one, and divide its tokens.
  void checkSequences() {
    bool writesPool = llvm::any_of(results, [&](const BoundTensor &x) { return isInPool(x); });
    Value shares = b.max(b.div(grid.step, b.max(sequences, 1)), 1);
    b.loop(grid.first, b.mul(sequences, shares), grid.step, [&](Value task) {
      Sequence sequence = frame.wholeSequence(b.div(task, shares));
      Value isBad = checkRanges(sequence.index);
      if (writesPool)
        isBad = b.bitOr(isBad, checkSharing(sequence));
      isBad = inAnyThread(isBad);
      b.when(b.bitOr(isBad, b.equal(sequence.isLive, 0)),
             [&] { fillSequence(sequence, fillerFor(isBad), {b.rem(task, shares), shares}); });
    });
  }

  //===--- Filling ---===//

  Value fillerFor(Value isBad) { return b.select(isBad, b.f32(NAN), b.f32(0)); }

  /// The block fills all heads and features at one place along B and T, where the result has those.
  void fill(const BoundTensor &result, Value batch, Value token, Value filler) {
    rec::AxisAnalysis &axes = frame.axes;
    Type element = result.binding.getDtype();
    SmallVector<Axis> features;
    for (auto dim : result.dims.getAsRange<rec::DimAttr>())
      if (Axis axis = axes.axis(dim.getAxis()); axis >= rec::kFirstFeature)
        features.push_back(axis);
    int width = 1;
    if (!features.empty() && result.binding.getUnitAxis() == axes.name(features.back()))
      width =
          std::gcd(std::min(result.binding.getAlignment(), kWidestAccessBytes) / bytesOf(element),
                   kernel.sizeOf(features.back()));
    Value count = b.i64(1);
    if (result.dim(axes.name(rec::kHead)))
      count = b.widen(result.group.empty() ? frame.headCount() : frame.size(result.group));
    for (Axis axis : features)
      count = b.mul(count, axes.size(axis));

    auto advanced = [&](Value offset, Axis axis, Value index) {
      return b.add(offset, b.mul(b.widen(index), frame.stride(result, axis)));
    };
    Value start = advanced(advanced(b.i64(0), rec::kBatch, batch), rec::kTime, token);
    TilePieces pieces(b);
    b.loop(b.widen(b.mul(thread, width)), count, kThreads * width, [&](Value index) {
      Value offset = start;
      for (Axis axis : llvm::reverse(features)) {
        int64_t size = std::max<int64_t>(axes.size(axis), 1);
        offset = advanced(offset, axis, b.rem(index, size));
        index = b.div(index, size);
      }
      Value address =
          b.element(frame.pointer(result), element, advanced(offset, rec::kHead, index));
      pieces.store(pieces.splat(filler, width), address, element, width, width * bytesOf(element));
    });
  }

  void fillToken(Value batch, Value token, Value filler) {
    for (const BoundTensor &result : results)
      if (result.dim(kTimeAxis))
        fill(result, batch, token, filler);
  }

  /// Fills a sequence's entry of each result without T. A result that lacks B too is a sum over
  /// the batch, and counts as the first sequence's.
  void fillStates(Value index, Value filler) {
    for (const BoundTensor &result : results) {
      if (result.dim(kTimeAxis) || isInPool(result))
        continue;
      Value isOwn = b.less(index, result.dim(kBatchAxis) ? sequences : b.i32(1));
      b.when(isOwn, [&] { fill(result, index, b.i32(0), filler); });
    }
  }

  void fillSequence(const Sequence &sequence, Value filler, Share share) {
    awaitEarlierKernels();
    b.loop(share.first, sequence.length, share.step,
           [&](Value token) { fillToken(sequence.batch, b.add(sequence.start, token), filler); });
    b.when(b.equal(share.first, 0), [&] { fillStates(sequence.index, filler); });
  }

  /// Fills the tokens before the first sequence and after the last. With bad offsets, no token
  /// counts as inside a sequence.
  void fillOutsideSequences(Value hasBadOffsets) {
    Value first = frame.sequenceStart(b.i32(0));
    Value inside = b.select(hasBadOffsets, b.i32(0), b.sub(frame.packedEnd(), first));
    Value outside = b.sub(frame.size(kTimeAxis), inside), filler = fillerFor(hasBadOffsets);
    b.when(b.bitOr(hasBadOffsets, b.less(grid.first, outside)), [&] {
      awaitEarlierKernels();
      b.loop(grid.first, outside, grid.step, [&](Value index) {
        fillToken(b.i32(0), b.select(b.less(index, first), index, b.add(index, inside)), filler);
      });
      b.loop(grid.first, b.select(hasBadOffsets, b.max(sequences, 1), b.i32(0)), grid.step,
             [&](Value index) { fillStates(index, filler); });
    });
  }

  KernelBuilder &kernel;
  Frame &frame;
  Code &b;
  ArrayRef<BoundTensor> results;
  Value thread;
  /// This block's share of what all the blocks divide.
  Share grid;
  Value sequences;
};

} // namespace

LogicalResult emitIndexCheck(plan::VariantOp variant, const Target &target) {
  SmallVector<BoundTensor> results;
  for (auto output : variant.getFunction().getOps<rec::OutputOp>())
    results.emplace_back(output);
  KernelBuilder kernel(variant, "recurc_index_check", kThreads, target);
  Kernel &made = kernel.frame.kernel;
  made.grid = {{kCheckBlocks}};
  made.waitsToWrite = target.has(kEarlyStart);
  IndexCheck(kernel, results).run();
  return kernel.finish();
}

} // namespace recurc::emit
