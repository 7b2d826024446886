// `chunk.decay_adjoint` on the tensor cores: the butterfly of DecayEmitter.h, run backwards.
//
// Forwards, each level h has the readers R = r ⊙ before f and the writers W = w ⊙ suffix f within
// blocks of h tokens, and each block's total. From h to 2h, where `other` is the total of the
// neighbouring block,
//
//     R ← R · other in the later block,   W ← W · other in the earlier,   total ← total · other.
//
// Level h multiplies R by W, for the entries of M whose tokens first differ in the bit h. The last
// level has the whole chunk, and there the adjoints R̄, W̄ and T̄ of the total are the op's weights
// E, F and t. From 2h back to h, the chain rule gives
//
//     T̄ ← T̄ · other + Σ R̄ ⊙ R over the later block      for the earlier block's total
//     T̄ ← T̄ · other + Σ W̄ ⊙ W over the earlier block    for the later block's
//     R̄ ← R̄ · other + M W                               in the later block
//     W̄ ← W̄ · other + Mᵀ R                              in the earlier block.
//
// At h = 1, those are the adjoints of f, r and w. For two tokens, with f = (a, b), that is
//
//     df = (t b + E₁ r₁,  t a + F₀ w₀),   dr = (E₀,  E₁ a + M₁₀ w₀),   dw = (F₀ b + M₁₀ r₁,  F₁).
//
// Nothing is divided, and every term belongs to the result, so nothing cancels.
//
// A warp holds 16 keys as the rows of its fragments, and R or W is the left operand of each
// product. The levels 32 and 16 only scale whole fragments, and come first. Each block of 16 tokens
// then goes through the other four by itself, so only its R and W are in the registers.
#pragma once

#include "lowering/emit/KernelBuilder.h"

namespace recurc::emit {

class ReverseButterfly {
public:
  /// One M in shared memory, as bands [T' 16, T]. A token's column of a band has its entries for
  /// one block of sources.
  struct Matrix {
    size_t reader = 0, writer = 0;
    /// The bands for each block of sources but the last.
    Code::Values bySourceBlock;
    /// The bands for each token's own block, with zeros in all but the entries of one level.
    Code::Values byBit;
  };
  /// The op's operands for one block, or their adjoints. Padding has the factor 1, and zeros.
  struct Tiles {
    Value factor;
    Code::Values readers, writers;
  };

  /// `fragment` is the layout of all tiles, with the keys and a block of 16 tokens.
  ReverseButterfly(Code &b, LayoutAttr fragment, tile::Atom atom, mlir::Type operand,
                   llvm::ArrayRef<Matrix> matrices);

  /// Call this for each block in turn. The first needs no readers, and the last no writers.
  void addBlock(const Tiles &operands, llvm::ArrayRef<Value> readerWeights,
                llvm::ArrayRef<Value> writerWeights);
  /// Then call this, with a vector along the keys. It returns R̄ and W̄ at h = 16 for all the tokens,
  /// and in place of the factor's adjoint T̄, with one column for each block and lane of a row.
  Tiles reverseAcrossBlocks(Value totalWeight);
  /// Returns the adjoints of the block that starts at this token. `buffers` hold the results of
  /// `reverseAcrossBlocks`, so another role may run this.
  Tiles reverseWithinBlock(Value first, const Tiles &operands, const Tiles &buffers);

private:
  /// Whatever readers and writers each have is indexed by this.
  enum Side : size_t { kReaders, kWriters };
  template <class T>
  using BySide = std::array<T, 2>;

  struct Level {
    Value total, other;
    /// R and W over what they are at h = 2. Both tokens of a pair share that. Null stands for 1.
    BySide<Value> decays;
  };
  struct Block {
    Value total, ofTotal;
    /// R and W at h = 16, as the tensor cores take them, and their adjoints so far.
    BySide<Code::Values> operands, adjoints;
  };

  /// The levels h = 1 to 16 of a block.
  llvm::SmallVector<Level> climb(Value factor);
  /// What one side is multiplied by on its way to the next level: `other` or 1.
  Value step(const Level &level, int bit, Side side);
  /// R or W at the level of this bit.
  Value decayed(Value tokens, llvm::ArrayRef<Level> levels, int bit, Side side);
  /// The product of these blocks' totals. It is null if there are none.
  Value totalOf(int first, int end);
  /// The level that joins the two halves of these blocks, and those below it, down to h = 16.
  void reverseBlocks(int first, int count, Value ofTotal);
  /// R̄ += M W and W̄ += Mᵀ R, for the block of M that a band has at the readers' tokens.
  void addProducts(Value band, Value firstReader, Value reader, Value writer, Value &ofReader,
                   Value &ofWriter);

  /// The layout of so many blocks' T̄, with their lanes and then the blocks along T.
  LayoutAttr layoutOfTotals(int count);
  Value rename(Value tile, LayoutAttr layout);
  Value asOperand(Value tile);
  Value fromOperand(Value tile);
  /// x · y in the layout of x. A null y is 1.
  Value times(Value x, Value y);
  /// Takes `own` in the half of each block of 2h tokens that this side decays in, and else `rest`.
  Value choose(int bit, Side side, Value own, Value rest);
  Value splat(double number, Value like);
  /// Sums each thread's terms along the bits below this one.
  Value sumBelow(int bit, Value terms);
  Value reduce(tile::Combiner kind, Value tile, int bit);
  [[nodiscard]] bool isInRegisters(int bit) const;

  Code &b;
  /// In `byBits`, each bit of a token's number is an axis. A total lacks those below its level, so
  /// a thread holds it once. It keeps the bits that lie in lanes, and those lanes hold copies of
  /// it. Each copy has its own part of the adjoint, which saves the shuffles that would add them.
  LayoutAttr fragment, byBits;
  llvm::SmallVector<StringAttr> bits;
  tile::Atom atom;
  mlir::Type operand;
  llvm::ArrayRef<Matrix> matrices;
  llvm::SmallVector<Block, 0> blocks;
};

} // namespace recurc::emit
