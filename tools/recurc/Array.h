// A contiguous tensor in host memory.
#pragma once

#include "recurc/recurc.hpp"

#include <nlohmann/json_fwd.hpp>

namespace recurc::cli {

struct Array {
  /// Zeros, for an entry of recurc_example or recurc_infer_outputs.
  static Array zeros(const nlohmann::json &description);

  [[nodiscard]] size_t count() const { return bytes.size() / recurc_dtype_bytes(dtype); }
  [[nodiscard]] double get(size_t index) const;
  void set(size_t index, double value);
  [[nodiscard]] Tensor view() const;

  std::string name;
  recurc_dtype dtype = RECURC_F32;
  std::vector<int64_t> shape;
  std::vector<char> bytes;
};
using Arrays = std::vector<Array>;

Tensors viewsOf(const Arrays &arrays);
/// The values depend on the seed, the name and the shape alone.
void fillRandomly(Array &array, const std::string &distribution, uint64_t seed);
/// ‖got − want‖ / ‖want‖, or NaN if either has one.
double relativeError(const Array &got, const Array &want);

Arrays readSafetensors(const std::string &path);
void writeSafetensors(const std::string &path, const Arrays &arrays);

} // namespace recurc::cli
