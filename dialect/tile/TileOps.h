#pragma once

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/Dialect/LLVMIR/LLVMTypes.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

#include <numeric>

namespace recurc::tile {

/// The low bits of a thread's number are its lane.
inline constexpr int kLaneBits = 5;
/// A window's size along an axis where no element is outside.
inline constexpr int kUnbounded = -1;

/// One digit of a register's or a thread's number. Without an axis, it moves nowhere.
struct Digit {
  mlir::StringAttr axis;
  int count = 2, stride = 0;

  bool operator==(const Digit &) const = default;
  friend llvm::hash_code hash_value(const Digit &digit) {
    return llvm::hash_combine(digit.axis, digit.count, digit.stride);
  }
};

} // namespace recurc::tile

#include "dialect/tile/TileDialect.h.inc"
#include "dialect/tile/TileEnums.h.inc"
#define GET_ATTRDEF_CLASSES
#include "dialect/tile/TileAttrs.h.inc"
#define GET_TYPEDEF_CLASSES
#include "dialect/tile/TileTypes.h.inc"

namespace recurc::tile {

/// Null for what is not a tile.
LayoutAttr layoutOf(mlir::Type type);
inline LayoutAttr layoutOf(mlir::Value value) { return layoutOf(value.getType()); }

} // namespace recurc::tile

#define GET_OP_CLASSES
#include "dialect/tile/TileOps.h.inc"
