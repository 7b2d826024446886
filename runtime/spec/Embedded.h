// What the build puts into the library.
#pragma once

#include <span>
#include <string_view>

namespace recurc::runtime {

struct Builtin {
  std::string_view name, source, cases;
};

extern const std::span<const Builtin> kBuiltins;
extern const char *const kVersion;
/// Changes whenever the compiler's source or its LLVM does.
extern const char *const kCompilerDigest;

} // namespace recurc::runtime
