#pragma once

#include "lowering/emit/KernelBuilder.h"
#include "lowering/kernel/Total.h"
#include "lowering/support/Types.h"

namespace recurc::emit {

/// On a GPU, a piece of kernel/Total.h is a tile that lies wholly in one thread.
class TilePieces : public Pieces {
public:
  explicit TilePieces(Code &b) : b(b), axis(b.getStringAttr("piece")) {}

  Value splat(Value scalar, int width) { return b.make<tile::SplatOp>(typeOf(width), scalar); }
  Value zero(int width) override { return splat(b.f32(0), width); }
  Value load(Value address, mlir::Type stored, int width, int alignment) override {
    return b.make<tile::ReadOp>(typeOf(width), window(address, stored, width, alignment));
  }
  void store(Value piece, Value address, mlir::Type stored, int width, int alignment) override {
    tile::WriteOp::create(b, piece, window(address, stored, width, alignment));
  }

private:
  mlir::Type typeOf(int width) {
    return LayoutAttr::of(b.getContext(), {{axis, width, 1}}, {}).tileOf(b.getF32Type());
  }
  Value window(Value address, mlir::Type stored, int width, int alignment) {
    Value zero = b.i64(0), origin = b.i32(0), size = b.i32(width), stride = b.i64(1);
    return b.make<tile::WindowOp>(tile::WindowType::get(b.getContext(), stored), address, zero,
                                  b.getArrayAttr(axis), origin, size, stride, axis.getValue(),
                                  std::max(alignment / bytesOf(stored), 1), /*ragged=*/false);
  }

  Code &b;
  StringAttr axis;
};

} // namespace recurc::emit
