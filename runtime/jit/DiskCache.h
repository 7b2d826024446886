// The cache on disk, with one file for each compiled kernel or autotuning result. Any file may be
// deleted at any time, and one that is damaged counts as missing.
#pragma once

#include "runtime/device/Program.h"

namespace recurc::runtime::disk {

/// Hashes everything that an entry depends on into its key.
std::string keyFrom(const nlohmann::json &parts);
std::optional<Binary> find(const std::string &key);
/// The `about` that was stored with the entry, or null if there is no such entry.
nlohmann::json findAbout(const std::string &key);
/// `about` is the metadata that `list` shows. An autotuning result has only that, and a null
/// `binary`. Returns why the file could not be written, or an empty string if it was.
std::string store(const std::string &key, const Binary *binary, const nlohmann::json &about);
/// The JSON of recurc_cache_list.
nlohmann::json list();
void clear();

} // namespace recurc::runtime::disk
