// The kernel that writes kWorkList. Each thread takes one sequence, and finds its place by counting
// those that go before it: the longer ones, and the earlier ones of its own length. For the lengths
// 3, 9, 3, 5 the places are 2, 0, 3, 1, and the list is 1, 3, 0, 2. Whatever `cu_seqlens` holds,
// every sequence gets a place of its own.
#include "lowering/emit/KernelBuilder.h"
#include "lowering/emit/Kernels.h"

using namespace mlir;

namespace recurc::emit {

LogicalResult emitWorkList(plan::VariantOp variant, const Target &target) {
  constexpr int kThreads = 128;
  KernelBuilder kernel(variant, "recurc_work_list", kThreads, target);
  Frame &frame = kernel.frame;
  Code &b = kernel.b;
  frame.kernel.grid = {{kSequenceCount, kThreads}};
  Value count = frame.size(kSequenceCount);
  Value own = b.add(b.mul(kernel.lastBlockIndex(), kThreads), kernel.threadIndex());
  auto lengthOf = [&](Value index) {
    Value start = frame.sequenceStart(index);
    return b.sub(frame.sequenceStart(b.add(index, 1)), start);
  };
  b.when(b.less(own, count), [&] {
    Value length = lengthOf(own);
    Value place = b.loop(b.i32(0), count, 1, b.i32(0), [&](Value other, ValueRange before) {
      Value otherLength = lengthOf(other);
      Value goesBefore =
          b.select(b.less(other, own), b.atLeast(otherLength, length), b.less(length, otherLength));
      return Code::Values{b.select(goesBefore, b.add(before[0], 1), before[0])};
    })[0];
    Value list = frame.argument({Argument::Kind::Pointer, kWorkList});
    LLVM::StoreOp::create(b, own, b.element(list, b.getI32Type(), b.widen(place)));
  });
  return kernel.finish();
}

} // namespace recurc::emit
