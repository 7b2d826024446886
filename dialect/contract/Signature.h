// Everything that a kernel is specialized on. Batch, length and head count are not part of it.
#pragma once

#include "dialect/contract/Interface.h"

#include <map>

namespace recurc {

/// What the compiler may assume about one tensor.
struct TensorBinding {
  DType dtype = DType::F32;
  /// The optional axes (`K?`) that this tensor is broadcast along: it lacks them, or they have
  /// length 1.
  std::vector<std::string> droppedAxes;
  /// The axis whose stride is one element, or empty.
  std::string unitAxis;
  /// The largest power of two, up to 16, that divides the address and the other strides in bytes.
  int alignment = 1;
  /// Whether TMA may load it. A tensor map needs every stride to be positive and below 2^40 bytes.
  bool mappable = false;
  /// Whether the spec lets heads share its entries (`H/G`), but the caller gives one for each head,
  /// so that G = H.
  bool isUngrouped = false;

  bool operator==(const TensorBinding &) const = default;
};

/// The most heads in a strip, which is one for each lane of a warp. See Interface::takesStrips.
inline constexpr int kWidestStrip = 32;

struct Signature {
  std::map<std::string, int64_t> features;
  /// Options that are not listed take their defaults.
  std::map<std::string, OptionValue> options;
  /// The inputs that are given and the outputs that are wanted.
  std::map<std::string, TensorBinding> tensors;
  /// The types of the integer tensors of Indices.h that are given.
  std::map<std::string, DType> indices;
  /// The most heads that a strip may have: a power of two, up to kWidestStrip. For every grouped
  /// tensor it divides H / G, so that all heads of a strip share one entry of that tensor.
  int strip = 1;

  bool operator==(const Signature &) const = default;
};

/// `Serial` takes one token at a time, and `Chunked` a chunk at a time on tensor cores. `Decode` is
/// the serial form, laid out for calls with only a few tokens in each sequence.
enum class Form { Auto, Serial, Chunked, Decode };

/// Whether a plan cuts sequences into segments. With `Optional`, it holds stages for whole
/// sequences as well, and each launch chooses. Segments need a recurrence that is affine in its
/// state. For any other, `Optional` gives only the stages for whole sequences, and `Always` is an
/// error.
enum class Split { Never, Optional, Always };

struct CompileOptions {
  /// "cpu", or a chip such as "sm_90a".
  std::string target = "cpu";
  Form form = Form::Auto;
  /// Tokens in a chunk: 16, 32 or 64, or 0 to let the compiler choose.
  int chunk = 0;
  /// Computes the gradients that the signature lists, instead of the outputs.
  bool backward = false;
  /// Lets f32 matrix products round their operands to tf32.
  bool allowTf32 = false;
  /// Matrix products take bf16 or f16 operands only if the outputs along T have 16 bits, since the
  /// caller then expects no more accuracy. This also allows them in a call with no output along T.
  bool allowNarrow = false;
  Split split = Split::Never;
  /// Compiles CPU code for any x86-64-v3 processor, instead of this one.
  bool isPortable = false;
  /// Computes in f64. CPU only.
  bool doublePrecision = false;
  /// Set if the runtime will load the code, rather than write it out for a user. Each SPIR-V kernel
  /// then gets a module of its own, because Vulkan's limit on shared memory applies to all the
  /// kernels of a module together.
  bool isForLoading = false;
  /// A cap on a block's shared memory in bytes, or 0 for all that the target has.
  int64_t sharedMemoryLimit = 0;

  bool operator==(const CompileOptions &) const = default;
};

} // namespace recurc
