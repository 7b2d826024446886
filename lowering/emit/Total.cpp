// The GPU kernel of a `rec.total`: each thread sums one piece of the output.
#include "lowering/emit/Kernels.h"
#include "lowering/emit/TilePieces.h"

using namespace mlir;

LogicalResult recurc::emit::emitTotal(plan::VariantOp variant, const Target &target) {
  constexpr int kThreads = 128;
  KernelBuilder kernel(variant, kernelName(variant, "total"), kThreads, target);
  Code &b = kernel.b;
  Value first = b.mul(b.widen(kernel.lastBlockIndex()), kThreads);
  TilePieces pieces(b);
  emitSumOfPiece(kernel.frame, b, b.add(first, b.widen(kernel.threadIndex())), kThreads, pieces);
  return kernel.finish();
}
