#include "runtime/api/Backends.h"
#include "runtime/api/Boundary.h"
#include "runtime/call/Assumptions.h"
#include "runtime/jit/DiskCache.h"
#include "runtime/jit/Tuning.h"
#include "runtime/launch/BoundCall.h"
#include "runtime/spec/Bundle.h"

using namespace recurc;
using namespace recurc::runtime;

namespace {

/// The result of recurc_prepare. Calls that are bound to it share it, so they may outlive the
/// kernel's handle.
struct Prepared {
  /// Keeps alive the interface that `settings` refers to.
  std::shared_ptr<const Spec> spec;
  Settings settings;
  Signature signature;
  Device *device = nullptr;
  std::string target;
  Obtained obtained;
  bool isTuned = false;

  [[nodiscard]] BoundCall bind(const recurc_tensor *tensors, size_t count) const {
    Call call(settings, tensorsFrom(tensors, count));
    if (&findDevice(call.device) != device)
      throw invalid(
          "the kernel is loaded on another device than the tensors'; prepare one for theirs");
    try {
      return {*device, *obtained.program, signature, std::move(call)};
    } catch (const std::out_of_range &) {
      // The plan names a size or a tensor that does not exist. From the compiler that is a bug, and
      // from a bundle it means a damaged file.
      if (spec->compiled.empty())
        throw;
      throw damagedBundle(*spec);
    }
  }
};

/// The config's options, with whatever it leaves open decided by the device and the call.
CompileOptions optionsFor(const Config &config, const Call &call, const Signature &signature,
                          Device &device) {
  CompileOptions options = config.compile;
  options.target = device.chooseTarget(options.target);
  if (options.sharedMemoryLimit == 0 || options.sharedMemoryLimit > device.sharedBytes)
    options.sharedMemoryLimit = device.sharedBytes;
  options.isForLoading = true;
  options.doublePrecision |= call.hasF64();
  options.split =
      chooseSplit(call, signature, device.place.backend == RECURC_CUDA ? device.processors : 0);
  return options;
}

void compile(Prepared &made, const Config &config, const Call &call) {
  made.settings.segments = config.segments;
  CompileOptions options = optionsFor(config, call, made.signature, *made.device);
  made.target = options.target;
  made.obtained = obtain(*made.spec, made.signature, options, *made.device);
}

/// Compiles with the chunk size and segments that autotuning stored for calls like this one.
/// Returns false if there are none, if they do not work here, or if the config sets a form, a chunk
/// or segments.
bool compileTuned(Prepared &made, Config config, const Call &call) {
  if (config.compile.form != Form::Auto || config.compile.chunk != 0 || config.segments != 0)
    return false;
  Tuning tuning = findTuning(*made.spec, call, *made.device);
  if (tuning == Tuning())
    return false;
  config.compile.chunk = tuning.chunk;
  config.segments = tuning.segments;
  try {
    compile(made, config, call);
    return true;
  } catch (const Error &error) {
    // The tuned chunk may not fit, if this call has a lower cap on shared memory than the tuned one
    // had.
    if (error.kind != Error::Kind::Unsupported)
      throw;
    return false;
  }
}

} // namespace

struct recurc_kernel {
  std::shared_ptr<const Prepared> prepared;
};

struct recurc_call {
  std::shared_ptr<const Prepared> prepared;
  BoundCall bound;
};

recurc_status recurc_prepare(const recurc_spec *handle, const recurc_config *config,
                             const recurc_tensor *tensors, size_t count, recurc_kernel **kernel) {
  return guarded([&] {
    std::shared_ptr<const Spec> spec = required(handle, "spec").spec;
    recurc_kernel *&result = required(kernel, "kernel");
    auto made = std::make_shared<Prepared>(
        Prepared{spec, Settings(spec->interfaceFor(orDefault(config)), orDefault(config))});
    Call call(made->settings, tensorsFrom(tensors, count));
    Device &device = findDevice(call.device);
    made->device = &device;
    if (spec->compiled.empty()) {
      made->signature = signatureOf(call, device.place.backend != RECURC_CPU);
      made->isTuned = compileTuned(*made, orDefault(config), call);
      if (!made->isTuned)
        compile(*made, orDefault(config), call);
    } else {
      const Precompiled &found = findInBundle(*spec, orDefault(config), call, device);
      made->signature = found.signature;
      made->target = found.options.target;
      made->obtained = {device.load(found.binary), "bundle"};
    }
    // Launches may have any batch, length and head count, so the config's sizes no longer bind
    // them. Keep only the feature sizes that no tensor's shape gives.
    made->settings.sizes = made->signature.features;
    for (const auto &[name, size] : made->signature.features)
      if (std::ranges::any_of(call.views,
                              [&](auto &entry) { return entry.second.axes.contains(name); }))
        made->settings.sizes.erase(name);
    result = new recurc_kernel{made};
  });
}

