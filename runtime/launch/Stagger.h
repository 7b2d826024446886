// Staggering, which avoids the idle SMs of a partial last wave.
//
// A block scans a whole sequence, so all blocks take equally long. With 132 SMs that hold one block
// each, 160 blocks take two waves, and the second leaves 104 SMs idle. Cut into 4 slabs of tokens,
// they are 640 tasks of a quarter of the length. Those fill 5 launches of one wave each, which take
// as long as 1.25 whole waves. A block's states wait in the workspace between its slabs.
#pragma once

#include "runtime/device/Program.h"

namespace recurc::runtime {

struct Stagger {
  int64_t slabs = 1;
  /// The estimated time, in waves of blocks that take whole sequences.
  double waves = 0;
};

/// The blocks of one staggered launch.
int64_t blocksInWave(const Variant &variant, int processors);

/// The fastest count of slabs for a grid of `blocks` on `processors` SMs, where a sequence has
/// `tokens`. With no tokens, it is 1.
Stagger chooseStagger(const Variant &variant, int64_t blocks, int64_t tokens, int processors);

/// Replaces the last dispatch by a series of them, each of at most `wave` tasks, as kFirstTask
/// describes.
void splitIntoWaves(std::vector<Dispatch> &dispatches, int64_t slabs, int64_t wave);

} // namespace recurc::runtime
