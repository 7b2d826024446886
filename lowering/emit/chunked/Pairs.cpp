// The prepare role's matrices between tokens. DecayEmitter.h explains, with an example, how they
// get their decays without dividing by one.
#include "lowering/emit/chunked/PrepareRole.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {
Value PrepareRole::multiply(Value left, Value right, Value addend, LayoutAttr result) {
  // One warp prepares a chunk, so it cannot use an instruction that several issue together.
  tile::Atom atom = chunked.instruction.warps > 1 ? tile::Atom::Warp : chunked.instruction.atom;
  bool isBuffer = isa<BufferType>(right.getType());
  // With this supply, a product cannot take its right operand from registers.
  if (!isBuffer && schedule.supply == Supply::Direct) {
    Value buffer = view(buffers.passage);
    tile::StoreOp::create(b, right, buffer, b.i32(0));
    right = buffer;
  }
  return b.make<tile::MmaOp>(result.tileOf(b.getF32Type()), atom, left, right, addend,
                             /*over_rows=*/isBuffer);
}

/// Two bf16 tiles multiply as they are packed, two entries an instruction, and a decay then serves
/// every operand that it scales. That saves a seventh of the preparation of a delta rule, which is
/// what limits its kernel, and costs each operand a second rounding. A backward pass does not
/// accept that, nor does a step without an inverse, whose other errors are small.
bool PrepareRole::roundsDecays() const {
  return problem.operand.isBF16() && schedule.supply == Supply::Ring && problem.hasInverse &&
         !problem.work.rows;
}

/// Unless decays are rounded, value ⊙ prefix obeys the same recurrence as `prefix` does in the
/// butterfly of DecayEmitter.h:
///
///     x at length 2h = x at length h · other   in the later half of a block,
///                      x at length h           in the earlier half,
///
/// and likewise for `before`, and for `suffix` with the halves swapped. So each length costs one
/// multiplication, where updating the decay and then applying it would cost two.
Value PrepareRole::scaledPanel(Value value, Value factor, chunk::Span span, int length) {
  if (Value known = scaledPanels.lookup({value, factor, span, length}))
    return known;
  Value tile;
  if (length == 1 && span != chunk::Span::Prefix) {
    tile = summand(value, byPanel, key);
  } else if (roundsDecays()) {
    BlockProducts blocks = blockProducts(factor, byPanel, length);
    Value decay = span == chunk::Span::Suffix ? blocks.suffix : blocks.before;
    Value narrow = rounded(summand(value, byPanel, key));
    tile = b.mulf(narrow, rounded(span == chunk::Span::Prefix ? blocks.prefix : decay));
  } else if (length == 1) {
    tile = summand(value, byPanel, key);
    tile = b.mulf(tile, blockProducts(factor, byPanel, 1).total);
  } else {
    Value half = scaledPanel(value, factor, span, length / 2);
    Value joined = b.mulf(half, blockProducts(factor, byPanel, length).other),
          isLater = isLaterHalf(length / 2, byPanel);
    tile = span == chunk::Span::Suffix ? b.select(isLater, half, joined)
                                       : b.select(isLater, joined, half);
  }
  return scaledPanels[{value, factor, span, length}] = tile;
}

Value PrepareRole::continueScaling(Operation *product) {
  for (unsigned side : {0, 1}) {
    auto decay = product->getOperand(side).getDefiningOp<chunk::DecayOp>();
    Value value = product->getOperand(1 - side);
    if (decay && scaledPanels.contains({value, decay.getFactor(), decay.getSpan(), 1}))
      return scaledPanel(value, decay.getFactor(), decay.getSpan(),
                         static_cast<int>(decay.getWithin().value_or(problem.chunk)));
  }
  return {};
}

bool PrepareRole::decaysByKey(chunk::PairOp pair) {
  return pair.getFactor() && axes.of(pair.getFactor()).has(key);
}

Value PrepareRole::scaledReader(chunk::PairOp pair, int bit) {
  bool isEarly = pair.getTriangle() == chunk::Triangle::Early;
  return scaledPanel(pair.getReader(), pair.getFactor(),
                     isEarly ? chunk::Span::Before : chunk::Span::Prefix, bit);
}

Value PrepareRole::scaledWriter(chunk::PairOp pair, int bit) {
  return scaledPanel(pair.getWriter(), pair.getFactor(), chunk::Span::Suffix, bit);
}

