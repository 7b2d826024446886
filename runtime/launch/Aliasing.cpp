#include "runtime/launch/Aliasing.h"

#include <algorithm>

namespace recurc::runtime {
namespace {

using Wide = Footprint::Wide;
using Term = Footprint::Term;

/// Subset sum is a special case of the search below, so it needs a limit. Slices, transposes and
/// broadcasts take a few tries for each axis. Strides that take more are presumed not to overlap.
constexpr int kMostTries = 1 << 14;

Wide largestSum(std::span<const Term> terms) {
  Wide sum = 0;
  for (const Term &term : terms)
    sum += term.stride * term.last;
  return sum;
}

/// The strides fall. For the first term, only those x are tried that leave a rest which the other
/// terms can reach.
bool search(std::span<const Term> terms, Wide sum, int &tries) {
  if (terms.empty())
    return sum == 0;
  auto [stride, last] = terms.front();
  Wide excess = std::max<Wide>(sum - largestSum(terms.subspan(1)), 0);
  for (Wide x = (excess + stride - 1) / stride; x <= last && x * stride <= sum; ++x) {
    if (++tries > kMostTries)
      return false;
    if (search(terms.subspan(1), sum - x * stride, tries))
      return true;
  }
  return false;
}

/// Whether the terms can add up to `sum`.
bool canReach(std::vector<Term> terms, Wide sum) {
  std::ranges::sort(terms, std::greater(), &Term::stride);
  std::vector<Term> merged;
  for (const Term &term : terms) {
    if (!merged.empty() && merged.back().stride == term.stride)
      merged.back().last += term.last;
    else
      merged.push_back(term);
  }
  int tries = 0;
  return search(merged, sum, tries);
}

} // namespace

Footprint::Footprint(size_t bytes) : terms{{1, Wide{bytes} - 1}}, highest(Wide{bytes} - 1) {}

Footprint::Footprint(const Tensor &tensor) : Footprint(bytesOf(tensor.dtype)) {
  for (size_t i = 0; i < tensor.shape.size(); ++i) {
    Wide stride = Wide{tensor.strides[i]} * bytesOf(tensor.dtype), last = tensor.shape[i] - 1;
    if (stride == 0 || last == 0)
      continue;
    terms.push_back({stride < 0 ? -stride : stride, last});
    (stride < 0 ? lowest : highest) += stride * last;
  }
}

/// Two elements meet if Σ stride · d = 0 for some differences d of their indices. Let k be the
/// first axis on which they differ, by d = 1 + x. On later axes, d = x − last with 0 ≤ x ≤ 2 last.
bool Footprint::overlapsItself() const {
  // The first term counts the bytes of an element.
  for (size_t k = 1; k < terms.size(); ++k) {
    std::span<const Term> later = std::span(terms).subspan(k + 1);
    std::vector<Term> differences{{terms[k].stride, terms[k].last - 1}};
    for (const Term &term : later)
      differences.push_back({term.stride, 2 * term.last});
    if (canReach(differences, largestSum(later) - terms[k].stride))
      return true;
  }
  return false;
}

/// Count this tensor's bytes up from its lowest, and the other's down from its highest. They meet
/// if the two counts can add up to the distance between those.
bool Footprint::overlaps(const void *address, const Footprint &other,
                         const void *otherAddress) const {
  Wide shift =
      Wide{reinterpret_cast<uintptr_t>(otherAddress)} - Wide{reinterpret_cast<uintptr_t>(address)};
  if (shift + other.highest < lowest || shift + other.lowest > highest)
    return false;
  std::vector<Term> both = terms;
  both.insert(both.end(), other.terms.begin(), other.terms.end());
  return canReach(both, shift + other.highest - lowest);
}

} // namespace recurc::runtime
