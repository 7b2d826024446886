// How each role of a map gets a value into its registers.
#include "lowering/emit/map/MapEmitter.h"
#include "lowering/support/Rotations.h"
#include "lowering/support/Triangles.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {

LayoutAttr MapEmitter::byToken(Axis columnAxis, int columns) {
  return LayoutAttr::fragment(kernel.nameOf(kTime), problem.chunk, kernel.nameOf(columnAxis),
                              columns, kWarpsInWarpgroup);
}

LayoutAttr MapEmitter::byKey(int tokens) {
  return LayoutAttr::fragment(kernel.nameOf(key), schedule::kDividedSlice, kernel.nameOf(kTime),
                              tokens, kWarpsInWarpgroup);
}

LayoutAttr MapEmitter::layoutFor(AxisSet has) {
  if (has.has(key))
    return project(bySlice, has);
  return project(has.has(row) ? byPanel : bySource, has);
}

bool MapEmitter::isPadded(Axis axis) {
  if (axis == key)
    return problem.keys != schedule.paddedKeys(problem);
  return axis != row || problem.rows % schedule.panel != 0;
}

bool MapEmitter::vanishesOnPadding(Value value, Axis axis) {
  return problem.paddingOf(value, axis) == schedule::Padding::Zero;
}

Value MapEmitter::clean(Value value, LayoutAttr layout) {
  Value tile = summand(value, layout, kTime);
  Axis feature = axes.axis(layout.columnAxis());
  return vanishesOnPadding(value, feature) ? tile : fillPadding(tile, feature, 0);
}

Value MapEmitter::produce(Value value, LayoutAttr layout) {
  Operation *op = value.getDefiningOp();
  MapShape shape = problem.shapeOf(value);
  if (shape == MapShape::Vector)
    return produceVector(value, layout);
  if (shape == MapShape::Matrix)
    return produceMatrix(op, layout);
  if (role() != MapRole::Gates && steps.invariants.contains(value)) {
    SmallVector<Axis> features = axes.of(value).features().list();
    return b.make<tile::LoadOp>(layout.tileOf(b.getF32Type()), vectors.lookup(value),
                                features.empty() ? b.i32(0) : origins()[features.front()]);
  }
  if (shape == MapShape::Invariant)
    return TileEmitter::produce(value, layout);

  if (auto rotation = dyn_cast<RotateOp>(op))
    return produceRotation(rotation, layout);
  if (auto twist = dyn_cast<TwistOp>(op)) {
    Value turned = emit(twist.getLhs(), byPiece);
    return twistFragments(turned, emit(twist.getRhs(), byPiece), twist.getAngleAxisAttr());
  }
  if (isa<InputOp>(op)) {
    Value column = b.i32(0);
    if (shape == MapShape::ByKey)
      column = problem.dividesKeys()
                   ? b.mul(origins()[kTime], schedule.slice / schedule::kBlockTokens)
                   : origins()[key];
    return b.make<tile::LoadOp>(layout.tileOf(b.getF32Type()), inputs.lookup(value), column);
  }
  if (problem.isProduct(value))
    return addTerm({}, value, layout);
  if (isa<arith::AddFOp>(op)) {
    for (unsigned side : {1, 0})
      if (Value term = op->getOperand(side); problem.isProduct(term) && term.hasOneUse())
        return addTerm(emit(op->getOperand(1 - side), layout), term, layout);
  }
  return TileEmitter::produce(value, layout);
}

//===--- Rotations ---===//

Value MapEmitter::produceRotation(RotateOp op, LayoutAttr layout) {
  // Turned keys are taken as the products had them. That saves turning them again, and makes the
  // twists of keys and of queries cancel where they should.
  if (Value stored = operands.lookup(op))
    return b.make<tile::LoadOp>(layout.tileOf(b.getF32Type()), stored, origins()[key]);
  Value buffer = inputs.lookup(storedAngleOf(op));
  auto readAngles = [&](LayoutAttr pairs) { return loadAngles(buffer, pairs); };
  if (layout == byPiece)
    return rotateFragment(op, layout, readAngles);
  // The buffer may have fewer angles than a whole slice has pairs.
  Value whole = emit(op.getInput(), layout);
  Code::Values pieces;
  forEachPiece(origins()[key], schedule.slice, [&](int distance) {
    remember(op.getInput(), pieceOf(whole, distance));
    pieces.push_back(rotateFragment(op, byPiece, readAngles));
  });
  return b.make<tile::SpliceOp>(whole.getType(), pieces, axes.name(key), 0);
}

//===--- Vectors ---===//

