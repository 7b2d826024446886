// Registers hold bits. These give them their meanings.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <immintrin.h>
#include <type_traits>

namespace simulator {

template <class T>
T fromBits(uint64_t bits) {
  if constexpr (std::is_same_v<T, float>)
    return std::bit_cast<float>(static_cast<uint32_t>(bits));
  else if constexpr (std::is_same_v<T, double>)
    return std::bit_cast<double>(bits);
  else if constexpr (std::is_same_v<T, bool>)
    return (bits & 1) != 0;
  else
    return static_cast<T>(bits);
}

template <class T>
uint64_t toBits(T value) {
  if constexpr (std::is_same_v<T, float>)
    return std::bit_cast<uint32_t>(value);
  else if constexpr (std::is_same_v<T, double>)
    return std::bit_cast<uint64_t>(value);
  else
    return static_cast<uint64_t>(value);
}

/// What unwritten memory holds. It is a NaN in f16, in bf16 and twice over in f32, and
/// arithmetic passes a NaN's bits on.
inline constexpr uint16_t kPoison = 0x7fd5;
inline bool isPoison(uint32_t half) { return (half & 0x7fff) == kPoison; }

inline float widen(uint16_t bits, bool isBrain) {
  return isBrain || isPoison(bits) ? fromBits<float>(uint32_t{bits} << 16) : _cvtsh_ss(bits);
}

/// To the nearest, with ties to even.
inline uint16_t narrow(float value, bool isBrain) {
  auto bits = std::bit_cast<uint32_t>(value);
  if (std::isnan(value))
    return isPoison(bits >> 16) ? kPoison : 0x7fff;
  return isBrain ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16
                 : _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
}

template <class T>
T flushed(T value) {
  return std::abs(value) < std::numeric_limits<T>::min() ? std::copysign(T{0}, value) : value;
}

} // namespace simulator
