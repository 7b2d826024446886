// Data that the build embeds in the library. tools/cmake/Embed.cmake generates the definitions.
#pragma once

#include <span>
#include <string_view>

namespace recurc::runtime {

struct Builtin {
  std::string_view name, source, cases;
};

extern const std::span<const Builtin> kBuiltins;
extern const char *const kVersion;
/// A hash of the compiler's sources and its LLVM version. It is part of every cache key, so that no
/// build loads another's kernels.
extern const char *const kCompilerDigest;

} // namespace recurc::runtime
