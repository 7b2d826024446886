// The scan's warps run a chunk's epilogue from its stage, each for all rows of a few tokens.
#include "lowering/emit/Role.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::schedule {
namespace {

constexpr int kRowsInLane = 8;

class FinishRole : public Role {
public:
  explicit FinishRole(Pipeline &pipeline) : Role(pipeline) {
    StringAttr rows = kernel.nameOf(row), time = kernel.nameOf(kTime);
    int tokens = schedule.scanWarps() * kWarpSize * kRowsInLane / schedule.rows;
    SmallVector<tile::Digit> threads;
    for (int stride = kRowsInLane; stride < schedule.rows; stride *= 2)
      threads.push_back({rows, 2, stride});
    for (int stride = 1; stride < tokens; stride *= 2)
      threads.push_back({time, 2, stride});
    byRow = LayoutAttr::of(
        b.getContext(), {{rows, kRowsInLane, 1}, {time, schedule.chunk / tokens, tokens}}, threads);
  }

  void run(Value step) {
    enterChunk(step);
    tile::AwaitOp::create(b, pipeline.scanned, step);
    for (auto [value, result] :
         llvm::zip(problem.loop.getYieldedOutputs(), problem.loop.getOutputs()))
      if (problem.epilogue.values.contains(value))
        write(cast<OutputOp>(*result.user_begin()), emit(value, byRow));
    tile::ArriveOp::create(b, pipeline.freed, step, false, false);
  }

private:
  Value produce(Value value, LayoutAttr layout) override {
    if (pipeline.passed.contains(value))
      return load(pipeline.passed[value], {}, layout);
    if (value.getDefiningOp<InputOp>() && AxisSet{kTime, row}.within(axes.of(value)))
      return inputTile(value, {}, layout);
    return TileEmitter::produce(value, layout);
  }

  LayoutAttr layoutFor(AxisSet has) override { return project(byRow, has); }

  LayoutAttr byRow;
};

} // namespace

void emitEpilogue(Pipeline &pipeline, Value step) { FinishRole(pipeline).run(step); }

} // namespace recurc::schedule
