// The one place where the runtime meets the compiler.
#pragma once

#include "runtime/spec/Spec.h"

namespace recurc::runtime {

/// False in librecurc-runtime, which only runs bundles. There, runtime/aot defines these functions,
/// and those that need the compiler throw.
extern const bool kHasCompiler;

/// Parses and verifies a spec. Empty for IR below the chunk level.
std::optional<Interface> describeSource(const std::string &name, const std::string &text);
/// The JSON of recurc_spec_summary.
nlohmann::json summarizeSpec(const Spec &spec);

Binary compileSpec(const Spec &spec, const Signature &signature, const CompileOptions &options,
                   recurc_level level);

/// A Vulkan kernel that reveals which lane and register hold each element of a cooperative matrix.
Binary compileProbe(const std::string &target);

/// The best target for this compute capability, such as "sm_90a". Empty for a chip that is too old.
std::string targetOfChip(int major, int minor);
/// The least shared memory that a block may have on any NVIDIA chip that runs this target's PTX. It
/// is 0 for the CPU and Vulkan.
int64_t leastSharedBytesOfLaterChips(const std::string &target);
/// This processor's model and instruction sets, which CPU code is compiled for. They belong in its
/// cache key.
std::string hostFeatures();

} // namespace recurc::runtime
