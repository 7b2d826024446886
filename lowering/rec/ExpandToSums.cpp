// Writes the ops that move entries from one axis to another as masked sums, which every schedule
// supports whatever its layout. It is the slow fallback: an op then costs the product of the two
// axes' sizes.
#include "lowering/rec/Positions.h"
#include "lowering/rec/Rewrites.h"

using namespace mlir;

namespace recurc {
namespace {

/// For angle r: −1 at entry 2r, 1 at entry 2r + 1, and otherwise 0.
Value signsOfPairs(Algebra &b, StringRef entries, StringRef angles) {
  Value entry = b.make<rec::IndexOp>(entries), angle = b.make<rec::IndexOp>(angles);
  Value even = b.mul(angle, b.number(2));
  Value isSecond = b.isEqual(entry, b.add(even, b.number(1)));
  return b.sub(isSecond, b.isEqual(entry, even));
}

/// x cos θ ± partner(x) sin θ. Entries past the last pair belong to no angle, so their masked sums
/// are 0. The cosine is therefore summed as 1 + Σ (cos θ − 1), which leaves those entries
/// unchanged.
Value expand(rec::RotateOp op, Algebra &b) {
  Value sign = signsOfPairs(b, op.getAlong(), op.getAngleAxis()),
        isInPair = b.make<math::AbsFOp>(sign);
  rec::Axis angles = b.axes.axis(op.getAngleAxis());
  Value one = b.number(1), cosineMinusOne = b.sub(b.make<math::CosOp>(op.getAngle()), one);
  Value cosine = b.add(one, b.contract(isInPair, cosineMinusOne, angles));
  Value sine = b.contract(sign, b.make<math::SinOp>(op.getAngle()), angles);
  Value x = op.getInput(), straight = b.mul(x, cosine);
  Value crossed = b.mul(b.make<rec::PartnerOp>(x, op.getAlong()), sine);
  return op.getBack() ? b.sub(straight, crossed) : b.add(straight, crossed);
}

/// x[2r] y[2r + 1] − x[2r + 1] y[2r]
Value expand(rec::TwistOp op, Algebra &b) {
  Value terms = b.mul(b.make<rec::PartnerOp>(op.getLhs(), op.getAlong()), op.getRhs());
  return b.contract(signsOfPairs(b, op.getAlong(), op.getAngleAxis()), terms,
                    b.axes.axis(op.getAlong()));
}

/// Moves x to the axis of the matrix's columns by a product with the identity, and then sums there.
Value expand(rec::ApplyOp op, Algebra &b) {
  Value row = b.make<rec::IndexOp>(op.getAlong()), column = b.make<rec::IndexOp>(op.getAxis());
  Value moved = b.contract(b.isEqual(row, column), op.getInput(), b.axes.axis(op.getAlong()));
  return b.contract(op.getMatrix(), moved, b.axes.axis(op.getAxis()));
}

Value expand(rec::GatherOp op, Algebra &b) { return expandGather(op, b); }

} // namespace

LogicalResult expandToSums(rec::FuncOp func, bool keepsGathers) {
  rec::AxisAnalysis axes(func);
  bool hasChanged = false;
  func.getBody()->walk([&](Operation *op) {
    if (keepsGathers && isa<rec::GatherOp>(op))
      return;
    TypeSwitch<Operation *>(op).Case<rec::RotateOp, rec::TwistOp, rec::GatherOp, rec::ApplyOp>(
        [&](auto mover) {
          Algebra b(op, axes);
          mover.replaceAllUsesWith(expand(mover, b));
          hasChanged = true;
        });
  });
  return hasChanged ? normalize(func) : success();
}

Value wrapped(ImplicitLocOpBuilder &b, Value x, Value period) {
  Value turns = math::FloorOp::create(b, arith::DivFOp::create(b, x, period));
  return arith::SubFOp::create(b, x, arith::MulFOp::create(b, turns, period));
}

} // namespace recurc
