// Without a load role, the scan's own threads bring each chunk into shared memory. They read the
// next into registers before a step, and store it after.
#include "lowering/emit/Role.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::schedule {
namespace {

class ChunkCopy : public Role {
public:
  using Role::Role;

  void read(Value step) {
    enterChunk(step);
    for (auto [input, slot] : pipeline.inputs)
      tiles.emplace_back(TileEmitter::produce(input, spreadOver(slot.type)), slot);
    StringAttr word = b.getStringAttr("word"), none = b.getStringAttr("");
    auto words = static_cast<int>(llvm::alignTo(pipeline.stageBytes, schedule.copyBytes()) / 4);
    if (words == 0)
      return;
    auto type = BufferType::get(b.getContext(), b.getF32Type(), none, 1, word, words, 0);
    Value size = b.select(b.less(step, pipeline.chunks), b.i32(pipeline.stageBytes / 4), b.i32(0));
    Value window = kernel.wordWindow(image, b.i64(0), size);
    tiles.emplace_back(b.make<tile::ReadOp>(spreadOver(type).tileOf(b.getF32Type()), window),
                       Slot{type});
  }

  void store() {
    gpu::BarrierOp::create(b);
    for (auto [tile, slot] : tiles)
      tile::StoreOp::create(b, tile, view(slot), b.i32(0));
    gpu::BarrierOp::create(b);
  }

private:
  /// Each thread takes pieces of 16 bytes, and neighbours take those of one row.
  LayoutAttr spreadOver(BufferType type) {
    int piece = 16 / type.elementBytes(), threads = schedule.scanWarps() * kWarpSize;
    int across = std::gcd(type.getColumns() / piece, threads),
        down = std::min(threads / across, type.getRows());
    SmallVector<tile::Digit> bits;
    for (int stride = 1; stride < across; stride *= 2)
      bits.push_back({type.getColumnAxis(), 2, stride * piece});
    for (int stride = 1; stride < threads / across; stride *= 2)
      bits.push_back(stride < down ? tile::Digit{type.getRowAxis(), 2, stride} : tile::Digit());
    return LayoutAttr::of(
        b.getContext(),
        {{type.getColumnAxis(), piece, 1},
         {type.getColumnAxis(), type.getColumns() / piece / across, piece * across},
         {type.getRowAxis(), type.getRows() / down, down}},
        bits);
  }

  LayoutAttr layoutFor(AxisSet) override { return {}; }

  SmallVector<std::pair<Value, Slot>> tiles;
};

} // namespace

void emitChunkCopies(Pipeline &pipeline, scf::ForOp loop) {
  Code &b = pipeline.kernel.b;
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPoint(loop);
  ChunkCopy first(pipeline), next(pipeline);
  first.read(loop.getLowerBound());
  first.store();
  b.setInsertionPointToStart(loop.getBody());
  next.read(b.add(loop.getInductionVar(), 1));
  b.setInsertionPoint(loop.getBody()->getTerminator());
  next.store();
}

} // namespace recurc::schedule
