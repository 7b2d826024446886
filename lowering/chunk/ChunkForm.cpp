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

Value ChunkForm::pair(Moment moment, Value reader, const Write &write) {
  if (write.isForMomentum) {
    Triangle seen = moment == Moment::Next ? Triangle::Lower : Triangle::Strict;
    Value bare = b.make<chunk::PairOp>(seen, reader, write.key, axes.name(key), Value());
    return b.mul(finishProduct(bare), weightsOfWrites(moment));
  }
  // Only a read after the writes sees the token's own. One before the decay also lacks f_i, but a
  // decay along the rows is applied by the matmul in `read`, which then leaves f_i out.
  Triangle triangle = Triangle::Strict;
  if (moment == Moment::Next)
    triangle = Triangle::Lower;
  else if (moment < Moment::Decayed && (keyDecay || !decaysRows()))
    triangle = Triangle::Early;
  return finishProduct(
      b.make<chunk::PairOp>(triangle, reader, write.key, axes.name(key), keyDecay));
}

SmallVector<ChunkForm::Unknown> ChunkForm::findUnknowns() {
  SmallVector<Unknown> unknowns;
  // Clearing a write's update makes `read` skip it until it is solved.
  for (Write &write : writes)
    if (write.eraser || write.momentumEraser)
      unknowns.push_back({&write, std::exchange(write.update, Value())});
  for (Unknown &unknown : unknowns) {
    const Write &write = *unknown.write;
    if (write.eraser)
      unknown.rightSide = b.sub(unknown.rightSide, read(write.eraser, write.eraserMoment));
    if (write.momentumEraser)
      unknown.rightSide =
          b.sub(unknown.rightSide, readMomentum(write.momentumEraser, Moment::Previous));
    for (const Unknown &source : unknowns)
      unknown.blocks.push_back(blockOf(write, *source.write));
  }
  return unknowns;
}

Value ChunkForm::blockOf(const Write &write, const Write &source) {
  bool isSeen = llvm::is_contained(write.seen, static_cast<size_t>(&source - writes.data()));
  Moment moment = isSeen ? Moment::Next : write.eraserMoment;
  Value block = write.eraser ? pair(moment, write.eraser, source) : Value();
  if (!write.momentumEraser)
    return block;
  // Nothing that is written to S reaches the momentum. But the elimination needs every block.
  Value seen = pairOfMomentum(Moment::Previous, write.momentumEraser, source);
  if (source.isForMomentum)
    return b.add(block, seen);
  return block ? block : b.mul(b.number(0), seen);
}

Value ChunkForm::readStart(Value reader, Value weight, Value matrix) {
  return finishProduct(b.contract(b.mul(reader, weight), matrix, key));
}

/// Block Gaussian elimination. Only the block of a write that an eraser sees has a diagonal, and no
/// two writes see each other. So every pivot stays strictly lower triangular, and has an inverse.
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
  Value result = b.mul(ofRows, readStart(reader, ofKeys, state));
  if (Value weight = weightOfStart(moment))
    result = b.add(result, readStart(reader, weight, momentumState));
  for (const Write &write : writes)
    if (write.update)
      result = b.add(result, apply(pair(moment, reader, write), write.update, isEarly));
  return result;
}

/// total f ⊙ S + Σ_w (k_w ⊙ suffix f)ᵀ U_w
SmallVector<Value> ChunkForm::advance(ValueRange starts) {
  state = starts[stateIndex];
  if (momentum) {
    momentumState = starts[momentum->index];
    prepareMomentum();
  }
  solve(findUnknowns());
  SmallVector<Value> nexts(starts);
  Value &next = nexts[stateIndex];
  for (Value factor : {keyDecay, rowDecay})
    next = b.mul(decayOver(Span::Total, factor), next);
  if (momentum)
    next = flowIntoState(next);
  for (const Write &write : writes) {
    if (write.isForMomentum)
      continue;
    Value keys = b.mul(write.key, decayOver(Span::Suffix, keyDecay));
    Value updates = b.mul(write.update, decayOver(Span::Suffix, rowDecay));
    next = b.add(next, finishProduct(b.contract(keys, updates, rec::kTime)));
  }
  if (momentum)
    nexts[momentum->index] = advanceMomentum();
  return nexts;
}

} // namespace recurc
