#pragma once

#include "mlir/IR/Location.h"

#include <string>

namespace recurc {

/// Why a recurrence cannot take some form, and the location of the op that prevents it.
struct Obstacle {
  mlir::Location location;
  std::string reason;
};

/// "file:line:column: text", or the start of `file` where the location has no line.
inline std::string located(mlir::Location location, const std::string &file,
                           const std::string &text) {
  auto place = location->findInstanceOf<mlir::FileLineColLoc>();
  if (!place || place.getLine() == 0)
    return file + ":1:1: " + text;
  return place.getFilename().str() + ":" + std::to_string(place.getLine()) + ":" +
         std::to_string(place.getColumn()) + ": " + text;
}

} // namespace recurc
