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
/// A ring's offset until `tile-allocate` gives it one.
inline constexpr int kNoOffset = -1;
inline constexpr int kMbarrierBytes = 8;
/// The hardware has 16 barriers for a block, and `__syncthreads()` takes barrier 0.
inline constexpr int kLastBarrierId = 15;

/// The levels of magnitude that `tile.watch` tells apart.
inline constexpr int kWatchLevels = 16;

/// On a kernel in program order: its roles, as an array of RoleAttr.
inline constexpr llvm::StringLiteral kRolesAttribute = "tile.roles";
/// On an op of such a kernel: the name of the role that runs it.
inline constexpr llvm::StringLiteral kRoleAttribute = "tile.role";
/// On a kernel: the bytes of shared memory that it takes, as an i64.
inline constexpr llvm::StringLiteral kSharedBytesAttribute = "tile.shared_bytes";
/// On a kernel whose buffers may *overflow* from shared memory into device memory: the number of
/// the argument that points to that memory, as an i64. `tile-allocate` then writes the bytes that
/// each block takes of it. Offsets from kSharedBytesAttribute on lie there.
inline constexpr llvm::StringLiteral kOverflowArgumentAttribute = "tile.overflow_argument";
inline constexpr llvm::StringLiteral kOverflowBytesAttribute = "tile.overflow_bytes";
/// On a kernel in which zero times a NaN or an infinity is zero within a `tile.mma`.
/// No tensor core computes that, so its products take f32, and are loops of multiply-adds. Its
/// roles are merged.
inline constexpr llvm::StringLiteral kCarefulAttribute = "tile.careful";
/// On a kernel that is short of registers: addresses and coordinates are computed where they are
/// used. LLVM would otherwise hoist them out of loops, and ptxas would spill them.
inline constexpr llvm::StringLiteral kSaveRegistersAttribute = "tile.save_registers";
/// On a kernel whose threads each access many rows of a tensor in a loop: each row's address is the
/// last one plus the stride. LLVM would otherwise keep a multiple of the stride for every row and
/// tensor in registers.
inline constexpr llvm::StringLiteral kStepAddressesAttribute = "tile.step_addresses";
/// On a kernel with many unrolled accesses to views of shared memory: the constants in their
/// offsets become immediates, so that accesses which differ only by constants share one register.
/// LLVM would instead turn many of those sums into bitwise ors, which each take a register.
inline constexpr llvm::StringLiteral kFoldOffsetsAttribute = "tile.fold_offsets";

/// An axis of a tile or a buffer, and the number of elements along it.
struct Extent {
  mlir::StringAttr axis;
  int size = 1;

  bool operator==(const Extent &) const = default;
};
using Shape = llvm::SmallVector<Extent, 2>;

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

/// Whether it is a tile, with or without a layout.
bool isTile(mlir::Type type);
/// Of a tile, in the order of its dimensions, or of a buffer, rows first. It leaves out the axes
/// that a buffer lacks.
Shape shapeOf(mlir::Type type);
/// Zero for an axis that the shape lacks.
int sizeAlong(llvm::ArrayRef<Extent> shape, mlir::StringAttr axis);
/// Of a tile or a buffer.
mlir::Type elementOf(mlir::Type type);

/// Null for what is not a tile, or has no layout yet.
LayoutAttr layoutOf(mlir::Type type);
inline bool lacksLayout(mlir::Type type) { return isTile(type) && !layoutOf(type); }
inline LayoutAttr layoutOf(mlir::Value value) { return layoutOf(value.getType()); }

} // namespace recurc::tile

#define GET_OP_CLASSES
#include "dialect/tile/TileOps.h.inc"
