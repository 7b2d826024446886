// A thread's instructions on an NVIDIA chip. The files are named after the groups below.
#pragma once

#include "lowering/target/thread/Thread.h"

#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

namespace recurc::distribute {

/// How an instruction is ordered against its neighbours.
enum class Effect { None, Ordered, Memory };

/// "{$first, $first+1, ...}"
std::string operandList(int first, int count);

class PtxThread : public Thread {
public:
  using Thread::lower;
  using Thread::Thread;

  // Instructions.cpp
  mlir::FailureOr<mlir::Operation *> lowerOwn(mlir::Operation *op) override;
  Registers lower(tile::LoadOp op) override;
  void lower(tile::StoreOp op) override;
  void lower(tile::PrefetchOp op) override;
  // Matrix.cpp
  Registers lower(tile::MmaOp op) override;
  void lower(tile::InvertOp op) override;
  // Roles.cpp
  void syncWarp() override;

private:
  // Instructions.cpp
  /// One PTX instruction. Results come first among its operands, then `inputs`; `updated` are
  /// results that start from these values. It is for what NVVM has no op for, and for `ldmatrix`
  /// and `cvt`, whose ops let LLVM move them in ways that make some kernels spill more.
  Registers ptx(const llvm::Twine &text, mlir::TypeRange results, mlir::ValueRange inputs,
                Effect effect, mlir::ValueRange updated = {});
  Value packPair(Value low, Value high, mlir::Type type) override;
  /// x · y + addend, for both halves of words of bf16.
  Value fusePairs(Value x, Value y, Value addend);
  void lower(tile::AnyNotFiniteOp op);
  Value multiplyPairs(Value x, Value y) override;
  Value largerMagnitudes(Value x, Value y) override;
  Value widenF16(Value word, int half) override;
  Registers asOperand(llvm::ArrayRef<Value> values, mlir::Type type) override {
    return toWords(values, type);
  }
  Registers fromOperand(llvm::ArrayRef<Value> operand, mlir::Type type) override {
    return fromWords(operand, type, 2 * operand.size());
  }
  Value opaque(Value x) override { return ptx("", {}, {}, Effect::Ordered, x)[0]; }
  /// Reports the op unless `isOffered`, and returns that.
  bool require(bool isOffered, mlir::Operation *op, llvm::StringRef what);
  Registers loadGlobal(Value address, Value isInside, int bytes) override;
  void addGlobal(tile::WriteOp op, Value address, Value isInside,
                 llvm::ArrayRef<Value> words) override;
  void storeGlobal(Value address, Value isInside, llvm::ArrayRef<Value> words, int bytes) override;
  /// `warpRow` is the first row of the fragment that this warp holds.
  Value fragmentAddress(Value buffer, Value column, bool isTransposed, Value warpRow,
                        bool isRightOperand = false);
  /// The same for f32: the address of the thread's first element.
  Value elementAddress(Value buffer, Value column, bool isTransposed, Value warpRow);
  Value firstRowOfWarp(LayoutAttr fragment);
  /// The 16 by 16 block at (row, column) of a fragment; with `isTransposed`, the fragment's rows
  /// are the buffer's columns. It gives 4 words of 16-bit pairs, or 8 f32 values.
  /// `isRightOperand` changes only which registers the words land in.
  Registers loadBlock(Value buffer, Value firstColumn, bool isTransposed, Value warpRow, int row,
                      int column, bool isRightOperand = false);
  /// Stores the 8 values of such a block to a buffer of f32.
  void storeBlock(Value buffer, int row, int column, llvm::ArrayRef<Value> values);

  // Copies.cpp
  void lower(tile::FetchOp op);
  void lower(tile::FetchMappedOp op);
  void lower(tile::ShareOp op);
  void lower(tile::SendMappedOp op);
  void lower(tile::DrainOp op);
  void lower(tile::RequestOp op);
  void lower(tile::CollectOp op);
  void lower(tile::ReceiveOp op);
  /// Starts to copy the first `present` of `bytes`, and zeros for the rest.
  void copyAsync(Value to, Value from, int bytes, Value present);
  /// Where a thread keeps one of its runs of a requested tile.
  Value ownRun(Value buffer, size_t run, int bytes);

  // Matrix.cpp
  void lower(tile::DotOp op);
  void lower(tile::FenceOp op);
  void lower(tile::CommitOp op);
  void lower(tile::WaitOp op);
  Registers warpgroupProduct(tile::MmaOp op);
  void multiplyBlock(tile::Atom atom, mlir::Type element, llvm::ArrayRef<Value> left,
                     llvm::ArrayRef<Value> right, llvm::MutableArrayRef<Value> sums);
  /// The low word of the `wgmma` descriptor of a buffer's start.
  Value descriptorStart(Value buffer, bool isOverRows);
  /// The descriptor of the 16 rows or columns from `k` on, along the axis that is summed.
  Value descriptor(Value buffer, Value start, bool isOverRows, int k);
  void pin(mlir::ValueRange tiles, mlir::ValueRange results);

  // Roles.cpp
  void lower(tile::InitOp op);
  void lower(tile::ArriveOp op);
  void lower(tile::AwaitOp op);
  void lower(tile::BarrierOp op);
  void lower(tile::ProxyFenceOp op);
  void lower(tile::FollowOp op);
  mlir::Operation *branchToRoles(tile::RolesOp op);
  /// Orders earlier loads and stores of shared memory before later accesses by TMA and `wgmma`.
  void fenceAsyncProxy();
  Value elect();
  /// The address of the same byte of shared memory in the other block of the cluster.
  Value inOtherBlock(Value address);
  Value barrierAddress(tile::RingAttr ring, Value step);
};

} // namespace recurc::distribute
