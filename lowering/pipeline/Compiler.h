// The compiler as the runtime's JIT sees it. Every function may be called from any thread, and
// throws Error on failure, with diagnostics as "file:line:column: error: text".
#pragma once

#include "dialect/contract/Plan.h"
#include "dialect/contract/Signature.h"

namespace recurc {

struct Source {
  /// What diagnostics call the text: a path, or the name of a built-in.
  std::string name;
  std::string text;
};

/// The levels of the compiler, in order. `Code` is PTX, SPIR-V, or an object file for the CPU.
enum class Level { Rec, Chunk, Plan, Tile, Gpu, Code };

struct Compiled {
  /// Holds only the form and the remarks before the `Tile` level.
  Plan plan;
  /// The printed IR, or the code.
  std::string output;
};

/// Parses and verifies a spec. Empty for a printed plan of any level, which is already specialized.
std::optional<Interface> describe(const Source &source);

/// How a stretch of tokens changes one of a spec's states: s ↦ M s + N, once the parts before it
/// are known. N is the final state from a zero one.
struct PartSummary {
  /// The names of the state's tensors. Either may be empty.
  std::string input, output;
  /// The axis along which M mixes entries, or empty if M multiplies each by a number.
  std::string mixed;
  /// The state is wrapped by this, unless it is zero.
  double period = 0;
  /// A spec with the same inputs and options, whose one output "transition" is M. If it mixes, its
  /// last axis is the old state's, and the one before it the new state's.
  std::string transition;
};

/// Throws Error unless the spec's step is affine in each state.
std::vector<PartSummary> summarize(const Source &source);

/// Lowers IR of any level down to `level`. A printed plan ignores `signature`, and all of `options`
/// that it has recorded itself.
Compiled compile(const Source &source, const Signature &signature, const CompileOptions &options,
                 Level level = Level::Code);

/// A Vulkan kernel of 32 threads that shows how cooperative matrices lie in registers. It makes
/// each from a fragment whose element (i, j) is 16 i + j, and writes f32 [3 uses][32 lanes][8
/// elements] to the tensor "probe". The uses are left, right and result.
Compiled compileMatrixProbe(const std::string &target);

/// The best target for a device of this compute capability, such as "sm_90a" for 9.0, or
/// empty for one that is too old.
std::string cudaTargetFor(int major, int minor);

/// The least shared memory that a block may have on any NVIDIA chip that runs this target's code.
/// It is 0 for the CPU and Vulkan.
int64_t leastSharedBytesOfLaterChips(const std::string &target);

/// Names the processor and features that CPU code is compiled for. It belongs in a cache key.
std::string hostDescription();

} // namespace recurc
