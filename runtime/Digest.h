#pragma once

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/SHA256.h"

namespace recurc::runtime {

inline constexpr size_t kDigestLength = 64;

/// SHA-256, in hexadecimal.
inline std::string digestOf(std::string_view text) {
  return llvm::toHex(llvm::SHA256::hash(llvm::arrayRefFromStringRef(text)), /*LowerCase=*/true);
}

} // namespace recurc::runtime
