// How to launch compiled code.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace recurc {

/// The size that counts sequences: B, or one less than the length of `cu_seqlens`. A tensor with
/// B and without T, such as a state, has one entry for each sequence.
inline constexpr const char *kSequenceCount = "#sequences";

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

/// ceil(size / divisor) + plus, with sizes named as in Argument::Kind::Size. T counts as at least
/// one token, since an empty sequence still has a final state.
struct GridFactor {
  std::string size;
  int64_t divisor = 1;
  std::string plus;
};

/// On a GPU, a kernel with a one-dimensional grid. On the CPU, a function
/// `void name(const int64_t *arguments, int64_t block, void *scratch)`, called once for each block.
struct Kernel {
  std::string name;
  std::vector<Argument> arguments;
  /// The number of blocks is `gridMultiplier` times the product of `grid`. It may be zero.
  std::vector<GridFactor> grid;
  int64_t gridMultiplier = 1;
  int threads = 1;
  /// Dynamic shared memory; on the CPU, scratch for one thread, aligned to 64 bytes.
  int64_t sharedBytes = 0;
};

/// Kernels that run in order and together compute the operator.
struct Variant {
  std::vector<Kernel> kernels;
  /// A launch takes the variant with the least `waveCost` times the waves of its first kernel,
  /// where a wave is `blocksPerProcessor` blocks on each multiprocessor. Ties go to the first.
  double waveCost = 1;
  int blocksPerProcessor = 1;
  /// The schedule in words, for `explain`.
  std::vector<std::string> notes;
};

struct Plan {
  /// "chunked", "serial" or "streaming".
  std::string form;
  int chunk = 0;
  std::vector<Variant> variants;
  /// Why a slower path was taken, each as "file:line:column: text".
  std::vector<std::string> remarks;
};

std::string toJson(const Plan &plan);
/// Throws Error on text that toJson did not write.
Plan planFromJson(const std::string &text);

} // namespace recurc
