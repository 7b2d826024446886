// Entries hold code that will run in this process. So a file is loaded only if the current user
// owns it, and no one else may write to it.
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
/// The cache's size unless RECURC_CACHE_BYTES sets it: 1 GiB.
constexpr uint64_t kDefaultSizeLimit = uint64_t{1} << 30;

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
  uint64_t bytes = kDefaultSizeLimit;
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

/// Empty for an entry that is missing or damaged, or that another user could have written.
std::optional<Entry> read(const std::string &key) {
  // Without O_NONBLOCK, opening a FIFO of this name would hang.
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

/// The files whose names start with a key and kExtension, which includes the temporary files of
/// unfinished writes. The folder may hold other files, which are left alone.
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

/// Evicts the least recently used files until the rest fit in `limit` bytes. Another process may
/// remove a file meanwhile, so errors are ignored.
void trim(uint64_t limit) {
  std::vector<std::tuple<fs::file_time_type, uintmax_t, fs::path>> found;
  std::error_code removed;
  for (const fs::path &path : files())
    if (uintmax_t bytes = fs::file_size(path, removed); !removed)
      found.emplace_back(fs::last_write_time(path, removed), bytes, path);
  std::ranges::sort(found, std::greater());
  uint64_t total = 0;
  for (const auto &[time, bytes, path] : found) {
    total += bytes;
    if (total > limit)
      fs::remove(path, removed);
  }
}

/// Reads an entry and updates its modification time, which `trim` takes as the time of last use.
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
