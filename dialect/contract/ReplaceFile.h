#pragma once

#include "llvm/ADT/ArrayRef.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/raw_ostream.h"

namespace recurc {

/// Replaces a file atomically: writes the parts to a temporary file beside `path`, and renames
/// that. llvm::writeToOutput does the same, but installs signal handlers in the host process, and
/// ends the process when the disk is full.
inline std::error_code replaceFile(const std::string &path, llvm::ArrayRef<llvm::StringRef> parts,
                                   unsigned permissions) {
  std::string temporary = path + ".XXXXXX";
  int descriptor = mkstemp(temporary.data());
  if (descriptor < 0)
    return {errno, std::generic_category()};
  llvm::raw_fd_ostream stream(descriptor, /*shouldClose=*/true);
  for (llvm::StringRef part : parts)
    stream << part;
  std::ignore = llvm::sys::fs::setPermissions(descriptor, llvm::sys::fs::perms(permissions));
  stream.close();
  std::error_code error =
      stream.has_error() ? stream.error() : llvm::sys::fs::rename(temporary, path);
  stream.clear_error();
  if (error)
    std::ignore = llvm::sys::fs::remove(temporary);
  return error;
}

} // namespace recurc
