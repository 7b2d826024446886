// Without a load role, the scan's own threads copy each chunk's inputs and image into shared
// memory. They load the next chunk into registers before a step and store it after, so that the
// step hides the loads' latency.
#include "lowering/emit/chunked/Role.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {
namespace {

class ChunkCopy : public Role {
public:
  using Role::Role;

  void read(Value step) {
    enterChunk(step);
    for (auto [input, buffer] : buffers.inputs)
      tiles.emplace_back(TileEmitter::produce(input, spreadOver(buffer.type)), buffer);
    if (!chunked.copiedImage)
      return;
    auto type = cast<BufferType>(chunked.copiedImage.getType());
    // There is no image after the last chunk's, so that read gets an empty window.
    Value size =
        b.select(b.less(step, chunked.chunks), b.i32(chunked.imageBytes / kF32Bytes), b.i32(0));
    Value window = kernel.wordWindow(image, b.i64(0), size);
    tiles.emplace_back(b.make<tile::ReadOp>(spreadOver(type).tileOf(b.getF32Type()), window),
                       ChunkBuffer{type});
  }

  void store() {
    for (auto [tile, buffer] : tiles)
      tile::StoreOp::create(b, tile, view(buffer), b.i32(0));
  }

private:
  LayoutAttr spreadOver(BufferType type) {
    return LayoutAttr::coalesced({type.getRowAxis(), type.getRows()},
                                 {type.getColumnAxis(), type.getColumns()},
                                 kWidestAccessBytes / type.elementBytes(), schedule.scanWarps());
  }

  LayoutAttr layoutFor(AxisSet) override { return {}; }

  SmallVector<std::pair<Value, ChunkBuffer>> tiles;
};

} // namespace

void emitChunkCopies(ChunkedKernel &chunked, scf::ForOp loop) {
  Code &b = chunked.kernel.b;
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPoint(loop);
  ChunkCopy first(chunked), next(chunked);
  first.read(loop.getLowerBound());
  first.store();
  b.setInsertionPointToStart(loop.getBody());
  next.read(b.add(loop.getInductionVar(), 1));
  b.setInsertionPoint(loop.getBody()->getTerminator());
  next.store();
}

} // namespace recurc::emit
