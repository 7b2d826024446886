#include "lowering/emit/ReadAhead.h"

#include "lowering/support/Types.h"

using namespace mlir;

namespace recurc::emit {

Value ReadAhead::slotOf(Value buffer, Value iteration) {
  return kernel.b.make<tile::SlotOp>(buffer.getType(), buffer, iteration);
}

/// `cp.async` can copy the first bytes of a vector and fill the rest with zeros. So the last vector
/// of a padded row needs no narrower copies.
tile::WindowOp ReadAhead::windowOf(Value input, const Origins &origins) {
  BoundTensor tensor(input.getDefiningOp());
  auto window = kernel.window(tensor, origins, /*isAligned=*/true, /*mayOverrun=*/true)
                    .getDefiningOp<tile::WindowOp>();
  if (kernel.overrunAxis(tensor))
    window.setRagged(true);
  return window;
}

Value ReadAhead::receive(Value input, LayoutAttr layout, const Origins &origins, Value iteration) {
  constexpr int kSlots = 2;
  Code &b = kernel.b;
  tile::WindowOp window = windowOf(input, origins);
  if (!copies.contains({input, layout})) {
    Type element = window.getType().getElementType();
    int run = layout.runLength(window.getVectorAxisAttr(), static_cast<int>(window.getWidth()));
    int elements = layout.registerCount() * kernel.frame.kernel.threads;
    int bytes = kSlots * elements * bytesOf(element);
    if (run * bytesOf(element) < kLeastAsyncCopyBytes || bytes > freeBytes)
      return {};
    freeBytes -= bytes;
    StringAttr none = b.getStringAttr("");
    auto type = BufferType::get(b.getContext(), element, none, 1, none, elements, 0);
    copies[{input, layout}] = kernel.allocate(type, "ahead", kSlots);
  }
  return b.make<tile::ReceiveOp>(layout.tileOf(b.getF32Type()), window,
                                 slotOf(copies[{input, layout}], iteration));
}

Code::Values ReadAhead::windowsAt(const Origins &origins) {
  return llvm::map_to_vector(
      copies, [&](const auto &copy) -> Value { return windowOf(copy.first.first, origins); });
}

void ReadAhead::request(ValueRange windows, Value iteration) {
  for (auto [copy, window] : llvm::zip(copies, windows))
    tile::RequestOp::create(kernel.b, window, copy.first.second, slotOf(copy.second, iteration));
}

void ReadAhead::insertRequests(Value iteration, function_ref<void(Value)> requestFor) {
  if (copies.empty())
    return;
  Code &b = kernel.b;
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPoint(iteration.getParentBlock()->getParentOp());
  requestFor(b.i32(0));
  b.setInsertionPointToStart(iteration.getParentBlock());
  tile::CollectOp::create(b);
  requestFor(b.add(iteration, 1));
}

bool ReadAhead::covers(Value input) const {
  return llvm::any_of(copies, [&](const auto &entry) { return entry.first.first == input; });
}

} // namespace recurc::emit
