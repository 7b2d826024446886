#include "lowering/Total.h"
#include "lowering/Backends.h"
#include "lowering/schedule/KernelBuilder.h"

void recurc::scheduleTotal(rec::FuncOp func, Plan &plan) {
  constexpr int kThreads = 128;
  schedule::KernelBuilder kernel(func, plan.kernelName("total"), kThreads);
  Code &b = kernel.b;
  mlir::Value first = b.mul(b.widen(kernel.lastBlockIndex()), kThreads);
  emitTotal(kernel.frame, b, b.add(first, b.widen(kernel.threadIndex())), kThreads, b.getF32Type());
  plan.steps.back().variants = {
      {.kernel = kernel.finish(), .notes = {"each thread adds its parts in order"}}};
  func.erase();
}
