// What a caller has asked for, and what that means for one spec.
#pragma once

#include "dialect/contract/Error.h"
#include "dialect/contract/Signature.h"

#include <set>

namespace recurc::runtime {

/// What the recurc_config_* functions set. Its names are checked only when it meets a spec.
struct Config {
  /// Sizes and options, by name.
  std::map<std::string, OptionValue> values;
  /// An empty target leaves the choice to the device.
  CompileOptions compile{.target = ""};
  /// How many segments to cut each sequence into, or 0 to let the runtime choose.
  int segments = 0;
  int64_t padSlot = -1, checkpointTokens = 0;
  /// The rest describes tensors that the caller has not given, for Shapes.h. `dtype` applies to all
  /// that neither the spec nor `dtypes` gives a type.
  std::optional<DType> dtype;
  std::map<std::string, DType> dtypes;
  std::map<std::string, bool> present;
  std::map<std::string, std::set<std::string>> droppedAxes;
};

/// A config's values, checked against an interface.
struct Settings {
  Settings(const Interface &interface, const Config &config);

  /// The value of a boolean option.
  [[nodiscard]] bool flag(const std::string &name) const;
  [[nodiscard]] const std::vector<Dim> &dimsOf(const TensorDecl &tensor) const;
  [[nodiscard]] bool isEnabled(const TensorDecl &tensor) const;
  /// Throws for a name that is neither an input nor an output.
  [[nodiscard]] const TensorDecl &tensor(const std::string &name) const;
  [[nodiscard]] bool isOutput(const TensorDecl &tensor) const;
  /// Whether the name is one of kIndexTensors, and not of a tensor that the spec declares.
  [[nodiscard]] bool isIndex(const std::string &name) const;

  const Interface &interface;
  bool isBackward;
  int segments;
  int64_t padSlot, checkpointTokens;
  std::map<std::string, int64_t> sizes;
  /// Only the options that differ from their defaults, so that equal settings share one kernel.
  std::map<std::string, OptionValue> options;
};

/// Kernels count tokens, heads and sequences in 32 bits, with room to round them up.
inline constexpr int64_t kLargestSize = (int64_t{1} << 31) - (1 << 20);

inline constexpr int kMostSegments = 1024;
/// The chunk sizes that a config may ask for, in tokens. Zero lets the compiler choose.
inline constexpr std::array kChunkChoices{0, 16, 32, 64};

inline Error invalid(const std::string &message) { return {Error::Kind::InvalidArgument, message}; }
/// "unknown tensor 'x' (did you mean 'y'?); expected one of: ..."
Error unknownName(const std::string &kind, const std::string &name,
                  const std::vector<std::string> &known);
bool hasAxis(const std::vector<Dim> &dims, const std::string &axis);
/// "[B, T, H/G, K?]"
std::string describe(const std::vector<Dim> &dims);

} // namespace recurc::runtime
