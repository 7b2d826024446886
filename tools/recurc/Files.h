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

/// Replaces the file only once all is written. "-" is the standard output.
inline void writeFile(const std::string &path, llvm::ArrayRef<llvm::StringRef> parts) {
  namespace fs = llvm::sys::fs;
  std::error_code error;
  if (path == "-" || (fs::exists(path) && !fs::is_regular_file(path))) { // such as a pipe
    llvm::raw_fd_ostream stream(path, error);
    for (llvm::StringRef part : error ? llvm::ArrayRef<llvm::StringRef>() : parts)
      stream << part;
    stream.flush();
    error = error ? error : stream.error();
    stream.clear_error();
  } else {
    llvm::ErrorOr<fs::perms> old = fs::getPermissions(path);
    error = replaceFile(path, parts, old ? *old : 0666 & ~fs::getUmask());
  }
  if (error)
    throw std::runtime_error("cannot write '" + path + "': " + error.message());
}

} // namespace recurc::cli
