// C++ ownership and exceptions over the C API. recurc.h documents each call.
#pragma once

#include "recurc/recurc.h"

#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace recurc {
// The inline namespace keeps these symbols distinct from the compiler's classes of the same names,
// and lets a later version change them without breaking the ABI.
inline namespace v1 {

class Failure : public std::runtime_error {
public:
  Failure(recurc_status status, const char *message)
      : std::runtime_error(message), status(status) {}

  recurc_status status;
};

inline constexpr recurc_device kCpu{RECURC_CPU, 0};
constexpr recurc_device cuda(int index = 0) { return {RECURC_CUDA, index}; }
constexpr recurc_device vulkan(int index = 0) { return {RECURC_VULKAN, index}; }

/// A view of memory that the caller owns.
struct Tensor {
  std::string name;
  void *data = nullptr;
  recurc_dtype dtype = RECURC_F32;
  std::vector<int64_t> shape{};
  /// In elements. Empty means contiguous.
  std::vector<int64_t> strides{};
  recurc_device device = kCpu;
};
using Tensors = std::vector<Tensor>;

namespace detail {

inline void check(recurc_status status) {
  if (status != RECURC_OK)
    throw Failure(status, recurc_last_error());
}

/// Calls a function whose last parameter receives its result.
template <class Result, class Function, class... Arguments>
Result call(Function function, Arguments... arguments) {
  Result result{};
  check(function(arguments..., &result));
  return result;
}

template <class Handle>
using Owner = std::unique_ptr<Handle, void (*)(Handle *)>;

inline std::string copy(const Owner<recurc_text> &text) {
  return {recurc_text_data(text.get()), recurc_text_size(text.get())};
}

template <class Function, class... Arguments>
std::string text(Function function, Arguments... arguments) {
  return copy({call<recurc_text *>(function, arguments...), recurc_text_free});
}

inline std::vector<recurc_tensor> views(const Tensors &tensors) {
  std::vector<recurc_tensor> result;
  result.reserve(tensors.size());
  for (const Tensor &tensor : tensors) {
    if (!tensor.strides.empty() && tensor.strides.size() != tensor.shape.size())
      throw Failure(RECURC_INVALID_ARGUMENT,
                    ("tensor '" + tensor.name + "' needs one stride for each axis").c_str());
    result.push_back({sizeof(recurc_tensor), tensor.name.c_str(), tensor.data, tensor.device,
                      tensor.dtype, static_cast<int32_t>(tensor.shape.size()), tensor.shape.data(),
                      tensor.strides.empty() ? nullptr : tensor.strides.data()});
  }
  return result;
}

} // namespace detail

class Config {
public:
  Config() : handle(detail::call<recurc_config *>(recurc_config_create), recurc_config_free) {}

  Config &set(const std::string &name, const std::string &text) {
    return apply(recurc_config_set, name.c_str(), text.c_str());
  }
  Config &setBool(const std::string &name, bool value) {
    return apply(recurc_config_set_bool, name.c_str(), value);
  }
  Config &setNumber(const std::string &name, double value) {
    return apply(recurc_config_set_number, name.c_str(), value);
  }
  Config &form(recurc_form form) { return apply(recurc_config_set_form, form); }
  Config &chunk(int tokens) { return apply(recurc_config_set_chunk, tokens); }
  Config &segments(int count) { return apply(recurc_config_set_segments, count); }
  Config &padSlot(int64_t slot) { return apply(recurc_config_set_pad_slot, slot); }
  Config &checkpointEvery(int64_t tokens) {
    return apply(recurc_config_set_checkpoint_every, tokens);
  }
  Config &narrow(bool allow = true) { return apply(recurc_config_set_narrow, allow); }
  Config &tf32(bool allow = true) { return apply(recurc_config_set_tf32, allow); }
  Config &f64(bool enable = true) { return apply(recurc_config_set_f64, enable); }
  Config &backward(bool enable = true) { return apply(recurc_config_set_backward, enable); }
  Config &sharedMemory(int64_t bytes) { return apply(recurc_config_set_shared_memory, bytes); }
  Config &target(const std::string &name) { return apply(recurc_config_set_target, name.c_str()); }
  Config &dtype(recurc_dtype dtype) { return apply(recurc_config_set_dtype, nullptr, dtype); }
  Config &dtype(const std::string &tensor, recurc_dtype dtype) {
    return apply(recurc_config_set_dtype, tensor.c_str(), dtype);
  }
  Config &present(const std::string &tensor, bool present) {
    return apply(recurc_config_set_present, tensor.c_str(), present);
  }
  Config &dropAxis(const std::string &tensor, const std::string &axis) {
    return apply(recurc_config_drop_axis, tensor.c_str(), axis.c_str());
  }

  [[nodiscard]] recurc_config *get() const { return handle.get(); }

private:
  template <class Setter, class... Arguments>
  Config &apply(Setter setter, Arguments... arguments) {
    detail::check(setter(get(), arguments...));
    return *this;
  }

  detail::Owner<recurc_config> handle;
};

class BoundLaunch {
public:
  explicit BoundLaunch(recurc_call *call) : handle(call, recurc_call_free) {}

  void operator()(const std::vector<void *> &data, void *stream = nullptr,
                  void *workspace = nullptr, size_t workspaceBytes = 0) const {
    detail::check(
        recurc_call_launch(get(), data.data(), data.size(), workspace, workspaceBytes, stream));
  }
  [[nodiscard]] size_t workspaceBytes() const { return recurc_call_workspace(get()); }
  [[nodiscard]] int segments() const { return recurc_call_segments(get()); }
  [[nodiscard]] size_t residualCount() const { return recurc_call_residuals(get()); }

  [[nodiscard]] recurc_call *get() const { return handle.get(); }

private:
  detail::Owner<recurc_call> handle;
};

class PreparedKernel {
public:
  explicit PreparedKernel(recurc_kernel *kernel) : handle(kernel, recurc_kernel_free) {}

  void launch(const Tensors &tensors, void *stream = nullptr, void *workspace = nullptr,
              size_t workspaceBytes = 0) const {
    detail::check(recurc_launch(get(), detail::views(tensors).data(), tensors.size(), workspace,
                                workspaceBytes, stream));
  }
  [[nodiscard]] BoundLaunch bind(const Tensors &tensors) const {
    return BoundLaunch(query<recurc_call *>(recurc_bind, tensors));
  }
  [[nodiscard]] std::string planJson() const { return detail::text(recurc_kernel_plan, get()); }
  [[nodiscard]] size_t variant(const Tensors &tensors) const {
    return query<size_t>(recurc_kernel_variant, tensors);
  }
  [[nodiscard]] size_t workspaceBytes(const Tensors &tensors) const {
    return query<size_t>(recurc_kernel_workspace, tensors);
  }
  [[nodiscard]] double secondsPerLaunch(const Tensors &tensors) const {
    return query<double>(recurc_time_launch, tensors);
  }

  [[nodiscard]] recurc_kernel *get() const { return handle.get(); }

private:
  template <class Result, class Function>
  Result query(Function function, const Tensors &tensors) const {
    return detail::call<Result>(function, get(), detail::views(tensors).data(), tensors.size());
  }

  detail::Owner<recurc_kernel> handle;
};

struct Emitted {
  std::string output, planJson;
};

class Spec {
public:
  static Spec load(const std::string &nameOrPath) {
    return Spec(detail::call<recurc_spec *>(recurc_spec_load, nameOrPath.c_str()));
  }
  static Spec parse(const std::string &name, std::string_view text) {
    return Spec(
        detail::call<recurc_spec *>(recurc_spec_parse, name.c_str(), text.data(), text.size()));
  }

  [[nodiscard]] std::string interfaceJson() const {
    return detail::text(recurc_spec_interface, get());
  }
  [[nodiscard]] std::string summaryJson() const { return detail::text(recurc_spec_summary, get()); }
  [[nodiscard]] std::string bundle(const std::vector<Config> &configs) const {
    std::vector<const recurc_config *> handles;
    handles.reserve(configs.size());
    for (const Config &config : configs)
      handles.push_back(config.get());
    return detail::text(recurc_bundle, get(), handles.data(), handles.size());
  }
  [[nodiscard]] std::string exampleJson(const Config &config = {}) const {
    return detail::text(recurc_example, get(), config.get());
  }
  [[nodiscard]] std::string outputsJson(const Tensors &inputs, const Config &config = {}) const {
    return detail::text(recurc_infer_outputs, get(), config.get(), detail::views(inputs).data(),
                        inputs.size());
  }
  [[nodiscard]] PreparedKernel prepare(const Tensors &tensors, const Config &config = {}) const {
    return PreparedKernel(detail::call<recurc_kernel *>(
        recurc_prepare, get(), config.get(), detail::views(tensors).data(), tensors.size()));
  }
  void cacheTuning(const Tensors &tensors, const Config &config) const {
    detail::check(
        recurc_cache_tuning(get(), config.get(), detail::views(tensors).data(), tensors.size()));
  }
  [[nodiscard]] Emitted emit(recurc_level level, const Config &config,
                             const Tensors &tensors = {}) const {
    recurc_text *output = nullptr, *plan = nullptr;
    detail::check(recurc_emit(get(), config.get(), detail::views(tensors).data(), tensors.size(),
                              level, &output, &plan));
    detail::Owner<recurc_text> ownedOutput(output, recurc_text_free);
    detail::Owner<recurc_text> ownedPlan(plan, recurc_text_free);
    return {detail::copy(ownedOutput), detail::copy(ownedPlan)};
  }

  [[nodiscard]] recurc_spec *get() const { return handle.get(); }

private:
  explicit Spec(recurc_spec *spec) : handle(spec, recurc_spec_free) {}

  detail::Owner<recurc_spec> handle;
};

/// Memory on a device, for programs that have no allocator of their own.
class DeviceBuffer {
public:
  DeviceBuffer(recurc_device device, size_t bytes)
      : memory(detail::call<void *>(recurc_allocate, device, bytes), Release{device}),
        bytes(bytes) {}

  void upload(const void *from) const {
    detail::check(recurc_copy_to_device(device(), data(), from, bytes));
  }
  void download(void *to) const { detail::check(recurc_copy_to_host(device(), to, data(), bytes)); }

  [[nodiscard]] void *data() const { return memory.get(); }
  [[nodiscard]] size_t size() const { return bytes; }
  [[nodiscard]] recurc_device device() const { return memory.get_deleter().device; }

private:
  struct Release {
    recurc_device device;
    void operator()(void *data) const { recurc_deallocate(device, data); }
  };

  std::unique_ptr<void, Release> memory;
  size_t bytes;
};

inline recurc_dtype dtypeNamed(const std::string &name) {
  return detail::call<recurc_dtype>(recurc_dtype_parse, name.c_str());
}
inline std::string builtinsJson() { return detail::text(recurc_builtins); }
inline std::string devicesJson() { return detail::text(recurc_devices); }
inline std::string cacheJson() { return detail::text(recurc_cache_list); }
inline void clearCache() { detail::check(recurc_cache_clear()); }
inline void checkErrors() { detail::check(recurc_check_errors()); }
inline void synchronize(recurc_device device) { detail::check(recurc_synchronize(device)); }
inline double copyBandwidth(recurc_device device) {
  return detail::call<double>(recurc_copy_bandwidth, device);
}

} // namespace v1
} // namespace recurc
