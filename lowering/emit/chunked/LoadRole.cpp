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
  }

private:
  void fill(Value chunk, bool mayUseMaps) {
    bool fetches = false;
    for (int head = 0; head < schedule.heads; ++head) {
      enterHead(b.i32(head));
      for (auto [input, buffer] : buffers.inputs) {
        if (head > 0 && buffer.area == Area::Group)
          continue;
        BoundTensor tensor(input.getDefiningOp());
        if (mayUseMaps && tensor.isMappableAlong(buffer.type.getColumnAxis())) {
          auto [map, coordinates] = kernel.box(tensor, buffer.type, origins(), problem.chunk);
          tile::FetchMappedOp::create(b, map, coordinates, view(buffer), chunked.loaded, chunk);
          continue;
        }
        Value window = kernel.window(tensor, origins());
        tile::FetchOp::create(b, window, view(buffer));
        fetches = true;
      }
    }
    tile::ArriveOp::create(b, chunked.loaded, chunk, fetches);
  }

  LayoutAttr layoutFor(AxisSet) override { return {}; }
};

} // namespace

void emitLoadRole(ChunkedKernel &chunked) { LoadRole(chunked).run(); }

} // namespace recurc::emit
