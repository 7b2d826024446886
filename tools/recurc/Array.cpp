#include "tools/recurc/Array.h"

#include "llvm/Support/MathExtras.h"
#include "llvm/Support/Parallel.h"
#include "llvm/Support/xxhash.h"

#include <nlohmann/json.hpp>

#include <bit>
#include <random>

namespace recurc::cli {
namespace {

/// bf16 is the upper half of an f32. Adding 0x7fff and that half's lowest bit before truncating
/// rounds to nearest, with ties to even.
uint16_t toBf16(float value) {
  auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/// The range of a distribution that is uniform.
std::pair<float, float> boundsOf(const std::string &distribution) {
  if (distribution == "negative")
    return {-2.0F, -0.01F};
  if (distribution == "small")
    return {0.001F, 0.1F};
  return {0.0F, 1.0F};
}

} // namespace

Array Array::zeros(const nlohmann::json &description) {
  Array array{description["name"], dtypeNamed(description["dtype"]), description["shape"]};
  size_t size = recurc_dtype_bytes(array.dtype);
  for (int64_t extent : array.shape)
    size = llvm::SaturatingMultiply<size_t>(size, extent);
  if (size > array.bytes.max_size())
    throw std::bad_alloc();
  array.bytes.resize(size);
  return array;
}

double Array::get(size_t index) const {
  const void *data = bytes.data();
  switch (dtype) {
  case RECURC_BF16:
    return std::bit_cast<float>(uint32_t{static_cast<const uint16_t *>(data)[index]} << 16);
  case RECURC_F16:
    return static_cast<float>(static_cast<const _Float16 *>(data)[index]);
  case RECURC_F32:
    return static_cast<const float *>(data)[index];
  default:
    return static_cast<const double *>(data)[index];
  }
}

void Array::set(size_t index, double value) {
  auto put = [&]<class Element>(Element element) {
    reinterpret_cast<Element *>(bytes.data())[index] = element;
  };
  switch (dtype) {
  case RECURC_BF16:
    return put(toBf16(static_cast<float>(value)));
  case RECURC_F16:
    return put(static_cast<_Float16>(static_cast<float>(value)));
  case RECURC_F32:
    return put(static_cast<float>(value));
  case RECURC_I32:
    return put(static_cast<int32_t>(value));
  case RECURC_I64:
    return put(static_cast<int64_t>(value));
  default:
    return put(value);
  }
}

Tensor Array::view() const { return {name, const_cast<char *>(bytes.data()), dtype, shape}; }

Tensors viewsOf(const Arrays &arrays) {
  Tensors views;
  for (const Array &array : arrays)
    views.push_back(array.view());
  return views;
}

void fillRandomly(Array &array, const std::string &distribution, uint64_t seed) {
  if (array.count() == 0)
    return;
  size_t width = array.shape.empty() ? 1 : array.shape.back(), rows = array.count() / width;
  // Each task fills whole rows, about this many elements in all, from a generator of its own.
  constexpr size_t kElementsInTask = 1 << 16;
  // 2^64 over the golden ratio. It keeps the generators of consecutive seeds far apart.
  constexpr uint64_t kSeedStride = 0x9e3779b97f4a7c15;
  // Keeps a row of zeros from being divided by zero.
  constexpr double kEpsilon = 1e-30;
  size_t rowsInTask = llvm::divideCeil(kElementsInTask, width);
  bool isUnit = distribution == "unit", isLogDecay = distribution == "log_decay";
  bool isNormal = isUnit || isLogDecay || distribution == "normal";
  auto [low, high] = boundsOf(distribution);
  llvm::parallelFor(0, llvm::divideCeil(rows, rowsInTask), [&](size_t task) {
    std::mt19937_64 random(llvm::xxh3_64bits(array.name) + seed * kSeedStride + task);
    std::normal_distribution<float> normal;
    std::uniform_real_distribution<float> uniform(low, high);
    std::vector<float> values(width);
    for (size_t row = task * rowsInTask; row < std::min(rows, (task + 1) * rowsInTask); ++row) {
      double squares = 0;
      for (float &value : values) {
        value = isNormal ? normal(random) : uniform(random);
        if (isLogDecay) // logsigmoid(x) / 16, the gate of gated linear attention
          value = -std::log1p(std::exp(-value)) / 16;
        squares += value * value;
      }
      double scale = isUnit ? 1 / std::sqrt(squares + kEpsilon) : 1;
      for (size_t i = 0; i < width; ++i)
        array.set(row * width + i, values[i] * scale);
    }
  });
}

double relativeError(const Array &got, const Array &want) {
  double difference = 0, size = 0;
  for (size_t i = 0; i < want.count(); ++i) {
    double wanted = want.get(i), off = got.get(i) - wanted;
    difference += off * off;
    size += wanted * wanted;
  }
  return difference == 0 ? 0 : std::sqrt(difference / size);
}

} // namespace recurc::cli
