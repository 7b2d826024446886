/* The C API of recurc: load a spec, prepare a kernel for some tensors, and launch it.
 *
 * A function that can fail returns a status, and leaves its results untouched when it does. Every
 * function may be called from any thread. A spec or a kernel may be used by many threads at once,
 * and so may a config that is no longer changed. JSON results may gain keys in later releases. */
#ifndef RECURC_RECURC_H
#define RECURC_RECURC_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming, performance-enum-size): this is C. */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum recurc_status {
  RECURC_OK = 0,
  RECURC_INVALID_SPEC = 1,
  RECURC_INVALID_ARGUMENT = 2,
  RECURC_UNSUPPORTED = 3,
  RECURC_DEVICE_ERROR = 4,
  RECURC_IO_ERROR = 5,
  RECURC_INTERNAL_ERROR = 6,
  RECURC_OUT_OF_MEMORY = 7
} recurc_status;

typedef int32_t recurc_dtype;
enum { RECURC_F32, RECURC_BF16, RECURC_F16, RECURC_F64, RECURC_I32, RECURC_I64 };

typedef int32_t recurc_backend;
enum { RECURC_CPU, RECURC_CUDA, RECURC_VULKAN };

/* DECODE is the serial form, laid out for one or a few tokens. */
typedef int32_t recurc_form;
enum { RECURC_FORM_AUTO, RECURC_FORM_SERIAL, RECURC_FORM_CHUNKED, RECURC_FORM_DECODE };

/* The levels of the compiler. CODE is PTX, SPIR-V, or an object file for the CPU. */
typedef int32_t recurc_level;
enum {
  RECURC_LEVEL_REC,
  RECURC_LEVEL_CHUNK,
  RECURC_LEVEL_TILE,
  RECURC_LEVEL_GPU,
  RECURC_LEVEL_CODE,
  RECURC_LEVEL_PLAN /* between the chunk and tile levels */
};

typedef struct recurc_device {
  recurc_backend backend;
  int32_t index; /* 0 for the CPU */
} recurc_device;

/* A view of the caller's memory. recurc keeps none of its pointers after a call returns. */
typedef struct recurc_tensor {
  size_t struct_size; /* sizeof(recurc_tensor), so that fields can be added */
  const char *name;
  void *data; /* on Vulkan, a VkDeviceAddress */
  recurc_device device;
  recurc_dtype dtype;
  int32_t rank;
  const int64_t *shape;
  const int64_t *strides; /* in elements; NULL means contiguous */
} recurc_tensor;

typedef struct recurc_spec recurc_spec;
typedef struct recurc_config recurc_config;
typedef struct recurc_kernel recurc_kernel;
typedef struct recurc_call recurc_call;
typedef struct recurc_text recurc_text;

/* "MAJOR.MINOR.PATCH". */
const char *recurc_version(void);
/* The cause and remedy of this thread's last failure. It lasts until the thread's next failure. */
const char *recurc_last_error(void);
/* "f32", "bf16" and so on, or NULL for a number that is no dtype. */
const char *recurc_dtype_name(recurc_dtype dtype);
/* The size of one element, or 0 for a number that is no dtype. */
size_t recurc_dtype_bytes(recurc_dtype dtype);
recurc_status recurc_dtype_parse(const char *name, recurc_dtype *dtype);

/* Bytes that the caller owns. A zero byte, which the size does not count, follows them. */
const char *recurc_text_data(const recurc_text *text);
size_t recurc_text_size(const recurc_text *text);
void recurc_text_free(recurc_text *text);

/* ---- Specs ---- */

/* [{"name", "source", "cases"}], where "cases" is the text of its case file. */
recurc_status recurc_builtins(recurc_text **json);
/* Loads the built-in of this name, or else the spec or bundle at this path. */
recurc_status recurc_spec_load(const char *name_or_path, recurc_spec **spec);
/* `name` is what diagnostics call the text, which may also be the bytes of a bundle. */
recurc_status recurc_spec_parse(const char *name, const char *text, size_t size,
                                recurc_spec **spec);
void recurc_spec_free(recurc_spec *spec);
/* {"name", "heads": SIZE, "features": [SIZE], "fixed_features", "phase_axis", "options": [{"name",
 * "boolean", "default"}], "inputs": [TENSOR], "outputs": [TENSOR]}, where SIZE is {"name",
 * "example", "history_of"}, TENSOR is {"name", "dims": [DIM], "alternate_option", "alternate_dims",
 * "optional", "dtype", "like", "enabled_by", "distribution"} and DIM is {"axis", "group",
 * "optional", "variadic"}. An absent name is "", and an absent dtype or default is null.
 * The whole is null for IR below the chunk level, which only recurc_emit accepts. */
