// One thread's view of a tile kernel. The methods that take a tile op emit what the thread does
// for it; their files are named after the groups below.
#pragma once

#include "dialect/tile/TileOps.h"
#include "lowering/Code.h"
#include "lowering/gpu/Target.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"

namespace recurc::distribute {

using mlir::StringAttr;
using mlir::Value;
using tile::BufferType;
using tile::LayoutAttr;

/// A tile's registers in the order of its layout. 16-bit elements come as an i32 for each pair.
using Registers = Code::Values;

inline constexpr llvm::StringLiteral kSharedMemorySymbol = "shared_memory";

/// How an instruction is ordered against its neighbours.
enum class Effect { None, Ordered, Memory };

/// Registers that are neighbours in memory, and so move in one access.
struct Run {
  llvm::SmallVector<int> members;
};
llvm::SmallVector<Run> runsOf(LayoutAttr layout, StringAttr axis, int widest);

/// "{$first, $first+1, ...}"
std::string operandList(int first, int count);

class Thread {
public:
  Thread(mlir::gpu::GPUFuncOp kernel, const Target &target);

  Code b;
  llvm::DenseMap<Value, Registers> registers;

  // Thread.cpp
  /// One PTX instruction. Results come first among its operands, then `inputs`; `updated` are
  /// results that start from these values.
  Registers ptx(const llvm::Twine &text, mlir::TypeRange results, mlir::ValueRange inputs,
                Effect effect, mlir::ValueRange updated = {});
  /// The coordinate of the thread's first element.
  Value threadCoordinate(LayoutAttr layout, StringAttr axis);
  /// True in one of the threads that hold the same elements.
  Value isFirstCopy(LayoutAttr layout);
  Value lane() { return b.bitAnd(thread, kWarpSize - 1); }
  /// f32 values as the 32-bit words that store them as `type`, and back.
  Registers toWords(llvm::ArrayRef<Value> values, mlir::Type type);
  Registers fromWords(llvm::ArrayRef<Value> words, mlir::Type type, size_t count);

  // Registers.cpp
  Registers lower(tile::SplatOp op);
  Registers lower(tile::IndexOp op);
  Registers lower(tile::BroadcastOp op);
  Registers lower(tile::RenameOp op) { return registers[op.getInput()]; }
  Registers lower(tile::PackOp op);
  Registers lower(tile::SpliceOp op);
  Registers lower(tile::ExchangeOp op);
  Registers lower(tile::SpreadOp op);
  Registers lower(tile::ReduceOp op);

  // Shared.cpp
  Registers lower(tile::ViewOp op);
  Registers lower(tile::LoadOp op);
  void lower(tile::StoreOp op);
  void lower(tile::InvertOp op);

  // Global.cpp
  Registers lower(tile::ReadOp op);
  void lower(tile::WriteOp op);
  void lower(tile::PrefetchOp op);
  void lower(tile::FetchOp op);
  void lower(tile::FetchMappedOp op);

  // Matrix.cpp
  Registers lower(tile::MmaOp op);
  void lower(tile::FenceOp op);
  void lower(tile::WaitOp op);

  // Roles.cpp
  void lower(tile::SyncOp) { syncWarp(); }
  void lower(tile::InitOp op);
  void lower(tile::ArriveOp op);
  void lower(tile::AwaitOp op);
  /// Moves the regions into branches, which the caller goes on to lower.
  mlir::Operation *branchToRoles(tile::RolesOp op);

  bool isBroken = false;

private:
  Value shuffleXor(Value value, int lanes);
  Value combine(tile::Combiner kind, Value x, Value y);
  Value combineWarps(tile::ReduceOp op, Value value);

  Value sharedAddress(Value offset);
  Value sharedPointer(Value address, int displacement = 0);
  Value addressIn(Value buffer, Value row, Value column);
  /// The pointer to an element that lies a constant distance from the one at `address`.
  Value displaced(BufferType type, Value address, int rows, int columns);
  Registers loadShared(Value pointer, int count, mlir::Type type);
  void storeShared(Value pointer, llvm::ArrayRef<Value> values, mlir::Type type);
  Value fragmentAddress(Value buffer, Value column, bool isTransposed);
  /// The 16 by 16 block at (row, column) of a fragment; with `isTransposed`, the fragment's rows
  /// are the buffer's columns. It gives 4 words of 16-bit pairs, or 8 f32 values.
  Registers loadBlock(Value buffer, Value firstColumn, bool isTransposed, int row, int column);

  /// Calls `access` with the address and predicate of each run.
  void forEachRun(tile::WindowOp window, LayoutAttr layout, int width,
                  llvm::function_ref<void(const Run &, Value address, Value isInside)> access);
  Value isWhollyInside(tile::WindowOp window, LayoutAttr layout);
  /// The words of a run of `bytes`, or zeros.
  Registers loadGlobal(Value address, Value isInside, int bytes);

  Registers warpgroupProduct(tile::MmaOp op);
  void multiplyBlock(tile::MmaOp op, llvm::ArrayRef<Value> left, llvm::ArrayRef<Value> right,
                     llvm::MutableArrayRef<Value> sums);
  void pin(mlir::ValueRange tiles, mlir::ValueRange results);

  void syncWarp();
  Value elect();
  Value barrierAddress(tile::RingAttr ring, Value step);

  const Target &target;
  mlir::gpu::GPUFuncOp kernel;
  Value thread, shared;
};

} // namespace recurc::distribute
