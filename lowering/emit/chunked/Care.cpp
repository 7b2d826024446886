// Two careful paths, for chunks on which the plain products would go wrong. Each is a branch that a
// scan warp takes by itself before a batch, so an ordinary chunk pays only for the test.
//
// VALUES THAT ARE NOT FINITE. y[i] = Σ M[i, j] x[j] over j ≤ i is a product with zeros above the
// diagonal. But 0 · NaN is NaN, so a NaN in x[m] would reach every token of the chunk, where a loop
// over tokens takes it only to i ≥ m. The *guard* replaces such entries of x by zero, and starts
// the sums of the later tokens from NaN. For x = (1, 2, NaN, 4), the product takes (1, 2, 0, 4) and
// adds to (0, 0, NaN, NaN).
//
// LARGE INVERSES. Where keys are nearly parallel and β is near 2, the entries of a delta rule's
// inverse W have alternating signs and a size near 2. The updates W R then cancel in each of their
// sums, and rounding W, R and the updates to bf16 gives an error of 3e-2. The *correction* adds
// what that rounding has left out. With x = hi + lo and M = M_hi + M_lo,
//
//     x M ≈ hi M_hi + (lo M_hi + hi M_lo),
//
// of which the first product is the usual one. That brings the error below 6e-3.
//
// Neither changes the bits of a token before the first that needs it.
#include "lowering/emit/chunked/PrepareRole.h"
#include "lowering/emit/chunked/ScanRole.h"
#include "lowering/support/Triangles.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {
namespace {

Value isLess(Code &b, Value x, Value y) {
  return b.make<arith::CmpFOp>(arith::CmpFPredicate::OLT, x, y);
}

/// Tiles are reduced only in f32, so tokens are compared as 2^23 + their number. That takes no
/// conversion, which would be hoisted out of the loop and keep its registers.
Value asPosition(Code &b, Value index) {
  constexpr int32_t kBitsOfTwoToThe23 = 0x4b000000;
  LayoutAttr layout = tile::layoutOf(index);
  Value bits = b.bitOr(index, b.make<tile::SplatOp>(index.getType(), b.i32(kBitsOfTwoToThe23)));
  return b.bitcast(bits, layout.tileOf(b.getF32Type()));
}

} // namespace

/// The largest magnitude of each entry among the inverses.
Value PrepareRole::sizesOfInverses() {
  Value sizes;
  for (auto inverse : problem.loop.getOps<chunk::InverseOp>()) {
    if (!sweeps.depths.contains(inverse))
      continue;
    Value size =
        b.make<math::AbsFOp>(keepTriangle(emit(inverse, bySource), chunk::Triangle::Lower));
    sizes = sizes ? b.make<arith::MaximumFOp>(sizes, size) : size;
  }
  return sizes;
}

/// An inverse of ordinary keys has ones on its diagonal, and smaller entries below.
void PrepareRole::storeAlarm() {
  Code::Values probes =
      llvm::map_to_vector(buffers.watched, [&](Value x) { return matrixForScan(x); });
  Value sizes = buffers.remainders.empty() ? Value() : sizesOfInverses();
  if (sizes) {
    Value own = renamed(sizes, bySource.getRegisters(), {});
    Value largest = reduce(tile::Combiner::Max, reduce(tile::Combiner::Max, own, kSource), kTime);
    LayoutAttr scalar = tile::layoutOf(largest);
    probes.push_back(
        b.select(isLess(b, splat(1, scalar), largest), splat(INFINITY, scalar), splat(0, scalar)));
  }
  Value isRaised = b.make<tile::AnyNotFiniteOp>(b.getI1Type(), ValueRange(probes));
  Value alarm = splat(b.select(isRaised, b.f32(INFINITY), b.f32(0)), project(byLane, {}));
  tile::StoreOp::create(b, alarm, view(buffers.alarm), b.i32(0));
  if (!sizes)
    return;
  b.when(rarely(isRaised), [&] {
    LayoutAttr tokens = project(bySource, {kTime});
    Value isLarge = isLess(b, splat(1, tokens), reduce(tile::Combiner::Max, sizes, kSource));
    Value index = asPosition(b, indexAlong(kTime, tokens));
    Value first =
        reduce(tile::Combiner::Min, b.select(isLarge, index, splat(INFINITY, tokens)), kTime);
    tile::StoreOp::create(b, first, view(buffers.firstLarge), b.i32(0));
    for (auto [matrix, buffer] : buffers.remainders) {
      Value tile = matrixForScan(matrix);
      tile::StoreOp::create(b, b.subf(tile, rounded(tile)), view(buffer), b.i32(0));
    }
  });
}

bool ScanRole::guards(const Product &product) {
  return problem.guardsTokens && product.axis == kSource;
}

/// A read of the state needs no correction, since the state has no terms that cancel.
bool ScanRole::corrects(const Product &product) {
  return !buffers.remainders.empty() && product.axis != key &&
         (buffers.remainders.contains(product.right) || batches.knownAfter(product.left) > 0);
}

