#include "lowering/kernel/Total.h"

#include "dialect/contract/Interface.h"
#include "lowering/support/Types.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc {
namespace {

/// In elements: one 16-byte store of a 16-bit output.
constexpr int kWidestPiece = 8;
/// The loads that a thread keeps in flight while it sums over sequences or strips, and over spans,
/// of which there are often hundreds. Both are powers of two.
constexpr int kLoadsAtOnce = 16, kSpansAtOnce = 64;

/// The first index, and one past the last.
using Range = std::pair<Value, Value>;

class TotalEmitter {
public:
  TotalEmitter(Frame &frame, Code &b, Pieces &pieces)
      : frame(frame), axes(frame.axes), b(b), pieces(pieces),
        output(*frame.func.getOps<OutputOp>().begin()), has(axes.of(output.dims)) {
    if (has.features().empty())
      return;
    last = has.list().back();
    // Only outputs with T take wide pieces. The others have few elements, each a sum over many
    // spans, so they need a thread for every element.
    if (has.has(kTime) && output.binding.getUnitAxis() == axes.name(last))
      width = static_cast<int>(
          std::gcd(std::min(kWidestPiece, kWidestAccessBytes / bytesOf(output.binding.getDtype())),
                   axes.size(last)));
  }

  void run(Value index, int workers) {
    Kernel &kernel = frame.kernel;
    kernel.gridDivisor = workers;
    kernel.isTotal = true;
    Value total = b.i64(1);
    SmallVector<std::pair<Axis, Value>> counts;
    for (SmallVector<Axis> list = has.list(); Axis axis : llvm::reverse(list)) {
      if (axis >= kFirstFeature) {
        int64_t count = axes.size(axis) / (axis == last ? width : 1);
        kernel.gridMultiplier *= count;
        counts.emplace_back(axis, b.i64(count));
      } else {
        kernel.grid.push_back({nameOfSize(axis)});
        counts.emplace_back(axis, b.widen(frame.size(kernel.grid.back().size)));
      }
      total = b.mul(total, counts.back().second);
    }
    if (kernel.gridMultiplier == 0)
      return;
    // The grid is empty if there are no partial sums, since the output then has its values.
    for (auto input : frame.func.getOps<InputOp>())
      if (BoundTensor part(input); part.group.starts_with(kPartsPrefix))
        kernel.grid.push_back({part.group, INT32_MAX});
    Value isDue = b.less(index, total);
    if (frame.isRepeatedAsWhole())
      isDue = b.bitAnd(isDue, frame.isRepeated(b.i32(0)));
    b.when(isDue, [&] {
      for (auto [axis, count] : counts) {
        position[axis] = b.mul(b.rem(index, count), axis == last ? width : 1);
        index = b.div(index, count);
      }
      if (!has.has(kTime) || !frame.func.getPacked())
        return sumAndStore();
      // No stage has written the parts of a token that lies outside every sequence.
      Value first = frame.sequenceStart(b.i32(0)), end = frame.packedEnd();
      b.when(b.inRange(b.sub(b.narrow(position[kTime]), first), b.max(b.sub(end, first), 0)),
             [&] { sumAndStore(); });
    });
  }

private:
  /// The runtime's name for the output's size along B, T or the heads.
  std::string nameOfSize(Axis axis) {
    if (axis == kBatch)
      return has.has(kTime) ? kRowCount : kSequenceCount;
    if (axis == kHead && !output.group.empty())
      return output.group;
    return axes.name(axis).str();
  }

  Value address(const BoundTensor &tensor, Value batch, Value head) {
    Value offset = b.i64(0);
    for (auto dim : tensor.dims.getAsRange<DimAttr>()) {
      Axis axis = axes.axis(dim.getAxis());
      Value index;
      if (axis == kBatch)
        index = batch;
      else if (axis == kHead)
        index = head;
      else if (dim.getPick().isFixed())
        index = b.i64(dim.getPick().distance);
      else
        index = position[axis];
      offset = b.add(offset, b.mul(index, frame.stride(tensor, axis)));
    }
    return b.element(frame.pointer(tensor), tensor.binding.getDtype(), offset);
  }

