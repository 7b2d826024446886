// Whether strided tensors have a byte in common.
//
// Tensors whose address ranges are disjoint share nothing, but the converse is false: q, k and v as
// slices of one fused projection interleave without sharing a byte. So where the ranges meet, the
// question becomes whether Σ strideᵢ · xᵢ = distance has a solution in bounded integers xᵢ.
#pragma once

#include "runtime/call/Call.h"

namespace recurc::runtime {

/// The set of bytes that a non-empty tensor occupies, as offsets from its address.
class Footprint {
public:
  explicit Footprint(const Tensor &tensor);
  /// A contiguous buffer of this size.
  explicit Footprint(size_t bytes);

  /// Whether two of its elements lie at the same place.
  [[nodiscard]] bool overlapsItself() const;
  [[nodiscard]] bool overlaps(const void *address, const Footprint &other,
                              const void *otherAddress) const;

  /// Callers may give any strides, whose sums need not fit 64 bits.
  __extension__ using Wide = __int128;
  /// One term stride · x of an offset in bytes, for any integer 0 ≤ x ≤ last.
  struct Term {
    Wide stride, last;
  };

private:
  /// Each byte lies at `lowest` plus a sum of these terms. The first is for the bytes within an
  /// element, and the rest are for the axes. Strides are positive: a reversed axis is flipped.
  std::vector<Term> terms;
  /// The offsets of the first and the last byte. `lowest` is negative if a stride is.
  Wide lowest = 0, highest = 0;
};

} // namespace recurc::runtime
