// The one place where the runtime meets the compiler.
#pragma once

#include "runtime/spec/Spec.h"

namespace recurc::runtime {

/// False in the small library, where what needs the compiler throws.
extern const bool kHasCompiler;

/// Parses and verifies a spec. Empty for IR below the chunk level.
std::optional<Interface> describeSource(const std::string &name, const std::string &text);
/// The JSON of recurc_spec_summary.
nlohmann::json summarizeSpec(const Spec &spec);

Binary compileSpec(const Spec &spec, const Signature &signature, const CompileOptions &options,
                   recurc_level level);

/// See compileMatrixProbe.
Binary compileProbe(const std::string &target);

/// Empty for a chip that is too old.
std::string targetOfChip(int major, int minor);
/// See the compiler's function of this name.
int64_t leastSharedBytesOfLaterChips(const std::string &target);
/// What CPU code depends on, beside its target's name.
std::string hostFeatures();

} // namespace recurc::runtime
