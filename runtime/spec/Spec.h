#pragma once

#include "runtime/device/Program.h"

namespace recurc::runtime {

/// One of a bundle's kernels.
struct Precompiled {
  Signature signature;
  CompileOptions options;
  Binary binary;
};

/// What a recurc_spec holds: the source text of a recurrence, or the kernels of a bundle.
struct Spec {
  /// The forward or the backward interface, as the config asks. Throws for IR below the chunk
  /// level, which has none.
  [[nodiscard]] const Interface &interfaceFor(const Config &config) const;

  std::string name, text;
  std::optional<Interface> interface, backwardInterface;
  /// A bundle has these instead of text.
  std::vector<Precompiled> compiled;
};

/// The interface of the backward pass. Its inputs are the forward inputs and the gradients of the
/// outputs, and its outputs are the gradients of the inputs.
Interface withGradients(const Interface &forward);

} // namespace recurc::runtime
