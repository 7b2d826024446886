// The chunk form of a step with a momentum Z, which LinearStep.h writes as
//
//     Z′ = e Z + its own writes,   S ← f S + λ Z′ + μ Z + its own writes.
//
// Z alone is an ordinary state with the decay e. Only what passes from it into S is new. Write D
// for the decays between tokens, and E for the early ones, which leave out the later token's
// factor. At token m, S receives
//
//     n[m]    = λ_m prefix e[m] + μ_m before e[m]   times the momentum at the chunk's start,
//     N[m, j] = λ_m D_e[m, j] + μ_m E_e[m, j]       times what token j has written to the momentum.
//
// From there on it decays by f. So before token i, S holds the *carried* weights
//
//     Σ_{m < i} E_f[i, m] n[m]   and   Σ_{m < i} E_f[i, m] N[m, j]
//
// of those, and after it f_i times as much, plus n[i] and N[i, j]. They take the place of `prefix`
// and of a pair's decay in ChunkForm.h. With λ = 1, μ = 0, e = 1/2 and f = 1, a write of token 0
// has N = (1, 1/2, 1/4), and S holds 1, 3/2 and 7/4 of it after the first three tokens.
#include "lowering/chunk/ChunkForm.h"

using namespace mlir;
using recurc::chunk::Span;
using recurc::chunk::Triangle;

namespace recurc {

void ChunkForm::prepareMomentum() {
  Value e = momentum->decay;
  if (Value weight = momentum->weightOfNext) {
    inflowOfStart = b.mul(weight, decayOver(Span::Prefix, e));
    inflowOfWrites = b.mul(weight, b.make<chunk::BetweenOp>(e, /*early=*/false));
  }
  if (Value weight = momentum->weightOfPrevious) {
    inflowOfStart = b.add(inflowOfStart, b.mul(weight, decayOver(Span::Before, e)));
    inflowOfWrites =
        b.add(inflowOfWrites, b.mul(weight, b.make<chunk::BetweenOp>(e, /*early=*/true)));
  }
  // Two states that only read each other have no inflow.
  if (!inflowOfStart) {
    inflowOfWrites = b.mul(b.number(0), b.make<chunk::BetweenOp>(e, /*early=*/true));
    carriedWeights = inflowOfWrites;
    return;
  }
  carriedStart = b.make<chunk::AccumulateOp>(inflowOfStart, decay, /*reverse=*/false);
  carriedWeights = b.make<chunk::ComposeOp>(b.make<chunk::BetweenOp>(decay, /*early=*/true),
                                            inflowOfWrites, /*transposed=*/false);
}

/// Null if nothing flows in.
Value ChunkForm::weightOfStart(Moment moment) {
  if (!carriedStart || moment == Moment::Previous)
    return carriedStart;
  return b.add(b.mul(decay, carriedStart), inflowOfStart);
}

Value ChunkForm::weightsOfWrites(Moment moment) {
  if (moment == Moment::Previous)
    return carriedWeights;
  return b.add(b.mul(decay, carriedWeights), inflowOfWrites);
}

Value ChunkForm::pairOfMomentum(Moment moment, Value reader, const Write &write) {
  Triangle triangle = moment == Moment::Next ? Triangle::Lower : Triangle::Early;
  return finishProduct(
      b.make<chunk::PairOp>(triangle, reader, write.key, axes.name(key), momentum->decay));
}

Value ChunkForm::readMomentum(Value reader, Moment moment) {
  Span span = moment == Moment::Next ? Span::Prefix : Span::Before;
  Value result = readStart(reader, decayOver(span, momentum->decay), momentumState);
  for (const Write &write : writes)
    if (write.update && write.isForMomentum)
      result = b.add(result, b.matmul(pairOfMomentum(moment, reader, write), write.update));
  return result;
}

/// What S receives at token m reaches the chunk's end times suffix f[m]. Of the write of token j,
/// that is λ_j at once, and (λ_m e_m + μ_m) E_e[m, j] at each later token.
Value ChunkForm::flowIntoState(Value decayed) {
  if (!carriedStart)
    return decayed;
  Value toEnd = decayOver(Span::Suffix, decay), atOnce, ofPrevious = momentum->weightOfPrevious;
  if (Value weight = momentum->weightOfNext) {
    atOnce = b.mul(toEnd, weight);
    ofPrevious = b.add(ofPrevious, b.mul(weight, momentum->decay));
  }
  Value later =
      b.make<chunk::AccumulateOp>(b.mul(toEnd, ofPrevious), momentum->decay, /*reverse=*/true);
  Value weights = b.add(atOnce, later);
  Value next = b.add(decayed, b.mul(b.contract(toEnd, inflowOfStart, rec::kTime), momentumState));
  for (const Write &write : writes)
    if (write.isForMomentum)
      next = b.add(next,
                   finishProduct(b.contract(b.mul(write.key, weights), write.update, rec::kTime)));
  return next;
}

Value ChunkForm::advanceMomentum() {
  Value next = b.mul(decayOver(Span::Total, momentum->decay), momentumState);
  for (const Write &write : writes) {
    if (!write.isForMomentum)
      continue;
    Value keys = b.mul(write.key, decayOver(Span::Suffix, momentum->decay));
    next = b.add(next, finishProduct(b.contract(keys, write.update, rec::kTime)));
  }
  return next;
}

} // namespace recurc
