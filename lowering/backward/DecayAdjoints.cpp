#include "lowering/backward/DecayAdjoints.h"

using namespace mlir;
using namespace recurc::rec;
using recurc::chunk::Span;
using recurc::chunk::Triangle;

namespace recurc {

size_t DecayAdjoints::numberOf(SmallVector<Side> &sides, Value tokens, bool seesOwnFactor) {
  for (auto [number, side] : llvm::enumerate(sides))
    if (side.tokens == tokens && side.seesOwnFactor == seesOwnFactor)
      return number;
  sides.push_back({tokens, seesOwnFactor});
  return sides.size() - 1;
}

bool DecayAdjoints::gather(Operation *op) {
  Value result = op->getResult(0);
  if (auto decay = dyn_cast<chunk::DecayOp>(op); decay && decay.getSpan() == Span::Total) {
    totalWeight = b.add(totalWeight, adjoints.take(result));
    return true;
  }
  if (auto pair = dyn_cast<chunk::PairOp>(op); pair && pair.getFactor()) {
    if (Value adjoint = adjoints.take(result))
      gatherMatrix(adjoint, pair.getTriangle(), pair.getReader(), pair.getWriter());
    return true;
  }
  if (auto matmul = dyn_cast<chunk::MatmulOp>(op); matmul && matmul.getFactor()) {
    if (Value adjoint = adjoints.take(result))
      gatherMatmul(matmul, adjoint);
    return true;
  }
  if (!isa<arith::MulFOp>(op))
    return false;
  for (unsigned side : {0, 1}) {
    auto decay = op->getOperand(side).getDefiningOp<chunk::DecayOp>();
    if (!decay || decay.getSpan() == Span::Total)
      continue;
    if (Value adjoint = adjoints.take(result))
      gatherScaled(op->getOperand(1 - side), decay, adjoint);
    return true;
  }
  return false;
}

void DecayAdjoints::gatherScaled(Value tokens, chunk::DecayOp decay, Value adjoint) {
  bool isWriter = decay.getSpan() == Span::Suffix;
  Value weight = adjoint;
  // Along the rows, `tokens` is what a read has taken from the state. The scans need its adjoint,
  // so that is an ordinary product.
  if (isAlongRows && !isWriter) {
    adjoints.add(tokens, b.mul(adjoint, decay), tileAxes);
    if (!adjoints.isActive(factor))
      return;
    std::swap(tokens, weight);
  }
  SmallVector<Side> &sides = isWriter ? writers : readers;
  Side &side = sides[numberOf(sides, tokens, decay.getSpan() == Span::Prefix)];
  side.weight = b.add(side.weight, weight);
}

void DecayAdjoints::gatherMatmul(chunk::MatmulOp matmul, Value adjoint) {
  // ChunkForm applies a decay along the rows only to a pair.
  auto pair = cast<chunk::PairOp>(matmul.getMatrix().getDefiningOp());
  Triangle triangle = matmul.getEarly() ? Triangle::Early : pair.getTriangle();
  Value updates = matmul.getTokens();
  StringRef rows = b.axes.name(tileAxes.features().list().front());
  adjoints.add(pair, b.make<chunk::PairOp>(triangle, adjoint, updates, rows, factor),
               {kTime, kSource});
  if (adjoints.isActive(updates) || adjoints.isActive(factor))
    gatherMatrix(pair, triangle, adjoint, updates);
}

void DecayAdjoints::gatherMatrix(Value matrix, Triangle triangle, Value reader, Value writer) {
  size_t row = numberOf(readers, reader, /*seesOwnFactor=*/triangle != Triangle::Early);
  size_t column = numberOf(writers, writer, /*seesOwnFactor=*/false);
  Value &sum = matrices[{row, column}];
  sum = b.add(sum, matrix);
  if (triangle == Triangle::Lower)
    diagonals.push_back({diagonalOf(matrix), row, column});
}

Value DecayAdjoints::diagonalOf(Value matrix) {
  Operation *op = matrix.getDefiningOp();
  if (!b.axes.of(matrix).has(kSource))
    return matrix;
  if (auto source = dyn_cast<chunk::SourceOp>(op))
    return source.getInput();
  if (auto pair = dyn_cast<chunk::PairOp>(op))
    return b.contract(pair.getReader(), pair.getWriter(), b.axes.axis(pair.getAxis()));
  IRMapping diagonalsOf;
  for (Value operand : op->getOperands())
    diagonalsOf.map(operand, diagonalOf(operand));
  return b.clone(*op, diagonalsOf)->getResult(0);
}

void DecayAdjoints::addToReader(size_t reader, Value term) {
  // Along the rows, a reader is itself an adjoint.
  if (!isAlongRows)
    adjoints.add(readers[reader].tokens, term, tileAxes);
}

void DecayAdjoints::finish() {
  if (!totalWeight && readers.empty() && writers.empty())
    return;
  auto decayed = llvm::map_to_vector(readers, [&](const Side &side) {
    return side.seesOwnFactor ? b.mul(side.tokens, factor) : side.tokens;
  });
  auto weightsOf = [&](ArrayRef<Side> sides) {
    return llvm::map_to_vector(sides, [&](const Side &side) { return b.orZero(side.weight); });
  };
  SmallVector<Value> readerWeights = weightsOf(readers), writerWeights = weightsOf(writers), grid;
  for (size_t reader = 0; reader < readers.size(); ++reader)
    for (size_t writer = 0; writer < writers.size(); ++writer)
      grid.push_back(b.orZero(matrices[{reader, writer}]));
  auto op = chunk::DecayAdjointOp::create(
      b, SmallVector<Type>(1 + readers.size() + writers.size(), b.getF32Type()), factor,
      b.orZero(totalWeight), decayed, readerWeights,
      llvm::map_to_vector(writers, [](const Side &side) { return side.tokens; }), writerWeights,
      grid);

  adjoints.add(factor, op.ofFactor(), tileAxes);
  for (auto [number, reader] : llvm::enumerate(readers)) {
    Value term = op.ofReader(number);
    if (reader.seesOwnFactor) {
      adjoints.add(factor, b.mul(term, reader.tokens), tileAxes);
      term = b.mul(term, factor);
    }
    addToReader(number, term);
  }
  for (auto [number, writer] : llvm::enumerate(writers))
    adjoints.add(writer.tokens, op.ofWriter(number), tileAxes);
  for (auto [entries, reader, writer] : diagonals) {
    addToReader(reader, b.mul(entries, writers[writer].tokens));
    adjoints.add(writers[writer].tokens, b.mul(entries, readers[reader].tokens), tileAxes);
  }
}

} // namespace recurc
