#include "runtime/api/Boundary.h"

#include <algorithm>
#include <charconv>

using namespace recurc;
using namespace recurc::runtime;

namespace {

/// A smaller cap is most likely a count of kilobytes, given by mistake.
constexpr int64_t kLeastSharedMemoryLimit = 4096;

template <class Change>
recurc_status change(recurc_config *config, Change apply) {
  return guarded([&] { apply(required(config, "config")); });
}

OptionValue parseValue(const std::string &name, const std::string &text) {
  if (text == "true" || text == "false")
    return text == "true";
  double number = 0;
  auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size())
    throw invalid("cannot set " + name + " to '" + text + "'; expected true, false or a number");
  return number;
}

} // namespace

recurc_status recurc_config_create(recurc_config **config) {
  return guarded([&] {
    recurc_config *&result = required(config, "config");
    result = new recurc_config();
  });
}

void recurc_config_free(recurc_config *config) { delete config; }

recurc_status recurc_config_set(recurc_config *config, const char *name, const char *text) {
  return change(config, [&](Config &to) {
    std::string key = requiredText(name, "name");
    to.values.insert_or_assign(key, parseValue(key, requiredText(text, "text")));
  });
}

recurc_status recurc_config_set_bool(recurc_config *config, const char *name, int value) {
  return change(config, [&](Config &to) { to.values[requiredText(name, "name")] = value != 0; });
}

recurc_status recurc_config_set_number(recurc_config *config, const char *name, double value) {
  return change(config, [&](Config &to) { to.values[requiredText(name, "name")] = value; });
}

recurc_status recurc_config_set_form(recurc_config *config, recurc_form form) {
  return change(config, [&](Config &to) {
    if (form < RECURC_FORM_AUTO || form > RECURC_FORM_DECODE)
      throw invalid("unknown form; use one of RECURC_FORM_AUTO to RECURC_FORM_DECODE");
    to.compile.form = static_cast<Form>(form);
  });
}

recurc_status recurc_config_set_chunk(recurc_config *config, int32_t tokens) {
  return change(config, [&](Config &to) {
    if (std::ranges::find(kChunkChoices, tokens) == kChunkChoices.end())
      throw invalid("a chunk has 16, 32 or 64 tokens, not " + std::to_string(tokens));
    to.compile.chunk = tokens;
  });
}

recurc_status recurc_config_set_segments(recurc_config *config, int32_t count) {
  return change(config, [&](Config &to) {
    if (count < 0 || count > kMostSegments)
      throw invalid("a sequence has from 1 to " + std::to_string(kMostSegments) +
                    " segments, not " + std::to_string(count));
    to.segments = count;
  });
}

recurc_status recurc_config_set_pad_slot(recurc_config *config, int64_t slot) {
  return change(config, [&](Config &to) { to.padSlot = slot; });
}

recurc_status recurc_config_set_checkpoint_every(recurc_config *config, int64_t tokens) {
  return change(config, [&](Config &to) {
    if (tokens < 0 || tokens > kLargestSize)
      throw invalid("checkpoints lie from 1 to " + std::to_string(kLargestSize) +
                    " tokens apart, not " + std::to_string(tokens));
    to.checkpointTokens = tokens;
  });
}

recurc_status recurc_config_set_narrow(recurc_config *config, int allow) {
  return change(config, [&](Config &to) { to.compile.allowNarrow = allow != 0; });
}

recurc_status recurc_config_set_tf32(recurc_config *config, int allow) {
  return change(config, [&](Config &to) { to.compile.allowTf32 = allow != 0; });
}

recurc_status recurc_config_set_f64(recurc_config *config, int enable) {
  return change(config, [&](Config &to) { to.compile.doublePrecision = enable != 0; });
}

recurc_status recurc_config_set_backward(recurc_config *config, int enable) {
  return change(config, [&](Config &to) { to.compile.backward = enable != 0; });
}

recurc_status recurc_config_set_shared_memory(recurc_config *config, int64_t bytes) {
  return change(config, [&](Config &to) {
    if (bytes != 0 && bytes < kLeastSharedMemoryLimit)
      throw invalid("a cap on shared memory is at least " +
                    std::to_string(kLeastSharedMemoryLimit) + " bytes, or 0 for none");
    to.compile.sharedMemoryLimit = bytes;
  });
}

recurc_status recurc_config_set_target(recurc_config *config, const char *target) {
  return change(config, [&](Config &to) { to.compile.target = requiredText(target, "target"); });
}

recurc_status recurc_config_set_dtype(recurc_config *config, const char *tensor,
                                      recurc_dtype dtype) {
  return change(config, [&](Config &to) {
    if (recurc_dtype_bytes(dtype) == 0)
      throw invalid("unknown dtype; use one of RECURC_F32 to RECURC_I64");
    if (tensor == nullptr)
      to.dtype = static_cast<DType>(dtype);
    else
      to.dtypes[tensor] = static_cast<DType>(dtype);
  });
}

recurc_status recurc_config_set_present(recurc_config *config, const char *tensor, int present) {
  return change(config,
                [&](Config &to) { to.present[requiredText(tensor, "tensor")] = present != 0; });
}

recurc_status recurc_config_drop_axis(recurc_config *config, const char *tensor, const char *axis) {
  return change(config, [&](Config &to) {
    std::string dropped = requiredText(axis, "axis");
    to.droppedAxes[requiredText(tensor, "tensor")].insert(dropped);
  });
}
