// One thread's view of a tile kernel. The methods that take a tile op emit what the thread does
// for it; their files are named after the groups below. A back end supplies the instructions.
#pragma once

#include "dialect/tile/TileOps.h"
#include "lowering/support/Code.h"
#include "lowering/target/Target.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"

namespace recurc::distribute {

using mlir::StringAttr;
using mlir::Value;
using tile::BufferType;
using tile::LayoutAttr;

/// A tile's registers in the order of its layout. A back end may pack those of a 16-bit tile.
using Registers = Code::Values;

inline constexpr llvm::StringLiteral kSharedMemorySymbol = "shared_memory";
inline constexpr unsigned kSharedSpace = 3;
/// The columns of a panel that is not swizzled. Each block of 16 by 16 is then contiguous.
inline constexpr int kPlainPanelColumns = 16;

/// Registers that are neighbours in memory, and so move in one access.
struct Run {
  llvm::SmallVector<int> members;
};
llvm::SmallVector<Run> runsOf(LayoutAttr layout, StringAttr axis, int widest);

/// The lanes that share a row of a fragment.
inline constexpr int kQuad = 4;

/// A thread's registers of a fragment, by its own rows and its own columns.
struct Grid {
  explicit Grid(Value tile) : Grid(tile::layoutOf(tile)) {}
  explicit Grid(LayoutAttr layout)
      : rows(layout.rowsPerWarp() / 8), columns(layout.extent(layout.columnAxis()) / kQuad) {}

  [[nodiscard]] int at(int row, int column) const {
    return row / 2 * 2 * columns + column / 2 * 4 + row % 2 * 2 + column % 2;
  }

  int rows, columns;
};

class Thread {
public:
  Thread(mlir::gpu::GPUFuncOp kernel, const Target &target);
  virtual ~Thread() = default;

  Code b;
  llvm::DenseMap<Value, Registers> registers;

  // Thread.cpp
  /// The coordinate of the thread's first element.
  Value threadCoordinate(LayoutAttr layout, StringAttr axis);
  /// True in one of the threads that hold the same elements.
  Value isFirstCopy(LayoutAttr layout);
  Value lane() { return b.bitAnd(thread, kWarpSize - 1); }
  /// While `lower` runs, the thread's number is one that only this block knows. Addresses and
  /// indices that follow from it then stay in the block, instead of being hoisted out and keeping
  /// registers.
  void withoutHoisting(mlir::Block *block, llvm::function_ref<void()> lower);
  /// f32 values as the 32-bit words that store them as `type`, and back.
  Registers toWords(llvm::ArrayRef<Value> values, mlir::Type type);
  Registers fromWords(llvm::ArrayRef<Value> words, mlir::Type type, size_t count);

  // Registers.cpp
  Registers lower(tile::SplatOp op);
  Registers lower(tile::IndexOp op);
  Registers lower(tile::BroadcastOp op);
  Registers lower(tile::RenameOp op) { return registers[op.getInput()]; }
  Registers lower(tile::PackOp op);
  Registers lower(tile::UnpackOp op) { return valuesOf(op.getInput()); }
  Registers lower(tile::SpliceOp op);
  Registers lower(tile::ExchangeOp op);
  Registers lower(tile::SpreadOp op);
  Registers lower(tile::ReduceOp op);

  // Shared.cpp
  Registers lower(tile::AllocOp op);
  Registers lower(tile::SlotOp op);
  Registers lower(tile::AliasOp op) { return registers[op.getBuffer()]; }
  Registers lower(tile::ColumnsOp op);
  Registers lower(tile::ViewOp op);
  virtual Registers lower(tile::LoadOp op);
  Registers lower(tile::GatherOp op);
  virtual void lower(tile::StoreOp op);
  virtual void lower(tile::InvertOp op);

  // Global.cpp
  Registers lower(tile::ReadOp op);
  void lower(tile::WriteOp op);
  void lower(tile::WatchOp op);

  // MultiplyAdds.cpp
  /// See tile::kCarefulAttribute.
  [[nodiscard]] bool isCareful() const { return kernel->hasAttr(tile::kCarefulAttribute); }
  Registers multiplyInLoops(tile::MmaOp op);

  // The back end.
  virtual Registers lower(tile::MmaOp op) = 0;
  virtual void lower(tile::PrefetchOp) {}
  void lower(tile::SyncOp) { syncWarp(); }
  virtual void syncWarp() = 0;
  /// An op that only some back ends have. Returns an op whose regions the caller goes on to lower,
  /// or null.
  virtual mlir::FailureOr<mlir::Operation *> lowerOwn(mlir::Operation *) { return mlir::failure(); }

