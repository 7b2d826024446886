#pragma once

#include "recurc/recurc.hpp"

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include <filesystem>

/// out is the running sum of scale · x.
inline constexpr const char *kRunningSum = R"(
rec.func @running_sum heads(H = 1) features(K = 4) {
  %x = rec.input "x" [B, T, H, K]
  %state = rec.input "state" [B, H, K] default 0.0
  %scale = rec.option "scale" default 1.0
  %final, %out = rec.scan (%S : [K] = %state) {
    %scaled = arith.mulf %scale, %x : f32
    %next = arith.addf %S, %scaled : f32
    rec.yield %next, %next
  }
  rec.output "out" [B, T, H, K] = %out
  rec.output "final_state" [B, H, K] = %final
})";

/// An input of ones, and room for the output.
struct Ones {
  explicit Ones(const std::vector<int64_t> &shape)
      : x(shape[0] * shape[1] * shape[2] * shape[3], 1), out(x.size()),
        tensors{{"x", x.data(), RECURC_F32, shape}, {"out", out.data(), RECURC_F32, shape}} {}

  std::vector<float> x, out;
  recurc::Tensors tensors;
};

/// Gives each test an empty cache.
class RuntimeTest : public testing::Test {
protected:
  void SetUp() override {
    std::string pattern = testing::TempDir() + "recurc-XXXXXX";
    folder = mkdtemp(pattern.data());
    setenv("RECURC_CACHE_DIR", folder.c_str(), 1);
    recurc::clearCache();
  }
  void TearDown() override { std::filesystem::remove_all(folder); }

  static nlohmann::json planOf(const recurc::PreparedKernel &kernel) {
    return nlohmann::json::parse(kernel.planJson());
  }

  std::filesystem::path folder;
  recurc::Spec spec = recurc::Spec::parse("sum.mlir", kRunningSum);
};

inline auto failsWith(const char *text) {
  return testing::ThrowsMessage<recurc::Failure>(testing::HasSubstr(text));
}
