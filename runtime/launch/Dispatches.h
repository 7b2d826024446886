// Turns the stages of a plan into the kernel launches of one call.
#pragma once

#include "runtime/device/Program.h"

namespace recurc::runtime {

/// How to run one stage.
struct Choice {
  size_t variant = 0;
  /// With more than one slab, the kernel is staggered. It then needs `savedBytes` of extra
  /// workspace, as it does if its buffers overflow.
  int64_t slabs = 1, savedBytes = 0;
};

/// The variant and the count of slabs with the least estimated time for this call.
Choice chooseVariant(const Program &program, size_t stage, const Call &call, bool mayStagger);
/// One kernel's dispatch, for one of the call's slices of the batch.
Dispatch bindKernel(const Program &program, const Kernel &kernel, const Call &call,
                    int64_t slice = 0);
/// Appends the dispatches of one stage. The call must already have views of the temporaries. Those
/// end `savedOffset` bytes into the workspace, where kSaved begins.
void bindStage(const Program &program, size_t stage, Choice choice, const Call &call,
               size_t savedOffset, std::vector<Dispatch> &dispatches);
/// Appends Plan::indexCheck, if the plan has one.
void bindIndexCheck(const Program &program, const Call &call, std::vector<Dispatch> &dispatches);

} // namespace recurc::runtime
