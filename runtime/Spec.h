#pragma once

#include "runtime/Program.h"

namespace recurc::runtime {

/// One of a bundle's kernels.
struct Precompiled {
  Signature signature;
  CompileOptions options;
  Binary binary;
};

struct Spec {
  /// The built-in of this name, or else the file at this path.
  static std::shared_ptr<const Spec> load(const std::string &nameOrPath);
  static std::shared_ptr<const Spec> parse(const std::string &name, const std::string &text);

  /// That of the backward pass, if the config asks for it. Throws for IR that is already
  /// specialized.
  [[nodiscard]] const Interface &interfaceFor(const Config &config) const;

  std::string name, text;
  std::optional<Interface> interface, backwardInterface;
  /// A bundle has these instead of text.
  std::vector<Precompiled> compiled;
};

} // namespace recurc::runtime
