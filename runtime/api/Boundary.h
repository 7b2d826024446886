// What the C API's functions share: their handles, and the turning of exceptions into statuses.
#pragma once

#include "runtime/api/ForkGate.h"
#include "runtime/jit/Cache.h"

#include <nlohmann/json.hpp>

struct recurc_text {
  std::string bytes;
};
struct recurc_spec {
  std::shared_ptr<const recurc::runtime::Spec> spec;
};
struct recurc_config : recurc::runtime::Config {};

namespace recurc::runtime {

/// Call this only inside a `catch`. It records the exception as the thread's last error, and
/// returns its status.
recurc_status reportException() noexcept;

/// Runs the body of a C function. No exception escapes, and no other thread forks meanwhile.
template <class Body>
recurc_status guarded(Body body) noexcept {
  InsideLibrary inside;
  try {
    body();
    return RECURC_OK;
  } catch (...) {
    return reportException();
  }
}

/// Dereferences the caller's argument of this name, or throws if it is NULL.
template <class Pointee>
Pointee &required(Pointee *pointer, const char *name) {
  if (pointer == nullptr)
    throw invalid(std::string("the argument '") + name + "' must not be NULL");
  return *pointer;
}

inline std::string requiredText(const char *text, const char *name) {
  return &required(text, name);
}

const Config &orDefault(const recurc_config *config);
std::vector<Tensor> tensorsFrom(const recurc_tensor *tensors, size_t count);
std::vector<void *> addressesOf(const recurc_tensor *tensors, size_t count);
/// Stores the JSON as a new text in `*result`, which the caller then owns.
void giveJson(const nlohmann::json &value, recurc_text **result);

} // namespace recurc::runtime
