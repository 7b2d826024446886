#include "runtime/launch/ZeroFill.h"

#include <algorithm>

namespace recurc::runtime {
namespace {

/// Zeroes `rowBytes` contiguous bytes at every index of `axes`, whose strides count bytes and are
/// positive and increasing. One 2D memset covers the first axis, and the others are looped over.
void zeroBlocks(const Program &program, char *start, int64_t rowBytes, std::span<const Extent> axes,
                void *stream) {
  if (axes.size() <= 1)
    return program.zeroRows(start, rowBytes, axes.empty() ? Extent{1, rowBytes} : axes[0], stream);
  for (int64_t i = 0; i < axes.back().size; ++i)
    zeroBlocks(program, start + i * axes.back().stride, rowBytes, axes.first(axes.size() - 1),
               stream);
}

/// A slice of a tensor: the first index and the length, by axis. Other axes are taken whole.
using Ranges = std::map<std::string, std::pair<int64_t, int64_t>>;

void zero(const Program &program, const View &view, const Ranges &ranges,
          std::span<void *const> data, void *stream) {
  int64_t element = bytesOf(view.tensor.dtype), offset = 0;
  std::vector<Extent> axes;
  for (const auto &[name, extent] : view.axes) {
    auto [first, count] =
        ranges.contains(name) ? ranges.at(name) : std::pair(int64_t{0}, extent.size);
    if (count == 0)
      return;
    // Along a reversed axis, the slice's last entry has the lowest address.
    offset += (extent.stride < 0 ? first + count - 1 : first) * extent.stride * element;
    if (count > 1)
      axes.push_back({count, std::abs(extent.stride) * element});
  }
  std::ranges::sort(axes, {}, &Extent::stride);
  // Merge axes that are contiguous with each other, for fewer and larger memsets. The first merged
  // axis starts as the bytes of one element, and grows into the longest contiguous run of bytes.
  std::vector<Extent> merged{{element, 1}};
  for (const Extent &axis : axes) {
    if (axis.stride == merged.back().size * merged.back().stride)
      merged.back().size *= axis.size;
    else
      merged.push_back(axis);
  }
  zeroBlocks(program, static_cast<char *>(data[view.tensor.position]) + offset, merged[0].size,
             std::span(merged).subspan(1), stream);
}

} // namespace

void zeroPadding(const Program &program, const Call &call, const HostIndices &indices,
                 std::span<void *const> data) {
  std::vector<HostIndices::Tokens> stretches = indices.paddingTokens();
  std::vector<int64_t> sequences = indices.paddingSequences();
  for (const auto &[name, view] : call.views) {
    if (!view.isOutput || call.isInPool(name))
      continue;
    if (view.axes.contains(kTimeAxis)) {
      for (auto [batch, first, count] : stretches)
        zero(program, view, {{kBatchAxis, {batch, 1}}, {kTimeAxis, {first, count}}}, data, nullptr);
    } else {
      for (int64_t row : sequences)
        zero(program, view, {{kBatchAxis, {row, 1}}}, data, nullptr);
    }
  }
}

void zeroAllTokens(const Program &program, const Call &call, std::span<void *const> data,
                   void *stream) {
  for (const auto &[name, view] : call.views)
    if (view.isOutput && view.axes.contains(kTimeAxis))
      zero(program, view, {}, data, stream);
}

} // namespace recurc::runtime