recurc_status recurc_spec_interface(const recurc_spec *spec, recurc_text **json);

/* For a recurrence that is affine in its states, any run of tokens takes each state s to M s + N.
 * This describes how to compute M and N, so that parts of a sequence can be scanned in parallel:
 * [{"input", "output", "mixed", "period", "transition"}], with an entry for each state.
 *   input, output  the names of the initial and the final state. N is the final state when the
 *                  initial one is zero, and the states listed earlier have their true values.
 *   transition     a spec with the same inputs and options, whose output is M.
 *   mixed          empty if M multiplies elementwise. Otherwise it names an axis A, and M is a
 *                  matrix [B, H, A, A.old]. The size A.old must then be set to that of A.
 *   period         if above 0, the state wraps around with this period, as an angle does. */
recurc_status recurc_spec_summary(const recurc_spec *spec, recurc_text **json);

/* ---- Configs. Wherever one is read, NULL means all defaults. Names are checked on use. ---- */

recurc_status recurc_config_create(recurc_config **config);
void recurc_config_free(recurc_config *config);
/* These bind an option of the spec, or a size: B, T, the head axis, a group's head count or a
 * feature. A size must agree with any tensor that has it. The text is true, false or a number. */
recurc_status recurc_config_set(recurc_config *config, const char *name, const char *text);
recurc_status recurc_config_set_bool(recurc_config *config, const char *name, int value);
recurc_status recurc_config_set_number(recurc_config *config, const char *name, double value);
/* With a form other than AUTO, compiling fails if the spec or the target does not allow it. */
recurc_status recurc_config_set_form(recurc_config *config, recurc_form form);
/* 16, 32 or 64, or 0 to let the compiler choose. */
recurc_status recurc_config_set_chunk(recurc_config *config, int32_t tokens);
/* Cuts each sequence into this many segments, up to 1024, which run in parallel. With 0, that
 * happens where a call would leave most of a CUDA GPU idle. */
recurc_status recurc_config_set_segments(recurc_config *config, int32_t count);
/* A state slot that marks a sequence as padding. Negative slots always do. */
recurc_status recurc_config_set_pad_slot(recurc_config *config, int64_t slot);
/* The tokens from one column of checkpoint_slots to the next. */
recurc_status recurc_config_set_checkpoint_every(recurc_config *config, int64_t tokens);
/* Lets matrix products take bf16 or f16 operands, as their inputs are, even in a call that has no
 * output along T, such as one that wants only the final state. */
recurc_status recurc_config_set_narrow(recurc_config *config, int allow);
/* Lets f32 matrix products round their operands to tf32. */
recurc_status recurc_config_set_tf32(recurc_config *config, int allow);
/* Computes in f64, as is done anyway when a tensor is f64. CPU only. */
recurc_status recurc_config_set_f64(recurc_config *config, int enable);
/* Computes gradients instead of outputs. The inputs are then the spec's, and grad_NAME for one or
 * more of its outputs. The outputs are grad_NAME for any of its inputs, each with that input's
 * shape. */
recurc_status recurc_config_set_backward(recurc_config *config, int enable);
/* Caps a block's shared memory. 0 means all that the device has. */
recurc_status recurc_config_set_shared_memory(recurc_config *config, int64_t bytes);
/* "cpu", "vulkan" or a chip such as "sm_80". The default is the best for the tensors' device. */
recurc_status recurc_config_set_target(recurc_config *config, const char *target);

/* The next three describe tensors that the caller does not pass. They apply to recurc_example,
 * recurc_infer_outputs, and recurc_emit without tensors. */

/* The dtype of one tensor or, if `tensor` is NULL, of all that the spec leaves open (else f32). */
recurc_status recurc_config_set_dtype(recurc_config *config, const char *tensor,
                                      recurc_dtype dtype);
/* Leaves out an optional input or an output, or adds an index tensor such as cu_seqlens. By default
 * every input and output is present, and no index tensor is. With cu_seqlens, the size B counts
 * sequences, and T counts the tokens of all of them together. */
recurc_status recurc_config_set_present(recurc_config *config, const char *tensor, int present);
/* Makes a tensor lack an axis that the spec marks optional, as in `K?`. */
recurc_status recurc_config_drop_axis(recurc_config *config, const char *tensor, const char *axis);

/* ---- Shapes. Both give [{"name", "dtype", "shape", "axes", "output", "distribution"}]. ---- */

/* The inputs and outputs of a call with the config's sizes. Other sizes take the spec's example
 * values, B = 1 and T = 256. A distribution is "normal", "unit", "gate", "log_decay", "negative"
 * or "small". */
recurc_status recurc_example(const recurc_spec *spec, const recurc_config *config,
                             recurc_text **json);