/// Takes a level's product wherever i and j differ in its bit. Higher bits come later and overwrite
/// it, so each entry ends up with that of its highest bit. finishPair zeroes the upper triangle.
Value PrepareRole::addLevel(Value lowerLevels, Value level, int bit) {
  if (!lowerLevels)
    return level;
  Value i = indexAlong(kTime, bySource), mask = splat(b.i32(bit), bySource);
  Value differs = b.equal(b.bitAnd(b.bitXor(i, indexAlong(kSource, bySource)), mask), mask);
  return b.select(differs, level, lowerLevels);
}

//===--- A sum for each level ---===//

/// Merging the levels in every panel takes a sixth of its instructions. If each level has a sum of
/// its own, they are merged only once, but then take 36 registers for a chunk of 16. So that is for
/// one pair, or for two that can share those registers; see `interleave`.
bool PrepareRole::sumsLevelsApart(ArrayRef<chunk::PairOp> pairs) {
  if (pairs.empty() || pairs.size() > 2 || problem.chunk != schedule::kShortChunk ||
      problem.operand.isF32() || problem.hasTwoParts || schedule.supply != Supply::Ring)
    return false;
  chunk::PairOp first = pairs.front(), last = pairs.back();
  return decaysByKey(first) && first.getWriter() == last.getWriter() &&
         first.getFactor() == last.getFactor();
}

/// An `mma.sync` takes 16 readers and 8 writers, but below the top level, the 8 writers of one half
/// of the chunk meet only that half's readers. With two pairs, an instruction therefore takes that
/// half of both pairs' readers, and none of its results is wasted:
///
///     (x, y)  →  ((first half of x, first half of y), (second half of x, second half of y))
///
/// It moves no data, and is its own inverse. One tile stays as it is.
Code::Values PrepareRole::interleave(Code::Values tiles) {
  if (tiles.size() == 1)
    return tiles;
  LayoutAttr whole = tile::layoutOf(tiles[0]);
  auto isOfTokens = [&](tile::Digit x) { return x.axis == kernel.nameOf(kTime); };
  SmallVector<tile::Digit> registers(whole.getRegisters());
  llvm::erase_if(registers, isOfTokens);
  Type half = LayoutAttr::get(b.getContext(), registers, whole.getThreads()).tileOf(b.getF32Type());
  return llvm::map_to_vector(std::array{0, problem.chunk / 2}, [&](int first) {
    auto halves = llvm::map_to_vector(tiles, [&](Value x) {
      return b.make<tile::SpliceOp>(half, ValueRange(x), axes.name(kTime), first);
    });
    return b.make<tile::SpliceOp>(tiles[0].getType(), ValueRange(halves), axes.name(kTime), 0);
  });
}

/// The sums are those of the diagonal, and then those of each bit, with one for each pair.
Code::Values PrepareRole::levelsOfPanel(ArrayRef<chunk::PairOp> pairs, ValueRange sums) {
  chunk::PairOp first = pairs.front();
  Code::Values next;
  for (int bit = 0; bit < problem.chunk; bit = std::max(2 * bit, 1)) {
    Code::Values readers = llvm::map_to_vector(pairs, [&](chunk::PairOp x) {
      return bit == 0 ? summand(x.getReader(), byPanel, key) : scaledReader(x, bit);
    });
    Value writer = asOperand(scaledWriter(first, std::max(bit, 1)));
    for (Value reader : interleave(readers))
      next.push_back(multiply(asOperand(reader), writer, sums[next.size()], bySource));
  }
  return next;
}

Code::Values PrepareRole::mergeLevels(ArrayRef<chunk::PairOp> pairs, ArrayRef<Value> sums) {
  Code::Values merged(pairs.size());
  for (int bit = 0; bit < problem.chunk; bit = std::max(2 * bit, 1)) {
    Code::Values levels = interleave(Code::Values(sums.take_front(pairs.size())));
    sums = sums.drop_front(pairs.size());
    for (auto [entry, matrix, level] : llvm::zip(pairs, merged, levels))
      if (chunk::PairOp pair = entry; bit > 0 || pair.getTriangle() == chunk::Triangle::Lower)
        matrix = addLevel(matrix, level, bit);
  }
  return merged;
}

//===--- A sum for each pair ---===//

