#include "lowering/emit/TilePieces.h"
#include "lowering/pipeline/Backends.h"

using namespace mlir;

void recurc::scheduleTotal(rec::FuncOp func, const Target &target, Plan &plan) {
  constexpr int kThreads = 128;
  schedule::KernelBuilder kernel(func, plan.kernelName("total"), kThreads, target);
  Code &b = kernel.b;
  Value first = b.mul(b.widen(kernel.lastBlockIndex()), kThreads);
  schedule::TilePieces pieces(b);
  emitTotal(kernel.frame, b, b.add(first, b.widen(kernel.threadIndex())), kThreads, pieces);
  plan.steps.back().variants = {
      {.kernel = kernel.finish(plan), .notes = {"each thread adds its parts in order"}}};
  func.erase();
}
