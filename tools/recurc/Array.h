// A contiguous tensor in host memory.
#pragma once

#include "recurc/recurc.hpp"

#include <nlohmann/json_fwd.hpp>

namespace recurc::cli {

struct Array {
  /// An array of zeros, as one entry of the JSON of recurc_example or recurc_infer_outputs
  /// describes it.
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
/// The values depend only on the seed and the array's name and shape, not on the number of threads.
void fillRandomly(Array &array, const std::string &distribution, uint64_t seed);
/// ‖got − want‖ / ‖want‖, or NaN if either array holds a NaN.
double relativeError(const Array &got, const Array &want);

Arrays readSafetensors(const std::string &path);
void writeSafetensors(const std::string &path, const Arrays &arrays);

} // namespace recurc::cli
