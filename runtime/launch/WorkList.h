// Takes packed sequences longest first; see kWorkList.
//
// Say 132 SMs scan 32 heads of a row of 32,768 tokens, so that each has 8,000 tokens' work. If one
// document has 8,000 tokens and lies last in the row, its blocks start after 6,000 tokens' time,
// and the call takes 14,000. If they start first, it takes 8,000.
#pragma once

#include "runtime/device/Program.h"

namespace recurc::runtime {

/// If the list would make these dispatches faster, puts the kernel that writes it before them, and
/// gives them its address. That is `offset` bytes into the workspace. It also adds dispatches for a
/// sequence that leads; see kLeastLead. Returns the list's size, or 0.
size_t addWorkList(const Program &program, const Call &call, size_t offset,
                   std::vector<Dispatch> &dispatches);

} // namespace recurc::runtime
