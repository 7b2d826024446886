// Reads and writes safetensors files. One consists of the header's length as 8 little-endian bytes,
// the header in JSON, and then the tensors' data.
#include "dialect/contract/Json.h"
#include "tools/recurc/Array.h"
#include "tools/recurc/Files.h"

#include "llvm/Support/Endian.h"
#include "llvm/Support/MathExtras.h"

using nlohmann::json;

namespace recurc::cli {
namespace {

constexpr size_t kLengthBytes = 8, kMostHeaderBytes = 16 << 20;

bool areCounts(const json &list) {
  return list.is_array() &&
         llvm::all_of(list, [](const json &x) { return x.is_number_unsigned() && x <= INT64_MAX; });
}

/// `taken` maps the start to the end of each byte range that an earlier tensor has. Ranges may not
/// overlap, or a small file could ask for any amount of memory.
Array readTensor(const std::string &name, const json &entry, llvm::StringRef data,
                 std::map<uint64_t, uint64_t> &taken) {
  if (!entry.is_object() || !entry.contains("dtype") || !entry["dtype"].is_string() ||
      !entry.contains("shape") || !areCounts(entry["shape"]) || !entry.contains("data_offsets") ||
      !areCounts(entry["data_offsets"]) || entry["data_offsets"].size() != 2)
    throw std::runtime_error("it needs a dtype, a shape and two data_offsets");
  Array array{name, dtypeNamed(llvm::StringRef(entry["dtype"].get<std::string>()).lower()),
              entry["shape"]};
  uint64_t size = recurc_dtype_bytes(array.dtype);
  for (uint64_t extent : entry["shape"])
    size = llvm::SaturatingMultiply(size, extent);
  uint64_t first = entry["data_offsets"][0], end = entry["data_offsets"][1];
  if (first > end || end > data.size() || end - first != size)
    throw std::runtime_error("its bytes do not match its shape, or the file is cut short");
  auto next = taken.upper_bound(first);
  if (size > 0 && ((next != taken.end() && next->first < end) ||
                   (next != taken.begin() && std::prev(next)->second > first)))
    throw std::runtime_error("it shares bytes with another tensor");
  if (size > 0)
    taken[first] = end;
  array.bytes.assign(data.begin() + first, data.begin() + end);
  return array;
}

} // namespace

Arrays readSafetensors(const std::string &path) {
  std::unique_ptr<llvm::MemoryBuffer> file = readFile(path);
  llvm::StringRef rest = file->getBuffer().substr(kLengthBytes);
  uint64_t length = rest.empty() ? 0 : llvm::support::endian::read64le(file->getBufferStart());
  json header;
  try {
    if (length > std::min(rest.size(), kMostHeaderBytes))
      throw std::invalid_argument("it is cut short, or longer than 16 MiB");
    header = parseJson(rest.take_front(length));
    if (!header.is_object())
      throw std::invalid_argument("it is no object");
  } catch (const std::invalid_argument &error) {
    throw std::runtime_error(
        "'" + path + "' is not a safetensors file, or its header is damaged: " + error.what());
  }
  header.erase("__metadata__");
  Arrays arrays;
  std::map<uint64_t, uint64_t> taken;
  for (const auto &entry : header.items()) {
    try {
      arrays.push_back(readTensor(entry.key(), entry.value(), rest.drop_front(length), taken));
    } catch (const std::runtime_error &error) {
      throw std::runtime_error("cannot read '" + entry.key() + "' in '" + path +
                               "': " + error.what());
    }
  }
  return arrays;
}

void writeSafetensors(const std::string &path, const Arrays &arrays) {
  json header = json::object();
  // The first two parts, the header's length and the header, are filled in at the end.
  std::vector<llvm::StringRef> parts(2);
  size_t offset = 0;
  // Wider elements go first, which keeps every tensor aligned.
  for (size_t width : {8, 4, 2}) {
    for (const Array &array : arrays) {
      if (recurc_dtype_bytes(array.dtype) != width)
        continue;
      header[array.name] = {{"dtype", llvm::StringRef(recurc_dtype_name(array.dtype)).upper()},
                            {"shape", array.shape},
                            {"data_offsets", {offset, offset + array.bytes.size()}}};
      parts.emplace_back(array.bytes.data(), array.bytes.size());
      offset += array.bytes.size();
    }
  }
  std::string text = header.dump(), length(kLengthBytes, '\0');
  text.resize(llvm::alignTo(text.size(), kLengthBytes), ' ');
  llvm::support::endian::write64le(length.data(), text.size());
  parts[0] = length;
  parts[1] = text;
  writeFile(path, parts);
}

} // namespace recurc::cli
