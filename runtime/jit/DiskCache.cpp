// Entries hold code, so only those are loaded that no other user can have written.
#include "runtime/jit/DiskCache.h"

#include "dialect/contract/ReplaceFile.h"
#include "runtime/spec/Sealed.h"

#include "llvm/ADT/ScopeExit.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"

#include <fcntl.h>
#include <filesystem>
#include <sys/stat.h>
#include <unistd.h>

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

uint64_t sizeLimit() {
  uint64_t bytes = uint64_t{1} << 30;
  if (llvm::StringRef text = std::getenv("RECURC_CACHE_BYTES");
      !text.empty() && text.getAsInteger(10, bytes))
    throw Error(Error::Kind::InvalidArgument,
                "RECURC_CACHE_BYTES is '" + text.str() + "'; expected a count of bytes");
  return bytes;
}

fs::path pathOf(const std::string &key) { return directory() / (key + kExtension); }

struct Entry {
  std::optional<Binary> binary;
  json about;
};

/// Empty for an entry that is missing, damaged or open to others.
std::optional<Entry> read(const std::string &key) {
  int descriptor = open(pathOf(key).c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0)
    return std::nullopt;
  llvm::scope_exit closing([&] { close(descriptor); });
  struct stat status{};
  if (fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode) || status.st_uid != geteuid() ||
      (status.st_mode & (S_IWGRP | S_IWOTH)) != 0)
    return std::nullopt;
  auto file =
      llvm::MemoryBuffer::getOpenFile(descriptor, key, status.st_size, true, /*IsVolatile=*/true);
  try {
    Sealed entry = unseal(file ? (*file)->getBuffer() : "");
    if (entry.header.at("key") != key || !entry.header.at("about").is_object())
      return std::nullopt;
    if (!entry.header.contains("plan"))
      return Entry{std::nullopt, entry.header["about"]};
    return Entry{Binary{planFromJson(entry.header["plan"]), entry.code}, entry.header["about"]};
  } catch (const std::exception &) {
    return std::nullopt;
  }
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

/// Removes the files that were used longest ago, until the rest fit.
void trim(uint64_t limit) {
  std::vector<std::tuple<fs::file_time_type, uintmax_t, fs::path>> found;
  std::error_code removed;
  for (const fs::path &path : files())
    if (uintmax_t bytes = fs::file_size(path, removed); !removed)
      found.emplace_back(fs::last_write_time(path, removed), bytes, path);
  std::ranges::sort(found, std::greater());
  uint64_t total = 0;
  for (const auto &[time, bytes, path] : found)
    if ((total += bytes) > limit)
      fs::remove(path, removed);
}

Entry use(const std::string &key) {
  std::optional<Entry> entry = read(key);
  if (!entry)
    return {};
  std::error_code readOnly;
  fs::last_write_time(pathOf(key), fs::file_time_type::clock::now(), readOnly);
  return std::move(*entry);
}

} // namespace

std::string keyFrom(const json &parts) {
  std::string bytes;
  json::to_cbor(parts, bytes);
  return digestOf(bytes);
}

std::optional<Binary> find(const std::string &key) { return use(key).binary; }

json findAbout(const std::string &key) { return use(key).about; }

std::string store(const std::string &key, const Binary *binary, const json &about) {
  uint64_t limit = sizeLimit();
  std::ignore =
      llvm::sys::fs::create_directories(directory().string(), true, llvm::sys::fs::owner_all);
  json header{{"key", key}, {"about", about}};
  if (binary != nullptr)
    header["plan"] = toJson(binary->plan);
  std::string bytes = seal({header, binary != nullptr ? binary->code : ""});
  if (std::error_code error = replaceFile(pathOf(key).string(), {bytes}, S_IRUSR | S_IWUSR))
    return directory().string() + ": " + error.message();
  trim(limit);
  return "";
}

json list() {
  json entries = json::array();
  for (const fs::path &path : files()) {
    std::error_code removed;
    uintmax_t bytes = fs::file_size(path, removed);
    std::optional<Entry> entry =
        path.extension() == kExtension ? read(path.stem().string()) : std::nullopt;
    if (!entry || removed)
      continue;
    entries.push_back(entry->about);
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
