#include "lowering/emit/map/ReverseButterfly.h"

using namespace mlir;

namespace recurc::emit {

ReverseButterfly::ReverseButterfly(Code &b, LayoutAttr fragment, tile::Atom atom, Type operand,
                                   ArrayRef<Matrix> matrices)
    : b(b), fragment(fragment),
      // A product of 16 by 16 is too short to be worth a warpgroup's fence and wait.
      atom(atom == tile::Atom::Warpgroup ? tile::Atom::Warp : atom), operand(operand),
      matrices(matrices) {
  StringAttr tokens = fragment.columnAxis();
  for (int stride = 1; stride < fragment.extent(tokens); stride *= 2)
    bits.push_back(b.getStringAttr(tokens.getValue() + " by " + Twine(stride)));
  auto split = [&](ArrayRef<tile::Digit> digits) {
    return llvm::map_to_vector(digits, [&](tile::Digit x) {
      return x.axis == tokens ? tile::Digit{bits[llvm::Log2_32(x.stride)], 2, 1} : x;
    });
  };
  byBits =
      LayoutAttr::get(b.getContext(), split(fragment.getRegisters()), split(fragment.getThreads()));
}

//===--- Tiles ---===//

LayoutAttr ReverseButterfly::layoutOfTotals(int count) {
  StringAttr tokens = fragment.columnAxis();
  SmallVector<tile::Digit> registers(fragment.without(tokens).getRegisters());
  SmallVector<tile::Digit> threads(fragment.getThreads());
  int lanes = 1;
  for (tile::Digit &bit : threads)
    if (bit.axis == tokens)
      bit.stride = std::exchange(lanes, 2 * lanes);
  registers.push_back({tokens, count, lanes});
  return LayoutAttr::of(b.getContext(), registers, threads);
}

Value ReverseButterfly::rename(Value tile, LayoutAttr layout) {
  return b.make<tile::RenameOp>(layout.tileOf(b.getF32Type()), tile);
}

Value ReverseButterfly::asOperand(Value tile) {
  tile = rename(tile, fragment);
  return operand.isF32() ? tile : b.make<tile::PackOp>(fragment.tileOf(operand), tile);
}

Value ReverseButterfly::fromOperand(Value tile) {
  if (!operand.isF32())
    tile = b.make<tile::UnpackOp>(fragment.tileOf(b.getF32Type()), tile);
  return rename(tile, byBits);
}

Value ReverseButterfly::times(Value x, Value y) {
  return y ? b.mulf(x, b.make<tile::BroadcastOp>(x.getType(), y)) : x;
}

Value ReverseButterfly::splat(double number, Value like) {
  return b.make<tile::SplatOp>(like.getType(), b.f32(number));
}

bool ReverseButterfly::isInRegisters(int bit) const {
  return llvm::is_contained(byBits.getRegisters(), tile::Digit{bits[bit], 2, 1});
}

/// For a bit in the registers the condition is constant, so LLVM drops the half that is not taken.
Value ReverseButterfly::choose(int bit, Side side, Value own, Value rest) {
  Type integers = tile::layoutOf(own).tileOf(b.getI32Type());
  Value half = b.make<tile::SplatOp>(integers, b.i32(side == kReaders ? 1 : 0));
  return b.select(b.equal(b.make<tile::IndexOp>(integers, bits[bit]), half), own, rest);
}

Value ReverseButterfly::reduce(tile::Combiner kind, Value tile, int bit) {
  LayoutAttr result = tile::layoutOf(tile).without(bits[bit]);
  return b.make<tile::ReduceOp>(result.tileOf(b.getF32Type()), kind, tile, bits[bit].getValue(),
                                /*scratch=*/nullptr);
}

Value ReverseButterfly::sumBelow(int bit, Value terms) {
  for (int lower = 0; lower < bit; ++lower)
    if (isInRegisters(lower))
      terms = reduce(tile::Combiner::Sum, terms, lower);
  return terms;
}

void ReverseButterfly::addProducts(Value band, Value firstReader, Value reader, Value writer,
                                   Value &ofReader, Value &ofWriter) {
  auto type = cast<BufferType>(band.getType());
  int size = type.getRows();
  auto addProduct = [&](Value &sum, Value left, StringAttr kept, StringAttr summed) {
    Value right = b.make<tile::LoadOp>(
        LayoutAttr::fragment(kept, size, summed, size).tileOf(operand), band, firstReader);
    Value addend = rename(sum, fragment);
    sum = rename(b.make<tile::MmaOp>(addend.getType(), atom, left, right, addend), byBits);
  };
  addProduct(ofReader, writer, type.getColumnAxis(), type.getRowAxis());
  addProduct(ofWriter, reader, type.getRowAxis(), type.getColumnAxis());
}

//===--- Forwards ---===//

Value ReverseButterfly::step(const Level &level, int bit, Side side) {
  return choose(bit, side, level.other, splat(1, level.other));
}

SmallVector<ReverseButterfly::Level> ReverseButterfly::climb(Value factor) {
  SmallVector<Level> levels{{.total = rename(factor, byBits)}};
  for (int bit = 0; bit < std::ssize(bits); ++bit) {
    Level &level = levels.back();
    level.other = b.make<tile::ExchangeOp>(level.total, bits[bit].getValue(), 1);
    Level next{.total = b.mulf(level.total, level.other)};
    if (isInRegisters(bit))
      next.total = reduce(tile::Combiner::Any, next.total, bit);
    if (bit > 0)
      for (Side side : {kReaders, kWriters})
        next.decays[side] = times(step(level, bit, side), level.decays[side]);
    levels.push_back(next);
  }
  return levels;
}

Value ReverseButterfly::decayed(Value tokens, ArrayRef<Level> levels, int bit, Side side) {
  tokens = rename(tokens, byBits);
  if (bit == 0)
    return tokens;
  return times(times(tokens, step(levels[0], 0, side)), levels[bit].decays[side]);
}

void ReverseButterfly::addBlock(const Tiles &operands, ArrayRef<Value> readerWeights,
                                ArrayRef<Value> writerWeights) {
  SmallVector<Level> levels = climb(operands.factor);
  Block block{.total = levels.back().total};
  for (Side side : {kReaders, kWriters}) {
    for (Value tokens : side == kReaders ? operands.readers : operands.writers)
      block.operands[side].push_back(
          asOperand(decayed(tokens, levels, static_cast<int>(bits.size()), side)));
    for (Value weight : side == kReaders ? readerWeights : writerWeights)
      block.adjoints[side].push_back(rename(weight, byBits));
  }
  blocks.push_back(block);
}

//===--- Backwards ---===//

Value ReverseButterfly::totalOf(int first, int end) {
  Value product;
  for (int block = first; block < end; ++block)
    product = times(blocks[block].total, product);
  return product;
}

ReverseButterfly::Tiles ReverseButterfly::reverseAcrossBlocks(Value totalWeight) {
  StringAttr keys = fragment.rowAxis(), tokens = fragment.columnAxis();
  auto count = static_cast<int>(blocks.size());
  Value share = splat(1.0 / layoutOfTotals(1).extent(tokens), blocks.front().total);
  reverseBlocks(0, count, times(share, totalWeight));

  auto join = [&](LayoutAttr whole, function_ref<Value(const Block &)> partOf) {
    return b.make<tile::SpliceOp>(whole.tileOf(b.getF32Type()), llvm::map_to_vector(blocks, partOf),
                                  tokens.getValue(), 0);
  };
  Tiles adjoints{join(layoutOfTotals(count),
                      [&](const Block &x) { return rename(x.ofTotal, layoutOfTotals(1)); })};
  auto allTokens = LayoutAttr::fragment(keys, fragment.extent(keys), tokens,
                                        count * fragment.extent(tokens), fragment.warps());
  for (Side side : {kReaders, kWriters})
    for (size_t number = 0; number < blocks.front().adjoints[side].size(); ++number)
      (side == kReaders ? adjoints.readers : adjoints.writers)
          .push_back(join(allTokens, [&](const Block &x) {
            return rename(x.adjoints[side][number], fragment);
          }));
  return adjoints;
}

void ReverseButterfly::reverseBlocks(int first, int count, Value ofTotal) {
  if (count == 1) {
    blocks[first].ofTotal = ofTotal;
    return;
  }
  int middle = first + count / 2, end = first + count;
  // The total that each side is multiplied by, and that total's adjoint.
  BySide<Value> others{totalOf(first, middle), totalOf(middle, end)};
  BySide<Value> ofOthers{b.mulf(ofTotal, others[kWriters]), b.mulf(ofTotal, others[kReaders])};
  SmallVector<Code::Values> operands(end);
  for (int number = first; number < end; ++number) {
    Side side = number < middle ? kWriters : kReaders;
    Value decay = side == kReaders ? totalOf(middle, number) : totalOf(number + 1, middle);
    Block &block = blocks[number];
    for (auto [held, adjoint] : llvm::zip(block.operands[side], block.adjoints[side])) {
      Value tokens = times(fromOperand(held), decay);
      ofOthers[side] =
          b.addf(ofOthers[side], sumBelow(static_cast<int>(bits.size()), b.mulf(adjoint, tokens)));
      adjoint = times(adjoint, others[side]);
      operands[number].push_back(decay ? asOperand(tokens) : held);
    }
  }
  for (int later = middle; later < end; ++later)
    for (int earlier = first; earlier < middle; ++earlier)
      for (const Matrix &matrix : matrices)
        addProducts(matrix.bySourceBlock[earlier], b.i32(int64_t{later} << bits.size()),
                    operands[later][matrix.reader], operands[earlier][matrix.writer],
                    blocks[later].adjoints[kReaders][matrix.reader],
                    blocks[earlier].adjoints[kWriters][matrix.writer]);
  reverseBlocks(first, count / 2, ofOthers[kReaders]);
  reverseBlocks(middle, count / 2, ofOthers[kWriters]);
}

ReverseButterfly::Tiles ReverseButterfly::reverseWithinBlock(Value first, const Tiles &operands,
                                                             const Tiles &buffers) {
  SmallVector<Level> levels = climb(operands.factor);
  auto load = [&](Value buffer) {
    return rename(b.make<tile::LoadOp>(fragment.tileOf(b.getF32Type()), buffer, first), byBits);
  };
  BySide<Code::Values> adjoints{llvm::map_to_vector(buffers.readers, load),
                                llvm::map_to_vector(buffers.writers, load)};
  StringAttr tokens = fragment.columnAxis();
  LayoutAttr totals = layoutOfTotals(1);
  Value column = b.div(first, fragment.extent(tokens) / totals.extent(tokens));
  Value ofTotal =
      rename(b.make<tile::LoadOp>(totals.tileOf(b.getF32Type()), buffers.factor, column),
             tile::layoutOf(levels.back().total));
  for (int bit = static_cast<int>(bits.size()) - 1; bit >= 0; --bit) {
    const Level &level = levels[bit];
    BySide<Code::Values> packed;
    BySide<Value> sums;
    for (Side side : {kReaders, kWriters}) {
      Value terms;
      for (auto [given, adjoint] :
           llvm::zip(side == kReaders ? operands.readers : operands.writers, adjoints[side])) {
        Value scaled = decayed(given, levels, bit, side), term = b.mulf(adjoint, scaled);
        terms = terms ? b.addf(terms, term) : term;
        adjoint = times(adjoint, step(level, bit, side));
        // M has zeros for the other half. Where it is free to say so, that half is not computed.
        if (isInRegisters(bit))
          scaled = choose(bit, side, scaled, splat(0, scaled));
        packed[side].push_back(asOperand(scaled));
      }
      sums[side] = terms ? sumBelow(bit, terms) : splat(0, level.total);
    }
    Value ofOther = choose(bit, kReaders, sums[kReaders], sums[kWriters]);
    // Both blocks' lanes have computed the next total, and each has a part of its adjoint.
    if (!isInRegisters(bit))
      ofOther = b.addf(ofOther, times(level.total, ofTotal));
    ofTotal = b.addf(b.make<tile::ExchangeOp>(ofOther, bits[bit].getValue(), 1),
                     times(level.other, ofTotal));
    for (const Matrix &matrix : matrices)
      addProducts(matrix.byBit[bit], first, packed[kReaders][matrix.reader],
                  packed[kWriters][matrix.writer], adjoints[kReaders][matrix.reader],
                  adjoints[kWriters][matrix.writer]);
  }
  auto asFragments = [&](Side side) {
    return llvm::map_to_vector(adjoints[side], [&](Value x) { return rename(x, fragment); });
  };
  return {rename(ofTotal, fragment), asFragments(kReaders), asFragments(kWriters)};
}

} // namespace recurc::emit
