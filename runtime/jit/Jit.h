// The one place where the runtime meets the compiler.
#pragma once

#include "runtime/Program.h"

#include <functional>

namespace recurc::runtime {

struct Spec {
  /// The built-in of this name, or else the file at this path.
  static std::shared_ptr<const Spec> load(const std::string &nameOrPath);
  static std::shared_ptr<const Spec> parse(const std::string &name, const std::string &text);

  /// That of the backward pass, if the config asks for it. Throws for IR that is already
  /// specialized.
  [[nodiscard]] const Interface &interfaceFor(const Config &config) const;

  std::string name, text;
  std::optional<Interface> interface, backwardInterface;
};

Binary compileSpec(const Spec &spec, const Signature &signature, const CompileOptions &options,
                   recurc_level level);

/// See compileMatrixProbe.
Binary compileProbe(const std::string &target);

/// Empty for a chip that is too old.
std::string targetOfChip(int major, int minor);
/// What CPU code depends on, beside its target's name.
std::string hostFeatures();

using HostFunction = std::function<void(const int64_t *arguments, int64_t block, void *scratch)>;
/// The code stays in memory while any of its functions exists.
std::map<std::string, HostFunction> linkHostCode(const Binary &binary);

} // namespace recurc::runtime
