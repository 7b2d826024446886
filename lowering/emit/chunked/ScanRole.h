// The scan role computes every value that has the row axis, and carries the state from chunk to
// chunk. Each warp has 16 rows, and of more than 256 keys a half.
//
// Its tiles are transposed, [row, key] and [row, T]. Every product then has registers on the left
// and a prepared buffer on the right, and its accumulator already has the layout of the next
// product's left operand, so results stay in registers. ProductBatches.h says which products are
// issued together.
#pragma once

#include "lowering/emit/chunked/Role.h"
#include "lowering/schedule/ProductBatches.h"

namespace recurc::emit {

using schedule::Multiplication;

class ScanRole : public Role {
public:
  ScanRole(ChunkedKernel &chunked, Value warp);
  void run();

private:
  //===--- ScanRole.cpp: the loop, its values and its outputs ---===//

  Code::Values step(Value chunk, mlir::ValueRange current);
  [[nodiscard]] bool isInEpilogue(Value value) const {
    return problem.epilogue.values.contains(value);
  }
  bool canDefer(Value value);
  Code::Values resultsOfChunk(llvm::ArrayRef<rec::OutputOp> outputs, mlir::ValueRange current);
  void watchStates(mlir::ValueRange tiles);
  void watchStored(rec::OutputOp output, Value tile);
  void runLaggingEpilogue(Value chunk);
  Value outputTile(Value value, AxisSet has);
  Value twist(rec::TwistOp op);
  Value isAtSpanEdge();
  void saveSpanStates(mlir::ValueRange states);
  void sendState(rec::OutputOp output, Value tile);
  void writeDeferred();
  void writeTokens(rec::OutputOp output, Value tile);
  void inFirstPart(llvm::function_ref<void()> body);
  void writeOnce(rec::OutputOp output, Value tile);
  Value produce(Value value, LayoutAttr layout) override;
  bool vanishesOnPadding(Value value, Axis axis) override;
  LayoutAttr layoutFor(AxisSet has) override;
  size_t scopeFor(Value value) override;

  //===--- ScanProducts.cpp ---===//

  /// A product's left operand: one tile or its two parts, and any scales of its rows.
  struct Left {
    Code::Values parts;
    RangeScales scales;
  };
  /// A product that is about to be issued, and which of the batch's accumulators it adds to.
  struct Ready {
    Multiplication multiplication;
    /// The left operand as it is computed, in f32, or as it is stored.
    Value tile;
    size_t accumulator = 0;
    Left left;
  };

  void issueBatches();
  void issue(llvm::ArrayRef<Multiplication> products);
  void issueParts(llvm::ArrayRef<Ready> batch, llvm::ArrayRef<size_t> parts,
                  llvm::MutableArrayRef<Value> sums);
  Value leftTile(const Product &product, Axis along);
  Left leftOperand(Value tile, Axis along);
  /// The buffer of each of its parts.
  Code::Values rightOperand(const Multiplication &multiplication);
  Value addKeyParts(Value read);
  LayoutAttr resultLayout(const Multiplication &x);
  Value rescale(Value tile, const Product &product, const Left &left, Value RangeScales::*which);
  [[nodiscard]] bool worksWhileWaiting() const;
  void emitWhileWaiting(int batch);
  [[nodiscard]] bool decaysWhileWaiting() const;
  [[nodiscard]] bool decaysFirst() const;
  void decayWhileWaiting();
  void pin(mlir::ValueRange tiles);

  //===--- Care.cpp ---===//

  Value fuseProduct(Value value, LayoutAttr layout);
  bool guards(const Product &product);
  bool corrects(const Product &product);
  bool isTestedLater(Value result);
  /// These find `needsCare`. What they leave `untested` is tested once the last batch has started.
  void test(mlir::ValueRange tiles);
  void testOperands(llvm::MutableArrayRef<Ready> batch, llvm::MutableArrayRef<Value> sums);
  void loadAlarm();
  /// Returns the new sum, and takes the entries that are not finite out of the tile.
  Value guard(const Product &product, Value &tile, Value sum);
  Value multiplyInWarp(const Multiplication &x, Value left, Value buffer, Value sum);
  /// `corrected` if an inverse is large, and otherwise `plain`.
  Value whereLarge(Value corrected, Value plain, bool isForEachToken);
  Value correct(const Multiplication &x, Value tile, Value sum);
  Value correctWrite(const Multiplication &x);
  Value multiplyWithCare(const Multiplication &x);
  llvm::DenseSet<Value> findChanged();
  /// Writes the warp's mark, if the stage has such a buffer. See schedule/Marks.h.
  void markHead(mlir::ValueRange finalStates);
  /// The tiles of `emitResults`, which it emits once for the plain products and once with care.
  Code::Values withCare(llvm::function_ref<Code::Values()> emitResults);

  chunk::LoopOp loop;
  Value firstRow;
  /// The tensor-core fragments [row, key] and [row, T].
  LayoutAttr byKey, byToken;
  /// The outputs that are sums over tokens.
  llvm::SmallVector<rec::OutputOp> summed;
  /// The outputs that are written while the next chunk's products run, and their tiles until then.
  llvm::SmallVector<rec::OutputOp> deferred;
  Code::Values unwritten;
  const schedule::ProductBatches batches{problem, schedule.isStacked};
  /// By its result: each product's left operand, and what its accumulator holds after its batch.
  struct Issued {
    Left left;
    Value sum;
  };
  llvm::DenseMap<Value, Issued> issued;
  /// An i1 that says whether the chunk takes the careful path, or null if there is none, and the
  /// tiles that have yet to go into it.
  Value needsCare;
  Code::Values untested;
  bool isSavingSpanStates = false;
};

} // namespace recurc::emit
