#pragma once

#include <stdexcept>
#include <string>

namespace recurc {

/// A failure that the user can act on. The message names the cause and the remedy.
/// LLVM and MLIR are built without exceptions, so their destructors would not run during unwinding.
/// Never throw an Error through one of their functions, such as from a callback.
class Error : public std::runtime_error {
public:
  enum class Kind { InvalidSpec, InvalidArgument, Unsupported, Device, Io, Internal };

  Error(Kind kind, const std::string &message) : std::runtime_error(message), kind(kind) {}

  Kind kind;
};

} // namespace recurc
