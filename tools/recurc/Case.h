// A spec with sizes, types and options, from a case file or the command line.
#pragma once

#include "recurc/recurc.hpp"

#include <array>
#include <map>
#include <optional>

namespace recurc::cli {

/// In the order of recurc_form.
inline constexpr std::array<std::string_view, 4> kForms{"auto", "serial", "chunked", "decode"};

struct Case {
  std::string name, spec;
  /// Sizes and options, as text.
  std::map<std::string, std::string> values;
  /// By tensor. The empty name sets the dtype of every tensor for which the spec names none.
  std::map<std::string, std::string> dtypes;
  /// The optional inputs and the outputs to leave out.
  std::vector<std::string> without;
  /// The index tensors to add, such as state_slots. Only `compile` and `explain` take these.
  std::vector<std::string> with;
  /// By tensor: the optional axis that it lacks.
  std::map<std::string, std::string> dropped;
  /// The lengths of packed sequences.
  std::vector<int64_t> lengths;
  std::string form, target;
  int chunk = 0, segments = 0;
  int64_t sharedMemory = 0, padSlot = -1, checkpointEvery = 0;
  bool tf32 = false, f64 = false, backward = false;

  /// Overrides this case with whatever `other` sets, as flags override a case file.
  void overlay(const Case &other);
  [[nodiscard]] Config config() const;
  /// The forward or the backward half of a case that has both. Settings for tensors that this half
  /// lacks are dropped, or passed on to their gradients. A case without `backward` is returned as
  /// it is.
  [[nodiscard]] Case pass(const Spec &spec, bool isBackward) const;
  /// The forward pass, and then the backward one if the case has it.
  [[nodiscard]] std::vector<Case> passes(const Spec &spec) const {
    return backward ? std::vector{pass(spec, false), pass(spec, true)} : std::vector{*this};
  }
};

bool isCaseFile(const std::string &source);
/// The cases of a `.json` file or a built-in, or nothing for any other spec.
std::vector<Case> casesOf(const std::string &source);

} // namespace recurc::cli