/// A pair without a decay for each key takes one product here, and gets any decay in finishPair.
/// One with such a decay takes a masked product for each bit of a token's number, as DecayEmitter.h
/// shows.
Code::Values PrepareRole::pairsOfPanel(ArrayRef<chunk::PairOp> pairs, ValueRange sums) {
  auto undecayedParts = [&](Value value, bool isWriter) -> Code::Values {
    if (!isStoredOperand(value, key))
      return llvm::map_to_vector(partsOf(summand(value, byPanel, key), /*isRounded=*/isWriter),
                                 [&](Value x) { return asOperand(x); });
    Value &panel = storedPanels[value];
    if (!panel) {
      Value buffer = view(find(buffers.inputs, value));
      panel = b.make<tile::LoadOp>(byPanel.tileOf(problem.operand), buffer, origins()[key]);
    }
    return {panel};
  };
  // First the products without a decay. Of these, a pair with a decay for each key needs only the
  // diagonal, which only a `lower` one has.
  Code::Values parts(pairs.size());
  for (auto [index, entry] : llvm::enumerate(pairs)) {
    chunk::PairOp pair = entry;
    if (decaysByKey(pair) && pair.getTriangle() != chunk::Triangle::Lower)
      continue;
    Code::Values readers = undecayedParts(pair.getReader(), /*isWriter=*/false);
    Code::Values writers = undecayedParts(pair.getWriter(), /*isWriter=*/true);
    parts[index] = decaysByKey(pair) ? Value() : sums[index];
    // With two parts, the product of both remainders (r = w = 1) is too small to matter.
    for (size_t r = 0; r < readers.size(); ++r)
      for (size_t w = 0; w < writers.size() && r + w < 2; ++w)
        parts[index] = multiply(readers[r], writers[w], parts[index], bySource);
  }
  for (int bit = 1; bit < problem.chunk; bit *= 2) {
    for (auto [index, entry] : llvm::enumerate(pairs)) {
      chunk::PairOp pair = entry;
      if (!decaysByKey(pair))
        continue;
      Value reader = asOperand(scaledReader(pair, bit));
      Value level = multiply(reader, asOperand(scaledWriter(pair, bit)), {}, bySource);
      parts[index] = addLevel(parts[index], level, bit);
    }
  }
  for (auto [index, pair] : llvm::enumerate(pairs))
    if (decaysByKey(pair))
      parts[index] = b.addf(sums[index], parts[index]);
  return parts;
}

//===--- After the sweep ---===//

Value PrepareRole::decayBetweenTokens(Value factor, bool isEarly) {
  Tag tag = isEarly ? kEarlyDecayMatrix : kDecayMatrix;
  if (Value known = recall(factor, bySource, tag))
    return known;
  auto [exponent, mantissa, sum, product] = splitDecay(factor, byLane);
  // The vectors go through shared memory, to be read along both the rows and the columns.
  ChunkBuffer exponents = stash(exponent), mantissas = stash(isEarly ? product : mantissa);
  ChunkBuffer reciprocals = stash(b.make<arith::DivFOp>(splat(1, byLane), mantissa));
  Value later = loadAlong(kTime, isEarly ? stash(sum) : exponents, bySource);
  Value power = b.make<math::Exp2Op>(b.subf(later, loadAlong(kSource, exponents, bySource)));
  Value numerator = loadAlong(kTime, mantissas, bySource);
  Value ratio = b.mulf(numerator, loadAlong(kSource, reciprocals, bySource));
  return remember(factor, b.mulf(power, ratio), tag);
}

Value PrepareRole::produceLevel(chunk::LevelOp op) {
  Value i = indexAlong(kTime, bySource), differing = b.bitXor(i, indexAlong(kSource, bySource));
  auto bit = static_cast<int>(op.getBit());
  // −bit masks this bit and all higher ones. Level 0 is the diagonal, where no bit differs.
  Value highest = b.bitAnd(differing, splat(b.i32(-std::max(bit, 1)), bySource));
  Value isOnLevel = b.equal(highest, splat(b.i32(bit), bySource)),
        matrix = emit(op.getMatrix(), bySource);
  return b.select(isOnLevel, matrix, splat(0, bySource));
}

Value PrepareRole::finishPair(chunk::PairOp pair, Value sum) {
  if (pair.getFactor() && !axes.of(pair.getFactor()).has(key))
    sum = b.mulf(
        sum, decayBetweenTokens(pair.getFactor(), pair.getTriangle() == chunk::Triangle::Early));
  return keepTriangle(sum, pair.getTriangle());
}

Value PrepareRole::keepTriangle(Value matrix, chunk::Triangle triangle) {
  Value i = orderAlong(kTime, bySource), j = orderAlong(kSource, bySource);
  Value isKept = triangle == chunk::Triangle::Lower ? b.atLeast(i, j) : b.less(j, i);
  matrix = b.select(isKept, matrix, splat(0, bySource));
  // Forwards, a real token never reads padding, which comes after it. If mirrored, the padding
  // comes first, and so lies inside the triangle.
  return problem.work.mirrored ? fillPadding(fillPadding(matrix, kSource, 0), kTime, 0) : matrix;
}

} // namespace recurc::emit
