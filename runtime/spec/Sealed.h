// The container that bundles and cache entries share: the SHA-256 of the rest in hexadecimal, one
// line of JSON, and then compiled code. The digest detects a damaged file; it is not a signature.
#pragma once

#include "dialect/contract/Json.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/SHA256.h"

namespace recurc::runtime {

inline constexpr size_t kDigestLength = 64;

/// SHA-256, in hexadecimal.
inline std::string digestOf(std::string_view text) {
  return llvm::toHex(llvm::SHA256::hash(llvm::arrayRefFromStringRef(text)), /*LowerCase=*/true);
}

struct Sealed {
  nlohmann::json header;
  std::string code;
};

inline std::string seal(const Sealed &contents) {
  std::string body =
      contents.header.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n" +
      contents.code;
  return digestOf(body) + body;
}

/// Throws std::invalid_argument on what `seal` did not write.
inline Sealed unseal(llvm::StringRef bytes) {
  llvm::StringRef body = bytes.substr(kDigestLength);
  if (bytes.take_front(kDigestLength) != digestOf(body))
    throw std::invalid_argument("its digest differs");
  auto [header, code] = body.split('\n');
  return {parseJson(header), code.str()};
}

} // namespace recurc::runtime
