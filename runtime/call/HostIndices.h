// Reads the entries of a call's index tensors when they are in host memory, so that the runtime can
// refuse bad ones before any kernel runs. On a GPU, the kernel of Plan::indexCheck applies the same
// rules, and the two must be changed together.
#pragma once

#include "runtime/call/Call.h"

namespace recurc::runtime {

/// What a tensor's entries must satisfy, in words. For IndexRule::InRange, it ends in the name of
/// the limit, so that a message may append " = " and its value.
std::string describe(IndexRule rule, std::string_view tensor);

class HostIndices {
public:
  /// `data` has an address for each of the call's tensors. `isInPlace` is as kInPlace says.
  HostIndices(const Call &call, std::span<void *const> data, bool isInPlace = false)
      : call(call), data(data), isInPlace(isInPlace) {}

  /// Throws unless every entry is in range. It skips tensors whose address is null.
  void checkRanges() const;
  /// Throws if a slot that one sequence writes is used by another.
  void checkSharing() const;

  /// `count` consecutive tokens from `first`, at index `batch` of a tensor's batch axis.
  struct Tokens {
    int64_t batch, first, count;
  };
  /// The sequences that are padding, which the kernels skip.
  [[nodiscard]] std::vector<int64_t> paddingSequences() const;
  /// The tokens of those sequences, and packed tokens before the first sequence or after the last.
  [[nodiscard]] std::vector<Tokens> paddingTokens() const;

private:
  /// A state slot that a sequence reads or writes, and the tensor that names it. Here and below,
  /// `row` is the number of a sequence, which is its row in each index tensor.
  struct Use {
    int64_t slot, row;
    const char *tensor;
    bool isWrite;
  };

  [[nodiscard]] bool has(const char *tensor) const { return call.indices.contains(tensor); }
  [[nodiscard]] int64_t entry(const std::string &tensor, int64_t row, int64_t column = 0) const;
  /// These three return a negative number for padding.
  [[nodiscard]] int64_t slot(const char *tensor, int64_t row, int64_t column = 0) const;
  [[nodiscard]] int64_t readSlot(int64_t row) const;
  [[nodiscard]] int64_t writeSlot(int64_t row) const;
  [[nodiscard]] Tokens tokensOf(int64_t row) const;
  [[nodiscard]] bool isPadding(int64_t row) const;
  [[nodiscard]] std::vector<Use> usesOf(int64_t row) const;

  const Call &call;
  std::span<void *const> data;
  bool isInPlace;
};

} // namespace recurc::runtime
