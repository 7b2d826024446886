// Whether strided tensors have a byte in common. Views of one buffer often interleave without
// sharing any, as the slices of a projection do, so comparing their first and last bytes is only
// the quick half of the answer.
#pragma once

#include "runtime/call/Call.h"

namespace recurc::runtime {

/// The bytes that a tensor with elements takes, counted from its address.
class Footprint {
public:
  explicit Footprint(const Tensor &tensor);
  /// So many contiguous bytes.
  explicit Footprint(size_t bytes);

  /// Whether two of its elements lie at the same place.
  [[nodiscard]] bool overlapsItself() const;
  [[nodiscard]] bool overlaps(const void *address, const Footprint &other,
                              const void *otherAddress) const;

  /// Callers may give any strides, whose sums need not fit 64 bits.
  __extension__ using Wide = __int128;
  /// It stands for stride · x, with 0 ≤ x ≤ last.
  struct Term {
    Wide stride, last;
  };

private:
  /// Each byte lies at `lowest` plus a sum of these terms, whose strides are positive.
  std::vector<Term> terms;
  Wide lowest = 0, highest = 0;
};

} // namespace recurc::runtime
