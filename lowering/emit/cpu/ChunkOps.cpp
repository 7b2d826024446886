// The loops of the `chunk` ops. Only the entries j ≤ i of a matrix between tokens are defined.
#include "lowering/emit/cpu/Evaluator.h"
#include "lowering/support/Triangles.h"

#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::cpu {

void Evaluator::decay(chunk::DecayOp op) {
  Array result = define(op);
  AxisSet features = result.axes.features();
  chunk::Span span = op.getSpan();
  arrays.forEach(features, arrays.last(features), [&](const Point &outer) {
    Value tokens = arrays.count(kTime);
    Value total = fold(tokens, 1, arrays.splat(1, outer), [&](Value index, Value product) {
      Point point =
          outer.with(kTime, span == chunk::Span::Suffix ? b.sub(b.sub(tokens, 1), index) : index);
      Value next = b.mulf(product, at(op.getFactor(), point));
      if (span != chunk::Span::Total)
        arrays.store(span == chunk::Span::Prefix ? next : product, result, point);
      return next;
    });
    if (span == chunk::Span::Total)
      arrays.store(total, result, outer);
  });
}

void Evaluator::accumulate(chunk::AccumulateOp op) {
  Array result = define(op);
  AxisSet features = result.axes.features();
  arrays.forEach(features, arrays.last(features), [&](const Point &outer) {
    Value tokens = arrays.count(kTime);
    fold(tokens, 1, arrays.splat(0, outer), [&](Value index, Value sum) {
      Point point = outer.with(kTime, op.getReverse() ? b.sub(b.sub(tokens, 1), index) : index);
      arrays.store(sum, result, point);
      // The first token's factor is in no product, so it must not turn the empty sum into NaN.
      Value kept = b.select(b.equal(index, 0), sum, b.mulf(sum, at(op.getFactor(), point)));
      return b.addf(kept, at(op.getTerms(), point));
    });
  });
}

/// The adjoint of reader i is a sum by Horner's rule: it starts from E[i], and at each j < i it is
/// multiplied by f[j] and gains M[i, j] w[j]. That loop is then run backwards, for the adjoints of
/// f and w. The terms with t and F are those of one more reader, which is 1 and follows the last
/// token.
void Evaluator::decayAdjoint(chunk::DecayAdjointOp op) {
  AxisSet has = axes.of(op.ofFactor()), features = has.features();
  for (Value result : op.getResults()) {
    Array array = define(result);
    arrays.forEach(has, arrays.last(has),
                   [&](const Point &point) { arrays.store(arrays.splat(0, point), array, point); });
  }
  Array sumsBefore = arrays.allocate(has);
  auto addProduct = [&](Value result, const Point &point, Value x, Value y) {
    arrays.store(multiplyAdd(x, y, at(result, point)), stored[result], point);
  };
  // `weightOf` gives a writer's M or F at a source token. Returns the reader's adjoint.
  auto read = [&](const Point &row, Value start, Value reader,
                  function_ref<Value(size_t, const Point &)> weightOf) {
    Value sources = row.index[kTime];
    Value total = fold(sources, 1, start, [&](Value j, Value sum) {
      Point source = row.with(kTime, j);
      arrays.store(sum, sumsBefore, source);
      sum = b.mulf(sum, at(op.getFactor(), source));
      for (auto [number, writer] : llvm::enumerate(op.getWriters()))
        sum = multiplyAdd(weightOf(number, source), at(writer, source), sum);
      return sum;
    });
    fold(sources, 1, reader, [&](Value back, Value decayed) {
      Point source = row.with(kTime, b.sub(b.sub(sources, 1), back));
      addProduct(op.ofFactor(), source, decayed, arrays.load(sumsBefore, source));
      for (size_t number = 0; number < op.getWriters().size(); ++number)
        addProduct(op.ofWriter(number), source, weightOf(number, source), decayed);
      return b.mulf(decayed, at(op.getFactor(), source));
    });
    return total;
  };
  arrays.forEach(features, arrays.last(features), [&](const Point &outer) {
    Value tokens = arrays.count(kTime);
    read(outer.with(kTime, tokens), at(op.getTotalWeight(), outer), arrays.splat(1, outer),
         [&](size_t writer, const Point &source) {
           return at(op.getWriterWeights()[writer], source);
         });
    for (size_t reader = 0; reader < op.getReaders().size(); ++reader) {
      b.loop(b.i64(0), tokens, 1, [&](Value i) {
        Point row = outer.with(kTime, i);
        Value start = at(op.getReaderWeights()[reader], row);
        Value total = read(
            row, start, at(op.getReaders()[reader], row), [&](size_t writer, const Point &source) {
              return at(op.matrixOf(reader, writer), row.with(kSource, source.index[kTime]));
            });
        arrays.store(total, stored[op.ofReader(reader)], row);
      });
    }
  });
}

