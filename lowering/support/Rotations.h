// The rotations that a chunked kernel computes for itself, so that turned keys never pass through
// memory. Their angles do, since those usually are a running sum over all earlier tokens.
#pragma once

#include "dialect/rec/Axes.h"

namespace recurc {

/// The part of a rotation's angle that the kernel reads from memory: the angle itself, or what it
/// wraps. A kernel that sees the wrap knows that the angle is small, and takes a faster sine.
inline mlir::Value storedAngleOf(rec::RotateOp rotation) {
  auto wrap = rotation.getAngle().getDefiningOp<rec::WrapOp>();
  return wrap ? wrap.getInput() : rotation.getAngle();
}

/// Whether it turns a token's vector along the key axis, by that token's vector of angles.
inline bool isRotationOfKeys(rec::RotateOp rotation, rec::Axis key, rec::AxisAnalysis &axes) {
  rec::AxisSet angle = axes.of(rotation.getAngle());
  return axes.axis(rotation.getAlong()) == key &&
         axes.of(rotation.getInput()).features() == rec::AxisSet{key} && angle.has(rec::kTime) &&
         angle.features() == rec::AxisSet{axes.axis(rotation.getAngleAxis())};
}

/// The same in a stage, where the angles must also be an input.
inline bool turnsKeys(rec::RotateOp rotation, rec::Axis key, rec::AxisAnalysis &axes) {
  return isRotationOfKeys(rotation, key, axes) &&
         storedAngleOf(rotation).getDefiningOp<rec::InputOp>();
}

} // namespace recurc
