// Turns the steps of a plan into the kernel launches of one call.
#pragma once

#include "runtime/device/Program.h"

namespace recurc::runtime {

/// How to take a step.
struct Choice {
  size_t variant = 0;
  int64_t slabs = 1, savedBytes = 0;
};

Choice chooseVariant(const Program &program, size_t step, const Call &call, bool mayStagger);
/// Appends what runs one step. The call has its temporaries, and they end at `savedOffset`.
void bindStep(const Program &program, size_t step, Choice choice, const Call &call,
              size_t savedOffset, std::vector<Dispatch> &dispatches);
/// Appends Plan::indexCheck, if the plan has one.
void bindIndexCheck(const Program &program, const Call &call, std::vector<Dispatch> &dispatches);

} // namespace recurc::runtime
