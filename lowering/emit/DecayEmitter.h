// Decays without division.
//
// A chunk needs products of the factors f over ranges of its tokens, above all
//
//     D[i, j] = Π f[m] over j < m ≤ i.
//
// The usual way is prefix[i] / prefix[j], or a difference of logarithms. That fails where a factor
// is zero or negative, or where a prefix underflows. So the products here are built by multiplying
// alone.
//
// THE BUTTERFLY. Cut the chunk into aligned blocks of h tokens. Within its block, token i has
//
//     prefix[i]  the product from the block's start through i,
//     before[i]  the same without f[i],
//     suffix[i]  the product from i + 1 to the block's end,
//     total[i]   the product over the whole block.
//
// To double h, each token fetches other[i] = total[i xor h], by a warp shuffle or from another of
// its thread's registers. The later half of the new block multiplies `prefix` and `before` by it,
// the earlier half multiplies `suffix` by it, and both multiply `total`. With f = a, b, c, d:
//
//     h | other       | prefix        | before     | suffix     | total
//     1 |             | a b  c   d    | 1 1 1  1   | 1   1  1 1 | a  b  c  d
//     2 | b  a  d  c  | a ab c   cd   | 1 a 1  c   | b   1  d 1 | ab ab cd cd
//     4 | cd cd ab ab | a ab abc abcd | 1 a ab abc | bcd cd d 1 | abcd in all four
//
// The last row holds the results of `chunk.decay`.
//
// ONE MASKED PRODUCT FOR EACH BIT. With a decay for each key, a pair is
//
//     P[i, j] = Σ_k reader[i, k] writer[j, k] D[i, j, k].
//
// Tensor cores can compute that only if D is a factor for i times a factor for j. Let h be the
// highest bit in which i > j differ. Then j and i lie in neighbouring blocks of h tokens, and the
// range j < m ≤ i is the end of j's block followed by the start of i's. So, from row h of the
// table,
//
//     D[i, j] = prefix[i] · suffix[j].
//
//     D     | j = 0           j = 1           j = 2
//     i = 1 | b · 1  (h = 1)
//     i = 2 | c · b  (h = 2)  c · 1  (h = 2)
//     i = 3 | cd · b (h = 2)  cd · 1 (h = 2)  d · 1  (h = 1)
//
// For each h, chunked/Pairs.cpp therefore computes (reader ⊙ prefix) (writer ⊙ suffix)ᵀ, and keeps
// the entries whose highest differing bit is h. The diagonal has no decay, and comes from reader ·
// writerᵀ. An `early` pair leaves out f[i], so it takes `before` in place of `prefix`.
//
// A decay that all keys share needs no such split; see `splitDecay`.
#pragma once

#include "dialect/chunk/ChunkOps.h"
#include "lowering/emit/TileEmitter.h"

namespace recurc::emit {

/// The layouts here have all of a chunk's tokens in one warp.
class DecayEmitter : public TileEmitter {
public:
  DecayEmitter(KernelBuilder &kernel, int chunkTokens)
      : TileEmitter(kernel), chunkTokens(chunkTokens), isMirrored(kernel.frame.work.mirrored) {}

protected:
  /// The products of a factor within aligned blocks of tokens: one row of the table above.
  struct BlockProducts {
    Value prefix, before, suffix, total, other;
  };
  /// Write f = mantissa · 2^exponent, with 1 ≤ |mantissa| < 2. Let E[i] be the sum of the exponents
  /// through token i, and M[i] the product of the mantissas. Then
  ///
  ///     D[i, j] = 2^(E[i] − E[j]) · M[i] / M[j].
  ///
  /// E is a small integer and so exact in f32, and 1 ≤ |M| < 2^64 for up to 64 tokens. The division
  /// is therefore safe, whatever the factors are.
  struct SplitDecay {
    /// E and M, and the same without the token's own factor.
    Value exponents, mantissas, earlierExponents, earlierMantissas;
  };
  /// Tags for `remember`, under which the tiles that are derived from a factor are cached.
  enum Tag { kDecayMatrix = 1, kEarlyDecayMatrix, kFirstBlockProduct };

  /// The factor, with ones on padding, so that products of it are not affected by padding.
  virtual Value paddedFactor(Value factor, LayoutAttr layout) {
    return fillPadding(emit(factor, layout), rec::kTime, 1);
  }
  /// A vector along T, with a token in each lane.
  LayoutAttr tokensInLanes();
  /// Each token's position in its chunk along T or T', counted in the order of the chunk's ops.
  Value orderAlong(Axis axis, LayoutAttr layout);
  /// Whether a token lies in the later half of its aligned block of 2 · `distance` tokens.
  Value isLaterHalf(int distance, LayoutAttr layout);
  /// The butterfly, up to blocks of `length` tokens.
  BlockProducts blockProducts(Value factor, LayoutAttr layout, int length);
  SplitDecay splitDecay(Value factor, LayoutAttr layout);
  /// `layout` has T and the factor's axes.
  Value produceDecay(chunk::DecayOp decay, LayoutAttr layout);
  Value produceAccumulation(chunk::AccumulateOp op, LayoutAttr layout);

private:
  int chunkTokens;
  bool isMirrored;
};

} // namespace recurc::emit
