#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <string_view>

namespace recurc {

/// The element type of a tensor in memory. F64 is only for the reference on the CPU, and the
/// integers are only for the index tensors of Indices.h. Bundles and the C API store these numbers.
enum class DType { F32, BF16, F16, F64, I32, I64 };

inline constexpr std::array<std::string_view, 6> kDTypeNames = {"f32", "bf16", "f16",
                                                                "f64", "i32",  "i64"};

constexpr std::string_view nameOf(DType type) { return kDTypeNames[static_cast<size_t>(type)]; }

constexpr int bytesOf(DType type) {
  return std::array{4, 2, 2, 8, 4, 8}[static_cast<size_t>(type)];
}

constexpr std::optional<DType> parseDType(std::string_view name) {
  for (size_t i = 0; i < kDTypeNames.size(); ++i)
    if (kDTypeNames[i] == name)
      return static_cast<DType>(i);
  return std::nullopt;
}

} // namespace recurc