/// For each token i, j runs from i down to 0, and the product gains f[j] after each.
void Evaluator::between(chunk::BetweenOp op) {
  Array result = define(op);
  arrays.forEach({kTime}, kNoAxis, [&](const Point &row) {
    Value i = row.index[kTime], one = arrays.splat(1, row);
    arrays.store(op.getEarly() ? arrays.splat(0, row) : one, result, row.with(kSource, i));
    fold(i, 1, op.getEarly() ? one : at(op.getFactor(), row), [&](Value back, Value product) {
      Value j = b.sub(b.sub(i, 1), back);
      arrays.store(product, result, row.with(kSource, j));
      return b.mulf(product, at(op.getFactor(), row.with(kTime, j)));
    });
  });
}

void Evaluator::below(chunk::BelowOp op) {
  Array result = define(op);
  copy(op.getMatrix(), result);
  arrays.forEach({kTime}, kNoAxis, [&](const Point &row) {
    arrays.store(arrays.splat(0, row), result, row.with(kSource, row.index[kTime]));
  });
}

void Evaluator::pairWithoutDecay(chunk::PairOp op, const Array &result) {
  Axis axis = axes.axis(op.getAxis());
  arrays.forEach({kTime}, kNoAxis, [&](const Point &row) {
    Value i = row.index[kTime];
    Point start = row;
    start.vectorAxis = axis;
    start.lanes = arrays.lanesAlong(axis);
    auto addTerms = [&](Value j, Value index, Value sum) {
      Point point = start.with(axis, index);
      Value reader = arrays.maskTail(at(op.getReader(), point), 0, point);
      Value writer = arrays.maskTail(at(op.getWriter(), point.with(kTime, j)), 0, point);
      return multiplyAdd(reader, writer, sum);
    };
    b.loop(b.i64(0), op.getTriangle() == chunk::Triangle::Lower ? b.add(i, 1) : i, 1, [&](Value j) {
      Value terms = fold(arrays.count(axis), start.lanes, arrays.splat(0, start),
                         [&](Value index, Value sum) { return addTerms(j, index, sum); });
      arrays.store(acrossLanes(Reduction::Sum, terms), result, row.with(kSource, j));
    });
  });
}

/// For each token i, j runs from i down to 0. The reader is multiplied by f[j] after each j, so
/// that it has always been decayed by Π f[m] over j < m ≤ i, without any division.
void Evaluator::pair(chunk::PairOp op) {
  Array result = define(op);
  Axis axis = axes.axis(op.getAxis());
  arrays.forEach(result.axes, kSource,
                 [&](const Point &point) { arrays.store(arrays.splat(0, point), result, point); });
  if (!op.getFactor())
    return pairWithoutDecay(op, result);
  arrays.forEach({kTime, axis}, axis, [&](const Point &row) {
    Value i = row.index[kTime];
    auto passed = [&](Value reader, const Point &token) {
      return b.mulf(reader, at(op.getFactor(), token));
    };
    Value reader = at(op.getReader(), row);
    bool isStrict = op.getTriangle() != chunk::Triangle::Lower;
    Value sources = isStrict ? i : b.add(i, 1);
    fold(sources, 1, op.getTriangle() == chunk::Triangle::Strict ? passed(reader, row) : reader,
         [&](Value back, Value decayed) {
           Value j = b.sub(b.sub(sources, 1), back);
           Point source = row.with(kTime, j), entry = Point().with(kTime, i).with(kSource, j);
           Value terms = arrays.maskTail(b.mulf(decayed, at(op.getWriter(), source)), 0, source);
           Value sum = acrossLanes(Reduction::Sum, terms);
           arrays.store(b.addf(arrays.load(result, entry), sum), result, entry);
           return passed(decayed, source);
         });
  });
}

