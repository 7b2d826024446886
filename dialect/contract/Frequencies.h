// How often blocks of PTX run. ptxas leaves a branch's code where it lies in a loop, however rare
// the branch is, and `.pragma "frequency N"` makes it move that code away. But the pragma needs PTX
// 9.0, which older drivers refuse. So the compiler writes it as a comment, and the runtime enables
// it for a driver that knows it.
#pragma once

#include <string_view>

namespace recurc {

inline constexpr std::string_view kFrequencyComment = "//pragma \"frequency ",
                                  kFrequencyPragma = ".pragma \"frequency ";

} // namespace recurc
