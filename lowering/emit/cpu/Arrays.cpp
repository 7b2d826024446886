#include "lowering/emit/cpu/Arrays.h"

#include "lowering/support/Types.h"

#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;

namespace recurc::cpu {
namespace {

/// An array's last axis is padded to a multiple of this many elements: an AVX-512 vector of f32.
constexpr int64_t kPadding = 16;
/// The widest vector in the IR. It is several hardware vectors, so that a sum has several
/// independent accumulators, and is not bound by the latency of one.
constexpr int64_t kVectorBytes = 256;

} // namespace

void Arrays::addAxis(rec::Axis axis, int64_t capacity) {
  order.push_back(axis);
  added = added | rec::AxisSet{axis};
  capacities[axis] = capacity;
}

rec::Axis Arrays::last(rec::AxisSet axes) const {
  for (rec::Axis axis : llvm::reverse(order))
    if (axes.has(axis))
      return axis;
  return kNoAxis;
}

int64_t Arrays::extent(rec::Axis axis, rec::AxisSet of) const {
  return axis == last(of) ? llvm::alignTo(capacities[axis], kPadding) : capacities[axis];
}

Array Arrays::allocate(rec::AxisSet axes) {
  Array array{static_cast<int64_t>(used), active(axes)};
  uint64_t elements = 1;
  for (rec::Axis axis : array.axes.list())
    elements = llvm::SaturatingMultiply<uint64_t>(elements, extent(axis, axes));
  used = llvm::SaturatingAdd<uint64_t>(used, std::max<uint64_t>(elements, kPadding));
  return array;
}

int64_t Arrays::bytes() const {
  // The cap keeps the product from overflowing. The caller refuses any size near it.
  return static_cast<int64_t>(std::min<uint64_t>(used, uint64_t{1} << 56)) * bytesOf(real);
}

int64_t Arrays::lanesAlong(rec::Axis axis) const {
  return std::gcd<int64_t>(extent(axis, {axis}), kVectorBytes / bytesOf(real));
}

void Arrays::forEach(rec::AxisSet axes, rec::Axis vectorAxis,
                     function_ref<void(const Point &)> body, Point outer) {
  const auto *axis = llvm::find_if(order, [&](rec::Axis x) { return axes.has(x); });
  if (axis == order.end())
    return body(outer);
  bool isVector = *axis == vectorAxis;
  if (isVector) {
    outer.vectorAxis = vectorAxis;
    outer.lanes = lanesAlong(vectorAxis);
  }
  b.loop(b.i64(0), count(*axis), isVector ? outer.lanes : 1, [&](Value index) {
    forEach(axes - rec::AxisSet{*axis}, vectorAxis, body, outer.with(*axis, index));
  });
}

Value Arrays::address(const Array &array, const Point &point) {
  Value index = b.i64(0);
  for (rec::Axis axis : order)
    if (array.axes.has(axis))
      index = b.add(b.mul(index, extent(axis, array.axes)), point.index[axis]);
  return b.element(scratch, real, b.add(index, array.offset));
}

Value Arrays::broadcast(Value scalar, const Point &point) {
  return b.make<vector::BroadcastOp>(VectorType::get(point.lanes, scalar.getType()), scalar);
}

Value Arrays::load(const Array &array, const Point &point) {
  if (point.vectorAxis == kNoAxis || !array.axes.has(point.vectorAxis))
    return broadcast(b.make<LLVM::LoadOp>(real, address(array, point)), point);
  return b.make<LLVM::LoadOp>(VectorType::get(point.lanes, real), address(array, point),
                              bytesOf(real));
}

void Arrays::store(Value vector, const Array &array, const Point &point) {
  if (point.lanes == 1)
    vector = b.make<vector::ExtractOp>(vector, int64_t{0});
  LLVM::StoreOp::create(b, vector, address(array, point), bytesOf(real));
}

Value Arrays::splat(double number, const Point &point) {
  return broadcast(b.real(number, real), point);
}

Value Arrays::laneIndices(const Point &point) {
  auto steps = llvm::to_vector(llvm::seq<int32_t>(static_cast<int32_t>(point.lanes)));
  Value first = broadcast(b.narrow(point.index[point.vectorAxis]), point);
  return b.add(first, b.make<arith::ConstantOp>(b.getI32VectorAttr(steps)));
}

Value Arrays::maskTail(Value vector, double filler, const Point &point) {
  rec::Axis axis = point.vectorAxis;
  if (axis == kNoAxis || (!counts[axis] && capacities[axis] % point.lanes == 0))
    return vector;
  Value limit = broadcast(b.narrow(count(axis)), point);
  Value isInside = b.less(laneIndices(point), limit);
  return b.select(isInside, vector, splat(filler, point));
}

} // namespace recurc::cpu
