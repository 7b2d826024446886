#pragma once

#include "runtime/device/Program.h"

namespace recurc::runtime {

/// One of a bundle's kernels.
struct Precompiled {
  Signature signature;
  CompileOptions options;
  Binary binary;
};

struct Spec {
  /// That of the backward pass, if the config asks for it. Throws for IR that is already
  /// specialized.
  [[nodiscard]] const Interface &interfaceFor(const Config &config) const;

  std::string name, text;
  std::optional<Interface> interface, backwardInterface;
  /// A bundle has these instead of text.
  std::vector<Precompiled> compiled;
};

/// The interface of the backward pass.
Interface withGradients(const Interface &forward);

} // namespace recurc::runtime
