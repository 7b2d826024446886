// A thread's instructions on Vulkan. A warp is 32 threads in a row, whatever a subgroup is.
// Memory is reached through the pointer ops of the LLVM dialect, as it is for PTX.
#pragma once

#include "lowering/target/thread/Thread.h"

#include "mlir/Dialect/SPIRV/IR/SPIRVOps.h"

namespace recurc::distribute {

/// Sixteen zero bytes in device memory, which a load takes in place of what is out of bounds.
inline constexpr llvm::StringLiteral kZerosSymbol = "zeros";

/// It orders the accesses to shared memory, and with `overflows` those to device memory too.
void createBarrier(mlir::ImplicitLocOpBuilder &b, mlir::spirv::Scope scope, bool overflows);

class SpirvThread : public Thread {
public:
  SpirvThread(mlir::gpu::GPUFuncOp kernel, const Target &target);
  using Thread::lower;

  // SpirvThread.cpp
  void syncWarp() override;
  mlir::FailureOr<mlir::Operation *> lowerOwn(mlir::Operation *op) override;
  void lower(tile::AnyNotFiniteOp op);
  // Products.cpp
  Registers lower(tile::MmaOp op) override;
  Registers lower(tile::DotOp dot);
  /// The body of compileMatrixProbe's kernel.
  void probeMatrices(mlir::Type element, Value output);

private:
  using Use = mlir::spirv::CooperativeMatrixUseKHR;

  // SpirvThread.cpp
  Value packPair(Value low, Value high, mlir::Type type) override;
  Value widenF16(Value word, int half) override;
  Registers asOperand(llvm::ArrayRef<Value> values, mlir::Type) override {
    return Registers(values);
  }
  /// An operand is only rounded when it is multiplied, so this rounds it too.
  Registers fromOperand(llvm::ArrayRef<Value> operand, mlir::Type type) override {
    return fromWords(toWords(operand, type), type, operand.size());
  }
  Registers loadGlobal(Value address, Value isInside, int bytes) override;
  void storeGlobal(Value address, Value isInside, llvm::ArrayRef<Value> words, int bytes) override;
  void addGlobal(tile::WriteOp op, Value address, Value isInside,
                 llvm::ArrayRef<Value> words) override;
  Registers shuffle(llvm::ArrayRef<Value> values, Value source, int reach) override;
  Registers shuffleXor(llvm::ArrayRef<Value> values, int lanes) override;
  /// An address in the shared memory that the target reserves.
  Value reservedAddress(Value offset) { return sharedAddress(b.sub(offset, target.reservedBytes)); }

  // Products.cpp
  /// The block of 16 by 16 whose corner is at `kept` along the axis that the product keeps, and at
  /// `summed` along the other.
  Value loadBlock(const Stored &operand, Value kept, int summed, Use use);
  Registers multiplyCooperatively(tile::MmaOp op, Registers sums);
  Value loadMatrix(Value pointer, int pitchBytes, mlir::Type element, Use use, bool isColumnMajor);
  /// Between a fragment's block of eight registers and a cooperative matrix.
  Value toMatrix(llvm::ArrayRef<Value> block, mlir::Type element, Use use);
  Registers fromMatrix(Value matrix);
  /// Where a pair of a block's registers lies in the warp's reserved memory; -1 is the block's
  /// start.
  Value passage(int pair, mlir::Type element);
  Value passThrough(llvm::ArrayRef<Value> block, mlir::Type element, Use use);
};

} // namespace recurc::distribute
