// A convolution as a scan, whose states are the last inputs, oldest first. Each step appends the
// token's input to that window, takes the weighted sum of its last W entries, and drops the oldest.
// The language cannot index a feature axis, so entry n of a tensor is taken as a sum with the mask
// `index == n`.
#include "lowering/rec/Passes.h"
#include "lowering/rec/Rewrites.h"
#include "lowering/support/Algebra.h"
#include "lowering/support/Forms.h"

using namespace mlir;

namespace recurc {
namespace {

void convolutionToScan(rec::FuncOp func) {
  auto conv = cast<rec::ConvOp>(rec::findRecurrence(func));
  rec::AxisAnalysis axes(func);
  Algebra b(conv, axes);
  rec::Axis taps = axes.axis(conv.getTapAxis()), history = axes.axis(conv.getHistoryAxis());
  auto maskOf = [&](rec::Axis axis, int64_t position) {
    Value index = b.make<rec::IndexOp>(axes.name(axis));
    return b.isEqual(index, b.number(static_cast<double>(position)));
  };
  int64_t columns = axes.size(history);
  SmallVector<Value> inits;
  for (int64_t column = 0; column < columns; ++column)
    inits.push_back(b.contract(conv.getState(), maskOf(history, column), history));

  auto scan =
      rec::ScanOp::create(b, SmallVector<Type>(columns + 1, b.getF32Type()), inits,
                          b.getArrayAttr(SmallVector<Attribute>(columns, b.getArrayAttr({}))));
  Block *body = b.createBlock(&scan.getRegion(), {}, ValueRange(inits).getTypes(),
                              SmallVector<Location>(columns, b.getLoc()));
  SmallVector<Value> window(body->getArguments());
  window.push_back(conv.getInput());
  Value sum;
  for (auto [tap, input] : llvm::enumerate(ArrayRef(window).take_back(axes.size(taps)))) {
    Value weight = b.contract(conv.getWeight(), maskOf(taps, static_cast<int64_t>(tap)), taps);
    sum = b.add(sum, b.mul(weight, input));
  }
  window.push_back(sum);
  rec::YieldOp::create(b, ArrayRef(window).drop_front());

  b.setInsertionPointAfter(scan);
  Value finalState;
  for (int64_t column = 0; column < columns; ++column)
    finalState = b.add(finalState, b.mul(scan.getResult(column), maskOf(history, column)));
  conv->replaceAllUsesWith(ValueRange{b.orZero(finalState), scan.getResults().back()});
  conv.erase();
}

LogicalResult visit(rec::FuncOp func) {
  if (!isa<rec::ConvOp>(rec::findRecurrence(func)) || !isInForm(func, plan::FormKind::Serial))
    return success();
  convolutionToScan(func);
  return normalize(func);
}

} // namespace

#define GEN_PASS_DEF_RECCONVTOSCAN
#include "lowering/rec/Passes.h.inc"

namespace {

struct RecConvToScan : impl::RecConvToScanBase<RecConvToScan> {
  void runOnOperation() override {
    if (failed(forEachFunction(getOperation(), visit)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
