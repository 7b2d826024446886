// The careful path, for chunks on which the plain products go wrong. A scan warp tests its chunk
// while the last products run. If need be, it then finds its results again by itself, with the
// warp's own matrix instruction. So an ordinary chunk pays for one branch, and no product waits for
// a test. There are two causes.
//
// VALUES THAT ARE NOT FINITE. y[i] = Σ M[i, j] x[j] over j ≤ i is a product with zeros above the
// diagonal. But 0 · NaN is NaN, so a NaN in x[m] would reach every token of the chunk, where a loop
// over tokens takes it only to i ≥ m. The *guard* replaces such entries of x by zero, and starts
// the sums of the later tokens from NaN. For x = (1, 2, NaN, 4), the product takes (1, 2, 0, 4) and
// adds to (0, 0, NaN, NaN). The state needs no guard, since it comes after every token. A scan
// that runs backwards does the same with the tokens counted from the last.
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
#include "lowering/schedule/Marks.h"
#include "lowering/support/Triangles.h"

#include "llvm/Support/SaveAndRestore.h"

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

Value Role::placesInOrder(LayoutAttr layout, bool isTransposed) {
  Value order = orderAlong(kTime, layout);
  return isTransposed ? b.bitXor(order, splat(b.i32(problem.chunk - 1), layout)) : order;
}

Role::Finite Role::takeFinite(Value tokens, int block, bool isTransposed) {
  LayoutAttr layout = tile::layoutOf(tokens);
  Value isFinite = isLess(b, b.make<math::AbsFOp>(tokens), splat(INFINITY, layout));
  // The first token that each one reaches.
  Value reach = placesInOrder(layout, isTransposed);
  if (block > 0)
    reach = b.add(b.bitOr(reach, splat(b.i32(block - 1), layout)), splat(b.i32(1), layout));
  Value reached = b.select(isFinite, splat(INFINITY, layout), asPosition(b, reach));
  return {b.select(isFinite, tokens, splat(0, layout)),
          reduce(tile::Combiner::Min, reached, kTime)};
}

Value Role::spoilFrom(Value first, Value tokens, bool isTransposed) {
  LayoutAttr layout = tile::layoutOf(tokens);
  Value index = asPosition(b, placesInOrder(layout, isTransposed));
  return b.select(isLess(b, index, broadcast(first, layout)), tokens, splat(NAN, layout));
}

/// The prepare role usually has few such products, and guards each of them without a test. Several
/// inverses bring many, and the role's code would no longer fit in the instruction cache.
Value PrepareRole::guarded(Value matrix, Value tokens, function_ref<Value(Value)> multiplyBy) {
  if (!problem.guardsTokens)
    return multiplyBy(tokens);
  auto guard = [&] {
    auto [finite, first] = takeFinite(tokens, blockOfZeros(matrix));
    return Code::Values{finite, first};
  };
  if (!problem.hasManyPairs() || schedule.supply != Supply::Ring) {
    Code::Values found = guard();
    return spoilFrom(found[1], multiplyBy(found[0]));
  }
  Value needsGuard = rarely(b.make<tile::AnyNotFiniteOp>(b.getI1Type(), ValueRange(tokens)));
  Code::Values plain{tokens, splat(INFINITY, tile::layoutOf(tokens).without(kernel.nameOf(kTime)))};
  Code::Values found =
      b.choose(needsGuard, ValueRange(plain).getTypes(), guard, [&] { return plain; });
  Code::Values product{multiplyBy(found[0])};
  auto spoil = [&] { return Code::Values{spoilFrom(found[1], product[0])}; };
  return b.choose(needsGuard, product[0].getType(), spoil, [&] { return product; })[0];
}

/// The largest magnitude of each entry among the inverses.
Value PrepareRole::sizesOfInverses() {
  Value sizes;
  for (auto inverse : problem.loop.getOps<chunk::InverseOp>()) {
    if (!sweeps.depths.contains(inverse))
      continue;
    Value size = b.make<math::AbsFOp>(emit(inverse, bySource));
    sizes = sizes ? b.make<arith::MaximumFOp>(sizes, size) : size;
  }
  return sizes;
}