Value MapEmitter::produceVector(Value vector, LayoutAttr layout) {
  bool isOwn = problem.roleOfVector(vector) == role() && !problem.isTileSum(vector);
  if (!isOwn && vectors.contains(vector))
    return loadVector(vectors[vector], layout);
  if (auto decay = vector.getDefiningOp<chunk::DecayOp>())
    return produceDecay(decay, byLane);
  if (auto sum = vector.getDefiningOp<chunk::AccumulateOp>()) {
    // The role has too few registers to keep the factor's butterfly for the next such sum.
    Value tile;
    emit(sum.getTerms(), project(byLane, axes.of(sum.getTerms())));
    scoped([&] { tile = produceAccumulation(sum, byLane); });
    return tile;
  }
  return TileEmitter::produce(vector, layout);
}

Value MapEmitter::computeVector(Value vector) {
  Operation *op = vector.getDefiningOp();
  if (!problem.isTileSum(vector)) {
    Value tile = emit(vector, project(byLane, axes.of(vector)));
    return axes.of(vector).has(kTime) ? fillPadding(tile, kTime, 0) : tile;
  }
  if (problem.stateDotOf(vector)) {
    Value tile = swept.lookup(vector);
    if (problem.dividesKeys())
      return tile;
    if (dotsStatesOnTensorCores())
      return sumAcrossWarps(tile, key);
    return sumAcrossWarps(reduce(tile::Combiner::Sum, tile, key), row);
  }
  if (chunk::PairOp pair = problem.pairWithDiagonal(vector)) {
    Value band = ownBand(swept.lookup(pair)), isDiagonal = isOnLevel(0);
    Value diagonal = b.select(isDiagonal, band, splat(0, tile::layoutOf(band)));
    return fillPadding(reduce(tile::Combiner::Sum, diagonal, kSource), kTime, 0);
  }
  if (problem.sumsRows(vector))
    return fillPadding(swept.lookup(vector), kTime, 0);
  auto matmul = dyn_cast<chunk::MatmulOp>(op);
  if (!matmul) {
    Value sum;
    forEachPiece(b.i32(0), schedule.paddedKeys(problem),
                 [&](int) { sum = addColumns(op, byPiece, sum); });
    return fillPadding(sum, kTime, 0);
  }

  Value terms = triangle(matmul.getMatrix()), tokens = matmul.getTokens();
  if (auto constant = tokens.getDefiningOp<ConstantOp>();
      !constant || !constant.getValue().isExactlyValue(1)) {
    bool isBySource = !matmul.getTransposed() && axes.of(tokens).has(kTime);
    terms = b.mulf(terms, isBySource ? broadcast(loadVector(vectors.lookup(tokens),
                                                            project(bySource, {kSource})),
                                                 bySource)
                                     : emit(tokens, bySource));
  }
  return matmul.getTransposed() ? sumAcrossWarps(terms, kTime)
                                : reduce(tile::Combiner::Sum, terms, kSource);
}

Value MapEmitter::storeVector(Value tile, StringRef ring) {
  StringAttr none = b.getStringAttr("");
  tile::Shape shape = tile::shapeOf(tile.getType());
  auto [axis, size] = shape.empty() ? tile::Extent{none, 1} : shape[0];
  auto type = BufferType::get(b.getContext(), b.getF32Type(), none, 1, axis, size, 0);
  Value buffer = role() == MapRole::Gates
                     ? b.make<tile::AllocOp>(type, "gates", schedule::kGateSlots)
                     : b.make<tile::AllocOp>(type, ring, schedule::kHandOverSlots);
  tile::StoreOp::create(b, tile, buffer, b.i32(0));
  return buffer;
}

Value MapEmitter::loadVector(Value buffer, LayoutAttr layout) {
  auto type = cast<BufferType>(buffer.getType());
  if (SmallVector<StringAttr> names = layout.axes();
      !names.empty() && names[0] != type.getColumnAxis())
    buffer =
        b.make<tile::AliasOp>(BufferType::get(b.getContext(), b.getF32Type(), type.getRowAxis(), 1,
                                              names[0], type.getColumns(), 0),
                              buffer);
  bool hasTokens = layout.extent(kernel.nameOf(kTime)) > 1;
  return b.make<tile::LoadOp>(layout.tileOf(b.getF32Type()), buffer,
                              hasTokens ? origins()[kTime] : b.i32(0));
}

void MapEmitter::storeInvariant(Value value) {
  enter(MapRole::Gates);
  Axis along = axes.of(value).has(row) ? row : key;
  auto layout = LayoutAttr::cyclic(
      b.getContext(), {{kernel.nameOf(along), schedule.entriesOfInvariant(value, problem)}},
      /*warps=*/1);
  scoped([&] {
    origins()[along] = b.i32(0);
    vectors[value] = storeVector(emit(value, project(layout, axes.of(value))));
  });
}

