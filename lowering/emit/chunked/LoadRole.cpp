// The load role: one warp that copies each chunk's input tiles into the next slot of the ring, by
// TMA where it can and otherwise by `cp.async`.
#include "lowering/emit/chunked/Role.h"

using namespace mlir;
using namespace recurc::rec;

namespace recurc::emit {
namespace {

class LoadRole : public Role {
public:
  using Role::Role;

  void run() {
    forEachChunk([&](Value chunk, bool mayUseMaps) {
      // Wait until the chunk that last had this slot is done with it.
      b.when(b.atLeast(chunk, schedule.slots),
             [&] { tile::AwaitOp::create(b, chunked.freed, b.sub(chunk, schedule.slots)); });
      fill(chunk, mayUseMaps);
    });
    // The other block of a cluster reaches into this one's shared memory until all slots are free.
    if (schedule.isClustered)
      b.loop(b.max(b.sub(chunked.chunks, schedule.slots), 0), chunked.chunks, 1,
             [&](Value chunk) { tile::AwaitOp::create(b, chunked.freed, chunk); });
  }

private:
  void fill(Value chunk, bool mayUseMaps) {
    bool fetches = false;
    auto copy = [&](Value input, ChunkBuffer buffer) {
      BoundTensor tensor(input.getDefiningOp());
      if (mayUseMaps && tensor.isMappableAlong(buffer.type.getColumnAxis())) {
        auto [map, coordinates] = kernel.box(tensor, buffer.type, origins(), problem.chunk);
        tile::FetchMappedOp::create(b, map, coordinates, view(buffer), chunked.loaded, chunk);
        return;
      }
      Value window = kernel.window(tensor, origins());
      tile::FetchOp::create(b, window, view(buffer));
      fetches = true;
    };
    // In a cluster, a block needs some inputs only for the chunks that it prepares.
    auto isForOwnChunks = [&](Value input) {
      return schedule.isClustered && !buffers.inputsOfScan.contains(input);
    };
    if (llvm::any_of(llvm::make_first_range(buffers.inputs), isForOwnChunks)) {
      b.when(b.equal(b.rem(chunk, schedule.blocksInCluster()), chunked.rank), [&] {
        for (auto [input, buffer] : buffers.inputs)
          if (isForOwnChunks(input))
            copy(input, buffer);
      });
    }
    for (int head = 0; head < schedule.heads; ++head) {
      enterHead(b.i32(head));
      for (auto [input, buffer] : buffers.inputs)
        if ((head == 0 || buffer.area != Area::Group) && !isForOwnChunks(input))
          copy(input, buffer);
    }
    tile::ArriveOp::create(b, chunked.loaded, chunk, fetches);
  }

  LayoutAttr layoutFor(AxisSet) override { return {}; }
};

} // namespace

void emitLoadRole(ChunkedKernel &chunked) { LoadRole(chunked).run(); }

} // namespace recurc::emit
