#include "lowering/chunk/Passes.h"
#include "lowering/chunk/Rewrites.h"
#include "lowering/rec/Rewrites.h"
#include "lowering/support/Algebra.h"
#include "lowering/support/Forms.h"

using namespace mlir;

namespace recurc {

void serializeChunks(rec::FuncOp func) {
  auto loop = cast<chunk::LoopOp>(rec::findRecurrence(func));
  rec::AxisAnalysis axes(func);
  Algebra b(loop, axes);
  auto scan = b.startLoop<rec::ScanOp>(loop, loop.getNumResults());
  IRMapping serial;
  serial.map(loop.getStates(), scan.getStates());
  for (Operation &op : *loop.getBody()) {
    b.setLoc(op.getLoc());
    auto operand = [&](int index) { return serial.lookupOrDefault(op.getOperand(index)); };
    // With one token, a matrix between tokens is its one diagonal entry, and a sum over tokens has
    // one term. Ops that are not listed stay as they are.
    Value value = TypeSwitch<Operation *, Value>(&op)
                      .Case([&](chunk::DecayOp decay) {
                        chunk::Span span = decay.getSpan();
                        bool isEmpty = span == chunk::Span::Suffix || span == chunk::Span::Before;
                        return isEmpty ? b.number(1) : operand(0);
                      })
                      .Case([&](chunk::PairOp pair) {
                        return pair.getTriangle() != chunk::Triangle::Lower
                                   ? b.number(0)
                                   : b.contract(operand(0), operand(1), axes.axis(pair.getAxis()));
                      })
                      .Case([&](chunk::InverseOp) { return b.number(1); })
                      .Case<chunk::MatmulOp, chunk::ComposeOp>(
                          [&](auto) { return b.mul(operand(0), operand(1)); })
                      .Case([&](chunk::SourceOp) { return operand(0); })
                      .Case([&](rec::ContractOp sum) {
                        return sum.getAxis() == kTimeAxis ? b.mul(operand(0), operand(1)) : Value();
                      })
                      .Default(Value());
    if (value)
      serial.map(op.getResult(0), value);
    else
      b.clone(op, serial);
  }
  loop.replaceAllUsesWith(scan);
  loop.erase();
}

#define GEN_PASS_DEF_CHUNKSERIALIZE
#include "lowering/chunk/Passes.h.inc"

namespace {

LogicalResult visit(rec::FuncOp func) {
  bool needsScan = isInForm(func, plan::FormKind::Serial) || awaitsGradients(func);
  if (!needsScan || !isa<chunk::LoopOp>(rec::findRecurrence(func)))
    return success();
  serializeChunks(func);
  return normalize(func);
}

struct ChunkSerialize : impl::ChunkSerializeBase<ChunkSerialize> {
  void runOnOperation() override {
    if (failed(forEachFunction(getOperation(), visit)))
      signalPassFailure();
  }
};

} // namespace
} // namespace recurc
