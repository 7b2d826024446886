#include "runtime/launch/Stagger.h"

#include "llvm/Support/MathExtras.h"

namespace recurc::runtime {

Stagger chooseStagger(const Variant &variant, int64_t blocks, int64_t tokens, int processors) {
  // A launch costs as much as this many tokens, and more waves than these waste little.
  constexpr double kTokensInLaunch = 128;
  constexpr int64_t kMostSlabs = 8, kMostWaves = 8;
  int64_t wave = int64_t{processors} * variant.blocksPerProcessor;
  Stagger best{1, static_cast<double>(llvm::divideCeil(blocks, processors)) /
                      variant.blocksPerProcessor};
  // With fewer blocks than a wave, a launch would hold two slabs of one sequence.
  if (variant.kernel.savedBytes == 0 || tokens == 0 || blocks < wave || blocks > kMostWaves * wave)
    return best;
  for (int64_t slabs = 2; slabs <= kMostSlabs; ++slabs) {
    double waves = static_cast<double>(llvm::divideCeil(slabs * blocks, wave)) *
                   (1 / static_cast<double>(slabs) + kTokensInLaunch / static_cast<double>(tokens));
    if (waves < best.waves)
      best = {slabs, waves};
  }
  return best;
}

void splitIntoWaves(std::vector<Dispatch> &dispatches, int64_t slabs, int64_t wave,
                    const Operand &saved) {
  const Dispatch whole = std::move(dispatches.back());
  dispatches.pop_back();
  for (int64_t first = 0; first < slabs * whole.blocks; first += wave) {
    Dispatch &part = dispatches.emplace_back(whole);
    part.blocks = std::min(wave, slabs * whole.blocks - first);
    part.startsEarly = first > 0;
    for (size_t i = 0; i < part.operands.size(); ++i) {
      const Argument &argument = part.kernel->arguments[i];
      if (argument.tensor == kSaved)
        part.operands[i] = saved;
      else if (argument.axis == kFirstTask || argument.axis == kSlabCount)
        part.operands[i].number = argument.axis == kFirstTask ? first : slabs;
    }
  }
}

} // namespace recurc::runtime