void recurc_kernel_free(recurc_kernel *kernel) { delete kernel; }

recurc_status recurc_kernel_plan(const recurc_kernel *kernel, recurc_text **result) {
  return guarded([&] {
    const Prepared &prepared = *required(kernel, "kernel").prepared;
    const Obtained &obtained = prepared.obtained;
    nlohmann::json plan = describePlan(obtained.program->plan, obtained.program.get());
    plan.update({{"target", prepared.target},
                 {"origin", obtained.origin},
                 {"tuned", prepared.isTuned},
                 {"cache_problem", obtained.diskProblem}});
    giveJson(plan, result);
  });
}

recurc_status recurc_kernel_variant(const recurc_kernel *kernel, const recurc_tensor *tensors,
                                    size_t count, size_t *variant) {
  return guarded([&] {
    required(variant, "variant") =
        required(kernel, "kernel").prepared->bind(tensors, count).firstVariant();
  });
}

recurc_status recurc_kernel_workspace(const recurc_kernel *kernel, const recurc_tensor *tensors,
                                      size_t count, size_t *bytes) {
  return guarded([&] {
    required(bytes, "bytes") =
        required(kernel, "kernel").prepared->bind(tensors, count).workspaceBytes();
  });
}

recurc_status recurc_launch(const recurc_kernel *kernel, const recurc_tensor *tensors, size_t count,
                            void *workspace, size_t workspaceBytes, void *stream) {
  return guarded([&] {
    required(kernel, "kernel")
        .prepared->bind(tensors, count)
        .launch(addressesOf(tensors, count), workspace, workspaceBytes, stream);
  });
}

recurc_status recurc_bind(const recurc_kernel *kernel, const recurc_tensor *tensors, size_t count,
                          recurc_call **call) {
  return guarded([&] {
    recurc_call *&result = required(call, "call");
    result = new recurc_call{required(kernel, "kernel").prepared,
                             kernel->prepared->bind(tensors, count)};
  });
}

void recurc_call_free(recurc_call *call) { delete call; }

size_t recurc_call_workspace(const recurc_call *call) {
  return call != nullptr ? call->bound.workspaceBytes() : 0;
}

int32_t recurc_call_segments(const recurc_call *call) {
  return call != nullptr ? call->bound.segmentCount() : 0;
}

size_t recurc_call_residuals(const recurc_call *call) {
  return call != nullptr ? call->bound.residualCount() : 0;
}

recurc_status recurc_call_launch(const recurc_call *call, void *const *data, size_t count,
                                 void *workspace, size_t workspaceBytes, void *stream) {
  return guarded([&] {
    required(call, "call")
        .bound.launch({&required(data, "data"), count}, workspace, workspaceBytes, stream);
  });
}

recurc_status recurc_check_errors() { return guarded(ErrorFlags::checkAll); }

recurc_status recurc_time_launch(const recurc_kernel *kernel, const recurc_tensor *tensors,
                                 size_t count, double *seconds) {
  return guarded([&] {
    const Prepared &prepared = *required(kernel, "kernel").prepared;
    BoundCall bound = prepared.bind(tensors, count);
    std::shared_ptr<void> memory = prepared.device->borrow(bound.workspaceBytes());
    auto work = [&](void *stream) {
      bound.launch(addressesOf(tensors, count), memory.get(), bound.workspaceBytes(), stream);
    };
    required(seconds, "seconds") = prepared.device->time(work, /*asGraph=*/true);
  });
}

recurc_status recurc_cache_list(recurc_text **result) {
  return guarded([&] { giveJson(disk::list(), result); });
}

recurc_status recurc_cache_tuning(const recurc_spec *handle, const recurc_config *config,
                                  const recurc_tensor *tensors, size_t count) {
  return guarded([&] {
    const Spec &spec = *required(handle, "spec").spec;
    const Config &given = orDefault(config);
    if (!spec.compiled.empty())
      throw invalid(spec.name + " is a bundle; tune the spec that it came from");
    Settings settings(spec.interfaceFor(given), given);
    Call call(settings, tensorsFrom(tensors, count));
    storeTuning(spec, call, findDevice(call.device), {given.compile.chunk, given.segments});
  });
}

recurc_status recurc_cache_clear() { return guarded(clearCaches); }
