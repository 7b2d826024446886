// The launch plan: how the runtime launches compiled code.
//
// A plan is a list of *stages*, which run in order and pass tensors to each other through the
// *workspace*, the device scratch memory that the caller lends. Each stage is one kernel, chosen at
// launch from the stage's *variants*. Batch, length and head count are known only at launch, so the
// plan gives grids and shapes as formulas over named sizes. Names that start with '#' are values
// that the runtime supplies, as opposed to a spec's own sizes and tensors.
//
// The tokens of a sequence are divided in three ways:
//   - A *chunk* is the tokens that one round of tensor-core products takes.
//   - A *segment* is a part of a long sequence that is scanned in parallel with the others.
//   - A *slab* is the part that one launch takes, where a block's scan needs several launches.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace recurc {

/// The size that counts sequences: B, or one less than the length of `cu_seqlens`. A tensor with
/// B and without T, such as a state, has one entry for each sequence.
inline constexpr const char *kSequenceCount = "#sequences";

/// The length of the batch axis of a tensor that has T: the count of sequences, or 1 when they are
/// packed.
inline constexpr const char *kRowCount = "#rows";
/// Only as a Count, whose divisor is a number of tokens n: how many spans of n tokens cover all
/// sequences, where no span crosses from one sequence to the next.
///
/// Unpacked, each sequence has max(⌈T / n⌉, 1) spans. The host cannot read the lengths of packed
/// sequences, so their count is the upper bound ⌈T / n⌉ + sequences. Sequence s then owns the spans
/// from s + ⌊cu_seqlens[s] / n⌋ to where the next sequence's begin, and some may be empty.
inline constexpr const char *kSpanCount = "#spans";

/// The caller's count of whole sequences, and the count of segments in each. In stages that take
/// segments, each segment counts as a sequence: kSequenceCount = kWholeCount · kSegmentCount.
inline constexpr const char *kWholeCount = "#wholes", *kSegmentCount = "#segments";
/// A sequence's segments all have the same length, which is rounded up to a multiple of this many
/// tokens so that no chunk crosses a boundary. The last segments may therefore be short or empty.
inline constexpr int kSegmentAlignment = 64;

/// A step that makes several writes in turn may run as so many *subtokens* for each token. To the
/// kernels and temporaries that have them, T and every entry of `cu_seqlens` are that many times as
/// large, and so is the length of each segment.
inline constexpr int kMostSubtokens = 8;

/// For kernels with Kernel::slabTokens. As an argument, it is the index of the slab that this
/// dispatch takes. As a Count, it is 1 if T exceeds the divisor and otherwise 0, so that the
/// temporary which carries states between slabs takes no memory when there is only one slab.
inline constexpr const char *kSlab = "#slab";

/// The arguments of a staggered kernel; see Kernel::savedBytes. Its grid has kBlocksInSlab blocks,
/// and each is cut into kSlabCount slabs. A *task* is one slab of one block:
///
///     task = slab · kBlocksInSlab + block
///
/// Block i of a launch takes task kFirstTask + i. kSaved points to the part of the workspace that
/// holds each block's states from one slab to the next.
inline constexpr const char *kFirstTask = "#first task", *kBlocksInSlab = "#blocks",
                            *kSlabCount = "#slabs", *kSaved = "#saved";

/// Vulkan has little shared memory, so a kernel's buffers may *overflow* into the workspace; see
/// Kernel::overflowBytes. kSaved then points to this many parts, or to one for each block if there
/// are fewer. Block i takes part i mod kOverflowBlocks, so no more than that run at once. They are
/// several waves of the largest GPU, which keeps the idle time between dispatches small.
inline constexpr int kOverflowBlocks = 1024;

/// The *work list* of packed sequences: their numbers as i32, longest first. Plan::workList writes
/// it. Blocks start in the order of their numbers, so a kernel whose blocks take the sequences in
/// this order does not end on a long one that started late. The pointer may be null, and blocks
/// then take the sequences as they lie.
inline constexpr const char *kWorkList = "#work list";

