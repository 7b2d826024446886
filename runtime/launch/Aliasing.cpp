#include "runtime/launch/Aliasing.h"

#include <algorithm>

namespace recurc::runtime {
namespace {

using Wide = Footprint::Wide;
using Term = Footprint::Term;

/// The search below is NP-hard in general, since subset sum is a special case, so it needs a limit.
/// Slices, transposes and broadcasts take a few tries for each axis. Tensors whose strides take
/// more than this are presumed not to overlap.
constexpr int kMostTries = 1 << 14;

Wide largestSum(std::span<const Term> terms) {
  Wide sum = 0;
  for (const Term &term : terms)
    sum += term.stride * term.last;
  return sum;
}

/// A depth-first search for Σ stride · x = sum, over terms in order of decreasing stride. For the
/// first term, it tries only those x that leave a remainder from 0 to the largest sum of the
/// others.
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
  // Terms with equal strides act as one with the sum of their ranges, which shortens the search.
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
    if (stride < 0) {
      terms.push_back({-stride, last});
      lowest += stride * last;
    } else {
      terms.push_back({stride, last});
      highest += stride * last;
    }
  }
}

/// Two elements coincide if Σ strideᵢ · dᵢ = 0, where d ≠ 0 is the difference of their indices. Let
/// k be the first axis with dₖ ≠ 0. By symmetry dₖ > 0, so write dₖ = 1 + xₖ with 0 ≤ xₖ < lastₖ.
/// On each later axis, write dᵢ = xᵢ − lastᵢ with 0 ≤ xᵢ ≤ 2 lastᵢ. With sums over i > k, this
/// gives
///
///     strideₖ · xₖ + Σ strideᵢ · xᵢ = Σ strideᵢ · lastᵢ − strideₖ
bool Footprint::overlapsItself() const {
  // Term 0 is not an axis: it counts the bytes within an element.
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

/// A byte of this tensor lies at lowest + a, and one of the other at shift + other.highest − b,
/// where a and b are sums of their terms. Counting the other's down from the top keeps every term
/// positive: the bytes coincide if a + b = shift + other.highest − lowest.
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
