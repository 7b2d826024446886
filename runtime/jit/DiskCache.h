// One file for each compiled kernel or tuning. Any file may be deleted at any time, and one that is
// damaged counts as missing.
#pragma once

#include "runtime/device/Program.h"

namespace recurc::runtime::disk {

/// The key of the entry that these parts decide.
std::string keyFrom(const nlohmann::json &parts);
std::optional<Binary> find(const std::string &key);
/// Null if there is no such entry.
nlohmann::json findAbout(const std::string &key);
/// `about` is what `list` shows of the entry. Returns why it could not be written, or nothing.
std::string store(const std::string &key, const Binary *binary, const nlohmann::json &about);
/// The JSON of recurc_cache_list.
nlohmann::json list();
void clear();

} // namespace recurc::runtime::disk
