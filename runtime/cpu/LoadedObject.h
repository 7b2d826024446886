#pragma once

#include <map>
#include <memory>
#include <string>

namespace recurc::runtime {

/// An x86-64 object file from the compiler, linked into this process for this object's lifetime. It
/// has code and constants, and calls only the C and math libraries.
class LoadedObject {
public:
  explicit LoadedObject(const std::string &file);

  [[nodiscard]] void *find(const std::string &function) const { return functions.at(function); }

private:
  std::shared_ptr<char> memory;
  std::map<std::string, void *> functions;
};

} // namespace recurc::runtime
