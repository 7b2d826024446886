// An entry is the digest of its key and body, then the body in CBOR.
#include "runtime/jit/DiskCache.h"

#include "runtime/Digest.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"

#include "llvm/Support/raw_ostream.h"

#include <nlohmann/json.hpp>

#include <filesystem>

namespace fs = std::filesystem;
using nlohmann::json;

namespace recurc::runtime::disk {
namespace {

constexpr const char *kExtension = ".kernel";

fs::path directory() {
  auto variable = [](const char *name) {
    return fs::path(llvm::StringRef(std::getenv(name)).str());
  };
  if (fs::path own = variable("RECURC_CACHE_DIR"); !own.empty())
    return own;
  if (fs::path shared = variable("XDG_CACHE_HOME"); !shared.empty())
    return shared / "recurc";
  llvm::SmallString<128> home;
  llvm::sys::path::home_directory(home);
  return fs::path(home.str().str()) / ".cache" / "recurc";
}

/// Null for an entry that is missing or damaged.
json read(const std::string &key) {
  auto file = llvm::MemoryBuffer::getFile((directory() / (key + kExtension)).string(), false, true,
                                          /*IsVolatile=*/true);
  if (!file)
    return {};
  llvm::StringRef contents = (*file)->getBuffer();
  std::string body = contents.substr(kDigestLength).str();
  return contents.take_front(kDigestLength) == digestOf(key + body) ? json::from_cbor(body)
                                                                    : json();
}

/// The cache's own files, whole or half written. The folder may hold others.
std::vector<fs::path> files() {
  std::vector<fs::path> found;
  std::error_code missing;
  for (const fs::directory_entry &entry : fs::directory_iterator(directory(), missing)) {
    std::string name = entry.path().filename().string();
    if (llvm::StringRef(name).drop_while(llvm::isHexDigit).size() + kDigestLength == name.size() &&
        name.substr(kDigestLength).starts_with(kExtension))
      found.push_back(entry.path());
  }
  std::ranges::sort(found);
  return found;
}

} // namespace

std::optional<Binary> find(const std::string &key) {
  json entry = read(key);
  if (entry.is_null())
    return std::nullopt;
  const json::binary_t &code = entry["code"].get_binary();
  return Binary{planFromJson(entry["plan"]), {code.begin(), code.end()}};
}

std::string store(const std::string &key, const Binary &binary, const json &about) {
  std::string body;
  json::to_cbor({{"about", about},
                 {"plan", toJson(binary.plan)},
                 {"code", json::binary({binary.code.begin(), binary.code.end()})}},
                body);
  std::error_code ignored;
  fs::create_directories(directory(), ignored);
  return llvm::toString(llvm::writeToOutput(
      (directory() / (key + kExtension)).string(), [&](llvm::raw_ostream &stream) {
        stream << digestOf(key + body) << body;
        // A stream that is destroyed with an error pending would end the process.
        auto &file = static_cast<llvm::raw_fd_ostream &>(stream);
        file.flush();
        std::error_code error = file.error();
        file.clear_error();
        return llvm::errorCodeToError(error);
      }));
}

json list() {
  json entries = json::array();
  for (const fs::path &path : files()) {
    std::error_code removed;
    uintmax_t bytes = fs::file_size(path, removed);
    json entry = path.extension() == kExtension ? read(path.stem().string()) : json();
    if (entry.is_null() || removed)
      continue;
    entries.push_back(entry["about"]);
    entries.back().update({{"key", path.stem().string()}, {"bytes", bytes}});
  }
  return {{"directory", directory().string()}, {"entries", entries}};
}

void clear() {
  for (const fs::path &path : files()) {
    std::error_code error;
    fs::remove(path, error);
    if (error)
      throw Error(Error::Kind::Io, "cannot remove '" + path.string() + "': " + error.message());
  }
}

} // namespace recurc::runtime::disk
