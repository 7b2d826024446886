#pragma once

#include "lowering/schedule/Variants.h"
#include "lowering/support/Obstacle.h"
#include "lowering/target/Target.h"

namespace recurc::schedule {

inline constexpr int kStreamWarps = 4, kStreamThreads = kStreamWarps * kWarpSize;
/// The backward pass takes this many tokens at once wherever its tiles need masks.
inline constexpr int kTokensAtEdge = 4;

/// The fields of a `#plan.streaming`, and what follows from them.
struct StreamSchedule {
  static StreamSchedule of(plan::StreamingAttr x) {
    return {x.getChannels(), x.getTokens(), x.getRun(), x.getTimeMajor()};
  }

  /// A thread's channels, the tokens that it reads at once, and all its tokens.
  int channels = 1, tokens = 8, run = 16;
  /// Whether a warp's lanes lie along time. Its block's warps lie along the other axis.
  bool isTimeMajor = false;

  [[nodiscard]] int blockChannels() const {
    return channels * (isTimeMajor ? kStreamWarps : kWarpSize);
  }
  [[nodiscard]] int blockTokens() const { return run * (isTimeMajor ? kWarpSize : kStreamWarps); }
};

/// Gives a stage with a convolution its variant, or says why there is none. The stage's function is
/// left for the caller to erase.
std::optional<Obstacle> addStreamingVariant(plan::StageOp stage);

} // namespace recurc::schedule
