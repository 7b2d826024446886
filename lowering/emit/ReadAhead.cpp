#include "lowering/emit/ReadAhead.h"

#include "lowering/support/Types.h"

using namespace mlir;

namespace recurc::schedule {

Value ReadAhead::offsetOf(Slot slot, Value turn) {
  Code &b = kernel.b;
  return b.add(b.mul(b.bitAnd(turn, 1), slot.bytes), slot.offset);
}

Value ReadAhead::receive(Value input, LayoutAttr layout, const Origins &origins, Value turn) {
  constexpr int kLeastRunBytes = 4, kAlignment = 16;
  auto window =
      kernel.window(BoundTensor(input.getDefiningOp()), origins).getDefiningOp<tile::WindowOp>();
  if (!slots.contains({input, layout})) {
    int element = bytesOf(window.getType().getElementType());
    int run = layout.runLength(window.getVectorAxisAttr(), static_cast<int>(window.getWidth()));
    int64_t &used = kernel.frame.kernel.sharedBytes;
    Slot slot{static_cast<int>(llvm::alignTo(used, kAlignment)),
              element * layout.registerCount() * kernel.frame.kernel.threads};
    if (run * element < kLeastRunBytes || slot.offset + 2 * slot.bytes > mostBytes)
      return {};
    slots[{input, layout}] = slot;
    used = slot.offset + 2 * slot.bytes;
  }
  return kernel.b.make<tile::ReceiveOp>(layout.tileOf(kernel.b.getF32Type()), window,
                                        offsetOf(slots[{input, layout}], turn));
}

void ReadAhead::request(const Origins &origins, Value turn) {
  for (auto [tile, slot] : slots) {
    Value window = kernel.window(BoundTensor(tile.first.getDefiningOp()), origins);
    tile::RequestOp::create(kernel.b, window, tile.second, offsetOf(slot, turn));
  }
}

bool ReadAhead::covers(Value input) const {
  return llvm::any_of(slots, [&](const auto &entry) { return entry.first.first == input; });
}

} // namespace recurc::schedule