/// To test an operand that comes from a product would lengthen the scan's critical path. Such an
/// operand is finite, short of an overflow, if the matrices and the tiles that go into it are.
/// Those are known early. A state that is not finite needs no guard: it spoils every token anyway.
Value ScanRole::needsCare() {
  if (careIsNeeded)
    return *careIsNeeded;
  llvm::SetVector<Value> reached;
  for (int batch = 1; batch <= batches.count(); ++batch)
    for (const Multiplication &x : batches.productsOf(batch))
      if (guards(x.product) && batches.knownAfter(x.product.left) > 0)
        reached.insert(x.product.left);
  Code::Values tiles;
  for (size_t i = 0; i < reached.size(); ++i) {
    if (batches.knownAfter(reached[i]) == 0) {
      tiles.push_back(emit(reached[i], byToken));
      continue;
    }
    for (Value operand : reached[i].getDefiningOp()->getOperands())
      if (AxisSet{kTime, row}.within(axes.of(operand)) && operand.getType().isF32())
        reached.insert(operand);
  }
  if (buffers.alarm.type)
    tiles.push_back(load(buffers.alarm, {}, project(byToken, {})));
  careIsNeeded =
      tiles.empty() ? Value() : b.make<tile::AnyNotFiniteOp>(b.getI1Type(), ValueRange(tiles));
  return *careIsNeeded;
}

Value ScanRole::guard(const Product &product, Value &tile, Value sum) {
  bool isPacked = !getElementTypeOrSelf(tile).isF32();
  Value x = isPacked ? b.make<tile::UnpackOp>(byToken.tileOf(b.getF32Type()), tile) : tile;
  Value isFinite = isLess(b, b.make<math::AbsFOp>(x), splat(INFINITY, byToken));
  tile = b.select(isFinite, x, splat(0, byToken));
  if (isPacked)
    tile = asOperand(tile);
  // The first token that each one reaches.
  Value index = indexAlong(kTime, byToken), reach = index;
  if (int block = blockOfZeros(product.right); block > 0)
    reach = b.add(b.bitOr(index, splat(b.i32(block - 1), byToken)), splat(b.i32(1), byToken));
  Value first = reduce(tile::Combiner::Min,
                       b.select(isFinite, splat(INFINITY, byToken), asPosition(b, reach)), kTime);
  return b.select(isLess(b, asPosition(b, index), broadcast(first, byToken)), sum,
                  splat(NAN, byToken));
}

Value ScanRole::correct(const Multiplication &x, Value tile, Value sum, Value firstLarge) {
  const Product &product = x.product;
  Value corrected = sum;
  auto addProduct = [&](Value left, Value buffer) {
    Value packed = asOperand(left);
    corrected = b.make<tile::MmaOp>(sum.getType(), tile::Atom::Warp, packed, buffer, corrected,
                                    product.isOverRows);
  };
  if (getElementTypeOrSelf(tile).isF32())
    addProduct(b.subf(tile, rounded(tile)), rightOperand(x).front());
  if (buffers.remainders.contains(product.right))
    addProduct(tile, view(buffers.remainders.lookup(product.right)));
  // The state, and the gradients of a backward pass, come after every token of the chunk.
  if (product.axis == kTime || problem.work.reverse)
    return corrected;
  Value index = asPosition(b, indexAlong(kTime, byToken));
  return b.select(isLess(b, index, broadcast(firstLarge, byToken)), sum, corrected);
}

void ScanRole::takeCare(MutableArrayRef<Ready> batch, MutableArrayRef<Value> sums) {
  // The branch carries each accumulator that it may change, and each tile that it guards.
  SmallVector<Value *> carried;
  Code::Values earlyTiles;
  bool needsCommonTest = false;
  for (Ready &ready : batch) {
    const Product &product = ready.multiplication.product;
    if (!guards(product) && !corrects(product))
      continue;
    Value &sum = sums[ready.accumulator];
    if (!sum)
      sum = splat(0, resultLayout(ready.multiplication));
    if (!llvm::is_contained(carried, &sum))
      carried.push_back(&sum);
    bool isEarly = batches.knownAfter(product.left) == 0;
    needsCommonTest |= corrects(product) || !isEarly;
    if (guards(product))
      carried.push_back(&ready.tile);
    if (guards(product) && isEarly)
      earlyTiles.push_back(ready.tile);
  }
  Value condition = needsCommonTest ? needsCare() : Value();
  if (!earlyTiles.empty()) {
    Value own = b.make<tile::AnyNotFiniteOp>(b.getI1Type(), ValueRange(earlyTiles));
    condition = condition ? b.bitOr(condition, own) : own;
  }
  if (!condition)
    return;

  auto changeIf = [&](Value isNeeded, function_ref<void()> change) {
    auto current = [&] {
      return Code::Values(llvm::map_to_vector(carried, [](Value *x) { return *x; }));
    };
    Code::Values before = current();
    auto changed = [&] {
      change();
      return current();
    };
    Code::Values after =
        b.choose(rarely(isNeeded), ValueRange(before).getTypes(), changed, [&] { return before; });
    for (auto [place, tile] : llvm::zip(carried, after))
      *place = tile;
  };
  changeIf(condition, [&] {
    for (Ready &x : batch)
      if (guards(x.multiplication.product))
        sums[x.accumulator] = guard(x.multiplication.product, x.tile, sums[x.accumulator]);
    if (buffers.remainders.empty())
      return;
    // Only a chunk whose alarm is raised has remainders.
    LayoutAttr scalar = project(byToken, {});
    Value alarm = b.make<tile::ScalarOp>(load(buffers.alarm, {}, scalar));
    changeIf(isLess(b, b.f32(0), alarm), [&] {
      Value firstLarge = load(buffers.firstLarge, {}, scalar);
      for (Ready &x : batch)
        if (corrects(x.multiplication.product))
          sums[x.accumulator] = correct(x.multiplication, x.tile, sums[x.accumulator], firstLarge);
    });
  });
}

} // namespace recurc::emit