/// One sequence may be so much longer than the rest that its blocks end long after all others. It
/// then gains from a variant that spreads each head over more SMs, though that does more work. Only
/// the GPU knows the lengths. So both variants are launched, side by side, and the blocks of the
/// list's first sequence each decide whether it *leads*:
///
///     length[0] − ¾ length[kFirstWaiting] > kLeastLead,
///
/// where kFirstWaiting is the place of the first sequence whose blocks cannot start at once. They
/// take it if that equals kTakesLeader, and otherwise end. With kFirstWaiting = 0, they always do.
inline constexpr const char *kFirstWaiting = "#first waiting", *kLeastLead = "#least lead",
                            *kTakesLeader = "#takes leader";

/// A vector of f32 that a caller may add to a forward pass, and then to its backward pass. It holds
/// the *residuals*: the temporaries that both passes need, and that are small enough to keep.
inline constexpr const char *kResiduals = "#residuals";

/// The count of SMs. A kernel with this grid keeps its blocks, which loop over the work items.
inline constexpr const char *kProcessorCount = "#processors";

/// The tokens in a chunk of a map over chunks, which are the rows of one `wgmma`. The scans of a
/// backward pass save a state this often.
inline constexpr int kMapTokens = 64;
/// A block of a map over chunks takes a *strip* of adjacent heads, and sums their gradients of
/// grouped tensors. This is the count of strips. It divides the count of heads, and no strip
/// crosses from one group to the next.
inline constexpr const char *kStripCount = "#strips";
/// Followed by a count of groups G: the partial sums that the heads leave of a tensor with that
/// many groups. It is kStripCount, or zero where that equals G, since the strips' sums are then
/// final.
inline constexpr const char *kPartsPrefix = "#parts of ";

/// The start of the name of a buffer [sequence, head, warp], in which a scan that saves states for
/// a map says whose final state is not finite.
inline constexpr const char *kMarksPrefix = "~marks";
/// The start of the name of a buffer in which each block has memory of its own, for the values that
/// neither its registers nor its shared memory hold. Its threads may pass values through it.
inline constexpr const char *kScratchPrefix = "~scratch";

/// The starts of the names of two buffers in a backward pass that is attempted in f16. The first is
/// [sequence, site, copy, level], and says which magnitudes the attempt has met. The second has a
/// word for each sequence, which is infinite where the attempt has to be repeated in bf16.
inline constexpr const char *kMagnitudesPrefix = "~magnitudes", *kRepeatsPrefix = "~repeats";
inline constexpr size_t kMagnitudesRank = 4;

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

/// A number that is known at launch: ⌈size / divisor⌉, with `size` named as in
/// Argument::Kind::Size. With an empty `size` it is the constant `divisor`. kSpanCount and kSlab
/// have rules of their own.
struct Count {
  std::string size;
  int64_t divisor = 1;
};

/// A tensor in the workspace. It is live from stage `firstStep` to stage `lastStep`,
/// both included.
struct Temporary {
  std::string name;
  int elementBytes = 4;
  std::vector<std::string> axes;
  /// The length of each axis. That of a feature axis is a constant Count.
  std::vector<Count> shape;
  int firstStep = 0, lastStep = 0;
  /// Whether it lies in kResiduals instead, if the call has that tensor.
  bool isResidual = false;
  /// The distance between its rows is rounded up to a multiple of so many elements.
  int rowAlignment = 1;
  /// The subtokens for which its shape is counted. See kMostSubtokens.
  int subtokens = 1;
};

