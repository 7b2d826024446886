#pragma once

#include <stdexcept>
#include <string>

namespace recurc {

/// A failure that the user can act on. The message names the cause and the remedy.
/// LLVM has no exception support, so an Error never crosses one of its frames.
class Error : public std::runtime_error {
public:
  enum class Kind { InvalidSpec, InvalidArgument, Unsupported, Device, Io, Internal };

  Error(Kind kind, const std::string &message) : std::runtime_error(message), kind(kind) {}

  Kind kind;
};

} // namespace recurc
