// What a spec asks of its caller: sizes, options and tensors.
#pragma once

#include "dialect/contract/DType.h"

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

namespace recurc {

inline constexpr const char *kBatchAxis = "B";
inline constexpr const char *kTimeAxis = "T";
/// [B + 1]: the token offsets of sequences that are packed end to end along T. Every spec accepts
/// this tensor without declaring it.
inline constexpr const char *kSequenceOffsets = "cu_seqlens";

/// What the name of a tensor's gradient starts with.
inline constexpr std::string_view kGradientPrefix = "grad_";

/// One axis of a tensor.
struct Dim {
  std::string axis;
  /// For `H/G`, as in grouped-query attention: the name G of this tensor's own head count, which
  /// divides H. Each of its entries is shared by H / G heads.
  std::string group;
  /// For `K?`: the axis may have length 1, or be left out when it is the last.
  bool optional = false;
  /// For `B...`: any number of leading axes, which act as one batch axis.
  bool variadic = false;
};

/// How `check` and `bench` draw a random input.
enum class Distribution {
  Normal,
  Unit,     ///< normal, then scaled to unit length along the last axis
  Gate,     ///< uniform in [0, 1]
  LogDecay, ///< logsigmoid(normal) / 16
  Negative, ///< uniform in [-2, -0.01]
  Small,    ///< uniform in [0.001, 0.1]
};

struct TensorDecl {
  std::string name;
  std::vector<Dim> dims;
  /// When this boolean option is true, the tensor's shape follows `alternateDims` instead.
  std::string alternateOption;
  std::vector<Dim> alternateDims;
  /// Whether this is an input with a default, which the caller may leave out. Outputs may always be
  /// left out.
  bool optional = false;
  /// The storage type to use where the caller names none, whatever `--dtype` says.
  std::optional<DType> dtype;
  /// For an output: the input whose storage type it takes, unless the caller names a type.
  std::string like;
  /// For an output: the boolean option without which it does not exist.
  std::string enabledBy;
  Distribution distribution = Distribution::Normal;
};

struct SizeDecl {
  std::string name;
  /// The size that `check`, `bench` and `explain` use unless told otherwise.
  int64_t example = 0;
  /// Set if this axis counts the past tokens that a convolution keeps as its state. It names the
  /// axis of the filter's taps, W. This size is then W − 1 (the default) or W.
  std::string historyOf;
};

using OptionValue = std::variant<bool, double>;

struct OptionDecl {
  std::string name;
  bool isBoolean = false;
  /// Empty when the spec computes the default.
  std::optional<OptionValue> defaultValue;
};

struct Interface {
  std::string name;
  /// The axis of independent heads or channels. Kernels take its size at launch.
  SizeDecl heads;
  /// The feature axes, such as K and V. Their sizes are compile-time constants of a kernel.
  std::vector<SizeDecl> features;
  /// The spec was printed after specialization: its features must have their example sizes.
  bool fixedFeatures = false;
  /// Whether this is a scan whose states have at most one feature axis. One head is then too little
  /// work for a block, so a block takes a *strip*: several adjacent heads or channels.
  bool takesStrips = false;
  /// The axis of the angles by which the step turns its vectors, if those depend on a state. Else
  /// it is empty. Such angles may be a call's residuals.
  std::string phaseAxis;
  std::vector<OptionDecl> options;
  std::vector<TensorDecl> inputs, outputs;
};

} // namespace recurc