/// On a GPU, a kernel with a one-dimensional grid. On the CPU, a function
/// `void name(const int64_t *arguments, int64_t block, void *scratch)`, called once for each block.
struct Kernel {
  std::string name;
  std::vector<Argument> arguments;
  /// The number of blocks is ⌈gridMultiplier · Π grid / gridDivisor⌉. It may be zero.
  std::vector<Count> grid;
  int64_t gridMultiplier = 1, gridDivisor = 1;
  int threads = 1;
  /// Dynamic shared memory; on the CPU, scratch for one thread, aligned to 64 bytes.
  int64_t sharedBytes = 0;
  /// Vulkan only: the size of a block's buffers that do not fit there. See kOverflowBlocks.
  int64_t overflowBytes = 0;
  /// Vulkan only, where drivers kill long dispatches: the kernel is dispatched once for each slab
  /// of this many tokens, in order. Zero means that one dispatch takes all tokens.
  int slabTokens = 0;
  /// Whether this is a reduction, in which each thread sums all the partial results for its outputs
  /// in one loop. Software Vulkan devices limit a loop's iterations, so the runtime checks its
  /// length.
  bool isTotal = false;
  /// Vulkan only: the byte range of this kernel's SPIR-V module within the plan's code.
  size_t codeStart = 0, codeBytes = 0;
  /// From sm_90, programmatic dependent launch lets a kernel start before the previous one in the
  /// stream has ended. The kernel must then wait for that one itself, by `griddepcontrol.wait`.
  /// This field and the next two say where it does.
  ///
  /// This one says that it waits before its first memory access, which hides only launch latency.
  bool waitsAtStart = false;
  /// If not empty, these are all the tensors that the kernel writes, and it waits only at its end.
  /// The runtime starts it early if it has no data dependence on the kernels that may still run.
  std::vector<std::string> written;
  /// Whether it reads at once, and waits before its first store. The index check does.
  bool waitsToWrite = false;
  /// If not zero, the runtime may *stagger* the kernel: cut each block's sequence into slabs, and
  /// launch one full wave of slabs at a time, so that no SM idles in a partial last wave. This is
  /// the size of the states that one block keeps in kSaved between its slabs.
  int64_t savedBytes = 0;
  /// A block takes `sharingHeads` adjacent heads, which share one copy of the grouped tensors whose
  /// counts of groups are named here. The kernel can run only where that divides each group's size.
  int sharingHeads = 1;
  std::vector<std::string> sharedGroups;
  /// How many of its tokens stand for each of the caller's. See kMostSubtokens.
  int subtokens = 1;
};

/// One of the alternative kernels of a stage, such as for blocks of 64 rows or of 128.
struct Variant {
  Kernel kernel;
  /// The relative time of one wave, which is `blocksPerProcessor` resident blocks on every SM. A
  /// launch takes the variant with the least waveCost · waves, where waves may be fractional. Ties
  /// go to the first variant.
  double waveCost = 1;
  int blocksPerProcessor = 1;
  /// Whether the next stage is fused into this kernel as an epilogue, so that a launch skips it.
  bool takesNextStep = false;
  /// The schedule in words, for `explain`.
  std::vector<std::string> notes;
};

/// One stage of a plan. Bundles and the JSON of recurc_kernel_plan call it a step.
struct Step {
  /// What it computes, for `explain`.
  std::string purpose;
  std::vector<Variant> variants;
  /// Whether it only finds residuals again, so that a backward pass that is given them skips it.
  bool recomputes = false;
};

struct Plan {
  /// The variants of every stage, and then those of the work list and the index check.
  [[nodiscard]] std::vector<const Variant *> variants() const;
  [[nodiscard]] std::vector<Variant *> variants();

  /// "chunked", "serial" or "streaming".
  std::string form;
  /// The tokens in a chunk, or 0 if the form is not chunked.
  int chunk = 0;
  /// The stages, in the order in which they run.
  std::vector<Step> steps;
  /// A plan may hold two alternative pipelines. The stages before this index take whole sequences,
  /// and those from it on take segments. A launch runs one pipeline or the other.
  int firstSplitStep = INT32_MAX;
  /// By default, a launch cuts sequences into segments only if it can use at least this many. With
  /// fewer, whole sequences are faster.
  int leastSegments = 1;
  /// Unless it is zero, whole sequences take this many blocks for each head, and no strips. The GPU
  /// then needs fewer heads to be full.
  int blocksForHead = 0;
  std::vector<Temporary> temporaries;
  /// The stage that writes kWorkList. A launch may run it first, or leave it out. It has no variant
  /// unless some kernel takes that list.
  Step workList;
  /// The stage that ends every GPU call with index tensors. It writes zeros to the outputs of
  /// padding and of tokens outside every sequence. For a bad index, it sets one of kErrorFlags and
  /// writes NaN instead. It has no variant on the CPU, where the runtime checks the indices itself,
  /// nor in a bundle of version 1.
  Step indexCheck;
  /// Why a slower path was taken, each as "file:line:column: text".
  std::vector<std::string> remarks;
};

std::string toJson(const Plan &plan);
/// Throws Error on text that toJson did not write.
Plan planFromJson(const std::string &text);

} // namespace recurc
