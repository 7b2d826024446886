// Blocks that each take a whole sequence leave most of the last wave idle, unless their count suits
// the device. So each is cut into slabs of tokens, and every launch is one full wave of those.
#pragma once

#include "runtime/device/Program.h"

namespace recurc::runtime {

struct Stagger {
  int64_t slabs = 1;
  /// In units of Variant::waveCost.
  double waves = 0;
};

/// The fastest count of slabs for so many blocks of the variant.
Stagger chooseStagger(const Variant &variant, int64_t blocks, int64_t tokens, int processors);

/// Replaces the last dispatch by its waves. `saved` is where its threads may keep their states.
void splitIntoWaves(std::vector<Dispatch> &dispatches, int64_t slabs, int64_t wave,
                    const Operand &saved);

} // namespace recurc::runtime
