#include "runtime/Assumptions.h"
#include "runtime/Workspace.h"
#include "runtime/api/Boundary.h"
#include "runtime/jit/DiskCache.h"

using namespace recurc;
using namespace recurc::runtime;

struct recurc_kernel {
  /// Keeps alive the interface that `settings` refers to.
  std::shared_ptr<const Spec> spec;
  Settings settings;
  Signature signature;
  Device *device = nullptr;
  std::string target;
  Obtained obtained;

  [[nodiscard]] Call bind(const recurc_tensor *tensors, size_t count) const {
    Call call(settings, tensorsFrom(tensors, count));
    if (&Device::get(call.device) != device)
      throw invalid(
          "the kernel is loaded on another device than the tensors'; prepare one for theirs");
    return call;
  }
};

namespace {

CompileOptions optionsFor(const Config &config, const Call &call, Device &device) {
  CompileOptions options = config.compile;
  options.target = device.chooseTarget(options.target);
  if (options.sharedMemoryLimit == 0 || options.sharedMemoryLimit > device.sharedBytes)
    options.sharedMemoryLimit = device.sharedBytes;
  options.isForLoading = true;
  options.doublePrecision |= call.hasF64();
  return options;
}

} // namespace

recurc_status recurc_prepare(const recurc_spec *handle, const recurc_config *config,
                             const recurc_tensor *tensors, size_t count, recurc_kernel **kernel) {
  return guarded([&] {
    std::shared_ptr<const Spec> spec = required(handle, "spec").spec;
    recurc_kernel *&result = required(kernel, "kernel");
    Settings settings(spec->interfaceFor(orDefault(config)), orDefault(config));
    Call call(settings, tensorsFrom(tensors, count));
    Device &device = Device::get(call.device);
    CompileOptions options = optionsFor(orDefault(config), call, device);
    Signature signature = signatureOf(call, options.target != "cpu");
    Obtained obtained = obtain(*spec, signature, options, device);
    // A launch may have any batch, length and head count.
    settings.sizes = signature.features;
    for (const auto &[name, size] : signature.features)
      if (std::ranges::any_of(call.views,
                              [&](auto &entry) { return entry.second.axes.contains(name); }))
        settings.sizes.erase(name);
    result = new recurc_kernel{spec, settings, signature, &device, options.target, obtained};
  });
}

void recurc_kernel_free(recurc_kernel *kernel) { delete kernel; }

recurc_status recurc_kernel_plan(const recurc_kernel *kernel, recurc_text **result) {
  return guarded([&] {
    const Obtained &obtained = required(kernel, "kernel").obtained;
    nlohmann::json plan = describePlan(obtained.program->plan, obtained.program.get());
    plan.update({{"target", kernel->target},
                 {"origin", obtained.origin},
                 {"cache_problem", obtained.diskProblem}});
    giveJson(plan, result);
  });
}

recurc_status recurc_kernel_variant(const recurc_kernel *kernel, const recurc_tensor *tensors,
                                    size_t count, size_t *variant) {
  return guarded([&] {
    Call call = required(kernel, "kernel").bind(tensors, count);
    required(variant, "variant") = kernel->obtained.program->chooseVariant(0, call);
  });
}

recurc_status recurc_kernel_workspace(const recurc_kernel *kernel, const recurc_tensor *tensors,
                                      size_t count, size_t *bytes) {
  return guarded([&] {
    Call call = required(kernel, "kernel").bind(tensors, count);
    required(bytes, "bytes") = Workspace(kernel->obtained.program->plan, call).bytes();
  });
}

recurc_status recurc_launch(const recurc_kernel *kernel, const recurc_tensor *tensors, size_t count,
                            void *workspace, size_t workspaceBytes, void *stream) {
  return guarded([&] {
    Call call = required(kernel, "kernel").bind(tensors, count);
    checkAssumptions(kernel->signature, call);
    Workspace(kernel->obtained.program->plan, call).lend(call, workspace, workspaceBytes);
    kernel->obtained.program->launch(call, stream);
  });
}

recurc_status recurc_time_launch(const recurc_kernel *kernel, const recurc_tensor *tensors,
                                 size_t count, double *seconds) {
  return guarded([&] {
    Call call = required(kernel, "kernel").bind(tensors, count);
    checkAssumptions(kernel->signature, call);
    const Program &program = *kernel->obtained.program;
    Workspace workspace(program.plan, call);
    std::shared_ptr<void> memory = kernel->device->borrow(workspace.bytes());
    workspace.lend(call, memory.get(), workspace.bytes());
    required(seconds, "seconds") =
        kernel->device->time([&](void *stream) { program.launch(call, stream); }, /*asGraph=*/true);
  });
}

recurc_status recurc_cache_list(recurc_text **result) {
  return guarded([&] { giveJson(disk::list(), result); });
}

recurc_status recurc_cache_clear() { return guarded(clearCaches); }
