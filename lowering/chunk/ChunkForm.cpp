#include "lowering/chunk/ChunkForm.h"

using namespace mlir;
using recurc::chunk::Span;
using recurc::chunk::Triangle;

namespace recurc {

Value ChunkForm::decayOver(Span span, Value factor) {
  Value &product = decays[{span, factor}];
  if (factor && !product)
    product = b.make<chunk::DecayOp>(span, factor, nullptr);
  return product;
}

Value ChunkForm::apply(Value matrix, Value tokens, bool isEarly) {
  return b.make<chunk::MatmulOp>(matrix, b.orOne(tokens), rowDecay, isEarly && decaysRows(),
                                 /*transposed=*/false);
}

Value ChunkForm::pair(Moment moment, Value reader, Value writer) {
  // Only a read after the writes sees the token's own. One before the decay also lacks f_i, but a
  // decay along the rows is applied by the matmul in `read`, which then leaves f_i out.
  Triangle triangle = Triangle::Strict;
  if (moment == Moment::Next)
    triangle = Triangle::Lower;
  else if (moment < Moment::Decayed && (keyDecay || !decaysRows()))
    triangle = Triangle::Early;
  return finishProduct(b.make<chunk::PairOp>(triangle, reader, writer, axes.name(key), keyDecay));
}

SmallVector<ChunkForm::Unknown> ChunkForm::findUnknowns() {
  SmallVector<Unknown> unknowns;
  // Clearing a write's update makes `read` skip it until it is solved.
  for (Write &write : writes)
    if (write.eraser)
      unknowns.push_back({&write, std::exchange(write.update, Value())});
  for (Unknown &unknown : unknowns) {
    const Write &write = *unknown.write;
    unknown.rightSide = b.sub(unknown.rightSide, read(write.eraser, write.eraserMoment));
    for (const Unknown &source : unknowns)
      unknown.blocks.push_back(pair(write.eraserMoment, write.eraser, source.write->key));
  }
  return unknowns;
}

/// Block Gaussian elimination. Every L is strictly lower triangular, so I + L always has an inverse
/// and no pivoting is needed.
void ChunkForm::solve(SmallVector<Unknown> unknowns) {
  auto compose = [&](Value x, Value y) {
    return b.make<chunk::ComposeOp>(x, y, /*transposed=*/false);
  };
  size_t count = unknowns.size();
  SmallVector<Value> inverses;
  for (auto [index, pivot] : llvm::enumerate(unknowns)) {
    inverses.push_back(b.make<chunk::InverseOp>(pivot.blocks[index]));
    for (Unknown &later : llvm::drop_begin(unknowns, index + 1)) {
      Value weight = compose(later.blocks[index], inverses[index]);
      later.rightSide = b.sub(later.rightSide, apply(weight, pivot.rightSide));
      for (size_t j = index + 1; j < count; ++j)
        later.blocks[j] = b.sub(later.blocks[j], compose(weight, pivot.blocks[j]));
    }
  }
  // Back substitution.
  for (size_t i = count; i-- > 0;) {
    Value rest = unknowns[i].rightSide;
    for (size_t j = i + 1; j < count; ++j)
      rest = b.sub(rest, apply(unknowns[i].blocks[j], unknowns[j].write->update));
    unknowns[i].write->update = apply(inverses[i], rest);
  }
}

Value ChunkForm::read(Value reader, Moment moment) {
  bool isEarly = moment == Moment::Previous;
  Value ofKeys = decayOver(moment < Moment::Decayed ? Span::Before : Span::Prefix, keyDecay);
  Value ofRows = decayOver(isEarly ? Span::Before : Span::Prefix, rowDecay);
  Value result = b.mul(ofRows, finishProduct(b.contract(b.mul(reader, ofKeys), state, key)));
  for (const Write &write : writes)
    if (write.update)
      result = b.add(result, apply(pair(moment, reader, write.key), write.update, isEarly));
  return result;
}

/// total f ⊙ S + Σ_w (k_w ⊙ suffix f)ᵀ U_w
Value ChunkForm::advance(Value start) {
  state = start;
  solve(findUnknowns());
  Value next = state;
  for (Value factor : {keyDecay, rowDecay})
    next = b.mul(decayOver(Span::Total, factor), next);
  for (const Write &write : writes) {
    Value keys = b.mul(write.key, decayOver(Span::Suffix, keyDecay));
    Value updates = b.mul(write.update, decayOver(Span::Suffix, rowDecay));
    next = b.add(next, finishProduct(b.contract(keys, updates, rec::kTime)));
  }
  return next;
}

} // namespace recurc
