// Takes the place of runtime/jit in the library that only runs bundles.
#include "runtime/jit/Cache.h"
#include "runtime/jit/DiskCache.h"
#include "runtime/jit/Tuning.h"
#include "runtime/spec/Embedded.h"

#include <nlohmann/json.hpp>

namespace recurc::runtime {
namespace {

Error needsCompiler(const std::string &what) {
  return {Error::Kind::Unsupported,
          what + " needs the compiler, and this library only runs bundles; make one with "
                 "`recurc compile --emit bundle`, or link librecurc"};
}

} // namespace

const bool kHasCompiler = false;
const char *const kVersion = RECURC_VERSION;
const std::span<const Builtin> kBuiltins;

std::optional<Interface> describeSource(const std::string &name, const std::string &) {
  throw needsCompiler("'" + name + "'");
}
nlohmann::json summarizeSpec(const Spec &) { throw needsCompiler("a summary"); }
Binary compileSpec(const Spec &, const Signature &, const CompileOptions &, recurc_level) {
  throw needsCompiler("a new kernel");
}
Obtained obtain(const Spec &, const Signature &, const CompileOptions &, Device &) {
  throw needsCompiler("a new kernel");
}
Binary compileProbe(const std::string &) { throw needsCompiler("a probe"); }
int64_t leastSharedBytesOfLaterChips(const std::string &) { throw needsCompiler("a new kernel"); }
Tuning findTuning(const Spec &, const Call &, const Device &) { return {}; }
void storeTuning(const Spec &, const Call &, const Device &, Tuning) {
  throw needsCompiler("the cache");
}
void clearCaches() { throw needsCompiler("the cache"); }
nlohmann::json disk::list() { throw needsCompiler("the cache"); }

/// Compute capability 8.0 is the oldest that recurc supports. Only Hopper has kernels of its own.
std::string targetOfChip(int major, int minor) {
  int capability = major * 10 + minor;
  if (capability < 80)
    return "";
  return capability == 90 ? "sm_90a" : "sm_" + std::to_string(capability);
}

} // namespace recurc::runtime
