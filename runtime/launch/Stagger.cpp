#include "runtime/launch/Stagger.h"

#include "llvm/Support/MathExtras.h"

namespace recurc::runtime {

int64_t blocksInWave(const Variant &variant, int processors) {
  // Blocks 2n and 2n + 1 of one head may form a cluster, and then have to be in one launch.
  int64_t together = variant.kernel.gridMultiplier % 2 == 0 ? 2 : 1;
  return llvm::divideCeilSigned(int64_t{processors} * variant.blocksPerProcessor, together) *
         together;
}

Stagger chooseStagger(const Variant &variant, int64_t blocks, int64_t tokens, int processors) {
  // Each launch has a fixed cost, of about the time that a block needs for this many tokens.
  constexpr double kLaunchCostInTokens = 128;
  constexpr int64_t kMostSlabs = 8;
  // With more waves than this, a partial last one is too small a share of the time to matter.
  constexpr int64_t kMostWaves = 8;
  int64_t wave = blocksInWave(variant, processors);
  Stagger best{1, static_cast<double>(llvm::divideCeil(blocks, processors)) /
                      variant.blocksPerProcessor};
  // With fewer blocks than a wave, one launch would hold two slabs of the same block, although the
  // second needs the state that the first ends with.
  if (variant.kernel.savedBytes == 0 || tokens == 0 || blocks < wave || blocks > kMostWaves * wave)
    return best;
  for (int64_t slabs = 2; slabs <= kMostSlabs; ++slabs) {
    auto launches = static_cast<double>(llvm::divideCeil(slabs * blocks, wave));
    double wavesInLaunch =
        1 / static_cast<double>(slabs) + kLaunchCostInTokens / static_cast<double>(tokens);
    double waves = launches * wavesInLaunch;
    if (waves < best.waves)
      best = {slabs, waves};
  }
  return best;
}

void splitIntoWaves(std::vector<Dispatch> &dispatches, int64_t slabs, int64_t wave) {
  const Dispatch whole = std::move(dispatches.back());
  dispatches.pop_back();
  for (int64_t first = 0; first < slabs * whole.blocks; first += wave) {
    Dispatch &part = dispatches.emplace_back(whole);
    part.blocks = std::min(wave, slabs * whole.blocks - first);
    // A later launch loads its first tokens while the previous one ends, and then waits for its
    // states.
    part.startsEarly = first > 0;
    part.isStaggered = true;
    for (size_t i = 0; i < part.operands.size(); ++i) {
      const Argument &argument = part.kernel->arguments[i];
      if (argument.axis == kFirstTask)
        part.operands[i].number = first;
      else if (argument.axis == kSlabCount)
        part.operands[i].number = slabs;
    }
  }
}

} // namespace recurc::runtime
