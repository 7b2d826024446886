// Runs gated_retention.mlir on a prompt, then on one more token from the state that it left.
// Usage: run_spec PATH/gated_retention.mlir
#include <recurc/recurc.hpp>

#include <cmath>
#include <cstdio>

namespace {

constexpr int64_t kHeads = 2, kKeys = 32, kValues = 16, kTokens = 100;

std::vector<float> wave(int64_t count, float step) {
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i)
    values[i] = std::sin(step * static_cast<float>(i));
  return values;
}

/// Returns the largest difference between running the tokens at once and in two pieces.
float runInPieces(const char *path) {
  std::vector<float> q = wave(kTokens * kHeads * kKeys, 0.3F),
                     gate = wave(kTokens * kHeads * kKeys, 0.7F);
  std::vector<float> v = wave(kTokens * kHeads * kValues, 1.1F), whole(v.size()), pieces(v.size());
  std::vector<float> state(kHeads * kKeys * kValues);

  // On a GPU, these would be device addresses, and each tensor would name recurc::cuda().
  auto tokens = [&](int64_t first, int64_t count, std::vector<float> &out) {
    auto slice = [&](const char *name, std::vector<float> &data, int64_t width) {
      return recurc::Tensor{
          name, &data[first * kHeads * width], RECURC_F32, {1, count, kHeads, width}};
    };
    return recurc::Tensors{slice("q", q, kKeys),
                           slice("gate", gate, kKeys),
                           slice("v", v, kValues),
                           slice("out", out, kValues),
                           {"state", state.data(), RECURC_F32, {1, kHeads, kKeys, kValues}},
                           {"final_state", state.data(), RECURC_F32, {1, kHeads, kKeys, kValues}}};
  };

  // One kernel serves every length.
  recurc::PreparedKernel kernel = recurc::Spec::load(path).prepare(
      tokens(0, kTokens, whole), recurc::Config().setNumber("bias", 3));
  kernel.launch(tokens(0, kTokens, whole));
  std::fill(state.begin(), state.end(), 0.0F);
  kernel.launch(tokens(0, kTokens - 1, pieces));
  kernel.launch(tokens(kTokens - 1, 1, pieces));

  float largest = 0;
  for (size_t i = 0; i < whole.size(); ++i)
    largest = std::fmax(largest, std::fabs(whole[i] - pieces[i]));
  std::printf("last output %.6f, and %.6f in pieces\n", whole.back(), pieces.back());
  return largest;
}

} // namespace

int main(int argc, char **argv) {
  try {
    return runInPieces(argc > 1 ? argv[1] : "examples/gated_retention.mlir") < 1e-4 ? 0 : 1;
  } catch (const recurc::Failure &failure) {
    std::fprintf(stderr, "%s\n", failure.what());
    return 1;
  }
}
