// A chunk's epilogue, such as a norm over V. The scan's warps run it, from what they have left in
// the chunk's slot. In the scan a warp has 16 rows of every token; here it has all the rows of a
// few tokens, so that sums along the rows stay within the warp.
#include "lowering/emit/chunked/Role.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {
namespace {

/// The neighbouring rows that one lane holds: 16 bytes of a 16-bit output.
constexpr int kRowsInLane = 8;

class FinishRole : public Role {
public:
  explicit FinishRole(ChunkedKernel &chunked) : Role(chunked) {
    StringAttr rows = kernel.nameOf(row), time = kernel.nameOf(kTime);
    int tokens = schedule.scanWarps() * kWarpSize * kRowsInLane / schedule.rows;
    SmallVector<tile::Digit> threads;
    for (int stride = kRowsInLane; stride < schedule.rows; stride *= 2)
      threads.push_back({rows, 2, stride});
    for (int stride = 1; stride < tokens; stride *= 2)
      threads.push_back({time, 2, stride});
    byRow = LayoutAttr::of(
        b.getContext(), {{rows, kRowsInLane, 1}, {time, problem.chunk / tokens, tokens}}, threads);
  }

  void run(Value step) {
    enterChunk(step);
    tile::AwaitOp::create(b, chunked.scanned, step);
    for (auto [value, result] :
         llvm::zip(problem.loop.getYieldedOutputs(), problem.loop.getOutputs()))
      if (problem.epilogue.values.contains(value))
        write(cast<OutputOp>(*result.user_begin()), emit(value, byRow));
    tile::ArriveOp::create(b, chunked.freed, step);
  }

private:
  Value produce(Value value, LayoutAttr layout) override {
    if (buffers.passed.contains(value))
      return load(buffers.passed.lookup(value), {}, layout);
    if (value.getDefiningOp<InputOp>() && AxisSet{kTime, row}.within(axes.of(value)))
      return inputTile(value, {}, layout);
    return TileEmitter::produce(value, layout);
  }

  LayoutAttr layoutFor(AxisSet has) override { return project(byRow, has); }

  LayoutAttr byRow;
};

} // namespace

void emitEpilogue(ChunkedKernel &chunked, Value step) { FinishRole(chunked).run(step); }

} // namespace recurc::emit
