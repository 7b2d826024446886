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

} // namespace

size_t addWorkList(const Program &program, const Call &call, size_t offset,
                   std::vector<Dispatch> &dispatches) {
  if (!gainsFromList(program, call, dispatches))
    return 0;
  dispatches.insert(dispatches.begin(),
                    bindKernel(program, program.plan.workList.variants.at(0).kernel, call));
  for (Dispatch &dispatch : dispatches)
    for (size_t i = 0; i < dispatch.operands.size(); ++i)
      if (isWorkList(dispatch.kernel->arguments[i]))
        dispatch.operands[i] = {static_cast<int64_t>(offset), call.workspacePosition()};
  return sizeof(int32_t) * call.size(kSequenceCount);
}

} // namespace recurc::runtime
