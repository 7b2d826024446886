// The members of Call that check the types and shapes of its index tensors. Their entries are
// checked at launch: by HostIndices on the CPU, and by Plan::indexCheck on a GPU.
#include "runtime/call/Call.h"

#include <algorithm>

namespace recurc::runtime {

void Call::addIndex(const Tensor &tensor) {
  bool isInteger = tensor.dtype == DType::I32 || tensor.dtype == DType::I64;
  if (tensor.name == kSequenceOffsets &&
      (!isInteger || tensor.shape.size() != 1 || tensor.shape[0] < 1 ||
       (tensor.shape[0] > 1 && tensor.strides[0] != 1)))
    throw invalid("'cu_seqlens' must be a contiguous i32 or i64 vector, with one entry more "
                  "than there are sequences");
  if (!isInteger)
    throw invalid("'" + tensor.name + "' is " + std::string(nameOf(tensor.dtype)) +
                  "; expected i32 or i64");
  indices[tensor.name] = tensor;
}

bool Call::isInPool(const std::string &tensor) const {
  return isPooled() && (isInitialState(tensor) || isFinalState(tensor));
}

void Call::bindSlots() {
  for (const auto &[name, tensor] : indices) {
    if (name != kSequenceOffsets && !isPooled())
      throw invalid("'" + name + "' needs 'state_slots', which says where each sequence starts");
    bool isTable = name == kCheckpointSlots || (name == kReadSlots && indices.contains(kAccepted));
    if (tensor.shape.size() != (isTable ? 2 : 1) || (isTable && tensor.shape[1] == 0)) {
      const char *expected = "[B]";
      if (isTable)
        expected = "[B, N], with N at least 1";
      else if (name == kReadSlots)
        expected = "[B], or [B, N] with 'accepted'";
      throw invalid("'" + name + "' has the shape " + describe(tensor.shape) + "; expected " +
                    expected);
    }
    if (isTable)
      sizes[name == kReadSlots ? kCandidateCount : kCheckpointCount] = tensor.shape[1];
  }
  if (!isPooled())
    return;
  if (settings.isBackward)
    throw Error(Error::Kind::Unsupported,
                "there are no gradients through a pool; give each sequence a state of its own");
  if (std::ranges::none_of(views, [&](const auto &entry) { return isInPool(entry.first); }))
    throw invalid("'state_slots' needs a pool; give one as 'state' or 'final_state'");
  if (indices.contains(kCheckpointSlots) && settings.checkpointTokens == 0)
    throw invalid("'checkpoint_slots' needs the tokens between its columns; set checkpoint_every");
  sizes[kPadSlot] = settings.padSlot;
  sizes[kCheckpointTokens] = settings.checkpointTokens;
}

} // namespace recurc::runtime
