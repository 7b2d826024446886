// Everything that a kernel is specialized on. Batch, length and head count are not part of it.
#pragma once

#include "dialect/contract/Interface.h"

#include <map>

namespace recurc {

/// What the compiler may assume about one tensor.
struct TensorBinding {
  DType dtype = DType::F32;
  /// Optional axes (`K?`) that this tensor lacks or holds once.
  std::vector<std::string> droppedAxes;
  /// The axis whose stride is one element, or empty.
  std::string unitAxis;
  /// The largest power of two, up to 16, that divides the address and the other strides in bytes.
  int alignment = 1;
  /// Every stride is positive and below 2^40 bytes, as a tensor map requires.
  bool mappable = false;
  /// Its heads may be grouped, but there is one entry for each.
  bool isUngrouped = false;

  bool operator==(const TensorBinding &) const = default;
};

inline constexpr int kWidestStrip = 32;

struct Signature {
  std::map<std::string, int64_t> features;
  /// Options that are not listed take their defaults.
  std::map<std::string, OptionValue> options;
  /// The inputs that are given and the outputs that are wanted.
  std::map<std::string, TensorBinding> tensors;
  /// The types of the integer tensors of Indices.h that are given.
  std::map<std::string, DType> indices;
  /// A power of two, up to kWidestStrip, that divides the size of every group of heads.
  int strip = 1;

  bool operator==(const Signature &) const = default;
};

/// `Decode` is the serial form, laid out for a few tokens.
enum class Form { Auto, Serial, Chunked, Decode };

/// Whether a plan cuts sequences into segments. With `Optional`, it also holds the steps for whole
/// sequences, and only those if the step is not affine.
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
  /// Lets matrix products take 16-bit inputs as they are, even with no 16-bit output of tokens.
  bool allowNarrow = false;
  Split split = Split::Never;
  /// Compiles CPU code for any x86-64-v3 processor, instead of this one.
  bool isPortable = false;
  /// Computes in f64. CPU only.
  bool doublePrecision = false;
  /// Gives each SPIR-V kernel a module of its own, since Vulkan limits a module's shared memory.
  bool isForLoading = false;
  /// A cap on a block's shared memory in bytes, or 0 for all that the target has.
  int64_t sharedMemoryLimit = 0;

  bool operator==(const CompileOptions &) const = default;
};

} // namespace recurc
