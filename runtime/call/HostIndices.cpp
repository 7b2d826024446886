#include "runtime/call/HostIndices.h"

#include <algorithm>
#include <unordered_map>

namespace recurc::runtime {

std::string describe(IndexRule rule, std::string_view tensor) {
  if (rule == IndexRule::Unshared)
    return "a slot that one sequence writes must not be read or written by another";
  if (tensor == kSequenceOffsets)
    return "offsets must not decrease, and must lie from 0 to T";
  if (tensor == kAccepted)
    return "a count is 0 for padding, or from 1 to the columns of 'state_slots'";
  return "a slot is padding, or below the pool's size";
}

int64_t HostIndices::entry(const std::string &tensor, int64_t row, int64_t column) const {
  const Tensor &found = call.indices.at(tensor);
  int64_t index = row * found.strides[0] + (column != 0 ? column * found.strides[1] : 0);
  const void *entries = data[found.position];
  return found.dtype == DType::I32 ? static_cast<const int32_t *>(entries)[index]
                                   : static_cast<const int64_t *>(entries)[index];
}

void HostIndices::checkRanges() const {
  for (const auto &[name, tensor] : call.indices) {
    if (data[tensor.position] == nullptr)
      continue;
    bool isOffsets = name == kSequenceOffsets, isCounts = name == kAccepted;
    const char *limitName = kSlotCount;
    if (isOffsets)
      limitName = kTimeAxis;
    else if (isCounts)
      limitName = kCandidateCount;
    int64_t limit = call.size(limitName);
    int64_t previous = 0, columns = tensor.shape.size() > 1 ? tensor.shape[1] : 1;
    for (int64_t i = 0; i < tensor.shape[0] * columns; ++i) {
      int64_t value = entry(name, i / columns, i % columns);
      bool isBad = false;
      if (isOffsets)
        isBad = value < previous || value > limit;
      else if (isCounts)
        isBad = value < 0 || value > limit;
      else // A negative slot is padding.
        isBad = value >= limit && value != call.settings.padSlot;
      previous = value;
      if (isBad)
        throw invalid(name + describe(columns > 1 ? Shape{i / columns, i % columns} : Shape{i}) +
                      " is " + std::to_string(value) + "; " + describe(IndexRule::InRange, name) +
                      " = " + std::to_string(limit));
    }
  }
}

int64_t HostIndices::slot(const char *tensor, int64_t row, int64_t column) const {
  int64_t value = entry(tensor, row, column);
  return value == call.settings.padSlot ? -1 : value;
}

int64_t HostIndices::readSlot(int64_t row) const {
  int64_t count = has(kAccepted) ? entry(kAccepted, row) : 1;
  return count == 0 ? -1 : slot(kReadSlots, row, count - 1);
}

int64_t HostIndices::writeSlot(int64_t row) const {
  return has(kWriteSlots) ? slot(kWriteSlots, row) : readSlot(row);
}

HostIndices::Tokens HostIndices::tokensOf(int64_t row) const {
  if (!call.isPacked())
    return {row, 0, call.size(kTimeAxis)};
  int64_t first = entry(kSequenceOffsets, row);
  return {0, first, entry(kSequenceOffsets, row + 1) - first};
}

bool HostIndices::isPadding(int64_t row) const {
  int64_t read = readSlot(row), write = writeSlot(row);
  bool isEmpty = call.isPacked() && tokensOf(row).count == 0;
  return read < 0 || write < 0 || (isEmpty && read == write && isInPlace);
}

std::vector<HostIndices::Use> HostIndices::usesOf(int64_t row) const {
  std::vector<Use> uses;
  // A read can race with another sequence's write only if both go to the same pool.
  if (isInPlace)
    uses.push_back({readSlot(row), row, kReadSlots, false});
  bool hasCheckpoint = false;
  if (has(kCheckpointSlots)) {
    int64_t reached =
        std::min(tokensOf(row).count / call.size(kCheckpointTokens), call.size(kCheckpointCount));
    for (int64_t column = 0; column < reached; ++column) {
      if (int64_t kept = slot(kCheckpointSlots, row, column); kept >= 0) {
        uses.push_back({kept, row, kCheckpointSlots, true});
        hasCheckpoint = true;
      }
    }
  }
  // In speculative decoding without `final_slots`, the final state goes to the slot of the last
  // checkpoint, which is already listed. In every other case it is one more write.
  if (has(kWriteSlots) || !has(kAccepted) || !hasCheckpoint)
    uses.push_back({writeSlot(row), row, has(kWriteSlots) ? kWriteSlots : kReadSlots, true});
  return uses;
}

void HostIndices::checkSharing() const {
  if (!call.isPooled() ||
      std::ranges::none_of(call.views, [](const auto &view) { return isFinalState(view.first); }))
    return;
  std::vector<Use> uses;
  std::unordered_map<int64_t, Use> writers;
  for (int64_t row = 0; row < call.size(kBatchAxis); ++row) {
    if (isPadding(row))
      continue;
    for (const Use &use : usesOf(row)) {
      uses.push_back(use);
      if (use.isWrite)
        writers.try_emplace(use.slot, use);
    }
  }
  for (const Use &use : uses) {
    auto found = writers.find(use.slot);
    if (found == writers.end() || found->second.row == use.row)
      continue;
    const Use &writer = found->second;
    throw invalid("slot " + std::to_string(use.slot) + " is in both " + writer.tensor +
                  describe(Shape{writer.row}) + " and " + use.tensor + describe(Shape{use.row}) +
                  "; " + describe(IndexRule::Unshared, use.tensor));
  }
}

std::vector<int64_t> HostIndices::paddingSequences() const {
  if (!call.isPooled())
    return {};
  std::vector<int64_t> rows;
  for (int64_t row = 0; row < call.size(kBatchAxis); ++row)
    if (isPadding(row))
      rows.push_back(row);
  return rows;
}

std::vector<HostIndices::Tokens> HostIndices::paddingTokens() const {
  std::vector<Tokens> stretches;
  for (int64_t row : paddingSequences())
    stretches.push_back(tokensOf(row));
  if (call.isPacked()) {
    int64_t end = entry(kSequenceOffsets, call.size(kBatchAxis));
    stretches.push_back({0, 0, entry(kSequenceOffsets, 0)});
    stretches.push_back({0, end, call.size(kTimeAxis) - end});
  }
  return stretches;
}

} // namespace recurc::runtime
