// Ops that move entries between axes, in terms of sums, which every schedule can take whatever its
// layout. Each entry is picked out by a mask, so this costs the product of the two axes' sizes.
#include "lowering/rec/Rewrites.h"
#include "lowering/support/Algebra.h"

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

/// x cos θ ± partner(x) sin θ
Value expand(rec::RotateOp op, Algebra &b) {
  Value sign = signsOfPairs(b, op.getAlong(), op.getAngleAxis()),
        isOwn = b.make<math::AbsFOp>(sign);
  rec::Axis angles = b.axes.axis(op.getAngleAxis());
  Value one = b.number(1), shortfall = b.sub(b.make<math::CosOp>(op.getAngle()), one);
  Value cosine = b.add(one, b.contract(isOwn, shortfall, angles));
  Value sine = b.contract(sign, b.make<math::SinOp>(op.getAngle()), angles);
  Value x = op.getInput(), straight = b.mul(x, cosine);
  Value crossed = b.mul(b.make<rec::PartnerOp>(x, op.getAlong()), sine);
  return op.getBack() ? b.sub(straight, crossed) : b.add(straight, crossed);
}

Value expand(rec::TwistOp op, Algebra &b) {
  Value terms = b.mul(b.make<rec::PartnerOp>(op.getLhs(), op.getAlong()), op.getRhs());
  return b.contract(signsOfPairs(b, op.getAlong(), op.getAngleAxis()), terms,
                    b.axes.axis(op.getAlong()));
}

Value expand(rec::ApplyOp op, Algebra &b) {
  Value row = b.make<rec::IndexOp>(op.getAlong()), column = b.make<rec::IndexOp>(op.getAxis());
  Value moved = b.contract(b.isEqual(row, column), op.getInput(), b.axes.axis(op.getAlong()));
  return b.contract(op.getMatrix(), moved, b.axes.axis(op.getAxis()));
}

} // namespace

LogicalResult expandToSums(rec::FuncOp func) {
  rec::AxisAnalysis axes(func);
  bool hasChanged = false;
  func.getBody()->walk([&](Operation *op) {
    TypeSwitch<Operation *>(op).Case<rec::RotateOp, rec::TwistOp, rec::ApplyOp>([&](auto mover) {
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