/* The outputs for these inputs. No data is read, except that integer tensors are checked if they
 * are on the CPU. */
recurc_status recurc_infer_outputs(const recurc_spec *spec, const recurc_config *config,
                                   const recurc_tensor *inputs, size_t count, recurc_text **json);

/* ---- Kernels ---- */

/* Beside its own tensors, every spec takes these in i32 or i64, with a row for each sequence:
 *   cu_seqlens [B + 1]       where packed sequences start and end
 *   state_slots [B]          the state slot that each starts from. It makes `state` and
 *                            `final_state` pools, whose first axis counts slots.
 *   final_slots [B]          the slot for each final state, if not the one in state_slots
 *   checkpoint_slots [B, C]  the slots for the states after every checkpoint_every tokens
 *   accepted [B]             with state_slots [B, N]: the column to start from, counted from 1
 * A sequence whose first or final slot is padding leaves the pool alone. Its outputs are zeros, as
 * are the outputs and gradients of tokens outside every sequence.
 *
 * It is an error if offsets fall or pass T, a slot lies outside the pool, a count passes N, or a
 * slot that one sequence writes is used by another. On the CPU, the launch is then refused. On a
 * GPU it writes NaN for the sequences concerned, and once it has run, the next launch on that
 * device fails instead of running, unless recurc_check_errors has reported the error first. */

/* Finds or compiles the kernel for these inputs and wanted outputs, and loads it on their device.
 * Data pointers count only for their alignment, so they may be NULL, which means fully aligned. */
recurc_status recurc_prepare(const recurc_spec *spec, const recurc_config *config,
                             const recurc_tensor *tensors, size_t count, recurc_kernel **kernel);
/* A GPU's code stays loaded, so graphs and command buffers that hold its launches stay valid. */
void recurc_kernel_free(recurc_kernel *kernel);
/* {"form", "chunk", "remarks", "target", "origin": "memory" | "disk" | "compiler" | "bundle",
 * "cache_problem" (why a new kernel was not kept on disk, or ""), "steps": [{"purpose",
 * "segmented", "variants": [{"name", "notes", "threads", "shared_bytes"}]}]}. Each of "steps" is a
 * stage of the plan, and its variants are alternative kernels. A launch runs one variant of each
 * stage that is segmented, or else of each that is not. A variant's notes say if the next stage is
 * fused into it. On CUDA, a variant also has "registers" and "local_bytes", which counts spills. */
recurc_status recurc_kernel_plan(const recurc_kernel *kernel, recurc_text **json);
/* The index of the variant that a launch on these tensors takes for the plan's first stage. */
recurc_status recurc_kernel_variant(const recurc_kernel *kernel, const recurc_tensor *tensors,
                                    size_t count, size_t *variant);
/* The bytes of device memory that a launch on these tensors needs as its workspace, which must
 * be aligned to 16 bytes. Nothing in it has to last between launches. Part of it may serve only
 * to keep every SM busy. A launch that is given a workspace without that part is slower, and may
 * round one packed sequence differently. */
recurc_status recurc_kernel_workspace(const recurc_kernel *kernel, const recurc_tensor *tensors,
                                      size_t count, size_t *bytes);
/* Runs on tensors like those given to recurc_prepare, with any batch, length and head count,
 * and at least their alignment. A final state may be the same view as its initial state, to update
 * it in place; an output that overlaps anything else is refused.
 * On CUDA, `stream` is a CUstream of the device's primary context, or NULL; the call does not
 * compile, synchronize or allocate device memory, so a graph may capture it. On Vulkan, it is a
 * VkCommandBuffer to record into. With NULL there, and on the CPU, the call returns when done. */
recurc_status recurc_launch(const recurc_kernel *kernel, const recurc_tensor *tensors, size_t count,
                            void *workspace, size_t workspace_bytes, void *stream);

/* Checks names, shapes and strides once, which recurc_launch does every time, so that repeated
 * launches cost the host less. The call stays valid after the kernel is freed, and may be used by
 * many threads at once. */
recurc_status recurc_bind(const recurc_kernel *kernel, const recurc_tensor *tensors, size_t count,
                          recurc_call **call);
void recurc_call_free(recurc_call *call);
size_t recurc_call_workspace(const recurc_call *call);
/* The segments that each sequence is cut into. */
int32_t recurc_call_segments(const recurc_call *call);
/* The f32 elements of the call's *residuals*, which a forward pass may keep to spare its backward
 * pass some work. If both passes' calls have the same count, bind both again with one more tensor:
 * a vector of that length, named RECURC_RESIDUALS and aligned to 16 bytes. The forward pass writes
 * it, and the backward pass of the same inputs and options reads it. Both work without it. */
