#pragma once

#include "dialect/contract/ReplaceFile.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/raw_ostream.h"

#include <stdexcept>

namespace recurc::cli {

inline std::unique_ptr<llvm::MemoryBuffer> readFile(const std::string &path) {
  auto file = llvm::MemoryBuffer::getFile(path);
  if (!file)
    throw std::runtime_error("cannot read '" + path + "': " + file.getError().message());
  return std::move(*file);
}

/// Replaces a regular file atomically, and keeps its permissions. Anything else, such as a pipe, is
/// written directly. "-" is the standard output.
inline void writeFile(const std::string &path, llvm::ArrayRef<llvm::StringRef> parts) {
  namespace fs = llvm::sys::fs;
  std::error_code error;
  if (path == "-" || (fs::exists(path) && !fs::is_regular_file(path))) {
    llvm::raw_fd_ostream stream(path, error);
    if (!error) {
      for (llvm::StringRef part : parts)
        stream << part;
      stream.flush();
      error = stream.error();
    }
    // LLVM ends the process if a stream is destroyed with an error that was not cleared.
    stream.clear_error();
  } else {
    constexpr unsigned kReadWriteForAll = 0666;
    llvm::ErrorOr<fs::perms> old = fs::getPermissions(path);
    error = replaceFile(path, parts, old ? *old : kReadWriteForAll & ~fs::getUmask());
  }
  if (error)
    throw std::runtime_error("cannot write '" + path + "': " + error.message());
}

} // namespace recurc::cli
