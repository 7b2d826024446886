#include "runtime/launch/Workspace.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/MathExtras.h"

#include <algorithm>

namespace recurc::runtime {
namespace {

/// Each temporary starts at a multiple of this, as memory from cudaMalloc does.
constexpr size_t kTemporaryAlignment = 256;
/// Far more than any device has, and small enough that a sum of sizes does not overflow.
constexpr uint64_t kMostTemporaryBytes = uint64_t{1} << 56;

/// A kernel that writes a dead temporary's memory cannot run beside that one's last readers. For a
/// small temporary, the wait costs more than the memory is worth, so it is live from the first
/// stage. It is small if the largest is this many times its size.
constexpr size_t kSmallShare = 32;

/// A plan gives only the size of a temporary's elements. The runtime needs no more than that, so
/// any type of that size will do.
DType anyTypeOfSize(int bytes) {
  if (bytes == 2)
    return DType::BF16;
  return bytes == 4 ? DType::F32 : DType::F64;
}

/// The shape, with the padding after each row.
Shape padded(Shape shape, const Temporary &temporary) {
  if (!shape.empty())
    shape.back() = static_cast<int64_t>(llvm::alignTo(shape.back(), temporary.rowAlignment));
  return shape;
}

Shape shapeOf(const Temporary &temporary, const Call &call) {
  Shape shape;
  for (const Count &count : temporary.shape)
    shape.push_back(call.count(count, temporary.subtokens));
  return shape;
}

size_t bytesOf(const Temporary &temporary, const Call &call) {
  uint64_t size = temporary.elementBytes;
  for (int64_t length : padded(shapeOf(temporary, call), temporary))
    size = llvm::SaturatingMultiply<uint64_t>(size, length);
  if (size > kMostTemporaryBytes)
    throw Error(Error::Kind::Unsupported, "the call needs too large a workspace; split its batch");
  return llvm::alignTo(size, kTemporaryAlignment);
}

} // namespace

Workspace::Workspace(const Plan &plan, int first, int end, const Call &call) {
  auto used = llvm::make_filter_range(plan.temporaries, [&](const Temporary &x) {
    return x.firstStep >= first && x.firstStep < end;
  });
  size_t largest = 0;
  for (const Temporary &temporary : used)
    largest = std::max(largest, bytesOf(temporary, call));
  for (const Temporary &temporary : used) {
    size_t size = bytesOf(temporary, call);
    Place place{&temporary, shapeOf(temporary, call),
                size <= largest / kSmallShare ? first : temporary.firstStep, 0, 0};
    if (temporary.isResidual) {
      place.offset = call.residuals ? residualBytes : 0;
      residualBytes += size;
      if (call.residuals) {
        residuals.push_back(place);
        continue;
      }
    }
    // First fit: `places` is sorted by offset, so move past each live temporary that is in the way.
    for (const Place &other : places) {
      bool areLiveTogether =
          other.firstStep <= temporary.lastStep && place.firstStep <= other.temporary->lastStep;
      if (areLiveTogether && other.offset < place.offset + size)
        place.offset = std::max(place.offset, other.end);
    }
    place.end = place.offset + size;
    total = std::max(total, place.end);
    places.insert(std::ranges::upper_bound(places, place.offset, {}, &Place::offset), place);
  }
}

void Workspace::addViews(Call &call) const {
  for (const auto &[temporary, shape, firstStep, offset, end] :
       llvm::concat<const Place>(places, residuals)) {
    bool isKept = temporary->isResidual && call.residuals;
    View &view = call.views[temporary->name];
    view.tensor = {.name = temporary->name,
                   .dtype = anyTypeOfSize(temporary->elementBytes),
                   .shape = shape,
                   .strides = contiguousStrides(padded(shape, *temporary)),
                   .position = isKept ? call.residuals->position : call.workspacePosition(),
                   .offset = static_cast<int64_t>(offset)};
    for (size_t i = 0; i < shape.size(); ++i)
      view.axes[temporary->axes[i]] = {shape[i], view.tensor.strides[i]};
  }
}

} // namespace recurc::runtime