size_t recurc_call_residuals(const recurc_call *call);
#define RECURC_RESIDUALS "#residuals"
/* recurc_launch, with a new address for each of the bound tensors, in their order. */
recurc_status recurc_call_launch(const recurc_call *call, void *const *data, size_t count,
                                 void *workspace, size_t workspace_bytes, void *stream);

/* Fails if a launch that has finished on any GPU had bad indices, and names their tensor. Each
 * error is reported once. It does not wait for running kernels, so synchronize first to cover
 * those. */
recurc_status recurc_check_errors(void);

/* Compiles down to `level` for the config's target, with no device and no cache. With no tensors,
 * it takes them to be contiguous and aligned, and the config must set every feature size.
 * `plan`, which may be NULL, receives the JSON of recurc_kernel_plan. */
recurc_status recurc_emit(const recurc_spec *spec, const recurc_config *config,
                          const recurc_tensor *tensors, size_t count, recurc_level level,
                          recurc_text **output, recurc_text **plan);

/* Compiles a kernel for each config, as recurc_emit does without tensors, and writes them as one
 * bundle. Loaded as a spec, that serves recurc_prepare with no compiler: the first kernel that
 * suits the device, the options and the tensors is taken. */
recurc_status recurc_bundle(const recurc_spec *spec, const recurc_config *const *configs,
                            size_t count, recurc_text **bundle);

/* ---- The cache ---- */

/* {"directory", "entries": [{"key", "bytes", "spec", "target", "form", "description"}]}. */
recurc_status recurc_cache_list(recurc_text **json);
/* Stores an autotuning result: the config's chunk and segments become the defaults of kernels that
 * are later prepared for a similar shape on this kind of device. Their plans say "tuned": true.
 * Zeros restore the defaults. */
recurc_status recurc_cache_tuning(const recurc_spec *spec, const recurc_config *config,
                                  const recurc_tensor *tensors, size_t count);
/* Empties the cache, in memory and on disk. Prepared kernels go on working. */
recurc_status recurc_cache_clear(void);

/* ---- Devices, for programs that have no CUDA or Vulkan code of their own ---- */

/* {"devices": [{"backend": "cpu" | "cuda" | "vulkan", "index", "name", "target", "processors"}],
 * "notes"}. The CPU comes first. GPUs add "memory_bytes", "shared_bytes" and "software", and Vulkan
 * counts no processors. "notes" is a list that says why a backend or a device is missing. */
recurc_status recurc_devices(recurc_text **json);
recurc_status recurc_allocate(recurc_device device, size_t bytes, void **data);
recurc_status recurc_deallocate(recurc_device device, void *data);
/* Both copies follow earlier launches on the NULL stream, and return when done. */
recurc_status recurc_copy_to_device(recurc_device device, void *to, const void *from, size_t bytes);
recurc_status recurc_copy_to_host(recurc_device device, void *to, const void *from, size_t bytes);
recurc_status recurc_synchronize(recurc_device device);
/* The time of one launch: on a GPU from the median of 15 replays of a graph of 4 launches, and on
 * the CPU the median of up to 15 launches. */
recurc_status recurc_time_launch(const recurc_kernel *kernel, const recurc_tensor *tensors,
                                 size_t count, double *seconds);
/* Bytes read plus bytes written, per second, by a large copy within the device. */
recurc_status recurc_copy_bandwidth(recurc_device device, double *bytes_per_second);

/* ---- An application's own Vulkan device ---- */

/* The instance needs apiVersion 1.3, and the device these features enabled: shaderInt64,
 * storageBuffer16BitAccess, bufferDeviceAddress, vulkanMemoryModel, subgroupSizeControl and
 * computeFullSubgroups. */
typedef struct recurc_vulkan_device {
  size_t struct_size;                   /* sizeof(recurc_vulkan_device) */
  void (*get_instance_proc_addr)(void); /* a PFN_vkGetInstanceProcAddr */
  void *instance, *physical_device, *device;
  /* A compute queue. Command buffers that hold launches must go to this one. recurc also submits to
   * it in every call but recurc_launch with a command buffer, so do not use it during those. */
  void *queue;
  uint32_t queue_family;
  /* Whether cooperativeMatrix is enabled, with shaderFloat16, or with shaderBFloat16Type and
   * shaderBFloat16CooperativeMatrix. */
  int32_t f16_matrices, bf16_matrices;
} recurc_vulkan_device;

recurc_status recurc_vulkan_attach(const recurc_vulkan_device *given, recurc_device *device);
/* Waits for the queue, and destroys all that recurc made on the device. Its kernels then fail. */
recurc_status recurc_vulkan_detach(recurc_device device);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming, performance-enum-size) */

#endif