/// An inverse of ordinary keys has ones on its diagonal, and smaller entries below.
void PrepareRole::storeAlarm() {
  Value sizes = sizesOfInverses(), own = renamed(sizes, bySource.getRegisters(), {});
  Value largest = reduce(tile::Combiner::Max, reduce(tile::Combiner::Max, own, kSource), kTime);
  LayoutAttr scalar = tile::layoutOf(largest);
  // A NaN in a later row must not hide a large entry, so it raises the alarm too.
  Value probe = b.select(isLess(b, splat(1, scalar), largest), splat(INFINITY, scalar), largest);
  Value isRaised = b.make<tile::AnyNotFiniteOp>(b.getI1Type(), ValueRange(probe));
  Value alarm = splat(b.select(isRaised, b.f32(INFINITY), b.f32(0)), project(byLane, {}));
  tile::StoreOp::create(b, alarm, view(buffers.alarm), b.i32(0));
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

/// x y ± z as one instruction, or null if the value is no such sum. LLVM and ptxas would fuse the
/// two ops only where they see both, and so could round the plain and the careful path differently.
Value ScanRole::fuseProduct(Value value, LayoutAttr layout) {
  Operation *op = value.getDefiningOp();
  if (!isa<arith::AddFOp, arith::SubFOp>(op) || !axes.of(value).has(kTime) ||
      !kernel.target.hasWholeWarps() || !(problem.guardsTokens || problem.correctsRounding))
    return {};
  auto isProduct = [&](unsigned side) {
    Value term = op->getOperand(side);
    return term.getDefiningOp<arith::MulFOp>() && AxisSet{kTime, row}.within(axes.of(term));
  };
  if (!isProduct(0) && !isProduct(1))
    return {};
  // Of two products, the one that is known earlier can be finished while the other is waited for.
  bool isSecondLater =
      batches.knownAfter(op->getOperand(1)) > batches.knownAfter(op->getOperand(0));
  unsigned side = isProduct(1) && (isSecondLater || !isProduct(0)) ? 1 : 0;
  Operation *product = op->getOperand(side).getDefiningOp();
  Value x = emit(product->getOperand(0), layout), y = emit(product->getOperand(1), layout);
  Value z = emit(op->getOperand(1 - side), layout);
  if (isa<arith::SubFOp>(op)) {
    Value &negated = side == 1 ? x : z;
    negated = b.make<arith::NegFOp>(negated);
  }
  return b.make<math::FmaOp>(x, y, z);
}

bool ScanRole::guards(const Product &product) {
  return problem.guardsTokens && product.axis == kSource;
}

/// A read of the state needs no correction, since the state has no terms that cancel.
bool ScanRole::corrects(const Product &product) {
  return !buffers.remainders.empty() && product.axis != key &&
         (buffers.remainders.contains(product.right) || batches.knownAfter(product.left) > 0);
}

void ScanRole::test(ValueRange tiles) {
  if (tiles.empty())
    return;
  Value fails = b.make<tile::AnyNotFiniteOp>(b.getI1Type(), tiles);
  needsCare = needsCare ? b.bitOr(needsCare, fails) : fails;
}

/// Whether a guarded product takes the result as its left operand, perhaps scaled. What is not
/// finite in one product's operand then shows in the other's.
bool ScanRole::isTestedLater(Value result) {
  return llvm::any_of(result.getUsers(), [&](Operation *user) {
    if (std::optional<Product> product = problem.productOf(user, axes))
      return guards(*product);
    return isa<arith::MulFOp>(user) && isTestedLater(user->getResult(0));
  });
}

/// An operand that comes from a product is on the scan's critical path, so its test is put off.
void ScanRole::testOperands(MutableArrayRef<Ready> batch, MutableArrayRef<Value> sums) {
  llvm::SetVector<Value> early;
  for (Ready &x : batch) {
    const Product &product = x.multiplication.product;
    // Where all warps have to take the same branches, every chunk is guarded. Such a target
    // multiplies only f32, which needs no correction.
    if (guards(product) && !kernel.target.hasWholeWarps()) {
      Value &sum = sums[x.accumulator];
      sum = guard(product, x.tile, sum ? sum : splat(0, byToken));
      continue;
    }
    if (!guards(product) || isTestedLater(x.multiplication.result))
      continue;
    if (chunked.instruction.isAsynchronous && batches.knownAfter(product.left) > 0)
      untested.push_back(x.tile);
    else
      early.insert(x.tile);
  }
  test(early.getArrayRef());
}

/// The alarm is the prepare role's signal that this chunk needs care. It is loaded before the
/// products start, since a load would then wait behind their operands in shared memory.
void ScanRole::loadAlarm() {
  if (buffers.alarm.type)
    untested.push_back(load(buffers.alarm, {}, project(byToken, {})));
}

Value ScanRole::guard(const Product &product, Value &tile, Value sum) {
  bool isPacked = !getElementTypeOrSelf(tile).isF32();
  Value x = isPacked ? b.make<tile::UnpackOp>(byToken.tileOf(b.getF32Type()), tile) : tile;
  auto [finite, first] = takeFinite(x, blockOfZeros(product.right), product.isOverRows);
  tile = isPacked ? asOperand(finite) : finite;
  return spoilFrom(first, sum, product.isOverRows);
}

Value ScanRole::multiplyInWarp(const Multiplication &x, Value left, Value buffer, Value sum) {
  tile::Atom atom = chunked.instruction.warps > 1 ? tile::Atom::Warp : chunked.instruction.atom;
  Value packed = asOperand(left);
  return b.make<tile::MmaOp>(sum.getType(), atom, packed, buffer, sum, x.product.isOverRows);
}

/// Where a token is not to be corrected, the remainders may never have been written.
Value ScanRole::whereLarge(Value corrected, Value plain, bool isForEachToken) {
  LayoutAttr scalar = project(byToken, {}), layout = tile::layoutOf(plain);
  Value isRaised = isLess(b, splat(0, scalar), load(buffers.alarm, {}, scalar));
  if (!isForEachToken)
    return b.select(broadcast(isRaised, layout), corrected, plain);
  Value first = b.select(isRaised, load(buffers.firstLarge, {}, scalar), splat(INFINITY, scalar));
  Value index = asPosition(b, indexAlong(kTime, layout));
  return b.select(isLess(b, index, broadcast(first, layout)), plain, corrected);
}

Value ScanRole::correct(const Multiplication &x, Value tile, Value sum) {
  Value corrected = sum;
  if (getElementTypeOrSelf(tile).isF32())
    corrected = multiplyInWarp(x, b.subf(tile, rounded(tile)), rightOperand(x).front(), corrected);
  if (buffers.remainders.contains(x.product.right))
    corrected =
        multiplyInWarp(x, tile, view(buffers.remainders.lookup(x.product.right)), corrected);
  // The gradients of a backward pass come after every token of the chunk.
  return whereLarge(corrected, sum, /*isForEachToken=*/!problem.work.reverse);
}

/// The old state has been overwritten. So a write adds to the new one what its plain operand
/// lacked. Where several writes share an accumulator, the first starts from the sum that the last
/// has left.
Value ScanRole::correctWrite(const Multiplication &x) {
  auto isFollowed = [&](const Multiplication &write) {
    const Multiplication *next = batches.findAdding(write.result);
    return write.product.axis == kTime && next != nullptr && write.result.hasOneUse();
  };
  const Multiplication *previous = x.addend ? batches.find(x.addend) : nullptr, *last = &x;
  while (isFollowed(*last))
    last = batches.findAdding(last->result);
  Value sum = previous != nullptr && isFollowed(*previous) ? correctWrite(*previous)
                                                           : issued.lookup(last->result).sum;
  if (!corrects(x.product))
    return sum;
  Value plain = rounded(issued.lookup(x.result).left.parts.front());
  Value missing = b.subf(leftTile(x.product, kTime), plain);
  missing = whereLarge(missing, splat(0, byToken), /*isForEachToken=*/false);
  // What is missing may be many units in the plain operand's last place. Its own rounding is too
  // small for an output, but a gradient amplifies it.
  if (plan::optionsOf(problem.func).getBackward())
    sum = multiplyInWarp(x, b.subf(missing, rounded(missing)), rightOperand(x).front(), sum);
  return multiplyInWarp(x, missing, rightOperand(x).front(), sum);
}

Value ScanRole::multiplyWithCare(const Multiplication &x) {
  const Product &product = x.product;
  if (product.axis == kTime)
    return correctWrite(x);
  Value sum = x.addend ? emit(x.addend, byToken) : splat(0, byToken), tile;
  Left left = issued.lookup(x.result).left;
  if (product.axis == kSource) {
    tile = leftTile(product, kTime);
    if (guards(product))
      sum = guard(product, tile, sum);
    left = leftOperand(tile, kTime);
  }
  sum = rescale(sum, product, left, &RangeScales::narrow);
  // As in issueParts, the remainder of the left operand meets only the high part of the right one.
  Code::Values rights = rightOperand(x);
  for (auto [number, part] : llvm::enumerate(left.parts))
    for (Value right : ArrayRef(rights).take_front(2 - number))
      sum = multiplyInWarp(x, part, right, sum);
  sum = rescale(sum, product, left, &RangeScales::restore);
  return corrects(product) ? correct(x, tile, sum) : sum;
}

/// The values of the loop that the careful path may change.
DenseSet<Value> ScanRole::findChanged() {
  DenseSet<Value> changed;
  for (Operation &op : loop.getBody()->without_terminator()) {
    bool changes = llvm::any_of(op.getOperands(), [&](Value x) { return changed.contains(x); });
    if (std::optional<Product> product = problem.productOf(&op, axes))
      changes = guards(*product) || corrects(*product) || (changes && product->axis == kSource);
    if (changes)
      changed.insert(op.getResult(0));
  }
  return changed;
}

Code::Values ScanRole::withCare(function_ref<Code::Values()> emitResults) {
  Code::Values plain = emitResults();
  if (!needsCare)
    return plain;
  DenseSet<Value> changed = findChanged();
  // A tile that the branch takes from outside keeps its registers until then, in every chunk. So
  // the branch also finds again what it can get from the slot, and what an accumulator started
  // from.
  auto isFoundAgain = [&](Value value) {
    if (changed.contains(value))
      return true;
    if (!axes.of(value).has(kTime) || batches.find(value) != nullptr)
      return false;
    return batches.knownAfter(value) == 0 || batches.findAdding(value) != nullptr;
  };
  auto careful = [&] {
    auto outside = scopes.back().tiles;
    llvm::SaveAndRestore ownOrigins(origins());
    for (const auto &entry : outside)
      if (isFoundAgain(std::get<Value>(entry.first)))
        scopes.back().tiles.erase(entry.first);
    Code::Values results = emitResults();
    scopes.back().tiles = outside;
    return results;
  };
  return b.choose(rarely(needsCare), ValueRange(plain).getTypes(), careful, [&] { return plain; });
}

void ScanRole::markHead(ValueRange finalStates) {
  for (plan::BufferOp marks : kernel.findBuffers(kMarksPrefix)) {
    // `tile.any_not_finite` may multiply its entries together, so large finite ones could mark the
    // head. It is therefore given 0 · x, which is NaN where x is not finite, and zero elsewhere.
    Code::Values zeros =
        llvm::map_to_vector(finalStates, [&](Value x) { return b.mulf(x, splat(0, byKey)); });
    Value isMarked = b.make<tile::AnyNotFiniteOp>(b.getI1Type(), zeros);
    Value head = b.add(b.mul(b.widen(kernel.sequence.index), b.widen(kernel.frame.headCount())),
                       b.widen(origins()[kHead]));
    Value warp = b.mul(b.div(origins()[row], kRowsPerWarp), schedule.keyParts);
    if (schedule.keyParts > 1)
      warp = b.add(warp, b.div(origins()[key], problem.keysOfWarp()));
    // The last block may have warps past the end of the rows.
    int warps = schedule::marksOfHead(problem);
    Value window =
        kernel.wordWindow(kernel.addressOf(marks), b.add(b.mul(head, warps), b.widen(warp)),
                          b.select(b.less(warp, warps), b.i32(1), b.i32(0)), /*width=*/1);
    tile::WriteOp::create(b, splat(b.select(isMarked, b.f32(1), b.f32(0)), project(byKey, {})),
                          window);
  }
}

} // namespace recurc::emit
