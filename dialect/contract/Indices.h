// The index tensors: integer tensors that say where a call's sequences and states lie. Every spec
// accepts them without declaring them.
//
// A server keeps the states of all its requests in a *pool*: a state tensor whose first axis counts
// *state slots* instead of sequences. Each sequence of a call names the slot that it reads and the
// slots that it writes. A sequence whose first or final slot is negative or kPadSlot is *padding*:
// it leaves the pool alone, and its outputs are zeros. docs/serving.md has the rules.
//
// Names that start with '#' are values that the runtime supplies, as opposed to a spec's own sizes
// and tensors.
#pragma once

#include "dialect/contract/Interface.h"

#include <algorithm>
#include <array>

namespace recurc {

/// [B]: the state slot from which each sequence starts. With kAccepted it is [B, N], and lists N
/// candidate slots for each sequence.
inline constexpr const char *kReadSlots = "state_slots";
/// [B], for speculative decoding: how many draft tokens were accepted, from 1 to N. Sequence b
/// starts from kReadSlots[b, count − 1]. A count of 0 makes it padding.
inline constexpr const char *kAccepted = "accepted";
/// [B]: the state slot that receives each sequence's final state, if not the one that it read.
inline constexpr const char *kWriteSlots = "final_slots";
/// [B, C]: column c names the slot for the state after (c + 1) · kCheckpointTokens tokens.
inline constexpr const char *kCheckpointSlots = "checkpoint_slots";
inline constexpr std::array<std::string_view, 5> kIndexTensors{
    kSequenceOffsets, kReadSlots, kAccepted, kWriteSlots, kCheckpointSlots};

/// The names of an index tensor's first and second axis, by which a kernel asks for their strides.
inline constexpr std::array kIndexAxes{"#row", "#column"};

/// The size arguments of a call with a pool:
///   - kSlotCount: the number of state slots in the pool.
///   - kPadSlot: the slot number that marks padding. Unlike other sizes, it may need all 64 bits.
///   - kCandidateCount and kCheckpointCount: N and C in the shapes above.
///   - kCheckpointTokens: the number of tokens from one checkpoint to the next.
inline constexpr const char *kSlotCount = "#slots", *kPadSlot = "#pad",
                            *kCandidateCount = "#candidates", *kCheckpointCount = "#checkpoints",
                            *kCheckpointTokens = "#every";
/// With C checkpoints, the runtime runs the whole plan up to C + 1 times, and this argument numbers
/// the runs. Run c < C scans from the last checkpoint that was written to checkpoint c, and stores
/// the state there. Run C scans the remaining tokens, and stores the final state.
inline constexpr const char *kLeg = "#leg";

/// An argument that is 1 if every final state is updated in place, in the memory of its initial
/// state. An empty packed sequence that reads and writes the same slot would then only copy its
/// state onto itself, so it counts as padding.
inline constexpr const char *kInPlace = "#in place";

/// The grid size of Plan::indexCheck. That kernel divides its work among however many blocks it
/// gets, so the runtime chooses.
inline constexpr const char *kCheckBlocks = "#check blocks";
/// An argument of the index check: kErrorFlagCount words of 32 bits, in mapped memory that the host
/// can read without synchronizing. There is a word for each rule and index tensor. It is 0 if the
/// tensor keeps the rule, and otherwise 1 + the number of a row that breaks it.
inline constexpr const char *kErrorFlags = "#error flags";

enum class IndexRule {
  /// The offsets in `cu_seqlens` never decrease and lie from 0 to T, an accepted count is from 0 to
  /// N, and a state slot lies in the pool or marks padding.
  InRange,
  /// A slot that one sequence writes is neither read nor written by another.
  Unshared,
};
inline constexpr size_t kErrorFlagCount = 2 * kIndexTensors.size();

/// The index of the word of kErrorFlags which says that this tensor breaks this rule.
inline size_t errorFlagOf(IndexRule rule, std::string_view tensor) {
  size_t position = std::ranges::find(kIndexTensors, tensor) - kIndexTensors.begin();
  return static_cast<size_t>(rule) * kIndexTensors.size() + position;
}

/// Whether `name` is `stem` or `stem.PART`. States are known by such names, and in a call with
/// kReadSlots every initial and final state is a pool.
inline bool isNamed(std::string_view name, std::string_view stem) {
  return name.starts_with(stem) && (name.size() == stem.size() || name[stem.size()] == '.');
}
inline bool isInitialState(std::string_view name) { return isNamed(name, "state"); }
inline bool isFinalState(std::string_view name) { return isNamed(name, "final_state"); }

} // namespace recurc