/// Forward substitution: row i of the inverse is e_i − Σ L[i, m] · (row m) over m < i.
void Evaluator::inverse(chunk::InverseOp op) {
  Array result = define(op);
  arrays.forEach(result.axes, kSource, [&](const Point &point) {
    Value i = point.index[kTime], columns = arrays.laneIndices(point);
    Value zero = arrays.splat(0, point), one = arrays.splat(1, point);
    Value unit = b.select(b.equal(columns, arrays.broadcast(b.narrow(i), point)), one, zero);
    Value row = fold(i, 1, unit, [&](Value m, Value sum) {
      Value weight = at(op.getMatrix(), Point().with(kTime, i).with(kSource, m));
      weight = arrays.broadcast(b.make<vector::ExtractOp>(weight, int64_t{0}), point);
      Value next = b.subf(sum, b.mulf(weight, arrays.load(result, point.with(kTime, m))));
      // Row m has zeros in its later columns, which must not take a NaN from its weight.
      return b.select(b.atLeast(arrays.broadcast(b.narrow(m), point), columns), next, sum);
    });
    arrays.store(row, result, point);
  });
}

void Evaluator::composeTransposed(chunk::ComposeOp op, const Array &result) {
  // The zeros on the diagonal of an early decay are left out, since 0 · NaN is NaN.
  auto decay = op.getRhs().getDefiningOp<chunk::BetweenOp>();
  int diagonal = decay && decay.getEarly() ? 0 : 1;
  arrays.forEach({kTime}, kNoAxis, [&](const Point &row) {
    b.loop(b.i64(0), b.add(row.index[kTime], 1), 1, [&](Value j) {
      Value total = fold(b.add(j, diagonal), 1, arrays.splat(0, row), [&](Value m, Value sum) {
        Point left = row.with(kSource, m);
        return multiplyAdd(at(op.getLhs(), left), at(op.getRhs(), left.with(kTime, j)), sum);
      });
      arrays.store(total, result, row.with(kSource, j));
    });
  });
}

void Evaluator::compose(chunk::ComposeOp op) {
  Array result = define(op);
  if (op.getTransposed())
    return composeTransposed(op, result);
  arrays.forEach(result.axes, kSource, [&](const Point &point) {
    Value i = point.index[kTime], zero = arrays.splat(0, point);
    Value row = fold(b.add(i, 1), 1, zero, [&](Value m, Value sum) {
      Value weight = at(op.getLhs(), Point().with(kTime, i).with(kSource, m));
      weight = arrays.broadcast(b.make<vector::ExtractOp>(weight, int64_t{0}), point);
      Value isLower = b.atLeast(arrays.broadcast(b.narrow(m), point), arrays.laneIndices(point));
      return b.select(isLower, multiplyAdd(weight, at(op.getRhs(), point.with(kTime, m)), sum),
                      sum);
    });
    arrays.store(row, result, point);
  });
}

void Evaluator::matmulTransposed(chunk::MatmulOp op, const Array &result) {
  // The zeros on the diagonal of a strict matrix are left out, since 0 · NaN is NaN.
  int skipped = blockOfZeros(op.getMatrix()) == 0 ? 0 : 1;
  arrays.forEach(result.axes, arrays.last(result.axes.features()), [&](const Point &point) {
    Value j = point.index[kTime], first = b.add(j, skipped);
    Value readers = b.sub(arrays.count(kTime), first);
    Value total = fold(readers, 1, arrays.splat(0, point), [&](Value ahead, Value sum) {
      Point reader = point.with(kTime, b.add(first, ahead));
      return multiplyAdd(at(op.getMatrix(), reader.with(kSource, j)), at(op.getTokens(), reader),
                         sum);
    });
    arrays.store(total, result, point);
  });
}

void Evaluator::matmul(chunk::MatmulOp op) {
  Array result = define(op);
  if (op.getTransposed())
    return matmulTransposed(op, result);
  bool hasDiagonal = blockOfZeros(op.getMatrix()) == 0;
  arrays.forEach(result.axes, arrays.last(result.axes.features()), [&](const Point &point) {
    Value sources = b.add(point.index[kTime], 1);
    Value total = fold(sources, 1, arrays.splat(0, point), [&](Value j, Value sum) {
      Point source = point.with(kTime, j);
      // Horner's rule: the sum so far decays by each token that follows it.
      if (op.getFactor()) {
        Value isSkipped =
            op.getEarly() ? b.bitOr(b.equal(j, 0), b.equal(j, point.index[kTime])) : b.equal(j, 0);
        sum = b.select(isSkipped, sum, b.mulf(sum, at(op.getFactor(), source)));
      }
      Value weight = at(op.getMatrix(), point.with(kSource, j));
      Value added = multiplyAdd(weight, at(op.getTokens(), source), sum);
      return hasDiagonal ? added : b.select(b.equal(j, point.index[kTime]), sum, added);
    });
    arrays.store(total, result, point);
  });
}

} // namespace recurc::cpu
