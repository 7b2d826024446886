// The adjoints of the `chunk` ops. They are `chunk` ops again, and none divides by a decay or takes
// its logarithm, so a factor may be anything: an input, zero or negative.
//
// A pair and the two matmuls are the derivatives of one sum, Σ M[i, j] x[i] · y[j] over j ≤ i, by
// M, by x and by y. So the adjoints of each are the other two.
//
// A product of factors has, as its derivative by f[m], the product of the others: those before m
// times those after it. For the decay D[i, j] between two tokens that is
//
//     df[m] = Σ dD[i, j] D[i, m] E[m, j]   over j < m ≤ i,
//
// where E[m, j] = f[j + 1] ⋯ f[m − 1] is the `early` decay. For three tokens, D[1, 0] = f1, D[2, 1]
// = f2 and D[2, 0] = f1 f2, which gives
//
//     df1 = dD[1, 0] + dD[2, 0] f2,   df2 = dD[2, 1] + dD[2, 0] f1.
//
// The sum over j is one matrix product. Every term belongs to the gradient, so nothing cancels, as
// it would in a running sum of x ⊙ dx − y ⊙ dy.
#include "lowering/backward/Adjoints.h"

using namespace mlir;
using namespace recurc::rec;
using recurc::chunk::Span;
using recurc::chunk::Triangle;

namespace recurc {
namespace {

constexpr AxisSet kMatrixAxes{kTime, kSource};

/// Whether a matrix is known to be zero on its diagonal.
bool hasZeroDiagonal(Value matrix, AxisAnalysis &axes) {
  Operation *op = matrix.getDefiningOp();
  if (auto pair = dyn_cast<chunk::PairOp>(op))
    return pair.getTriangle() != Triangle::Lower;
  if (auto decay = dyn_cast<chunk::BetweenOp>(op))
    return decay.getEarly();
  return isa<arith::MulFOp, arith::NegFOp>(op) && llvm::any_of(op->getOperands(), [&](Value x) {
           return axes.of(x).has(kSource) && hasZeroDiagonal(x, axes);
         });
}

} // namespace

void Adjoints::activateChunkState(Value state) { activity[state] = perChunk[state] = true; }

bool Adjoints::isPerChunk(Value value) {
  if (perChunk.empty() || b.axes.of(value).has(kTime))
    return false;
  if (auto found = perChunk.find(value); found != perChunk.end())
    return found->second;
  Operation *op = value.getDefiningOp();
  bool isSo = isa<chunk::DecayOp>(op) || b.axes.summedBy(op).has(kTime) ||
              llvm::any_of(op->getOperands(), [&](Value x) { return isPerChunk(x); });
  return perChunk[value] = isSo;
}

void Adjoints::propagate(chunk::DecayOp op, Value adjoint) {
  Value f = op.getFactor();
  auto over = [&](Span span) { return b.make<chunk::DecayOp>(span, f, nullptr); };
  auto accumulate = [&](Value terms, bool isReverse) {
    return b.make<chunk::AccumulateOp>(terms, f, isReverse);
  };
  Value term;
  switch (op.getSpan()) {
  case Span::Before:
    term = b.mul(over(Span::Before), accumulate(adjoint, /*isReverse=*/true));
    break;
  case Span::Prefix: // prefix[i] = before[i] f[i]
    term = b.add(adjoint, accumulate(b.mul(adjoint, f), /*isReverse=*/true));
    term = b.mul(over(Span::Before), term);
    break;
  case Span::Suffix:
    term = b.mul(over(Span::Suffix), accumulate(adjoint, /*isReverse=*/false));
    break;
  case Span::Total:
    term = b.mul(over(Span::Before), adjoint);
    term = b.mul(over(Span::Suffix), term);
    break;
  }
  add(f, term, b.axes.of(term));
}

void Adjoints::propagate(chunk::BetweenOp op, Value adjoint) {
  Value early = b.make<chunk::BetweenOp>(op.getFactor(), /*early=*/true);
  Value upToToken = b.make<chunk::ComposeOp>(adjoint, early, /*transposed=*/true);
  add(op.getFactor(), b.transposedMatmul(b.mul(upToToken, op.getResult()), {}), {kTime});
}

/// The sum runs the other way for the terms. A factor lies on every path that passes its token.
void Adjoints::propagate(chunk::AccumulateOp op, Value adjoint) {
  Value ofTerms = b.make<chunk::AccumulateOp>(adjoint, op.getFactor(), !op.getReverse());
  add(op.getTerms(), ofTerms, {kTime});
  add(op.getFactor(), b.mul(ofTerms, op.getResult()), {kTime});
}

void Adjoints::propagate(chunk::PairOp op, Value adjoint) {
  Value reader = op.getReader(), writer = op.getWriter();
  if (op.getTriangle() != Triangle::Lower && !hasZeroDiagonal(adjoint, b.axes))
    adjoint = b.make<chunk::BelowOp>(adjoint);
  AxisSet from{kTime, b.axes.axis(op.getAxis())};
  add(reader, b.matmul(adjoint, writer), from);
  add(writer, b.transposedMatmul(adjoint, reader), from);
}

void Adjoints::propagate(chunk::MatmulOp op, Value adjoint) {
  Value tokens = op.getTokens();
  AxisSet features = b.axes.of(op).features();
  add(tokens, b.transposedMatmul(op.getMatrix(), adjoint), b.axes.of(op));
  Value ofMatrix = features.empty()
                       ? b.mul(adjoint, b.make<chunk::SourceOp>(tokens))
                       : b.make<chunk::PairOp>(Triangle::Lower, adjoint, tokens,
                                               b.axes.name(features.list().front()), Value());
  add(op.getMatrix(), ofMatrix, kMatrixAxes);
}

LogicalResult Adjoints::propagateInChunk(Operation *op, Value adjoint) {
  if (auto source = dyn_cast<chunk::SourceOp>(op)) {
    add(source.getInput(), b.transposedMatmul(adjoint, {}), {kTime});
    return success();
  }
  return TypeSwitch<Operation *, LogicalResult>(op)
      .Case<chunk::DecayOp, chunk::BetweenOp, chunk::AccumulateOp, chunk::PairOp, chunk::MatmulOp>(
          [&](auto known) {
            propagate(known, adjoint);
            return success();
          })
      .Default([&](Operation *) {
        obstacle =
            Obstacle{op->getLoc(), "'" + op->getName().getStringRef().str() + "' has no adjoint"};
        return failure();
      });
}

} // namespace recurc
