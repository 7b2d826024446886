#pragma once

#include "llvm/Support/Error.h"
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
  llvm::Error error = llvm::writeToOutput(path, [&](llvm::raw_ostream &stream) {
    for (llvm::StringRef part : parts)
      stream << part;
    return llvm::Error::success();
  });
  if (error)
    throw std::runtime_error("cannot write '" + path + "': " + llvm::toString(std::move(error)));
}

} // namespace recurc::cli
