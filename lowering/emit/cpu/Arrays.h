// Values as dense arrays in a thread's scratch memory, and vectorized loops over them.
#pragma once

#include "dialect/rec/Axes.h"
#include "lowering/support/Code.h"

namespace recurc::cpu {

inline constexpr int kAxisCount = rec::kFirstFeature + rec::kMaxFeatures;
inline constexpr rec::Axis kNoAxis = -1;

/// A position in a loop nest: an i64 along each axis, and `lanes` neighbours along one of them.
struct Point {
  std::array<mlir::Value, kAxisCount> index;
  rec::Axis vectorAxis = kNoAxis;
  int64_t lanes = 1;

  [[nodiscard]] Point with(rec::Axis axis, mlir::Value position) const {
    Point moved = *this;
    moved.index[axis] = position;
    return moved;
  }
};

struct Array {
  int64_t offset = 0;
  rec::AxisSet axes;
};

/// Every array lays its axes out in one common order, so the last axis of a loop nest is
/// contiguous in each array that has it. That axis is padded to whole vectors.
class Arrays {
public:
  Arrays(Code &b, mlir::Value scratch, mlir::Type real) : b(b), scratch(scratch), real(real) {}

  /// Appends an axis to the order. Axes that are never added have no place in any array.
  void addAxis(rec::Axis axis, int64_t capacity);
  /// Sets how many entries of an axis are in use from here on.
  void setCount(rec::Axis axis, mlir::Value count) { counts[axis] = count; }
  mlir::Value count(rec::Axis axis) {
    return counts[axis] ? counts[axis] : b.i64(capacities[axis]);
  }
  [[nodiscard]] rec::AxisSet active(rec::AxisSet axes) const { return axes & added; }
  [[nodiscard]] rec::Axis last(rec::AxisSet axes) const;

  Array allocate(rec::AxisSet axes);
  [[nodiscard]] int64_t bytes() const;

  /// Loops over `axes`, with vectors along `vectorAxis` if that is one of them.
  void forEach(rec::AxisSet axes, rec::Axis vectorAxis,
               llvm::function_ref<void(const Point &)> body, Point outer = {});
  /// The lanes of a loop along an axis.
  [[nodiscard]] int64_t lanesAlong(rec::Axis axis) const;

  mlir::Value load(const Array &array, const Point &point);
  void store(mlir::Value vector, const Array &array, const Point &point);
  mlir::Value splat(double number, const Point &point);
  /// Replaces the lanes past the axis's count.
  mlir::Value maskTail(mlir::Value vector, double filler, const Point &point);
  /// 0, 1, ... added to the point's index along its vector axis.
  mlir::Value laneIndices(const Point &point);
  mlir::Value broadcast(mlir::Value scalar, const Point &point);

private:
  mlir::Value address(const Array &array, const Point &point);
  [[nodiscard]] int64_t extent(rec::Axis axis, rec::AxisSet of) const;

  Code &b;
  mlir::Value scratch;
  mlir::Type real;
  llvm::SmallVector<rec::Axis> order;
  rec::AxisSet added;
  std::array<int64_t, kAxisCount> capacities{};
  std::array<mlir::Value, kAxisCount> counts;
  uint64_t used = 0;
};

} // namespace recurc::cpu