//===--- Matrices ---===//

void MapEmitter::storeDecay(Value factor) {
  enter(MapRole::Gates);
  SplitDecay split = splitDecay(factor, byLane);
  Value reciprocals = b.make<arith::DivFOp>(splat(1, byLane), split.mantissas);
  std::array tiles{split.earlierExponents, split.earlierMantissas, split.exponents, reciprocals};
  for (auto [buffer, tile] : llvm::zip(decays[factor], tiles))
    buffer = storeVector(tile);
}

/// 2^(E[i − 1] − E[j]) · M[i − 1] / M[j], in the terms of SplitDecay.
Value MapEmitter::earlyDecay(Value factor) {
  if (Value known = recall(factor, bySource, kEarlyDecayMatrix))
    return known;
  auto along = [&](Axis axis, Value buffer) {
    return broadcast(loadVector(buffer, project(bySource, {axis})), bySource);
  };
  auto [laterExponents, laterMantissas, exponents, reciprocals] = decays.lookup(factor);
  Value later = along(kTime, laterExponents), numerator = along(kTime, laterMantissas);
  Value power = b.make<math::Exp2Op>(b.subf(later, along(kSource, exponents)));
  Value decay = b.mulf(power, b.mulf(numerator, along(kSource, reciprocals)));
  // The power may be infinite outside the triangle, so it is selected away, never multiplied.
  return remember(factor, keepTriangle(decay, /*isStrict=*/true), kEarlyDecayMatrix);
}

Value MapEmitter::keepTriangle(Value matrix, bool isStrict) {
  Value i = indexAlong(kTime, bySource), j = indexAlong(kSource, bySource);
  Value isKept = isStrict ? b.less(j, i) : b.atLeast(i, j);
  return b.select(isKept, matrix, splat(0, bySource));
}

Value MapEmitter::triangle(Value matrix) {
  Value tile = summand(matrix, bySource, kTime);
  return problem.isZeroAbove(matrix) ? tile : keepTriangle(tile, /*isStrict=*/false);
}

Value MapEmitter::produceMatrix(Operation *op, LayoutAttr layout) {
  return TypeSwitch<Operation *, Value>(op)
      .Case([&](chunk::PairOp pair) {
        Value tile = problem.sumsRows(pair) ? swept.lookup(pair)
                                            : multiply({operandOf(pair.getReader())},
                                                       {operandOf(pair.getWriter())}, {}, bySource);
        return pair.getTriangle() == chunk::Triangle::Lower ? tile
                                                            : keepTriangle(tile, /*isStrict=*/true);
      })
      .Case([&](chunk::BetweenOp decay) {
        Value early = earlyDecay(decay.getFactor());
        if (decay.getEarly())
          return early;
        Value below = b.mulf(early, emit(decay.getFactor(), bySource));
        Value i = indexAlong(kTime, bySource);
        Value isDiagonal = b.equal(i, indexAlong(kSource, bySource));
        return b.select(isDiagonal, splat(1, bySource), below);
      })
      .Case([&](chunk::BelowOp below) {
        return keepTriangle(emit(below.getMatrix(), bySource), /*isStrict=*/true);
      })
      .Case([&](chunk::ComposeOp product) {
        // The right operand is zero above its diagonal, which confines the sum to m ≤ j, or
        // to j ≤ m if it is not transposed. Only then do the left one's entries above its own
        // matter.
        Value left = product.getTransposed() ? summand(product.getLhs(), bySource, kTime)
                                             : triangle(product.getLhs());
        watchOperand(product.getLhs(), left);
        return multiply({left}, {operandOf(product.getRhs()), !product.getTransposed()}, {},
                        bySource);
      })
      .Case([&](chunk::SourceOp source) {
        Value input = source.getInput();
        return axes.of(input).has(kTime) ? loadVector(vectors.lookup(input), layout)
                                         : emit(input, layout);
      })
      .Default([&](Operation *) {
        Value matrix = op->getResult(0), tile = TileEmitter::produce(matrix, layout);
        // In an elementwise product of two matrices, one may have zeros above the diagonal where
        // the other has a NaN. 0 · NaN is NaN, so those entries are set to zero again.
        if (problem.isCareful && isa<arith::MulFOp>(op) && layout == bySource &&
            problem.isZeroAbove(matrix))
          return keepTriangle(tile, /*isStrict=*/blockOfZeros(matrix) > 0);
        return tile;
      });
}

} // namespace recurc::emit
