#include "runtime/launch/Strips.h"

#include "llvm/Support/MathExtras.h"

#include <cmath>
#include <numeric>

namespace recurc::runtime {
namespace {

/// What a strip costs beside its heads, in units of one head's time. It loads its grouped inputs
/// and stores their gradients. If it is only a part of its group, those go to the workspace in f32,
/// and are read again.
constexpr double kCostOfWholeGroup = 0.5, kCostOfPartOfGroup = 2;

/// The most heads that share one entry of every grouped tensor.
int64_t longestStrip(const Call &call) {
  int64_t heads = 0;
  for (const auto &[name, view] : call.views)
    if (int64_t groupSize = call.groupSize(view); groupSize > 1)
      heads = std::gcd(heads, groupSize);
  return std::max<int64_t>(heads, 1);
}

} // namespace

/// Longer strips move fewer bytes, and shorter ones fill the GPU when there are few tokens.
void chooseStrips(Call &call, const Program &program) {
  int64_t heads = call.size(call.settings.interface.heads.name), longest = longestStrip(call);
  int64_t chunks = call.count({kSpanCount, kMapTokens}), blocks = std::max(program.processors, 1);
  int64_t strips = heads;
  double least = INFINITY;
  for (int64_t length = std::min(longest, program.longestStrip); length >= 1; --length) {
    if (longest % length != 0)
      continue;
    int64_t items = heads / length * chunks;
    double each =
        static_cast<double>(length) + (length == longest ? kCostOfWholeGroup : kCostOfPartOfGroup);
    double cost = static_cast<double>(llvm::divideCeilSigned(items, blocks)) * each;
    if (cost < least) {
      least = cost;
      strips = heads / length;
    }
  }

  call.setSize(kProcessorCount, chunks * strips > 0 ? blocks : 0);
  call.setSize(kStripCount, strips);
  for (const auto &[name, view] : call.views)
    for (const Dim &dim : *view.dims)
      if (!dim.group.empty())
        call.setSize(kPartsPrefix + dim.group, call.size(dim.group) == strips ? 0 : strips);
}

} // namespace recurc::runtime
