#pragma once

#include "mlir/IR/Location.h"

#include <string>

namespace recurc {

/// Why a form cannot be had, and the op that is in the way.
struct Obstacle {
  mlir::Location location;
  std::string reason;
};

} // namespace recurc
