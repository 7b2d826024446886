#pragma once

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OpImplementation.h"

#include "dialect/rec/RecDialect.h.inc"
#include "dialect/rec/RecEnums.h.inc"

namespace recurc::rec {

/// Which entry along an axis is meant. The default is the current one.
///
/// In a stage that takes spans in parallel, the anchor `span` is the span's first token. Of a
/// tensor with an entry for each span of another length, it picks the entry that has that token.
struct Pick {
  Anchor anchor = Anchor::Current;
  int distance = 0;

  /// Whether it is the same entry wherever the current one is.
  [[nodiscard]] bool isFixed() const { return anchor != Anchor::Current; }
  /// What `next` picks when this entry is the current one.
  [[nodiscard]] Pick then(Pick next) const {
    return next.isFixed() ? next : Pick{anchor, distance + next.distance};
  }
  auto operator<=>(const Pick &) const = default;
  friend llvm::hash_code hash_value(const Pick &x) {
    return llvm::hash_combine(x.anchor, x.distance);
  }
};

inline constexpr Pick kPrevious{Anchor::Current, -1}, kNext{Anchor::Current, 1},
    kFirst{Anchor::First}, kLast{Anchor::Last};

} // namespace recurc::rec

#define GET_ATTRDEF_CLASSES
#include "dialect/rec/RecAttrs.h.inc"
#define GET_OP_CLASSES
#include "dialect/rec/RecOps.h.inc"

namespace recurc::rec {

/// Whether `op` is one of the `arith` and `math` ops that a spec may use.
bool isElementwise(mlir::Operation *op);

bool isListOfNames(mlir::Attribute list);
/// Whether a tensor with these dims has an entry for each span of tokens, as in [B/512, H, K].
bool isPerSpan(mlir::ArrayAttr dims);

/// Marks a function as a stage even outside a plan. The plan dialect defines its value.
inline constexpr llvm::StringLiteral kWorkAttribute = "plan.work";

/// The function's `rec.scan`, `chunk.loop`, `rec.conv` or `rec.total`.
mlir::Operation *findRecurrence(FuncOp func);

} // namespace recurc::rec