  bool isBroken = false;

protected:
  virtual Value packPair(Value low, Value high, mlir::Type type) = 0;
  /// The rounded products of two words of bf16, half by half. Null without such an instruction.
  virtual Value multiplyPairs(Value, Value) { return {}; }
  /// The larger magnitudes of two words of f16, half by half. A NaN is larger than any number.
  virtual Value largerMagnitudes(Value x, Value y);
  virtual Value widenF16(Value word, int half) = 0;
  /// The registers of a 16-bit tile.
  virtual Registers asOperand(llvm::ArrayRef<Value> values, mlir::Type type) = 0;
  /// The inverse of `asOperand`: the f32 values in the registers of a 16-bit tile.
  virtual Registers fromOperand(llvm::ArrayRef<Value> operand, mlir::Type type) = 0;
  /// The same i32 or pointer, such that no arithmetic before or after it moves across this point.
  virtual Value opaque(Value x) { return x; }
  /// The words of a run of `bytes`, or zeros.
  virtual Registers loadGlobal(Value address, Value isInside, int bytes) = 0;
  virtual void addGlobal(tile::WriteOp op, Value address, Value isInside,
                         llvm::ArrayRef<Value> words) = 0;
  virtual void storeGlobal(Value address, Value isInside, llvm::ArrayRef<Value> words,
                           int bytes) = 0;
  /// Each value as the warp's lane `source` has it. The two lanes differ only in the bits of
  /// `reach`.
  virtual Registers shuffle(llvm::ArrayRef<Value> values, Value source, int reach);
  virtual Registers shuffleXor(llvm::ArrayRef<Value> values, int lanes);

  /// An external array without a size, which is how PTX names the dynamic shared memory.
  void declare(llvm::StringRef symbol, unsigned addressSpace);
  /// A tile's elements, with 16-bit ones widened to f32.
  Registers valuesOf(Value tile);
  /// `opaque(x)` in a kernel that asks for it by tile::kSaveRegistersAttribute, and otherwise x.
  Value pinned(Value x);
  Value combine(tile::Combiner kind, Value x, Value y);
  void combineWarps(tile::ReduceOp op, llvm::MutableArrayRef<Value> values);

  /// Whether the panels of a matrix without a pitch are swizzled. Otherwise they are plain, as they
  /// must be where they may overflow.
  [[nodiscard]] bool swizzles() const {
    return !target.vulkan && !kernel->hasAttr(tile::kOverflowArgumentAttribute);
  }
  /// Whether some of the kernel's buffers lie in device memory.
  [[nodiscard]] bool overflows() const { return kernel->hasAttr(tile::kOverflowBytesAttribute); }
  Value sharedAddress(Value offset);
  Value sharedPointer(Value address, int displacement = 0);
  /// `sharedPointer`, with the address's own constants moved into the displacement in a kernel that
  /// asks for it by tile::kFoldOffsetsAttribute.
  Value foldedPointer(Value address, int displacement);
  Value addressOf(Value buffer) { return pinned(registers[buffer][0]); }
  Value addressIn(Value buffer, Value row, Value column);
  /// The pointer to an element that lies a constant distance from the one at `address`.
  Value displaced(Value buffer, Value address, int rows, int columns);
  /// Inverts each block of this side on the diagonal of the op's buffer, and leaves the rest alone.
  void invertDiagonalBlocks(tile::InvertOp op, int side);
  Registers loadRun(Value pointer, int count, mlir::Type type);
  void storeRun(Value pointer, llvm::ArrayRef<Value> values, mlir::Type type);

  Value multiplyAdd(Value x, Value y, Value addend);
  Registers addendOf(tile::MmaOp op);
  /// An operand that a product reads from a buffer, from this column on.
  struct Stored {
    Value buffer, column;
    /// Whether the product sums over the buffer's rows.
    bool isOverRows = false;
  };
  /// Empty for a tile, unless that has just been loaded.
  std::optional<Stored> findStored(tile::MmaOp op, Value operand);
  Registers multiplyBuffers(tile::MmaOp op, const Stored &left, const Stored &right);
  Registers multiplyByRows(tile::MmaOp op, const Stored &stored, const Registers &addend);
  Registers multiplyByColumns(tile::MmaOp op, const Stored &stored, const Registers &addend);
  /// The buffer's entries of one row, in the columns that this thread has in a fragment.
  Registers ownColumns(const Stored &operand, Value row, int columns);
  /// Gives each of the four lanes that share a row the total of their sums.
  void addAcrossQuad(llvm::MutableArrayRef<Value> sums);

  /// Calls `access` with the address and predicate of each run.
  void forEachRun(tile::WindowOp window, LayoutAttr layout, int width,
                  llvm::function_ref<void(const Run &, Value address, Value isInside)> access);
  /// The elements along the vector axis, from the thread's first to the window's end.
  Value remaining(tile::WindowOp window, LayoutAttr layout);
  Value isWhollyInside(tile::WindowOp window, LayoutAttr layout);

  const Target &target;
  mlir::gpu::GPUFuncOp kernel;
  Value thread, shared;

private:
  /// The word that holds two values in 16 bits.
  Value wordOf(Value low, Value high, mlir::Type type);

  /// The word and the type that a pair of values was widened from.
  llvm::DenseMap<std::pair<Value, Value>, std::pair<Value, mlir::Type>> widened;
};

} // namespace recurc::distribute
