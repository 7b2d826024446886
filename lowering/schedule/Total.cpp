#include "lowering/Total.h"
#include "lowering/Backends.h"
#include "lowering/Types.h"
#include "lowering/schedule/KernelBuilder.h"

using namespace mlir;

namespace recurc::schedule {
namespace {

/// A piece is a tile that one thread holds.
class TilePieces : public Pieces {
public:
  explicit TilePieces(Code &b) : b(b), axis(b.getStringAttr("piece")) {}

  Value zero(int width) override { return b.make<tile::SplatOp>(typeOf(width), b.f32(0)); }
  Value load(Value address, Type stored, int width, int alignment) override {
    return b.make<tile::ReadOp>(typeOf(width), window(address, stored, width, alignment));
  }
  void store(Value piece, Value address, Type stored, int width, int alignment) override {
    tile::WriteOp::create(b, piece, window(address, stored, width, alignment));
  }

private:
  Type typeOf(int width) {
    return LayoutAttr::of(b.getContext(), {{axis, width, 1}}, {}).tileOf(b.getF32Type());
  }
  Value window(Value address, Type stored, int width, int alignment) {
    Value zero = b.i64(0), origin = b.i32(0), size = b.i32(width), stride = b.i64(1);
    return b.make<tile::WindowOp>(tile::WindowType::get(b.getContext(), stored), address, zero,
                                  b.getArrayAttr(axis), origin, size, stride, axis.getValue(),
                                  std::max(alignment / bytesOf(stored), 1), false);
  }

  Code &b;
  StringAttr axis;
};

} // namespace
} // namespace recurc::schedule

void recurc::scheduleTotal(rec::FuncOp func, const Target &target, Plan &plan) {
  constexpr int kThreads = 128;
  schedule::KernelBuilder kernel(func, plan.kernelName("total"), kThreads, target);
  Code &b = kernel.b;
  Value first = b.mul(b.widen(kernel.lastBlockIndex()), kThreads);
  schedule::TilePieces pieces(b);
  emitTotal(kernel.frame, b, b.add(first, b.widen(kernel.threadIndex())), kThreads, pieces);
  plan.steps.back().variants = {
      {.kernel = kernel.finish(plan), .notes = {"each thread adds its parts in order"}}};
  func.erase();
}
