#include "runtime/launch/Workspace.h"

#include "llvm/Support/MathExtras.h"

#include <algorithm>

namespace recurc::runtime {
namespace {

constexpr size_t kPlacement = 256;

} // namespace

Workspace::Workspace(const Plan &plan, int first, int end, const Call &call) {
  for (const Temporary &temporary : plan.temporaries) {
    if (temporary.firstStep < first || temporary.firstStep >= end)
      continue;
    Place place{&temporary, {}, 0, 0};
    uint64_t size = temporary.elementBytes;
    for (const Count &count : temporary.shape)
      size = llvm::SaturatingMultiply<uint64_t>(size, place.shape.emplace_back(call.count(count)));
    if (size > uint64_t{1} << 56)
      throw Error(Error::Kind::Unsupported,
                  "the call needs too large a workspace; split its batch");
    size = llvm::alignTo(size, kPlacement);
    // The first gap that is large enough. `places` is in order of offset.
    for (const Place &other : places)
      if (other.temporary->firstStep <= temporary.lastStep &&
          temporary.firstStep <= other.temporary->lastStep && other.offset < place.offset + size)
        place.offset = std::max(place.offset, other.end);
    place.end = place.offset + size;
    total = std::max(total, place.end);
    places.insert(std::ranges::upper_bound(places, place.offset, {}, &Place::offset), place);
  }
}

void Workspace::lend(Call &call) const {
  for (const auto &[temporary, shape, offset, end] : places) {
    View &view = call.views[temporary->name];
    view.tensor = {.name = temporary->name,

                   .dtype = temporary->elementBytes == 2   ? DType::BF16
                            : temporary->elementBytes == 4 ? DType::F32
                                                           : DType::F64,
                   .shape = shape,
                   .strides = contiguousStrides(shape),
                   .position = call.workspacePosition(),
                   .offset = static_cast<int64_t>(offset)};
    for (size_t i = 0; i < shape.size(); ++i)
      view.axes[temporary->axes[i]] = {shape[i], view.tensor.strides[i]};
  }
}

} // namespace recurc::runtime
