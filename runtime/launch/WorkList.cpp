#include "runtime/launch/WorkList.h"

#include "runtime/launch/Dispatches.h"

#include <algorithm>

namespace recurc::runtime {
namespace {

bool isWorkList(const Argument &argument) { return argument.tensor == kWorkList; }

bool gainsFromList(const Program &program, const Call &call, std::span<const Dispatch> dispatches) {
  // The list's kernel takes a launch, in which a block could have scanned about a hundred tokens.
  // It can save the time of the longest sequence at most.
  constexpr int64_t kLeastTokens = 512;
  // Each of its threads also reads every length, about ten for each token that a block scans.
  constexpr int64_t kLeastMeanLength = 8;
  int64_t tokens = call.size(kTimeAxis), sequences = call.size(kSequenceCount);
  if (sequences < 2 || tokens < std::max(kLeastTokens, kLeastMeanLength * sequences))
    return false;
  // The order does not matter if all blocks start at once.
  return std::ranges::any_of(dispatches, [&](const Dispatch &dispatch) {
    return dispatch.blocks > program.processors &&
           std::ranges::any_of(dispatch.kernel->arguments, isWorkList);
  });
}

void setSize(Dispatch &dispatch, std::string_view name, int64_t size) {
  for (size_t i = 0; i < dispatch.operands.size(); ++i)
    if (dispatch.kernel->arguments[i].axis == name)
      dispatch.operands[i].number = size;
}

/// The variant of a dispatch, and the one of its stage whose blocks take the least time. Both are
/// null unless they can run side by side.
std::pair<const Variant *, const Variant *> findQuickerVariant(const Plan &plan,
                                                               const Dispatch &dispatch) {
  auto canShare = [](const Variant &x) {
    auto isLead = [](const Argument &argument) { return argument.axis == kLeastLead; };
    return !x.takesNextStep && std::ranges::any_of(x.kernel.arguments, isLead);
  };
  for (const Step &step : plan.steps) {
    auto own = std::ranges::find(step.variants, dispatch.kernel, [](auto &x) { return &x.kernel; });
    if (own == step.variants.end() || !canShare(*own))
      continue;
    const Variant *quickest = &*own;
    for (const Variant &other : step.variants)
      if (canShare(other) && other.kernel.sharingHeads == 1 && other.waveCost < quickest->waveCost)
        quickest = &other;
    if (quickest != &*own)
      return {&*own, quickest};
  }
  return {};
}

/// A dispatch for the longest sequence alone, if that could gain. See kLeastLead.
///
/// Count time in tokens of the usual variant. A sequence takes a share φ of the GPU in that
/// variant, and φ′ in the quicker one, which needs c < 1 for each token. Blocks start longest
/// first, so with a leader of L tokens and a first waiting sequence of W, the rest end by
///
///     φ (T − L) + φ′ c L + (1 − φ) W.
///
/// That is less than L, which is when the leader would end in the usual variant, if
/// (1 + φ − φ′ c) L − (1 − φ) W > φ T. The ratio of those two factors is about ¾.
std::optional<Dispatch> launchLeader(const Program &program, const Call &call, Dispatch &usual) {
  auto [own, quicker] = findQuickerVariant(program.plan, usual);
  if (own == nullptr || call.indices.contains(kCheckpointSlots))
    return std::nullopt;
  int64_t sequences = call.size(kSequenceCount);
  Dispatch leader = bindKernel(program, quicker->kernel, call);
  leader.blocks /= sequences;
  auto shareOf = [&](int64_t blocks, const Variant &variant) {
    return static_cast<double>(blocks) / (program.processors * variant.blocksPerProcessor);
  };
  double share = shareOf(usual.blocks / sequences, *own);
  double leadersShare = shareOf(leader.blocks, *quicker);
  if (share + leadersShare > 1)
    return std::nullopt;
  double factor = 1 + share - leadersShare * quicker->waveCost / own->waveCost;
  for (Dispatch *dispatch : {&leader, &usual}) {
    setSize(*dispatch, kFirstWaiting, 1 + static_cast<int64_t>((1 - leadersShare) / share));
    setSize(*dispatch, kLeastLead,
            static_cast<int64_t>(share * static_cast<double>(usual.tokens) / factor));
  }
  setSize(leader, kTakesLeader, 1);
  usual.startsEarly = true;
  return leader;
}

} // namespace

size_t addWorkList(const Program &program, const Call &call, size_t offset,
                   std::vector<Dispatch> &dispatches) {
  if (!gainsFromList(program, call, dispatches))
    return 0;
  for (auto usual = dispatches.begin(); usual != dispatches.end(); ++usual)
    if (std::optional<Dispatch> leader = launchLeader(program, call, *usual))
      usual = std::next(dispatches.insert(usual, *leader));
  dispatches.insert(dispatches.begin(),
                    bindKernel(program, program.plan.workList.variants.at(0).kernel, call));
  for (Dispatch &dispatch : dispatches)
    for (size_t i = 0; i < dispatch.operands.size(); ++i)
      if (isWorkList(dispatch.kernel->arguments[i]))
        dispatch.operands[i] = {static_cast<int64_t>(offset), call.workspacePosition()};
  return sizeof(int32_t) * call.size(kSequenceCount);
}

} // namespace recurc::runtime
