// The order of the products in a chunked kernel's scan.
//
// Products are issued in *batches*. Those of one batch do not need one another's results, except as
// an accumulator, so with `wgmma` they share one fence, one commit and one wait. For the delta
// rule:
//
//     batch 1   R = (a ⊙ prefix f) S
//     batch 2   U = inverse · (X − R)
//     batch 3   O = (q ⊙ prefix f) S + pair(q, k) U,   S ← total f ⊙ S + (k ⊙ suffix f)ᵀ U
#pragma once

#include "lowering/schedule/ChunkProblem.h"

namespace recurc::schedule {

/// A product, with the addition that it absorbs: result = addend + left · right.
struct Multiplication {
  Product product;
  mlir::Value result, addend;
  /// Counted from 1.
  int batch = 0;
  /// Whether the addend is the result of a product in the same batch, and is used nowhere else. The
  /// two then share an accumulator, and need no wait between them.
  bool isChained = false;
  /// For the first of two stacked reads, the result of the second, which has no entry of its own.
  mlir::Value stackedResult;
};

class ProductBatches {
public:
  /// Gives each product the earliest batch that has room after its operands are known. An addition
  /// to a product's result is folded into that product, as the initial value of its accumulator.
  ProductBatches(const ChunkProblem &problem, bool isStacked);

  [[nodiscard]] int count() const { return lastBatch; }
  /// In the order in which they are issued.
  [[nodiscard]] llvm::SmallVector<Multiplication> productsOf(int batch) const;
  /// After which batch a value of the loop is known. It is 0 if the value needs no product.
  [[nodiscard]] int knownAfter(mlir::Value value) const { return batches.lookup(value); }
  /// The product that gives this value, or null.
  [[nodiscard]] const Multiplication *find(mlir::Value result) const;
  /// The product whose addend is this value, or null.
  [[nodiscard]] const Multiplication *findAdding(mlir::Value addend) const;
  /// Whether another product is chained to this one.
  [[nodiscard]] bool startsChain(const Multiplication &x) const {
    const Multiplication *next = findAdding(x.result);
    return next != nullptr && next->isChained;
  }

private:
  Multiplication *findProduct(mlir::Value result);
  int addProduct(const Product &product, mlir::Value result, int earliest, int levelsInBatch);
  int absorbAddition(mlir::Operation *addition, int batch, const ChunkProblem &problem,
                     rec::AxisAnalysis &axes);
  void postpone(Multiplication &multiplication, int batch);

  llvm::SmallVector<Multiplication> multiplications;
  llvm::DenseMap<mlir::Value, int> batches;
  int lastBatch = 0;
};

} // namespace recurc::schedule
