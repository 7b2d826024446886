#include "dialect/contract/VulkanTraits.h"

#include "dialect/contract/Error.h"

#include "llvm/ADT/StringExtras.h"

#include <array>
#include <bit>

namespace recurc {
namespace {

struct Field {
  llvm::StringRef name;
  int VulkanTraits::*member;
  int least, most;
  bool isPowerOfTwo = false;
};

/// A register layout is eight fields of three bits.
constexpr int kLargestOrder = (1 << 24) - 1;
constexpr std::array<Field, 9> kFields{{{"lanes", &VulkanTraits::lanes, 8, 64, true},
                                        {"threads", &VulkanTraits::threads, 128, 1024, true},
                                        {"shared", &VulkanTraits::shared, 32768, 1 << 20},
                                        {"slab", &VulkanTraits::slab, 64, 1 << 20, true},
                                        {"f16", &VulkanTraits::f16, 0, 1},
                                        {"bf16", &VulkanTraits::bf16, 0, 1},
                                        {"left", &VulkanTraits::left, 0, kLargestOrder},
                                        {"right", &VulkanTraits::right, 0, kLargestOrder},
                                        {"result", &VulkanTraits::result, 0, kLargestOrder}}};

} // namespace

std::optional<VulkanTraits> VulkanTraits::parse(const std::string &target) {
  auto [family, settings] = llvm::StringRef(target).split(':');
  if (family != "vulkan")
    return std::nullopt;
  VulkanTraits traits;
  llvm::SmallVector<llvm::StringRef> entries;
  settings.split(entries, ',', -1, /*KeepEmpty=*/false);
  for (llvm::StringRef entry : entries) {
    auto [key, text] = entry.split('=');
    const auto *field = std::ranges::find(kFields, key, &Field::name);
    int value = 0;
    if (field == kFields.end() || text.getAsInteger(10, value) || value < field->least ||
        value > field->most || (field->isPowerOfTwo && !std::has_single_bit<unsigned>(value)))
      throw Error(Error::Kind::InvalidArgument,
                  "'" + entry.str() +
                      "' is no setting of a Vulkan target; use \"vulkan\", or a "
                      "target that `recurc devices` prints");
    traits.*field->member = value;
  }
  if (traits.f16 + traits.bf16 > 0 && traits.lanes != 32)
    throw Error(Error::Kind::InvalidArgument, "cooperative matrices need lanes=32 in the target");
  // Either all three layouts are unknown, or each is a permutation of 0 to 7.
  for (int order : {traits.left, traits.right, traits.result}) {
    int seen = 0;
    for (int element = 0; element < 8; ++element)
      seen |= 1 << (order >> (3 * element) & 7);
    if (seen != 0xff && (traits.left | traits.right | traits.result) != 0)
      throw Error(
          Error::Kind::InvalidArgument,
          "a target's left, right and result must each order eight registers; leave them out");
  }
  return traits;
}

std::string VulkanTraits::name() const {
  llvm::SmallVector<std::string> entries;
  for (const Field &field : kFields)
    if (this->*field.member != VulkanTraits().*field.member)
      entries.push_back(field.name.str() + "=" + std::to_string(this->*field.member));
  return entries.empty() ? "vulkan" : "vulkan:" + llvm::join(entries, ",");
}

bool VulkanTraits::runsOn(const VulkanTraits &other) const {
  return lanes <= other.lanes && threads <= other.threads && shared <= other.shared &&
         slab <= other.slab && f16 <= other.f16 && bf16 <= other.bf16 &&
         ((left | right | result) == 0 ||
          std::tie(left, right, result) == std::tie(other.left, other.right, other.result));
}

} // namespace recurc