  /// The entries along B that this output element sums.
  Range batchRange(const BoundTensor &part) {
    int span = part.dim(kBatchAxis).getBlock();
    Value first = has.has(kBatch) ? b.narrow(position[kBatch]) : b.i32(0);
    Value end = has.has(kBatch) ? b.add(first, 1) : frame.size(kSequenceCount);
    if (span == 0)
      return {b.widen(first), b.widen(end)};
    return {b.widen(frame.firstSpan(first, span)), b.widen(frame.firstSpan(end, span))};
  }

  /// The entries along the heads that it sums. A part may have one for each strip.
  Range headRange(const BoundTensor &part) {
    Value heads = b.widen(part.group.empty() ? frame.headCount() : frame.size(part.group));
    int strip = std::max(part.dim(axes.name(kHead)).getBlock(), 1);
    if (!has.has(kHead))
      return {b.i64(0), b.ceilDiv(heads, strip)};
    Value count = output.group.empty()
                      ? b.i64(1)
                      : b.div(b.div(heads, b.widen(frame.size(output.group))), strip);
    Value first = b.mul(position[kHead], count);
    return {first, b.add(first, count)};
  }

  void sumAndStore() {
    Code::Values sum{pieces.zero(width)};
    for (auto input : frame.func.getOps<InputOp>()) {
      BoundTensor part(input);
      Type element = part.binding.getDtype();
      Range batches = batchRange(part), heads = headRange(part);
      // Adds the entries of these ranges, so many sequences and heads at a time.
      auto addEntries = [&](Range batchesToAdd, int batchStep, Range headsToAdd, int headStep) {
        auto addBatches = [&](Value batch, ValueRange outer) {
          auto addHeads = [&](Value head, ValueRange inner) {
            Code::Values loaded;
            for (int i = 0; i < batchStep; ++i)
              for (int j = 0; j < headStep; ++j)
                loaded.push_back(
                    pieces.load(address(part, b.add(batch, i), b.add(head, j)), element, width,
                                std::min(kWidestAccessBytes, width * bytesOf(element))));
            Value total = inner[0];
            for (Value x : loaded)
              total = b.addf(total, x);
            return Code::Values{total};
          };
          return b.loop(headsToAdd.first, headsToAdd.second, headStep, outer, addHeads);
        };
        sum = b.loop(batchesToAdd.first, batchesToAdd.second, batchStep, sum, addBatches);
      };
      // Only many loads in flight hide their latency. So a long loop is unrolled, and a second loop
      // takes its remainder. Without T that is the loop over spans, and with T the one over strips.
      auto takeUnrolled = [&](Range &range, int count) {
        Value end = b.add(range.first, b.bitAnd(b.sub(range.second, range.first), -count));
        return Range(std::exchange(range.first, end), end);
      };
      if (!has.has(kTime)) {
        if (part.isPerSpan())
          addEntries(takeUnrolled(batches, kSpansAtOnce), kSpansAtOnce, heads, 1);
        addEntries(takeUnrolled(batches, kLoadsAtOnce), kLoadsAtOnce, heads, 1);
      } else if (part.dim(axes.name(kHead)).getBlock() > 1) {
        addEntries(batches, 1, takeUnrolled(heads, kLoadsAtOnce), kLoadsAtOnce);
      }
      addEntries(batches, 1, heads, 1);
    }
    Type stored = output.binding.getDtype();
    pieces.store(sum[0], address(output, position[kBatch], position[kHead]), stored, width,
                 std::min(output.binding.getAlignment(), width * bytesOf(stored)));
  }

  Frame &frame;
  AxisAnalysis &axes;
  Code &b;
  Pieces &pieces;
  BoundTensor output;
  AxisSet has;
  /// The axis along which a piece lies, and its elements.
  Axis last = -1;
  int width = 1;
  std::array<Value, kFirstFeature + kMaxFeatures> position;
};

} // namespace

void emitSumOfPiece(Frame &frame, Code &b, Value index, int workers, Pieces &pieces) {
  TotalEmitter(frame, b, pieces).run(index, workers);
}

} // namespace recurc
