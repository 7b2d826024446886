// How to launch compiled code.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace recurc {

/// The size that counts sequences: B, or one less than the length of `cu_seqlens`. A tensor with
/// B and without T, such as a state, has one entry for each sequence.
inline constexpr const char *kSequenceCount = "#sequences";

/// The batch of a tensor with T: the count of sequences, or 1 when they are packed.
inline constexpr const char *kRowCount = "#rows";
/// With a divisor, the count of spans of that many tokens. Each sequence has at least one. When
/// they are packed, sequence s has those from s + ⌊its start / divisor⌋, and some may be empty.
inline constexpr const char *kSpanCount = "#spans";

/// Where time is split, each segment counts as a sequence. These are then the count of whole
/// sequences, and of the segments of each.
inline constexpr const char *kWholeCount = "#wholes", *kSegmentCount = "#segments";
/// The segments of a sequence are equal multiples of this many tokens, until its tokens run out.
inline constexpr int kSegmentAlignment = 64;

/// As an argument, which slab of tokens a dispatch takes. With a divisor, 1 if there are more
/// tokens than that, and otherwise 0.
inline constexpr const char *kSlab = "#slab";

/// The arguments of a staggered kernel. A task is one slab of one block, and they are numbered slab
/// by slab. Block i of a launch takes task kFirstTask + i.
inline constexpr const char *kFirstTask = "#first task", *kBlocksInSlab = "#blocks",
                            *kSlabCount = "#slabs", *kSaved = "#saved";

/// One kernel parameter. A tensor map takes 128 bytes, and everything else 64 bits.
struct Argument {
  enum class Kind {
    Pointer,   ///< the address of `tensor`
    Stride,    ///< the stride of `tensor` along `axis`, in elements
    Size,      ///< the size named `axis`: B, T, a head count or kSequenceCount
    TensorMap, ///< a TMA descriptor of `tensor`, which reads zeros out of bounds
  };
  Kind kind = Kind::Pointer;
  std::string tensor, axis;
  /// A tensor map's axes, innermost first, and the extent of its box along each.
  std::vector<std::string> mapAxes;
  std::vector<int> box;
  /// A tensor map's swizzle: 32, 64 or 128 bytes.
  int swizzleBytes = 0;

  bool operator==(const Argument &) const = default;
};

/// ceil(size / divisor), with `size` named as in Argument::Kind::Size, or kSpanCount.
struct Count {
  std::string size;
  int64_t divisor = 1;
};

/// A contiguous tensor in the workspace, which holds its data from one step to another.
struct Temporary {
  std::string name;
  int elementBytes = 4;
  std::vector<std::string> axes;
  /// An axis that is a feature has no size's name, and its length as the divisor.
  std::vector<Count> shape;
  int firstStep = 0, lastStep = 0;
};

/// On a GPU, a kernel with a one-dimensional grid. On the CPU, a function
/// `void name(const int64_t *arguments, int64_t block, void *scratch)`, called once for each block.
struct Kernel {
  std::string name;
  std::vector<Argument> arguments;
  /// The number of blocks is `gridMultiplier` times the product of `grid`, over `gridDivisor` and
  /// rounded up. It may be zero.
  std::vector<Count> grid;
  int64_t gridMultiplier = 1, gridDivisor = 1;
  int threads = 1;
  /// Dynamic shared memory; on the CPU, scratch for one thread, aligned to 64 bytes.
  int64_t sharedBytes = 0;
  /// Unless it is zero, the kernel is dispatched in turn for each slab of this many tokens.
  int slabTokens = 0;
  /// Whether each thread adds up its share of the temporaries in one loop.
  bool isTotal = false;
  /// Where its SPIR-V module lies in the code.
  size_t codeStart = 0, codeBytes = 0;
  /// From sm_90, a kernel may start before the one ahead of it has ended. With `waitsAtStart`, only
  /// the launch overlaps. One that lists the tensors that it writes waits at its end instead, and
  /// so runs beside kernels that it does not depend on.
  bool waitsAtStart = false;
  std::vector<std::string> written;
  /// It may start early, and waits for the kernel ahead of it before its first store.
  bool waitsToWrite = false;
  /// Unless it is zero, the kernel is staggered: a block may take its sequence in slabs, each in a
  /// later launch, and keeps this much of kSaved between them.
  int64_t savedBytes = 0;
};

/// One way to take a step.
struct Variant {
  Kernel kernel;
  /// A launch takes the variant with the least `waveCost` times its waves, where a wave is
  /// `blocksPerProcessor` blocks on each multiprocessor, and the last may be a part of one. Ties go
  /// to the first.
  double waveCost = 1;
  int blocksPerProcessor = 1;
  /// Whether it does that step's work too, so that a launch skips it.
  bool takesNextStep = false;
  /// The schedule in words, for `explain`.
  std::vector<std::string> notes;
};

struct Step {
  /// What it computes, for `explain`.
  std::string purpose;
  std::vector<Variant> variants;
};

struct Plan {
  /// Those of every step, and then the index check.
  [[nodiscard]] std::vector<const Variant *> variants() const;
  [[nodiscard]] std::vector<Variant *> variants();

  /// "chunked", "serial" or "streaming".
  std::string form;
  int chunk = 0;
  /// They run in order.
  std::vector<Step> steps;
  /// The steps from this one on take segments. A launch runs either those or the ones before.
  int firstSplitStep = INT32_MAX;
  std::vector<Temporary> temporaries;
  /// On a GPU, a call with integer tensors ends with this step. It writes zeros for the tokens that
  /// no sequence computes. For a bad index, it sets one of kErrorFlags and writes NaN instead.
  /// It has no variant on the CPU, where the runtime does that, nor in a bundle of version 1.
  Step indexCheck;
  /// Why a slower path was taken, each as "file:line:column: text".
  std::vector<std::string> remarks;
};

std::string toJson(const Plan &plan);
/// Throws Error on text that toJson did not write.
Plan planFromJson(const std::string &text);

} // namespace recurc
