// Which named axes index each value of a `rec.func`.
#pragma once

#include "dialect/rec/RecOps.h"

#include <bit>

namespace recurc::rec {

/// An axis of one function: these four, then its features in the order of their declaration.
using Axis = int;
inline constexpr Axis kBatch = 0, kTime = 1, kSource = 2, kHead = 3, kFirstFeature = 4;
inline constexpr int kMaxFeatures = 16;

class AxisSet {
public:
  constexpr AxisSet() = default;
  constexpr AxisSet(std::initializer_list<Axis> axes) {
    for (Axis axis : axes)
      bits |= 1U << axis;
  }

  [[nodiscard]] bool has(Axis axis) const { return (bits >> axis & 1) != 0; }
  [[nodiscard]] bool empty() const { return bits == 0; }
  [[nodiscard]] int size() const { return std::popcount(bits); }
  [[nodiscard]] bool within(AxisSet other) const { return (*this - other).empty(); }
  [[nodiscard]] AxisSet features() const { return *this - AxisSet{kBatch, kTime, kSource, kHead}; }
  [[nodiscard]] llvm::SmallVector<Axis> list() const {
    llvm::SmallVector<Axis> axes;
    for (uint32_t rest = bits; rest != 0; rest &= rest - 1)
      axes.push_back(std::countr_zero(rest));
    return axes;
  }

  AxisSet operator|(AxisSet other) const { return fromBits(bits | other.bits); }
  AxisSet operator&(AxisSet other) const { return fromBits(bits & other.bits); }
  AxisSet operator-(AxisSet other) const { return fromBits(bits & ~other.bits); }
  bool operator==(const AxisSet &) const = default;
  auto operator<=>(const AxisSet &) const = default;

private:
  static AxisSet fromBits(uint32_t bits) {
    AxisSet set;
    set.bits = bits;
    return set;
  }

  uint32_t bits = 0;
};

/// Infers axes on demand, so it also serves values that a pass has just created.
class AxisAnalysis {
public:
  explicit AxisAnalysis(FuncOp func);

  AxisSet of(mlir::Value value);
  /// The axes of a tensor's value, or the feature axes that a loop lists for a state. The value
  /// lacks an axis along which it is the same for a whole block or strip, or has one entry.
  [[nodiscard]] AxisSet of(mlir::ArrayAttr dimsOrNames) const;

  /// Whether the value has more than one feature axis.
  bool isMatrix(mlir::Value value) { return of(value).features().size() > 1; }

  /// The axis that a contraction or a reduction removes. Other ops have none.
  [[nodiscard]] AxisSet summedBy(mlir::Operation *op) const;
  /// The axes that the op names. It sums, counts or moves data along those.
  [[nodiscard]] AxisSet namedBy(mlir::Operation *op) const;
  /// The axes of an op's operands and results together, and those of the tensor that it writes.
  AxisSet touchedBy(mlir::Operation *op);

  [[nodiscard]] std::optional<Axis> find(llvm::StringRef name) const;
  /// For a name that the verifier has accepted.
  [[nodiscard]] Axis axis(llvm::StringRef name) const;
  [[nodiscard]] llvm::StringRef name(Axis axis) const { return names[axis]; }
  /// The size of a feature axis, or the heads of a strip.
  [[nodiscard]] int64_t size(Axis axis) const {
    return axis == kHead ? strip : sizes[axis - kFirstFeature];
  }
  /// What a kernel's tiles may vary along, beside tokens: the features, and a strip's heads.
  [[nodiscard]] AxisSet tiled() const {
    return allFeatures() | (strip > 1 ? AxisSet{kHead} : AxisSet());
  }
  [[nodiscard]] AxisSet allFeatures() const;
  /// As "[T, K]".
  [[nodiscard]] std::string describe(AxisSet axes) const;

private:
  AxisSet infer(mlir::Value value);

  llvm::SmallVector<llvm::StringRef> names;
  llvm::ArrayRef<int64_t> sizes;
  int strip;
  llvm::DenseMap<mlir::Value, AxisSet> known;
};

} // namespace recurc::rec
