// What a Vulkan device offers to a kernel. It is written as the name of a target.
#pragma once

#include <optional>
#include <string>

namespace recurc {

/// The defaults are the target "vulkan", which runs on every device that recurc supports.
struct VulkanTraits {
  /// Empty for a name that is not a Vulkan target. Throws Error on one that is misspelled.
  static std::optional<VulkanTraits> parse(const std::string &target);
  /// As in "vulkan:lanes=32,threads=1024,shared=49152,slab=4096,f16=1".
  [[nodiscard]] std::string name() const;
  /// Whether code for these traits runs on a device that has `other`.
  [[nodiscard]] bool runsOn(const VulkanTraits &other) const;

  /// The least number of lanes in a subgroup, which is Vulkan's warp.
  int lanes = 8;
  /// The most threads in a workgroup.
  int threads = 128;
  /// The most bytes of shared memory in a workgroup.
  int shared = 32768;
  /// The most tokens of a sequence that one dispatch takes.
  int slab = 1024;
  /// Whether there are 16 by 16 cooperative matrices of that type, on subgroups of exactly 32.
  int f16 = 0, bf16 = 0;
  /// The register layouts of a cooperative matrix as the left operand, the right operand and the
  /// accumulator. Vulkan hides them, so the runtime measures them. A lane holds eight elements of a
  /// matrix, and bits 3e to 3e + 2 say which of the eight values of an `mma.sync` fragment its
  /// element e is. Zero means unknown, and kernels then convert matrices through shared memory.
  int left = 0, right = 0, result = 0;
};

} // namespace recurc
