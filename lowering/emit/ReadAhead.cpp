#include "lowering/emit/ReadAhead.h"

#include "lowering/support/Types.h"

using namespace mlir;

namespace recurc::emit {

Value ReadAhead::offsetOf(Halves halves, Value iteration) {
  Code &b = kernel.b;
  return b.add(b.mul(b.bitAnd(iteration, 1), halves.bytes), halves.offset);
}

Value ReadAhead::receive(Value input, LayoutAttr layout, const Origins &origins, Value iteration) {
  // `cp.async` copies 4, 8 or 16 bytes, to an address that is aligned likewise.
  constexpr int kLeastRunBytes = 4, kAlignment = 16;
  auto window =
      kernel.window(BoundTensor(input.getDefiningOp()), origins).getDefiningOp<tile::WindowOp>();
  if (!copies.contains({input, layout})) {
    int element = bytesOf(window.getType().getElementType());
    int run = layout.runLength(window.getVectorAxisAttr(), static_cast<int>(window.getWidth()));
    int64_t &used = kernel.frame.kernel.sharedBytes;
    Halves halves{static_cast<int>(llvm::alignTo(used, kAlignment)),
                  element * layout.registerCount() * kernel.frame.kernel.threads};
    if (run * element < kLeastRunBytes || halves.offset + 2 * halves.bytes > mostBytes)
      return {};
    copies[{input, layout}] = halves;
    used = halves.offset + 2 * halves.bytes;
  }
  return kernel.b.make<tile::ReceiveOp>(layout.tileOf(kernel.b.getF32Type()), window,
                                        offsetOf(copies[{input, layout}], iteration));
}

void ReadAhead::request(const Origins &origins, Value iteration) {
  for (auto [tile, halves] : copies) {
    Value window = kernel.window(BoundTensor(tile.first.getDefiningOp()), origins);
    tile::RequestOp::create(kernel.b, window, tile.second, offsetOf(halves, iteration));
  }
}

bool ReadAhead::covers(Value input) const {
  return llvm::any_of(copies, [&](const auto &entry) { return entry.first.first == input; });
}

} // namespace recurc::emit
